//! What Qualcomm's HTP backend loads and fuses, as its documentation states it. Models reach it
//! through ONNX Runtime's QNN provider.

use anyhow::{Result, ensure};
use qat_graph::DType::{self, Int4, Int8, Int16, Int32, UInt4, UInt8, UInt16};
use qat_graph::{Node, QuantSpec, ValueInfo};
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader, quantize_of};

use crate::engine::{Engine, FixedQuantizer, PlacementStyle, QuantizedLayer};
use crate::finding::{Cause, Objections, Verdict};
use crate::hazard::Hazard;
use crate::types::Types;
use crate::{ort, rules};

/// The narrowest range that a quantizer may have.
const MIN_RANGE: f32 = 1e-4;

/// How far a scale may lie from the prescribed one, as a share of that. Quantizers divide a
/// Softmax's range by the number of levels, or by one less.
const FIXED_SCALE_TOLERANCE: f32 = 0.005;

/// QNN's HTP backend, which computes every operator in integers, on static shapes.
pub struct Qnn;

impl Engine for Qnn {
    fn name(&self) -> &'static str {
        "qnn"
    }

    fn placement_style(&self) -> PlacementStyle {
        PlacementStyle::AroundAll
    }

    fn weight_types(&self) -> &'static [DType] {
        &[Int8, UInt8, Int16, Int4]
    }

    fn activation_types(&self) -> &'static [DType] {
        &[UInt8, UInt16, Int8, Int16]
    }

    fn min_range(&self) -> f32 {
        MIN_RANGE
    }

    fn default_activations(&self, weights: Option<DType>, block_size: usize) -> Option<DType> {
        if block_size > 0 {
            Some(UInt16)
        } else {
            rules::default_activations(weights, block_size, UInt8)
        }
    }

    fn accept_types(&self, types: Types) -> Result<()> {
        rules::accept_listed_types(self, types, &[])?;
        let Types {
            weights,
            activations,
            block_size,
        } = types;
        ensure!(
            weights.is_some() == activations.is_some(),
            "the target qnn quantizes a layer's weights and activations together, or neither"
        );
        let takes_blocks = block_size % 8 == 0
            && weights == Some(Int4)
            && activations.is_some_and(|dtype| dtype.bits() == 16);
        ensure!(
            block_size == 0 || takes_blocks,
            "the target qnn takes blocks only of int4 weights, in multiples of 8, \
             with 16-bit activations"
        );
        Ok(())
    }

    fn missing_kernel(&self, types: Types) -> Option<String> {
        (types.weights.is_some() != types.activations.is_some())
            .then(|| rules::describe_types(types))
    }

    fn fixed_quantizer(&self, node: &Node, dtype: DType) -> Option<FixedQuantizer> {
        let fixed = |exponent, zero_point| {
            Some(FixedQuantizer {
                scale: 2f32.powi(exponent),
                zero_point,
            })
        };
        match (node.kind().as_str(), dtype) {
            ("Softmax", _) => rules::softmax_quantizer(dtype),
            ("Sigmoid", UInt16) => fixed(-16, 0.0),
            ("Tanh", UInt16) => fixed(-15, 32768.0),
            ("Sigmoid" | "Tanh", Int16) => fixed(-15, 0.0),
            _ => None,
        }
    }

    fn check_input(&self, input: &ValueInfo, found: &mut Objections) {
        let is_static = input
            .shape
            .as_ref()
            .is_some_and(|shape| shape.iter().all(|extent| extent.size().is_some()));
        if !is_static {
            // The sizes can also be fixed as the model loads, so it is not refused.
            found.unfused(format!(
                "its shape {} is dynamic, and the target qnn runs only static shapes; \
                 fix the sizes with onnxruntime's make_dynamic_shape_fixed, \
                 or with a free dimension override",
                input.show_shape()
            ));
        }
    }

    fn check_quantizer(
        &self,
        reader: &QdqReader,
        quantizer: &LinearQuantizer,
        found: &mut Objections,
    ) {
        rules::check_constant_scale(quantizer, found);
        let dtype = quantizer.dtype;
        let is_taken_weight =
            quantizer.weight.is_some() && (dtype == Int32 || self.weight_types().contains(&dtype));
        if !is_taken_weight && !self.activation_types().contains(&dtype) {
            rules::refuse_type(self, quantizer, found);
        }
        if dtype != Int32 {
            check_range(quantizer, found);
        }
        if !quantizer.block_size.is_multiple_of(8) {
            found.refused(format!(
                "its blocks of {} are no multiple of 8",
                quantizer.block_size
            ));
        }
        rules::check_one_activation_scale(quantizer, Verdict::Refused, found);
        check_fixed_quantizer(reader, quantizer, found);
    }

    fn check_layer(&self, reader: &QdqReader, layer: &QuantizedLayer, found: &mut Objections) {
        rules::check_quantized_output(reader, layer, found);
        let Some(weight) = layer.weight() else { return };
        rules::check_combination(self, layer, found);
        rules::check_weight_axis(layer.node, weight, Verdict::Refused, found);
        let is_signed = !matches!(weight.dtype, UInt4 | UInt8 | UInt16);
        if is_signed
            && weight
                .zero_points
                .iter()
                .any(|zero_point| *zero_point != 0.0)
        {
            found.refused("its signed weight is not symmetric");
        }
        if !is_signed && weight.axis().is_some() {
            found.refused("only signed weights may have a scale for each channel");
        }
        rules::check_bias_scale(reader, layer, Verdict::Refused, found);
    }

    fn check_operator(&self, reader: &QdqReader, node: &Node, found: &mut Objections) {
        rules::check_between_layers(reader, node, found);
        if !found.is_empty()
            || node.is_any(&["Shape", "Size", "Cast", "QuantizeLinear", "Relu", "Clip"])
        {
            return;
        }
        let has_quantized_input =
            (0..node.inputs.len()).any(|index| reader.before(node, index).is_some());
        if has_quantized_input != reader.ends_in_integers(node) {
            found.unfused(
                "it needs quantizers on its inputs and on its output, and has them on one side",
            );
        }
    }

    fn hazards<'a>(&self, reader: &QdqReader<'a>) -> Vec<Hazard<'a>> {
        // The first level of onnxruntime's optimizer runs before the provider sees the model.
        ort::first_level_hazards(reader)
    }
}

/// Refuses a quantizer with a scale under which its levels span less than [`MIN_RANGE`].
fn check_range(quantizer: &LinearQuantizer, found: &mut Objections) {
    let steps =
        QuantSpec::per_tensor(quantizer.dtype).map_or(f32::INFINITY, |spec| spec.max - spec.min);
    let mut ranges = quantizer.scales.iter().map(|scale| scale * steps);
    if let Some(range) = ranges.find(|range| *range < 0.999 * MIN_RANGE) {
        let reason = format!("its range is {range:e}, but must be at least {MIN_RANGE:e}");
        found.add_caused(Verdict::Refused, Cause::NarrowRange, reason);
    }
}

/// Refuses a quantizer that differs from the one prescribed for the operator before it.
fn check_fixed_quantizer(reader: &QdqReader, quantizer: &LinearQuantizer, found: &mut Objections) {
    let quantize = quantizer
        .node
        .input(0)
        .and_then(|levels| quantize_of(&reader.use_def, levels));
    let Some(producer) = quantize.and_then(|node| reader.use_def.producer(node.input(0)?)) else {
        return;
    };
    let Some(fixed) = Qnn.fixed_quantizer(producer, quantizer.dtype) else {
        return;
    };
    let has_scale = quantizer
        .scales
        .iter()
        .all(|scale| (scale / fixed.scale - 1.0).abs() < FIXED_SCALE_TOLERANCE);
    let has_zero_point = quantizer
        .zero_points
        .iter()
        .all(|zero_point| *zero_point == fixed.zero_point);
    if !has_scale || !has_zero_point {
        found.refused(format!(
            "after a {} the scale must be {:e} and the zero point {}",
            producer.op_type, fixed.scale, fixed.zero_point
        ));
    }
}
