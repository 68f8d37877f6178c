//! Finds the values that lie before or after some nodes. These need a sorted graph, and no shapes.

use std::collections::HashSet;

use qat_graph::operators::layer;
pub use qat_graph::operators::sizing::reads_only_shape;
use qat_graph::{Graph, Node};

/// A set of values, by their names.
pub type Values<'a> = HashSet<&'a str>;

/// Returns the names of a node's outputs, without those that are left out.
pub fn outputs(node: &Node) -> impl Iterator<Item = &str> {
    node.outputs
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
}

/// Whether the node makes any of these values.
pub fn makes_any(node: &Node, values: &Values) -> bool {
    outputs(node).any(|name| values.contains(name))
}

/// Returns the values that depend on the inputs' elements, and not only on their shapes.
pub fn from_data(graph: &Graph) -> Values<'_> {
    dependents(
        graph,
        graph.inputs.iter().map(|info| info.name.as_str()).collect(),
    )
}

/// Returns these values, and all that depend on their elements.
pub fn dependents<'a>(graph: &'a Graph, values: Values<'a>) -> Values<'a> {
    spread_from(graph, values, |_| false, |node| !reads_only_shape(node))
}

/// Returns the outputs of the nodes for which `is_start` holds, and all values that depend on their
/// elements.
pub fn after<'a>(graph: &'a Graph, is_start: impl Fn(&'a Node) -> bool) -> Values<'a> {
    spread_from(graph, Values::new(), is_start, |node| {
        !reads_only_shape(node)
    })
}

/// Adds to `found` the outputs of each node for which `is_start` holds, and of each node that
/// `passes` accepts and that reads a value found so far.
pub fn spread_from<'a>(
    graph: &'a Graph,
    mut found: Values<'a>,
    is_start: impl Fn(&'a Node) -> bool,
    passes: impl Fn(&'a Node) -> bool,
) -> Values<'a> {
    for node in &graph.nodes {
        if is_start(node) || (passes(node) && node.reads().iter().any(|name| found.contains(name)))
        {
            found.extend(outputs(node));
        }
    }
    found
}

/// Returns the values on whose elements the nodes for which `is_end` holds depend.
pub fn before<'a>(graph: &'a Graph, is_end: impl Fn(&'a Node) -> bool) -> Values<'a> {
    before_through(graph, is_end, |_| true)
}

/// Like [`before`], but looks back only through the nodes that `passes` accepts.
pub fn before_through<'a>(
    graph: &'a Graph,
    is_end: impl Fn(&'a Node) -> bool,
    passes: impl Fn(&'a Node) -> bool,
) -> Values<'a> {
    let mut found = Values::new();
    for node in graph.nodes.iter().rev() {
        if is_end(node) || (!reads_only_shape(node) && makes_any(node, &found) && passes(node)) {
            found.extend(node.reads());
        }
    }
    found
}

/// Returns the constant that a layer applies to the data. It may be either operand.
pub fn weight_of<'a>(node: &'a Node, from_data: &Values) -> Option<&'a str> {
    let layer = layer::of(node)?;
    let left = layer.data()?;
    let right = layer.weight()?;
    match (from_data.contains(left), from_data.contains(right)) {
        (true, false) => Some(right),
        (false, true) => Some(left),
        _ => None,
    }
}

/// Whether a subgraph of the node has a layer, at any depth.
pub fn holds_layers(node: &Node) -> bool {
    node.subgraphs().any(has_layers)
}

/// Whether a graph has a layer, at any depth.
pub fn has_layers(graph: &Graph) -> bool {
    let mut nodes = graph
        .with_nested()
        .into_iter()
        .flat_map(|graph| &graph.nodes);
    nodes.any(|node| layer::of(node).is_some())
}

/// Whether the node applies a constant weight to the data, or holds layers that may.
pub fn applies_weight(node: &Node, from_data: &Values) -> bool {
    weight_of(node, from_data).is_some() || holds_layers(node)
}

/// Returns the values on whose elements some layer depends.
pub fn before_layers(graph: &Graph) -> Values<'_> {
    let from_data = from_data(graph);
    before(graph, |node| applies_weight(node, &from_data))
}
