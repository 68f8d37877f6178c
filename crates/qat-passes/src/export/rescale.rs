//! Changes the scales of a QDQ model without training it. Export writes them, so that weights are rounded anew, and
//! biases and shared scales keep their ties.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::{DType, Links, Model, Tensor, known_dims};

use super::export;
use crate::loss::LossOptions;
use crate::normalize::Scope;
use crate::pipeline::{Options, Prepared, prepare, use_float_model};
use crate::quantizers::{Origin, Quantizer, REDUCED_LIMIT, is_only_quantized};

/// Widens the scales of these int8 weights until their levels lie within ±64. Where the float model has a weight, it is
/// rounded from those values, and so only once. A weight whose scale export cannot change stays as it is.
pub fn narrow_weights(model: &Model, weights: &HashSet<String>, scope: &Scope, float: Option<&Model>) -> Result<Model> {
    let mut prepared = with_free_scales(model, scope, float)?;
    let Prepared { graph, description, checkpoint, .. } = &mut prepared;
    let links = Links::new(graph);
    let mut free: HashSet<&String> = description.parameters.iter().collect();
    for quantizer in description.quantizers.iter().filter(|quantizer| quantizer.origin == Origin::Activation) {
        free.remove(&quantizer.scale);
    }

    let mut factors = HashMap::<&String, Vec<f32>>::new();
    for quantizer in &description.quantizers {
        let Quantizer { tensor: name, spec, .. } = quantizer;
        if !weights.contains(name) || spec.dtype != DType::Int8 || !free.contains(&quantizer.scale) {
            continue;
        }
        let [Some(weight), Some(scale), Some(zero_point)] =
            [name, &quantizer.scale, &quantizer.zero_point].map(|name| checkpoint.get(name))
        else {
            continue;
        };
        let input = links.producer(&quantizer.output).map(|node| node.inputs[0].as_str());
        let is_transposed = input.and_then(|input| links.producer(input)).is_some_and(|node| node.is("Transpose"));
        let weight = if is_transposed { weight.transposed() } else { weight.clone() };
        let fits = spec.check_shapes(&known_dims(weight.shape()), &known_dims(scale.shape())).is_ok();
        if !fits || zero_point.to_f32().iter().any(|zero_point| zero_point.abs() > REDUCED_LIMIT / 2.0) {
            continue;
        }
        // Floats beyond the old range were clipped, and must not claim a share of the new one.
        let weight = match is_only_quantized(&links, name) {
            true => clipped(quantizer, &weight, scale, zero_point),
            false => weight,
        };
        let needed = factors.entry(&quantizer.scale).or_insert_with(|| vec![1.0; scale.len()]);
        raise_factors(needed, quantizer, &weight, scale, zero_point);
        checkpoint[name] = if is_transposed { weight.transposed() } else { weight };
    }
    for (name, factors) in factors {
        let scale = &mut checkpoint[name];
        let widened = scale.to_f32().iter().zip(factors).map(|(scale, factor)| scale * factor).collect();
        *scale = Tensor::from_f32(scale.shape(), widened);
    }
    export(model, description, checkpoint)
}

/// Widens each scale whose quantizer spans less than `least_range`, where export can change it.
pub fn widen_ranges(model: &Model, least_range: f32, scope: &Scope) -> Result<Model> {
    let Prepared { description, mut checkpoint, .. } = with_free_scales(model, scope, None)?;
    let free: HashSet<&String> = description.parameters.iter().collect();
    for quantizer in description.quantizers.iter().filter(|quantizer| free.contains(&quantizer.scale)) {
        let least = 1.001 * least_range / (quantizer.spec.max - quantizer.spec.min);
        let scale = &mut checkpoint[&quantizer.scale];
        *scale = Tensor::from_f32(scale.shape(), scale.to_f32().iter().map(|scale| scale.max(least)).collect());
    }
    export(model, &description, &checkpoint)
}

/// Prepares a model so that its parameters name every scale that export can change.
fn with_free_scales(model: &Model, scope: &Scope, float: Option<&Model>) -> Result<Prepared> {
    let loss =
        LossOptions { on: scope.ends.clone(), fixed_inputs: scope.fixed_inputs.clone(), ..LossOptions::default() };
    let options =
        Options { loss, learn_scales: true, float_model: float.cloned().map(Into::into), ..Options::default() };
    let mut prepared = prepare(model, &options)?;
    use_float_model(&mut prepared, &options)?;
    Ok(prepared)
}

fn clipped(quantizer: &Quantizer, weight: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor {
    let spec = quantizer.spec;
    let scale = scale.to_f32();
    let zero_point = zero_point.to_f32();
    let clip = |(value, at): (&f32, usize)| {
        let [low, high] = [spec.min, spec.max].map(|level| (level - zero_point[at]) * scale[at]);
        value.clamp(low, high)
    };
    let values = weight.to_f32().iter().zip(spec.scale_positions(weight.shape())).map(clip).collect();
    Tensor::from_f32(weight.shape(), values)
}

/// Raises the factor of each scale to what brings the values under it within the reduced range.
fn raise_factors(factors: &mut [f32], quantizer: &Quantizer, weight: &Tensor, scale: &Tensor, zero_point: &Tensor) {
    let scale = scale.to_f32();
    let zero_point = zero_point.to_f32();
    for (value, at) in weight.to_f32().iter().zip(quantizer.spec.scale_positions(weight.shape())) {
        let steps = value / scale[at];
        let room = REDUCED_LIMIT.copysign(steps) - zero_point[at];
        if steps.round_ties_even() / room > 1.0 {
            factors[at] = factors[at].max(steps / room);
        }
    }
}
