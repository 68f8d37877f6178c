//! The folder that `finetune` works in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_store::Folder;
use tempfile::TempDir;

pub enum Workplace {
    Named(PathBuf),
    /// Beside the output, where the same command finds it again to resume.
    Beside(PathBuf),
    /// For an output that is a pipe or a device.
    Temporary(TempDir),
}

impl Workplace {
    pub fn new(named: Option<&Path>, out: &Path) -> Result<Self> {
        Ok(match named {
            Some(path) => Self::Named(path.into()),
            None if qat_store::is_stream(out) => Self::Temporary(
                tempfile::tempdir().context("cannot make a temporary folder; name one with --artifacts")?,
            ),
            None => Self::Beside(out.with_added_extension("qat-run")),
        })
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Named(path) | Self::Beside(path) => path,
            Self::Temporary(folder) => folder.path(),
        }
    }

    /// After a failure, a saved run stays, and so does one that another process is working on.
    pub fn clear_up(self, has_succeeded: bool) {
        if let Self::Beside(path) = self
            && (has_succeeded || !Folder::trained_checkpoint_in(&path).exists())
            && path.is_dir()
            && let Ok(_lock) = Folder::lock(&path)
        {
            Folder::remove(&path);
        }
    }
}
