//! Learning-rate schedules.

use crate::Optimizer;

/// How the learning rate goes on after its warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// It stays at its peak.
    Constant,
    /// It falls to 0 in a straight line, as with ONNX Runtime's `LinearLRScheduler`.
    Linear,
    /// It falls to 0 along half a cosine wave.
    #[default]
    Cosine,
}

/// Sets an [`Optimizer`]'s rate from the number of updates that it has made.
///
/// ```
/// let scheduler = qat::Scheduler::new(qat::Schedule::Linear, 0.1, 6).with_warmup(2);
/// let rates: Vec<f32> = (0..7).map(|step| scheduler.rate_at(step)).collect();
/// assert_eq!(rates, [0.0, 0.05, 0.1, 0.075, 0.05, 0.025, 0.0]);
/// ```
#[derive(Clone, Debug)]
pub struct Scheduler {
    schedule: Schedule,
    peak_rate: f32,
    total_steps: u64,
    warmup_steps: u64,
}

impl Scheduler {
    /// A schedule over `total_steps` updates, with no warm-up.
    pub fn new(schedule: Schedule, peak_rate: f32, total_steps: u64) -> Self {
        Self { schedule, peak_rate, total_steps, warmup_steps: 0 }
    }

    /// Makes the rate rise from 0 over the first `steps` of the updates.
    #[must_use]
    pub fn with_warmup(self, steps: u64) -> Self {
        Self { warmup_steps: steps, ..self }
    }

    /// The rate of the update that follows `completed` others.
    pub fn rate_at(&self, completed: u64) -> f32 {
        let falling_steps = self.total_steps.saturating_sub(self.warmup_steps).max(1);
        let left = self.total_steps.saturating_sub(completed) as f64 / falling_steps as f64;
        let share = match self.schedule {
            _ if completed < self.warmup_steps => completed as f64 / self.warmup_steps as f64,
            Schedule::Constant => 1.0,
            Schedule::Linear => left,
            Schedule::Cosine => 0.5 * (1.0 - (std::f64::consts::PI * left).cos()),
        };
        (f64::from(self.peak_rate) * share) as f32
    }

    /// Sets the rate for the optimizer's next update. Call it before each one.
    pub fn step(&self, optimizer: &mut Optimizer) {
        optimizer.set_learning_rate(self.rate_at(optimizer.completed_steps()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cosine_and_constant_schedules() {
        let rates = |scheduler: Scheduler| [0, 1, 2, 4, 9].map(|step| scheduler.rate_at(step));
        assert_eq!(rates(Scheduler::new(Schedule::Cosine, 1.0, 4)), [1.0, 0.853_553_4, 0.5, 0.0, 0.0]);
        assert_eq!(rates(Scheduler::new(Schedule::Constant, 1.0, 4).with_warmup(2)), [0.0, 0.5, 1.0, 1.0, 1.0]);
    }
}
