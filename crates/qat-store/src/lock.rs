//! One writer for each artifact folder. The system holds the lock, so it ends with the process, however that ends.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};

/// Where a folder itself cannot be locked, this empty file in it is.
pub const FILE: &str = ".qat-lock";
/// A process that has just been killed takes a moment to let go.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(25);

pub struct Lock(File);

impl Lock {
    pub(crate) fn on(folder: &Path) -> Result<Self> {
        let can_lock = |file: &File| !matches!(file.try_lock(), Err(TryLockError::Error(_)));
        let file = File::open(folder).ok().filter(can_lock).map_or_else(|| File::create(folder.join(FILE)), Ok);
        let file = file.with_context(|| format!("cannot write in {}", folder.display()))?;
        for _ in 0..TRIES {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
                // Some network file systems have no locks.
                _ => return Ok(Self(file)),
            }
        }
        bail!("another run is using {}; wait until it ends, or work in a copy of the folder", folder.display())
    }
}

impl Drop for Lock {
    /// Closing is not enough while a child that is being spawned shares the handle.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}
