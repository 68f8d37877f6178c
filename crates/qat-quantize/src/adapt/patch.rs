//! Local edits to a QDQ model, in its subgraphs too.

use std::collections::{HashMap, HashSet};

use qat_graph::{Graph, Model, Names, Node, Tensor};

use crate::Target;
use qat_targets::Reader;

/// Returns a Sum of this one input. It changes nothing, but onnxruntime's optimizer does not look through it.
pub fn barrier(input: &str, names: &mut Names) -> Node {
    let copy = names.fresh(&format!("{input}_copy"));
    Node { name: names.fresh(&format!("{input}_Sum")), ..Node::new("Sum", &[input], &[&copy]) }
}

/// The edits that were asked for so far.
pub struct Patch {
    pub names: Names,
    /// For the graph at hand: by a node's first output, the nodes that take its place. The last one makes that output.
    nodes: HashMap<String, Vec<Node>>,
    /// New constants and new values, all of the main graph.
    constants: Vec<(String, Tensor)>,
    retyped: HashSet<String>,
    has_changed: bool,
}

/// Lets `edit` look at each graph of a model without functions. Returns `None` if it asked for no change.
pub fn patched(model: &Model, target: Target, mut edit: impl FnMut(&Reader, &mut Patch)) -> Option<Model> {
    let names = Names::of(&model.graph);
    let mut patch =
        Patch { names, nodes: HashMap::new(), constants: Vec::new(), retyped: HashSet::new(), has_changed: false };
    let mut graph = patch.apply(&Reader::new(model, target), &mut edit);
    if !patch.has_changed {
        return None;
    }
    for (name, tensor) in patch.constants {
        match graph.initializers.get_mut(&name) {
            Some(stored) => stored.tensor = tensor,
            None => graph.set_constant(&name, tensor),
        }
    }
    for info in graph.inputs.iter_mut().chain(&mut graph.value_infos) {
        info.dtype = graph.initializers.get(&info.name).map(|stored| stored.tensor.dtype()).or(info.dtype);
    }
    graph.prune();
    graph.drop_stale_declarations(&model.graph);
    Some(Model { graph, ..model.clone() })
}

impl Patch {
    fn apply(&mut self, reader: &Reader, edit: &mut impl FnMut(&Reader, &mut Self)) -> Graph {
        edit(reader, self);
        let mut replaced = std::mem::take(&mut self.nodes);
        let source = reader.links.graph;
        let is_edited = !replaced.is_empty();
        let mut graph = Graph { nodes: Vec::new(), ..source.clone() };
        graph.value_infos.retain(|info| !self.retyped.contains(&info.name));
        for old in &source.nodes {
            let own = old.output(0).and_then(|name| replaced.remove(name));
            for mut node in own.unwrap_or_else(|| vec![old.clone()]) {
                for (inner, old_inner) in node.subgraphs_mut().zip(old.subgraphs()) {
                    *inner = self.apply(&reader.within(old_inner), edit);
                }
                graph.nodes.push(node);
            }
        }
        if is_edited && reader.outer.is_some() {
            graph.prune();
            graph.drop_stale_declarations(source);
        }
        graph
    }

    /// Puts these nodes in the place of one, which must have an output.
    pub fn replace(&mut self, node: &Node, nodes: Vec<Node>) {
        self.has_changed = true;
        self.nodes.insert(node.outputs[0].clone(), nodes);
    }

    /// Changes a node, on top of any earlier edit, and puts `before` ahead of it.
    pub fn edit(&mut self, node: &Node, before: Option<Node>, change: impl FnOnce(&mut Node)) {
        let mut nodes = self.nodes.remove(&node.outputs[0]).unwrap_or_else(|| vec![node.clone()]);
        if let Some(last) = nodes.last_mut() {
            change(last);
        }
        self.replace(node, before.into_iter().chain(nodes).collect());
    }

    /// Makes a node read `name`, which `maker` makes just before it, if there is one.
    pub fn rewire(&mut self, node: &Node, index: usize, name: &str, maker: Option<Node>) {
        self.edit(node, maker, |node| node.inputs[index] = name.into());
    }

    /// Drops what the graph declares of a value whose type has changed.
    pub fn forget_type(&mut self, name: &str) {
        self.retyped.insert(name.into());
    }

    /// Puts a barrier before an input of a node.
    pub fn add_barrier(&mut self, node: &Node, index: usize) {
        let barrier = barrier(&node.inputs[index], &mut self.names);
        self.rewire(node, index, &barrier.outputs[0].clone(), Some(barrier));
    }

    /// Gives an initializer of the main graph a new value.
    pub fn set_constant(&mut self, name: &str, tensor: Tensor) {
        self.has_changed = true;
        self.constants.push((name.into(), tensor));
    }

    /// Adds a constant, and returns its name.
    pub fn add_constant(&mut self, stem: &str, tensor: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.set_constant(&name, tensor);
        name
    }

    /// Stores the successor of a constant, under the same name if only one node reads that. Returns the name.
    pub fn supersede(&mut self, reader: &Reader, old: &str, tensor: Tensor) -> String {
        let is_stored = reader.outer.is_none() && reader.links.graph.constant(old).is_some();
        if !is_stored || reader.read_counts.get(old) != Some(&1) {
            return self.add_constant(old, tensor);
        }
        self.set_constant(old, tensor);
        old.into()
    }
}
