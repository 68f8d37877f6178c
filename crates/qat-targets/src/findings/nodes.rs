//! What an engine demands of the quantizers around a node.

use qat_graph::{DType, Node};
use qat_passes::packed::MATMUL_NBITS;
use qat_passes::quantizers::is_barrier;

use super::Reasons;
use super::Verdict::{Refused, Unfused};
use super::reader::{Quantizer, Reader, is_quantize};
use crate::Target;
use crate::layers::{channel_axis, depth_axis, interpolates, is_layer, shares_quantizer};
use crate::target::Types;

impl<'a> Reader<'a> {
    pub(super) fn check_node(&self, node: &'a Node) -> Reasons {
        if is_layer(node) {
            return self.check_layer(node);
        }
        if node.is(MATMUL_NBITS) && self.target == Target::TensorRt {
            return vec![(Refused, "it is an operator of onnxruntime's own".into())];
        }
        // Whether this input comes from a Conv, and whether a quantizer lies between.
        let from_conv = |name: &'a String| {
            let (start, path) = self
                .links
                .trace_back(name, |node| node.op_type.ends_with("uantizeLinear") || node.is("BatchNormalization"));
            self.links.producer(start).filter(|node| node.is("Conv")).map(|_| path.iter().any(|node| is_quantize(node)))
        };
        let convs: Vec<bool> = node.inputs.iter().filter_map(from_conv).collect();
        let is_quantized = (0..node.inputs.len()).any(|index| self.before(node, index).is_some());
        let ends = self.before(node, 0).zip(self.after(node));
        let reason = match self.target {
            Target::TensorRt => {
                let is_cut = node.is_any(&["BatchNormalization", "Relu", "Add"])
                    && !convs.is_empty()
                    && convs.iter().all(|&is_cut| is_cut);
                is_cut.then_some("a quantizer between it and the Conv before it stops their fusion")
            }
            _ if node.is("BatchNormalization") && !convs.is_empty() => Some("it is not folded into the Conv before it"),
            _ if shares_quantizer(node)
                && !interpolates(node)
                && ends.is_some_and(|(input, output)| input.constant.is_none() && !input.equals(&output)) =>
            {
                Some("its output has another quantizer than its input, so the values are converted")
            }
            Target::Qnn if node.is_any(&["Shape", "Size", "Cast", "QuantizeLinear"]) => None,
            Target::Qnn if is_quantized != self.ends_in_integers(node) && !node.is_any(&["Relu", "Clip"]) => {
                Some("it needs quantizers on its inputs and on its output, and has them on one side")
            }
            _ => None,
        };
        reason.map(|reason| (Unfused, reason.into())).into_iter().collect()
    }

    fn check_layer(&self, node: &Node) -> Reasons {
        let target = self.target;
        let input = self.before(node, 0);
        let barrier = node.input(1).and_then(|name| self.links.producer(name)).filter(|node| is_barrier(node));
        let weight = barrier.map_or_else(|| self.before(node, 1), |barrier| self.before(barrier, 0));
        let (weights, activations) =
            (weight.as_ref().map(|weight| weight.dtype), input.as_ref().map(|input| input.dtype));
        let types = Types { weights, activations, block_size: weight.as_ref().map_or(0, |weight| weight.block_size) };
        if types == Types::FLOAT {
            let has_weight = self.constant(node, 1).is_some();
            return has_weight.then(|| (Unfused, "it is not quantized".into())).into_iter().collect();
        }
        let (mut reasons, mismatch) = (Reasons::new(), if target == Target::Ort { Unfused } else { Refused });
        reasons.extend(target.runs_in_float(types).map(|reason| (Unfused, reason)));
        if barrier.is_some() && reasons.is_empty() {
            reasons.push((Unfused, "a Sum lies between it and the quantizer of its second input".into()));
        }
        let needs_output = match target {
            Target::Ort => node.is("Conv") && reasons.is_empty(),
            Target::TensorRt => false,
            Target::Qnn => true,
        };
        if needs_output && !self.ends_in_integers(node) {
            reasons.push((Unfused, "its output is not quantized, or is also read as a float".into()));
        }
        if target == Target::Ort && !node.is_any(&["Conv", "Gemm", "MatMul"]) {
            reasons.push((Unfused, "onnxruntime makes no integer kernel of this operator".into()));
        }
        let Some((weight, rank)) = weight.as_ref().and_then(|weight| Some((weight, weight.constant?.1))) else {
            return reasons;
        };
        // A type that is wrong by itself is reported at its quantizer, and weights alone are only unfused.
        let is_known = target.weight_types().contains(&weight.dtype)
            && activations.is_some_and(|dtype| target.activation_types().contains(&dtype));
        reasons.extend(target.check(types).err().filter(|_| is_known).map(|error| (Refused, error.to_string())));

        let wanted = if weight.block_size > 0 { depth_axis(node, rank) } else { channel_axis(node, rank) };
        if let Some(axis) = weight.axis().filter(|&axis| wanted.is_some_and(|wanted| wanted != axis)) {
            reasons.push((mismatch, format!("its weight's scales lie along axis {axis}, not {}", wanted.unwrap_or(0))));
        }
        if target == Target::Ort && weight.block_size > 0 && node.flag("transB") {
            reasons.push((Unfused, "onnxruntime makes no MatMulNBits of a transposed weight".into()));
        }
        let (is_signed, zero_points) =
            (!matches!(weight.dtype, DType::UInt4 | DType::UInt8 | DType::UInt16), &weight.zero_points);
        if target == Target::Qnn && is_signed && zero_points.iter().any(|z| *z != 0.0) {
            reasons.push((Refused, "its signed weight is not symmetric".into()));
        }
        if target == Target::Qnn && !is_signed && weight.axis().is_some() {
            reasons.push((Refused, "only signed weights may have a scale for each channel".into()));
        }
        if target != Target::TensorRt && self.has_other_bias_scale(node, input.as_ref(), weight) {
            reasons.push((mismatch, "its bias is no int32 whose scale is the input's times the weight's".into()));
        }
        reasons
    }

    pub(super) fn has_other_bias_scale(&self, node: &Node, input: Option<&Quantizer>, weight: &Quantizer) -> bool {
        let (Some(bias), Some([input])) = (self.before(node, 2), input.map(|input| input.scales.as_slice())) else {
            return false;
        };
        let products = weight.scales.iter().cycle().map(|scale| scale * input * node.float("beta").unwrap_or(1.0));
        bias.dtype != DType::Int32
            || bias.scales.iter().zip(products).any(|(scale, product)| (scale - product).abs() > 1e-2 * product)
    }
}
