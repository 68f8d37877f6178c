//! Which nodes are neighbours once onnxruntime's optimizer has removed and moved others.

use qat_graph::Node;
use qat_graph::operators::moves_elements;
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};

/// Whether the optimizer deletes the node.
pub fn is_removed(node: &Node) -> bool {
    node.is_any(&["Identity", "Dropout"])
}

/// Whether the optimizer may delete the node, or copy a quantizer across it.
pub fn is_transparent(node: &Node) -> bool {
    moves_elements(node) || is_removed(node) || node.is("Cast")
}

/// Whether the node may vanish from between an operator and the QuantizeLinear after it.
pub fn is_absorbed(node: &Node) -> bool {
    is_transparent(node) || node.is_any(&["Relu", "Clip"])
}

/// Returns the quantizer that an input may come straight from in the optimized graph.
pub fn reaching<'a>(
    reader: &QdqReader<'a>,
    node: &'a Node,
    index: usize,
) -> Option<LinearQuantizer<'a>> {
    let (name, _) = reader.use_def.trace_back(node.input(index)?, |node| {
        is_transparent(node) || node.is("Pad")
    });
    reader.quantizer_of(name)
}

/// Returns the node that may come straight before this QuantizeLinear in the optimized graph.
pub fn node_before<'a>(reader: &QdqReader<'a>, output: &LinearQuantizer<'a>) -> Option<&'a Node> {
    let (name, _) = reader
        .use_def
        .trace_back(output.node.input(0)?, is_absorbed);
    reader.use_def.producer(name)
}
