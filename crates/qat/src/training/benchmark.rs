//! The time of a training step.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;

use crate::error::public;
use crate::{Dataset, Device, Result, Trainer};

const LEAST_STEPS: usize = 5;
const LEAST_TIME: Duration = Duration::from_secs(2);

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
pub fn benchmark(artifacts: impl AsRef<Path>, batch: &Dataset, device: &Device) -> Result<Benchmark> {
    let mut trainer = Trainer::new(artifacts, device)?;
    trainer.optimizer.set_learning_rate(1e-5);
    public(|| {
        let samples = batch.arrays.select(trainer.module.data_inputs())?;
        let rows: Vec<usize> = (0..samples.count()?).collect();
        let mut step = || trainer.step(&samples, &rows).with_context(|| format!("a step on {}", batch.describe()));
        // The first step plans, and the second still finds some of its memory fresh.
        let first_loss = step()?.loss;
        step()?;
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < LEAST_STEPS || began.elapsed() < LEAST_TIME {
            let start = Instant::now();
            step()?;
            times.push(start.elapsed());
        }
        times.sort_unstable();
        let step_ms = times[times.len() / 2].as_secs_f64() * 1000.0;
        Ok(Benchmark { step_ms, first_loss, steps: times.len(), batch_size: rows.len() })
    })
}
