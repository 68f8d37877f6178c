//! One run of a [`Trainer`], from its first step or from where it was saved.

use std::sync::atomic::Ordering;

use anyhow::{Error, Result, bail, ensure};
use qat_data::{Feed, Order, Samples};
use qat_runtime::NotFiniteLoss;

use super::averaging::Average;
use super::best::Best;
use super::dampening::Dampening;
use super::optimizer::checked_rate;
use super::reporting::{Expected, Reporter};
use super::resume::Settings;
use super::saving::{FailedBatch, LastSave};
use super::trainer::Finetuning;
use crate::data_checks::check_training_samples;
use crate::dataset::checked_batch_size;
use crate::{Dataset, Evaluation, Event, Progress, Scheduler, TrainOptions, TrainReport, Trainer};

pub struct Run<'a> {
    pub trainer: &'a mut Trainer,
    pub options: &'a TrainOptions,
    pub data: &'a Dataset,
    pub samples: Samples,
    pub order: Order,
    pub settings: Settings,
    pub reporter: Reporter<'a>,
    pub total_steps: u64,
    pub completed: u64,
    pub peak_rate: f32,
    pub average: Average,
    pub dampening: Option<Dampening>,
    pub best: Option<Best>,
    /// The latest scores on the eval data.
    pub evaluation: Option<Evaluation>,
    /// Whether the last update's scoring, or after the run's last the choice of the result, is still to do.
    pub is_step_open: bool,
    pub last_save: LastSave,
    pub failed_batch: Option<FailedBatch>,
    pub finetuning: Option<&'a Finetuning<'a>>,
}

impl<'a> Run<'a> {
    pub fn new(
        trainer: &'a mut Trainer,
        data: &'a Dataset,
        options: &'a TrainOptions,
        finetuning: Option<&'a Finetuning<'a>>,
        observe: &'a mut dyn FnMut(Event),
    ) -> Result<Self> {
        let (module, peak_rate) = (&mut trainer.module, checked_rate(options.peak_rate())?);
        ensure!(options.eval_every != Some(0), "cannot score after every 0 steps");
        ensure!(options.save_every != Some(0), "cannot save after every 0 steps");
        ensure!(
            options.eval_data.is_some() || !options.keep_best,
            "the best state is judged on eval data; name some with --eval-data"
        );
        module.split_batches(options.accumulate)?;
        let samples = module.prepare_training(data, options.class_weights.as_ref())?;
        let plain = Order::plain(samples.count()?, checked_batch_size(options.batch_size)?);
        let order = Order { seed: options.seed, shuffles: options.shuffle, augments: true, ..plain };
        let (order, module) = (trainer.share_of(order)?, &trainer.module);
        let total_steps = options.total_steps(order.count);
        ensure!(total_steps > 0, "there is nothing to do; train for at least one step or epoch");
        let eval_samples = options
            .eval_data
            .as_ref()
            .map(|data| module.objective().adapted(data).arrays.select(module.data_inputs()))
            .transpose()?;
        eval_samples.iter().try_for_each(|samples| module.check_samples(samples))?;
        Ok(Self {
            settings: Settings::new(options, total_steps, data, &samples, eval_samples.as_ref())?,
            reporter: Reporter::new(data, options, total_steps, trainer.ranks.is_lead(), observe),
            average: Average::new(options.average_steps.unwrap_or(0)),
            dampening: Dampening::new(module, options.dampening.unwrap_or(0.0))?,
            completed: 0,
            best: None,
            evaluation: None,
            is_step_open: false,
            last_save: LastSave::now(),
            failed_batch: None,
            finetuning,
            trainer,
            options,
            data,
            samples,
            order,
            total_steps,
            peak_rate,
        })
    }

    /// Does what comes before the first step.
    pub fn begin(&mut self) -> Result<()> {
        let options = self.options;
        self.ensure_room()?;
        if let Some((name, bad)) = self.trainer.module.first_not_finite_parameter()? {
            bail!(
                "the parameter '{name}' holds {bad} before any training; mend the model, or if that is meant, \
                 freeze it with `qat-gen --freeze`"
            );
        }
        check_training_samples(&mut self.trainer.module, self.data, &self.samples, self.order, self.total_steps)?;
        let preprocessing = self.data.arrays.preprocessing().map(serde_json::to_value).transpose()?;
        let mut state = self.trainer.module.state.lock();
        (state.header.seed, state.header.preprocessing) = (options.seed, preprocessing);
        drop(state);
        // Scoring first gives the baseline, and finds bad eval data before any work is done.
        self.evaluate()?;
        let (module, ranks) = (&mut self.trainer.module, self.trainer.ranks);
        self.best = self
            .evaluation
            .clone()
            .filter(|_| options.keep_best)
            .map(|scores| Best::new(module, scores, options.metric.is_some()));
        let changes = module.improve_start(self.data, options, ranks)?;
        changes.iter().for_each(|text| self.reporter.notice(text));
        if let (Some(best), Some(judge), false) = (&mut self.best, &options.eval_data, changes.is_empty()) {
            let scores = module.score(judge, options.scoring(ranks))?;
            best.consider(module, &scores);
        }
        if self.finetuning.is_some_and(|finetuning| finetuning.searches_rate) {
            let judge = options.eval_data.as_ref().unwrap_or(self.data);
            let (rate, account) = self.trainer.search_rate(&self.samples, self.order, judge, options)?;
            self.peak_rate = rate;
            self.reporter.notice(&account);
        }
        Ok(())
    }

    /// Makes the remaining steps, and saves the result.
    pub fn finish(mut self) -> Result<TrainReport> {
        let total_steps = self.total_steps;
        let checkpoint = self.trainer.module.folder.trained_checkpoint();
        if self.completed < total_steps || self.is_step_open {
            self.train().map_err(|error| self.saved_after(error))?;
            if self.completed == total_steps {
                self.choose_result();
            }
            if let Some(setback) = self.setback().filter(|_| self.completed == total_steps && self.finetuning.is_none())
            {
                self.reporter.finish()?;
                bail!(
                    "the result is far worse than the start, so it was not saved: {setback}; lower --lr, or add \
                     --keep-best"
                );
            }
            self.save()?;
        }
        let loss = self.reporter.finish()?;
        ensure!(
            self.completed == total_steps,
            "stopped after step {} of {total_steps}, and saved {}; add --resume to go on",
            self.completed,
            checkpoint.display()
        );
        Ok(TrainReport { steps: total_steps, loss, evaluation: self.evaluation, checkpoint })
    }

    /// Makes steps until the last, or until the run is asked to stop.
    fn train(&mut self) -> Result<()> {
        let options = self.options;
        let scheduler = Scheduler::new(options.schedule, self.peak_rate, self.total_steps)
            .with_warmup(options.warmup_steps.unwrap_or(0));
        let mut feed = Feed::new(&self.samples, self.order, self.completed..self.total_steps)?;
        let mut told_parts = options.accumulate;
        self.last_save = LastSave::now();
        if self.is_step_open {
            self.close_step()?;
        }
        while self.completed < self.total_steps {
            self.step(&mut feed, scheduler.rate_at(self.completed))?;
            self.close_step()?;
            if self.trainer.module.parts > told_parts {
                told_parts = self.trainer.module.parts;
                let size = options.batch_size.div_ceil(told_parts);
                self.reporter.notice(&format!("a batch does not fit in memory, so it runs in parts of {size}"));
            }
            let is_asked = options.stop.as_ref().is_some_and(|stop| stop.load(Ordering::Relaxed));
            if self.trainer.ranks.any("ends a step", is_asked)? || self.completed == self.total_steps {
                break;
            }
            if self.is_save_due() {
                self.report()?;
                self.save()?;
            }
        }
        self.report()
    }

    /// Makes one update.
    fn step(&mut self, feed: &mut Feed, learning_rate: f32) -> Result<()> {
        let total_steps = self.total_steps;
        let step = self.completed + 1;
        self.trainer.optimizer.set_learning_rate(learning_rate);
        if let Err(error) = self.trainer.start_step(feed) {
            self.report()?;
            return Err(self.explained(error));
        }
        let module = &self.trainer.module;
        self.dampening.iter_mut().try_for_each(|pull| pull.step(module, learning_rate, step, total_steps))?;
        self.average.add(module, step)?;
        self.move_to(step);
        self.is_step_open = true;

        let (epoch, places) = self.order.position(step - 1);
        let is_last = step == total_steps;
        let is_scored = self.is_scored();
        let progress = Progress { step, total_steps, epoch: epoch + 1, loss: 0.0, learning_rate };
        self.reporter.expect(Expected { progress, ends_epoch: places.end == self.order.count || is_last, is_scored });
        if is_scored || is_last || self.reporter.is_due() {
            self.report()?;
        }
        Ok(())
    }

    /// Notes that so many steps are complete.
    pub fn move_to(&mut self, step: u64) {
        let (epoch, places) = self.order.position(step);
        self.trainer.module.state.lock().note_position(epoch, places.start);
        self.completed = step;
    }

    /// Whether the eval data is scored after the last completed step.
    fn is_scored(&self) -> bool {
        let step = self.completed;
        let interval = self.options.eval_every.unwrap_or(self.order.steps_per_epoch());
        self.options.eval_data.is_some() && (step.is_multiple_of(interval) || step == self.total_steps)
    }

    /// Scores the last update, if that is due.
    fn close_step(&mut self) -> Result<()> {
        if self.is_scored() {
            let training = self.average.install(&self.trainer.module);
            let scored = self.evaluate();
            let module = &self.trainer.module;
            if let (Ok(()), Some(best), Some(scores)) = (&scored, &mut self.best, &self.evaluation) {
                best.consider(module, scores);
            }
            module.state.lock().restore(training);
            scored?;
        }
        self.is_step_open = self.completed == self.total_steps;
        Ok(())
    }

    /// Waits for the steps that have started.
    fn report(&mut self) -> Result<()> {
        let failure = self.reporter.report(&mut *self.trainer.losses)?;
        failure.map_or(Ok(()), |error| Err(self.explained(error)))
    }

    /// Of the first step that has not been reported. That has changed no weight, so it can be looked at again.
    fn explained(&self, mut error: Error) -> Error {
        let step = self.reporter.last_step();
        if let Some(NotFiniteLoss { loss, .. }) = error.downcast_ref() {
            let batch = Feed::new(&self.samples, self.order, step..step + 1).and_then(|mut feed| feed.next_batch());
            let cause = batch.and_then(|batch| self.trainer.module.first_not_finite_value(batch)).ok().flatten();
            error = NotFiniteLoss { loss: *loss, cause }.into();
        }
        error.context(format!("step {}, on {}", step + 1, self.data.describe()))
    }

    fn evaluate(&mut self) -> Result<()> {
        let Some(data) = &self.options.eval_data else { return Ok(()) };
        let evaluation = self.trainer.module.score(data, self.options.scoring(self.trainer.ranks))?;
        self.reporter.report_evaluation(self.completed, self.evaluation.insert(evaluation))
    }

    /// Puts the average or the best state in place of the last.
    fn choose_result(&mut self) {
        self.is_step_open = false;
        let module = &self.trainer.module;
        std::mem::replace(&mut self.average, Average::new(0)).install(module);
        if let Some(best) = self.best.take() {
            module.state.lock().restore(best.state);
            self.evaluation = Some(best.evaluation);
            self.reporter.notice(&format!("the best state on the eval data is that of step {}", module.state.step()));
        }
    }
}
