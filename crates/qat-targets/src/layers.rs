//! How engines treat layers, and the operators between them.

use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::{DType, Node};

/// The greatest level of a bias. Engines add the products to it in an int32, of which this leaves
/// them half.
pub const MAX_BIAS_LEVEL: f32 = (1 << 30) as f32;

/// Whether the node is a layer that can be quantized: one that multiplies its first input by a
/// weight, which is its second. Einsum and recurrent layers stay float.
pub fn is_layer(node: &Node) -> bool {
    layer::kind(node).is_some_and(|kind| !matches!(kind, LayerKind::Einsum | LayerKind::Recurrent))
}

/// Returns the axis of a layer's weight that holds the output channels, if one does.
pub fn channel_axis(node: &Node, weight_rank: usize) -> Option<usize> {
    layer::of(node)?.weight_channel_axis(weight_rank)
}

/// Returns the axis of a weight matrix that its product sums over, along which blocks lie.
pub fn depth_axis(node: &Node, weight_rank: usize) -> Option<usize> {
    layer::of(node)?.weight_depth_axis(weight_rank)
}

/// Whether the node has no `alpha` or `beta` other than 1.
pub fn is_unscaled(node: &Node) -> bool {
    ["alpha", "beta"]
        .iter()
        .all(|factor| node.float(factor).is_none_or(|value| value == 1.0))
}

/// Whether the product of the scales of these two types is large enough to be the scale of an int32
/// bias.
pub fn has_room_for_bias(input: DType, weight: DType) -> bool {
    input.is_integer() && weight.is_integer() && input.bits() + weight.bits() <= 24
}

/// Whether engines expect the node's output to have the quantizer of its first input.
pub fn shares_quantizer(node: &Node) -> bool {
    const SHARING: [&str; 15] = [
        "Reshape",
        "Flatten",
        "Transpose",
        "Squeeze",
        "Unsqueeze",
        "Slice",
        "Split",
        "Gather",
        "GatherElements",
        "MaxPool",
        "AveragePool",
        "Resize",
        "Identity",
        "DepthToSpace",
        "SpaceToDepth",
    ];
    node.is_any(&SHARING) || pads_with_zeros(node)
}

/// Whether the node is a Pad that names no other value than 0.
fn pads_with_zeros(node: &Node) -> bool {
    node.is("Pad")
        && node.input(2).is_none()
        && node.float("value").is_none_or(|value| value == 0.0)
}

/// Whether the node's output holds weighted means of its input. Under the input's quantizer, many
/// would lie exactly between two levels, where each kernel rounds its own way.
pub fn interpolates(node: &Node) -> bool {
    node.is("AveragePool")
        || node.is("Resize") && node.text("mode").is_some_and(|mode| mode != "nearest")
}
