//! A head: one output that a loss reads, and all that scoring needs to know about it.

use anyhow::{Result, bail, ensure};
use qat_graph::Tensor;

use super::options::{LossKind, MIXED_LOSSES, NO_CLASSES};
use crate::graph_analysis::OutputSpec;

/// An output that the loss reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head {
    /// The name of the output.
    pub output: String,
    /// The input that holds its labels or targets, unless it only imitates the float model.
    pub expected: Option<String>,
    /// Its label loss, if the outputs differ in theirs.
    pub own_loss: Option<LossKind>,
    /// The axis of its classes, if it is read as class scores.
    pub class_axis: Option<usize>,
    /// `Softmax` or `Sigmoid`, if the output comes from one and the loss reads its input instead.
    pub logits_of: Option<String>,
    /// The output of the eval graph that holds the float model's value for it.
    pub float_output: Option<String>,
    /// How it is compared with the float model's value, if there is one.
    pub profile: Option<OutputSpec>,
    /// The number of classes for cross-entropy or of a vocabulary, if the model fixes it.
    pub class_count: Option<usize>,
    /// Whether a text is its own labels, one token later.
    pub predicts_next_token: bool,
    /// The value by which a label loss multiplies its terms.
    pub term_weights: Option<String>,
}

impl Head {
    /// Returns its loss, in a graph whose loss is otherwise the `common` one.
    pub fn loss(&self, common: LossKind) -> LossKind {
        self.own_loss.unwrap_or(common)
    }

    /// Refuses class weights that do not suit this head under a loss of this kind. An empty list
    /// suits any.
    pub fn check_class_weights(&self, kind: LossKind, weights: &[f32]) -> Result<()> {
        if weights.is_empty() {
            return Ok(());
        }
        ensure!(self.own_loss.is_none(), MIXED_LOSSES);
        let classes = match kind {
            LossKind::CrossEntropy => self.class_count.unwrap_or(weights.len()),
            LossKind::BceWithLogits => 2,
            _ => bail!(NO_CLASSES),
        };
        ensure!(
            weights.len() == classes,
            "`class_weights` has {} numbers, but '{}' has {classes} classes",
            weights.len(),
            self.output
        );
        let are_valid = weights
            .iter()
            .all(|weight| *weight >= 0.0 && weight.is_finite())
            && weights.iter().any(|weight| *weight > 0.0);
        ensure!(
            are_valid,
            "`class_weights` is {weights:?}, but each must be 0 or more, and one above 0"
        );
        Ok(())
    }

    /// Returns the class that the output gives for each term. The first of equal maxima wins.
    pub fn classes(&self, output: &Tensor) -> Option<Vec<i64>> {
        let shape = output.shape();
        let axis = self.class_axis.filter(|&axis| axis < shape.len())?;
        let class_count = shape[axis];
        let stride: usize = shape[axis + 1..].iter().product();
        let scores = output.to_f32();
        let best_class = |term: usize| {
            let score = |class: usize| {
                scores[(term / stride * class_count + class) * stride + term % stride]
            };
            (1..class_count).fold(0, |best, class| {
                if score(class) > score(best) {
                    class
                } else {
                    best
                }
            }) as i64
        };
        Some(
            (0..scores.len() / class_count.max(1))
                .map(best_class)
                .collect(),
        )
    }
}
