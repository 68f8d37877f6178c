use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use qat::{Dataset, TrainOptions};

use super::{METRICS, at_least_one, non_negative, one_of};

#[derive(Args)]
#[command(next_help_heading = "Training")]
pub struct TrainFlags {
    /// Data to score before training and after each epoch, read like that of --data
    #[arg(long, value_name = "PATH")]
    eval_data: Option<PathBuf>,
    /// Score it after every N updates instead
    #[arg(long, value_name = "N", value_parser = at_least_one::<u64>())]
    eval_every: Option<u64>,
    /// What it is judged by, and the best state chosen by [default: what suits the model and the data]
    #[arg(long, value_parser = one_of(&METRICS))]
    metric: Option<qat::Metric>,
    /// Passes over the data. `qat train` makes one
    #[arg(long, value_name = "N", value_parser = at_least_one::<u64>())]
    epochs: Option<u64>,
    /// A number of updates, instead of --epochs
    #[arg(long, value_name = "N", conflicts_with = "epochs", value_parser = at_least_one::<u64>())]
    steps: Option<u64>,
    /// Samples per update
    #[arg(long, value_name = "N", default_value_t = TrainOptions::default().batch_size, value_parser = at_least_one::<usize>())]
    batch_size: usize,
    /// The peak learning rate. In `qat train` it is 1e-4
    #[arg(long, value_name = "X", value_parser = non_negative)]
    lr: Option<f32>,
    /// How the rate goes on after any warm-up
    #[arg(long, default_value = "cosine")]
    schedule: Schedule,
    /// Updates over which the rate rises from 0
    #[arg(long, value_name = "N")]
    warmup_steps: Option<u64>,
    /// Take the samples in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Decides the order of the samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// First fit the learned scales and free zero points to the least rounding and clipping error
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    refit: Option<bool>,
    /// First measure the statistics of BatchNormalization anew
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    reestimate_batch_norm: Option<bool>,
    /// Score and save a moving average of the parameters over about N updates; 0 for none
    #[arg(long, value_name = "N")]
    average_steps: Option<u64>,
    /// How strongly 4-bit weights are pulled toward their levels, so that they stop oscillating; 0 for not at all
    #[arg(long, value_name = "X", value_parser = non_negative)]
    dampening: Option<f32>,
    /// Save the state that does best on the eval data, instead of the last
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    keep_best: Option<bool>,
    /// Write a JSON line per step, with step, epoch, loss and lr
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// Run each batch in N parts, which takes less memory and gives the same update
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = at_least_one::<usize>())]
    accumulate: usize,
    /// Also save after every STEPS updates. A run always saves every two minutes, and on Ctrl-C, SIGTERM and SIGHUP
    #[arg(long, value_name = "STEPS", value_parser = at_least_one::<u64>())]
    save_every: Option<u64>,
    /// Go on from trained.safetensors, if it exists, to the result that the run would have had
    #[arg(long, conflicts_with = "overwrite")]
    resume: bool,
    /// Replace an existing trained.safetensors. Training then starts from checkpoint.safetensors
    #[arg(long)]
    overwrite: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl TrainFlags {
    /// `options` holds the command's defaults, and `shown_every` is how often progress is shown.
    pub fn apply(self, options: &mut TrainOptions, data: &Dataset, shown_every: Duration) -> qat::Result<()> {
        options.steps = self.steps.or(options.steps.filter(|_| self.epochs.is_none()));
        options.epochs = self.epochs.unwrap_or(options.epochs);
        options.batch_size = self.batch_size;
        options.learning_rate = self.lr;
        options.schedule = match self.schedule {
            Schedule::Constant => qat::Schedule::Constant,
            Schedule::Linear => qat::Schedule::Linear,
            Schedule::Cosine => qat::Schedule::Cosine,
        };
        options.warmup_steps = self.warmup_steps;
        options.shuffle = !self.no_shuffle;
        options.seed = self.seed;
        options.eval_data = self.eval_data.map(|path| data.open_alike(path)).transpose()?;
        options.eval_data.iter().flat_map(Dataset::notices).for_each(crate::output::notice);
        (options.eval_every, options.metric) = (self.eval_every, self.metric);
        options.refit = self.refit.unwrap_or(options.refit);
        options.reestimate_batch_norm = self.reestimate_batch_norm.unwrap_or(options.reestimate_batch_norm);
        options.average_steps = self.average_steps;
        options.dampening = self.dampening;
        options.keep_best = self.keep_best.unwrap_or(options.keep_best);
        // A metrics file is followed while it grows.
        options.report_interval =
            if self.metrics.is_some() { shown_every.min(options.report_interval) } else { shown_every };
        options.metrics_file = self.metrics;
        (options.accumulate, options.save_every) = (self.accumulate, self.save_every);
        (options.resume, options.overwrite) = (self.resume, self.overwrite);
        Ok(())
    }
}
