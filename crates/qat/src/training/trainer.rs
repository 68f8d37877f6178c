//! The whole training loop.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{bail, ensure};
use qat_data::Samples;
use qat_runtime::LossLog;
use qat_store::{Folder, Staging};

use super::averaging::Average;
use super::best::Best;
use super::dampening::Dampening;
use super::optimizer::checked_rate;
use super::reporting::{Expected, Reporter};
use crate::dataset::{checked_batch_size, epoch_order};
use crate::error::public;
use crate::{CheckpointState, Dataset, Device, Evaluation, Module, Optimizer, Result, Scheduler, TrainOptions};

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

/// Trains an artifact folder from its initial checkpoint, and saves `trained.safetensors` in it. `qat train` is this.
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
    /// The last one, whose memory the next takes over.
    batch: Vec<qat_graph::Tensor>,
}

impl Trainer {
    /// Opens an artifact folder.
    pub fn new(artifacts: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let folder = public(|| Folder::open(artifacts.as_ref()))?;
        let (runtime, losses) = device.runtime.with_loss_log();
        let device = Device { runtime, ..device.clone() };
        let module = Module::on_device(artifacts, &CheckpointState::load(folder.initial_checkpoint())?, &device)?;
        Ok(Self { optimizer: Optimizer::new(&module)?, module, losses, batch: Vec::new() })
    }

    /// Runs the training. After an error, no existing file has changed.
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
        public(|| self.run(data, options, false, &mut observe))
    }

    /// With `searches_rate`, the rate of the options is only where a search starts.
    pub(crate) fn run(
        &mut self,
        data: &Dataset,
        options: &TrainOptions,
        searches_rate: bool,
        observe: &mut dyn FnMut(Event),
    ) -> anyhow::Result<TrainReport> {
        let mut peak_rate = checked_rate(options.peak_rate())?;
        ensure!(options.eval_every != Some(0), "cannot score after every 0 steps");
        ensure!(
            options.eval_data.is_some() || !options.keep_best,
            "the best state is judged on eval data; name some with --eval-data"
        );
        let checkpoint = self.check_outputs(data, options)?;
        if let Some((name, bad)) = self.first_not_finite()? {
            bail!(
                "the parameter '{name}' holds {bad} before any training; mend the model, or if that is meant, \
                 freeze it with `qat-gen --freeze`"
            );
        }
        let (samples, batch_size) =
            (data.arrays.select(self.module.data_inputs())?, checked_batch_size(options.batch_size)?);
        let count = samples.count()?;
        let total_steps = options.total_steps(count);
        ensure!(total_steps > 0, "there is nothing to do; train for at least one step or epoch");
        let mut dampening = Dampening::new(&self.module, options.dampening.unwrap_or(0.0))?;
        let mut average = Average::new(options.average_steps.unwrap_or(0));

        // Scoring first gives the baseline, and finds bad eval data before any work is done.
        let mut reporter = Reporter::new(data, options, total_steps, observe);
        self.module.state.lock().header.seed = options.seed;
        let mut evaluation = self.evaluate(options, &mut reporter, 0)?;
        let mut best = evaluation.clone().filter(|_| options.keep_best).map(|scores| Best::new(&self.module, scores));
        let changes = self.module.improve_start(data, options)?;
        changes.iter().for_each(|text| reporter.notice(text));
        if let (Some(best), Some(judge), false) = (&mut best, &options.eval_data, changes.is_empty()) {
            let scores = self.module.evaluate(judge, batch_size)?;
            best.consider(&self.module, &scores);
        }
        if searches_rate {
            let (rate, account) = self.search_rate(&samples, options.eval_data.as_ref().unwrap_or(data), options)?;
            peak_rate = rate;
            reporter.notice(&account);
        }

        let scheduler =
            Scheduler::new(options.schedule, peak_rate, total_steps).with_warmup(options.warmup_steps.unwrap_or(0));
        let mut step = 0;
        for epoch in 0.. {
            let (order, mut taken) = (epoch_order(count, options.shuffle.then_some(options.seed), epoch), 0);
            for rows in order.chunks(batch_size).take((total_steps - step).try_into().unwrap_or(usize::MAX)) {
                (step, taken) = (step + 1, taken + rows.len());
                scheduler.step(&mut self.optimizer);
                if let Err(error) = self.start_step(&samples, rows) {
                    reporter.report(&mut *self.losses)?;
                    return Err(reporter.at_step(step, error));
                }
                let (learning_rate, is_last) = (self.optimizer.learning_rate(), step == total_steps);
                dampening.iter_mut().try_for_each(|pull| pull.step(&self.module, learning_rate, step, total_steps))?;
                average.add(&self.module, step)?;
                self.note_position(epoch + (taken / count) as u64, taken % count);

                let is_due = options.eval_every.map_or(taken == count, |interval| step.is_multiple_of(interval));
                let is_scored = options.eval_data.is_some() && (is_due || is_last);
                let progress = Progress { step, total_steps, epoch: epoch + 1, loss: 0.0, learning_rate };
                reporter.expect(Expected { progress, ends_epoch: taken == count || is_last, is_scored });
                if is_scored || is_last || reporter.is_due() {
                    reporter.report(&mut *self.losses)?;
                }
                if is_scored {
                    let training = average.install(&self.module);
                    evaluation = self.evaluate(options, &mut reporter, step)?;
                    best.iter_mut().zip(&evaluation).for_each(|(best, scores)| best.consider(&self.module, scores));
                    self.module.state.lock().restore(training);
                }
            }
            if step == total_steps {
                break;
            }
        }
        average.install(&self.module);
        if let Some(best) = best {
            self.module.state.lock().restore(best.state);
            evaluation = Some(best.evaluation);
            reporter.notice(&format!("the best state on the eval data is that of step {}", self.module.state.step()));
        }
        self.module.state.lock().header.history = reporter.take_history();
        self.save(&checkpoint)?;
        Ok(TrainReport { steps: step, loss: reporter.finish()?, evaluation, checkpoint })
    }

    fn note_position(&self, epoch: u64, samples_into_epoch: usize) {
        let header = &mut self.module.state.lock().header;
        (header.epoch, header.samples_into_epoch) = (epoch, samples_into_epoch as u64);
    }

    /// One whole step: gather the batch, run forward and backward, log the loss, update. It does not wait for a GPU,
    /// so the next batch is gathered while that works.
    pub(super) fn start_step(&mut self, samples: &Samples, rows: &[usize]) -> anyhow::Result<()> {
        self.module.device.runtime.clone().install(|| {
            self.batch = samples.next_batch(rows, std::mem::take(&mut self.batch));
            let [loss, terms] = self.module.start_on(self.batch.clone())?;
            self.losses.add(loss, terms)?;
            self.optimizer.update(|_| Ok(()))
        })
    }

    fn evaluate(
        &mut self,
        options: &TrainOptions,
        reporter: &mut Reporter,
        step: u64,
    ) -> anyhow::Result<Option<Evaluation>> {
        let Some(data) = &options.eval_data else { return Ok(None) };
        let evaluation = self.module.evaluate(data, options.batch_size)?;
        reporter.report_evaluation(step, &evaluation)?;
        Ok(Some(evaluation))
    }

    /// Finds what would stop the results from being saved before the work is done. Returns the checkpoint's path.
    fn check_outputs(&self, data: &Dataset, options: &TrainOptions) -> anyhow::Result<PathBuf> {
        let folder = &self.module.folder;
        let checkpoint = folder.trained_checkpoint();
        ensure!(
            options.overwrite || !checkpoint.exists(),
            "{} exists; add --overwrite to replace it",
            checkpoint.display()
        );
        Staging::default().create(&checkpoint)?;
        if let Some(metrics) = &options.metrics_file {
            Folder::ensure_not_own_file(folder.path(), metrics)?;
            let mut inputs = [data].into_iter().chain(&options.eval_data).flat_map(|data| data.arrays.files());
            inputs.try_for_each(|input| qat_store::ensure_distinct(metrics, input))?;
            Staging::default().create(metrics)?;
        }
        Ok(checkpoint)
    }

    /// No loss has seen the last update, so it is checked here.
    fn save(&self, path: &Path) -> anyhow::Result<()> {
        if let Some((name, bad)) = self.first_not_finite()? {
            bail!("the parameter '{name}' became {bad}, so nothing was saved; lower the learning rate");
        }
        self.module.state.snapshot()?.save(path)
    }

    /// A parameter that holds NaN or infinity, and that value.
    fn first_not_finite(&self) -> anyhow::Result<Option<(&str, f32)>> {
        let state = self.module.state.lock();
        for name in &self.module.folder.description().parameters {
            if let Some(&bad) = state.tensor(name)?.to_host()?.to_f32().iter().find(|value| !value.is_finite()) {
                return Ok(Some((name, bad)));
            }
        }
        Ok(None)
    }
}
