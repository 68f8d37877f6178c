//! The hazards of int8 activations. On x86, onnxruntime turns them into uint8 as it loads a model.
//! It misses some, and stumbles over others.

use qat_graph::{DType, Node};
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader, quantize_of, stated_type};
use qat_passes::quantizers::{is_dequantize, is_quantize};

use super::optimizer::{is_removed, is_transparent};
use crate::finding::Verdict::Refused;
use crate::hazard::{Hazard, Remedy};

/// The operators after which the optimizer repeats the quantizer of their input.
const PROPAGATING: [&str; 6] = [
    "MaxPool",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Slice",
];

/// From this opset on, the repeated QuantizeLinear states its type.
const OUTPUT_DTYPE_OPSET: i64 = 21;

/// Whether the second input of a product is converted, for which its Q and DQ must each have one
/// reader.
pub fn becomes_unsigned<'a>(reader: &QdqReader<'a>, product: &'a Node) -> bool {
    let (dequantized, path) = reader
        .use_def
        .trace_back(&product.inputs[1], is_transparent);
    let Some(dequantize) = reader.use_def.producer(dequantized) else {
        return false;
    };
    let quantize = dequantize
        .input(0)
        .and_then(|levels| quantize_of(&reader.use_def, levels));
    let is_read_once = |node: &Node| reader.read_counts.get(node.outputs[0].as_str()) == Some(&1);
    let is_plain = |node: &Node| is_read_once(node) && has_one_zero_point(reader, node);
    quantize.is_some_and(is_plain) && is_plain(dequantize) && path.into_iter().all(is_read_once)
}

/// Finds a QuantizeLinear whose conversion stops the model from loading, because it changes the
/// zero point and forgets `output_dtype`. We can convert such a pair of Q and DQ ourselves.
pub fn failing_conversion<'a>(
    reader: &QdqReader<'a>,
    quantizer: &LinearQuantizer<'a>,
) -> Option<Hazard<'a>> {
    let quantize = quantizer.node;
    if !may_fail_to_convert(reader, quantizer) || !is_plain_pair(reader, quantize) {
        return None;
    }
    let mut dequantizers = reader.use_def.readers(&quantize.outputs[0]).iter();
    let is_repeated =
        dequantizers.any(|(dequantize, _)| !repeating_readers(reader, dequantize).is_empty());
    let fails = stated_type(quantize).is_some() || is_repeated;
    fails.then(|| Hazard {
        remedy: Some(Remedy::MakeUnsigned),
        ..load_failure(quantize, quantize)
    })
}

/// Finds the same fault after a DequantizeLinear of other integers, such as the rows of a table.
pub fn failing_repetitions<'a>(
    reader: &QdqReader<'a>,
    quantizer: &LinearQuantizer<'a>,
) -> Vec<Hazard<'a>> {
    let dequantize = quantizer.node;
    let quantize = quantize_of(&reader.use_def, &dequantize.inputs[0]);
    let is_pair = quantize.is_some_and(|quantize| is_plain_pair(reader, quantize));
    if !may_fail_to_convert(reader, quantizer)
        || is_pair
        || reader.constant(dequantize, 0).is_some()
    {
        return Vec::new();
    }
    repeating_readers(reader, dequantize)
        .into_iter()
        .map(|node| load_failure(dequantize, node))
        .collect()
}

/// Whether the optimizer converts this quantizer, in an opset that has `output_dtype`.
fn may_fail_to_convert(reader: &QdqReader, quantizer: &LinearQuantizer) -> bool {
    reader.opset >= OUTPUT_DTYPE_OPSET
        && quantizer.dtype == DType::Int8
        && has_one_zero_point(reader, quantizer.node)
}

/// Whether only DequantizeLinear nodes read this QuantizeLinear, and it and they each have one
/// stored zero point.
fn is_plain_pair(reader: &QdqReader, quantize: &Node) -> bool {
    let Some(levels) = quantize.output(0) else {
        return false;
    };
    let is_plain = |&(node, index): &(&Node, usize)| {
        is_dequantize(node)
            && index == 0
            && node.output(0).is_some()
            && has_one_zero_point(reader, node)
    };
    let readers = reader.use_def.readers(levels);
    let has_no_other_use = reader.read_counts.get(levels) == Some(&readers.len());
    has_one_zero_point(reader, quantize) && readers.iter().all(is_plain) && has_no_other_use
}

fn has_one_zero_point(reader: &QdqReader, node: &Node) -> bool {
    reader
        .constant(node, 2)
        .is_some_and(|zero_point| zero_point.len() == 1)
}

/// Returns the readers of a DequantizeLinear after which the optimizer adds a QuantizeLinear, as
/// they move values that end as floats.
fn repeating_readers<'a>(reader: &QdqReader<'a>, dequantize: &Node) -> Vec<&'a Node> {
    let ends_in_float = |moved: &str| {
        let ends = reader
            .use_def
            .readers_past(moved, |node| node.is_any(&PROPAGATING) || is_removed(node));
        ends.is_empty() || ends.iter().any(|(node, _)| !is_quantize(node))
    };
    let repeats = |&(node, index): &(&Node, usize)| match node.output(0) {
        Some(moved) if index == 0 && node.is_any(&PROPAGATING) => ends_in_float(moved),
        Some(product) if index == 0 && node.is("MatMul") => is_reshaped_for_gemm(reader, product),
        _ => false,
    };
    let readers = reader
        .use_def
        .readers_past(dequantize.output(0).unwrap_or_default(), is_removed);
    readers
        .into_iter()
        .filter(repeats)
        .map(|(node, _)| node)
        .collect()
}

/// Whether the optimizer reshapes the input of the MatMul that makes `product`. It does so to fuse
/// that and an Add into a Gemm, where the shape is static and its rank is not 2.
fn is_reshaped_for_gemm(reader: &QdqReader, product: &str) -> bool {
    matches!(reader.use_def.readers(product), [(node, _)] if node.is("Add"))
        && reader
            .fact(product)
            .is_none_or(|fact| fact.rank() != 2 && fact.count().is_some())
}

/// Makes the hazard of a quantizer, which a barrier before the first input of `guarded` prevents.
fn load_failure<'a>(quantizer: &'a Node, guarded: &'a Node) -> Hazard<'a> {
    let reason = "onnxruntime fails to load the model as it turns this int8 quantizer into uint8";
    Hazard::new(quantizer, Refused, reason, (guarded, 0))
}
