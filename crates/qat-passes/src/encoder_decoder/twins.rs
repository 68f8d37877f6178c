//! Changes another form of a decoder as the joined model was changed.
//!
//! All forms come from one network, so each node that reads a weight has a *twin* in the joined
//! model: a node with the same operator, attributes and weights. Quantizing and training keep the
//! names of that model's activations. So whatever now computes the twin's output from the twin's
//! inputs is copied in place of the node, with its quantizers, gains and new numbers.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use qat_graph::operators::layer;
use qat_graph::{DType, Graph, Names, Node, Stored, Tensor, UseDef};

use super::shared::tie_tables;

/// What tells a value that depends on no input from others.
#[derive(Clone, Copy)]
struct Constant {
    /// A hash of the tensors that it comes from, and of the nodes that make it of those.
    hash: u64,
    /// Whether quantizing or training may change it, as they never do a shape or a literal.
    is_weight: bool,
    /// Whether all those tensors have one element.
    is_scalar: bool,
}

/// The constants that a graph can read, by name.
#[derive(Clone, Default)]
struct Constants<'a>(HashMap<&'a str, Constant>);

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn hash_of_operator(node: &Node) -> u64 {
    let mut attributes = Vec::from_iter(
        node.attributes
            .iter()
            .map(|own| format!("{} {:?}", own.name, own.value)),
    );
    attributes.sort();
    hash_of((node.kind(), attributes, node.inputs.len()))
}

impl Constant {
    fn of(tensor: &Tensor, is_initializer: bool) -> Self {
        let is_index = [DType::Int64, DType::Bool].contains(&tensor.dtype());
        Self {
            hash: hash_of((tensor.shape(), tensor.bytes())),
            is_weight: !is_index && (is_initializer || tensor.len() > 1),
            is_scalar: tensor.len() <= 1,
        }
    }
}

impl<'a> Constants<'a> {
    /// Adds those of a graph that lies inside the one that these are of.
    fn with(mut self, graph: &'a Graph) -> Self {
        for (name, stored) in &graph.initializers {
            self.0.insert(name, Constant::of(&stored.tensor, true));
        }
        for node in &graph.nodes {
            if let Some((name, constant)) = node.output(0).zip(self.output_of(node)) {
                self.0.insert(name, constant);
            }
        }
        self
    }

    fn output_of(&self, node: &Node) -> Option<Constant> {
        if let Some(tensor) = node.constant_value() {
            return Some(Constant::of(&tensor, false));
        }
        let names = node.inputs.iter().filter(|name| !name.is_empty());
        let inputs: Vec<Constant> = names
            .map(|name| self.0.get(name.as_str()).copied())
            .collect::<Option<_>>()?;
        if node.is("Identity") || inputs.is_empty() || node.subgraphs().next().is_some() {
            return inputs.first().copied().filter(|_| node.is("Identity"));
        }
        Some(Constant {
            hash: hash_of((
                hash_of_operator(node),
                Vec::from_iter(inputs.iter().map(|own| own.hash)),
            )),
            is_weight: inputs.iter().any(|own| own.is_weight) && !node.is_any(&["Shape", "Size"]),
            is_scalar: inputs.iter().all(|own| own.is_scalar),
        })
    }

    fn weight(&self, name: &str) -> Option<Constant> {
        self.0.get(name).copied().filter(|own| own.is_weight)
    }

    /// Returns what a node has in common with its twin, if it applies a weight to an activation.
    fn key(&self, node: &Node) -> Option<u64> {
        let weights = Vec::from_iter(node.inputs.iter().map(|name| Some(self.weight(name)?.hash)));
        let is_keyed = weights.iter().any(Option::is_some) && !self.0.contains_key(node.output(0)?);
        is_keyed.then(|| hash_of((hash_of_operator(node), weights)))
    }

    /// Returns the names of the weights that a node reads.
    fn weights_of<'n>(&self, node: &'n Node) -> Vec<&'n String> {
        Vec::from_iter(
            node.inputs
                .iter()
                .filter(|name| self.weight(name).is_some()),
        )
    }
}

/// The joined model before and after it was changed.
pub struct Twins<'a> {
    original: &'a Graph,
    constants: Constants<'a>,
    /// The decoder's nodes that read a weight, in their order, by their [key](Constants::key).
    by_key: HashMap<u64, Vec<&'a Node>>,
    /// The original's values that depend on its inputs.
    activations: HashSet<&'a str>,
    changed: UseDef<'a>,
}

impl<'a> Twins<'a> {
    /// Both graphs must be sorted and have one opset. No twin is among the `encoder_values`.
    pub fn new(original: &'a Graph, changed: &'a Graph, encoder_values: &HashSet<String>) -> Self {
        let constants = Constants::default().with(original);
        let mut by_key: HashMap<u64, Vec<&Node>> = HashMap::new();
        for node in &original.nodes {
            if let Some(key) = constants
                .key(node)
                .filter(|_| !encoder_values.contains(&node.outputs[0]))
            {
                by_key.entry(key).or_default().push(node);
            }
        }
        Self {
            activations: original
                .defined_names()
                .filter(|name| !constants.0.contains_key(name))
                .collect(),
            changed: UseDef::new(changed),
            original,
            constants,
            by_key,
        }
    }

    /// Returns a sorted graph of the same opset, with each node changed as its twin was.
    pub fn applied_to(&self, decoder: &Graph) -> Result<Graph> {
        let mut decoder = decoder.clone();
        tie_tables(&mut decoder);
        let mut copier = Copier {
            twins: self,
            names: Names::of(&decoder),
            constants: IndexMap::new(),
            copies: HashMap::new(),
            nodes: Vec::new(),
        };
        let mut graph = copier.graph(&decoder, &Constants::default())?;
        let copied = copier.constants;
        graph.initializers.extend(copied.values().cloned());
        graph.prune();
        graph.drop_stale_declarations(&decoder);
        // A weight has one name in all files, once the decoder's own copy no longer takes that.
        let nested = graph.with_nested().into_iter();
        let taken: HashSet<String> = nested
            .flat_map(Graph::defined_names)
            .map(str::to_owned)
            .collect();
        let free = copied.iter().filter(|(own, _)| !taken.contains(**own));
        let own_names: HashMap<&str, &str> =
            free.map(|(own, (copy, _))| (copy.as_str(), *own)).collect();
        graph.rename_values(&|name| own_names.get(name).map(|&own| own.to_owned()));
        Ok(graph)
    }

    /// Returns the twin of a node, which is the one at this `position` among the `count` nodes of
    /// its graph with this key. Several are alike where a model's weights are equal.
    fn of(
        &self,
        node: &Node,
        weights: &[&String],
        key: u64,
        [position, count]: [usize; 2],
    ) -> Option<&'a Node> {
        let alike = self.by_key.get(&key)?;
        let only = |fits: &dyn Fn(&Node) -> bool| {
            let mut fitting = alike.iter().copied().filter(|own| fits(own));
            fitting.next().filter(|_| fitting.next().is_none())
        };
        // Exporters number the names, so those may agree by chance.
        only(&|_| true)
            .or_else(|| (alike.len() == count).then(|| alike[position]))
            .or_else(|| only(&|own| self.constants.weights_of(own) == weights))
            .or_else(|| only(&|own| own.name == node.name))
    }

    /// Whether a weight with this hash is a vector that has new numbers or units.
    fn has_changed_vector(&self, hash: u64) -> bool {
        self.original.initializers.iter().any(|(name, stored)| {
            self.constants.0[name.as_str()].hash == hash
                && stored.tensor.shape().len() == 1
                && self.changed.graph.constant(name) != Some(&stored.tensor)
        })
    }

    /// Returns the changed graph's names for a twin's outputs. A quantizer may have replaced the
    /// Relu that followed it, whose output it then makes.
    fn outputs_of(&self, twin: &'a Node) -> Result<&'a [String]> {
        if self.changed.producer(&twin.outputs[0]).is_some() {
            return Ok(&twin.outputs);
        }
        let mut nodes = self.changed.graph.nodes.iter();
        let renamed = nodes.find(|node| node.name == twin.name);
        Ok(&renamed
            .with_context(|| format!("{} has been lost", twin.describe()))?
            .outputs)
    }
}

/// A decoder that is being changed.
struct Copier<'a, 't> {
    twins: &'t Twins<'a>,
    names: Names,
    /// The constants that have been copied, each with its new name, by their names in the changed
    /// graph.
    constants: IndexMap<&'a str, (String, Stored)>,
    /// The outputs of each copied node, by its first output in the changed graph and its new inputs.
    /// Layers that read one value so share its quantizer.
    copies: HashMap<(&'a str, Vec<String>), Vec<String>>,
    nodes: Vec<Node>,
}

impl<'a> Copier<'a, '_> {
    /// Changes a graph or a subgraph, which can also read these `outer` constants.
    fn graph(&mut self, graph: &Graph, outer: &Constants) -> Result<Graph> {
        let outer_nodes = std::mem::take(&mut self.nodes);
        let outer_copies = std::mem::take(&mut self.copies);
        let constants = outer.clone().with(graph);
        let keys = Vec::from_iter(graph.nodes.iter().map(|node| constants.key(node)));
        for (index, node) in graph.nodes.iter().enumerate() {
            let weights = constants.weights_of(node);
            let twin = keys[index].and_then(|key| {
                let count =
                    |keys: &[Option<u64>]| keys.iter().filter(|own| **own == Some(key)).count();
                self.twins
                    .of(node, &weights, key, [count(&keys[..index]), count(&keys)])
            });
            // Unrelated nodes may happen to read the same number.
            let tensors = Vec::from_iter(
                weights
                    .iter()
                    .filter_map(|name| constants.weight(name))
                    .filter(|own| !own.is_scalar),
            );
            let is_sure = |twin: &&Node| {
                !tensors.is_empty() || self.twins.constants.weights_of(twin) == weights
            };
            if let Some(twin) = twin.filter(is_sure) {
                self.replace(node, twin).with_context(|| node.describe())?;
                continue;
            }
            let needs_twin = |own: &Constant| {
                layer::kind(node).is_some() || self.twins.has_changed_vector(own.hash)
            };
            ensure!(
                keys[index].is_none() || !tensors.iter().any(needs_twin),
                "{} reads {weights:?}, and no node of the decoder that reads a whole text matches it; \
                 export all files from one model, or move this one away",
                node.describe()
            );
            let mut kept = node.clone();
            for subgraph in kept.subgraphs_mut() {
                let mut changed = self.graph(subgraph, &constants)?;
                changed.prune();
                changed.drop_stale_declarations(subgraph);
                *subgraph = changed;
            }
            self.nodes.push(kept);
        }
        self.copies = outer_copies;
        Ok(Graph {
            nodes: std::mem::replace(&mut self.nodes, outer_nodes),
            ..graph.clone()
        })
    }

    /// Adds, in place of a node, what its twin has become.
    fn replace(&mut self, node: &Node, twin: &'a Node) -> Result<()> {
        let pairs = twin.inputs.iter().zip(&node.inputs);
        let inputs = pairs.filter(|(name, _)| self.twins.constants.weight(name).is_none());
        let inputs: HashMap<&str, &str> = inputs
            .map(|(name, own)| (name.as_str(), own.as_str()))
            .collect();
        let outputs = self.twins.outputs_of(twin)?;
        let last = self
            .twins
            .changed
            .producer(&outputs[0])
            .context("its twin has been lost")?;
        let mut copy = self.with_copied_inputs(last, &inputs)?;
        copy.name.clone_from(&node.name);
        copy.outputs.clone_from(&node.outputs);
        self.nodes.push(copy);
        Ok(())
    }

    fn with_copied_inputs(&mut self, node: &'a Node, inputs: &HashMap<&str, &str>) -> Result<Node> {
        let copied = node.inputs.iter().map(|name| self.value(name, inputs));
        Ok(Node {
            inputs: copied.collect::<Result<_>>()?,
            ..node.clone()
        })
    }

    /// Returns the decoder's name for a value of the changed graph, and copies all that makes that
    /// from the twin's `inputs`.
    fn value(&mut self, name: &'a str, inputs: &HashMap<&str, &str>) -> Result<String> {
        if let Some(own) = inputs.get(name).copied().or(name.is_empty().then_some("")) {
            return Ok(own.to_owned());
        }
        let changed = &self.twins.changed;
        if let Some(stored) = changed.graph.initializers.get(name) {
            let copy = self.constants.entry(name);
            return Ok(copy
                .or_insert_with(|| (self.names.fresh(name), stored.clone()))
                .0
                .clone());
        }
        let producer = changed
            .producer(name)
            .filter(|_| !self.twins.activations.contains(name));
        let producer =
            producer.with_context(|| format!("its twin now also depends on '{name}'"))?;
        let mut copy = self.with_copied_inputs(producer, inputs)?;
        let key = (producer.outputs[0].as_str(), copy.inputs.clone());
        let outputs = self.copies.entry(key).or_insert_with(|| {
            for own in copy
                .outputs
                .iter_mut()
                .chain([&mut copy.name])
                .filter(|own| !own.is_empty())
            {
                *own = self.names.fresh(own);
            }
            self.nodes.push(copy.clone());
            copy.outputs
        });
        let position = producer.outputs.iter().position(|own| own == name);
        Ok(outputs[position.unwrap_or(0)].clone())
    }
}
