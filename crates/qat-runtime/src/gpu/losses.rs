//! The log of losses, on the device.

use anyhow::{Error, Result};
use qat_kernels_gpu::{CheckId, LOG_CAPACITY};

use super::engine::GpuEngine;
use super::{exclusive, tensors};
use crate::array::Array;
use crate::buffer::Buffer;
use crate::check::Check;
use crate::losses::{LossLog, StepLoss};

/// A log that lies in the GPU's status buffer, so that adding to it does not wait for the device.
pub struct DeviceLosses {
    engine: GpuEngine,
    /// The check that a loss which is not finite raises.
    check: CheckId,
    /// How many steps [`LossLog::take`] has returned, as the device counts: it wraps around, and a
    /// fault resets it.
    taken: u32,
}

impl DeviceLosses {
    /// A log on an engine whose status nobody else uses.
    pub fn new(engine: GpuEngine) -> Self {
        Self {
            check: engine.check_id(None, Check::Loss),
            engine,
            taken: 0,
        }
    }
}

impl LossLog for DeviceLosses {
    fn add(&mut self, loss: Buffer, terms: Buffer) -> Result<()> {
        exclusive(|| {
            let loss = loss.into_array(&self.engine)?.to_float();
            let terms = Array::Int(terms.into_array(&self.engine)?.int());
            self.engine.gpu.log(
                &tensors::of(&loss).handle,
                &tensors::of(&terms).handle,
                self.check,
            );
            Ok(())
        })
    }

    fn capacity(&self) -> usize {
        LOG_CAPACITY
    }

    fn take(&mut self) -> (Vec<StepLoss>, Option<Error>) {
        let status = match exclusive(|| self.engine.read_status()) {
            Ok(status) => status,
            Err(error) => return (Vec::new(), Some(error)),
        };
        let mut end = status.logged();
        let mut error = None;
        if let Some(fault) = status.fault() {
            let (described, check) = self.engine.describe(fault);
            // Gradients are checked after their step's loss is logged, so that step does not count.
            end = match check {
                Check::Gradient(_) => fault.logged.wrapping_sub(1),
                _ => fault.logged,
            };
            error = Some(described);
        }
        let count = (end.wrapping_sub(self.taken) as usize).min(LOG_CAPACITY) as u32;
        let entries = (0..count).map(|step| status.entry(self.taken.wrapping_add(step)));
        let losses = entries
            .map(|(loss, terms)| StepLoss { loss, terms })
            .collect();
        self.taken = if error.is_some() { 0 } else { end };
        (losses, error)
    }
}
