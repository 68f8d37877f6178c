//! Tells of the steps of a run, which on a GPU happens for several at a time and some while after they started.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_runtime::{LossLog, StepLoss};
use qat_store::History;
use serde::{Deserialize, Serialize};

use super::metrics::MetricsFile;
use crate::{Dataset, Evaluation, Event, Metric, Progress, TrainOptions};

/// The history keeps about so many points of each curve.
const HISTORY_POINTS: u64 = 200;

/// A step whose loss is still to come.
pub struct Expected {
    pub progress: Progress,
    pub ends_epoch: bool,
    pub is_scored: bool,
}

pub struct Reporter<'a> {
    data: &'a Dataset,
    options: &'a TrainOptions,
    observe: &'a mut dyn FnMut(Event),
    writes_metrics: bool,
    metrics: Option<MetricsFile>,
    expected: VecDeque<Expected>,
    /// How many of them make a report due. Counting steps, not time, keeps the host from running far ahead.
    steps_per_report: usize,
    last_report: Instant,
    /// A step whose line in the metrics waits for its scores.
    unrecorded: Option<Progress>,
    last_step: u64,
    /// The first loss that this process has seen.
    pub first_loss: Option<f32>,
    pub totals: Totals,
    pub history: History,
    steps_per_point: u64,
}

/// Part of the checkpoint format.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    /// The sum of the epoch's losses, weighted by their terms, and the sum of the terms.
    epoch: (f64, u64),
    last_epoch_loss: Option<f64>,
    /// The sum of the losses since the history's last point.
    point: f64,
}

impl<'a> Reporter<'a> {
    pub fn new(
        data: &'a Dataset,
        options: &'a TrainOptions,
        total_steps: u64,
        writes_metrics: bool,
        observe: &'a mut dyn FnMut(Event),
    ) -> Self {
        let (metrics, expected, unrecorded, last_step, totals) = Default::default();
        let (steps_per_report, last_report) = (1, Instant::now());
        Self {
            data,
            options,
            observe,
            writes_metrics,
            metrics,
            expected,
            steps_per_report,
            last_report,
            unrecorded,
            last_step,
            first_loss: None,
            totals,
            history: History { losses: Vec::with_capacity(HISTORY_POINTS as usize), ..History::default() },
            steps_per_point: total_steps.div_ceil(HISTORY_POINTS),
        }
    }

    pub fn expect(&mut self, step: Expected) {
        self.expected.push_back(step);
    }

    pub fn notice(&mut self, text: &str) {
        (self.observe)(Event::Notice(text));
    }

    pub fn resume(&mut self, last_step: u64, totals: Totals, history: History) {
        (self.last_step, self.totals, self.history) = (last_step, totals, history);
    }

    /// The last that was reported.
    pub fn last_step(&self) -> u64 {
        self.last_step
    }

    pub fn is_due(&self) -> bool {
        self.expected.len() >= self.steps_per_report
    }

    /// Waits for the steps that have started. Returns what stopped the one after those that went well.
    pub fn report(&mut self, log: &mut dyn LossLog) -> Result<Option<Error>> {
        let (losses, error) = log.take();
        let pace = self.last_report.elapsed().as_secs_f64() / losses.len().max(1) as f64;
        self.steps_per_report = ((self.options.report_interval.as_secs_f64() / pace) as usize).clamp(1, log.capacity());
        self.last_report = Instant::now();
        for loss in losses {
            if let Some(step) = self.expected.pop_front() {
                self.report_step(step, loss)?;
            }
        }
        Ok(error)
    }

    pub fn report_evaluation(&mut self, step: u64, evaluation: &Evaluation) -> Result<()> {
        (self.observe)(Event::Evaluated { step, evaluation });
        if self
            .history
            .scores
            .last()
            .is_none_or(|(last, ..)| last.div_ceil(self.steps_per_point) < step.div_ceil(self.steps_per_point))
        {
            self.history.metric = evaluation.metric.to_string();
            self.history.scores.push((
                step,
                evaluation.loss,
                (evaluation.metric != Metric::Loss).then_some(evaluation.value),
            ));
        }
        self.unrecorded.take().map_or(Ok(()), |progress| self.record(&progress, Some(evaluation)))
    }

    /// Whether any step's loss had a term that counts.
    pub fn has_counted_terms(&self) -> bool {
        self.totals.epoch.1 > 0 || self.totals.last_epoch_loss.is_some()
    }

    /// Puts the metrics so far in their place, where a run that resumes from here goes on with them.
    pub fn keep_metrics(&mut self) -> Result<()> {
        if let Some(progress) = self.unrecorded.take() {
            self.record(&progress, None)?;
        }
        self.metrics.as_mut().map_or(Ok(()), MetricsFile::keep)
    }

    /// Returns the mean loss of the last epoch.
    pub fn finish(&mut self) -> Result<f64> {
        self.keep_metrics()?;
        Ok(self.totals.last_epoch_loss.unwrap_or_default())
    }

    fn report_step(&mut self, step: Expected, StepLoss { loss, terms }: StepLoss) -> Result<()> {
        let Expected { progress, ends_epoch, is_scored } = step;
        let progress = Progress { loss, ..progress };
        self.last_step = progress.step;
        self.first_loss.get_or_insert(loss);
        (self.observe)(Event::Step(&progress));
        self.totals.point += f64::from(loss);
        if progress.step.is_multiple_of(self.steps_per_point) || progress.step == progress.total_steps {
            let steps = progress.step - self.history.losses.last().map_or(0, |(last, _)| *last);
            self.history.losses.push((progress.step, std::mem::take(&mut self.totals.point) / steps as f64));
        }
        self.totals.epoch = (self.totals.epoch.0 + f64::from(loss) * terms as f64, self.totals.epoch.1 + terms);
        if ends_epoch {
            let (total, terms) = std::mem::take(&mut self.totals.epoch);
            ensure!(
                terms > 0 || self.totals.last_epoch_loss.is_some(),
                "every label that was read from {} is {IGNORED_LABEL}, which skips it, so there is nothing to learn",
                self.data.describe()
            );
            self.totals.last_epoch_loss = Some(total / terms.max(1) as f64);
        }
        if is_scored {
            self.unrecorded = Some(progress);
            return Ok(());
        }
        self.record(&progress, None)
    }

    /// The file is created only once a step has gone well.
    fn record(&mut self, progress: &Progress, evaluation: Option<&Evaluation>) -> Result<()> {
        if self.metrics.is_none() && self.writes_metrics {
            let kept_steps = (self.options.resume || self.options.save_every.is_some()).then_some(progress.step - 1);
            self.metrics =
                self.options.metrics_file.as_deref().map(|path| MetricsFile::create(path, kept_steps)).transpose()?;
        }
        self.metrics.as_mut().map_or(Ok(()), |file| file.record(progress, evaluation))
    }
}
