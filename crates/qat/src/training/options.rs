//! The settings of a run.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use qat_ranks::Group;

use crate::scoring::Scoring;
use crate::{ClassWeights, Dataset, Metric, Schedule};

/// The settings of [`Trainer::fit`](crate::Trainer::fit). Each is also a flag of `qat train`. The defaults suit
/// fine-tuning a trained model. [`finetune`](crate::finetune) makes its own choice for each that is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Passes over the data; 1 by default.
    pub epochs: u64,
    /// A number of updates, instead of `epochs`. It may run into further epochs.
    pub steps: Option<u64>,
    /// Samples per update, over all [ranks](crate::Ranks); 32 by default. The last batch of an epoch may be short.
    pub batch_size: usize,
    /// The peak rate. `None` is 1e-4.
    pub learning_rate: Option<f32>,
    /// Cosine by default.
    pub schedule: Schedule,
    /// Updates over which the rate rises from 0. `None` is 0.
    pub warmup_steps: Option<u64>,
    /// Whether each epoch has a new order; true by default.
    pub shuffle: bool,
    /// Decides those orders; 0 by default.
    pub seed: u64,
    /// Data to score before training, after each epoch and at the end.
    pub eval_data: Option<Dataset>,
    /// Scores it after every so many updates, instead of after each epoch.
    pub eval_every: Option<u64>,
    /// What the eval data is judged by. `None` takes what suits the model and the data.
    pub metric: Option<Metric>,
    /// Instead of those that the artifacts were generated with.
    pub class_weights: Option<ClassWeights>,
    /// Saves the state that does best on the eval data, instead of the last: by the `metric` if there is one, and otherwise
    /// by the loss, among the states that the usual metric finds no worse than the initial one.
    pub keep_best: bool,
    /// Before training, fits the learned scales and the free zero points to the least rounding and clipping error, if
    /// that lowers the loss. It needs [`learn_scales`](crate::GenerateOptions::learn_scales).
    pub refit: bool,
    /// Before training, measures the statistics of each BatchNormalization anew, if that lowers the loss.
    pub reestimate_batch_norm: bool,
    /// Scores and saves a moving average of the parameters over about so many updates. `None` is 0, for none.
    pub average_steps: Option<u64>,
    /// Pulls 4-bit weights toward their levels, so that they stop flipping between two. The pull grows from a quarter
    /// of the run on, to this many times the learning rate for a weight that is a whole step away. `None` is 0.
    pub dampening: Option<f32>,
    /// A file for one JSON line per step, with `step`, `epoch`, `loss` and `lr`.
    pub metrics_file: Option<PathBuf>,
    /// Runs each batch in so many parts, which takes less memory and gives the same update; 1 by default.
    pub accumulate: usize,
    /// Also saves after every so many updates.
    pub save_every: Option<u64>,
    /// The time between saves; two minutes by default. It grows where saving would take over a twentieth of the run.
    pub save_interval: Duration,
    /// Goes on from an existing `trained.safetensors`, to the same result as if that run had never stopped. The data
    /// and the other options must be those of that run.
    pub resume: bool,
    /// Once this is set, as by a signal handler, the run saves after its current step and ends with an error.
    pub stop: Option<Arc<AtomicBool>>,
    /// Whether an existing `trained.safetensors` may be replaced.
    pub overwrite: bool,
    /// About how long a GPU runs on before its losses are fetched, for [`Event::Step`](crate::Event::Step) and the
    /// metrics; one second by default. Fetching makes it wait. A CPU reports each step at once.
    pub report_interval: Duration,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            epochs: 1,
            steps: None,
            batch_size: 32,
            learning_rate: None,
            schedule: Schedule::default(),
            warmup_steps: None,
            shuffle: true,
            seed: 0,
            eval_data: None,
            eval_every: None,
            metric: None,
            class_weights: None,
            keep_best: false,
            refit: false,
            reestimate_batch_norm: false,
            average_steps: None,
            dampening: None,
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

impl TrainOptions {
    pub(crate) fn peak_rate(&self) -> f32 {
        self.learning_rate.unwrap_or(1e-4)
    }

    /// How many samples run at once.
    pub(crate) fn part_size(&self) -> usize {
        self.batch_size.div_ceil(self.accumulate.max(1))
    }

    pub(crate) fn scoring(&self, ranks: &'static Group) -> Scoring {
        Scoring { batch_size: self.part_size(), metric: self.metric, ranks }
    }

    /// For trials, which only the loss judges.
    pub(crate) fn loss_scoring(&self, ranks: &'static Group) -> Scoring {
        Scoring { metric: Some(Metric::Loss), ..self.scoring(ranks) }
    }

    /// The same for work that rank 0 does by itself, in batches of the size that one rank gets.
    pub(crate) fn for_one_of(&self, ranks: &Group) -> Self {
        Self { accumulate: self.accumulate.saturating_mul(ranks.size()), ..self.clone() }
    }

    pub(crate) fn check_may_write(&self, checkpoint: &Path) -> anyhow::Result<()> {
        let (is_allowed, shown) = (self.overwrite || self.resume || !checkpoint.exists(), checkpoint.display());
        anyhow::ensure!(is_allowed, "{shown} exists; add --resume to go on from it, or --overwrite to replace it");
        Ok(())
    }

    /// On so many samples. The batch size must not be 0.
    pub(crate) fn total_steps(&self, count: usize) -> u64 {
        self.steps.unwrap_or(self.epochs.saturating_mul(count.div_ceil(self.batch_size) as u64))
    }
}
