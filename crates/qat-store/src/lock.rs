//! One writer for each artifact folder. The system holds the lock, so it ends with the process,
//! however that ends.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use qat_base::ErrorKind;
use same_file::Handle;

/// The empty file that is locked. NFS would lock the folder itself on one node only.
const FILE: &str = ".qat-lock";
/// How often to try the lock. A process that has just been killed takes a moment to let go.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(25);

/// The right to write in a folder. Dropping it removes its file, and any folder that it made and
/// that is still empty.
pub struct Lock {
    folder: PathBuf,
    /// The locked file. It is `None` only while the lock is being taken or dropped.
    file: Option<File>,
    /// The folders that were created for the lock, innermost first.
    made_folders: Vec<PathBuf>,
}

impl Lock {
    /// Locks a folder, which is created if need be.
    pub(crate) fn on(folder: &Path) -> Result<Self> {
        let shown = folder.display();
        if folder.is_file() {
            bail!(ErrorKind::Conflict.error(format!(
                "cannot write the artifacts to {shown}: it is a file; name a folder"
            )));
        }
        let missing = folder.ancestors().take_while(|path| !path.exists());
        let mut lock = Self {
            folder: folder.into(),
            file: None,
            made_folders: missing.map(Into::into).collect(),
        };
        for _ in 0..TRIES {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot create the folder {shown}"))?;
            match try_lock(&folder.join(FILE)) {
                Ok(Some(file)) => {
                    lock.file = Some(file);
                    return Ok(lock);
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error).with_context(|| format!("cannot write in {shown}"));
                }
                // Another process has the lock, or has just removed the folder that it made.
                Ok(None) | Err(_) => std::thread::sleep(PAUSE),
            }
        }
        Err(ErrorKind::Conflict.error(format!(
            "another run is using {shown}; wait until it ends, or work in a copy of the folder"
        )))
    }

    /// Returns the folder that is locked.
    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

/// Returns the locked file, or `None` if another process has it.
fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(None),
        // Some network file systems have no locks.
        Err(TryLockError::Error(_)) => Ok(Some(file)),
        // The last holder may have removed the file since it was opened here, and a lock on that
        // keeps nobody out.
        Ok(()) => {
            let is_still_there = Handle::from_file(file.try_clone()?)? == Handle::from_path(path)?;
            Ok(is_still_there.then_some(file))
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(file) = self.file.take() {
            _ = fs::remove_file(self.folder.join(FILE));
            // Closing is not enough while a child that is being spawned shares the handle.
            _ = file.unlock();
        }
        for folder in &self.made_folders {
            _ = fs::remove_dir(folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_on_a_file_keeps_others_out_and_leaves_nothing_behind() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("new/artifacts");
        let lock = Lock::on(&folder).unwrap();
        assert!(matches!(
            File::open(folder.join(FILE)).unwrap().try_lock(),
            Err(TryLockError::WouldBlock)
        ));
        let refusal = Lock::on(&folder).err().unwrap();
        assert!(refusal.to_string().contains("another run is using"));
        assert_eq!(ErrorKind::of(&refusal), Some(ErrorKind::Conflict));
        assert!(folder.join(FILE).exists());
        drop(lock);
        assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    }
}
