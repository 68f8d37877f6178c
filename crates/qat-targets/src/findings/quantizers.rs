//! What an engine demands of a quantizer by itself.

use qat_graph::{DType, QuantSpec};

use super::Reasons;
use super::Verdict::{Refused, Unfused};
use super::reader::{Quantizer, Reader, is_quantize};
use crate::Target;
use crate::target::{NARROW_RANGE, TENSORRT_BLOCK_SIZES, least_opset};

impl<'a> Reader<'a> {
    pub(super) fn check_quantizer(&self, quantizer: &Quantizer<'a>) -> Reasons {
        let (Quantizer { node, dtype, scales, zero_points, block_size, .. }, target) = (quantizer, self.target);
        let (mut reasons, is_weight) = (Reasons::new(), quantizer.constant.is_some());
        let mut refuse = |applies: bool, reason: String| reasons.extend(applies.then_some((Refused, reason)));

        let needed = least_opset(*dtype, scales.len() > 1, *block_size > 0);
        refuse(
            node.domain != "com.microsoft" && self.opset < needed,
            format!("it needs opset {needed}, and the model has {}", self.opset),
        );
        if let Some(bad) = scales.iter().find(|scale| !(**scale > 0.0 && scale.is_finite())) {
            refuse(true, format!("its scale is {bad}, but must be positive and finite"));
        }
        refuse(scales.is_empty() && target != Target::Ort, "its scale is not a constant".into());
        let is_taken = target.activation_types().contains(dtype) && target != Target::TensorRt
            || match is_weight {
                true => target.weight_types().contains(dtype) || *dtype == DType::Int32 && target != Target::TensorRt,
                false => target.activation_types().contains(dtype),
            };
        let noun = if *dtype == DType::Int32 {
            "biases"
        } else if is_weight {
            "weights"
        } else {
            "activations"
        };
        refuse(!is_taken && target != Target::Ort, format!("the target {target} takes no {dtype} {noun}"));
        let offset = zero_points.iter().find(|zero_point| **zero_point != 0.0);
        match target {
            Target::Ort => {}
            Target::TensorRt => {
                refuse(offset.is_some(), format!("its zero point is {}, but must be 0", offset.unwrap_or(&0.0)));
                refuse(is_weight && *dtype == DType::Int4 && *block_size == 0, "int4 weights must be in blocks".into());
                refuse(
                    *block_size > 0 && !TENSORRT_BLOCK_SIZES.contains(block_size),
                    format!("its blocks have {block_size} elements, but must have 64 or 128"),
                );
            }
            Target::Qnn => {
                let steps = QuantSpec::per_tensor(*dtype).map_or(f32::INFINITY, |spec| spec.max - spec.min);
                let narrow =
                    scales.iter().map(|scale| scale * steps).find(|range| *range < 0.999 * target.least_range());
                refuse(
                    narrow.is_some() && *dtype != DType::Int32,
                    format!("its range is {:e}, {NARROW_RANGE}", narrow.unwrap_or(0.0)),
                );
                refuse(block_size % 8 != 0, format!("its blocks of {block_size} are no multiple of 8"));
            }
        }

        if !is_weight && scales.len() > 1 {
            reasons.push((
                if target == Target::Ort { Unfused } else { Refused },
                "an activation must have one scale".into(),
            ));
        }
        let quantize = node.input(0).and_then(|name| self.links.producer(name)).filter(|node| is_quantize(node));
        let maker = quantize.and_then(|node| self.links.producer(node.input(0)?));
        if let Some((maker, fit)) = maker.and_then(|maker| Some((maker, target.fixed_fit(maker, *dtype)?))) {
            // Quantizers divide a Softmax's range by the number of levels, or by one less.
            let is_fixed = scales.iter().all(|scale| (scale / fit.scale - 1.0).abs() < 0.005)
                && zero_points.iter().all(|z| *z == fit.zero_point);
            let reason = format!(
                "after a {} the scale must be {:e} and the zero point {}",
                maker.op_type, fit.scale, fit.zero_point
            );
            reasons.extend((!is_fixed && target == Target::Qnn).then_some((Refused, reason)));
        }
        reasons
    }
}
