//! Which values lie before or after some nodes. These need a sorted graph, and no shapes.

use std::collections::HashSet;

use qat_graph::{Graph, Node};

pub type Values<'a> = HashSet<&'a str>;

const LAYERS: [&str; 10] = [
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    "Einsum",
    "LSTM",
    "GRU",
    "RNN",
    "com.microsoft.FusedMatMul",
    "com.microsoft.Attention",
];

pub fn reads_only_shape(node: &Node) -> bool {
    node.is_any(&["Shape", "Size"])
}

pub fn outputs(node: &Node) -> impl Iterator<Item = &str> {
    node.outputs.iter().map(String::as_str).filter(|name| !name.is_empty())
}

pub fn from_data(graph: &Graph) -> Values<'_> {
    let inputs = graph.inputs.iter().map(|info| info.name.as_str());
    spread_from(graph, inputs.collect(), |_| false, |node| !reads_only_shape(node))
}

/// The outputs of the nodes for which `is_start` holds, and all values that depend on their elements.
pub fn after<'a>(graph: &'a Graph, is_start: impl Fn(&'a Node) -> bool) -> Values<'a> {
    spread_from(graph, Values::new(), is_start, |node| !reads_only_shape(node))
}

/// Adds the outputs of each start, and of each node that `passes` accepts and that reads a value found so far.
pub fn spread_from<'a>(
    graph: &'a Graph,
    mut found: Values<'a>,
    is_start: impl Fn(&'a Node) -> bool,
    passes: impl Fn(&'a Node) -> bool,
) -> Values<'a> {
    for node in &graph.nodes {
        if is_start(node) || passes(node) && node.reads().iter().any(|name| found.contains(name)) {
            found.extend(outputs(node));
        }
    }
    found
}

/// The values on whose elements the nodes for which `is_end` holds depend.
pub fn before<'a>(graph: &'a Graph, is_end: impl Fn(&'a Node) -> bool) -> Values<'a> {
    let mut found = Values::new();
    for node in graph.nodes.iter().rev() {
        if is_end(node) || !reads_only_shape(node) && outputs(node).any(|name| found.contains(name)) {
            found.extend(node.reads());
        }
    }
    found
}

/// If the node is a layer that applies a constant to the data, that constant.
pub fn weight_of<'a>(node: &'a Node, from_data: &Values) -> Option<&'a str> {
    match [node.input(0)?, node.input(1)?].map(|name| (name, from_data.contains(name))) {
        [(_, true), (weight, false)] | [(weight, false), (_, true)] if node.is_any(&LAYERS) => Some(weight),
        _ => None,
    }
}
