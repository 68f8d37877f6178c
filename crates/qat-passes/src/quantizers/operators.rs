//! The kinds of node that matter to quantizers.

use qat_graph::Node;
use qat_graph::operators::layer::{self, LayerKind};

/// Whether the node is a QuantizeLinear, of ONNX's domain or of ONNX Runtime's.
pub fn is_quantize(node: &Node) -> bool {
    node.op_type == "QuantizeLinear"
}

/// Whether the node is a DequantizeLinear, of ONNX's domain or of ONNX Runtime's.
pub fn is_dequantize(node: &Node) -> bool {
    node.op_type == "DequantizeLinear"
}

/// Whether the node is a QuantizeLinear or a DequantizeLinear.
pub fn is_linear(node: &Node) -> bool {
    is_quantize(node) || is_dequantize(node)
}

/// Whether the node is a Sum of one input. It changes nothing, but no engine's optimizer looks
/// through it.
pub fn is_barrier(node: &Node) -> bool {
    node.is("Sum") && node.inputs.len() == 1
}

/// Whether the node is one of ONNX's own convolutions or matrix products.
pub fn is_standard_layer(node: &Node) -> bool {
    standard_kind(node)
        .is_some_and(|kind| kind.is_convolution() || kind == LayerKind::MatrixProduct)
}

/// Whether the node is a layer of which onnxruntime makes an integer kernel.
pub fn has_integer_kernel(node: &Node) -> bool {
    matches!(
        standard_kind(node),
        Some(LayerKind::Convolution | LayerKind::MatrixProduct)
    )
}

fn standard_kind(node: &Node) -> Option<LayerKind> {
    layer::of(node)
        .filter(|layer| layer.is_standard())
        .map(|layer| layer.kind())
}
