//! Measures the time of a training step.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use qat_data::{Dataset, Order};
use qat_eval::data::describe;
use qat_eval::scoring::ensure_same_device_kind;
use serde::Serialize;

use crate::trainer::Trainer;

/// So small that the timed steps hardly change the model.
pub(crate) const TIMING_LEARNING_RATE: f32 = 1e-5;
const MIN_TIMINGS: usize = 5;
const MIN_TIME: Duration = Duration::from_secs(2);
/// A GPU captures its step within so many.
const GPU_WARM_UP_STEPS: usize = 4;
/// A GPU is timed over series of steps that take about so long.
const GPU_SERIES_TIME: Duration = Duration::from_millis(50);

/// The time of a training step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The median time of a whole step, in milliseconds.
    pub step_ms: f64,
    /// The loss before any update.
    pub first_loss: f32,
    /// How many steps were timed.
    pub steps: usize,
    /// The number of samples in each step.
    pub batch_size: usize,
    /// Why the step was slower than the device allows, if a GPU could not capture it, or
    /// the ranks could not use NCCL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

/// Times a trainer's step for a few seconds, with all of `batch` as one batch.
pub fn benchmark(trainer: &mut Trainer, batch: &Dataset) -> Result<Benchmark> {
    let ranks = trainer.ranks;
    let samples = batch.select(trainer.module.data_inputs())?;
    ensure_same_device_kind(&trainer.module.device, ranks)?;
    let batch_size = samples.count()?;
    trainer.module.fixed_batch_size = samples.fixed_batch_size();
    let mut feed = trainer.feed(
        &samples,
        trainer.share_of(Order::plain(batch_size, batch_size))?,
        0..u64::MAX,
    )?;
    trainer.optimizer.learning_rate = TIMING_LEARNING_RATE;
    let max_series = trainer.losses.capacity();
    // Returns the first loss of a series of steps, and the time of one step.
    let mut run_series = |steps: usize| {
        let start = Instant::now();
        let error = (0..steps)
            .try_for_each(|_| trainer.start_step(&mut feed))
            .err();
        let losses = trainer
            .wait(error)
            .with_context(|| format!("a step on {}", describe(batch)))?;
        anyhow::Ok((losses[0].loss, start.elapsed() / steps as u32))
    };

    // The first step plans, and the second still finds some of its memory fresh.
    let (first_loss, _) = run_series(1)?;
    let mut series = 1;
    for _ in 0..GPU_WARM_UP_STEPS.min(max_series) {
        let (_, time) = run_series(1)?;
        series = ranks.run_on_root("warms up", || {
            Ok((GPU_SERIES_TIME.div_duration_f64(time) as usize).clamp(1, max_series))
        })?;
    }
    let began = Instant::now();
    let mut times = Vec::new();
    while ranks.any(
        "times its steps",
        times.len() < MIN_TIMINGS || began.elapsed() < MIN_TIME,
    )? {
        let (_, time) = run_series(series)?;
        times.push(time);
    }
    times.sort_unstable();
    let step_ms = times[times.len() / 2].as_secs_f64() * 1000.0;
    Ok(Benchmark {
        step_ms,
        first_loss,
        steps: times.len() * series,
        batch_size,
        notice: Some(trainer.notices().join("; ")).filter(|all| !all.is_empty()),
    })
}
