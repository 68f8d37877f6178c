//! Counts what passes between the host and the GPUs of this process, so that tests can hold a step
//! to its budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::logging::{LaunchObservation, LaunchObserver};

/// Something that is counted.
#[derive(Clone, Copy)]
pub enum Event {
    /// A copy from the host to a GPU.
    Upload,
    /// A copy from a GPU to the host, which waits for it.
    Readback,
    /// A replay of a captured run.
    Replay,
    /// The launch of one kernel.
    Launch,
    /// The capture of a run.
    Capture,
    /// One byte of a tensor that is read back.
    ByteRead,
}

/// The count of each [`Event`].
static COUNTS: [AtomicU64; 6] = [const { AtomicU64::new(0) }; 6];

/// Counts one event.
pub fn count(event: Event) {
    COUNTS[event as usize].fetch_add(1, Ordering::Relaxed);
}

/// Counts the readback of a tensor of so many bytes.
pub fn count_readback(bytes: usize) {
    count(Event::Readback);
    COUNTS[Event::ByteRead as usize].fetch_add(bytes as u64, Ordering::Relaxed);
}

/// Does `record`, and returns the launches that it made without running them.
pub fn recorded_launches(record: impl FnOnce()) -> u64 {
    let launches = &COUNTS[Event::Launch as usize];
    let before = launches.load(Ordering::Relaxed);
    record();
    launches
        .swap(before, Ordering::Relaxed)
        .wrapping_sub(before)
}

/// Counts a replay, and the launches within it.
pub fn count_replay(launches: u64) {
    count(Event::Replay);
    COUNTS[Event::Launch as usize].fetch_add(launches, Ordering::Relaxed);
}

/// The counts of what passed between the host and the GPUs in some span of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The copies from the host to a GPU.
    pub uploads: u64,
    /// The copies from a GPU to the host.
    pub readbacks: u64,
    /// The replays of captured runs. A capture refuses any transfer, so a replay hides none.
    pub replays: u64,
    /// The launches of burn's kernels and ours, those within replays included.
    pub launches: u64,
    /// The runs that were captured. Each waits for the device.
    pub captures: u64,
    /// The bytes of the tensors that were read back.
    pub bytes_read: u64,
}

/// Counts the launches that CubeCL reports.
struct LaunchCounter;

impl LaunchObserver for LaunchCounter {
    fn launched(&self, _: &'static str) {
        count(Event::Launch);
    }
}

impl Traffic {
    /// Counts the traffic of all threads while `work` runs.
    pub fn during(work: impl FnOnce()) -> Self {
        let _observation = LaunchObservation::new(Arc::new(LaunchCounter));
        let take = || {
            COUNTS
                .each_ref()
                .map(|count| count.swap(0, Ordering::Relaxed))
        };
        take();
        work();
        let [uploads, readbacks, replays, launches, captures, bytes_read] = take();
        Self {
            uploads,
            readbacks,
            replays,
            launches,
            captures,
            bytes_read,
        }
    }
}
