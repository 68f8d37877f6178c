//! The optimizer, and the scheduler of its learning rate.

use qat_base::ErrorKind;
use qat_train::schedule::{LearningRates, Schedule};

use super::module::Module;
use crate::error::{Result, public};

/// Applies the gradients in a [`Module`]'s state, by running the optimizer graph of its artifacts.
pub struct Optimizer {
    inner: qat_train::optimizer::Optimizer,
}

impl Optimizer {
    /// Makes the optimizer of a module. The learning rate starts at 0.001. Moments and the step
    /// come from the state, or start at zero.
    pub fn new(module: &Module) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            Ok(Self {
                inner: qat_train::optimizer::Optimizer::new(&module.inner)?,
            })
        })
    }

    /// Makes one update. The gradients stay; [`Module::lazy_reset_grad`] clears them. A gradient
    /// that is not finite is an error, and changes nothing.
    pub fn step(&mut self) -> Result<()> {
        public(ErrorKind::InvalidOption, || self.inner.step())
    }

    /// Returns the learning rate of the next update.
    pub fn learning_rate(&self) -> f32 {
        self.inner.learning_rate
    }

    /// Sets the learning rate of the next updates.
    pub fn set_learning_rate(&mut self, rate: f32) {
        self.inner.learning_rate = rate;
    }
}

/// Sets an [`Optimizer`]'s learning rate from the number of updates that it has made.
///
/// ```
/// let scheduler = qat::Scheduler::new(qat::Schedule::Linear, 0.1, 6).with_warmup(2);
/// let rates: Vec<f32> = (0..7).map(|step| scheduler.rate_at(step)).collect();
/// assert_eq!(rates, [0.0, 0.05, 0.1, 0.075, 0.05, 0.025, 0.0]);
/// ```
#[derive(Clone, Debug)]
pub struct Scheduler(LearningRates);

impl Scheduler {
    /// Makes a schedule over `total_steps` updates, with no warm-up.
    pub fn new(schedule: Schedule, peak_rate: f32, total_steps: u64) -> Self {
        Self(LearningRates {
            schedule,
            peak_rate,
            total_steps,
            warmup_steps: 0,
        })
    }

    /// Makes the rate rise from 0 over the first `steps` of the updates.
    #[must_use]
    pub fn with_warmup(self, steps: u64) -> Self {
        Self(LearningRates {
            warmup_steps: steps,
            ..self.0
        })
    }

    /// Returns the rate of the update that follows `completed` others.
    pub fn rate_at(&self, completed: u64) -> f32 {
        self.0.after(completed)
    }

    /// Sets the rate for the optimizer's next update. Call it before each one.
    pub fn step(&self, optimizer: &mut Optimizer) {
        optimizer.set_learning_rate(self.rate_at(optimizer.inner.completed_steps()));
    }
}
