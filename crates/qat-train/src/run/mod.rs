//! The training loop: one run of a trainer, from its first step or from where it was saved.

mod averaging;
mod best;
mod dampening;
mod metrics;
mod reporting;
mod resume;
mod saving;
mod setback;
mod settings;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::{Error, Result, ensure};
use qat_base::options::Settings;
use qat_base::{ErrorKind, Monitor};
use qat_data::{Dataset, Feed, Order, Samples};
use qat_eval::data::{checked_batch_size, describe};
use qat_eval::scoring::{Evaluation, Scoring, ensure_same_device_kind};
use qat_runtime::NotFiniteLoss;
use qat_store::run::FailedBatch;
use qat_store::{Folder, Staging};

use crate::observer::{BetweenSteps, Observer, Progress};
use crate::optimizer::checked_rate;
use crate::options::{TrainOptions, ensure_may_write, part_size, peak_rate, total_steps};
use crate::rate_search::RateSearch;
use crate::schedule::LearningRates;
use crate::start::improve_start;
use crate::trainer::Trainer;
use averaging::Average;
use best::Best;
use dampening::Dampening;
use reporting::{Reporter, StartedStep};
use saving::LastSave;

/// All that a run is handed. Nothing of it changes during the run.
pub struct Job<'a, D> {
    /// The training data.
    pub data: &'a Dataset,
    /// The data to score on. It takes the place of that in the options, which is never read.
    pub eval_data: Option<&'a Dataset>,
    /// The options.
    pub options: &'a TrainOptions<D>,
    /// Hears of each step and stage, and may cancel the run.
    pub observer: &'a Observer<'a>,
    /// `None` for a run by itself.
    pub finetuning: Option<Finetuning<'a>>,
}

/// What sets a run inside `finetune` apart. That holds the folder's lock, and judges the result.
pub struct Finetuning<'a> {
    /// Whether the learning rate of the options is only where a search starts.
    pub searches_rate: bool,
    /// The file that will be written after the run, and its size in bytes. Only rank 0 has one.
    pub result: Option<(&'a Path, u64)>,
    /// What the model was quantized from, which the run keeps among its own settings.
    pub origin: &'a Settings,
}

/// The outcome of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainReport {
    /// How many updates were made.
    pub steps: u64,
    /// The mean loss over the batches of the last epoch.
    pub loss: f64,
    /// Whether the losses are [mixed with distillation](Progress::includes_distillation).
    pub includes_distillation: bool,
    /// The scores of the saved state on the eval data, if there was any.
    pub evaluation: Option<Evaluation>,
    /// Where the trained state was saved.
    pub checkpoint: PathBuf,
}

impl<D> Job<'_, D> {
    /// Makes the whole run, and saves `trained.safetensors`. Every rank must call it.
    pub fn run(&self, trainer: &mut Trainer) -> Result<TrainReport> {
        let ranks = trainer.ranks;
        ranks.together(|| {
            let needs_lock = ranks.is_root() && self.finetuning.is_none();
            let _lock = if needs_lock {
                Some(Folder::lock(trainer.module.folder.path())?)
            } else {
                None
            };
            let is_saved = ranks.run_on_root("checks its outputs", || {
                self.check_outputs(&trainer.module.folder)
            })?;
            ensure_same_device_kind(&trainer.module.device, ranks)?;
            let mut run = Run::new(trainer, self)?;
            run.ensure_ranks_agree()?;
            if is_saved && self.options.resume {
                run.resume()?;
            } else {
                run.begin()?;
            }
            run.finish()
        })
    }

    /// Finds what would stop the results from being saved, before the work is done.
    ///
    /// Returns whether the folder has a trained checkpoint.
    fn check_outputs(&self, folder: &Folder) -> Result<bool> {
        folder.ensure_unchanged()?;
        let checkpoint = folder.trained_checkpoint();
        ensure_may_write(self.options, &checkpoint)?;
        Staging::default().create(&checkpoint)?;
        if let Some(metrics) = &self.options.metrics_file {
            Folder::ensure_not_own_file(folder.path(), metrics)?;
            for input in [self.data]
                .into_iter()
                .chain(self.eval_data)
                .flat_map(Dataset::files)
            {
                qat_store::ensure_distinct(metrics, input)?;
            }
            Staging::default().create(metrics)?;
        }
        Ok(checkpoint.exists())
    }

    fn check_options(&self) -> Result<()> {
        let options = self.options;
        let invalid = |message: &str| ErrorKind::InvalidOption.error(message);
        checked_rate(peak_rate(options))?;
        ensure!(
            options.eval_every != Some(0),
            invalid("cannot score after every 0 steps")
        );
        ensure!(
            options.save_every != Some(0),
            invalid("cannot save after every 0 steps")
        );
        ensure!(
            self.eval_data.is_some() || !options.keep_best,
            invalid("the best state is judged on eval data; name some with `eval_data`")
        );
        Ok(())
    }
}

/// A job in progress.
struct Run<'a, D> {
    trainer: &'a mut Trainer,
    job: &'a Job<'a, D>,
    options: &'a TrainOptions<D>,
    samples: Samples,
    order: Order,
    /// All that decides the result, which a resumed run must repeat.
    settings: Settings,
    reporter: Reporter<'a, D>,
    total_steps: u64,
    completed: u64,
    /// The learning rate of the options, or the one that the search has found.
    peak_rate: f32,
    average: Average,
    dampening: Option<Dampening>,
    best: Option<Best>,
    /// The latest scores on the eval data.
    evaluation: Option<Evaluation>,
    /// Whether the last update still has to be scored, or after the run's last, the result chosen.
    is_step_open: bool,
    last_save: LastSave,
    /// Set once a batch has stopped the run.
    failed_batch: Option<FailedBatch>,
}

impl<'a, D> Run<'a, D> {
    fn new(trainer: &'a mut Trainer, job: &'a Job<'a, D>) -> Result<Self> {
        job.check_options()?;
        let options = job.options;
        let samples = trainer
            .module
            .prepare_training(job.data, options.class_weights.as_ref())?;
        trainer.module.set_parts(options.accumulate)?;
        let plain = Order::plain(samples.count()?, checked_batch_size(options.batch_size)?);
        let order = trainer.share_of(Order {
            seed: options.seed,
            shuffles: options.shuffle,
            augments: true,
            ..plain
        })?;
        let total_steps = total_steps(options, order.count);
        ensure!(
            total_steps > 0,
            ErrorKind::InvalidOption
                .error("there is nothing to do; train for at least one step or epoch")
        );
        if options.warmup_steps >= Some(total_steps) {
            job.observer.notice(
                "the run will end within its warm-up, below the rate of `lr`; lower `warmup_steps`",
            );
        }
        let has_several_epochs = total_steps > order.steps_per_epoch();
        trainer.module.remember_teacher(has_several_epochs)?;
        let module = &trainer.module;
        let select = |data| {
            module
                .objective()
                .adapted(data)
                .select(module.data_inputs())
        };
        let eval_samples = job.eval_data.map(select).transpose()?;
        if let Some(eval_samples) = &eval_samples {
            module.check_samples(eval_samples)?;
        }
        Ok(Self {
            settings: settings::of_run(job, total_steps, &samples, eval_samples.as_ref())?,
            reporter: Reporter::new(job, total_steps, trainer),
            average: Average::new(options.average_steps.unwrap_or(0)),
            dampening: Dampening::new(module, options.dampening.unwrap_or(0.0))?,
            peak_rate: peak_rate(options),
            completed: 0,
            best: None,
            evaluation: None,
            is_step_open: false,
            last_save: LastSave::now(),
            failed_batch: None,
            trainer,
            job,
            options,
            samples,
            order,
            total_steps,
        })
    }

    /// Does what comes before the first step of a new run.
    fn begin(&mut self) -> Result<()> {
        let Job {
            data,
            eval_data,
            options,
            observer,
            ..
        } = *self.job;
        self.ensure_room()?;
        self.check_finite()?;
        let preprocessing = data.preprocessing().map(serde_json::to_value).transpose()?;
        self.trainer.module.state.lock().header.seed = options.seed;
        self.trainer.module.state.lock().header.preprocessing = preprocessing;

        // Scoring first gives the baseline, and finds bad eval data before any work is done.
        self.evaluate(observer)?;
        if options.keep_best
            && let Some(scores) = &self.evaluation
        {
            self.best = Some(Best::new(
                &self.trainer.module,
                scores.clone(),
                options.metric,
            ));
        }
        let changes = improve_start(self.trainer, data, options, observer)?;
        observer.notices(&changes);
        let scoring = self.scoring(observer);
        if !changes.is_empty()
            && let (Some(best), Some(eval_data)) = (&mut self.best, eval_data)
        {
            let scores = self.trainer.module.score(eval_data, scoring)?;
            best.consider(&self.trainer.module, &scores)?;
        }
        if self
            .job
            .finetuning
            .as_ref()
            .is_some_and(|finetuning| finetuning.searches_rate)
        {
            let search = RateSearch {
                samples: &self.samples,
                order: self.order,
                total_steps: self.total_steps,
                scoring,
            };
            let (rate, notice) =
                search.run(self.trainer, self.peak_rate, eval_data.unwrap_or(data))?;
            self.peak_rate = rate;
            observer.notice(&notice);
        }
        Ok(())
    }

    /// Finds the parameters and samples whose NaN or infinity would stop the run.
    fn check_finite(&mut self) -> Result<()> {
        if let Some((name, bad)) = self.trainer.module.first_not_finite_parameter()? {
            return Err(ErrorKind::InvalidModel.error(format!(
                "the parameter '{name}' holds {bad} before any training; mend the model, or if \
                 that is meant, give qat-gen its name with `freeze`"
            )));
        }
        // A run may be given more steps when it resumes, and a sample that is mended then would be
        // a change of its data. But decoding is slow, and the checksum has already found every
        // image that is not whole.
        let steps = if self.samples.are_encoded_files() {
            self.total_steps
        } else {
            u64::MAX
        };
        let rows = self.order.rows_within(steps);
        self.trainer.module.check_finite_samples(
            self.job.data,
            &self.samples,
            &rows,
            self.job.observer,
        )
    }

    /// Makes the remaining steps, and saves the result.
    fn finish(mut self) -> Result<TrainReport> {
        if !self.has_ended() {
            self.train().map_err(|error| self.save_after(error))?;
            if self.completed == self.total_steps {
                self.choose_result();
                self.refuse_setback()?;
            }
            self.save()?;
        }
        let loss = self.reporter.finish()?;
        let checkpoint = self.trainer.module.folder.trained_checkpoint();
        ensure!(
            self.completed == self.total_steps,
            ErrorKind::Cancelled.error(format!(
                "stopped after step {} of {}, and saved {}; add `resume` to go on",
                self.completed,
                self.total_steps,
                checkpoint.display()
            ))
        );
        Ok(TrainReport {
            steps: self.total_steps,
            loss,
            includes_distillation: self.reporter.includes_distillation,
            evaluation: self.evaluation,
            checkpoint,
        })
    }

    fn has_ended(&self) -> bool {
        self.completed == self.total_steps && !self.is_step_open
    }

    /// Makes steps until the last, or until the run is asked to stop.
    fn train(&mut self) -> Result<()> {
        let rates = LearningRates {
            schedule: self.options.schedule,
            peak_rate: self.peak_rate,
            total_steps: self.total_steps,
            warmup_steps: self.options.warmup_steps.unwrap_or(0),
        };
        let mut feed =
            self.trainer
                .feed(&self.samples, self.order, self.completed..self.total_steps)?;
        let mut known_parts = self.options.accumulate;
        self.last_save = LastSave::now();
        if self.is_step_open {
            self.close_step()?;
        }
        while self.completed < self.total_steps {
            self.step(&mut feed, rates.after(self.completed))?;
            self.close_step()?;
            if self.trainer.module.parts > known_parts {
                known_parts = self.trainer.module.parts;
                let size = self.options.batch_size.div_ceil(known_parts);
                self.job.observer.notice(&format!(
                    "a batch does not fit in memory, so it runs in parts of {size}"
                ));
            }
            if self
                .trainer
                .ranks
                .any("ends a step", self.is_asked_to_stop())?
                || self.completed == self.total_steps
            {
                break;
            }
            if self.is_save_due() {
                self.report()?;
                self.save()?;
            }
        }
        self.report()
    }

    fn is_asked_to_stop(&self) -> bool {
        let is_flag_set = self
            .options
            .stop
            .as_ref()
            .is_some_and(|stop| stop.load(Ordering::Relaxed));
        is_flag_set || self.job.observer.is_cancelled()
    }

    /// Makes one update.
    fn step(&mut self, feed: &mut Feed, learning_rate: f32) -> Result<()> {
        let total_steps = self.total_steps;
        let step = self.completed + 1;
        self.trainer.optimizer.learning_rate = learning_rate;
        if let Err(error) = self.trainer.start_step(feed) {
            self.report()?;
            return Err(self.explained(error));
        }
        if let Some(dampening) = &mut self.dampening {
            dampening.step(&self.trainer.module, learning_rate, step, total_steps)?;
        }
        self.average.add(&self.trainer.module, step)?;
        self.set_completed(step);
        self.is_step_open = true;

        let (epoch, rows) = self.order.position(step - 1);
        let is_last = step == total_steps;
        let is_scored = self.is_scored();
        self.reporter.expect(StartedStep {
            progress: Progress {
                step,
                total_steps,
                epoch: epoch + 1,
                loss: 0.0,
                includes_distillation: self.reporter.includes_distillation,
                learning_rate,
            },
            ends_epoch: rows.end == self.order.count || is_last,
            is_scored,
        });
        if is_scored || is_last || self.reporter.is_due() {
            self.report()?;
        }
        Ok(())
    }

    /// Notes that so many steps are complete, and where that is in the data.
    fn set_completed(&mut self, steps: u64) {
        let (epoch, next_rows) = self.order.position(steps);
        let header = &mut self.trainer.module.state.lock().header;
        header.epoch = epoch;
        header.samples_into_epoch = next_rows.start as u64;
        self.completed = steps;
    }

    /// Whether the eval data is scored after the last completed step.
    fn is_scored(&self) -> bool {
        let interval = self
            .options
            .eval_every
            .unwrap_or(self.order.steps_per_epoch());
        let is_due = self.completed.is_multiple_of(interval) || self.completed == self.total_steps;
        self.job.eval_data.is_some() && is_due
    }

    /// Scores the last update, if that is due. With a moving average, that is what is scored.
    fn close_step(&mut self) -> Result<()> {
        if self.is_scored() {
            let training_state = self.average.install(&self.trainer.module);
            let mut outcome = self.evaluate(&BetweenSteps(self.job.observer));
            if let (Ok(()), Some(best), Some(scores)) = (&outcome, &mut self.best, &self.evaluation)
            {
                outcome = best.consider(&self.trainer.module, scores);
            }
            self.trainer.module.state.lock().restore(training_state);
            outcome?;
        }
        self.is_step_open = self.completed == self.total_steps;
        Ok(())
    }

    /// Waits for the steps that have started, and reports them.
    fn report(&mut self) -> Result<()> {
        self.job.observer.notices(&self.trainer.notices());
        match self.reporter.report(&mut *self.trainer.losses)? {
            Some(failure) => Err(self.explained(failure)),
            None => Ok(()),
        }
    }

    /// Adds the step and any cause to the error of the first step that has not been reported.
    ///
    /// That step has changed no weight, so it can be run again to look for the cause.
    fn explained(&self, mut error: Error) -> Error {
        let step = self.reporter.last_step();
        if let Some(&NotFiniteLoss { loss, .. }) = error.downcast_ref() {
            let cause = self
                .batch_of(step)
                .and_then(|batch| self.trainer.module.first_not_finite_value(batch));
            error = NotFiniteLoss {
                loss,
                cause: cause.ok().flatten(),
            }
            .into();
        }
        error.context(format!("step {}, on {}", step + 1, describe(self.job.data)))
    }

    /// Reads this rank's share of a step's batch again. Steps count from 0.
    fn batch_of(&self, step: u64) -> Result<Vec<qat_data::Part>> {
        Feed::new(&self.samples, self.order, step..step + 1)?.next_batch()
    }

    fn scoring<'m>(&self, monitor: &'m dyn Monitor) -> Scoring<'m> {
        let batch_size = part_size(self.options, 1);
        Scoring {
            batch_size,
            metric: self.options.metric,
            ranks: self.trainer.ranks,
            monitor,
        }
    }

    /// Scores the eval data, if there is any, and reports the scores.
    fn evaluate(&mut self, monitor: &dyn Monitor) -> Result<()> {
        let Some(data) = self.job.eval_data else {
            return Ok(());
        };
        let scoring = self.scoring(monitor);
        // Scoring has outputs of its own, which should not come on top of the memory of a step.
        self.trainer.module.device.release_kept_memory();
        let evaluation = self.trainer.module.score(data, scoring)?;
        self.trainer.module.device.release_kept_memory();
        self.reporter
            .report_evaluation(self.completed, self.evaluation.insert(evaluation))
    }

    /// Puts the average or the best state in place of the last.
    fn choose_result(&mut self) {
        self.is_step_open = false;
        let module = &self.trainer.module;
        self.average.install(module);
        self.average = Average::new(0);
        if let Some(best) = self.best.take() {
            module.state.lock().restore(best.state);
            self.evaluation = Some(best.evaluation);
            let step = module.state.step();
            self.job.observer.notice(&format!(
                "the best state on the eval data is that of step {step}"
            ));
        }
    }
}
