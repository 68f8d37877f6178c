//! Turns each region of a flat graph into a branch of an If, or into the body of a Loop.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use qat_graph::Dim::Unknown;
use qat_graph::operators::region::{CARRY, ENTER};
use qat_graph::operators::tape;
use qat_graph::{Builder, Facts, Graph, MERGE, Node, Tensor, ValueInfo};

use super::{LoopParts, Scanned, State, if_node, record_in_branch, returned};

/// Returns a sorted graph with If and Loop in place of its regions. `facts` are those of its values.
///
/// A value of a region may be read from outside, as calibration does. It is then all that the value
/// has been in the run, [joined](tape::joined), and is empty if the region did not run.
pub fn nest(mut graph: Graph, mut facts: Facts) -> Result<Graph> {
    let first_end = |graph: &Graph| {
        let mut nodes = graph.nodes.iter();
        nodes.position(|node| !node.closed_regions().is_empty())
    };
    if first_end(&graph).is_none() {
        return Ok(graph);
    }
    let b = Builder::beside(&graph);
    // An inner region ends before the one around it.
    while let Some(position) = first_end(&graph) {
        let end = graph.nodes.remove(position);
        b.enter(end.output(0).unwrap_or_default());
        let mut regions = Vec::new();
        for token in end.closed_regions() {
            regions.push(Region::take(&mut graph, token, &end, &mut facts, &b)?);
        }
        let joins = if end.is(MERGE) {
            write_if(&end, regions, &facts, &b)
        } else {
            write_loop(&end, regions.remove(0), &facts, &b)
        };
        graph.nodes.extend(b.take_nodes());
        for join in &joins {
            let entry = &facts[&join.outputs[0]];
            facts.insert(&join.outputs[0], tape::joined_fact(entry));
        }
        graph.nodes.extend(joins);
        graph.sort()?;
    }
    graph.prune();
    Ok(graph)
}

/// Returns the values of a sorted graph that lie inside its regions.
pub fn values_in_regions(graph: &Graph) -> impl Iterator<Item = &str> {
    let mut is_inside = vec![false; graph.nodes.len()];
    for end in &graph.nodes {
        for token in end.closed_regions() {
            for (is_inside, is_member) in is_inside.iter_mut().zip(members(graph, token, end)) {
                *is_inside |= is_member;
            }
        }
    }
    let nodes = graph
        .nodes
        .iter()
        .zip(is_inside)
        .filter(|(_, is_inside)| *is_inside);
    let names = nodes.flat_map(|(node, _)| &node.outputs);
    names.map(String::as_str).filter(|name| !name.is_empty())
}

/// The nodes of one region, taken out of their graph.
struct Region {
    /// The node that makes its token.
    start: Node,
    /// Its other nodes.
    nodes: Vec<Node>,
    /// Its name for each value that is read from outside, by the name that the value has there.
    inner_names: Vec<(String, String)>,
}

impl Region {
    /// Takes the nodes between a token and the `end` of its region, which is no longer in the graph.
    fn take(
        graph: &mut Graph,
        token: &str,
        end: &Node,
        facts: &mut Facts,
        b: &Builder,
    ) -> Result<Self> {
        let is_inside = members(graph, token, end);
        let mut nodes = Vec::new();
        for (node, is_inside) in std::mem::take(&mut graph.nodes).into_iter().zip(is_inside) {
            if is_inside {
                nodes.push(node);
            } else {
                graph.nodes.push(node);
            }
        }
        let read_outside = graph.read_counts();
        let mut inner_names = Vec::new();
        for name in nodes.iter().flat_map(|node| &node.outputs) {
            if read_outside.contains_key(name.as_str()) {
                let inner = b.fresh(name);
                facts.insert(&inner, facts[name].clone());
                inner_names.push((name.clone(), inner));
            }
        }
        let renamed: HashMap<String, String> = inner_names.iter().cloned().collect();
        for node in &mut nodes {
            node.rename_values(&|name| renamed.get(name).cloned());
            if node.is(ENTER) && node.inputs[1] == *renamed.get(token).map_or(token, String::as_str)
            {
                *node = Node::new("Identity", &[&node.inputs[0]], &[&node.outputs[0]]);
            }
        }
        let mut nodes = nodes.into_iter();
        let start = nodes
            .next()
            .with_context(|| format!("nothing makes the token '{token}'"))?;
        // The token says no more than that the region runs.
        let runs = Tensor::from_integers(facts[token].dtype, &[], vec![1]);
        let token = Node::new("Constant", &[], &[&start.outputs[0]]).with("value", runs);
        Ok(Self {
            start,
            nodes: [token].into_iter().chain(nodes).collect(),
            inner_names,
        })
    }

    /// Writes a copy of a value for the region to return.
    fn returned(&mut self, value: &str, facts: &Facts, b: &Builder) -> ValueInfo {
        let renamed = self.inner_names.iter().find(|(outer, _)| outer == value);
        let value = renamed.map_or(value, |(_, inner)| inner);
        let (info, nodes) = b.apart(|| returned(b, value, &facts[value]));
        self.nodes.extend(nodes);
        info
    }
}

/// Says for each node whether it belongs to the region of this token.
fn members(graph: &Graph, token: &str, end: &Node) -> Vec<bool> {
    let mut before_end: HashSet<&str> = end.reads().into_iter().collect();
    let mut feeds_end = vec![false; graph.nodes.len()];
    for (node, feeds_end) in graph.nodes.iter().zip(&mut feeds_end).rev() {
        if node
            .outputs
            .iter()
            .any(|name| before_end.contains(name.as_str()))
        {
            *feeds_end = true;
            before_end.extend(node.reads());
        }
    }
    let mut inside: HashSet<&str> = HashSet::new();
    let mut is_member = Vec::new();
    for (node, feeds_end) in graph.nodes.iter().zip(feeds_end) {
        let may_belong = feeds_end || node.is_any(&[ENTER, CARRY, tape::JOIN]);
        let belongs = node.output(0) == Some(token)
            || (may_belong && node.reads().iter().any(|name| inside.contains(name)));
        if belongs {
            inside.extend(node.outputs.iter().map(String::as_str));
        }
        is_member.push(belongs);
    }
    is_member
}

/// Writes the If that a Merge ends. Returns the nodes that join the values which are read outside.
fn write_if(end: &Node, mut regions: Vec<Region>, facts: &Facts, b: &Builder) -> Vec<Node> {
    let condition = regions[0].start.inputs[0].clone();
    let mut branches: [Graph; 2] = Default::default();
    let results = end.inputs[2..].chunks(end.outputs.len());
    for ((region, branch), results) in regions.iter_mut().zip(&mut branches).zip(results) {
        branch.outputs = Vec::from_iter(results.iter().map(|name| region.returned(name, facts, b)));
        branch.nodes = std::mem::take(&mut region.nodes);
    }
    let mut outputs = end.outputs.clone();
    let mut joins = Vec::new();
    for (side, region) in regions.iter().enumerate() {
        for (outer, inner) in &region.inner_names {
            let tape = record_in_branch(&mut branches, side, inner, &facts[inner], b);
            joins.push(tape::join_node(&tape, &facts[inner], outer));
            outputs.push(tape);
        }
    }
    b.push(Node {
        name: end.name.clone(),
        ..if_node(&condition, branches, outputs)
    });
    joins
}

/// Writes the Loop that a LoopEnd ends, and returns what [`write_if`] does.
fn write_loop(end: &Node, mut region: Region, facts: &Facts, b: &Builder) -> Vec<Node> {
    let start = region.start.clone();
    let mut parts = LoopParts::new(b, start.input(0).unwrap_or_default(), &start.outputs[1]);
    parts.condition = start.input(1).unwrap_or_default().into();
    parts.body.outputs = vec![region.returned(&end.inputs[1], facts, b)];

    let state_count = end.int("states").unwrap_or(0) as usize;
    let (initial, results) = end.inputs[2..].split_at(state_count);
    for (index, (result, output)) in results.iter().zip(&end.outputs).enumerate() {
        let given = region.returned(result, facts, b);
        if index >= state_count {
            parts.scanned.push(Scanned {
                row: given,
                stack: output.clone(),
            });
            continue;
        }
        let is_carry = |node: &Node| node.is(CARRY) && node.int("index") == Some(index as i64);
        let current = match region.nodes.iter().position(is_carry) {
            Some(position) => region.nodes.remove(position).outputs.remove(0),
            None => b.fresh("unread"),
        };
        // Declared sizes would have to hold before and after each iteration.
        let fact = &facts[output];
        let fact = fact.with_shape(vec![Unknown; fact.rank()]);
        parts.states.push(State {
            initial: initial[index].clone(),
            current: fact.to_info(&current),
            next: fact.to_info(&given.name),
            last: output.clone(),
        });
    }
    parts.body.nodes = region.nodes;
    let mut joins = Vec::new();
    for (outer, inner) in &region.inner_names {
        let tape = parts.record(b, inner, &facts[inner]);
        joins.push(tape::join_node(&tape, &facts[inner], outer));
    }
    b.push(Node {
        name: end.name.clone(),
        ..parts.into_node()
    });
    joins
}
