//! Gives data the form that a loss takes.
//!
//! The weights of samples are normalized here, by their mean over all of the data, so that a batch
//! gives the same gradient however it is divided.

use anyhow::{Result, ensure};
use qat_base::ErrorKind;
use qat_data::{Dataset, Part, SAMPLE_WEIGHT, Samples, move_axis};
use qat_graph::{Tensor, ValueInfo};
use qat_passes::loss::{Head, LossKind};

use super::class_counts::ClassCounts;
use super::options::ClassWeights;
use crate::data::{NamedTensors, describe, parts_of};
use crate::micro_batch::sample_count;

/// So many samples' labels are read at once.
const ROWS_AT_ONCE: usize = 1024;

/// A loss as one graph has it.
#[derive(Clone, Copy)]
pub struct Objective<'a> {
    /// The kind of loss.
    pub loss: LossKind,
    /// The outputs that the loss reads.
    pub heads: &'a [Head],
    /// The inputs that come from the data: the model's own, then labels or targets.
    pub inputs: &'a [ValueInfo],
}

/// How the terms of a loss are weighted.
#[derive(Clone, Debug, PartialEq)]
pub enum TermWeights {
    /// The graph is used as it was generated.
    AsGenerated,
    /// Each batch ends in a tensor with the weights of its samples.
    BySample {
        /// A weight for each class, or none if all count alike.
        classes: Vec<f32>,
    },
}

/// Refuses class weights for a loss that has no classes.
pub fn ensure_has_classes(loss: LossKind) -> Result<()> {
    ensure!(
        matches!(loss, LossKind::CrossEntropy | LossKind::BceWithLogits),
        ErrorKind::InvalidOption.error(qat_passes::loss::NO_CLASSES)
    );
    Ok(())
}

impl Objective<'_> {
    /// Whether the model is a language model, for which a text is its own labels.
    pub fn predicts_next_token(&self) -> bool {
        self.heads.iter().any(|head| head.predicts_next_token)
    }

    /// Whether a stored graph with this label loss also counts the distance from the float model.
    pub fn includes_distillation(&self) -> bool {
        self.loss.reads_labels() && self.heads.iter().any(|head| head.float_output.is_some())
    }

    /// Returns the data as this loss reads it: for a language model, with the next tokens as
    /// labels.
    pub fn adapted(&self, data: &Dataset) -> Dataset {
        data.predicting_next_token(self.predicts_next_token())
    }

    /// Returns the names of the inputs that hold labels or targets, each with its loss.
    pub(crate) fn answer_inputs(&self) -> impl Iterator<Item = (&String, LossKind)> {
        let heads = self.heads.iter();
        heads.filter_map(|head| Some((head.expected.as_ref()?, head.loss(self.loss))))
    }

    /// Whether an array `sample_weight` weighs the samples. A model's input of that name does not.
    fn takes_sample_weights(&self) -> bool {
        let is_model_input = self.inputs.iter().any(|input| input.name == SAMPLE_WEIGHT);
        self.loss.reads_labels() && !self.heads.is_empty() && !is_model_input
    }

    /// Returns the weights that the data gives these samples of it, if the loss takes any.
    pub(crate) fn sample_weights(
        &self,
        data: &Dataset,
        samples: &Samples,
    ) -> Result<Option<Vec<f32>>> {
        if self.takes_sample_weights() {
            data.sample_weights(samples)
        } else {
            Ok(None)
        }
    }

    /// Matches a dataset to the inputs, and works out the weights of its terms.
    pub fn samples(
        &self,
        data: &Dataset,
        class_weights: Option<&ClassWeights>,
    ) -> Result<(Samples, TermWeights)> {
        let samples = self.adapted(data).select(self.inputs)?;
        let given = self.sample_weights(data, &samples)?;
        if given.is_none() && class_weights.is_none() {
            return Ok((samples, TermWeights::AsGenerated));
        }
        let rows = Vec::from_iter(0..samples.count()?);
        let weights = given.unwrap_or_else(|| vec![1.0; rows.len()]);
        let mut counts = ClassCounts::default();
        for (name, loss) in self.answer_inputs() {
            let answers = samples.only(name);
            for rows in rows
                .chunks(ROWS_AT_ONCE)
                .flat_map(|rows| answers.runs(rows))
            {
                let weights = &weights[rows[0]..][..rows.len()];
                for tensor in answers.batch(rows)? {
                    counts.add(loss, &tensor, weights);
                }
            }
        }
        let classes = self.class_weights(class_weights, &counts)?;
        let weights = counts.normalized(weights, &classes);
        ensure!(
            weights.iter().any(|&weight| weight > 0.0),
            "every term of {} has the weight 0",
            describe(data)
        );
        Ok((
            samples.with_weights(weights),
            TermWeights::BySample { classes },
        ))
    }

    /// Does what [`Objective::samples`] does for one batch, whose weights then have the mean 1.
    pub fn parts(
        &self,
        batch: &NamedTensors,
        class_weights: Option<&ClassWeights>,
    ) -> Result<(Vec<Part>, TermWeights)> {
        let mut parts = parts_of(batch, self.inputs)?;
        let given = if self.takes_sample_weights() {
            batch.get(SAMPLE_WEIGHT)
        } else {
            None
        };
        if given.is_none() && class_weights.is_none() {
            return Ok((parts, TermWeights::AsGenerated));
        }
        ensure!(
            class_weights != Some(&ClassWeights::Balanced),
            "these artifacts balance the classes by their counts in a dataset, which one batch \
             does not show; generate them with a list of weights, or use a Trainer"
        );
        let count = sample_count(&parts);
        let weights = match given {
            Some(given) => qat_data::checked_weights(given, count)?,
            None => vec![1.0; count],
        };
        let mut counts = ClassCounts::default();
        let mut rest = weights.as_slice();
        for part in &parts {
            let own = rest.split_off(..part.count).unwrap_or_default();
            for ((input, tensor), axis) in self.inputs.iter().zip(&part.tensors).zip(&part.axes) {
                if let Some((_, loss)) = self.answer_inputs().find(|(name, _)| **name == input.name)
                {
                    let axis = axis.filter(|&axis| axis < tensor.shape().len());
                    counts.add(loss, &move_axis(tensor, axis.unwrap_or(0), 0), own);
                }
            }
        }
        let classes = self.class_weights(class_weights, &counts)?;
        let mut weights = counts.normalized(weights, &classes).into_iter();
        for part in &mut parts {
            let own = weights.by_ref().take(part.count).collect();
            part.push(Tensor::from_f32(&[part.count], own));
        }
        Ok((parts, TermWeights::BySample { classes }))
    }

    /// Returns a weight for each class, or none if none was asked for.
    fn class_weights(
        &self,
        asked: Option<&ClassWeights>,
        counts: &ClassCounts,
    ) -> Result<Vec<f32>> {
        let Some(asked) = asked else {
            return Ok(Vec::new());
        };
        ensure_has_classes(self.loss)?;
        let weights = match asked {
            ClassWeights::Listed(weights) => weights.clone(),
            ClassWeights::Balanced if self.loss == LossKind::BceWithLogits => {
                counts.balancing_weights(Some(2))
            }
            ClassWeights::Balanced => counts.balancing_weights(self.heads[0].class_count),
        };
        for head in self.heads {
            head.check_class_weights(self.loss, &weights)?;
        }
        Ok(weights)
    }
}
