//! The time of a training step.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use qat_data::{Feed, Order};
use serde::Serialize;

use crate::error::public;
use crate::{Dataset, Device, Result, Trainer};

const LEAST_STEPS: usize = 5;
const LEAST_TIME: Duration = Duration::from_secs(2);
/// A GPU captures its step within so many, and is timed over runs of steps that take about so long.
const GPU_WARM_UP_STEPS: usize = 4;
const GPU_RUN_TIME: Duration = Duration::from_millis(50);

/// The result of [`benchmark`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The median time of a whole step, in milliseconds.
    pub step_ms: f64,
    /// The loss before any update.
    pub first_loss: f32,
    /// How many steps were timed.
    pub steps: usize,
    /// The samples in each.
    pub batch_size: usize,
}

/// Times the step that a [`Trainer`] takes, with all of `batch` as one batch, for a few seconds. Nothing is saved.
/// Several [ranks](crate::Ranks) divide the batch.
pub fn benchmark(artifacts: impl AsRef<Path>, batch: &Dataset, device: &Device) -> Result<Benchmark> {
    let mut trainer = Trainer::new(artifacts, device)?;
    trainer.optimizer.set_learning_rate(1e-5);
    public(|| trainer.ranks.together(|| trainer.time_steps(batch)))
}

impl Trainer {
    fn time_steps(&mut self, batch: &Dataset) -> anyhow::Result<Benchmark> {
        let (samples, ranks) = (batch.arrays.select(self.module.data_inputs())?, self.ranks);
        self.module.device.ensure_same_kind(ranks)?;
        let batch_size = samples.count()?;
        let mut feed = Feed::new(&samples, self.share_of(Order::plain(batch_size, batch_size))?, 0..u64::MAX)?;
        let capacity = self.losses.capacity();
        // The first loss, and the time of a step.
        let mut run = |steps: usize| {
            let start = Instant::now();
            let started = (0..steps).try_for_each(|_| self.start_step(&mut feed));
            let (losses, error) = self.losses.take();
            error.map_or(started, Err).with_context(|| format!("a step on {}", batch.describe()))?;
            anyhow::Ok((losses[0].loss, start.elapsed() / steps as u32))
        };
        // The first step plans, and the second still finds some of its memory fresh.
        let (first_loss, _) = run(1)?;
        let mut length = 1;
        for _ in 0..GPU_WARM_UP_STEPS.min(capacity) {
            let pace = run(1)?.1;
            length = ranks.led("warms up", || Ok((GPU_RUN_TIME.div_duration_f64(pace) as usize).clamp(1, capacity)))?;
        }
        let (began, mut times) = (Instant::now(), Vec::new());
        while ranks.any("times its steps", times.len() < LEAST_STEPS || began.elapsed() < LEAST_TIME)? {
            times.push(run(length)?.1);
        }
        times.sort_unstable();
        let step_ms = times[times.len() / 2].as_secs_f64() * 1000.0;
        Ok(Benchmark { step_ms, first_loss, steps: times.len() * length, batch_size })
    }
}
