//! Splits a graph where a size depends on values, into parts that can each be planned once the
//! parts before them have run.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use qat_graph::operators::sizing::{
    foldable_values, is_sized_by_running, reads_only_shape, sizing_inputs,
};
use qat_graph::{Graph, Node, Stored, ValueInfo};

/// A graph as parts that run in turn, and pass values by name.
pub struct Split {
    /// The graph's initializers and `Constant` nodes.
    pub constants: IndexMap<String, Stored>,
    /// The parts, in the order in which they run.
    pub parts: Vec<Part>,
}

/// One part of a [`Split`].
pub struct Part {
    /// What it computes.
    pub work: Work,
    /// The values that it reads, and that neither a later part nor the graph's caller does.
    pub last_reads: HashSet<String>,
}

/// What a [`Part`] computes.
pub enum Work {
    /// Nodes that one plan runs.
    Planned {
        /// The nodes. Its inputs and outputs declare no types.
        graph: Graph,
        /// The further values that they read, and whose elements the planner must know.
        known: Vec<String>,
    },
    /// One node whose results get their sizes as it runs.
    Single(Node),
}

impl Work {
    /// Returns the values that must be given to it.
    fn reads(&self) -> Vec<&str> {
        match self {
            Self::Planned { graph, known } => {
                let inputs = graph.inputs.iter().map(|info| &info.name);
                inputs.chain(known).map(String::as_str).collect()
            }
            Self::Single(node) => node.reads(),
        }
    }
}

impl Split {
    /// Splits a sorted graph that holds no composite operators.
    pub fn of(source: &Graph) -> Self {
        let mut graph = source.clone();
        graph.prune();
        // Each plan should see a constant as one, and not as the result of an earlier part.
        for node in std::mem::take(&mut graph.nodes) {
            match (node.constant_value(), node.output(0)) {
                (Some(value), Some(name)) => graph.set_constant(name, value),
                _ => graph.nodes.push(node),
            }
        }
        let mut by_turn: BTreeMap<usize, Vec<&Node>> = BTreeMap::new();
        for (node, turn) in graph.nodes.iter().zip(turns(&graph)) {
            by_turn.entry(turn).or_default().push(node);
        }

        // From the end, so that each part knows which of its values are read later.
        let mut read_later: HashSet<String> =
            graph.outputs.iter().map(|info| info.name.clone()).collect();
        let mut parts = Vec::new();
        for nodes in by_turn.into_values().rev() {
            let works = if is_sized_by_running(nodes[0]) {
                Vec::from_iter(nodes.into_iter().cloned().map(Work::Single))
            } else {
                vec![planned(&graph, &nodes, &read_later)]
            };
            for work in works.into_iter().rev() {
                let mut last_reads: HashSet<String> =
                    work.reads().into_iter().map(str::to_owned).collect();
                last_reads.retain(|name| read_later.insert(name.clone()));
                parts.push(Part { work, last_reads });
            }
        }
        parts.reverse();
        Self {
            constants: graph.initializers,
            parts,
        }
    }
}

/// Returns the turn in which each node runs: an even one if it is planned, and otherwise an odd one.
///
/// Each node runs as late as it can. So a weight is quantized in the part of its layer, and all that
/// decides no size shares the last part with the backward pass, where the two can be fused.
fn turns(graph: &Graph) -> Vec<usize> {
    let foldable = foldable_values(graph);
    let parity = |node: &Node| usize::from(is_sized_by_running(node));
    // No node goes more than two turns before its reader, so this leaves room for all.
    let last_turn = 2 * graph.nodes.len() + 2;
    let mut due: HashMap<&str, usize> = HashMap::new();
    let mut turns = vec![0; graph.nodes.len()];
    for (node, turn) in graph.nodes.iter().zip(&mut turns).rev() {
        let deadlines = node
            .outputs
            .iter()
            .filter_map(|name| due.get(name.as_str()));
        let latest = deadlines.min().copied().unwrap_or(last_turn + 1);
        *turn = latest - (latest + parity(node)) % 2;
        let deciding = sizing_inputs(node).filter(|name| !foldable.contains(name));
        let before = deciding.map(|name| (name, *turn - 1));
        let by_then = node.reads().into_iter().map(|name| (name, *turn));
        for (name, deadline) in before.chain(by_then) {
            let earliest = due.entry(name).or_insert(deadline);
            *earliest = deadline.min(*earliest);
        }
    }

    // A shape is taken where its tensor is made, which then need not leave that part.
    let mut made_in: HashMap<&str, usize> = HashMap::new();
    for (node, turn) in graph.nodes.iter().zip(&mut turns) {
        if reads_only_shape(node)
            && let Some(&earlier) = node.input(0).and_then(|name| made_in.get(name))
        {
            *turn = earlier;
        }
        if !is_sized_by_running(node) {
            made_in.extend(node.outputs.iter().map(|name| (name.as_str(), *turn)));
        }
    }
    turns
}

/// Makes a part of some of a graph's nodes.
fn planned(whole: &Graph, nodes: &[&Node], read_later: &HashSet<String>) -> Work {
    let mut needs_elements: HashSet<&str> = HashSet::new();
    for node in nodes.iter().rev() {
        let is_needed = |name: &String| needs_elements.contains(name.as_str());
        if node.outputs.iter().any(is_needed) && !reads_only_shape(node) {
            needs_elements.extend(node.reads());
        }
        needs_elements.extend(sizing_inputs(node));
    }

    let made: IndexSet<&str> = nodes
        .iter()
        .flat_map(|node| &node.outputs)
        .map(String::as_str)
        .collect();
    let read: IndexSet<&str> = nodes.iter().flat_map(|node| node.reads()).collect();
    let mut graph = Graph {
        nodes: nodes.iter().copied().cloned().collect(),
        ..Graph::default()
    };
    let mut known = Vec::new();
    for &name in read.difference(&made) {
        if let Some(value) = whole.constant(name) {
            graph.set_constant(name, value.clone());
        } else if needs_elements.contains(name) {
            known.push(name.to_owned());
        } else {
            graph.inputs.push(ValueInfo::untyped(name));
        }
    }
    let outputs = made.into_iter().filter(|name| read_later.contains(*name));
    graph.outputs.extend(outputs.map(ValueInfo::untyped));
    Work::Planned { graph, known }
}

#[cfg(test)]
mod tests {
    use qat_graph::{Builder, DType};

    use super::*;

    /// Describes each part of a graph with the inputs `x` and `w`: its operators, and in brackets
    /// how many values it must know.
    fn parts(build: impl Fn(&Builder) -> String) -> Vec<String> {
        let b = Builder::default();
        let info = |name: &str| ValueInfo::fixed(name, DType::Float32, &[]);
        let graph = Graph {
            inputs: vec![info("x"), info("w")],
            outputs: vec![info(&build(&b))],
            nodes: b.take_nodes(),
            ..Graph::default()
        };
        let describe = |part: Part| match part.work {
            Work::Single(node) => node.kind(),
            Work::Planned { graph, known } => {
                let kinds: Vec<String> = graph.nodes.iter().map(Node::kind).collect();
                format!("{} [{}]", kinds.join(" "), known.len())
            }
        };
        Split::of(&graph).parts.into_iter().map(describe).collect()
    }

    #[test]
    fn what_decides_no_size_runs_in_the_last_part() {
        let parts = parts(|b| {
            let weight = b.op("Neg", &["w"]);
            let rows = b.op("NonZero", &[&b.op("Relu", &["x"])]);
            b.mul(&b.gather("x", &rows, 0), &weight)
        });
        assert_eq!(parts, ["Relu [0]", "NonZero", "Neg Gather Mul [0]"]);
    }

    #[test]
    fn a_later_part_knows_the_sizes_that_an_earlier_one_computes() {
        let parts = parts(|b| {
            let positive = b.op("Relu", &["x"]);
            let filled = b.zeros(&b.cast(&positive, DType::Int64));
            b.reshape(&filled, &b.shape(&positive))
        });
        assert_eq!(
            parts,
            ["Relu Cast Shape [0]", "ConstantOfShape Reshape [2]"]
        );
    }
}
