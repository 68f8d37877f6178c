//! Counts what passes between the host and the GPUs of this process, so that tests can hold a step to its budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::logging::{LaunchObservation, LaunchObserver};

#[derive(Clone, Copy)]
pub enum Event {
    Upload,
    Readback,
    Replay,
    Launch,
}

static COUNTS: [AtomicU64; 4] = [const { AtomicU64::new(0) }; 4];

pub fn count(event: Event) {
    COUNTS[event as usize].fetch_add(1, Ordering::Relaxed);
}

/// Does `record`, and returns the launches that it made without running them.
pub fn recorded_launches(record: impl FnOnce()) -> u64 {
    let launches = &COUNTS[Event::Launch as usize];
    let before = launches.load(Ordering::Relaxed);
    record();
    launches.swap(before, Ordering::Relaxed).wrapping_sub(before)
}

pub fn count_replay(launches: u64) {
    count(Event::Replay);
    COUNTS[Event::Launch as usize].fetch_add(launches, Ordering::Relaxed);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub uploads: u64,
    pub readbacks: u64,
    /// Of captured runs. A capture refuses any transfer, so a replay hides none.
    pub replays: u64,
    /// Of burn's kernels and ours, those within replays included.
    pub launches: u64,
}

struct Launches;

impl LaunchObserver for Launches {
    fn launched(&self, _: &'static str) {
        count(Event::Launch);
    }
}

impl Traffic {
    /// Of all threads, while `work` runs.
    pub fn during(work: impl FnOnce()) -> Self {
        let _observation = LaunchObservation::new(Arc::new(Launches));
        let take = || COUNTS.each_ref().map(|count| count.swap(0, Ordering::Relaxed));
        take();
        work();
        let [uploads, readbacks, replays, launches] = take();
        Self { uploads, readbacks, replays, launches }
    }
}
