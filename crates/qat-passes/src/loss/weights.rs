//! The weight of each term of a label loss. A graph holds these as one value, which a run may
//! define anew.

use anyhow::{Result, bail};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{BatchAxis, Builder, DType, Extent, Graph, Tensor, ValueInfo};

use super::head::Head;

/// The name of the input that holds each sample's weight.
const SAMPLE_WEIGHT: &str = "loss/sample_weight";

/// How the terms of a label loss are weighted. By default all count alike.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weighting {
    /// The weight of each class, or none. A binary loss has two classes.
    pub classes: Vec<f32>,
    /// Whether the graph takes a weight for each sample, in [`Weighting::sample_input`].
    pub by_sample: bool,
    /// What all weights are divided by. `None` is their mean in each batch.
    pub mean: Option<f32>,
}

impl Weighting {
    /// Declares the input that holds each sample's weight.
    pub fn sample_input() -> ValueInfo {
        ValueInfo::new(SAMPLE_WEIGHT, DType::Float32, [Extent::Unknown])
    }

    /// Returns a graph with a loss, with these weights in place of its own.
    pub fn applied_to(&self, source: &Graph, heads: &[Head]) -> Result<Graph> {
        let mut graph = source.clone();
        let b = Builder::beside(source);
        let is_own = |info: &&ValueInfo| {
            heads
                .iter()
                .all(|head| head.expected.as_ref() != Some(&info.name))
        };
        let batch = BatchAxis::of(source.inputs.iter().filter(is_own));
        for head in heads {
            let expected = source
                .inputs
                .iter()
                .find(|info| Some(&info.name) == head.expected.as_ref());
            let (Some(name), Some(expected)) = (&head.term_weights, expected) else {
                bail!("the loss has no place for weights; run qat-gen again");
            };
            graph.nodes.retain(|node| node.output(0) != Some(name));
            b.enter(name);
            let sample_axis = batch.as_ref().and_then(|batch| batch.position_in(expected));
            b.define(name, &self.write(&b, expected, sample_axis.unwrap_or(0)));
        }
        graph.nodes.extend(b.take_nodes());
        if self.by_sample {
            graph.inputs.push(Self::sample_input());
        }
        graph.sort()?;
        graph.prune();
        Ok(graph)
    }

    /// Writes the weights, in a shape that broadcasts to that of `expected`, which holds the labels
    /// or targets and counts the samples along `sample_axis`.
    pub(super) fn write(&self, b: &Builder, expected: &ValueInfo, sample_axis: usize) -> String {
        if self.classes.is_empty() && !self.by_sample {
            return b.float(1.0);
        }
        let mut weights = self.class_weights(b, expected);
        if self.by_sample {
            let rank = expected.shape.as_ref().map_or(0, Vec::len);
            let others = (0..rank).filter(|&axis| axis != sample_axis);
            let other_axes: Vec<i64> = others.map(|axis| axis as i64).collect();
            weights = b.mul(&weights, &b.unsqueeze(SAMPLE_WEIGHT, &other_axes));
        }
        let mean = match self.mean {
            Some(mean) => b.float(mean),
            None => batch_mean(b, &weights, expected),
        };
        b.div(&weights, &mean)
    }

    /// Writes the weight of each term's class.
    fn class_weights(&self, b: &Builder, expected: &ValueInfo) -> String {
        let name = &expected.name;
        match self.classes[..] {
            [] => b.float(1.0),
            // A binary target may lie between the two classes.
            [negative, positive] if !holds_labels(expected) => {
                b.add(&b.float(negative), &b.scaled(name, positive - negative))
            }
            _ => {
                let count = self.classes.len();
                // The loss itself reports a label that is out of range.
                let class = b.op(
                    "Min",
                    &[&b.op("Max", &[name, &b.int(0)]), &b.int(count as i64 - 1)],
                );
                b.gather(
                    &b.constant(Tensor::from_f32(&[count], self.classes.clone())),
                    &class,
                    0,
                )
            }
        }
    }
}

/// Whether an input holds integer labels, and not float targets.
fn holds_labels(expected: &ValueInfo) -> bool {
    expected.dtype == Some(DType::Int64)
}

/// Writes the mean weight of the batch's terms that count. It is kept above 0.
fn batch_mean(b: &Builder, weights: &str, expected: &ValueInfo) -> String {
    let counted = if holds_labels(expected) {
        b.cast(&is_counted(b, &expected.name), DType::Float32)
    } else {
        b.filled(&b.shape(&expected.name), Tensor::scalar(1.0))
    };
    let count = b.op("Max", &[&b.sum_all(&counted), &b.float(1.0)]);
    b.op(
        "Max",
        &[
            &b.div(&b.sum_all(&b.mul(weights, &counted)), &count),
            &b.float(1e-30),
        ],
    )
}

/// Writes whether each label counts, which all do but the one that marks a term as ignored.
pub fn is_counted(b: &Builder, labels: &str) -> String {
    b.op("Not", &[&b.op("Equal", &[labels, &b.int(IGNORED_LABEL)])])
}
