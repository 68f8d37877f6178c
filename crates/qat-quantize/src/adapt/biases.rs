//! Converts biases from floats to int32 and back.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::{DType, Model, Node, Tensor};
use qat_passes::normalize::flattened;
use qat_targets::{Reader, Remedy, Target};

use super::patch::{ModelPatch, patched};

/// The first opset whose DequantizeLinear takes scales along an axis.
const PER_AXIS_OPSET: i64 = 13;

/// How the name ends of each DequantizeLinear that [`with_integer_biases`] adds.
const FOR_TRAINING: &str = "_for_training";

/// Returns the model to train. In it, the float biases that the target would round as it loads the
/// model are int32, so that training sees that rounding.
pub fn with_integer_biases(model: &Model, target: Target) -> Result<Model> {
    let trainable = patched(&flattened(model, 0)?, target, |reader, patch| {
        let mut seen_layers = HashSet::new();
        for hazard in reader.hazards() {
            if let Some(Remedy::RoundBias { index, scales, .. }) = &hazard.remedy
                && seen_layers.insert(&hazard.node.outputs[0])
            {
                store_as_int32(reader, hazard.node, *index, scales, patch);
            }
        }
    });
    Ok(trainable.unwrap_or_else(|| model.clone()))
}

/// Stores those biases as floats again, in such a model or in its trained export.
pub fn with_restored_biases(trainable: Model) -> Model {
    let is_added = |node: &Node| node.name.ends_with(FOR_TRAINING);
    with_float_biases(&trainable, Target::default(), is_added).unwrap_or(trainable)
}

/// Returns a bias with each value rounded to a multiple of its scale.
pub fn rounded_bias(bias: &Tensor, scales: &[f32]) -> Tensor {
    let values = levels(bias, scales)
        .into_iter()
        .zip(scales.iter().cycle())
        .map(|(level, scale)| level * scale);
    Tensor::from_f32(bias.shape(), values.collect())
}

/// Returns the nearest level for each value of a bias.
fn levels(bias: &Tensor, scales: &[f32]) -> Vec<f32> {
    bias.to_f32()
        .iter()
        .zip(scales.iter().cycle())
        .map(|(value, scale)| (value / scale).round_ties_even())
        .collect()
}

/// Replaces the float bias that a layer reads at this position by int32 levels behind a
/// DequantizeLinear, if it is a constant.
fn store_as_int32(
    reader: &Reader,
    layer: &Node,
    index: usize,
    scales: &[f32],
    patch: &mut ModelPatch,
) {
    let Some((name, bias)) = layer.input(index).zip(reader.constant(layer, index)) else {
        return;
    };
    let integers = Tensor::from_reals(
        DType::Int32,
        bias.shape(),
        levels(bias, scales).into_iter().map(f64::from),
    );
    let integers = patch.supersede(reader, name, integers);
    let scale_shape = if scales.len() == 1 {
        Vec::new()
    } else {
        vec![scales.len()]
    };
    let scale = patch.add_constant(
        &format!("{name}_scale"),
        Tensor::from_f32(&scale_shape, scales.to_vec()),
    );
    let output = patch.names.fresh(&format!("{name}_dequantized"));
    let mut dequantize = Node::new("DequantizeLinear", &[&integers, &scale], &[&output]);
    dequantize.name = format!("{output}{FOR_TRAINING}");
    if scales.len() > 1 {
        dequantize = dequantize.with("axis", bias.shape().len() - 1);
        if reader.opset < PER_AXIS_OPSET {
            // The weight's own scales along an axis then come from this domain too.
            dequantize.domain = "com.microsoft".into();
        }
    }
    patch.feed(layer, index, dequantize);
}

/// Replaces the chosen DequantizeLinear nodes of int32 constants by their values. Returns `None` if
/// there are none.
pub fn with_float_biases(
    model: &Model,
    target: Target,
    is_chosen: impl Fn(&Node) -> bool,
) -> Option<Model> {
    patched(model, target, |reader, patch| {
        for node in &reader.use_def.graph.nodes {
            if reader
                .quantizer(node)
                .is_some_and(|quantizer| quantizer.dtype == DType::Int32)
                && let Some(output) = node.output(0)
                && is_chosen(node)
                && can_rewire_readers(reader, output)
                && let Some(values) = reader.dequantized(node)
            {
                let name = patch.supersede(reader, &node.inputs[0], values);
                for (layer, index) in reader.use_def.readers(output) {
                    patch.rewire(layer, *index, &name);
                }
            }
        }
    })
}

/// Whether a value is read only by nodes that a patch can change: not as an output of the graph,
/// nor by a subgraph.
fn can_rewire_readers(reader: &Reader, name: &str) -> bool {
    let readers = reader.use_def.readers(name);
    reader.read_counts.get(name) == Some(&readers.len())
        && readers.iter().all(|(node, _)| node.output(0).is_some())
}
