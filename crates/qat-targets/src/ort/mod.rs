//! What ONNX Runtime's CPU provider loads, fuses and computes.
//!
//! It loads any valid model, and runs in float what it cannot fuse. Its optimizer also turns some
//! valid graphs into ones that fail or compute other values. The submodules find those hazards,
//! which were seen by running onnxruntime 1.32; `tests/python/test_engine.py` has a model for each.

mod first_level;
mod integer_forms;
mod kernels;
mod optimizer;
mod signed;

use anyhow::{Result, ensure};
use qat_graph::DType::{self, Float8E4M3FN, Int2, Int4, Int8, Int16, UInt2, UInt4, UInt8, UInt16};
use qat_graph::{Model, Node};
use qat_passes::quantizers::has_integer_kernel;
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};

use crate::engine::{Engine, FixedQuantizer, PlacementStyle, QuantizedLayer};
use crate::finding::{Finding, Objections, Verdict};
use crate::hazard::Hazard;
use crate::rules;
use crate::types::{Types, is_byte};
pub use first_level::first_level_hazards;
pub use integer_forms::saturating_weights;
pub use optimizer::reaching;

/// The sizes of block for which MatMulNBits has a kernel.
const BLOCK_SIZES: [usize; 5] = [16, 32, 64, 128, 256];

/// ONNX Runtime's CPU provider, with its default settings.
pub struct Ort;

impl Engine for Ort {
    fn name(&self) -> &'static str {
        "ort"
    }

    fn placement_style(&self) -> PlacementStyle {
        PlacementStyle::BetweenLayers
    }

    fn weight_types(&self) -> &'static [DType] {
        &[
            Int8,
            UInt8,
            Int4,
            UInt4,
            Int2,
            UInt2,
            Int16,
            UInt16,
            Float8E4M3FN,
        ]
    }

    fn activation_types(&self) -> &'static [DType] {
        &[Int8, UInt8, Int4, UInt4, Int16, UInt16, Float8E4M3FN]
    }

    fn default_activations(&self, weights: Option<DType>, block_size: usize) -> Option<DType> {
        rules::default_activations(weights, block_size, UInt8)
    }

    fn accept_types(&self, types: Types) -> Result<()> {
        rules::accept_listed_types(self, types, &[(UInt8, Int8)])?;
        ensure!(
            types.block_size == 0 || types.weights.is_some(),
            "blocks are for weights, but those stay float"
        );
        Ok(())
    }

    fn missing_kernel(&self, types: Types) -> Option<String> {
        let block_size = types.block_size;
        if block_size > 0 && !BLOCK_SIZES.contains(&block_size) {
            return Some(format!(
                "blocks of {block_size}, but for 16, 32, 64, 128 or 256"
            ));
        }
        if block_size == 16 && matches!(types.weights, Some(Int2 | UInt2)) {
            return Some("2-bit weights in blocks of 16, but for 32, 64, 128 or 256".into());
        }
        let weights = self.cast_for_kernel(types).or(types.weights);
        let has_kernel = match (weights, types.activations) {
            (None, None) => true,
            (Some(weights), Some(activations)) => {
                is_byte(weights) && is_byte(activations) && block_size == 0
            }
            _ => rules::is_weight_only_in_blocks(types),
        };
        (!has_kernel).then(|| rules::describe_types(types))
    }

    /// It would dequantize narrow weights in every run, but folds a Cast of them as it loads.
    fn cast_for_kernel(&self, types: Types) -> Option<DType> {
        let is_narrow = types.weights.is_some_and(DType::is_sub_byte) && types.block_size == 0;
        (is_narrow && types.activations.is_some_and(is_byte)).then_some(Int8)
    }

    /// Rounding the scores' probabilities costs much, and the small products of attention's heads
    /// are about as fast in float.
    fn gains_from_integer_attention(&self) -> bool {
        false
    }

    fn folds_transposed_weights(&self) -> bool {
        true
    }

    fn fixed_quantizer(&self, node: &Node, dtype: DType) -> Option<FixedQuantizer> {
        if node.is("Softmax") {
            rules::softmax_quantizer(dtype)
        } else {
            None
        }
    }

    fn check_integer_forms(&self, model: &Model) -> Result<Vec<Finding>> {
        integer_forms::findings(model)
    }

    fn check_quantizer(
        &self,
        _reader: &QdqReader,
        quantizer: &LinearQuantizer,
        found: &mut Objections,
    ) {
        rules::check_one_activation_scale(quantizer, Verdict::Unfused, found);
    }

    fn check_layer(&self, reader: &QdqReader, layer: &QuantizedLayer, found: &mut Objections) {
        // The kernels of matrix products can end in floats, and that of a Conv cannot.
        if layer.node.is("Conv") && found.is_empty() {
            rules::check_quantized_output(reader, layer, found);
        }
        if !has_integer_kernel(layer.node) {
            found.unfused("onnxruntime makes no integer kernel of this operator");
        }
        let Some(weight) = layer.weight() else { return };
        rules::check_combination(self, layer, found);
        rules::check_weight_axis(layer.node, weight, Verdict::Unfused, found);
        if weight.block_size > 0 && layer.node.flag("transB") {
            found.unfused("onnxruntime makes no MatMulNBits of a transposed weight");
        }
        rules::check_bias_scale(reader, layer, Verdict::Unfused, found);
    }

    fn check_operator(&self, reader: &QdqReader, node: &Node, found: &mut Objections) {
        rules::check_between_layers(reader, node, found);
    }

    fn hazards<'a>(&self, reader: &QdqReader<'a>) -> Vec<Hazard<'a>> {
        let mut found = Vec::new();
        for node in &reader.use_def.graph.nodes {
            if let Some(output) = reader.activation_quantizer(node) {
                found.extend(hazard_before(reader, &output));
                found.extend(signed::failing_conversion(reader, &output));
            } else if let Some(input) = reader.quantizer(node) {
                found.extend(signed::failing_repetitions(reader, &input));
            } else if has_integer_kernel(node) && node.output(0).is_some() {
                found.extend(kernels::in_byte_layer(reader, node));
            } else if node.is("MaxPool") && node.output(0).is_some() {
                found.extend(kernels::in_max_pool(reader, node));
            }
        }
        found
    }
}

/// Finds a node that must not be fused with this QuantizeLinear. One barrier before the Q prevents
/// all of these hazards, so the first is enough.
fn hazard_before<'a>(reader: &QdqReader<'a>, output: &LinearQuantizer<'a>) -> Option<Hazard<'a>> {
    kernels::wrongly_merged(reader, output)
        .or_else(|| first_level::merged_pair(reader, output))
        .or_else(|| kernels::faulty_fusion(reader, output))
        .or_else(|| first_level::requantized(reader, output))
}
