//! Finds the int32 biases whose scale is their layer's input scale times its weight scale, and
//! writes the nodes that keep it so.

use qat_graph::operators::moves_elements;
use qat_graph::{Builder, DType, Node, QuantSpec, QuantSpecExt, Tensor, UseDef};

use super::groups::{ScaleGroups, before_moves};
use super::{BiasTie, Graphs};
use crate::quantizers::Quantizer;
use crate::quantizers::operators::{is_dequantize, is_linear};

/// Lists a tie for each reader of each int32 bias that has the product scale there.
pub(super) fn find_ties(graphs: &Graphs, groups: &ScaleGroups) -> Vec<BiasTie> {
    let source = &graphs.source;
    let mut ties = Vec::new();
    for bias in source.graph.nodes.iter().filter(|node| is_dequantize(node)) {
        let zero_point = bias.input(2).and_then(|name| source.graph.constant(name));
        if zero_point.is_some_and(|value| value.dtype() == DType::Int32) {
            let readers = source.readers(&bias.outputs[0]).iter();
            ties.extend(
                readers
                    .filter_map(|&(reader, index)| find_tie(source, groups, bias, reader, index)),
            );
        }
    }
    ties
}

/// Returns the tie of the DequantizeLinear `bias`, which is the input at `index` of `reader`.
fn find_tie<'a>(
    source: &UseDef<'a>,
    groups: &ScaleGroups,
    bias: &Node,
    reader: &'a Node,
    index: usize,
) -> Option<BiasTie> {
    let layer = layer_of_bias(source, reader, index)?;
    let input_scale = scale_before(source, layer.input(0)?)?;
    let weight_scale = scale_before(source, layer.input(1)?)?;
    let input_value = source.graph.constant(input_scale)?;
    let weight_value = source.graph.constant(weight_scale)?;
    let bias_value = source.graph.constant(&bias.inputs[1])?;
    let factors = [1.0, layer.float("beta").unwrap_or(1.0)];
    Some(BiasTie {
        dequantized: bias.outputs[0].clone(),
        reader: reader.outputs[0].clone(),
        input_scale: groups.leader(input_scale).into(),
        weight_scale: groups.leader(weight_scale).into(),
        factor: factors
            .into_iter()
            .find(|&factor| is_product(input_value, weight_value, factor, bias_value))?,
    })
}

/// Returns the layer that a bias belongs to: the one whose third input it is, or to whose output it
/// is added.
fn layer_of_bias<'a>(
    source: &UseDef<'a>,
    mut reader: &'a Node,
    mut index: usize,
) -> Option<&'a Node> {
    while moves_elements(reader) || reader.is("Cast") {
        (reader, index) = *source.readers(&reader.outputs[0]).first()?;
    }
    if !reader.is("Add") {
        return (index == 2).then_some(reader);
    }
    let is_part_of_quantizer =
        |node: &Node| is_linear(node) || node.is_any(&["Identity", "Cast", "Clip"]);
    let (product, _) = source.trace_back(&reader.inputs[1 - index], is_part_of_quantizer);
    source.producer(product)
}

/// Returns the scale that last dequantized a value, if the value has only been moved since. That DQ
/// need not have been fused.
fn scale_before<'a>(source: &UseDef<'a>, name: &'a str) -> Option<&'a str> {
    source
        .producer(before_moves(source, name))
        .filter(|node| is_dequantize(node))?
        .input(1)
}

/// Whether the scale `bias` is the product of `input`, `weight` and `factor`, but for rounding.
fn is_product(input: &Tensor, weight: &Tensor, factor: f32, bias: &Tensor) -> bool {
    if input.len() != 1 || ![1, bias.len()].contains(&weight.len()) {
        return false;
    }
    // A float16 model stores each of the three scales to 11 bits, and a subnormal one to fewer.
    let fits_float16 = |scale: &Tensor| scale.cast(DType::Float16).cast(DType::Float32) == *scale;
    let is_half = fits_float16(input) && fits_float16(weight);
    let relative_tolerance = if is_half { 1e-3 } else { 1e-5 };
    let absolute_tolerance = if is_half { 6e-8 } else { 0.0 };

    let input = input.to_f32()[0];
    let is_close = |(&bias, &weight): (&f32, &f32)| {
        (input * weight * factor - bias).abs() <= relative_tolerance * bias + absolute_tolerance
    };
    bias.to_f32()
        .iter()
        .zip(weight.to_f32().iter().cycle())
        .all(is_close)
}

/// Writes the nodes that compute a tied bias's scale, in the shape of the `stored` one. No gradient
/// flows back through them.
pub fn write_derived_scale(tie: &BiasTie, stored: &Tensor, b: &Builder) -> String {
    let detached_vector =
        |scale: &str| b.reshape(&b.op("qat.StopGradient", &[scale]), &b.ints(&[-1]));
    let input_scale = detached_vector(&tie.input_scale);
    let weight_scale = detached_vector(&tie.weight_scale);
    let product = b.scaled(&b.mul(&input_scale, &weight_scale), tie.factor);
    let normal = b.op("Clip", &[&product, &b.float(f32::MIN_POSITIVE)]);
    let expanded = b.op("Expand", &[&normal, &b.indices([stored.len()])]);
    b.reshape(&expanded, &b.indices(stored.shape().to_vec()))
}

/// Writes a FakeQuant of a bias with this scale. It never clips: if the bias outgrows int32, export
/// widens the weight's scale instead.
pub fn write_fake_quant(bias: &Quantizer, scale: &str, b: &Builder) -> String {
    let attributes = QuantSpec {
        min: f32::MIN,
        max: f32::MAX,
        ..bias.spec
    }
    .to_attributes();
    b.multi(
        "qat.FakeQuant",
        &[&bias.tensor, scale, &bias.zero_point],
        &attributes,
        1,
    )
    .remove(0)
}
