//! Finds out that a run does not fit in memory, before a failed allocation aborts the process.

use std::hint::black_box;

/// The error of a run that does not fit in memory. It says what does not. A smaller batch may fit.
#[derive(Debug)]
pub struct OutOfMemory(pub String);

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}; use a smaller batch size or smaller samples, or more memory",
            self.0
        )
    }
}

impl std::error::Error for OutOfMemory {}

/// Returns whether so many bytes could be allocated now. It touches no page.
pub fn can_reserve(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let fits = trial.try_reserve_exact(bytes).is_ok();
    // An allocation that nothing reads may be optimized away.
    black_box(trial);
    fits
}
