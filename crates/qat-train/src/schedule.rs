//! Learning-rate schedules.

use std::f64::consts::PI;
use std::fmt;

use serde::Serialize;

/// How the learning rate goes on after its warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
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

pub(crate) const SCHEDULES: [Schedule; 3] =
    [Schedule::Constant, Schedule::Linear, Schedule::Cosine];

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The learning rate of each update of a run.
#[derive(Clone, Copy, Debug)]
pub struct LearningRates {
    /// The shape of the curve after the warm-up.
    pub schedule: Schedule,
    /// The rate at the end of the warm-up.
    pub peak_rate: f32,
    /// The number of updates, those of the warm-up included.
    pub total_steps: u64,
    /// The number of updates over which the rate rises from 0.
    pub warmup_steps: u64,
}

impl LearningRates {
    /// Returns the rate of the update that follows `completed` others.
    pub fn after(&self, completed: u64) -> f32 {
        let falling_steps = self.total_steps.saturating_sub(self.warmup_steps).max(1);
        let share_left = self.total_steps.saturating_sub(completed) as f64 / falling_steps as f64;
        let share_of_peak = match self.schedule {
            _ if completed < self.warmup_steps => completed as f64 / self.warmup_steps as f64,
            Schedule::Constant => 1.0,
            Schedule::Linear => share_left,
            Schedule::Cosine => 0.5 * (1.0 - (PI * share_left).cos()),
        };
        (f64::from(self.peak_rate) * share_of_peak) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cosine_and_constant_schedules() {
        let rates = |schedule, warmup_steps| {
            let rates = LearningRates {
                schedule,
                peak_rate: 1.0,
                total_steps: 4,
                warmup_steps,
            };
            [0, 1, 2, 4, 9].map(|step| rates.after(step))
        };
        assert_eq!(
            rates(Schedule::Cosine, 0),
            [1.0, 0.853_553_4, 0.5, 0.0, 0.0]
        );
        assert_eq!(rates(Schedule::Constant, 2), [0.0, 0.5, 1.0, 1.0, 1.0]);
    }
}
