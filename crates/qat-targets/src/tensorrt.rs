//! What NVIDIA's TensorRT loads and fuses, as its documentation states it.

use anyhow::{Result, ensure};
use qat_graph::DType::{self, Float8E4M3FN, Int4, Int8};
use qat_graph::Node;
use qat_passes::packed::MATMUL_NBITS;
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};

use crate::engine::{Engine, PlacementStyle, QuantizedLayer};
use crate::finding::{Objections, Verdict};
use crate::rules::{self, ConvPath};
use crate::types::Types;

const DEFAULT_BLOCK_SIZE: usize = 128;
const BLOCK_SIZES: [usize; 2] = [64, 128];

/// TensorRT, which takes only symmetric quantizers, and fuses what follows a layer in float.
pub struct TensorRt;

impl Engine for TensorRt {
    fn name(&self) -> &'static str {
        "tensorrt"
    }

    fn placement_style(&self) -> PlacementStyle {
        PlacementStyle::OnSkipConnections
    }

    fn weight_types(&self) -> &'static [DType] {
        &[Int8, Float8E4M3FN, Int4]
    }

    fn activation_types(&self) -> &'static [DType] {
        &[Int8, Float8E4M3FN]
    }

    fn default_block_size(&self, weights: Option<DType>) -> usize {
        if weights == Some(Int4) {
            DEFAULT_BLOCK_SIZE
        } else {
            0
        }
    }

    fn default_activations(&self, weights: Option<DType>, block_size: usize) -> Option<DType> {
        rules::default_activations(weights, block_size, Int8)
    }

    fn accept_types(&self, types: Types) -> Result<()> {
        rules::accept_listed_types(self, types, &[(Int4, Int8)])?;
        let block_size = types.block_size;
        ensure!(
            (block_size > 0) == (types.weights == Some(Int4)),
            "the target tensorrt takes int4 weights only in blocks, and no others so"
        );
        ensure!(
            block_size == 0 || BLOCK_SIZES.contains(&block_size),
            "the target tensorrt takes blocks of 64 or 128 weights, not of {block_size}"
        );
        Ok(())
    }

    fn missing_kernel(&self, types: Types) -> Option<String> {
        let has_kernel = types.weights.is_some() == types.activations.is_some()
            || rules::is_weight_only_in_blocks(types);
        (!has_kernel).then(|| rules::describe_types(types))
    }

    fn check_quantizer(
        &self,
        _reader: &QdqReader,
        quantizer: &LinearQuantizer,
        found: &mut Objections,
    ) {
        rules::check_constant_scale(quantizer, found);
        let is_weight = quantizer.weight.is_some();
        let listed = if is_weight {
            self.weight_types()
        } else {
            self.activation_types()
        };
        if !listed.contains(&quantizer.dtype) {
            rules::refuse_type(self, quantizer, found);
        }
        if let Some(zero_point) = quantizer
            .zero_points
            .iter()
            .find(|zero_point| **zero_point != 0.0)
        {
            found.refused(format!("its zero point is {zero_point}, but must be 0"));
        }
        let block_size = quantizer.block_size;
        if is_weight && quantizer.dtype == Int4 && block_size == 0 {
            found.refused("int4 weights must be in blocks");
        }
        if block_size > 0 && !BLOCK_SIZES.contains(&block_size) {
            found.refused(format!(
                "its blocks have {block_size} elements, but must have 64 or 128"
            ));
        }
        rules::check_one_activation_scale(quantizer, Verdict::Refused, found);
    }

    fn check_layer(&self, _reader: &QdqReader, layer: &QuantizedLayer, found: &mut Objections) {
        if let Some(weight) = layer.weight() {
            rules::check_combination(self, layer, found);
            rules::check_weight_axis(layer.node, weight, Verdict::Refused, found);
        }
    }

    fn check_operator(&self, reader: &QdqReader, node: &Node, found: &mut Objections) {
        if node.is(MATMUL_NBITS) {
            found.refused("it is an operator of onnxruntime's own");
        } else if node.is_any(&["BatchNormalization", "Relu", "Add"]) {
            // An Add fuses with one Conv, and may read another through a quantizer.
            let paths = rules::paths_from_convs(reader, node);
            if !paths.is_empty() && !paths.contains(&ConvPath::Direct) {
                found.unfused("a quantizer between it and the Conv before it stops their fusion");
            }
        }
    }
}
