//! The operators that multiply their first input by a weight, which is their second.

use std::collections::HashSet;

use qat_graph::{Graph, Names, Node};
pub use qat_targets::layers::{
    MAX_BIAS_LEVEL, channel_axis, depth_axis, has_room_for_bias, interpolates, is_layer, is_unscaled, shares_quantizer,
};

const CONVOLUTIONS: [&str; 2] = ["Conv", "ConvTranspose"];

/// Whether the node's third input is added to the plain product, so that it can join the integer sum.
pub fn adds_bias_to_sum(node: &Node) -> bool {
    node.is_any(&CONVOLUTIONS) || node.is("Gemm") && is_unscaled(node) || is_normalization(node)
}

/// Qualcomm's engine treats these as layers, with the gain as their weight.
pub fn is_normalization(node: &Node) -> bool {
    node.is_any(&["LayerNormalization", "InstanceNormalization"])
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
