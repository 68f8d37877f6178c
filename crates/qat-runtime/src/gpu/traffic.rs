//! Counts what passes between the host and the GPUs of this process, so that tests can hold a step to its budget.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub enum Event {
    Upload,
    Readback,
    Replay,
}

static COUNTS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

pub fn count(event: Event) {
    COUNTS[event as usize].fetch_add(1, Ordering::Relaxed);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub uploads: u64,
    pub readbacks: u64,
    /// Of captured runs. A capture refuses any transfer, so a replay hides none.
    pub replays: u64,
}

impl Traffic {
    /// The counts since the last call.
    pub fn take() -> Self {
        let [uploads, readbacks, replays] = COUNTS.each_ref().map(|count| count.swap(0, Ordering::Relaxed));
        Self { uploads, readbacks, replays }
    }
}
