//! Data as a loss takes it. Weights are scaled here, by their mean over all of the data, so that a batch gives the same
//! gradient however it is divided.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use qat_data::{SAMPLE_WEIGHT, Samples};
use qat_graph::{Tensor, ValueInfo};
use qat_passes::loss::{Head, LossKind};

use crate::{Batch, ClassWeights, Dataset};

const ROWS_AT_ONCE: usize = 1024;
/// Where the graph does not tell their number, a label beyond this is left for the loss to report.
const MOST_CLASSES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Objective<'a> {
    pub loss: LossKind,
    pub heads: &'a [Head],
    pub inputs: &'a [ValueInfo],
}

/// The weights of the classes, which may be none, if the batches end in those of their samples.
pub type Weighted = Option<Vec<f32>>;

/// For each class, how many terms have it, and the sum of their samples' weights. A regression has one class.
#[derive(Default)]
struct Census(BTreeMap<usize, (f64, f64)>);

pub fn ensure_has_classes(loss: LossKind) -> Result<()> {
    let has_classes = matches!(loss, LossKind::CrossEntropy | LossKind::BceWithLogits);
    ensure!(has_classes, "--class-weights is for the losses cross-entropy and bce-with-logits");
    Ok(())
}

impl Objective<'_> {
    pub fn predicts_next_token(&self) -> bool {
        self.heads.iter().any(|head| head.predicts_next_token)
    }

    pub fn adapted(&self, data: &Dataset) -> Dataset {
        Dataset { arrays: data.arrays.predicting_next_token(self.predicts_next_token()) }
    }

    /// A model's own input of that name is no weight.
    pub(super) fn takes_sample_weights(&self) -> bool {
        self.loss.reads_labels()
            && !self.heads.is_empty()
            && self.inputs.iter().all(|input| input.name != SAMPLE_WEIGHT)
    }

    pub fn samples(&self, data: &Dataset, classes: Option<&ClassWeights>) -> Result<(Samples, Weighted)> {
        let samples = self.adapted(data).arrays.select(self.inputs)?;
        let given = if self.takes_sample_weights() { data.arrays.sample_weights(&samples)? } else { None };
        if given.is_none() && classes.is_none() {
            return Ok((samples, None));
        }
        let (count, mut census) = (samples.count()?, Census::default());
        let (weights, rows) = (given.unwrap_or_else(|| vec![1.0; count]), Vec::from_iter(0..count));
        for answers in self.heads.iter().flat_map(|head| &head.expected).map(|name| samples.only(name)) {
            for (rows, weights) in rows.chunks(ROWS_AT_ONCE).zip(weights.chunks(ROWS_AT_ONCE)) {
                answers.batch(rows)?.iter().for_each(|answers| census.add(self.loss, answers, weights));
            }
        }
        let classes = self.class_weights(classes, &census)?;
        let weights = census.scaled(weights, &classes);
        ensure!(weights.iter().any(|&weight| weight > 0.0), "every term of {} has the weight 0", data.describe());
        Ok((samples.with_weights(weights), Some(classes)))
    }

    /// The same for one batch, whose weights then have the mean 1.
    pub fn tensors(&self, batch: &Batch, classes: Option<&ClassWeights>) -> Result<(Vec<Tensor>, Weighted)> {
        let (mut tensors, given) =
            (batch.select(self.inputs)?, batch.get(SAMPLE_WEIGHT).filter(|_| self.takes_sample_weights()));
        match classes {
            None if given.is_none() => return Ok((tensors, None)),
            Some(ClassWeights::Balanced) => bail!(
                "these artifacts balance the classes by their counts in a dataset, which one batch does not show; \
                 generate them with a list of weights, or use a Trainer"
            ),
            _ => {}
        }
        let is_answer =
            |(input, _): &(&ValueInfo, _)| self.heads.iter().any(|head| head.expected.as_ref() == Some(&input.name));
        let answers: Vec<&Tensor> =
            self.inputs.iter().zip(&tensors).filter(is_answer).map(|(_, tensor)| tensor).collect();
        let count = answers.first().and_then(|first| first.shape().first().copied()).unwrap_or(0);
        let weights = given.map_or_else(|| Ok(vec![1.0; count]), |given| qat_data::checked_weights(&given.0, count))?;
        let mut census = Census::default();
        answers.iter().for_each(|answers| census.add(self.loss, answers, &weights));
        let classes = self.class_weights(classes, &census)?;
        tensors.push(Tensor::from_f32(&[count], census.scaled(weights, &classes)));
        Ok((tensors, Some(classes)))
    }

    fn class_weights(&self, asked: Option<&ClassWeights>, Census(counts): &Census) -> Result<Vec<f32>> {
        let Some(asked) = asked else { return Ok(Vec::new()) };
        ensure_has_classes(self.loss)?;
        let weights = match asked {
            ClassWeights::Listed(weights) => weights.clone(),
            ClassWeights::Balanced => {
                let known = if self.loss == LossKind::BceWithLogits { Some(2) } else { self.heads[0].class_count };
                let seen = || counts.range(..MOST_CLASSES).next_back().map_or(1, |(last, _)| last + 1);
                let (total, present) =
                    (counts.values().map(|own| own.0).sum::<f64>(), counts.values().filter(|own| own.0 > 0.0).count());
                let weight = |class| {
                    counts.get(&class).filter(|own| own.0 > 0.0).map_or(1.0, |own| total / (present as f64 * own.0))
                };
                (0..known.unwrap_or_else(seen)).map(|class| weight(class) as f32).collect()
            }
        };
        self.heads.iter().try_for_each(|head| head.check_class_weights(self.loss, &weights))?;
        Ok(weights)
    }
}

impl Census {
    /// There is a weight for each sample of the answers.
    fn add(&mut self, loss: LossKind, answers: &Tensor, weights: &[f32]) {
        let (values, width) = (answers.to_f64(), (answers.len() / weights.len().max(1)).max(1));
        let mut count = |class: usize, share: f64, weight: f32| {
            let own = self.0.entry(class).or_default();
            *own = (own.0 + share, own.1 + share * f64::from(weight));
        };
        for (sample, &weight) in values.chunks(width).zip(weights) {
            for &answer in sample {
                match loss {
                    LossKind::CrossEntropy if answer < 0.0 => {}
                    LossKind::CrossEntropy => count(answer as usize, 1.0, weight),
                    LossKind::BceWithLogits => [(0, 1.0 - answer), (1, answer)]
                        .into_iter()
                        .for_each(|(class, share)| count(class, share, weight)),
                    _ => count(0, 1.0, weight),
                }
            }
        }
    }

    /// So that the terms' weights have the mean 1.
    fn scaled(&self, weights: Vec<f32>, classes: &[f32]) -> Vec<f32> {
        let total: f64 =
            self.0.iter().map(|(&class, own)| own.1 * classes.get(class).map_or(1.0, |&weight| weight.into())).sum();
        let count: f64 = self.0.values().map(|own| own.0).sum();
        let factor = if total > 0.0 { count / total } else { f64::from(u8::from(count == 0.0)) };
        weights.into_iter().map(|weight| (f64::from(weight) * factor) as f32).collect()
    }
}
