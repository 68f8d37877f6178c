//! The options of a run.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args};
use qat_base::ErrorKind;
use qat_base::options::{Switch, at_least_one, non_negative, one_of};
use qat_eval::loss::ClassWeights;
use qat_eval::scoring::{METRICS, Metric};
use serde::{Serialize, Serializer};

use crate::schedule::{SCHEDULES, Schedule};

const DEFAULT_LEARNING_RATE: f32 = 1e-4;

// The ranks compare every field that is serialized. So does resuming, but for the few in
// `run::settings`. Skip a field only if it cannot change the result, or is compared in another
// form.

/// The options of a training run. The defaults suit fine-tuning a trained model. `finetune` makes
/// its own choice for each that is `None`.
#[derive(Clone, Debug, Args, Serialize)]
#[command(next_help_heading = "Training")]
#[serde(bound = "")]
#[non_exhaustive]
pub struct TrainOptions<Dataset> {
    /// Data to score before training, after each epoch and at the end.
    #[arg(skip)]
    #[serde(skip)]
    pub eval_data: Option<Dataset>,
    /// Scores the eval data after every so many updates, instead of after each epoch.
    #[arg(long, value_name = "N", value_parser = at_least_one::<u64>())]
    pub eval_every: Option<u64>,
    /// What the eval data is judged by, and the best state chosen by. By default, what suits the
    /// model and the data.
    #[arg(long, value_parser = one_of(&METRICS))]
    pub metric: Option<Metric>,
    /// Passes over the data. `qat train` makes one.
    #[arg(long, value_name = "N", required = false, value_parser = at_least_one::<u64>())]
    #[serde(skip)]
    pub epochs: u64,
    /// A number of updates, instead of `epochs`. It may run into further epochs.
    #[arg(long, value_name = "N", conflicts_with = "epochs", value_parser = at_least_one::<u64>())]
    #[serde(skip)]
    pub steps: Option<u64>,
    /// Samples per update, over all ranks; 32 by default. The last batch of an epoch may be short.
    #[arg(long, value_name = "N", required = false, value_parser = at_least_one::<usize>())]
    pub batch_size: usize,
    /// The peak learning rate. In `qat train` it is 1e-4 by default.
    #[arg(long = "lr", value_name = "X", value_parser = non_negative)]
    #[serde(rename = "lr", serialize_with = "rate_or_default")]
    pub learning_rate: Option<f32>,
    /// How the learning rate goes on after any warm-up; cosine by default.
    #[arg(long, required = false, value_parser = one_of(&SCHEDULES))]
    pub schedule: Schedule,
    /// Updates over which the learning rate rises from 0. In `qat train` there are none by default.
    #[arg(long, value_name = "N")]
    #[serde(serialize_with = "or_zero")]
    pub warmup_steps: Option<u64>,
    /// Whether each epoch has a new order; true by default.
    #[arg(long = "no-shuffle", action = ArgAction::SetFalse, help = "Takes the samples in the file's order")]
    #[serde(rename = "no_shuffle", serialize_with = "negated")]
    pub shuffle: bool,
    /// Decides the order of the samples; 0 by default.
    #[arg(long, value_name = "N", required = false)]
    pub seed: u64,
    /// Class weights instead of those that the artifacts were generated with.
    #[arg(skip)]
    pub class_weights: Option<ClassWeights>,
    /// Before training, fits the learned scales and the free zero points to the least rounding and
    /// clipping error, if that lowers the loss. It needs `learn_scales`.
    #[arg(long, switch())]
    pub refit: bool,
    /// Before training, measures the statistics of each BatchNormalization anew, if that lowers the
    /// loss.
    #[arg(long, switch())]
    pub reestimate_batch_norm: bool,
    /// Scores and saves a moving average of the parameters over about so many updates. The default
    /// is 0, for none.
    #[arg(long, value_name = "N")]
    #[serde(serialize_with = "or_zero")]
    pub average_steps: Option<u64>,
    /// How strongly 4-bit weights are pulled toward their levels, so that they stop oscillating
    /// between two. The default is 0, for not at all.
    ///
    /// The pull grows from a quarter of the run on, to this many times the learning rate for a
    /// weight that is a whole step away.
    #[arg(long, value_name = "X", value_parser = non_negative)]
    #[serde(serialize_with = "or_zero")]
    pub dampening: Option<f32>,
    /// Saves the state that does best on the eval data, instead of the last.
    ///
    /// The `metric` decides if there is one. Otherwise the loss does, among the states that the
    /// usual metric finds no worse than the initial one.
    #[arg(long, switch())]
    pub keep_best: bool,
    /// A file for one JSON line per step, with step, epoch, loss and lr.
    #[arg(id = "metrics", long, value_name = "FILE")]
    #[serde(skip)]
    pub metrics_file: Option<PathBuf>,
    /// Runs each batch in so many parts, which takes less memory and gives the same update; 1 by
    /// default.
    #[arg(long, value_name = "N", required = false, value_parser = at_least_one::<usize>())]
    pub accumulate: usize,
    /// Also saves after every so many updates. A run always saves every two minutes, and when it is
    /// stopped.
    #[arg(long, value_name = "STEPS", value_parser = at_least_one::<u64>())]
    pub save_every: Option<u64>,
    /// The time between saves; two minutes by default. It grows where saving would take over a
    /// twentieth of the run.
    #[arg(skip)]
    #[serde(skip)]
    pub save_interval: Duration,
    /// Goes on from trained.safetensors, if that exists, to the same result as if its run had never
    /// stopped. The data and the other options must be those of that run.
    #[arg(long, conflicts_with = "overwrite")]
    pub resume: bool,
    /// Once this is set, as by a signal handler, the run saves after its current step and ends with
    /// an error.
    #[arg(skip)]
    #[serde(skip)]
    pub stop: Option<Arc<AtomicBool>>,
    /// Replaces an existing trained.safetensors. Training then starts from checkpoint.safetensors.
    #[arg(long)]
    #[serde(skip)]
    pub overwrite: bool,
    /// About how long a GPU runs on before its losses are fetched, for the observer and the
    /// metrics; one second by default. Fetching makes it wait. A CPU reports each step at once.
    #[arg(skip)]
    #[serde(skip)]
    pub report_interval: Duration,
}

impl<Dataset> Default for TrainOptions<Dataset> {
    fn default() -> Self {
        Self {
            eval_data: None,
            eval_every: None,
            metric: None,
            epochs: 1,
            steps: None,
            batch_size: 32,
            learning_rate: None,
            schedule: Schedule::default(),
            warmup_steps: None,
            shuffle: true,
            seed: 0,
            class_weights: None,
            refit: false,
            reestimate_batch_norm: false,
            average_steps: None,
            dampening: None,
            keep_best: false,
            metrics_file: None,
            accumulate: 1,
            save_every: None,
            save_interval: Duration::from_secs(120),
            resume: false,
            stop: None,
            overwrite: false,
            report_interval: Duration::from_secs(1),
        }
    }
}

// Numbers are compared as `Display` writes them, which is how checkpoints store them.

fn rate_or_default<S: Serializer>(rate: &Option<f32>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&rate.unwrap_or(DEFAULT_LEARNING_RATE))
}

fn or_zero<T: Copy + Default + Display, S: Serializer>(
    number: &Option<T>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&number.unwrap_or_default())
}

fn negated<S: Serializer>(is_on: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(!is_on)
}

// These are free functions, as methods would be part of the public API.

/// Returns the highest learning rate of a run.
pub(crate) fn peak_rate<D>(options: &TrainOptions<D>) -> f32 {
    options.learning_rate.unwrap_or(DEFAULT_LEARNING_RATE)
}

/// Returns how many samples run at once, if so many ranks share them.
pub fn part_size<D>(options: &TrainOptions<D>, ranks: usize) -> usize {
    options
        .batch_size
        .div_ceil(options.accumulate.saturating_mul(ranks).max(1))
}

/// Returns the number of updates in a run on so many samples. The batch size must not be 0.
pub fn total_steps<D>(options: &TrainOptions<D>, samples: usize) -> u64 {
    let steps_per_epoch = samples.div_ceil(options.batch_size) as u64;
    options
        .steps
        .unwrap_or(options.epochs.saturating_mul(steps_per_epoch))
}

/// Refuses to replace a trained checkpoint, unless the options say so.
pub fn ensure_may_write<D>(options: &TrainOptions<D>, checkpoint: &Path) -> Result<()> {
    ensure!(
        options.overwrite || options.resume || !checkpoint.exists(),
        ErrorKind::Conflict.error(format!(
            "{} exists; add `resume` to go on from it, or `overwrite` to replace it",
            checkpoint.display()
        ))
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use qat_base::options::settings;

    use super::*;

    #[test]
    fn numbers_are_compared_as_checkpoints_store_them() {
        let mut options = TrainOptions::<()>::default();
        assert_eq!(settings(&options).unwrap()["`lr`"], "0.0001");
        assert_eq!(settings(&options).unwrap()["`dampening`"], "0");
        // Its last digit is a tie, which JSON's writer rounds the other way.
        options.learning_rate = Some(2_f32.powi(-12));
        assert_eq!(settings(&options).unwrap()["`lr`"], "0.00024414063");
    }
}
