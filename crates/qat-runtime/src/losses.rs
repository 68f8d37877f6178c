//! The losses of training steps, kept where they were computed until somebody wants them.

use anyhow::{Context, Error, Result};

use crate::buffer::Buffer;
use crate::check::ensure_finite_loss;

/// The loss of one training step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepLoss {
    /// The mean of the loss's terms.
    pub loss: f32,
    /// How many terms it is the mean of.
    pub terms: u64,
}

impl StepLoss {
    /// The loss of a rank that has no samples.
    pub const NONE: Self = Self {
        loss: 0.0,
        terms: 0,
    };
}

/// A log of the losses of training steps, which lets the host go on without waiting for each.
pub trait LossLog: Send + Sync {
    /// Logs a step's loss and the number of its terms.
    ///
    /// Call it between a step's backward pass and its update. A loss that is not finite is an
    /// error, here or in [`LossLog::take`], and then no later update changes anything.
    fn add(&mut self, loss: Buffer, terms: Buffer) -> Result<()>;

    /// The most steps that may be added before they are taken. It is 1 where taking them costs
    /// nothing.
    fn capacity(&self) -> usize;

    /// Waits for the steps since the last call. Returns those that went well, and what stopped the
    /// one after them.
    fn take(&mut self) -> (Vec<StepLoss>, Option<Error>);
}

/// The log of a device whose runs end before they return.
#[derive(Default)]
pub struct HostLosses(Vec<StepLoss>);

impl LossLog for HostLosses {
    fn add(&mut self, loss: Buffer, terms: Buffer) -> Result<()> {
        let number = |buffer: Buffer| {
            buffer
                .into_host()?
                .to_f64()
                .pop()
                .context("the loss is empty")
        };
        let step = StepLoss {
            loss: number(loss)? as f32,
            terms: number(terms)? as u64,
        };
        ensure_finite_loss(step.loss)?;
        self.0.push(step);
        Ok(())
    }

    fn capacity(&self) -> usize {
        1
    }

    fn take(&mut self) -> (Vec<StepLoss>, Option<Error>) {
        (std::mem::take(&mut self.0), None)
    }
}
