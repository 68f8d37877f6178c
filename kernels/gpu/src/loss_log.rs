//! Adds a step's loss to the log in the status buffer.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::float_bits::is_finite;
use crate::gpu::{Gpu, buffer, launch};
use crate::status::{CheckId, LOG, LOG_CAPACITY, LOGGED, raise};

impl Gpu {
    /// Logs a loss and the number of its terms. A loss that is not finite raises `check` instead,
    /// with its bits as the value.
    pub fn log(&self, loss: &Handle, terms: &Handle, check: CheckId) {
        launch!(
            self,
            log,
            1,
            buffer(loss),
            buffer(terms),
            buffer(&self.status),
            check
        );
    }
}

/// The kernel for [`Gpu::log`], in which one thread does all.
#[cube(launch, create_dummy_kernel)]
fn log(loss: &[f32], terms: &[i64], status: &mut [Atomic<u32>], check: u32) {
    if UNIT_POS == 0 {
        if is_finite(loss[0]) {
            let at = LOG + 2 * (status[LOGGED].fetch_add(1) as usize % LOG_CAPACITY);
            status[at].store(u32::reinterpret(loss[0]));
            status[at + 1].store(u32::cast_from(terms[0]));
        } else {
            raise(
                status,
                check,
                i64::cast_from(u32::reinterpret(loss[0])),
                0i64,
            );
        }
    }
}
