//! Collects the changes of equalizing, and applies them to the user's graph.

use std::collections::HashMap;

use qat_graph::{Graph, Names, Node, Tensor};
use qat_passes::constants::replace_constants;

use super::factors::Rescaling;
use super::groups::Group;
use crate::float_graph::FloatGraph;
use crate::linear::LinearLayer;

/// Changes to the constants and the nodes of a graph.
pub struct Rewrite<'a, 'r> {
    float: &'r FloatGraph<'a>,
    pub names: Names,
    changed: HashMap<String, Tensor>,
    added: Vec<(String, Tensor)>,
    /// What becomes of each changed node, by its first output.
    edits: HashMap<String, Edit>,
    /// For each tied layer that is a reader, by its output, the factors that its table has yet to take.
    pub tied_factors: HashMap<String, Vec<f32>>,
}

/// A changed node, with the new nodes around it.
pub struct Edit {
    pub before: Vec<Node>,
    pub node: Node,
    pub after: Vec<Node>,
}

impl<'a, 'r> Rewrite<'a, 'r> {
    pub fn new(float: &'r FloatGraph<'a>) -> Self {
        Self {
            float,
            names: Names::of(float.graph),
            changed: HashMap::new(),
            added: Vec::new(),
            edits: HashMap::new(),
            tied_factors: HashMap::new(),
        }
    }

    /// Returns a constant with the changes so far.
    pub fn constant(&self, name: &str) -> &Tensor {
        let original = || self.float.constant(name);
        self.changed
            .get(name)
            .or_else(original)
            .expect("only constants are changed")
    }

    /// Changes each element of a constant, given its position.
    pub fn update(&mut self, name: &str, change: impl Fn(usize, f32) -> f32) {
        let old = self.constant(name);
        let values = old.to_f32();
        let values = values
            .iter()
            .enumerate()
            .map(|(at, &value)| change(at, value));
        let new = Tensor::from_f32(old.shape(), values.collect());
        self.changed.insert(name.into(), new);
    }

    /// Adds a constant under a fresh name that starts with `stem`, and returns that name.
    pub fn add_constant(&mut self, stem: &str, tensor: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.added.push((name.clone(), tensor));
        name
    }

    /// Names a new node after its output.
    pub fn named(&mut self, node: Node) -> Node {
        Node {
            name: self
                .names
                .fresh(&format!("{}_{}", node.outputs[0], node.op_type)),
            ..node
        }
    }

    /// Returns the changes to a node so far.
    pub fn edit(&mut self, old: &Node) -> &mut Edit {
        self.edits
            .entry(old.outputs[0].clone())
            .or_insert_with(|| Edit {
                before: Vec::new(),
                node: old.clone(),
                after: Vec::new(),
            })
    }

    /// Gives a group's channels their new units, and its readers the weights that undo those.
    pub fn rescale(
        &mut self,
        group: &Group,
        Rescaling {
            factors, offsets, ..
        }: &Rescaling,
    ) {
        if let Some(shift) = &group.shift
            && offsets.iter().any(|&offset| offset != 0.0)
        {
            self.update(shift.lowered, |channel, value| value - offsets[channel]);
            for name in &shift.raised {
                self.update(name, |channel, value| value + offsets[channel]);
            }
            for layer in &group.readers {
                self.add_product_to_bias(layer, offsets);
            }
        }
        if factors.iter().all(|&factor| factor == 1.0) {
            return;
        }
        for layer in &group.readers {
            if self.float.own_constant(layer.weight_name()).is_none() {
                self.tied_factors
                    .insert(layer.output().into(), factors.clone());
                continue;
            }
            let layout = layer.layout;
            let mut weight = self.constant(layer.weight_name()).clone().into_f32();
            layout.for_each(|row, column| {
                weight[layout.position(row, column)] *= factors[layer.input_channel(row, column)];
            });
            let weight = Tensor::from_f32(layer.weight.shape(), weight);
            self.changed.insert(layer.weight_name().into(), weight);
        }
        for source in &group.sources {
            self.update(source.name, |position, value| {
                value / factors[position / source.stride % factors.len()]
            });
        }
        if group.sources.is_empty() {
            self.add_mul_before_readers(group, factors);
        } else if group.readers.is_empty() {
            self.add_mul_after_source(group, factors);
        }
    }

    /// Adds to a layer's bias what its weight makes of an input that is `inputs` everywhere.
    fn add_product_to_bias(&mut self, layer: &LinearLayer, inputs: &[f32]) {
        let weight = self.constant(layer.weight_name()).to_f32();
        let mut sums = vec![0.0; layer.layout.channels];
        layer.layout.for_each(|row, column| {
            sums[row] += f64::from(weight[layer.layout.position(row, column)])
                * f64::from(inputs[layer.input_channel(row, column)]);
        });
        let bias = layer
            .bias
            .expect("only layers with a bias read a shifted value");
        self.update(bias, |row, value| value + sums[row] as f32);
    }

    /// Divides the one value of a group by these factors, on its way to the readers.
    fn add_mul_before_readers(&mut self, group: &Group, factors: &[f32]) {
        let first = group.readers[0];
        let value = first.node.inputs[0].as_str();
        let inverses = first.per_channel(factors.iter().map(|factor| factor.recip()).collect());
        let gains = self.add_constant(&format!("{value}_gains"), inverses);
        let smoothed = self.names.fresh(&format!("{value}_smoothed"));
        let mul = self.named(Node::new("Mul", &[value, &gains], &[&smoothed]));
        // The readers are in the graph's order.
        self.edit(first.node).before.push(mul);
        for layer in &group.readers {
            self.edit(layer.node).node.inputs[0].clone_from(&smoothed);
        }
    }

    /// Multiplies the one value of a group by these factors, after the layer that makes it.
    fn add_mul_after_source(&mut self, group: &Group, factors: &[f32]) {
        let producer = group
            .values
            .first()
            .and_then(|(value, _)| self.float.use_def.producer(value));
        let layer = producer
            .and_then(|node| LinearLayer::of(self.float, node))
            .expect("a group without readers is the output of a layer");
        self.add_mul_after(layer.node, layer.per_channel(factors.to_vec()));
    }

    /// Multiplies a node's output by a constant.
    pub fn add_mul_after(&mut self, node: &Node, factors: Tensor) {
        let value = &node.outputs[0];
        let gains = self.add_constant(&format!("{value}_gains"), factors);
        let even = self.names.fresh(&format!("{value}_equalized"));
        let mul = self.named(Node::new("Mul", &[&even, &gains], &[value]));
        let edit = self.edit(node);
        edit.node.outputs[0] = even;
        edit.after.push(mul);
    }

    /// Returns the graph with all changes, or `None` if there are none.
    pub fn applied_to(mut self, graph: &Graph) -> Option<Graph> {
        if self.changed.is_empty() {
            return None;
        }
        let mut graph = graph.clone();
        replace_constants(&mut graph, &self.changed);
        for (name, tensor) in self.added {
            graph.set_constant(&name, tensor);
        }
        for node in std::mem::take(&mut graph.nodes) {
            match node.output(0).and_then(|id| self.edits.remove(id)) {
                Some(Edit {
                    before,
                    node,
                    after,
                }) => graph.nodes.extend([before, vec![node], after].concat()),
                None => graph.nodes.push(node),
            }
        }
        Some(graph)
    }
}
