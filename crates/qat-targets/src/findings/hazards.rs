//! The places where onnxruntime's optimizer turns a valid QDQ graph into one that fails or computes other values, each
//! with its remedy. They were found by running onnxruntime 1.32; `tests/python/test_engine.py` has a model for each.

use qat_graph::{DType, Node, Tensor};
use qat_passes::quantizers::REDUCED_LIMIT;

use super::Verdict::{self, Inexact, Refused};
use super::reader::{Quantizer, Reader, is_quantize, is_transparent};
use crate::Target;
use crate::layers::{channel_axis, is_unscaled};
use crate::target::is_byte;

/// The operators of which onnxruntime makes integer kernels that have a weight.
const INTEGER_LAYERS: [&str; 3] = ["Conv", "Gemm", "MatMul"];

pub struct Hazard<'a> {
    /// The node that onnxruntime would mishandle.
    pub node: &'a Node,
    pub verdict: Verdict,
    pub reason: String,
    /// The node and input before which a barrier keeps the optimizer away.
    pub barrier: (&'a Node, usize),
    /// A remedy that changes only numbers, and so keeps the integer kernel.
    pub remedy: Option<Remedy<'a>>,
}

pub enum Remedy<'a> {
    /// Brings this int8 constant within the reduced range.
    Narrow(&'a str),
    /// Rounds the float bias at this input of the hazard's node as onnxruntime would.
    RoundBias { index: usize, scales: Vec<f32>, is_rounded: bool },
    /// Gives a scale this value, which differs in its last bits.
    SetScale(&'a str, Tensor),
    /// Turns the hazard's QuantizeLinear, and the DequantizeLinear nodes that read it, from int8 into uint8.
    MakeUnsigned,
}

impl Hazard<'_> {
    /// Whether the numbers that the model has now come to no harm, although training could change that.
    pub fn is_harmless_now(&self) -> bool {
        matches!(self.remedy, Some(Remedy::RoundBias { is_rounded: true, .. }))
    }
}

impl<'a> Reader<'a> {
    /// Lists the hazards of this graph. A model for QNN also passes through the optimizer's first level.
    pub fn hazards(&self) -> Vec<Hazard<'a>> {
        let mut found = Vec::new();
        for node in self.links.graph.nodes.iter().filter(|_| self.target != Target::TensorRt) {
            if let Some(output) = self.activation_quantizer(node) {
                found.extend(self.before_quantizer(&output));
                found.extend(self.failing_conversion(&output));
            } else if let Some(input) = self.quantizer(node) {
                found.extend(self.failing_repetitions(&input));
            } else if self.target == Target::Ort && node.is_any(&INTEGER_LAYERS) && node.output(0).is_some() {
                found.extend(self.in_byte_layer(node));
            } else if self.target == Target::Ort && node.is("MaxPool") && node.output(0).is_some() {
                found.extend(self.in_max_pool(node));
            }
        }
        found
    }

    /// Finds a node that must not be fused with this QuantizeLinear.
    fn before_quantizer(&self, output: &Quantizer<'a>) -> Option<Hazard<'a>> {
        let input = output.node.input(0)?;
        let hazard = |node, verdict, reason| Hazard { node, verdict, reason, barrier: (output.node, 0), remedy: None };
        if let Some(node) = self.wrongly_merged(output) {
            let reason = format!("onnxruntime's optimizations mishandle {} after a {}", output.dtype, node.op_type);
            return Some(hazard(node, Refused, reason));
        }
        if let Some(earlier) = self.merged_pair(output) {
            let reason = "onnxruntime merges it with the quantizer that follows, under a new scale".into();
            return Some(hazard(earlier, Inexact, reason));
        }
        let (origin, _) = self.links.trace_back(input, |node| is_transparent(node) || node.is_any(&["Relu", "Clip"]));
        let node = self.links.producer(origin)?;
        if self.target == Target::Ort
            && let Some((verdict, reason)) = self.faulty_kernel(node, output)
        {
            let remedy = node.is("Softmax").then(|| self.softmax_scale(output)).flatten();
            return Some(Hazard { remedy, ..hazard(node, verdict, reason) });
        }
        self.requantized(node, output)
    }

    /// The optimizer takes 4-bit and float8 quantizers for 8-bit ones: a MaxPool or Clip before them then stops the
    /// model from loading, and a Relu is dropped.
    fn wrongly_merged(&self, output: &Quantizer<'a>) -> Option<&'a Node> {
        let dtype = output.dtype;
        (self.target == Target::Ort && is_taken_for_byte(dtype)).then_some(())?;
        let (origin, _) =
            self.links.trace_back(output.node.input(0)?, |node| is_transparent(node) && !node.is("MaxPool"));
        let stops_negatives = dtype.integer_range().is_some_and(|(min, _)| output.zero_point() == min as f32);
        let is_merged = |node: &&Node| node.is_any(&["MaxPool", "Clip"]) || node.is("Relu") && !stops_negatives;
        self.links.producer(origin).filter(is_merged)
    }

    /// The optimizer also moves the quantizer before a MaxPool across it, and then pools integers that it cannot.
    fn in_max_pool(&self, node: &'a Node) -> Option<Hazard<'a>> {
        let input = self.reaching(node, 0).filter(|input| is_taken_for_byte(input.dtype))?;
        let reason = format!("onnxruntime's optimizations mishandle {} before a MaxPool", input.dtype);
        Some(Hazard { node, verdict: Refused, reason, barrier: (node, 0), remedy: None })
    }

    /// Finds the DequantizeLinear of another quantizer of the same type straight before this one.
    fn merged_pair(&self, output: &Quantizer<'a>) -> Option<&'a Node> {
        let (origin, _) = self.links.trace_back(output.node.input(0)?, |node| node.is_any(&["Identity", "Dropout"]));
        let earlier = self.quantizer(self.links.producer(origin)?)?;
        self.links.producer(earlier.node.input(0)?).filter(|node| is_quantize(node))?;
        (earlier.dtype == output.dtype && !earlier.equals(output)).then_some(earlier.node)
    }

    /// Says what is wrong with the kernel that onnxruntime would make of a node between two quantizers.
    fn faulty_kernel(&self, node: &'a Node, output: &Quantizer<'a>) -> Option<(Verdict, String)> {
        let input = self.reaching(node, 0).filter(|input| input.dtype.bits() == output.dtype.bits())?;
        let dtype = input.dtype;
        let is_half = self.constant(output.node, 1).is_some_and(|scale| scale.dtype() != DType::Float32);
        let (verdict, fault) = match node.kind().as_str() {
            "Conv" if dtype.bits() == 4 && self.reaching(node, 1).is_some_and(|weight| is_byte(weight.dtype)) => {
                (Refused, format!("QLinearConv, which takes no {dtype} activations"))
            }
            _ if !is_byte(dtype) => return None,
            "Concat" if is_half => (Refused, "QLinearConcat, which takes only float32 scales".into()),
            _ if is_half => return None,
            "AveragePool" if node.attribute("dilations").is_some() => {
                (Refused, "QLinearAveragePool, which does not know dilations".into())
            }
            "AveragePool" if node.flag("ceil_mode") && self.counts_padding(node) => {
                (Inexact, "QLinearAveragePool, which divides an overhanging window by its whole size".into())
            }
            "Softmax" if output.scales.first().is_some_and(|scale| (1.0 / scale).fract() > 1e-3) => {
                (Inexact, "QLinearSoftmax, which rounds the inverse of the output's scale down".into())
            }
            _ => return None,
        };
        Some((verdict, format!("onnxruntime fuses it into a {fault}")))
    }

    /// The optimizer merges a Pad into the pool after it, which then counts the padding.
    fn counts_padding(&self, pool: &Node) -> bool {
        pool.flag("count_include_pad") || self.links.producer(&pool.inputs[0]).is_some_and(|node| node.is("Pad"))
    }

    /// The float32 nearest to 1/255 has an inverse just under 255, and the one below it does not.
    fn softmax_scale(&self, output: &Quantizer<'a>) -> Option<Remedy<'a>> {
        let name = output.node.input(1)?;
        let stored = self.links.graph.constant(name).filter(|stored| stored.len() == 1 && self.outer.is_none())?;
        let scale = stored.to_f32()[0].next_down();
        ((1.0 / scale).fract() < 1e-3).then(|| Remedy::SetScale(name, Tensor::from_f32(stored.shape(), vec![scale])))
    }

    /// Finds what goes wrong in the integer kernel of a layer with 8 bits on both sides.
    fn in_byte_layer(&self, node: &'a Node) -> Option<Hazard<'a>> {
        let input = self.reaching(node, 0).filter(|input| is_byte(input.dtype))?;
        let weight = self.reaching(node, 1).filter(|weight| is_byte(weight.dtype))?;
        let readers =
            self.links.readers_past(&node.outputs[0], |node| is_transparent(node) || node.is_any(&["Relu", "Clip"]));
        if node.is("Conv") && !readers.iter().any(|(reader, _)| is_quantize(reader)) {
            return None;
        }
        let hazard =
            |verdict, reason: &str| Hazard { node, verdict, reason: reason.into(), barrier: (node, 1), remedy: None };
        if input.scales.len() > 1 {
            return Some(hazard(Refused, "onnxruntime fuses it into a kernel that takes one scale for its input"));
        }
        let saturation = "x86 CPUs without VNNI can saturate";
        let Some((name, rank)) = weight.constant else {
            let reason = format!("onnxruntime multiplies uint8 with its int8 second input, where {saturation}");
            return (weight.dtype == DType::Int8 && !self.becomes_unsigned(node)).then(|| hazard(Inexact, &reason));
        };
        if weight.block_size > 0 {
            return node
                .is("MatMul")
                .then(|| hazard(Refused, "onnxruntime fuses it into a kernel that takes no blocks"));
        }
        let is_direct = self.before(node, 1).is_some();
        if is_direct && weight.axis().zip(channel_axis(node, rank)).is_some_and(|(axis, wanted)| axis != wanted) {
            return Some(hazard(Inexact, "onnxruntime takes its weight's scales for those of the output channels"));
        }
        if node.is("Gemm") && is_unscaled(node) && self.has_other_bias_scale(node, Some(&input), &weight) {
            return Some(hazard(Inexact, "onnxruntime takes its bias's scale for the input's times the weight's"));
        }
        let can_saturate = weight.dtype == DType::Int8;
        let peak = can_saturate.then(|| self.peak_level(&weight)).flatten().filter(|&peak| peak > REDUCED_LIMIT)?;
        let reason = format!("its int8 weight reaches ±{peak}, and beyond ±64 {saturation}; use --reduce-range");
        Some(Hazard { remedy: Some(Remedy::Narrow(name)), ..hazard(Inexact, &reason) })
    }
}

/// Whether the optimizer applies its rules for 8-bit integers to this other type.
fn is_taken_for_byte(dtype: DType) -> bool {
    dtype.bits() == 4 || dtype.mini_float().is_some()
}
