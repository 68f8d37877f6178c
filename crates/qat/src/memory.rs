//! Work that makes itself smaller when it does not fit in memory.

use anyhow::{Error, Result};
use qat_runtime::OutOfMemory;

pub fn is_out_of_memory(error: &Error) -> bool {
    error.is::<OutOfMemory>()
}

/// Runs `work` with this batch size, and with half of the last for as long as that does not fit.
pub fn with_fitting_batch<T>(mut batch_size: usize, mut work: impl FnMut(usize) -> Result<T>) -> Result<T> {
    loop {
        match work(batch_size) {
            Err(error) if is_out_of_memory(&error) && batch_size > 1 => batch_size = batch_size.div_ceil(2),
            outcome => return outcome,
        }
    }
}
