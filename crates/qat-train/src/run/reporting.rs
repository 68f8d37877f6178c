//! Reports the steps of a run: to the observer, in the metrics file, and in the history.
//!
//! On a GPU that happens for several steps at a time, and some while after they started.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use qat_base::ErrorKind;
use qat_eval::data::describe;
use qat_eval::scoring::{Evaluation, Metric};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_runtime::{LossLog, StepLoss};
use qat_store::History;
use qat_store::run::LossTotals;

use super::Job;
use super::metrics::MetricsFile;
use crate::observer::{Event, Progress};
use crate::trainer::Trainer;

/// The history keeps about so many points of each curve.
const HISTORY_POINTS: u64 = 200;

/// A step whose loss is still to come.
pub struct StartedStep {
    pub progress: Progress,
    pub ends_epoch: bool,
    /// Whether the eval data is scored after it.
    pub is_scored: bool,
}

/// Matches the losses that come from the device with their steps, and reports them.
pub struct Reporter<'a, D> {
    job: &'a Job<'a, D>,
    writes_metrics: bool,
    metrics: Option<MetricsFile>,
    started: VecDeque<StartedStep>,
    /// How many started steps make a report due. Counting steps, and not time, keeps the host from
    /// running far ahead of the device.
    steps_per_report: usize,
    last_report: Instant,
    /// A step whose line in the metrics waits for its scores.
    unrecorded: Option<Progress>,
    last_step: u64,
    steps_per_point: u64,
    /// Whether the run's label loss also counts the distance from the float model.
    pub includes_distillation: bool,
    /// The first loss that this process has seen.
    pub first_loss: Option<f32>,
    pub totals: LossTotals,
    /// The curves for the report.
    pub history: History,
}

impl<'a, D> Reporter<'a, D> {
    /// Starts the reports of a run of so many steps. Only rank 0 writes the metrics.
    pub fn new(job: &'a Job<'a, D>, total_steps: u64, trainer: &Trainer) -> Self {
        Self {
            job,
            writes_metrics: trainer.ranks.is_root(),
            metrics: None,
            started: VecDeque::new(),
            steps_per_report: 1,
            last_report: Instant::now(),
            unrecorded: None,
            last_step: 0,
            steps_per_point: total_steps.div_ceil(HISTORY_POINTS),
            includes_distillation: trainer.module.objective().includes_distillation(),
            first_loss: None,
            totals: LossTotals::default(),
            history: History {
                losses: Vec::with_capacity(HISTORY_POINTS as usize),
                ..History::default()
            },
        }
    }

    /// Notes a step that has started.
    pub fn expect(&mut self, step: StartedStep) {
        self.started.push_back(step);
    }

    /// Goes on from a saved run.
    pub fn resume(&mut self, last_step: u64, totals: LossTotals, history: History) {
        self.last_step = last_step;
        self.totals = totals;
        self.history = history;
    }

    /// Returns the number of the last step that was reported.
    pub fn last_step(&self) -> u64 {
        self.last_step
    }

    /// Whether enough steps have started for a report.
    pub fn is_due(&self) -> bool {
        self.started.len() >= self.steps_per_report
    }

    /// Waits for the steps that have started, and reports those that went well.
    ///
    /// Returns what stopped the step after those, if anything did.
    pub fn report(&mut self, log: &mut dyn LossLog) -> Result<Option<Error>> {
        let (losses, failure) = log.take();
        let seconds_per_step =
            self.last_report.elapsed().as_secs_f64() / losses.len().max(1) as f64;
        let steps_per_interval = self.job.options.report_interval.as_secs_f64() / seconds_per_step;
        self.steps_per_report = (steps_per_interval as usize).clamp(1, log.capacity());
        self.last_report = Instant::now();
        for loss in losses {
            if let Some(step) = self.started.pop_front() {
                self.report_step(step, loss)?;
            }
        }
        Ok(failure)
    }

    /// Reports the scores of the eval data after so many steps.
    pub fn report_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        self.job.observer.tell(Event::Evaluated {
            step,
            evaluation,
            includes_distillation: self.includes_distillation,
        });
        let point_of = |step: u64| step.div_ceil(self.steps_per_point);
        if self
            .history
            .scores
            .last()
            .is_none_or(|&(last, ..)| point_of(last) < point_of(step))
        {
            let value = (evaluation.metric != Metric::Loss).then_some(evaluation.value);
            self.history.metric = evaluation.metric.to_string();
            self.history.scores.push((step, evaluation.loss, value));
        }
        match self.unrecorded.take() {
            Some(progress) => self.record(&progress, Some(evaluation)),
            None => Ok(()),
        }
    }

    /// Whether any step's loss had a term that counts.
    pub fn has_counted_terms(&self) -> bool {
        let (_, terms) = self.totals.epoch;
        terms > 0 || self.totals.last_epoch_loss.is_some()
    }

    /// Puts the metrics so far in their place, where a run that resumes from here goes on with
    /// them.
    pub fn keep_metrics(&mut self) -> Result<()> {
        if let Some(progress) = self.unrecorded.take() {
            self.record(&progress, None)?;
        }
        self.metrics.as_mut().map_or(Ok(()), MetricsFile::keep)
    }

    /// Keeps the metrics, and returns the mean loss of the last epoch.
    pub fn finish(&mut self) -> Result<f64> {
        self.keep_metrics()?;
        Ok(self.totals.last_epoch_loss.unwrap_or_default())
    }

    fn report_step(&mut self, step: StartedStep, loss: StepLoss) -> Result<()> {
        let progress = Progress {
            loss: loss.loss,
            ..step.progress
        };
        self.last_step = progress.step;
        self.first_loss.get_or_insert(loss.loss);
        self.job.observer.tell(Event::Step(&progress));
        self.add_to_history(&progress);
        let (loss_sum, terms) = &mut self.totals.epoch;
        *loss_sum += f64::from(loss.loss) * loss.terms as f64;
        *terms += loss.terms;
        if step.ends_epoch {
            self.end_epoch()?;
        }
        if step.is_scored {
            self.unrecorded = Some(progress);
            return Ok(());
        }
        self.record(&progress, None)
    }

    /// Each point of the history is the mean loss of the steps since the point before.
    fn add_to_history(&mut self, progress: &Progress) {
        self.totals.point += f64::from(progress.loss);
        if progress.step.is_multiple_of(self.steps_per_point)
            || progress.step == progress.total_steps
        {
            let steps = progress.step - self.history.losses.last().map_or(0, |(last, _)| *last);
            self.history.losses.push((
                progress.step,
                std::mem::take(&mut self.totals.point) / steps as f64,
            ));
        }
    }

    fn end_epoch(&mut self) -> Result<()> {
        ensure!(
            self.has_counted_terms(),
            ErrorKind::InvalidData.error(format!(
                "every label that was read from {} is {IGNORED_LABEL}, which skips it, \
                 so there is nothing to learn",
                describe(self.job.data)
            ))
        );
        let (loss_sum, terms) = std::mem::take(&mut self.totals.epoch);
        self.totals.last_epoch_loss = Some(loss_sum / terms.max(1) as f64);
        Ok(())
    }

    /// Writes a step's line of the metrics. The file is created only once a step has gone well.
    fn record(&mut self, progress: &Progress, evaluation: Option<&Evaluation>) -> Result<()> {
        let options = self.job.options;
        if self.metrics.is_none()
            && self.writes_metrics
            && let Some(path) = &options.metrics_file
        {
            let can_be_resumed = options.resume || options.save_every.is_some();
            self.metrics = Some(MetricsFile::create(
                path,
                can_be_resumed.then_some(progress.step - 1),
            )?);
        }
        self.metrics
            .as_mut()
            .map_or(Ok(()), |file| file.record(progress, evaluation))
    }
}
