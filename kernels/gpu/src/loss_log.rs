//! Adds a step's loss to the log in the status buffer.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::float_bits::{QUIET_NAN, is_finite};
use crate::gpu::{Gpu, buffer, launch};
use crate::guard::Guard;
use crate::status::{CheckId, LOG, LOG_CAPACITY, LOGGED, NEEDS_FLOATS, raise};

impl Gpu {
    /// Logs a loss and the number of its terms. A loss that is not finite raises `check` instead,
    /// with its bits as the value. So does that of a run which has lost a NaN in a byte.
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
fn log(loss: &[f32], terms: &[i64], status: &mut [Atomic<u32>], check: u32, guard: &mut Guard) {
    if UNIT_POS == 0 {
        let is_spoiled = status[NEEDS_FLOATS].load() != 0;
        let bits = select(is_spoiled, QUIET_NAN, u32::reinterpret(loss[0]));
        if is_finite(f32::reinterpret(bits)) {
            let at = LOG + 2 * (status[LOGGED].fetch_add(1) as usize % LOG_CAPACITY);
            status[at].store(bits);
            status[at + 1].store(u32::cast_from(terms[0]));
        } else {
            raise(status, check, i64::cast_from(bits), 0i64);
        }
    }
    guard.check_accesses();
}
