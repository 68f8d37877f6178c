//! Places the quantizers of a layer's input, weight and bias.

use anyhow::Result;
use qat_calibration::range::Grid;
use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::{DType, Node, QuantSpec, Tensor};
use qat_passes::quantizers::REDUCED_LIMIT;
use qat_targets::layers::{channel_axis, depth_axis, has_room_for_bias, is_layer, is_unscaled};
use qat_targets::{Target, Types, is_byte};

use super::{NodeInput, Placer};
use crate::options::Granularity;
use crate::rules::Rules;
use crate::tied;

/// Whether the node is a normalization that QNN treats as a layer, with the gain as its weight.
pub fn is_normalization(node: &Node) -> bool {
    node.is_any(&["LayerNormalization", "InstanceNormalization"])
}

/// Whether the node's third input is added to the plain product, so that it can join the integer
/// sum.
fn adds_bias_to_sum(node: &Node) -> bool {
    layer::kind(node).is_some_and(LayerKind::is_convolution)
        || (node.is("Gemm") && is_unscaled(node))
        || is_normalization(node)
}

impl<'a> Placer<'a, '_> {
    /// Places the quantizers of one layer, or of a normalization that counts as one.
    pub(super) fn place_layer(&mut self, node: &'a Node) -> Result<()> {
        if !node
            .input(0)
            .is_some_and(|name| self.float.is_activation(name))
        {
            return Ok(());
        }
        let Some(weight) = self.float.weight(node, 1) else {
            self.place_product_of_activations(node);
            return Ok(());
        };
        let rank = weight.shape().len();
        let types = self.layer_types(node, rank);
        if is_layer(node) {
            self.placement.layers.push(node);
        }
        if let Some(dtype) = types.activations {
            self.quantize_input(node, 0, dtype);
        }
        if let Some(dtype) = types.weights {
            let id = node.outputs[0].as_str();
            let grid = weight_grid(self.rules, node, dtype, types, rank)?;
            self.placement
                .weights
                .insert(NodeInput::weight_of(id), grid);
            if types
                .activations
                .is_some_and(|input_type| self.has_integer_bias(node, input_type, weight, &grid))
            {
                self.placement.biases.insert(id);
            }
        }
        Ok(())
    }

    /// Quantizes both inputs of a MatMul of two activations, as attention has. Such a product does
    /// not survive 4 bits, and no engine would gain from them. Where the engine gains little from 8
    /// bits either, the user must ask for them.
    fn place_product_of_activations(&mut self, node: &'a Node) {
        let is_named = self
            .placement
            .chosen_by_user
            .contains(node.outputs[0].as_str());
        if node.is("MatMul")
            && (is_named || self.rules.target.gains_from_integer_attention())
            && self.float.is_activation(&node.inputs[1])
            && let Some(dtype) = self.types(node).activations
            && dtype.bits() >= 8
        {
            self.quantize_input(node, 0, dtype);
            self.quantize_input(node, 1, dtype);
        }
    }

    /// Returns the types that the rules give a layer, as far as the target takes them for it.
    fn layer_types(&self, node: &'a Node, weight_rank: usize) -> Types {
        let types = self.types(node);
        let lacks_axis_for_blocks = types.block_size > 0 && depth_axis(node, weight_rank).is_none();
        if is_normalization(node) {
            Types {
                weights: types.weights.map(|_| DType::UInt8),
                block_size: 0,
                ..types
            }
        } else if self.rules.keeps_ties
            && types.block_size == 0
            && types.weights.is_some_and(|own| own.bits() < 8)
            && !self
                .placement
                .chosen_by_user
                .contains(node.outputs[0].as_str())
            && tied::reads_table(self.float, node)
        {
            Types {
                weights: Some(DType::Int8),
                ..types
            }
        } else if self.rules.target == Target::TensorRt && lacks_axis_for_blocks {
            Types::FLOAT
        } else {
            types
        }
    }

    /// Whether the bias of a layer with this input type, weight and grid becomes an int32.
    fn has_integer_bias(
        &self,
        node: &Node,
        input_type: DType,
        weight: &Tensor,
        grid: &Grid,
    ) -> bool {
        let target = self.rules.target;
        let Some(bias) = self.float.weight(node, 2) else {
            return false;
        };
        let has_one_value_a_channel = bias.shape().len() == 1
            && grid
                .spec
                .axis
                .is_none_or(|axis| weight.shape()[axis] == bias.len());
        let joins_sum =
            adds_bias_to_sum(node) && has_one_value_a_channel && grid.spec.block_size == 0;
        // With more bits, or float16 scales, the product of the two scales is too small for a bias.
        // QNN needs an int32 bias whatever the bits.
        let has_room = target == Target::Qnn || has_room_for_bias(input_type, grid.spec.dtype);
        let has_float32_scales = self.float.float_type(&node.outputs[0]) == Some(DType::Float32);
        joins_sum && has_room && has_float32_scales && target != Target::TensorRt
    }
}

/// Returns the levels for a weight of this type and rank, in a layer with the activations and
/// blocks of `types`.
pub fn weight_grid(
    rules: &Rules,
    node: &Node,
    dtype: DType,
    types: Types,
    rank: usize,
) -> Result<Grid> {
    let options = rules.options;
    let mut spec = QuantSpec::per_tensor(dtype)?;
    let is_signed = spec.min < 0.0;
    let depth_axis = depth_axis(node, rank);
    let takes_channel_scales = rules.target != Target::Qnn
        || (is_signed && (dtype == DType::Int4 || depth_axis.is_none()));
    if types.block_size > 0 && depth_axis.is_some() {
        spec.axis = depth_axis;
        spec.block_size = types.block_size;
    } else if takes_channel_scales && options.granularity != Granularity::PerTensor {
        spec.axis = channel_axis(node, rank);
    }

    let can_saturate = types.activations.is_some_and(is_byte) && spec.block_size == 0;
    if dtype == DType::Int8
        && (options.reduce_range || (can_saturate && options.avoids_saturation()))
    {
        spec.min = -REDUCED_LIMIT;
        spec.max = REDUCED_LIMIT;
    }
    // The channels of a layer must share one zero point.
    let is_per_channel = spec.axis.is_some() && spec.block_size == 0;
    Ok(if is_signed || is_per_channel {
        Grid::symmetric(spec)
    } else {
        Grid {
            spec,
            zero_point: None,
        }
    })
}
