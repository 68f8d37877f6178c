//! The weight of each term of a label loss. A graph holds it as one value, which a run may define anew.

use anyhow::{Context, Result};
use qat_graph::{Builder, DType, Extent, Graph, Tensor, ValueInfo};

use super::{Head, counted};

const SAMPLE_WEIGHT: &str = "loss/sample_weight";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weighting {
    /// One for each class, where a binary loss has two; or none.
    pub classes: Vec<f32>,
    /// Whether the graph takes [`Weighting::sample_input`].
    pub by_sample: bool,
    /// What all weights are divided by. `None` is their mean in each batch.
    pub mean: Option<f32>,
}

impl Weighting {
    pub fn sample_input() -> ValueInfo {
        ValueInfo::new(SAMPLE_WEIGHT, DType::Float32, [Extent::Unknown])
    }

    /// The weights, in a shape that broadcasts to that of `expected`, which holds the labels or targets.
    pub(super) fn write(&self, b: &Builder, expected: &ValueInfo) -> String {
        let (name, are_labels) = (&expected.name, expected.dtype == Some(DType::Int64));
        let mut weights = match self.classes[..] {
            [] if !self.by_sample => return b.float(1.0),
            [] => b.float(1.0),
            [negative, positive] if !are_labels => b.add(&b.float(negative), &b.scaled(name, positive - negative)),
            _ => {
                // The loss itself reports a label that is out of range.
                let class = b.op("Min", &[&b.op("Max", &[name, &b.int(0)]), &b.int(self.classes.len() as i64 - 1)]);
                b.gather(&b.constant(Tensor::from_f32(&[self.classes.len()], self.classes.clone())), &class, 0)
            }
        };
        if self.by_sample {
            let later_axes: Vec<i64> = (1..expected.shape.as_ref().map_or(0, Vec::len) as i64).collect();
            weights = b.mul(&weights, &b.unsqueeze(SAMPLE_WEIGHT, &later_axes));
        }
        let own_mean = || {
            let counts = match are_labels {
                true => b.cast(&counted(b, name), DType::Float32),
                false => b.filled(&b.shape(name), Tensor::scalar(1.0)),
            };
            let count = b.op("Max", &[&b.sum_all(&counts), &b.float(1.0)]);
            b.op("Max", &[&b.div(&b.sum_all(&b.mul(&weights, &counts)), &count), &b.float(1e-30)])
        };
        b.div(&weights, &self.mean.map_or_else(own_mean, |mean| b.float(mean)))
    }

    /// A graph with a loss, with these weights in place of its own.
    pub fn applied_to(&self, source: &Graph, heads: &[Head]) -> Result<Graph> {
        let (mut graph, b) = (source.clone(), Builder::beside(source));
        for head in heads {
            let expected = source.inputs.iter().find(|info| Some(&info.name) == head.expected.as_ref());
            let (name, expected) = (head.term_weights.as_ref().zip(expected))
                .context("the loss has no place for weights; run qat-gen again")?;
            graph.nodes.retain(|node| node.output(0) != Some(name));
            b.enter(name);
            b.define(name, &self.write(&b, expected));
        }
        graph.nodes.extend(b.take_nodes());
        graph.inputs.extend(self.by_sample.then(Self::sample_input));
        graph.sort()?;
        graph.prune();
        Ok(graph)
    }
}
