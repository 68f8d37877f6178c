//! The end of a graph that selects among results instead of computing them, as NonMaxSuppression does.

use indexmap::IndexSet;
use qat_graph::{Graph, Links, Node};

use super::flow::{self, Values};

const COMPARISONS: [&str; 4] = ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"];

pub struct Tail<'a> {
    pub values: Values<'a>,
    /// The results of layers that it reads, without those that follow from the others.
    pub sources: Vec<&'a str>,
    pub has_layers: bool,
}

impl<'a> Tail<'a> {
    /// The nodes for which `is_start` holds, the selections that no layer follows, and all that depends on either.
    pub fn of(graph: &'a Graph, is_start: impl Fn(&Node) -> bool) -> Self {
        let (links, from_data) = (Links::new(graph), flow::from_data(graph));
        let is_layer = |node: &Node| flow::weight_of(node, &from_data).is_some();
        let (inner, results) = (flow::before(graph, is_layer), flow::after(graph, is_layer));
        let selects = |node: &Node| {
            node.is_any(&["ArgMax", "ArgMin", "TopK"])
                && flow::outputs(node).all(|name| results.contains(name) && !inner.contains(name))
        };
        let values = flow::spread_from(graph, Values::new(), |node| is_start(node) || selects(node), |_| true);
        let nodes = || graph.nodes.iter().filter(|node| flow::outputs(node).any(|name| values.contains(name)));

        let compared = |name: &'a str| {
            let (origin, _) = links.trace_back(name, super::keeps_values);
            links
                .producer(origin)
                .filter(|node| node.is_any(&COMPARISONS))
                .and_then(|node| node.input(0))
                .unwrap_or(name)
        };
        let reads = nodes().filter(|node| !flow::reads_only_shape(node)).flat_map(Node::reads);
        let mut sources: IndexSet<&str> = (reads.filter(|name| !values.contains(name)).map(compared))
            .map(|name| whole_of(&links, name))
            .filter(|name| results.contains(name))
            .collect();
        // The values that hold nothing of the layers' results but what the sources do.
        let mut derived = Values::new();
        for node in graph.nodes.iter().filter(|node| !is_layer(node) && !node.is("Softmax") && !node.is("Sigmoid")) {
            let is_known = |name: &&str| !results.contains(name) || sources.contains(name) || derived.contains(name);
            if node.reads().iter().all(is_known) {
                derived.extend(flow::outputs(node));
            }
        }
        sources.retain(|name| !derived.contains(name));
        // A box conversion is no layer that anybody would want to train.
        let is_large = |name| graph.constant(name).is_none_or(|weight| weight.shape() != [4, 4]);
        let has_layers = nodes().any(|node| flow::weight_of(node, &from_data).is_some_and(is_large));
        Self { sources: sources.into_iter().collect(), has_layers, values }
    }
}

/// A detector joins its boxes and scores, and its tail takes them apart again. Only the whole shows which is which.
fn whole_of<'a>(links: &Links<'a>, part: &'a str) -> &'a str {
    let passes =
        |node: &&Node| super::keeps_values(node) || node.is_any(&["Split", "QuantizeLinear", "DequantizeLinear"]);
    let (mut origin, mut whole) = (part, part);
    while let Some((node, input)) = links.producer(origin).filter(passes).and_then(|node| Some((node, node.input(0)?)))
    {
        origin = input;
        if node.is_any(&["Slice", "Split", "Gather"]) {
            whole = input;
        }
    }
    if links.producer(origin).is_some_and(|node| node.is("Concat")) { whole } else { part }
}
