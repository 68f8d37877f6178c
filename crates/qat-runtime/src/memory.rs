//! Work that makes itself smaller when it does not fit in memory.

use anyhow::{Error, Result};
use qat_base::error::find;
use qat_plan::OutOfMemory;

/// The batch size to start from where all activations of a batch are held at once.
pub const PROBE_BATCH_SIZE: usize = 16;

/// Whether the error says that a plan did not fit in the device's memory.
pub fn is_out_of_memory(error: &Error) -> bool {
    find::<OutOfMemory>(error).is_some()
}

/// Runs `work` with this batch size, and halves the size for as long as that does not fit.
pub fn with_fitting_batch<T>(
    mut batch_size: usize,
    mut work: impl FnMut(usize) -> Result<T>,
) -> Result<T> {
    loop {
        match work(batch_size) {
            Err(error) if is_out_of_memory(&error) && batch_size > 1 => {
                batch_size = batch_size.div_ceil(2)
            }
            outcome => return outcome,
        }
    }
}
