//! A buffer on the device for the first fault and for a log of losses, so that the host need not wait for either.

use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};

use crate::Gpu;
use crate::chain::is_finite;
use crate::gpu::{buffer, launch};

/// How many steps may be logged between two readings.
pub const LOG_CAPACITY: usize = 1024;

const IS_RAISED: usize = 0;
const CHECK: usize = 1;
const VALUES: usize = 2;
const LOGGED_AT_FAULT: usize = 6;
const LOGGED: usize = 7;
const LOG: usize = 8;
pub const STATUS_WORDS: usize = LOG + 2 * LOG_CAPACITY;

/// The caller's number for a place that can fail.
pub type CheckId = u32;

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub check: CheckId,
    pub values: [i64; 2],
    /// How many steps had been logged.
    pub logged: u32,
}

pub struct Status(Vec<u32>);

impl Status {
    pub fn fault(&self) -> Option<Fault> {
        let value = |at: usize| i64::from(self.0[at]) | i64::from(self.0[at + 1]) << 32;
        let values = [value(VALUES), value(VALUES + 2)];
        (self.0[IS_RAISED] != 0).then(|| Fault { check: self.0[CHECK], values, logged: self.0[LOGGED_AT_FAULT] })
    }

    /// The count wraps around.
    pub fn logged(&self) -> u32 {
        self.0[LOGGED]
    }

    /// The loss of one of the last [`LOG_CAPACITY`] steps, and the number of its terms.
    pub fn entry(&self, step: u32) -> (f32, u64) {
        let at = LOG + 2 * (step as usize % LOG_CAPACITY);
        (f32::from_bits(self.0[at]), self.0[at + 1].into())
    }
}

impl Gpu {
    /// Waits for the device.
    pub fn read_status(&self) -> Result<Status, ServerError> {
        Ok(Status(bytemuck::pod_collect_to_vec(&self.client.read_one(self.status.clone())?)))
    }

    /// A loss that is not finite is a fault instead, with its bits as the value.
    pub fn log(&self, loss: &Handle, terms: &Handle, check: CheckId) {
        launch!(self, log, 1, buffer(loss), buffer(terms), buffer(&self.status), check);
    }
}

#[cube(launch, create_dummy_kernel)]
fn log(loss: &[f32], terms: &[i64], status: &mut [Atomic<u32>], check: u32) {
    if UNIT_POS == 0 {
        if is_finite(loss[0]) {
            let at = LOG + 2 * (status[LOGGED].fetch_add(1) as usize % LOG_CAPACITY);
            status[at].store(u32::reinterpret(loss[0]));
            status[at + 1].store(u32::cast_from(terms[0]));
        } else {
            raise(status, check, i64::cast_from(u32::reinterpret(loss[0])), 0i64);
        }
    }
}

/// Only the first fault is kept.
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

#[cube]
pub fn is_raised(status: &mut [Atomic<u32>]) -> bool {
    status[IS_RAISED].load() != 0
}
