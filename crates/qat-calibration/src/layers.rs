//! Finds the layers that can be quantized, and the values that lead to them.

use std::collections::HashSet;

use qat_graph::Node;
use qat_targets::layers::is_layer;

/// Returns the values that some layer depends on. The nodes must be in topological order.
pub fn before_layers<'a>(nodes: impl DoubleEndedIterator<Item = &'a Node>) -> HashSet<&'a String> {
    let mut found = HashSet::new();
    for node in nodes.rev() {
        if is_layer(node) || node.outputs.iter().any(|name| found.contains(name)) {
            found.extend(&node.inputs);
        }
    }
    found
}
