//! The loss and other metrics over a dataset.

mod answers;
mod comparison;
mod custom;
mod entities;
mod estimate;
mod in_engine;
mod mean;
mod metric;
mod model;
mod tally;
mod texts;

use std::ops::Range;

use anyhow::{Context, Result};
use qat_base::options::Settings;
use qat_base::{ErrorKind, Monitor, Stage};
use qat_data::{Dataset, Feed, Order, Part, Samples, Share};
use qat_passes::loss::LossKind;
use qat_ranks::Group;
use qat_runtime::memory::is_out_of_memory;
use qat_runtime::{Device, ensure_finite_loss};

use crate::checks::locate_not_finite_loss;
use crate::data::{checked_batch_size, describe};
use crate::loss::Objective;
use crate::micro_batch::{more_parts, sample_count, split, token_count};
use crate::step::StepResult;
pub use comparison::Comparison;
use custom::CustomScore;
use entities::Entities;
pub(crate) use estimate::Estimate;
pub use estimate::Interval;
pub use in_engine::{EngineScores, engine_scores};
pub(crate) use mean::Mean;
pub use metric::{
    Evaluation, Intervals, METRICS, Metric, Scored, is_better, merit, min_merit, points_below,
    scored,
};
pub use model::Teacher;
use tally::Tally;

/// The most logits of a language model in one run, unless one sample has more. The loss and the
/// comparison hold several tensors of that size, and larger batches run no faster.
const MAX_LOGITS: usize = 1 << 24;

/// How a dataset is scored.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    /// The samples in one step of all ranks together.
    pub batch_size: usize,
    /// The ranks that divide the data among them.
    pub ranks: &'a Group,
    /// What to judge by. `None` takes what suits the model and the data.
    pub metric: Option<Metric>,
    /// Hears of each batch, and may cancel.
    pub monitor: &'a dyn Monitor,
}

impl Scoring<'_> {
    /// Scores these samples of the data. `step` runs an eval graph on one part of a batch.
    ///
    /// Where class weights are in use, the usual metric is the balanced accuracy.
    pub fn run(
        self,
        objective: Objective,
        data: &Dataset,
        samples: &Samples,
        has_class_weights: bool,
        mut step: impl FnMut(&Part) -> Result<StepResult>,
    ) -> Result<Evaluation> {
        let inputs = objective.inputs;
        let count = samples.count()?;
        // Distillation reads no labels, but they tell the accuracy if the data has them.
        let spare_labels = match objective.loss {
            LossKind::Distill => objective.adapted(data).labels(inputs),
            _ => None,
        };
        let size_per_rank = checked_batch_size(self.batch_size)?.div_ceil(self.ranks.size());
        self.ensure_ranks_agree(samples)?;
        let order = Order::plain(
            count,
            samples.fixed_batch_size().unwrap_or(size_per_rank).max(1),
        );
        let share = Share {
            index: self.ranks.rank(),
            readers: self.ranks.size(),
        };
        let own_steps = share.of(0..order.steps_per_epoch() as usize);
        let mut feed = Feed::new(samples, order, own_steps.start as u64..own_steps.end as u64)?;

        let mut tally = Tally::new(objective, self.metric);
        if self.metric == Some(Metric::EntityF1) {
            tally.entities = Some(Entities::new(data.class_names())?);
        }
        let is_custom = self.metric == Some(Metric::Custom);
        let mut custom = is_custom.then(|| CustomScore::new(data)).transpose()?;
        let mut parts = 1;
        let rows_of = |number: usize| order.position(number as u64).1;
        let own_count = own_steps.clone().map(|number| rows_of(number).len()).sum();
        let mut scored_count = 0;
        for number in own_steps {
            let batch = feed.next_batch()?;
            let own_parts = parts.max(parts_for_logits(objective, &batch));
            let mut pending = split_with_rows(rows_of(number), &batch, own_parts);
            while let Some((range, part)) = pending.pop() {
                self.monitor
                    .progress(Stage::Scoring, scored_count, own_count)?;
                let rows = Vec::from_iter(range.clone());
                let batch = std::slice::from_ref(&part);
                let result = match step(&part) {
                    Err(error) if is_out_of_memory(&error) && more_parts(batch, 1).is_some() => {
                        parts *= 2;
                        pending.extend(split_with_rows(range, batch, 2));
                        continue;
                    }
                    result => result.with_context(|| {
                        format!("{}, {}", describe(data), samples.describe_rows(&rows))
                    })?,
                };
                ensure_finite_loss(result.loss)
                    .map_err(|error| locate_not_finite_loss(error, samples, &rows))?;
                let labels = spare_labels
                    .as_ref()
                    .and_then(|labels| labels.batch(&rows).ok()?.pop());
                tally.add(objective, &part.tensors, labels.as_ref(), &result)?;
                scored_count += rows.len();
                if let Some(custom) = &mut custom {
                    let in_file = rows.iter().map(|&row| samples.row_in_file(row) as i64);
                    custom.add(inputs, &part, labels, in_file.collect(), result.outputs);
                }
            }
        }
        if let Some(custom) = custom.filter(|_| scored_count > 0) {
            tally.custom = Mean::new(custom.value()? * scored_count as f64, scored_count as u64);
        }

        let mut tallies = self.ranks.gather("adds up scores", tally)?.into_iter();
        let mut total = tallies.next().context("no rank has scored")?;
        for other in tallies {
            total.merge(other);
        }
        total
            .evaluation(objective, count, has_class_weights)
            .with_context(|| describe(data))
    }

    fn ensure_ranks_agree(&self, samples: &Samples) -> Result<()> {
        self.ranks.ensure_same(|| {
            Ok(Settings::from([
                ("the data".into(), samples.identity()?),
                ("`batch_size`".into(), self.batch_size.to_string()),
                ("`metric`".into(), format!("{:?}", self.metric)),
            ]))
        })
    }
}

/// Refuses ranks whose devices would round differently, as their weights would drift apart.
pub fn ensure_same_device_kind(device: &Device, ranks: &Group) -> Result<()> {
    let own = device.name().split([' ', ':']).next().unwrap_or_default();
    let kinds = ranks.gather("compares its device", own.to_owned())?;
    let Some(rank) = kinds.iter().position(|kind| *kind != kinds[0]) else {
        return Ok(());
    };
    Err(ErrorKind::Ranks.error(format!(
        "the device is {} on rank 0, but {} on rank {rank}; name one kind with `device`",
        kinds[0], kinds[rank]
    )))
}

/// Returns into how many parts a language model's batch is cut to stay within [`MAX_LOGITS`].
fn parts_for_logits(objective: Objective, batch: &[Part]) -> usize {
    if more_parts(batch, 1).is_none() {
        return 1;
    }
    let heads = objective
        .heads
        .iter()
        .filter(|head| head.predicts_next_token);
    let classes: usize = heads.filter_map(|head| head.class_count).sum();
    let logits_per_sample = classes.saturating_mul(token_count(batch));
    let samples_per_part = (MAX_LOGITS / logits_per_sample.max(1)).max(1);
    sample_count(batch).div_ceil(samples_per_part)
}

/// [Splits](split) the batch of these rows, and returns each part with its own rows.
///
/// The first part comes last, so that they can be popped in order.
fn split_with_rows(rows: Range<usize>, batch: &[Part], parts: usize) -> Vec<(Range<usize>, Part)> {
    let mut end = rows.end;
    let with_rows = |part: Part| {
        let own = end - part.count..end;
        end = own.start;
        (own, part)
    };
    split(batch, parts)
        .into_iter()
        .rev()
        .map(with_rows)
        .collect()
}
