//! Between a DequantizeLinear and a QuantizeLinear, onnxruntime quantizes a layer's float weight and bias as it loads
//! the model. That undoes an exclusion; and the bias is coarse at 4 bits, and overflows at 16 bits and in float16.

use qat_graph::{DType, Node};

use super::Verdict::Inexact;
use super::hazards::{Hazard, Remedy};
use super::reader::{Quantizer, Reader};
use crate::layers::{MAX_BIAS_LEVEL, has_room_for_bias, is_unscaled};

const ROUND_OPSET: i64 = 11;

impl<'a> Reader<'a> {
    /// Finds the float weight or bias of the layer that ends in `last`, before this quantizer.
    pub(super) fn requantized(&self, last: &'a Node, output: &Quantizer<'a>) -> Option<Hazard<'a>> {
        let (layer, folded) = self.layer_ending_in(last)?;
        let input = self.reaching(layer, 0)?;
        let hazard = |node, reason: &str| Hazard {
            node,
            verdict: Inexact,
            reason: reason.into(),
            barrier: (output.node, 0),
            remedy: None,
        };
        let Some(weight) = self.reaching(layer, 1) else {
            // A MatMul is safe unless it becomes a Gemm.
            let is_exposed = self.moved_constant(layer, 1).is_some() && (!layer.is("MatMul") || !folded.is_empty());
            return is_exposed.then(|| hazard(layer, "onnxruntime quantizes its float weight as it loads the model"));
        };
        // With a quantized weight, all that still folds is an Add that turns a MatMul into a Gemm.
        let (node, index) = match *folded.as_slice() {
            [] => (layer, 2),
            [add] if add.is("Add") && layer.is("MatMul") => (add, 1 - self.variable_input(add)?),
            _ => return None,
        };
        let has_matrix = !layer.is("MatMul") || weight.constant.is_some_and(|(_, rank)| rank == 2);
        self.moved_constant(node, index).filter(|_| has_matrix && weight.block_size == 0)?;
        let remedy = self.bias_rounding(node, index, [&input, &weight]).filter(|_| is_unscaled(layer));
        Some(Hazard { remedy, ..hazard(node, "onnxruntime rounds its float bias to int32 as it loads the model") })
    }

    /// Goes back over the operators with a constant that the optimizer can fold into a layer, and returns them too.
    fn layer_ending_in(&self, mut node: &'a Node) -> Option<(&'a Node, Vec<&'a Node>)> {
        let mut folded = Vec::new();
        while !node.is_any(&["Conv", "ConvTranspose", "Gemm", "MatMul"]) {
            let index = match node.kind().as_str() {
                "Add" | "Mul" => self.variable_input(node)?,
                "BatchNormalization" | "Identity" | "Dropout" => 0,
                _ => return None,
            };
            folded.extend((!node.is_any(&["Identity", "Dropout"])).then_some(node));
            node = self.links.producer(node.input(index)?)?;
        }
        Some((node, folded))
    }

    /// The input of a binary operator that is no constant, if the other is one.
    fn variable_input(&self, node: &'a Node) -> Option<usize> {
        [0, 1].into_iter().find(|index| self.moved_constant(node, 1 - index).is_some())
    }

    /// Rounding the bias ourselves is enough where it fits an int32, and training could keep it rounded.
    fn bias_rounding(&self, node: &Node, index: usize, [input, weight]: [&Quantizer; 2]) -> Option<Remedy<'a>> {
        let bias = self.constant(node, index).filter(|bias| bias.dtype() == DType::Float32)?;
        let &[input_scale] = input.scales.as_slice() else { return None };
        let is_vector = bias.shape().last() == Some(&bias.len()) && [1, bias.len()].contains(&weight.scales.len());
        // The optimizer rounds with the operator Round, and fails to load a model whose opset lacks that.
        (self.opset >= ROUND_OPSET).then_some(())?;
        (is_vector && self.outer.is_none() && has_room_for_bias(input.dtype, weight.dtype)).then_some(())?;
        let scales: Vec<f32> = weight.scales.iter().map(|scale| scale * input_scale).collect();
        let mut is_rounded = true;
        for (value, scale) in bias.to_f32().iter().zip(scales.iter().cycle()) {
            let level = (value / scale).round_ties_even();
            (scale.is_normal() && level.abs() <= MAX_BIAS_LEVEL).then_some(())?;
            is_rounded &= (level * scale - value).abs() <= 1e-6 * value.abs();
        }
        Some(Remedy::RoundBias { index, scales, is_rounded })
    }
}
