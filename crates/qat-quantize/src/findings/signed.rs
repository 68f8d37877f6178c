//! On x86, onnxruntime turns int8 activations into uint8 as it loads a model. It misses some, and stumbles over others.

use qat_graph::{DType, Node};

use super::Verdict::Refused;
use super::hazards::{Hazard, Remedy};
use super::reader::{Quantizer, Reader, is_quantize, is_transparent};
use crate::Target;

/// The operators after which the optimizer repeats the quantizer of their input.
const PROPAGATING: [&str; 6] = ["MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"];
/// From this opset on, the repeated QuantizeLinear states its type.
const OUTPUT_DTYPE_OPSET: i64 = 21;

impl<'a> Reader<'a> {
    /// Whether the second input of a product is converted, for which its Q and DQ must each have one reader.
    pub(super) fn becomes_unsigned(&self, product: &'a Node) -> bool {
        let (dequantized, path) = self.links.trace_back(&product.inputs[1], is_transparent);
        let Some(dequantize) = self.links.producer(dequantized) else { return false };
        let quantize = dequantize.input(0).and_then(|name| self.links.producer(name)).filter(|node| is_quantize(node));
        let is_read_once = |node: &Node| self.read_counts.get(node.outputs[0].as_str()) == Some(&1);
        let is_plain = |node: &Node| is_read_once(node) && self.has_one_zero_point(node);
        quantize.is_some_and(is_plain) && is_plain(dequantize) && path.into_iter().all(is_read_once)
    }

    /// The conversion changes a zero point and forgets `output_dtype`, which stops the model from loading.
    pub(super) fn failing_conversion(&self, quantizer: &Quantizer<'a>) -> Option<Hazard<'a>> {
        let node = quantizer.node;
        (self.target == Target::Ort && quantizer.dtype == DType::Int8 && self.opset >= OUTPUT_DTYPE_OPSET)
            .then_some(())?;
        let readers = self.links.readers(&node.outputs[0]);
        let is_pair = |&(reader, index): &(&Node, usize)| {
            reader.op_type == "DequantizeLinear"
                && index == 0
                && reader.output(0).is_some()
                && self.has_one_zero_point(reader)
        };
        let is_plain = self.has_one_zero_point(node) && readers.iter().all(is_pair);
        (is_plain && self.read_counts.get(node.outputs[0].as_str()) == Some(&readers.len())).then_some(())?;
        let states_type = node.int("output_dtype").is_some_and(|code| code != 0);
        (states_type || readers.iter().any(|(dequantize, _)| self.is_repeated(&dequantize.outputs[0]))).then(|| {
            Hazard {
                node,
                verdict: Refused,
                reason: "onnxruntime fails to load the model as it turns this int8 quantizer into uint8".into(),
                barrier: (node, 0),
                remedy: Some(Remedy::MakeUnsigned),
            }
        })
    }

    fn has_one_zero_point(&self, node: &Node) -> bool {
        self.constant(node, 2).is_some_and(|zero_point| zero_point.len() == 1)
    }

    /// Whether the optimizer adds a QuantizeLinear further on, because the value is moved and then read as a float.
    fn is_repeated(&self, dequantized: &str) -> bool {
        let is_removed = |node: &Node| node.is_any(&["Identity", "Dropout"]);
        let ends_in_float = |moved: &str| {
            let ends = self.links.readers_past(moved, |node| node.is_any(&PROPAGATING) || is_removed(node));
            ends.is_empty() || ends.iter().any(|(node, _)| !is_quantize(node))
        };
        self.links.readers_past(dequantized, is_removed).into_iter().any(|(node, index)| match node.output(0) {
            Some(moved) if index == 0 && node.is_any(&PROPAGATING) => ends_in_float(moved),
            Some(product) if index == 0 && node.is("MatMul") => self.is_reshaped_for_gemm(product),
            _ => false,
        })
    }

    /// To fuse a MatMul and an Add of another rank than 2 into a Gemm, the optimizer reshapes a static input.
    fn is_reshaped_for_gemm(&self, product: &str) -> bool {
        matches!(self.links.readers(product), [(node, _)] if node.is("Add"))
            && self.fact(product).is_none_or(|fact| fact.rank() != 2 && fact.count().is_some())
    }
}
