//! Collects local edits to a QDQ model and applies them, in its subgraphs too.

use std::collections::{HashMap, HashSet};

use qat_graph::{Graph, Model, Names, Node, Tensor};
use qat_targets::{Reader, Target};

/// Returns a barrier: a Sum of this one input. It changes no value, but onnxruntime's optimizer
/// does not look through it.
pub fn barrier(input: &str, names: &mut Names) -> Node {
    let copy = names.fresh(&format!("{input}_copy"));
    Node {
        name: names.fresh(&format!("{input}_Sum")),
        ..Node::new("Sum", &[input], &[&copy])
    }
}

/// The edits that have been asked for so far.
pub struct ModelPatch {
    /// The source of names that the model does not have yet.
    pub names: Names,
    /// For the graph at hand: by a node's first output, the nodes that take its place. The last one
    /// makes that output.
    replacements: HashMap<String, Vec<Node>>,
    /// New constants, and new values for old ones. All belong to the main graph.
    constants: Vec<(String, Tensor)>,
    /// The values whose declared types no longer hold.
    retyped: HashSet<String>,
    has_changed: bool,
}

/// Lets `edit` look at each graph of a model without functions, and applies what it asks for.
/// Returns `None` if it asks for no change.
pub fn patched(
    model: &Model,
    target: Target,
    mut edit: impl FnMut(&Reader, &mut ModelPatch),
) -> Option<Model> {
    let mut patch = ModelPatch {
        names: Names::of(&model.graph),
        replacements: HashMap::new(),
        constants: Vec::new(),
        retyped: HashSet::new(),
        has_changed: false,
    };
    let mut graph = patch.edit_graph(&Reader::new(model, target), &mut edit);
    if !patch.has_changed {
        return None;
    }
    for (name, tensor) in patch.constants {
        match graph.initializers.get_mut(&name) {
            Some(stored) => stored.tensor = tensor,
            None => graph.set_constant(&name, tensor),
        }
    }
    // A constant may have a new type, and may be declared as an input or a value too.
    for info in graph.inputs.iter_mut().chain(&mut graph.value_infos) {
        if let Some(stored) = graph.initializers.get(&info.name) {
            info.dtype = Some(stored.tensor.dtype());
        }
    }
    graph.prune();
    graph.drop_stale_declarations(&model.graph);
    Some(Model {
        graph,
        ..model.clone()
    })
}

impl ModelPatch {
    /// Returns the reader's graph with the nodes that `edit` asks for, in it and in its subgraphs.
    fn edit_graph(&mut self, reader: &Reader, edit: &mut impl FnMut(&Reader, &mut Self)) -> Graph {
        edit(reader, self);
        let mut replacements = std::mem::take(&mut self.replacements);
        let is_edited = !replacements.is_empty();
        let source = reader.use_def.graph;
        let mut graph = Graph {
            nodes: Vec::new(),
            ..source.clone()
        };
        graph
            .value_infos
            .retain(|info| !self.retyped.contains(&info.name));
        for old in &source.nodes {
            let replacement = old.output(0).and_then(|name| replacements.remove(name));
            for mut node in replacement.unwrap_or_else(|| vec![old.clone()]) {
                for (subgraph, old_subgraph) in node.subgraphs_mut().zip(old.subgraphs()) {
                    *subgraph = self.edit_graph(&reader.within(old_subgraph), edit);
                }
                graph.nodes.push(node);
            }
        }
        // The main graph is tidied once it has its new constants.
        if is_edited && reader.outer.is_some() {
            graph.prune();
            graph.drop_stale_declarations(source);
        }
        graph
    }

    /// Puts these nodes in the place of one, which must have an output.
    pub fn replace(&mut self, node: &Node, nodes: Vec<Node>) {
        self.has_changed = true;
        self.replacements.insert(node.outputs[0].clone(), nodes);
    }

    /// Returns the nodes that stand in the place of this one, to change them further.
    fn replacement(&mut self, node: &Node) -> &mut Vec<Node> {
        self.has_changed = true;
        self.replacements
            .entry(node.outputs[0].clone())
            .or_insert_with(|| vec![node.clone()])
    }

    /// Changes a node, on top of any earlier edit.
    pub fn edit(&mut self, node: &Node, change: impl FnOnce(&mut Node)) {
        if let Some(last) = self.replacement(node).last_mut() {
            change(last);
        }
    }

    /// Makes a node read another value at this position.
    pub fn rewire(&mut self, node: &Node, index: usize, name: &str) {
        self.edit(node, |node| node.inputs[index] = name.into());
    }

    /// Adds `producer` ahead of a node, and makes that node read its output at this position.
    pub fn feed(&mut self, node: &Node, index: usize, producer: Node) {
        self.rewire(node, index, &producer.outputs[0]);
        self.replacement(node).insert(0, producer);
    }

    /// Puts a barrier before the input of a node at this position.
    pub fn add_barrier(&mut self, node: &Node, index: usize) {
        let barrier = barrier(&node.inputs[index], &mut self.names);
        self.feed(node, index, barrier);
    }

    /// Drops what the graph declares of a value whose type has changed.
    pub fn forget_type(&mut self, name: &str) {
        self.retyped.insert(name.into());
    }

    /// Gives an initializer of the main graph a new value.
    pub fn set_constant(&mut self, name: &str, tensor: Tensor) {
        self.has_changed = true;
        self.constants.push((name.into(), tensor));
    }

    /// Adds a constant under a fresh name that starts with `stem`, and returns that name.
    pub fn add_constant(&mut self, stem: &str, tensor: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.set_constant(&name, tensor);
        name
    }

    /// Stores the successor of a constant, and returns its name. That is the old name, if the old
    /// constant is an initializer of the main graph that is read only once.
    pub fn supersede(&mut self, reader: &Reader, old: &str, tensor: Tensor) -> String {
        let is_initializer = reader.outer.is_none() && reader.use_def.graph.constant(old).is_some();
        if is_initializer && reader.read_counts.get(old) == Some(&1) {
            self.set_constant(old, tensor);
            old.into()
        } else {
            self.add_constant(old, tensor)
        }
    }
}
