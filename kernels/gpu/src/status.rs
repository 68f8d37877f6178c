//! A buffer on the device for the first fault and for a log of losses, so that the host need not
//! wait for either.

use cubecl::prelude::*;

use crate::guard::kernel_name;

/// How many steps may be logged between two readings.
pub const LOG_CAPACITY: usize = 1024;

/// The word that is not 0 once there is a fault.
const IS_RAISED: usize = 0;
/// The word with the fault's [`CheckId`].
const CHECK: usize = 1;
/// The first of the four words with the fault's two values, the low word of each first.
const VALUES: usize = 2;
/// The word with the number of steps that had been logged at the fault.
const LOGGED_AT_FAULT: usize = 6;
/// The word with the number of steps logged.
pub const LOGGED: usize = 7;
/// The word that is not 0 once a run has met a value that cannot be stored as a level.
pub const NEEDS_FLOATS: usize = 8;
/// The word with the number of a kernel that has gone beyond its memory, in the checked mode.
pub const OVERRUN: usize = 9;
/// The first word of the log: a ring in which each step has a loss and a count of terms.
pub const LOG: usize = 10;
/// The size of the whole buffer.
pub const STATUS_WORDS: usize = LOG + 2 * LOG_CAPACITY;

/// The caller's number for a place that can fail.
pub type CheckId = u32;

/// A kernel's report that it has met bad data.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// The check that failed.
    pub check: CheckId,
    /// The offending values. Their meaning depends on the check.
    pub values: [i64; 2],
    /// How many steps had been logged.
    pub logged: u32,
}

/// A copy of the status buffer on the host.
pub struct Status(Vec<u32>);

impl Status {
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytemuck::pod_collect_to_vec(bytes))
    }

    /// The first fault since the last reset.
    pub fn fault(&self) -> Option<Fault> {
        if self.0[IS_RAISED] == 0 {
            return None;
        }
        let value = |at: usize| i64::from(self.0[at]) | i64::from(self.0[at + 1]) << 32;
        let values = [value(VALUES), value(VALUES + 2)];
        Some(Fault {
            check: self.0[CHECK],
            values,
            logged: self.0[LOGGED_AT_FAULT],
        })
    }

    /// Whether a run has met a value that cannot be stored as a level, which spoils its results.
    pub fn needs_floats(&self) -> bool {
        self.0[NEEDS_FLOATS] != 0
    }

    /// A kernel that has gone beyond a buffer or its shared memory. Only the checked mode tells.
    pub fn overrun(&self) -> Option<&'static str> {
        kernel_name(self.0[OVERRUN])
    }

    /// The number of steps logged since the last reset. It wraps around.
    pub fn logged(&self) -> u32 {
        self.0[LOGGED]
    }

    /// The loss of one of the last [`LOG_CAPACITY`] steps, and the number of its terms.
    pub fn entry(&self, step: u32) -> (f32, u64) {
        let at = LOG + 2 * (step as usize % LOG_CAPACITY);
        (f32::from_bits(self.0[at]), self.0[at + 1].into())
    }
}

/// Records a fault with two values, unless there is one already.
#[cube]
pub fn raise(status: &mut [Atomic<u32>], check: u32, first: i64, second: i64) {
    if status[IS_RAISED].exchange(1) == 0 {
        status[CHECK].store(check);
        status[VALUES].store(u32::cast_from(first));
        status[VALUES + 1].store(u32::cast_from(first >> 32));
        status[VALUES + 2].store(u32::cast_from(second));
        status[VALUES + 3].store(u32::cast_from(second >> 32));
        status[LOGGED_AT_FAULT].store(status[LOGGED].load());
    }
}

/// Records that a value cannot be stored as a level.
#[cube]
pub fn ask_for_floats(status: &mut [Atomic<u32>]) {
    status[NEEDS_FLOATS].store(1);
}

/// Whether there has been a fault.
#[cube]
pub fn is_raised(status: &mut [Atomic<u32>]) -> bool {
    status[IS_RAISED].load() != 0
}
