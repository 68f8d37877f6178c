//! The user's graph as placement sees it: an If that is settled gives way to the branch that it takes.

use std::collections::{HashMap, HashSet};

use qat_graph::{AttributeValue, DType, Graph, Names, Node, ValueInfo};

use crate::layers::is_layer;

/// Stands between a branch's output and the If's.
pub const BRIDGE: &str = "qat.BranchOutput";

pub struct View {
    /// Its outputs are all values that must keep their names.
    pub graph: Graph,
    /// For each If that gave way, by its first output, the attribute of its branch.
    pub branches: HashMap<String, &'static str>,
}

impl View {
    /// `conditions` has the value for each If by its first output, and `ends` the values that a loss may read.
    pub fn new(source: &Graph, conditions: &HashMap<String, bool>, ends: &[&str]) -> Self {
        let mut view = Self { graph: Graph { nodes: Vec::new(), ..source.clone() }, branches: HashMap::new() };
        view.add(source, conditions, &mut source.defined_names().collect());
        let own: Vec<&str> = ends.iter().copied().filter(|name| !source.output_names().contains(name)).collect();
        view.pin(own);
        view
    }

    fn pin<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        self.graph.outputs.extend(names.into_iter().map(|name| ValueInfo::new(name, DType::Float32, [])));
    }

    fn add<'a>(&mut self, graph: &'a Graph, conditions: &HashMap<String, bool>, defined: &mut HashSet<&'a str>) {
        for node in &graph.nodes {
            let condition = node.output(0).filter(|_| node.is("If")).and_then(|name| conditions.get(name));
            let attribute = condition.map(|&holds| if holds { "then_branch" } else { "else_branch" });
            let Some((attribute, AttributeValue::Graph(branch))) =
                attribute.and_then(|name| Some((name, node.attribute(name)?)))
            else {
                self.graph.nodes.push(node.clone());
                continue;
            };
            // The working graph has renamed what an earlier branch also defines.
            let clashes = branch.defined_names().filter(|name| !defined.insert(name)).count();
            if clashes > 0 || !has_layers(node) {
                self.graph.nodes.push(node.clone());
                continue;
            }
            self.branches.insert(node.outputs[0].clone(), attribute);
            self.graph.initializers.extend(branch.initializers.clone());
            self.add(branch, conditions, defined);
            let mut others = node.clone();
            others.remove_attribute(attribute);
            self.pin(others.reads().into_iter().chain(branch.output_names()));
            let pairs = branch.output_names().into_iter().zip(&node.outputs);
            self.graph.nodes.extend(pairs.map(|(inner, outer)| Node::new(BRIDGE, &[inner], &[outer])));
        }
    }
}

/// In its subgraphs.
pub fn has_layers(node: &Node) -> bool {
    node.subgraphs().flat_map(Graph::with_nested).any(|graph| graph.nodes.iter().any(is_layer))
}

/// A branch may use a name that its If or a later node defines again, as Optimum's merged decoders do with `logits`.
/// Placement sees a branch and the graph around it as one, so there each value needs a name of its own.
pub fn rename_clashes(graph: &mut Graph) {
    let mut names = Names::of(graph);
    let mut taken: HashSet<String> = graph.defined_names().map(str::to_owned).collect();
    for node in graph.nodes.iter_mut().filter(|node| node.is("If") && has_layers(node)) {
        for branch in node.subgraphs_mut() {
            let clashing = branch.defined_names().filter(|name| taken.contains(*name));
            let renamed: HashMap<String, String> = clashing.map(|name| (name.into(), names.fresh(name))).collect();
            branch.rename_values(&|name| renamed.get(name).cloned());
        }
        taken.extend(node.subgraphs().flat_map(Graph::defined_names).map(str::to_owned));
    }
}
