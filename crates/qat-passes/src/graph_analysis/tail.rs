//! Finds the end of a graph that selects among results instead of computing them, as
//! NonMaxSuppression does.

use indexmap::IndexSet;
use qat_graph::{Graph, Node, UseDef};

use super::flow::{self, Values};
use super::keeps_values;

const COMPARISONS: [&str; 4] = ["Greater", "GreaterOrEqual", "Less", "LessOrEqual"];

/// The nodes at the end of a graph that select among its results.
pub struct Tail<'a> {
    /// The outputs of those nodes.
    pub values: Values<'a>,
    /// The results of layers that they read, without those that follow from the others.
    pub sources: Vec<&'a str>,
    /// Whether there are layers among them, which someone might want to train.
    pub has_layers: bool,
}

impl<'a> Tail<'a> {
    /// Collects the nodes for which `is_start` holds, the selections that no layer follows, and all
    /// that depends on either.
    pub fn of(graph: &'a Graph, is_start: impl Fn(&Node) -> bool) -> Self {
        let use_def = UseDef::new(graph);
        let from_data = flow::from_data(graph);
        let is_layer = |node: &Node| flow::applies_weight(node, &from_data);
        let before_layers = flow::before(graph, is_layer);
        let results = flow::after(graph, is_layer);
        let selects = |node: &Node| {
            node.is_any(&["ArgMax", "ArgMin", "TopK"])
                && flow::outputs(node)
                    .all(|name| results.contains(name) && !before_layers.contains(name))
        };
        let values = flow::spread_from(
            graph,
            Values::new(),
            |node| is_start(node) || selects(node),
            |_| true,
        );
        let nodes: Vec<&Node> = graph
            .nodes
            .iter()
            .filter(|node| flow::makes_any(node, &values))
            .collect();

        let mut sources = IndexSet::new();
        for node in nodes.iter().filter(|node| !flow::reads_only_shape(node)) {
            for name in node
                .reads()
                .into_iter()
                .filter(|name| !values.contains(name))
            {
                let source = whole_of(&use_def, before_comparison(&use_def, name));
                if results.contains(source) {
                    sources.insert(source);
                }
            }
        }

        // These values hold nothing of the layers' results but what the sources do.
        let mut derived = Values::new();
        for node in graph
            .nodes
            .iter()
            .filter(|node| !is_layer(node) && !node.is_any(&["Softmax", "Sigmoid"]))
        {
            let is_known = |name: &&str| {
                !results.contains(name) || sources.contains(name) || derived.contains(name)
            };
            if node.reads().iter().all(is_known) {
                derived.extend(flow::outputs(node));
            }
        }
        sources.retain(|name| !derived.contains(name));

        // A box conversion is no layer that anybody would want to train.
        let may_be_learned = |name| {
            graph
                .constant(name)
                .is_none_or(|weight| weight.shape() != [4, 4])
        };
        let has_layers = nodes.iter().any(|node| {
            flow::holds_layers(node)
                || flow::weight_of(node, &from_data).is_some_and(may_be_learned)
        });
        Self {
            sources: sources.into_iter().collect(),
            has_layers,
            values,
        }
    }
}

/// Returns the scores that were compared with a threshold to give a value, or else the value
/// itself.
fn before_comparison<'a>(use_def: &UseDef<'a>, name: &'a str) -> &'a str {
    let (origin, _) = use_def.trace_back(name, keeps_values);
    let comparison = use_def
        .producer(origin)
        .filter(|node| node.is_any(&COMPARISONS));
    comparison.and_then(|node| node.input(0)).unwrap_or(name)
}

/// Returns the concatenation that a value was cut from, or else the value itself.
///
/// A detector joins its boxes and scores, and its tail takes them apart again. Only the whole shows
/// which is which.
pub(super) fn whole_of<'a>(use_def: &UseDef<'a>, part: &'a str) -> &'a str {
    let moves = |node: &&Node| {
        keeps_values(node) || node.is_any(&["Split", "QuantizeLinear", "DequantizeLinear"])
    };
    let mut origin = part;
    let mut whole = part;
    while let Some(node) = use_def.producer(origin).filter(moves) {
        let Some(input) = node.input(0) else { break };
        origin = input;
        if node.is_any(&["Slice", "Split", "Gather"]) {
            whole = input;
        }
    }
    if use_def
        .producer(origin)
        .is_some_and(|node| node.is("Concat"))
    {
        whole
    } else {
        part
    }
}
