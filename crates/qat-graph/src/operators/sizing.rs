//! Finds where a graph's sizes depend on its values, and not only on the shapes of its inputs.

use std::collections::HashSet;

use super::find;
use crate::graph::{Graph, Node};

/// Whether the node reads the shape of its input, and none of its elements.
pub fn reads_only_shape(node: &Node) -> bool {
    node.is_any(&["Shape", "Size"])
}

/// Whether the sizes of the node's results are known only once it has run.
pub fn is_sized_by_running(node: &Node) -> bool {
    find(node).is_some_and(|operator| operator.is_sized_by_running)
}

/// Returns the inputs whose elements the node's shape rule reads, such as the target of a Reshape.
pub fn sizing_inputs(node: &Node) -> impl Iterator<Item = &str> {
    let positions = find(node).map_or(&[][..], |operator| operator.sizing_inputs);
    positions.iter().filter_map(|&index| node.input(index))
}

/// Returns the values that shape inference computes once it knows the shapes of all tensors. The
/// graph must be sorted, and hold no composite operators.
pub fn foldable_values(graph: &Graph) -> HashSet<&str> {
    let mut foldable: HashSet<&str> = graph.initializers.keys().map(String::as_str).collect();
    for node in &graph.nodes {
        let can_evaluate = || {
            let is_foldable = |name: &String| name.is_empty() || foldable.contains(name.as_str());
            node.inputs.iter().all(is_foldable)
                && find(node).is_some_and(|operator| operator.evaluate.is_some())
        };
        if node.is("Constant") || reads_only_shape(node) || can_evaluate() {
            foldable.extend(node.output(0));
        }
    }
    foldable
}

/// Returns the nodes at which a size depends on values that only a run can tell. The graph must be
/// as for [`foldable_values`].
pub fn value_sized_nodes(graph: &Graph) -> impl Iterator<Item = &Node> {
    let foldable = foldable_values(graph);
    graph.nodes.iter().filter(move |node| {
        is_sized_by_running(node) || sizing_inputs(node).any(|name| !foldable.contains(name))
    })
}
