//! Export of int32 biases whose scale is their layer's input scale times its weight scale.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Names, Tensor};

use super::Exporter;
use crate::quantizers::{BiasTie, Quantizer};

impl<'a> Exporter<'a> {
    fn bias_of(&self, tie: &BiasTie) -> Result<&'a Quantizer> {
        let bias = self.index.quantizers.get(tie.dequantized.as_str()).copied();
        bias.with_context(|| format!("the manifest lists no quantizer for '{}'", tie.dequantized))
    }

    /// The product of the two scales if either has changed, and else the scale that the bias had.
    fn bias_scale(&self, tie: &BiasTie, bias: &Quantizer) -> Result<Tensor> {
        let (input, weight) = (self.value(&tie.input_scale)?, self.value(&tie.weight_scale)?);
        let is_unchanged =
            |name, value: &Tensor| self.sources.original(name).is_none_or(|old| old.to_f32() == value.to_f32());
        let stored =
            self.sources.original(&bias.scale).map_or_else(|| self.scale(&bias.scale), Ok)?.cast(DType::Float32);
        if is_unchanged(&tie.input_scale, input) && is_unchanged(&tie.weight_scale, weight) {
            return Ok(stored);
        }
        ensure!(input.len() == 1 && !weight.is_empty(), "the scales of the bias '{}' do not fit it", bias.tensor);
        let (input, weight) = (input.to_f32()[0], weight.to_f32());
        let product =
            weight.iter().cycle().take(stored.len()).map(|weight| (input * weight * tie.factor).max(f32::MIN_POSITIVE));
        Ok(self.sources.storable_scale(&bias.scale, &Tensor::from_f32(stored.shape(), product.collect())))
    }

    /// Where a bias would overflow int32, widens the weight's scale, as onnxruntime's quantizer does.
    pub(super) fn make_room_for_biases(&mut self) -> Result<()> {
        for tie in &self.description.ties.biases {
            let bias = self.bias_of(tie)?;
            let (values, scale) = (self.value(&bias.tensor)?, self.bias_scale(tie, bias)?.into_f32());
            let (input, weight) = (self.value(&tie.input_scale)?.to_f32()[0], self.value(&tie.weight_scale)?);
            // float16 scales round by up to 5 parts in 10,000, and the product rounds again.
            let is_half = self.sources.original(&tie.weight_scale).is_some_and(|old| old.dtype() == DType::Float16);
            let (mut widened, margin) = (weight.to_f32().into_owned(), if is_half { 1.002 } else { 1.0001 });
            for (value, at) in values.to_f32().iter().zip(bias.spec.scale_positions(values.shape())) {
                if scale.get(at).is_some_and(|scale| value.abs() / scale >= i32::MAX as f32) {
                    let channel = at % widened.len();
                    widened[channel] =
                        widened[channel].max(margin * value.abs() / (input * tie.factor * i32::MAX as f32));
                }
            }
            let widened = self.sources.storable_scale(&tie.weight_scale, &Tensor::from_f32(weight.shape(), widened));
            self.values.insert(tie.weight_scale.clone(), widened);
        }
        Ok(())
    }

    /// Writes each bias in place where it can. One that needs other numbers than an earlier use gets a copy.
    pub(super) fn write_tied_biases(&mut self) -> Result<()> {
        let (mut names, mut copies) = (Names::of(self.sources.graph), Vec::new());
        // For each DequantizeLinear of the source, the scales that it and its copies have so far, with their outputs.
        let mut variants: HashMap<&str, Vec<(Tensor, String)>> = HashMap::new();
        for tie in &self.description.ties.biases {
            let bias = self.bias_of(tie)?;
            let (scale, known) = (self.bias_scale(tie, bias)?, variants.entry(&bias.output).or_default());
            if known.is_empty() && self.index.has_untied_use(bias) {
                known.push((self.scale(&bias.scale)?.cast(DType::Float32), bias.output.clone()));
            }
            if known.iter().all(|(earlier, _)| *earlier != scale) {
                let position = self.position_of(&bias.output)?;
                let mut node = self.sources.graph.nodes[position].clone();
                let values = [(&bias.tensor, self.levels(bias, &scale)?), (&bias.scale, scale.clone())];
                for (input, (name, value)) in node.inputs.iter_mut().zip(&values) {
                    if self.sources.would_conflict(name, value) {
                        *input = names.fresh(name);
                        let copy = self.sources.like(name, value).unwrap_or_else(|| value.clone());
                        self.sources.graph.set_constant(input, copy);
                    } else {
                        self.sources.write(name, value);
                    }
                }
                if known.is_empty() {
                    self.sources.graph.nodes[position] = node.clone();
                } else {
                    (node.outputs[0], node.name) =
                        (names.fresh(&bias.output), names.fresh(&format!("{}_copy", node.name)));
                    copies.push((position, node.clone()));
                }
                known.push((scale.clone(), node.outputs.remove(0)));
            }
            let (reader, own) = (self.position_of(&tie.reader)?, known.iter().find(|(earlier, _)| *earlier == scale));
            for input in self.sources.graph.nodes[reader].inputs.iter_mut().filter(|input| **input == bias.output) {
                input.clone_from(own.map_or(&bias.output, |(_, output)| output));
            }
        }
        copies.sort_by_key(|(position, _)| *position);
        for (position, node) in copies.into_iter().rev() {
            self.sources.graph.nodes.insert(position + 1, node);
        }
        Ok(())
    }

    fn position_of(&self, output: &str) -> Result<usize> {
        let position = self.index.positions.get(output).copied();
        position.with_context(|| format!("the source model has no node that makes '{output}'"))
    }
}
