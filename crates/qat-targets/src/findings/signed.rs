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

    /// The conversion changes a zero point and forgets `output_dtype`, which stops the model from loading. This finds
    /// the pairs of Q and DQ that it concerns, which we can convert ourselves.
    pub(super) fn failing_conversion(&self, quantizer: &Quantizer<'a>) -> Option<Hazard<'a>> {
        let node = quantizer.node;
        (self.may_fail_to_convert(quantizer) && self.is_plain_pair(node)).then_some(())?;
        let states_type = node.int("output_dtype").is_some_and(|code| code != 0);
        let mut dequantizers = self.links.readers(&node.outputs[0]).iter();
        let is_repeated = dequantizers.any(|(dequantize, _)| !self.repeating_readers(dequantize).is_empty());
        (states_type || is_repeated).then(|| Hazard { remedy: Some(Remedy::MakeUnsigned), ..load_failure(node, node) })
    }

    /// Finds the same fault after a DequantizeLinear of other integers, such as the rows of a table.
    pub(super) fn failing_repetitions(&self, quantizer: &Quantizer<'a>) -> Vec<Hazard<'a>> {
        let node = quantizer.node;
        let maker = self.links.producer(&node.inputs[0]);
        let is_pair = maker.is_some_and(|maker| is_quantize(maker) && self.is_plain_pair(maker));
        if !self.may_fail_to_convert(quantizer) || is_pair || self.constant(node, 0).is_some() {
            return Vec::new();
        }
        self.repeating_readers(node).into_iter().map(|reader| load_failure(node, reader)).collect()
    }

    fn may_fail_to_convert(&self, quantizer: &Quantizer) -> bool {
        self.target == Target::Ort
            && self.opset >= OUTPUT_DTYPE_OPSET
            && quantizer.dtype == DType::Int8
            && self.has_one_zero_point(quantizer.node)
    }

    /// Whether only DequantizeLinear nodes read this QuantizeLinear, each with a stored zero point.
    fn is_plain_pair(&self, quantize: &Node) -> bool {
        let Some(levels) = quantize.output(0).filter(|_| self.has_one_zero_point(quantize)) else { return false };
        let is_plain = |&(reader, index): &(&Node, usize)| {
            let is_dequantize = reader.op_type == "DequantizeLinear" && index == 0 && reader.output(0).is_some();
            is_dequantize && self.has_one_zero_point(reader)
        };
        let readers = self.links.readers(levels);
        readers.iter().all(is_plain) && self.read_counts.get(levels) == Some(&readers.len())
    }

    fn has_one_zero_point(&self, node: &Node) -> bool {
        self.constant(node, 2).is_some_and(|zero_point| zero_point.len() == 1)
    }

    /// Returns the readers after which the optimizer adds a QuantizeLinear, as they move values that end as floats.
    fn repeating_readers(&self, dequantize: &Node) -> Vec<&'a Node> {
        let is_removed = |node: &Node| node.is_any(&["Identity", "Dropout"]);
        let ends_in_float = |moved: &str| {
            let ends = self.links.readers_past(moved, |node| node.is_any(&PROPAGATING) || is_removed(node));
            ends.is_empty() || ends.iter().any(|(node, _)| !is_quantize(node))
        };
        let repeats = |&(node, index): &(&Node, usize)| match node.output(0) {
            Some(moved) if index == 0 && node.is_any(&PROPAGATING) => ends_in_float(moved),
            Some(product) if index == 0 && node.is("MatMul") => self.is_reshaped_for_gemm(product),
            _ => false,
        };
        let readers = self.links.readers_past(dequantize.output(0).unwrap_or_default(), is_removed);
        readers.into_iter().filter(repeats).map(|(node, _)| node).collect()
    }

    /// To fuse a MatMul and an Add of another rank than 2 into a Gemm, the optimizer reshapes a static input.
    fn is_reshaped_for_gemm(&self, product: &str) -> bool {
        matches!(self.links.readers(product), [(node, _)] if node.is("Add"))
            && self.fact(product).is_none_or(|fact| fact.rank() != 2 && fact.count().is_some())
    }
}

/// A barrier before the first input of `reader` would prevent it.
fn load_failure<'a>(node: &'a Node, reader: &'a Node) -> Hazard<'a> {
    let reason = "onnxruntime fails to load the model as it turns this int8 quantizer into uint8".into();
    Hazard { node, verdict: Refused, reason, barrier: (reader, 0), remedy: None }
}
