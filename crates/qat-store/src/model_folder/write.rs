//! Writes a model's folder, whole or not at all, and never over a file of the user's.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use qat_base::ErrorKind;
use qat_graph::Model;

use crate::atomic::{Staging, cannot_write, folder_of, refusal, sync_folder, temporary_prefix};
use crate::contents::describe_contents;

/// The file that gives the size and the checksum of each other file that we wrote. Only those may
/// be replaced, and only while they are unchanged.
const RECORD: &str = ".qat-files.json";

/// A file's name and contents.
type SmallFile = (String, Vec<u8>);

/// The small files that make a folder of a model: its configuration, tokenizer and the like.
pub struct Companions {
    /// The name of each model's file, and that of its external data.
    models: Vec<[String; 2]>,
    /// The other files. The last is the configuration, without which no engine loads the folder.
    files: Vec<SmallFile>,
}

impl Companions {
    /// The name of the model in a folder that we write, if that has just one.
    pub const MODEL: &str = "model.onnx";

    pub(super) fn new(models: &[&str], files: Vec<SmallFile>) -> Self {
        let with_data = |name: &&str| [name.to_string(), format!("{name}.data")];
        Self {
            models: models.iter().map(with_data).collect(),
            files,
        }
    }

    /// Returns the name of the first model's file.
    pub fn first_model(&self) -> &str {
        &self.models[0][0]
    }

    /// Returns the name of each file that a written folder may have, with the configuration first.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let files = self.files.iter().rev().map(|(name, _)| name);
        files
            .chain(self.models.iter().flatten())
            .map(String::as_str)
    }

    /// Fails unless the folder can be written now, with no loss to what is there.
    pub fn ensure_writable(&self, folder: &Path) -> Result<()> {
        self.replaced_files(folder)?;
        Staging::default().create(&Self::trial_file(folder))?;
        Ok(())
    }

    /// Returns a path at which a file can be started, to try the place where a folder will be.
    pub fn trial_file(folder: &Path) -> PathBuf {
        if folder.is_dir() {
            folder.join(Self::MODEL)
        } else {
            folder.to_owned()
        }
    }

    /// Writes the models, in their folder's order, and their companions. A new folder appears in one step. One that exists may
    /// be a mount point or hold other files, so it stays, and gets its configuration last.
    pub fn write(&self, folder: &Path, models: &[Model]) -> Result<()> {
        let replaced = self.replaced_files(folder)?;
        if folder.is_dir() {
            let staging = self.stage(folder, models)?;
            for file in replaced {
                fs::remove_file(&file).with_context(|| cannot_write(&file))?;
            }
            return staging.commit();
        }
        let write_beside = || {
            let temporary = tempfile::Builder::new()
                .prefix(&temporary_prefix(folder))
                .tempdir_in(folder_of(folder))?;
            self.stage(temporary.path(), models)?.commit()?;
            fs::rename(temporary.path(), folder)?;
            _ = temporary.keep();
            sync_folder(folder_of(folder));
            anyhow::Ok(())
        };
        write_beside().with_context(|| cannot_write(folder))
    }

    /// Writes all files under temporary names. The record takes its place first, so that a job
    /// which is killed on the way leaves no file that looks like the user's.
    fn stage(&self, folder: &Path, models: &[Model]) -> Result<Staging> {
        let mut files = Staging::default();
        for ([name, _], model) in self.models.iter().zip(models) {
            files.add_model(&folder.join(name), model)?;
        }
        for (name, bytes) in &self.files {
            files.add(&folder.join(name), |file| Ok(file.write_all(bytes)?))?;
        }
        let mut record = BTreeMap::new();
        for name in self.names() {
            if let Some(staged) = files.staged(&folder.join(name)) {
                record.insert(name, describe_contents(&[staged.to_owned()])?);
            }
        }
        let mut staging = Staging::default();
        staging.add(&folder.join(RECORD), |file| {
            Ok(serde_json::to_writer_pretty(file, &record)?)
        })?;
        staging.join(files);
        Ok(staging)
    }

    /// Returns the files of an earlier result in the folder, with its configuration first. Fails if
    /// any other file is in the way.
    fn replaced_files(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        if !folder.is_dir() && folder.symlink_metadata().is_ok() {
            let reason = "the result is a folder, and a file is in its place; name a folder";
            bail!(refusal(ErrorKind::Conflict, folder, reason));
        }
        let record: BTreeMap<String, String> = fs::read(folder.join(RECORD))
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
            .unwrap_or_default();
        let is_ours = |name: &str| {
            let file = folder.join(name);
            let is_plain = file.symlink_metadata().is_ok_and(|found| found.is_file());
            record.get(name).is_some_and(|recorded| {
                is_plain && describe_contents(&[file]).is_ok_and(|found| found == *recorded)
            })
        };
        let mut replaced = Vec::new();
        for name in self.names() {
            if is_ours(name) {
                replaced.push(folder.join(name));
            } else if folder.join(name).symlink_metadata().is_ok() {
                let reason = format!(
                    "its {name} is not as we wrote it, and would be lost; move that away, or \
                     choose another folder"
                );
                bail!(refusal(ErrorKind::Conflict, folder, &reason));
            }
        }
        // Another model's chat template, say, must not stay beside this one.
        let is_stale = |name: &&String| {
            Path::new(name).file_name() == Some(name.as_ref())
                && self.names().all(|own| own != *name)
                && is_ours(name)
        };
        replaced.extend(record.keys().filter(is_stale).map(|name| folder.join(name)));
        Ok(replaced)
    }
}
