//! The hazards in the integer kernels that onnxruntime's CPU provider makes of a node and the
//! quantizers around it.

use qat_graph::{DType, Node, Tensor};
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};
use qat_passes::quantizers::{REDUCED_LIMIT, is_quantize};

use super::optimizer::{is_absorbed, is_transparent, node_before, reaching};
use super::signed::becomes_unsigned;
use crate::finding::Verdict::{self, Inexact, Refused};
use crate::hazard::{Hazard, Remedy};
use crate::layers::{channel_axis, is_unscaled};
use crate::rules::has_other_bias_scale;
use crate::types::is_byte;

/// How far above a whole number the inverse of a Softmax's scale may lie.
const MAX_INVERSE_FRACTION: f32 = 1e-3;

pub(super) const SATURATION: &str = "x86 CPUs without VNNI can saturate";

/// Whether the optimizer applies its rules for 8-bit integers to this other type.
fn is_taken_for_byte(dtype: DType) -> bool {
    dtype.is_sub_byte() || dtype.mini_float().is_some()
}

/// Finds a node that is merged into this 4-bit or float8 QuantizeLinear as if that had 8 bits. A
/// MaxPool or Clip then stops the model from loading, and a Relu is dropped.
pub fn wrongly_merged<'a>(
    reader: &QdqReader<'a>,
    output: &LinearQuantizer<'a>,
) -> Option<Hazard<'a>> {
    let dtype = output.dtype;
    if !is_taken_for_byte(dtype) {
        return None;
    }
    let (name, _) = reader.use_def.trace_back(output.node.input(0)?, |node| {
        is_transparent(node) && !node.is("MaxPool")
    });
    let node = reader.use_def.producer(name)?;
    let stops_negatives = dtype
        .integer_range()
        .is_some_and(|(min, _)| output.zero_point() == min as f32);
    let is_mishandled = node.is_any(&["MaxPool", "Clip"]) || node.is("Relu") && !stops_negatives;
    if !is_mishandled {
        return None;
    }
    let reason = format!(
        "onnxruntime's optimizations mishandle {dtype} after a {}",
        node.op_type
    );
    Some(Hazard::new(node, Refused, reason, (output.node, 0)))
}

/// Finds a 4-bit or float8 quantizer before a MaxPool. The optimizer moves it across, and then
/// pools integers that it cannot.
pub fn in_max_pool<'a>(reader: &QdqReader<'a>, pool: &'a Node) -> Option<Hazard<'a>> {
    let input = reaching(reader, pool, 0).filter(|input| is_taken_for_byte(input.dtype))?;
    let reason = format!(
        "onnxruntime's optimizations mishandle {} before a MaxPool",
        input.dtype
    );
    Some(Hazard::new(pool, Refused, reason, (pool, 0)))
}

/// Finds a node before this QuantizeLinear that would be fused into a kernel with a fault.
pub fn faulty_fusion<'a>(
    reader: &QdqReader<'a>,
    output: &LinearQuantizer<'a>,
) -> Option<Hazard<'a>> {
    let node = node_before(reader, output)?;
    let (verdict, kernel) = faulty_kernel(reader, node, output)?;
    let mut hazard = Hazard::new(
        node,
        verdict,
        format!("onnxruntime fuses it into a {kernel}"),
        (output.node, 0),
    );
    if node.is("Softmax") {
        hazard.remedy = softmax_scale(reader, output);
    }
    Some(hazard)
}

/// Names the kernel that would be made of a node between two quantizers, if it has a fault there.
fn faulty_kernel<'a>(
    reader: &QdqReader<'a>,
    node: &'a Node,
    output: &LinearQuantizer,
) -> Option<(Verdict, String)> {
    let input =
        reaching(reader, node, 0).filter(|input| input.dtype.bits() == output.dtype.bits())?;
    let dtype = input.dtype;
    if node.is("Conv")
        && dtype.is_sub_byte()
        && reaching(reader, node, 1).is_some_and(|weight| is_byte(weight.dtype))
    {
        return Some((
            Refused,
            format!("QLinearConv, which takes no {dtype} activations"),
        ));
    }
    if !is_byte(dtype) {
        return None;
    }
    let has_half_scale = reader
        .constant(output.node, 1)
        .is_some_and(|scale| scale.dtype() != DType::Float32);
    let (verdict, kernel) = match node.kind().as_str() {
        "Concat" if has_half_scale => (Refused, "QLinearConcat, which takes only float32 scales"),
        _ if has_half_scale => return None,
        "AveragePool" if node.attribute("dilations").is_some() => {
            (Refused, "QLinearAveragePool, which does not know dilations")
        }
        "AveragePool" if node.flag("ceil_mode") && counts_padding(reader, node) => (
            Inexact,
            "QLinearAveragePool, which divides an overhanging window by its whole size",
        ),
        "Softmax"
            if output
                .scales
                .first()
                .is_some_and(|scale| (1.0 / scale).fract() > MAX_INVERSE_FRACTION) =>
        {
            (
                Inexact,
                "QLinearSoftmax, which rounds the inverse of the output's scale down",
            )
        }
        _ => return None,
    };
    Some((verdict, kernel.into()))
}

/// Whether a pool counts its padding. It also does once the optimizer has merged a Pad into it.
fn counts_padding(reader: &QdqReader, pool: &Node) -> bool {
    pool.flag("count_include_pad")
        || reader
            .use_def
            .producer(&pool.inputs[0])
            .is_some_and(|node| node.is("Pad"))
}

/// Returns the remedy of lowering a Softmax's scale to the next float32, if that helps. The float32
/// nearest to 1/255 has an inverse just under 255, and the one below it does not.
fn softmax_scale<'a>(reader: &QdqReader, output: &LinearQuantizer<'a>) -> Option<Remedy<'a>> {
    let name = output.node.input(1)?;
    let stored = reader.use_def.graph.constant(name)?;
    if stored.len() != 1 || reader.outer.is_some() {
        return None;
    }
    let scale = stored.to_f32()[0].next_down();
    let helps = (1.0 / scale).fract() < MAX_INVERSE_FRACTION;
    helps.then(|| Remedy::SetScale(name, Tensor::from_f32(stored.shape(), vec![scale])))
}

/// Finds what goes wrong in the integer kernel of a layer with 8 bits on both sides.
pub fn in_byte_layer<'a>(reader: &QdqReader<'a>, layer: &'a Node) -> Option<Hazard<'a>> {
    let input = reaching(reader, layer, 0).filter(|input| is_byte(input.dtype))?;
    let weight = reaching(reader, layer, 1).filter(|weight| is_byte(weight.dtype))?;
    let readers = reader.use_def.readers_past(&layer.outputs[0], is_absorbed);
    if layer.is("Conv") && !readers.iter().any(|(node, _)| is_quantize(node)) {
        // A Conv that ends in floats gets no integer kernel.
        return None;
    }
    let hazard = |verdict, reason: &str| Hazard::new(layer, verdict, reason, (layer, 1));

    if input.scales.len() > 1 {
        let reason = "onnxruntime fuses it into a kernel that takes one scale for its input";
        return Some(hazard(Refused, reason));
    }
    let Some(stored) = weight.weight else {
        let stays_signed = weight.dtype == DType::Int8 && !becomes_unsigned(reader, layer);
        let reason =
            format!("onnxruntime multiplies uint8 with its int8 second input, where {SATURATION}");
        return stays_signed.then(|| hazard(Inexact, &reason));
    };
    if weight.block_size > 0 {
        let reason = "onnxruntime fuses it into a kernel that takes no blocks";
        return layer.is("MatMul").then(|| hazard(Refused, reason));
    }
    let is_direct = reader.before(layer, 1).is_some();
    let axes = weight.axis().zip(channel_axis(layer, stored.rank));
    if is_direct && axes.is_some_and(|(axis, wanted)| axis != wanted) {
        let reason = "onnxruntime takes its weight's scales for those of the output channels";
        return Some(hazard(Inexact, reason));
    }
    if layer.is("Gemm")
        && is_unscaled(layer)
        && has_other_bias_scale(reader, layer, &input, &weight)
    {
        let reason = "onnxruntime takes its bias's scale for the input's times the weight's";
        return Some(hazard(Inexact, reason));
    }
    if weight.dtype != DType::Int8 {
        return None;
    }
    let peak = reader
        .peak_level(&weight)
        .filter(|&peak| peak > REDUCED_LIMIT)?;
    let reason =
        format!("its int8 weight reaches ±{peak}, and beyond ±64 {SATURATION}; use `reduce_range`");
    Some(Hazard {
        remedy: Some(Remedy::Narrow(stored.name)),
        ..hazard(Inexact, &reason)
    })
}
