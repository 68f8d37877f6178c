//! Tells what the parts of a working graph are for, by its structure and its constants.
//!
//! Each file adds the methods of [`GraphAnalysis`] for one question, such as which axis holds the
//! classes or which outputs are a decoder's cache.

mod caches;
mod chances;
mod choices;
mod class_axis;
mod embedding;
mod fixed_layers;
mod flow;
mod language;
mod outputs;
mod own_loss;
mod padding;
mod profile;
mod regions;
mod spelled_softmax;
mod spread;
mod tail;
mod unread;
mod waveforms;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use qat_graph::operators::integer::DYNAMIC_FAKE_QUANT;
use qat_graph::operators::moves_elements;
use qat_graph::{Dim, Facts, Graph, Node, Tensor, UseDef};

pub use choices::Choices;
use flow::Values;
pub(crate) use flow::{before_layers, from_data, has_layers};
pub use flow::{holds_layers, outputs, reads_only_shape};
pub use profile::{OutputKind, OutputSpec};
pub use regions::Regions;
pub(crate) use spelled_softmax::SpelledSoftmax;
pub(crate) use tail::Tail;

/// The answers about one graph that take a pass over it, once someone has asked for them.
#[derive(Default)]
pub(crate) struct Answers {
    /// The facts with symbolic sizes, which show what unknown sizes hide. They are `None` if the
    /// graph does not take an empty cache.
    symbolic: OnceLock<Option<Facts>>,
    has_causal_mask: OnceLock<bool>,
}

/// The [`Answers`] of all who ask about the same graph.
pub(crate) type SharedAnswers = Arc<Answers>;

/// A sorted graph, and what the questions about it have in common.
pub struct GraphAnalysis<'a> {
    /// The graph, with the producer and the readers of each value.
    pub use_def: UseDef<'a>,
    /// The type and shape of each value.
    pub facts: &'a Facts,
    /// The values that depend on the inputs' elements, and not only on their shapes.
    from_data: Values<'a>,
    answers: SharedAnswers,
    /// The class axis of each value for which the declared shapes tell it.
    class_axes: OnceCell<HashMap<&'a str, usize>>,
}

impl<'a> GraphAnalysis<'a> {
    /// Prepares for questions about a sorted graph with these facts.
    pub fn new(graph: &'a Graph, facts: &'a Facts) -> Self {
        Self::sharing(graph, facts, SharedAnswers::default())
    }

    /// Like [`GraphAnalysis::new`], sharing the answers with others who ask about the same
    /// graph.
    pub(crate) fn sharing(graph: &'a Graph, facts: &'a Facts, answers: SharedAnswers) -> Self {
        Self {
            use_def: UseDef::new(graph),
            facts,
            from_data: flow::from_data(graph),
            answers,
            class_axes: OnceCell::new(),
        }
    }

    /// Carries the facts over to a graph that differs from this one only in its outputs.
    pub(crate) fn with_other_outputs<'b>(&'b self, graph: &'b Graph) -> GraphAnalysis<'b> {
        GraphAnalysis::sharing(graph, self.facts, self.answers.clone())
    }

    /// Returns the symbolic facts if there are any, and else the declared ones.
    pub fn fullest_facts(&self) -> &Facts {
        let symbolic = self
            .answers
            .symbolic
            .get_or_init(|| Facts::symbolic(self.use_def.graph).ok());
        symbolic.as_ref().unwrap_or(self.facts)
    }

    /// Returns a value's shape, with terms for the sizes that follow from those of the inputs.
    fn shape(&self, name: &str) -> &[Dim] {
        &self.fullest_facts()[name].shape
    }

    /// Returns the axis of a value that holds the classes: that of the last Softmax, or else the
    /// one where the last layer's output channels end up.
    pub fn class_axis(&self, name: &str) -> Option<usize> {
        let graph = self.use_def.graph;
        let declared = self
            .class_axes
            .get_or_init(|| class_axis::class_axes(graph, self.facts));
        if let Some(&axis) = declared.get(name) {
            return Some(axis);
        }
        class_axis::class_axes(graph, self.fullest_facts())
            .get(name)
            .copied()
    }

    /// Returns those of these values that tell how well the model does, each with the way to
    /// compare it.
    pub fn results(&self, ends: &[&'a str]) -> Vec<(String, OutputSpec)> {
        let compared = self.compared(ends).into_iter();
        Vec::from_iter(compared.map(|name| (name.to_owned(), self.profile(name))))
    }

    /// Whether the node applies a constant weight to the data.
    fn is_layer(&self, node: &Node) -> bool {
        flow::weight_of(node, &self.from_data).is_some()
    }

    /// Whether the node looks up rows of a float table by the data, as an embedding does.
    fn is_lookup(&self, node: &Node) -> bool {
        if node.is("Gather") {
            let table = node.inputs[0].as_str();
            let indices = node.inputs[1].as_str();
            let is_table = !self.from_data.contains(table) && self.facts[table].dtype.is_float();
            return is_table && self.from_data.contains(indices);
        }
        node.is("com.microsoft.EmbedLayerNormalization")
    }

    /// Returns the inputs of a node that depend on the data.
    fn data_inputs(&self, node: &'a Node) -> impl Iterator<Item = &'a str> {
        node.inputs
            .iter()
            .map(String::as_str)
            .filter(|name| self.from_data.contains(name))
    }

    /// Returns a node's one input that depends on the data, if it has exactly one.
    fn only_data_input(&self, node: &'a Node) -> Option<&'a str> {
        let mut inputs = self.data_inputs(node);
        let first = inputs.next()?;
        inputs.next().is_none().then_some(first)
    }

    /// Follows a value back through the nodes that only move or round its elements.
    pub(crate) fn origin(&self, name: &'a str) -> &'a str {
        self.use_def.trace_back(name, keeps_values).0
    }

    /// Returns the node that computed a value's elements, however they were moved or rounded since.
    pub(crate) fn origin_node(&self, name: &'a str) -> Option<&'a Node> {
        self.use_def.producer(self.origin(name))
    }

    /// Returns the constant whose elements a value holds, and the nodes between the two.
    fn stored(&self, name: &'a str) -> Option<(&'a Tensor, Vec<&'a Node>)> {
        if self.from_data.contains(name) {
            return None;
        }
        let (origin, path) = self.use_def.trace_back(name, keeps_values);
        Some((self.use_def.graph.constant(origin)?, path))
    }
}

/// Whether the node's output holds its first input's values, apart from rounding.
pub(crate) fn keeps_values(node: &Node) -> bool {
    moves_elements(node) || node.is_any(&["qat.FakeQuant", DYNAMIC_FAKE_QUANT, "Cast"])
}
