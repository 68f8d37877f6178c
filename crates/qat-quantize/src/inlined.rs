//! The user's graph as placement sees it. Control flow gives way to the subgraphs that run, so that
//! the layers in them can be quantized.

use std::collections::{HashMap, HashSet};

use qat_graph::operators::control::BRANCHES;
use qat_graph::{AttributeValue, DType, Facts, Graph, Node, ValueInfo};
use qat_passes::graph_analysis::holds_layers;
use qat_passes::normalize::ControlFlow;

/// The operator that makes each value which crosses into or out of an inlined subgraph. No quantizer
/// is shared across it.
pub const CROSSING: &str = "qat.Crossing";

/// For each node whose subgraphs were inlined, by its first output, the attributes that hold those.
pub type InlinedSubgraphs = HashMap<String, Vec<&'static str>>;

/// A graph with subgraphs in place of their nodes.
pub struct InlinedGraph {
    /// The graph. Its outputs are all values that must keep their names.
    pub graph: Graph,
    /// The subgraphs that were inlined.
    pub subgraphs: InlinedSubgraphs,
}

/// What the analysis and the data tell of a graph's control flow.
#[derive(Clone, Copy)]
pub struct Subgraphs<'a> {
    /// What has become of each node in the working graph.
    pub control: &'a ControlFlow,
    /// The facts of the working graph.
    pub facts: &'a Facts,
    /// The tokens of the regions that ran on no calibration sample.
    pub idle: &'a HashSet<String>,
}

impl Subgraphs<'_> {
    /// Returns those subgraphs of a node that run, each with the name of its attribute.
    fn running<'g>(&self, node: &'g Node) -> Vec<(&'static str, &'g Graph)> {
        let id = node.output(0).unwrap_or_default();
        let mut attributes = Vec::new();
        if let Some(&condition) = self.control.conditions.get(id) {
            attributes.push(BRANCHES[usize::from(!condition)]);
        } else if let Some(tokens) = self.control.tokens.get(id) {
            let all: &[&str] = if node.is("If") { &BRANCHES } else { &["body"] };
            let running = all
                .iter()
                .zip(tokens)
                .filter(|(_, token)| !self.idle.contains(*token));
            attributes.extend(running.map(|(&attribute, _)| attribute));
        }
        let with_graph = |attribute| match node.attribute(attribute)? {
            AttributeValue::Graph(graph) => Some((attribute, &**graph)),
            _ => None,
        };
        attributes.into_iter().filter_map(with_graph).collect()
    }

    /// Returns the activations that a subgraph of this node takes from outside, if it is a region.
    pub fn entering<'g>(&self, node: &Node, subgraph: &'g Graph) -> Vec<&'g str> {
        if !self
            .control
            .tokens
            .contains_key(node.output(0).unwrap_or_default())
        {
            return Vec::new();
        }
        let is_activation = |name: &&str| {
            let fact = self.facts.get(name);
            fact.is_some_and(|fact| fact.dtype.is_float() && fact.value.is_none())
        };
        subgraph
            .captured_names()
            .into_iter()
            .filter(is_activation)
            .collect()
    }
}

impl InlinedGraph {
    /// Inlines the subgraphs that run, of the nodes that have layers. `ends` are the values that a
    /// loss may read.
    pub fn new(source: &Graph, subgraphs: Subgraphs, ends: &[&str]) -> Self {
        let graph = Graph {
            nodes: Vec::new(),
            ..source.clone()
        };
        let mut inlined = Self {
            graph,
            subgraphs: HashMap::new(),
        };
        inlined.add_nodes(
            source,
            &[],
            subgraphs,
            &mut source.defined_names().collect(),
        );
        let outputs = source.output_names();
        inlined.keep_names(ends.iter().copied().filter(|name| !outputs.contains(name)));
        inlined
    }

    /// Makes these values outputs, so that they keep their names.
    fn keep_names<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        self.graph.outputs.extend(
            names
                .into_iter()
                .map(|name| ValueInfo::new(name, DType::Float32, [])),
        );
    }

    /// Appends the nodes of a graph or subgraph, into which the `entering` activations cross.
    /// `defined` collects the names that are in use.
    fn add_nodes<'a>(
        &mut self,
        graph: &'a Graph,
        entering: &[&str],
        subgraphs: Subgraphs,
        defined: &mut HashSet<&'a str>,
    ) {
        for node in &graph.nodes {
            if node.is("Identity") && entering.contains(&node.inputs[0].as_str()) {
                self.add_crossing(&[&node.inputs[0]], &node.outputs[0]);
                continue;
            }
            let running = subgraphs.running(node);
            // The working graph has renamed what an earlier subgraph also defines, so such a value
            // could not be measured under its own name.
            let mut has_clash = false;
            for name in running
                .iter()
                .flat_map(|(_, graph)| HashSet::<&str>::from_iter(graph.defined_names()))
            {
                has_clash |= !defined.insert(name);
            }
            if running.is_empty() || has_clash || !holds_layers(node) {
                self.graph.nodes.push(node.clone());
                continue;
            }

            let mut rest = node.clone();
            for &(attribute, subgraph) in &running {
                rest.remove_attribute(attribute);
                self.graph
                    .initializers
                    .extend(subgraph.initializers.clone());
                for info in &subgraph.inputs {
                    self.add_crossing(&[], &info.name);
                }
                self.add_nodes(
                    subgraph,
                    &subgraphs.entering(node, subgraph),
                    subgraphs,
                    defined,
                );
                self.keep_names(subgraph.output_names());
            }
            self.keep_names(rest.reads());
            // A Loop's body gives its condition first.
            let results = running[0]
                .1
                .output_names()
                .into_iter()
                .skip(node.is("Loop").into());
            for (inner, outer) in results.zip(&node.outputs) {
                self.add_crossing(&[inner], outer);
            }
            let attributes = running.into_iter().map(|(attribute, _)| attribute);
            self.subgraphs
                .insert(node.outputs[0].clone(), attributes.collect());
        }
    }

    fn add_crossing(&mut self, inputs: &[&str], output: &str) {
        self.graph
            .nodes
            .push(Node::new(CROSSING, inputs, &[output]));
    }
}
