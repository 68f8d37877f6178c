//! The folder that `finetune` works in, and what becomes of it afterwards.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_store::{Folder, Lock, Staging};
use tempfile::TempDir;

/// The folders whose entries stand for open files, such as `/dev/stdout`. Nothing can lie beside
/// those.
const DESCRIPTOR_FOLDERS: [&str; 3] = ["/dev", "/dev/fd", "/proc/self/fd"];

/// How far a `finetune` got.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Succeeded,
    FailedAfterAStep,
    FailedBeforeTraining,
}

/// The artifact folder of one `finetune`.
pub struct Workplace {
    path: PathBuf,
    /// Whether the user has named the folder, and so wants to keep it.
    is_named: bool,
    /// The folder's lock. Rank 0 holds it from the start to the end.
    lock: Option<Lock>,
    /// Whether the folder held artifacts before this job.
    had_artifacts: bool,
    /// Whether the artifacts in the folder are those of this job.
    pub has_own_artifacts: bool,
    _temporary: Option<TempDir>,
}

impl Workplace {
    /// Chooses the named folder, or else one beside the output, where the same command finds it
    /// again to resume.
    pub fn new(named: Option<&Path>, out: &Path) -> Result<Self> {
        let is_descriptor = DESCRIPTOR_FOLDERS
            .iter()
            .any(|folder| out.parent() == Some(Path::new(folder)));
        let needs_temporary = named.is_none() && (is_descriptor || qat_store::is_stream(out));
        let temporary = needs_temporary.then(tempfile::tempdir).transpose();
        let temporary =
            temporary.context("cannot make a temporary folder; name one with `artifacts`")?;
        let given = named.or(temporary.as_ref().map(TempDir::path));
        Ok(Self {
            path: given.map_or_else(|| out.with_added_extension("qat-run"), Into::into),
            is_named: named.is_some(),
            lock: None,
            had_artifacts: false,
            has_own_artifacts: false,
            _temporary: temporary,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the folder's lock. `out` is the job's output.
    pub fn acquire(&mut self, out: &Path) -> Result<()> {
        if !self.is_named {
            // Locking would create a missing folder of the output's, which is more likely a typing
            // error.
            Staging::default().create(out)?;
        }
        self.lock = Some(Folder::lock(&self.path)?);
        self.had_artifacts = Folder::exists(&self.path);
        Ok(())
    }

    pub fn lock(&self) -> Result<&Lock> {
        self.lock
            .as_ref()
            .context("only rank 0 writes the artifacts")
    }

    /// Removes this job's artifacts, unless they hold a run to resume or the user wants them.
    pub fn clear_up(self, ending: Ending) {
        let (Some(lock), true) = (self.lock, self.has_own_artifacts) else {
            return;
        };
        let has_saved_run = Folder::trained_checkpoint_in(&self.path).exists();
        let is_wanted =
            self.is_named && (ending != Ending::FailedBeforeTraining || self.had_artifacts);
        if is_wanted || has_saved_run && ending != Ending::Succeeded {
            return;
        }
        Folder::remove(&lock);
        drop(lock);
        if !self.is_named {
            _ = std::fs::remove_dir(&self.path);
        }
    }
}
