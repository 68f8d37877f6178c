//! The user's graph as placement sees it. An If whose condition is known gives way to the branch
//! that it takes, so that the layers in that branch can be quantized.

use std::collections::{HashMap, HashSet};

use qat_graph::{AttributeValue, DType, Graph, Node, ValueInfo};
use qat_targets::layers::is_layer;

/// The operator that stands between an output of an inlined branch and that of its If.
pub const BRANCH_OUTPUT: &str = "qat.BranchOutput";

/// A graph with the taken branches in place of their If nodes.
pub struct InlinedGraph {
    /// The graph. Its outputs are all values that must keep their names.
    pub graph: Graph,
    /// For each If that was replaced, by its first output, the attribute that holds its branch.
    pub taken_branches: HashMap<String, &'static str>,
}

impl InlinedGraph {
    /// Inlines the taken branches that have layers.
    ///
    /// `conditions` has the condition of each If by its first output. `ends` are the values that a
    /// loss may read.
    pub fn new(source: &Graph, conditions: &HashMap<String, bool>, ends: &[&str]) -> Self {
        let graph = Graph {
            nodes: Vec::new(),
            ..source.clone()
        };
        let mut inlined = Self {
            graph,
            taken_branches: HashMap::new(),
        };
        inlined.add_nodes(source, conditions, &mut source.defined_names().collect());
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

    /// Appends the nodes of a graph or branch. `defined` collects the names that are in use.
    fn add_nodes<'a>(
        &mut self,
        graph: &'a Graph,
        conditions: &HashMap<String, bool>,
        defined: &mut HashSet<&'a str>,
    ) {
        for node in &graph.nodes {
            let Some((attribute, branch)) = taken_branch(node, conditions) else {
                self.graph.nodes.push(node.clone());
                continue;
            };
            // The working graph has renamed what an earlier branch also defines, so such a value
            // could not be measured under its own name.
            let mut has_clash = false;
            for name in branch.defined_names() {
                has_clash |= !defined.insert(name);
            }
            if has_clash || !has_nested_layers(node) {
                self.graph.nodes.push(node.clone());
                continue;
            }
            self.taken_branches
                .insert(node.outputs[0].clone(), attribute);
            self.graph.initializers.extend(branch.initializers.clone());
            self.add_nodes(branch, conditions, defined);

            let mut without_branch = node.clone();
            without_branch.remove_attribute(attribute);
            self.keep_names(without_branch.reads());
            self.keep_names(branch.output_names());
            for (inner, outer) in branch.output_names().into_iter().zip(&node.outputs) {
                self.graph
                    .nodes
                    .push(Node::new(BRANCH_OUTPUT, &[inner], &[outer]));
            }
        }
    }
}

/// Returns the name of the attribute and the branch that a node takes, if it is an If whose
/// condition is known.
fn taken_branch<'a>(
    node: &'a Node,
    conditions: &HashMap<String, bool>,
) -> Option<(&'static str, &'a Graph)> {
    if !node.is("If") {
        return None;
    }
    let attribute = if *conditions.get(node.output(0)?)? {
        "then_branch"
    } else {
        "else_branch"
    };
    match node.attribute(attribute)? {
        AttributeValue::Graph(branch) => Some((attribute, branch)),
        _ => None,
    }
}

/// Whether any subgraph of the node has a layer, at any depth.
pub fn has_nested_layers(node: &Node) -> bool {
    node.subgraphs()
        .flat_map(Graph::with_nested)
        .any(|graph| graph.nodes.iter().any(is_layer))
}
