//! Keeps int8 weights that were quantized within ±64, as onnxruntime's `reduce_range` does, within
//! that range.
//!
//! Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which weights beyond ±64 can
//! overflow. A model does not record that its range is reduced, but the levels of its weights show
//! it.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use qat_graph::operators::integer::DYNAMIC_FAKE_QUANT;
use qat_graph::operators::moves_elements;
use qat_graph::{DType, Node, QuantSpec, QuantSpecExt, UseDef, known_dims};

use super::fuse::Fused;
use super::operators::has_integer_kernel;
use super::{Origin, Quantizer};

/// The greatest level of which two products with a uint8 fit an int16.
pub const REDUCED_LIMIT: f32 = 64.0;

/// The least peak that shows a reduced range in the weights that can saturate. Learned scales can
/// leave the levels short of the limit, and training on must not make such a model unsafe.
const MIN_SATURATING_PEAK: f32 = REDUCED_LIMIT / 2.0 + 1.0;

/// The least peak that shows a reduced range in the other weights.
const MIN_OTHER_PEAK: f32 = REDUCED_LIMIT - 1.0;

/// Whether the quantizer holds int8 levels to the reduced range.
pub fn has_reduced_range(spec: &QuantSpec) -> bool {
    spec.dtype == DType::Int8 && spec.max == REDUCED_LIMIT && spec.min >= -REDUCED_LIMIT
}

/// An int8 weight, whose quantizers must all keep one range.
struct Int8Weight<'a> {
    name: &'a str,
    /// The greatest magnitude among its levels.
    peak: f32,
    /// Whether a layer multiplies it with 8-bit activations.
    can_saturate: bool,
}

/// Narrows the quantizers of the weights that have a reduced range. Returns `None` if no weight
/// has.
pub fn keep_reduced_range(fused: &Fused) -> Option<Fused> {
    let reduced = reduced_weights(fused);
    if reduced.is_empty() {
        return None;
    }
    let mut narrowed = fused.clone();
    let mut specs = HashMap::new();
    for quantizer in narrowed
        .quantizers
        .iter_mut()
        .filter(|quantizer| reduced.contains(quantizer.tensor.as_str()))
    {
        quantizer.spec.min = quantizer.spec.min.max(-REDUCED_LIMIT);
        quantizer.spec.max = REDUCED_LIMIT;
        specs.insert(quantizer.output.as_str(), quantizer.spec);
    }
    for node in &mut narrowed.graph.nodes {
        if let Some(spec) = specs.get(node.outputs[0].as_str()) {
            node.attributes = spec.to_attributes();
        }
    }
    Some(narrowed)
}

/// Whether only FakeQuant nodes read a weight, so that clamping its floats changes nothing else.
pub fn is_only_quantized(use_def: &UseDef, weight: &str) -> bool {
    use_def
        .readers_past(weight, moves_elements)
        .iter()
        .all(|(node, _)| node.is("qat.FakeQuant"))
}

/// Returns the names of the weights whose levels show a reduced range.
fn reduced_weights(fused: &Fused) -> HashSet<&str> {
    // The two kinds are judged apart: a lookup table, or a layer with wider activations, may use
    // the whole range.
    let (saturating, others): (Vec<_>, Vec<_>) = int8_weights(fused)
        .into_iter()
        .partition(|weight| weight.can_saturate);
    let mut reduced = HashSet::new();
    for (weights, min_peak) in [(saturating, MIN_SATURATING_PEAK), (others, MIN_OTHER_PEAK)] {
        let peak = weights.iter().map(|weight| weight.peak).fold(0.0, f32::max);
        if (min_peak..=REDUCED_LIMIT).contains(&peak) {
            reduced.extend(weights.iter().map(|weight| weight.name));
        }
    }
    reduced
}

/// Lists the int8 weights whose quantizers could be narrowed.
fn int8_weights(fused: &Fused) -> Vec<Int8Weight<'_>> {
    let use_def = UseDef::new(&fused.graph);
    let mut by_tensor = IndexMap::<&str, Vec<&Quantizer>>::new();
    for quantizer in fused
        .quantizers
        .iter()
        .filter(|quantizer| quantizer.origin != Origin::Activation)
    {
        by_tensor
            .entry(&quantizer.tensor)
            .or_default()
            .push(quantizer);
    }
    by_tensor
        .into_iter()
        .filter_map(|(name, quantizers)| int8_weight(&use_def, name, &quantizers))
        .collect()
}

/// Describes a weight with these quantizers, if all of them are int8 and could be narrowed.
fn int8_weight<'a>(
    use_def: &UseDef,
    name: &'a str,
    quantizers: &[&Quantizer],
) -> Option<Int8Weight<'a>> {
    let is_matrix = use_def.graph.constant(name)?.shape().len() >= 2;
    let is_wide =
        |spec: &QuantSpec| spec.dtype == DType::Int8 && spec.max > REDUCED_LIMIT && spec.min <= 0.0;
    let can_narrow = quantizers.iter().all(|quantizer| is_wide(&quantizer.spec))
        && is_only_quantized(use_def, name);
    if !is_matrix || !can_narrow {
        return None;
    }
    let mut peak = 0.0;
    for quantizer in quantizers {
        peak = peak_level(use_def, quantizer)?.max(peak);
    }
    let can_saturate = quantizers
        .iter()
        .any(|quantizer| is_multiplied_with_bytes(use_def, quantizer));
    Some(Int8Weight {
        name,
        peak,
        can_saturate,
    })
}

/// Returns the greatest magnitude among the levels that an int8 quantizer gives its weight.
fn peak_level(use_def: &UseDef, quantizer: &Quantizer) -> Option<f32> {
    let weight = use_def.graph.constant(&quantizer.tensor)?;
    let scale = use_def.graph.constant(&quantizer.scale)?;
    let zero_point = use_def.graph.constant(&quantizer.zero_point)?;
    // Where a float weight is moved before its Q, the quantizer's axis is not one of the stored
    // tensor.
    let is_moved = use_def.producer(&quantizer.output)?.input(0)? != quantizer.tensor;
    if is_moved && quantizer.spec.axis.is_some() {
        return None;
    }
    quantizer
        .spec
        .check_shapes(&known_dims(weight.shape()), &known_dims(scale.shape()))
        .ok()?;
    let levels = quantizer.spec.quantize(weight, scale, zero_point);
    levels
        .bytes()
        .iter()
        .map(|&level| (level as i8).unsigned_abs())
        .max()
        .map(f32::from)
}

/// Whether an integer kernel multiplies this weight with 8-bit activations.
fn is_multiplied_with_bytes(use_def: &UseDef, weight: &Quantizer) -> bool {
    let reads_bytes = |layer: &Node| {
        let (input, _) = use_def.trace_back(&layer.inputs[0], |node| {
            moves_elements(node) || node.is("Pad")
        });
        let producer = use_def.producer(input);
        let quantizer = producer.filter(|node| node.is("qat.FakeQuant"));
        let spec = quantizer.and_then(|node| QuantSpec::of_fake_quant(node).ok());
        spec.is_some_and(|spec| matches!(spec.dtype, DType::Int8 | DType::UInt8))
            || producer.is_some_and(|node| node.is(DYNAMIC_FAKE_QUANT))
    };
    let readers = use_def.readers_past(&weight.output, moves_elements);
    readers
        .iter()
        .any(|&(node, index)| index == 1 && has_integer_kernel(node) && reads_bytes(node))
}
