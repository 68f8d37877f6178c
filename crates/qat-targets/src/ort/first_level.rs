//! The hazards of the optimizer's first level, which runs for every provider.
//!
//! It merges two quantizers in a row. And between a DequantizeLinear and a QuantizeLinear, it
//! quantizes a layer's float weight and bias. That undoes an exclusion; and the bias is coarse at
//! 4 bits, and overflows at 16 bits and in float16.

use qat_graph::{DType, Node};
use qat_passes::quantizers::is_standard_layer;
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader, quantize_of};

use super::optimizer::{is_removed, node_before, reaching};
use crate::finding::Verdict::Inexact;
use crate::hazard::{Hazard, Remedy};
use crate::layers::{MAX_BIAS_LEVEL, has_room_for_bias, is_unscaled};

/// The first opset that has the operator Round.
const ROUND_OPSET: i64 = 11;

/// Lists the places in one graph that the optimizer's first level would mishandle.
pub fn first_level_hazards<'a>(reader: &QdqReader<'a>) -> Vec<Hazard<'a>> {
    let outputs = reader
        .use_def
        .graph
        .nodes
        .iter()
        .filter_map(|node| reader.activation_quantizer(node));
    outputs
        .filter_map(|output| merged_pair(reader, &output).or_else(|| requantized(reader, &output)))
        .collect()
}

/// Finds another quantizer of the same type straight before this QuantizeLinear.
pub fn merged_pair<'a>(reader: &QdqReader<'a>, output: &LinearQuantizer<'a>) -> Option<Hazard<'a>> {
    let (dequantized, _) = reader.use_def.trace_back(output.node.input(0)?, is_removed);
    let earlier = reader.quantizer_of(dequantized)?;
    let is_pair = quantize_of(&reader.use_def, earlier.node.input(0)?).is_some();
    if !is_pair || earlier.dtype != output.dtype || earlier.equals(output) {
        return None;
    }
    let reason = "onnxruntime merges it with the quantizer that follows, under a new scale";
    Some(Hazard::new(earlier.node, Inexact, reason, (output.node, 0)))
}

/// Finds the float weight or bias of the layer before this QuantizeLinear.
pub fn requantized<'a>(reader: &QdqReader<'a>, output: &LinearQuantizer<'a>) -> Option<Hazard<'a>> {
    let (layer, folded) = layer_ending_in(reader, node_before(reader, output)?)?;
    let input = reaching(reader, layer, 0)?;
    let barrier = (output.node, 0);
    let Some(weight) = reaching(reader, layer, 1) else {
        // A MatMul is safe unless it becomes a Gemm.
        let is_exposed = reader.moved_constant(layer, 1).is_some()
            && (!layer.is("MatMul") || !folded.is_empty());
        let reason = "onnxruntime quantizes its float weight as it loads the model";
        return is_exposed.then(|| Hazard::new(layer, Inexact, reason, barrier));
    };
    // With a quantized weight, all that still folds is an Add that turns a MatMul into a Gemm.
    let (node, index) = match *folded.as_slice() {
        [] => (layer, 2),
        [add] if add.is("Add") && layer.is("MatMul") => (add, 1 - variable_input(reader, add)?),
        _ => return None,
    };
    let can_take_bias = weight.block_size == 0 && (!layer.is("MatMul") || weight.is_of_matrix());
    if !can_take_bias || reader.moved_constant(node, index).is_none() {
        return None;
    }
    let reason = "onnxruntime rounds its float bias to int32 as it loads the model";
    let mut hazard = Hazard::new(node, Inexact, reason, barrier);
    if is_unscaled(layer) {
        hazard.remedy = bias_rounding(reader, node, index, &input, &weight);
    }
    Some(hazard)
}

/// Goes back from a node over the operators with a constant that the optimizer can fold into a
/// layer. Returns that layer, and those operators.
fn layer_ending_in<'a>(
    reader: &QdqReader<'a>,
    mut node: &'a Node,
) -> Option<(&'a Node, Vec<&'a Node>)> {
    let mut folded = Vec::new();
    while !is_standard_layer(node) {
        let index = match node.kind().as_str() {
            "Add" | "Mul" => variable_input(reader, node)?,
            "BatchNormalization" => 0,
            _ if is_removed(node) => 0,
            _ => return None,
        };
        if !is_removed(node) {
            folded.push(node);
        }
        node = reader.use_def.producer(node.input(index)?)?;
    }
    Some((node, folded))
}

/// Returns the position of the input of a binary operator whose other input is a constant.
fn variable_input<'a>(reader: &QdqReader<'a>, node: &'a Node) -> Option<usize> {
    [0, 1]
        .into_iter()
        .find(|index| reader.moved_constant(node, 1 - index).is_some())
}

/// Returns the remedy of rounding the bias at this input ourselves. That is enough where the bias
/// fits an int32, and training could keep it rounded.
fn bias_rounding<'a>(
    reader: &QdqReader,
    node: &Node,
    index: usize,
    input: &LinearQuantizer,
    weight: &LinearQuantizer,
) -> Option<Remedy<'a>> {
    // The optimizer rounds with the operator Round, and fails to load a model whose opset lacks
    // that.
    if reader.opset < ROUND_OPSET {
        return None;
    }
    let bias = reader
        .constant(node, index)
        .filter(|bias| bias.dtype() == DType::Float32)?;
    let [input_scale] = input.scales[..] else {
        return None;
    };
    let is_vector =
        bias.shape().last() == Some(&bias.len()) && [1, bias.len()].contains(&weight.scales.len());
    let is_in_subgraph = reader.outer.is_some();
    if !is_vector || is_in_subgraph || !has_room_for_bias(input.dtype, weight.dtype) {
        return None;
    }
    let scales: Vec<f32> = weight
        .scales
        .iter()
        .map(|scale| scale * input_scale)
        .collect();
    let mut is_rounded = true;
    for (value, scale) in bias.to_f32().iter().zip(scales.iter().cycle()) {
        let level = (value / scale).round_ties_even();
        let fits = scale.is_normal() && level.abs() <= MAX_BIAS_LEVEL;
        if !fits {
            return None;
        }
        is_rounded &= (level * scale - value).abs() <= 1e-6 * value.abs();
    }
    Some(Remedy::RoundBias {
        index,
        scales,
        is_rounded,
    })
}
