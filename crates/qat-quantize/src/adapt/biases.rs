//! Biases from floats to int32 and back.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::{DType, Model, Node, Tensor};
use qat_passes::normalize::flattened;

use super::patch::{Patch, patched};
use crate::Target;
use qat_targets::{Reader, Remedy};

/// The float biases that an engine rounds as it loads a model. They train as int32, so that training sees the rounding,
/// and become floats again in the result.
#[derive(Default)]
pub struct RoundedBiases {
    /// The outputs of the DequantizeLinear nodes that were added.
    dequantized: HashSet<String>,
}

impl RoundedBiases {
    /// Returns them with the model to train.
    pub fn of(model: &Model, target: Target) -> Result<(Self, Model)> {
        let mut biases = Self::default();
        let trainable = patched(&flattened(model, 0)?, target, |reader, patch| {
            let mut seen = HashSet::new();
            for hazard in reader.hazards() {
                if let Some(Remedy::RoundBias { index, scales, .. }) = &hazard.remedy
                    && seen.insert(&hazard.node.outputs[0])
                {
                    biases.dequantized.extend(to_integers(reader, hazard.node, *index, scales, patch));
                }
            }
        });
        Ok((biases, trainable.unwrap_or_else(|| model.clone())))
    }

    /// Stores them as floats again, in an export of the trained model.
    pub fn restore(&self, trained: Model) -> Model {
        let is_added = |node: &Node| self.dequantized.contains(&node.outputs[0]);
        with_float_biases(&trained, Target::default(), is_added).unwrap_or(trained)
    }
}

/// Returns the bias at this input with each value rounded to a multiple of its scale.
pub fn rounded(bias: &Tensor, scales: &[f32]) -> Tensor {
    let values = levels(bias, scales).into_iter().zip(scales.iter().cycle()).map(|(level, scale)| level * scale);
    Tensor::from_f32(bias.shape(), values.collect())
}

fn levels(bias: &Tensor, scales: &[f32]) -> Vec<f32> {
    bias.to_f32().iter().zip(scales.iter().cycle()).map(|(value, scale)| (value / scale).round_ties_even()).collect()
}

/// Returns the output of the new DequantizeLinear.
fn to_integers(reader: &Reader, node: &Node, index: usize, scales: &[f32], patch: &mut Patch) -> Option<String> {
    let name = node.input(index)?;
    let bias = reader.value(name)?;
    let integers = Tensor::from_reals(DType::Int32, bias.shape(), levels(bias, scales).into_iter().map(f64::from));
    let integers = patch.supersede(reader, name, integers);
    let shape = if scales.len() == 1 { Vec::new() } else { vec![scales.len()] };
    let scale = patch.add_constant(&format!("{name}_scale"), Tensor::from_f32(&shape, scales.to_vec()));
    let output = patch.names.fresh(&format!("{name}_dequantized"));
    let mut dequantize = Node::new("DequantizeLinear", &[&integers, &scale], &[&output]);
    if scales.len() > 1 {
        dequantize = dequantize.with("axis", bias.shape().len() - 1);
        // Below opset 13, the weight's own scales along an axis come from this domain.
        dequantize.domain = if reader.opset < 13 { "com.microsoft".into() } else { String::new() };
    }
    patch.rewire(node, index, &output, Some(dequantize));
    Some(output)
}

/// Replaces the chosen DequantizeLinear nodes of int32 constants by their values. Returns `None` if there are none.
pub fn with_float_biases(model: &Model, target: Target, is_chosen: impl Fn(&Node) -> bool) -> Option<Model> {
    patched(model, target, |reader, patch| {
        let quantizers = reader.links.graph.nodes.iter().filter_map(|node| reader.quantizer(node));
        for node in quantizers.filter(|quantizer| quantizer.dtype == DType::Int32).map(|quantizer| quantizer.node) {
            let Some(output) = node.output(0).filter(|_| is_chosen(node)) else { continue };
            let readers = reader.links.readers(output);
            let can_rewire = reader.read_counts.get(output) == Some(&readers.len())
                && readers.iter().all(|(layer, _)| layer.output(0).is_some());
            if let Some(values) = reader.dequantized(node).filter(|_| can_rewire) {
                let name = patch.supersede(reader, &node.inputs[0], values);
                readers.iter().for_each(|(layer, index)| patch.rewire(layer, *index, &name, None));
            }
        }
    })
}
