//! Exports the int32 biases whose scale is their layer's input scale times its weight scale.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use qat_graph::{DType, Names, Node, Tensor};

use super::exporter::Exporter;
use crate::quantizers::{BiasTie, Quantizer};

/// The level at which a bias overflows.
const MAX_LEVEL: f32 = i32::MAX as f32;

/// Returns the product of the two scales if either has changed, and else the scale that the bias
/// had.
fn bias_scale(exporter: &Exporter, tie: &BiasTie, bias: &Quantizer) -> Result<Tensor> {
    let input_scale = exporter.value(&tie.input_scale)?;
    let weight_scale = exporter.value(&tie.weight_scale)?;
    let old_scale = match exporter.constants.original(&bias.scale) {
        Some(original) => original.cast(DType::Float32),
        None => exporter.value(&bias.scale)?.cast(DType::Float32),
    };
    let is_unchanged = |name, value: &Tensor| {
        exporter
            .constants
            .original(name)
            .is_none_or(|old| old.to_f32() == value.to_f32())
    };
    if is_unchanged(&tie.input_scale, input_scale) && is_unchanged(&tie.weight_scale, weight_scale)
    {
        return Ok(old_scale);
    }
    ensure!(
        input_scale.len() == 1 && !weight_scale.is_empty(),
        "the scales of the bias '{}' do not fit it",
        bias.tensor
    );
    let input_scale = input_scale.to_f32()[0];
    let product =
        |weight_scale: &f32| (input_scale * weight_scale * tie.factor).max(f32::MIN_POSITIVE);
    let products = weight_scale
        .to_f32()
        .iter()
        .cycle()
        .take(old_scale.len())
        .map(product)
        .collect();
    Ok(exporter
        .constants
        .storable_scale(&bias.scale, &Tensor::from_f32(old_scale.shape(), products)))
}

/// Widens the weight's scale wherever a bias would overflow int32, as onnxruntime's quantizer does.
pub fn make_room(exporter: &mut Exporter) -> Result<()> {
    for tie in &exporter.description.ties.biases {
        let widened = widened_weight_scale(exporter, tie)?;
        exporter.values.insert(tie.weight_scale.clone(), widened);
    }
    Ok(())
}

/// Returns the scale of a layer's weight, raised in each channel whose bias needs that.
fn widened_weight_scale(exporter: &Exporter, tie: &BiasTie) -> Result<Tensor> {
    let bias = exporter.index.bias_of(tie)?;
    let values = exporter.value(&bias.tensor)?;
    let bias_scales = bias_scale(exporter, tie, bias)?.into_f32();
    let input_scale = exporter.value(&tie.input_scale)?.to_f32()[0];
    let weight_scale = exporter.value(&tie.weight_scale)?;
    // float16 scales round by up to 5 parts in 10,000, and the product rounds again.
    let is_half = exporter
        .constants
        .original(&tie.weight_scale)
        .is_some_and(|old| old.dtype() == DType::Float16);
    let margin = if is_half { 1.002 } else { 1.0001 };

    let mut widened = weight_scale.to_f32().into_owned();
    for (value, at) in values
        .to_f32()
        .iter()
        .zip(bias.spec.scale_positions(values.shape()))
    {
        let overflows = bias_scales
            .get(at)
            .is_some_and(|scale| value.abs() / scale >= MAX_LEVEL);
        if overflows {
            let channel = at % widened.len();
            let needed = margin * value.abs() / (input_scale * tie.factor * MAX_LEVEL);
            widened[channel] = widened[channel].max(needed);
        }
    }
    Ok(exporter.constants.storable_scale(
        &tie.weight_scale,
        &Tensor::from_f32(weight_scale.shape(), widened),
    ))
}

/// A bias under one scale. The first is the source's DequantizeLinear, and the others are copies.
struct Variant {
    scale: Tensor,
    /// The output of its DequantizeLinear.
    output: String,
}

/// Writes each tied bias in place where it can. One that needs other numbers than an earlier use
/// gets a copy.
pub fn write_tied(exporter: &mut Exporter) -> Result<()> {
    let mut names = Names::of(exporter.constants.graph);
    // The new DequantizeLinear nodes, each with the position of the node that it copies.
    let mut copies = Vec::new();
    let mut variants_by_bias: HashMap<&str, Vec<Variant>> = HashMap::new();
    for tie in &exporter.description.ties.biases {
        let bias = exporter.index.bias_of(tie)?;
        let scale = bias_scale(exporter, tie, bias)?;
        let variants = variants_by_bias.entry(&bias.output).or_default();
        if variants.is_empty() && exporter.index.has_untied_use(bias) {
            let scale = exporter.scale(&bias.scale)?.cast(DType::Float32);
            variants.push(Variant {
                scale,
                output: bias.output.clone(),
            });
        }
        if variants.iter().all(|variant| variant.scale != scale) {
            let position = exporter.index.position_of(&bias.output)?;
            let mut dequantize = exporter.constants.graph.nodes[position].clone();
            store_operands(exporter, &mut dequantize, bias, &scale, &mut names)?;
            if variants.is_empty() {
                exporter.constants.graph.nodes[position] = dequantize.clone();
            } else {
                dequantize.outputs[0] = names.fresh(&bias.output);
                dequantize.name = names.fresh(&format!("{}_copy", dequantize.name));
                copies.push((position, dequantize.clone()));
            }
            variants.push(Variant {
                scale: scale.clone(),
                output: dequantize.outputs[0].clone(),
            });
        }
        let position = exporter.index.position_of(&tie.reader)?;
        let reader = &mut exporter.constants.graph.nodes[position];
        if let Some(variant) = variants.iter().find(|variant| variant.scale == scale) {
            for input in reader
                .inputs
                .iter_mut()
                .filter(|input| **input == bias.output)
            {
                input.clone_from(&variant.output);
            }
        }
    }
    // Inserting from the end leaves the earlier positions valid.
    copies.sort_by_key(|(position, _)| *position);
    for (position, copy) in copies.into_iter().rev() {
        exporter.constants.graph.nodes.insert(position + 1, copy);
    }
    Ok(())
}

/// Stores the levels and the scale that a bias's DequantizeLinear reads. Each overwrites its old
/// constant, or gets a new one if another use has given that other numbers.
fn store_operands(
    exporter: &mut Exporter,
    dequantize: &mut Node,
    bias: &Quantizer,
    scale: &Tensor,
    names: &mut Names,
) -> Result<()> {
    let levels = exporter.levels(bias, scale)?;
    let constants = &mut exporter.constants;
    let operands = [(&bias.tensor, &levels), (&bias.scale, scale)];
    for (input, (name, value)) in dequantize.inputs.iter_mut().zip(operands) {
        if constants.would_conflict(name, value) {
            *input = names.fresh(name);
            let copy = constants
                .as_stored(name, value)
                .unwrap_or_else(|| value.clone());
            constants.graph.set_constant(input, copy);
        } else {
            constants.write(name, value);
        }
    }
    Ok(())
}
