//! What the parts of a working graph are for, judged by its structure and its constants.

mod caches;
mod class_axis;
mod fixed_layers;
mod flow;
mod language;
mod outputs;
mod own_loss;
mod padding;
mod regions;
mod spelled_softmax;
mod spread;
mod tail;
mod unread;

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use qat_graph::operators::moves_elements;
use qat_graph::{Dim, Facts, Graph, Links, Node, Tensor};

use crate::normalize::probe;

pub(crate) use flow::from_data;
pub use outputs::{Meaning, Profile};
pub use regions::Regions;
pub(crate) use spelled_softmax::SpelledSoftmax;
pub(crate) use tail::Tail;

/// The facts of one graph at made-up input sizes, once someone has asked for them. They are `None`
/// if the graph takes none of those sizes.
pub(crate) type SharedProbe = Arc<OnceLock<Option<Facts>>>;

/// A graph, and what the questions about it have in common.
pub struct Anatomy<'a> {
    pub links: Links<'a>,
    pub facts: &'a Facts,
    /// The values that depend on the inputs' elements, and not only on their shapes.
    from_data: HashSet<&'a str>,
    /// The facts at made-up input sizes, which show what unknown sizes hide.
    probed: SharedProbe,
    class_axes: OnceCell<HashMap<&'a str, usize>>,
}

impl<'a> Anatomy<'a> {
    pub fn new(graph: &'a Graph, facts: &'a Facts) -> Self {
        Self::with_probe(graph, facts, SharedProbe::default())
    }

    /// Like [`Anatomy::new`], sharing the probed facts with others who ask about the same graph.
    pub(crate) fn with_probe(graph: &'a Graph, facts: &'a Facts, probed: SharedProbe) -> Self {
        Self { links: Links::new(graph), facts, from_data: flow::from_data(graph), probed, class_axes: OnceCell::new() }
    }

    /// Carries the facts over to a graph that differs from this one only in its outputs.
    pub(crate) fn with_other_outputs<'b>(&'b self, graph: &'b Graph) -> Anatomy<'b> {
        Anatomy::with_probe(graph, self.facts, self.probed.clone())
    }

    pub fn probed(&self) -> Option<&Facts> {
        self.probed.get_or_init(|| probe::any_facts(self.links.graph)).as_ref()
    }

    /// With made-up sizes for those that vary, if the graph takes any.
    fn shape(&self, name: &str) -> &[Dim] {
        &self.probed().unwrap_or(self.facts)[name].shape
    }

    /// The axis of the last Softmax, or else where the last layer's output channels end up.
    pub fn class_axis(&self, name: &str) -> Option<usize> {
        let under = |facts| class_axis::class_axes(self.links.graph, facts);
        let known = self.class_axes.get_or_init(|| under(self.facts)).get(name).copied();
        known.or_else(|| under(self.probed()?).get(name).copied())
    }

    fn data_inputs(&self, node: &'a Node) -> impl Iterator<Item = &'a str> {
        node.inputs.iter().map(String::as_str).filter(|name| self.from_data.contains(name))
    }

    /// The stored constant whose elements a value holds, and the nodes between the two.
    fn stored(&self, name: &'a str) -> Option<(&'a Tensor, Vec<&'a Node>)> {
        let (origin, path) = self.links.trace_back(name, keeps_values);
        Some((self.links.graph.constant(origin).filter(|_| !self.from_data.contains(name))?, path))
    }
}

/// Whether the node's output holds its first input's values, apart from rounding.
pub(crate) fn keeps_values(node: &Node) -> bool {
    moves_elements(node) || node.is_any(&["qat.FakeQuant", "Cast"])
}
