//! The whole training loop.

use std::path::{Path, PathBuf};
use std::time::Duration;

use qat_data::{Feed, Order, Share};
use qat_ranks::Group;
use qat_runtime::LossLog;
use qat_store::{Folder, Staging};

use super::buckets::Buckets;
use super::run::Run;
use crate::data_checks;
use crate::error::public;
use crate::{CheckpointState, Dataset, Device, Evaluation, Module, Optimizer, Result, TrainOptions};

/// Something that has just happened in [`Trainer::fit_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// An update was made.
    Step(&'a Progress),
    /// The eval data was scored.
    #[non_exhaustive]
    Evaluated {
        /// How many updates had been made.
        step: u64,
        /// The scores.
        evaluation: &'a Evaluation,
    },
    /// A decision was made that the user should know of.
    Notice(&'a str),
}

/// Where training stands after an update.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The number of the update, from 1.
    pub step: u64,
    /// How many the run will make.
    pub total_steps: u64,
    /// The number of its epoch, from 1.
    pub epoch: u64,
    /// The loss of its batch, before the update.
    pub loss: f32,
    /// Its learning rate.
    pub learning_rate: f32,
}

/// The outcome of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainReport {
    /// How many updates were made.
    pub steps: u64,
    /// The mean loss over the batches of the last epoch.
    pub loss: f64,
    /// The scores of the saved state on the eval data, if there was any.
    pub evaluation: Option<Evaluation>,
    /// Where the trained state was saved.
    pub checkpoint: PathBuf,
}

/// What sets a run inside `finetune` apart. That holds the folder's lock, and judges the result itself.
pub(crate) struct Finetuning<'a> {
    /// Whether the learning rate of the options is only where a search starts.
    pub searches_rate: bool,
    /// The files that will be written after the run, and their sizes in bytes.
    pub results: Vec<(&'a Path, u64)>,
}

/// Trains an artifact folder from its initial checkpoint, and saves `trained.safetensors` in it. `qat train` is this.
///
/// Among several [ranks](crate::Ranks), each takes a part of every batch. All must make the same calls, and get the same
/// result. Rank 0 alone writes files and hears of events.
///
/// ```
/// # let (folder, mnist) = (tempfile::tempdir()?, concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist"));
/// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &folder, &Default::default())?;
/// let digits = qat::Dataset::open(format!("{mnist}/train-images-idx3-ubyte.gz"))?;
/// let mut options = qat::TrainOptions::default();
/// options.steps = Some(10);
/// let report = qat::Trainer::new(&folder, &qat::Device::auto()?)?.fit(&digits, &options)?;
/// assert!(report.steps == 10 && report.checkpoint.exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Trainer {
    pub(super) module: Module,
    pub(super) optimizer: Optimizer,
    pub(super) losses: Box<dyn LossLog>,
    pub(super) ranks: &'static Group,
    /// `None` for a process that is alone.
    buckets: Option<Buckets>,
}

impl Trainer {
    /// Opens an artifact folder.
    pub fn new(artifacts: impl AsRef<Path>, device: &Device) -> Result<Self> {
        public(|| Self::of(Folder::open(artifacts.as_ref())?, device))
    }

    pub(crate) fn of(folder: Folder, device: &Device) -> anyhow::Result<Self> {
        let (ranks, (runtime, losses)) = (Group::world()?, device.runtime.with_loss_log());
        let state = CheckpointState::of(folder.load_initial()?);
        let mut module = Module::open(folder, &state, &Device { runtime, ..device.clone() })?;
        module.ensure_has_loss()?;
        let buckets = (!ranks.is_alone()).then(|| module.prepare_sharing()).transpose()?;
        Ok(Self { optimizer: Optimizer::new(&module)?, module, losses, ranks, buckets })
    }

    /// Runs the training. Only one run can use a folder at a time.
    ///
    /// An error that leaves the state good saves it first, so that the run can be [resumed](TrainOptions::resume).
    /// A result that scores far worse on the eval data than the start is an error, and is not saved.
    pub fn fit(self, data: &Dataset, options: &TrainOptions) -> Result<TrainReport> {
        let report_interval = if options.metrics_file.is_some() { options.report_interval } else { Duration::MAX };
        self.fit_with(data, &TrainOptions { report_interval, ..options.clone() }, |_| {})
    }

    /// Like [`Trainer::fit`], and tells `observe` of each [`Event`].
    pub fn fit_with(
        mut self,
        data: &Dataset,
        options: &TrainOptions,
        mut observe: impl FnMut(Event),
    ) -> Result<TrainReport> {
        public(|| {
            let (data, options) = self.ranks.together(|| data_checks::for_training(&self.module, data, options))?;
            self.run(&data, &options, None, &mut observe)
        })
    }

    /// Makes a whole run, by itself or as a stage of `finetune`.
    pub(crate) fn run(
        &mut self,
        data: &Dataset,
        options: &TrainOptions,
        finetuning: Option<&Finetuning>,
        observe: &mut dyn FnMut(Event),
    ) -> anyhow::Result<TrainReport> {
        let (ranks, path) = (self.ranks, self.module.folder.path().to_owned());
        let mut observe = |event: Event| {
            if ranks.is_lead() {
                observe(event);
            }
        };
        ranks.together(|| {
            let _lock = (ranks.is_lead() && finetuning.is_none()).then(|| Folder::lock(&path)).transpose()?;
            let is_saved = ranks.led("checks its outputs", || self.check_outputs(data, options))?;
            self.module.device.ensure_same_kind(ranks)?;
            let mut run = Run::new(self, data, options, finetuning, &mut observe)?;
            run.ensure_ranks_agree()?;
            if is_saved && options.resume { run.resume() } else { run.begin() }?;
            run.finish()
        })
    }

    /// The same order, of which this rank reads its part.
    pub(super) fn share_of(&self, order: Order) -> anyhow::Result<Order> {
        if !self.ranks.is_alone() {
            self.module.check_shareable(self.ranks.size(), order.batch_size)?;
        }
        Ok(Order { share: Share { index: self.ranks.rank(), readers: self.ranks.size() }, ..order })
    }

    /// One whole step: take a batch, run forward and backward, log the loss, update. It does not wait for a GPU, so
    /// the next batch is gathered while that works.
    pub(super) fn start_step(&mut self, feed: &mut Feed) -> anyhow::Result<()> {
        let batch = feed.next_batch()?;
        self.module.device.runtime.clone().install(|| {
            let [loss, terms] = match &self.buckets {
                Some(buckets) => self.module.start_on_part(batch, buckets, self.ranks),
                None => self.module.start_on(batch),
            }?;
            self.losses.add(loss, terms)?;
            self.optimizer.update(|_| Ok(()))
        })
    }

    /// Finds what would stop the results from being saved before the work is done. Returns whether a checkpoint is there.
    fn check_outputs(&self, data: &Dataset, options: &TrainOptions) -> anyhow::Result<bool> {
        let folder = &self.module.folder;
        folder.ensure_unchanged()?;
        let checkpoint = folder.trained_checkpoint();
        options.check_may_write(&checkpoint)?;
        Staging::default().create(&checkpoint)?;
        if let Some(metrics) = &options.metrics_file {
            Folder::ensure_not_own_file(folder.path(), metrics)?;
            let mut inputs = [data].into_iter().chain(&options.eval_data).flat_map(|data| data.arrays.files());
            inputs.try_for_each(|input| qat_store::ensure_distinct(metrics, input))?;
            Staging::default().create(metrics)?;
        }
        Ok(checkpoint.exists())
    }
}
