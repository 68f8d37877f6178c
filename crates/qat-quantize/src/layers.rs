//! The operators that multiply their first input by a weight, which is their second.

use std::collections::HashSet;

use qat_graph::{DType, Graph, Names, Node};

const CONVOLUTIONS: [&str; 2] = ["Conv", "ConvTranspose"];
const PRODUCTS: [&str; 4] = ["Gemm", "MatMul", "com.microsoft.FusedMatMul", "com.microsoft.Attention"];

/// The greatest level of a bias. Engines add the products to it in an int32, of which this leaves them half.
pub const MAX_BIAS_LEVEL: f32 = (1 << 30) as f32;

pub fn is_layer(node: &Node) -> bool {
    node.is_any(&CONVOLUTIONS) || node.is_any(&PRODUCTS)
}

/// The axis of a layer's weight that holds the output channels, if one does.
pub fn channel_axis(node: &Node, rank: usize) -> Option<usize> {
    match node.op_type.as_str() {
        "Conv" => Some(0),
        "ConvTranspose" => (node.int("group").unwrap_or(1) == 1).then_some(1),
        _ => (rank == 2 && node.is_any(&PRODUCTS)).then(|| usize::from(!node.flag("transB"))),
    }
}

/// The axis of a matrix that its product sums over, along which blocks lie.
pub fn depth_axis(node: &Node, rank: usize) -> Option<usize> {
    channel_axis(node, rank).filter(|_| node.is_any(&PRODUCTS)).map(|axis| 1 - axis)
}

/// Whether the node has no `alpha` or `beta` other than 1.
pub fn is_unscaled(node: &Node) -> bool {
    ["alpha", "beta"].iter().all(|factor| node.float(factor).is_none_or(|value| value == 1.0))
}

/// Whether the node's third input is added to the plain product, so that it can join the integer sum.
pub fn adds_bias_to_sum(node: &Node) -> bool {
    node.is_any(&CONVOLUTIONS) || node.is("Gemm") && is_unscaled(node) || is_normalization(node)
}

/// Whether the product of the scales of these two types is large enough to be the scale of an int32 bias.
pub fn has_room_for_bias(input: DType, weight: DType) -> bool {
    input.is_integer() && weight.is_integer() && input.bits() + weight.bits() <= 24
}

/// Qualcomm's engine treats these as layers, with the gain as their weight.
pub fn is_normalization(node: &Node) -> bool {
    node.is_any(&["LayerNormalization", "InstanceNormalization"])
}

/// The operators whose output has the quantizer of their first input.
pub fn shares_quantizer(node: &Node) -> bool {
    const MOVES: [&str; 15] = [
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
    node.is_any(&MOVES)
        || node.is("Pad") && node.input(2).is_none() && node.float("value").is_none_or(|value| value == 0.0)
}

/// Whether the node's output holds weighted means of its input. Under the input's quantizer, many would lie exactly
/// between two levels, where each kernel rounds its own way.
pub fn interpolates(node: &Node) -> bool {
    node.is("AveragePool") || node.is("Resize") && node.text("mode").is_some_and(|mode| mode != "nearest")
}

/// The values that some layer depends on. The nodes must be sorted.
pub fn before_layers<'a>(nodes: impl DoubleEndedIterator<Item = &'a Node>) -> HashSet<&'a String> {
    let mut found = HashSet::new();
    for node in nodes.rev() {
        if is_layer(node) || node.outputs.iter().any(|name| found.contains(name)) {
            found.extend(&node.inputs);
        }
    }
    found
}

/// Names a nameless layer after its output. Folding renames outputs, and flags and reports need a name that stays.
pub fn name_layers(graph: &mut Graph) {
    graph.nodes.iter_mut().flat_map(Node::subgraphs_mut).for_each(name_layers);
    let named = graph.nodes.iter().map(|node| Node { name: node.name.clone(), ..Node::default() });
    let mut names = Names::of(&Graph { nodes: named.collect(), ..Graph::default() });
    for node in graph.nodes.iter_mut().filter(|node| node.name.is_empty() && is_layer(node)) {
        node.name = names.fresh(node.output(0).unwrap_or(&node.op_type));
    }
}
