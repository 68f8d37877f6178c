//! Cuts a deep graph into segments that can run one after the other, each with its own weights.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;
use qat_graph::{Facts, Graph, Node};
use qat_passes::graph_analysis::{outputs, reads_only_shape};

/// A part of a graph that takes one value from the part before it, and hands one on. In a
/// transformer that is a block, and the value is the residual stream.
///
/// What no weight affects, such as an attention mask, each segment computes for itself.
pub struct Segment {
    /// Its nodes and constants. The inputs are those of the whole graph, then `start`, and then
    /// `measured`. It has no outputs yet.
    pub graph: Graph,
    /// The value that it takes. The first segment takes none.
    pub start: Option<String>,
    /// The value that it hands on.
    pub end: String,
    /// The values of earlier segments of which it reads only the shape.
    pub measured: Vec<String>,
    /// The weights that it reads.
    pub weights: Vec<String>,
}

/// Cuts a sorted and pruned graph with one output. Each segment but the last has at least
/// `min_elements` of these `weights`. A graph that never narrows to one value stays whole.
pub fn cut(
    graph: &Graph,
    facts: &Facts,
    weights: &HashSet<&str>,
    min_elements: usize,
) -> Vec<Segment> {
    // For each value that a weight affects, the position of its last reader.
    let mut last_reads: HashMap<&str, usize> = HashMap::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        let mut is_affected = false;
        for name in elements_read(node) {
            is_affected |= weights.contains(name) || last_reads.contains_key(name);
            last_reads.entry(name).and_modify(|last| *last = position);
        }
        if is_affected {
            last_reads.extend(outputs(node).map(|name| (name, position)));
        }
    }

    let weight_elements = |node: &Node| -> usize {
        let read = elements_read(node).filter(|name| weights.contains(name));
        read.filter_map(|name| facts[name].count()).sum()
    };
    let mut elements_left: usize = graph.nodes.iter().map(weight_elements).sum();
    let mut elements = 0;
    let mut live = Vec::new();
    let mut ends = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        elements += weight_elements(node);
        elements_left -= weight_elements(node);
        live.extend(outputs(node));
        live.retain(|name| last_reads.get(name).is_some_and(|&last| last > position));
        if let [only] = live[..]
            && elements >= min_elements
            && elements_left > 0
            && node.outputs[0] == only
        {
            ends.push((only, position + 1));
            elements = 0;
        }
    }
    ends.push((&graph.outputs[0].name, graph.nodes.len()));

    let mut segments = Vec::new();
    let mut earlier = HashSet::new();
    let mut start = None;
    for (end, node_count) in ends {
        let nodes = &graph.nodes[..node_count];
        segments.push(segment(graph, facts, nodes, &earlier, start, end, weights));
        let made = nodes.iter().flat_map(outputs);
        earlier = made.filter(|name| last_reads.contains_key(name)).collect();
        start = Some(end);
    }
    segments
}

/// Collects those of `nodes` that `end` needs, short of the values that `earlier` segments make.
fn segment(
    graph: &Graph,
    facts: &Facts,
    nodes: &[Node],
    earlier: &HashSet<&str>,
    start: Option<&str>,
    end: &str,
    weights: &HashSet<&str>,
) -> Segment {
    let mut read = IndexSet::from([end]);
    let mut own = Graph {
        inputs: graph.inputs.clone(),
        ..Graph::default()
    };
    for node in nodes.iter().rev() {
        if outputs(node).any(|name| read.contains(name) && !earlier.contains(name)) {
            read.extend(node.reads());
            own.nodes.push(node.clone());
        }
    }
    own.nodes.reverse();
    for &name in &read {
        if let Some(constant) = graph.constant(name) {
            own.set_constant(name, constant.clone());
        }
    }
    let those_that = |test: &dyn Fn(&str) -> bool| -> Vec<String> {
        let names = read.iter().filter(|name| test(name));
        names.map(|&name| name.to_owned()).collect()
    };
    let measured = those_that(&|name| earlier.contains(name) && Some(name) != start);
    let taken = start.into_iter().chain(measured.iter().map(String::as_str));
    own.inputs
        .extend(taken.map(|name| facts[name].to_info(name)));
    Segment {
        graph: own,
        start: start.map(str::to_owned),
        end: end.into(),
        measured,
        weights: those_that(&|name| weights.contains(name)),
    }
}

/// Lists the values of which a node reads more than the shape.
fn elements_read(node: &Node) -> impl Iterator<Item = &str> {
    let reads = node.reads().into_iter();
    reads.filter(|_| !reads_only_shape(node))
}
