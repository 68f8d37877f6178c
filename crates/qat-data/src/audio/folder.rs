//! Finds recordings, with their labels or transcripts in a table or in the names of their folders.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;

use super::Recordings;
use super::decode::Recording;
use crate::array::NamedArray;
use crate::class_folders::{Subfolder, add_files, labels};
use crate::contents::Found;
use crate::files::{
    has_extension, is_image, is_recording, is_table, name_of, stem_of, visible_entries,
};
use crate::matching::LABELS;
use crate::request::Request;
use crate::table::RecordingTable;

/// The extensions of recordings in formats that cannot be decoded here.
const UNREAD_EXTENSIONS: [&str; 8] = ["aac", "aif", "aiff", "amr", "m4a", "opus", "sph", "wma"];

/// The files of a folder of recordings, or what a user has named in its place.
pub struct Listing {
    folder: PathBuf,
    recordings: Vec<PathBuf>,
    /// The other files.
    skipped: Vec<PathBuf>,
    /// The table that names the recordings, if there is one.
    table: Option<PathBuf>,
}

/// Whether a path is a recording, or a folder that has one in itself or in its first subfolders.
pub fn starts_with_recording(path: &Path) -> bool {
    const MAX_DEPTH: usize = 4;
    let mut entries = vec![path.to_owned()];
    for _ in 0..=MAX_DEPTH {
        if entries
            .iter()
            .any(|own| is_recording(own) || is_unread(own))
        {
            return true;
        }
        let first = entries.iter().find(|own| own.is_dir());
        entries = first
            .and_then(|own| visible_entries(own).ok())
            .unwrap_or_default();
    }
    false
}

impl Listing {
    /// Lists the data at a path, if that is a recording, a table that names some, or a folder with
    /// more recordings than images or arrays.
    pub fn of(path: &Path) -> Option<Self> {
        if path.is_dir() {
            return Self::of_folder(path);
        }
        let is_one = is_recording(path) && path.is_file();
        (is_one || RecordingTable::names_recordings(path)).then(|| Self {
            folder: path.with_file_name(""),
            recordings: Vec::from_iter(is_one.then(|| path.to_owned())),
            skipped: Vec::new(),
            table: (!is_one).then(|| path.to_owned()),
        })
    }

    fn of_folder(folder: &Path) -> Option<Self> {
        let mut files = Vec::new();
        add_files(folder, 0, &mut files).ok()?;
        let (recordings, skipped): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| is_recording(file));
        // Features or spectrograms may lie beside the recordings that they were made from.
        let is_rival = |file: &&PathBuf| {
            is_image(file) || has_extension(file, &["npy", "npz", "pb", "raw", "bin"])
        };
        let has_arrays =
            |file: &PathBuf| file.parent() == Some(folder) && has_extension(file, &["npy"]);
        let unread = skipped.iter().filter(|file| is_unread(file)).count();
        if recordings.len() + unread <= skipped.iter().filter(is_rival).count()
            || skipped.iter().any(has_arrays)
        {
            return None;
        }
        let mut own = visible_entries(folder).ok()?.into_iter();
        let table =
            own.find(|path| is_table(path) && stem_of(path).eq_ignore_ascii_case("metadata"));
        Some(Self {
            folder: folder.to_owned(),
            recordings,
            skipped,
            table,
        })
    }

    /// Inspects each recording, and reads the answers.
    pub fn read(self, request: &Request) -> Result<Found> {
        let unread = Vec::from_iter(self.skipped.iter().filter(|file| is_unread(file)));
        ensure!(
            unread.is_empty() || self.table.is_some(),
            "{} of its recordings, such as {}, are no WAV, FLAC, MP3 or Ogg Vorbis files; convert \
             them, or move them away",
            unread.len(),
            unread[0].display()
        );
        match &self.table {
            Some(table) => self.read_with_table(table, request),
            None => self.read_with_folder_names(request),
        }
    }

    fn read_with_table(&self, path: &Path, request: &Request) -> Result<Found> {
        let name = name_of(path);
        let listed = RecordingTable::read(path, request).with_context(|| name.clone())?;
        let (files, mut notices) = inspected(&listed.recordings)?;
        let named: HashSet<&PathBuf> = listed.recordings.iter().collect();
        let unlisted = Vec::from_iter(self.recordings.iter().filter(|own| !named.contains(own)));
        notices.extend(unlisted.first().map(|first| {
            format!(
                "recordings that {name} does not list are skipped: {}, such as {}",
                unlisted.len(),
                name_of(first)
            )
        }));
        let mut found = listed.table.found(|table| Recordings {
            files: files.into(),
            answers: table.answers(),
            has_answers: table.has_answers(),
            transcripts: listed.transcripts,
        });
        if let Some(columns) = &mut found.answer_columns {
            columns.may_be_features = false;
        }
        found.notices.extend(notices);
        found.files.push(path.to_owned());
        Ok(found)
    }

    fn read_with_folder_names(&self, request: &Request) -> Result<Found> {
        let (files, mut notices) = inspected(&self.recordings)?;
        notices.extend(self.skipped.first().map(|first| {
            format!(
                "files that are no recordings are skipped: {}, such as {}",
                self.skipped.len(),
                name_of(first)
            )
        }));
        // Beside a model that writes text, folders stand for speakers or chapters.
        let subfolders = self.subfolders().filter(|_| !request.config.writes_text());
        let classes = subfolders
            .as_ref()
            .map(|subfolders| request.classes_for(subfolders.iter().map(|own| own.name.as_str())));
        let answers = match subfolders.zip(classes.as_ref()) {
            Some((subfolders, classes)) => labels(&subfolders, classes),
            None => Err(anyhow!(
                "labels are needed, so put the recordings of each class into a subfolder of its \
                 name, or list each with its label or its transcript in a metadata.csv"
            )),
        };
        let recordings = Recordings {
            files: files.into(),
            answers: NamedArray::new(LABELS, answers),
            has_answers: classes.is_some(),
            transcripts: Vec::new(),
        };
        Ok(Found {
            classes,
            notices,
            ..Found::new(recordings)
        })
    }

    /// Groups the recordings by their subfolders, if all lie in one of several.
    fn subfolders(&self) -> Option<Vec<Subfolder>> {
        let mut subfolders: Vec<Subfolder> = Vec::new();
        for file in &self.recordings {
            let below = file.strip_prefix(&self.folder).ok()?.parent()?;
            let path = self.folder.join(below.iter().next()?);
            match subfolders.last_mut() {
                Some(last) if last.path == path => last.files.push(file.clone()),
                _ => subfolders.push(Subfolder {
                    name: name_of(&path),
                    path,
                    files: vec![file.clone()],
                }),
            }
        }
        (subfolders.len() > 1).then_some(subfolders)
    }
}

fn is_unread(file: &Path) -> bool {
    has_extension(file, &UNREAD_EXTENSIONS)
}

/// Inspects each file. Also returns a notice that names the silent ones, if there are any.
fn inspected(paths: &[PathBuf]) -> Result<(Vec<Recording>, Vec<String>)> {
    let each: Vec<_> = paths
        .par_iter()
        .map(|path| Recording::inspect(path))
        .collect();
    let files = each.into_iter().collect::<Result<Vec<_>>>()?;
    let silent = files.iter().filter(|file| file.is_silent);
    let silent = Vec::from_iter(silent.map(|file| name_of(&file.path)));
    let names = crate::classes::listed(&silent);
    ensure!(
        silent.len() < files.len(),
        "every recording is silent: {names}"
    );
    let notice = (!silent.is_empty()).then(|| format!("these recordings are silent: {names}"));
    Ok((files, Vec::from_iter(notice)))
}
