//! Keeps weights that were quantized with onnxruntime's `reduce_range` within that range.
//!
//! Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which weights beyond ±64 can overflow. The model
//! does not record the choice, but its weights show it: each one peaks at the narrower limit.

use qat_graph::{DType, Links, Node, QuantSpec, known_dims};

use super::{Fused, Origin, Quantizer};

const LIMIT: f32 = 64.0;

pub fn has_reduced_range(spec: &QuantSpec) -> bool {
    (spec.dtype, spec.min, spec.max) == (DType::Int8, -LIMIT, LIMIT)
}

/// `None` if the model uses the whole range.
pub fn keep_reduced_range(fused: &Fused) -> Option<Fused> {
    let whole = QuantSpec::per_tensor(DType::Int8).ok()?;
    let is_weight = |quantizer: &Quantizer| {
        let QuantSpec { dtype, min, max, .. } = quantizer.spec;
        let is_matrix = fused.graph.constant(&quantizer.tensor).is_some_and(|tensor| tensor.shape().len() >= 2);
        quantizer.origin != Origin::Activation && is_matrix && (dtype, min, max) == (whole.dtype, whole.min, whole.max)
    };
    let links = Links::new(&fused.graph);
    let peaks_at_limit = |quantizer: &Quantizer| {
        // Export clamps a float weight, which no other reader may notice.
        let is_alike = |(node, _): &(&Node, usize)| node.is("qat.FakeQuant") && node.inputs[1] == quantizer.scale;
        if quantizer.origin == Origin::FloatWeight && !links.readers(&quantizer.tensor).iter().all(is_alike) {
            return None;
        }
        let [weight, scale, zero_point] =
            [&quantizer.tensor, &quantizer.scale, &quantizer.zero_point].map(|name| fused.graph.constant(name));
        quantizer.spec.check_shapes(&known_dims(weight?.shape()), &known_dims(scale?.shape())).ok()?;
        let levels = quantizer.spec.quantize(weight?, scale?, zero_point?);
        let peak = levels.bytes().iter().map(|&level| (level as i8).unsigned_abs()).max()?;
        (LIMIT - 1.0..=LIMIT).contains(&peak.into()).then_some(())
    };
    let mut weights = fused.quantizers.iter().filter(|quantizer| is_weight(quantizer)).peekable();
    weights.peek()?;
    weights.try_for_each(peaks_at_limit)?;

    let mut narrowed = fused.clone();
    for quantizer in narrowed.quantizers.iter_mut().filter(|quantizer| is_weight(quantizer)) {
        (quantizer.spec.min, quantizer.spec.max) = (-LIMIT, LIMIT);
        let node = narrowed.graph.nodes.iter_mut().find(|node| node.outputs[0] == quantizer.output)?;
        node.attributes = quantizer.spec.to_attributes();
    }
    Some(narrowed)
}
