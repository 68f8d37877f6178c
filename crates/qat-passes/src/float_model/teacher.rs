//! Runs the float model beside another, in one graph.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use qat_graph::{Builder, Graph, Names, Node};

use super::PREFIX;
use crate::analysis::WorkingGraph;

/// The operator by which one model takes a value from another.
const COPY: &str = "qat.StopGradient";

/// The float model within another graph.
pub struct Teacher {
    /// The name in that graph of each of the float model's values, by its own name.
    values: HashMap<String, String>,
    /// The names in that graph of the float model's outputs.
    outputs: Vec<String>,
}

impl Teacher {
    /// Adds the float model to a graph. It takes its choices and its noise from the graph's values of
    /// the same names, so that the results of both line up, and the graph's own stay what they are.
    pub fn attach(graph: &mut Graph, float: &WorkingGraph) -> Result<Self> {
        let mut shared = float.shared_values();
        let own: HashSet<&str> = graph.defined_names().collect();
        shared.retain(|name| own.contains(name));
        let teacher = Self::beside(graph, float.graph)?;
        let leaders = shared.iter().map(|&name| (&*teacher.values[name], name));
        follow(graph, &leaders.collect());
        Ok(teacher)
    }

    /// Adds the float model's nodes and constants to a graph, so that they read the same inputs.
    /// Inputs are matched by name, or else by position.
    fn beside(graph: &mut Graph, float: &Graph) -> Result<Self> {
        let mut values = HashMap::new();
        let has_as_many_inputs = graph.inputs.len() == float.inputs.len();
        for (position, input) in float.inputs.iter().enumerate() {
            let by_name = graph.inputs.iter().find(|info| info.name == input.name);
            let by_position = has_as_many_inputs.then(|| &graph.inputs[position]);
            let Some(own) = by_name
                .or(by_position)
                .filter(|own| own.dtype == input.dtype)
            else {
                bail!(
                    "the float model's input '{}' is no input of the quantized model, \
                     or has another type",
                    input.name
                );
            };
            values.insert(input.name.clone(), own.name.clone());
        }
        let mut names = Names::of(graph);
        for name in float.defined_names() {
            values
                .entry(name.to_owned())
                .or_insert_with(|| names.fresh(&format!("{PREFIX}{name}")));
        }

        let mut float = float.clone();
        float.rename_values(&|name| values.get(name).cloned());
        for mut node in float.nodes {
            // The quantized model's nodes are likely to have the same names.
            node.name.clear();
            graph.nodes.push(node);
        }
        graph.initializers.extend(float.initializers);
        Ok(Self {
            values,
            outputs: float.outputs.into_iter().map(|info| info.name).collect(),
        })
    }

    /// Returns the name in the graph of the float model's value of this name.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Like [`Teacher::value`], for the float model's outputs only.
    pub fn output(&self, name: &str) -> Option<&str> {
        self.value(name)
            .filter(|own| self.outputs.iter().any(|output| output == own))
    }

    /// Returns the name in the graph of the float model's output at this position.
    pub fn output_at(&self, position: usize) -> Option<&str> {
        self.outputs.get(position).map(String::as_str)
    }
}

/// Returns a changed copy of the float graph that makes these choices as the float graph does.
pub fn following(changed: &Graph, float: &Graph, choices: &[&str]) -> Result<Graph> {
    let mut graph = changed.clone();
    if !choices.is_empty() {
        let teacher = Teacher::beside(&mut graph, float)?;
        let leaders = choices.iter().map(|&name| (name, &*teacher.values[name]));
        follow(&mut graph, &leaders.collect());
        graph.sort()?;
    }
    Ok(graph)
}

/// Returns the values of a model that its [attached](Teacher::attach) teacher reads.
pub fn followed_values(graph: &Graph) -> HashSet<&str> {
    let is_teachers = |name: &str| name.starts_with(PREFIX);
    let is_input = |name: &str| graph.inputs.iter().any(|info| info.name == name);
    let copies = (graph.nodes.iter()).filter(|node| node.is(COPY) && is_teachers(&node.outputs[0]));
    copies
        .map(|node| node.inputs[0].as_str())
        .filter(|name| !is_teachers(name) && !is_input(name))
        .collect()
}

/// Makes each of some values a copy of its leader.
fn follow(graph: &mut Graph, leaders: &HashMap<&str, &str>) {
    if leaders.is_empty() {
        return;
    }
    let b = Builder::beside(graph);
    for mut node in std::mem::take(&mut graph.nodes) {
        let mut copies = Vec::new();
        for output in &mut node.outputs {
            if let Some(leader) = leaders.get(output.as_str()) {
                copies.push(Node::new(COPY, &[leader], &[output]));
                *output = b.fresh(output);
            }
        }
        // The greatest values are those at the leader's indices.
        if let ("TopK", [indices], Some(best)) = (&*node.op_type, &copies[..], node.output(0)) {
            let inputs = [&*node.inputs[0], &indices.outputs[0]];
            let axis = node.int("axis").unwrap_or(-1);
            copies.push(Node::new("GatherElements", &inputs, &[best]).with("axis", axis));
        } else {
            graph.nodes.push(node);
        }
        graph.nodes.extend(copies);
    }
}
