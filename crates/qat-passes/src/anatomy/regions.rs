//! What lies before the first learned layers and after the last: a signal's front end, and the decoding of results.

use std::collections::HashSet;

use qat_graph::{Node, Tensor};

use super::fixed_layers::{is_box_conversion, is_filter_bank, is_fourier_basis, is_ramp};
use super::flow::{self, Values};
use super::{Anatomy, keeps_values};

/// These take a layer's output apart, or give it its meaning.
const DECODES: [&str; 7] = ["Slice", "Split", "Gather", "Concat", "Sigmoid", "Softmax", "Exp"];
const ARITHMETIC: [&str; 5] = ["Add", "Sub", "Mul", "Div", "Pow"];

/// Nodes are named by their first outputs.
#[derive(Default)]
pub struct Regions<'a> {
    /// Layers with computed weights, such as a Fourier basis.
    pub fixed_layers: Values<'a>,
    /// The nodes around a Fourier basis that no learned layer comes before.
    pub front_end: Values<'a>,
    /// The nodes after the last learned layers, if they do more than finish one layer's output.
    pub decoding: Values<'a>,
    /// The nodes that no learned layer follows.
    last: Values<'a>,
    /// The values there that are no longer a layer's features.
    decoded: Values<'a>,
}

fn id(node: &Node) -> &str {
    node.output(0).unwrap_or_default()
}

impl<'a> Anatomy<'a> {
    pub fn regions(&self) -> Regions<'a> {
        let graph = self.links.graph;
        let (bases, fixed_layers) = self.fixed_layers();
        let is_learned = |node: &Node| self.is_layer(node) && !fixed_layers.contains(id(node));
        if !graph.nodes.iter().any(is_learned) {
            return Regions::default();
        }
        let on_data = || graph.nodes.iter().filter(|node| self.from_data.contains(id(node)));

        let learned = flow::after(graph, |node| is_learned(node) || self.is_lookup(node));
        let is_first_basis = |node: &Node| bases.contains(id(node)) && !learned.contains(id(node));
        let (before, after) = (flow::before(graph, is_first_basis), flow::after(graph, is_first_basis));
        let is_front = |name: &&str| (before.contains(name) || after.contains(name)) && !learned.contains(name);

        let inner = flow::before(graph, is_learned);
        let is_last = |node: &&Node| !is_learned(node) && flow::outputs(node).all(|name| !inner.contains(name));
        let (mut decoded, mut decodes) = (Values::new(), false);
        for node in on_data().filter(is_last) {
            let is_all_decoded = self.data_inputs(node).all(|name| decoded.contains(name));
            // What has been normalized is features again, and may have a gain.
            let normalizes = node.is_any(&["Sqrt", "ReduceL2"]) || node.op_type.ends_with("Normalization");
            if node.is_any(&DECODES) || is_all_decoded && !normalizes {
                decoded.extend(flow::outputs(node));
            }
            decodes |=
                node.is("Concat") || fixed_layers.contains(id(node)) || is_all_decoded && node.is_any(&ARITHMETIC);
        }
        Regions {
            front_end: on_data().map(id).filter(is_front).collect(),
            decoding: on_data().filter(|node| decodes && is_last(node)).map(id).collect(),
            last: graph.nodes.iter().filter(is_last).map(id).collect(),
            fixed_layers,
            decoded,
        }
    }

    pub(super) fn is_layer(&self, node: &Node) -> bool {
        flow::weight_of(node, &self.from_data).is_some()
    }

    pub(super) fn is_lookup(&self, node: &Node) -> bool {
        let is_table = |name| !self.from_data.contains(name) && self.facts[name].dtype.is_float();
        node.is("Gather") && is_table(&node.inputs[0]) && self.from_data.contains(node.inputs[1].as_str())
            || node.is("com.microsoft.EmbedLayerNormalization")
    }

    /// The Fourier bases, and all fixed layers.
    fn fixed_layers(&self) -> (Values<'a>, Values<'a>) {
        let graph = self.links.graph;
        let weight = |node: &'a Node| Some(self.stored(flow::weight_of(node, &self.from_data)?)?.0);
        let layers = || graph.nodes.iter().filter_map(|node| Some((node, weight(node)?)));
        let bases: Values = layers().filter(|(_, weight)| is_fourier_basis(weight)).map(|(node, _)| id(node)).collect();
        let is_basis = |node: &Node| bases.contains(id(node));
        let is_bank = |node: &'a Node| weight(node).is_some_and(is_filter_bank);
        let spectra = flow::spread_from(graph, Values::new(), is_basis, |node| {
            !bases.is_empty() && (!self.is_layer(node) || is_bank(node))
        });
        let signals = flow::before(graph, is_basis);
        let is_fixed = |&(node, weight): &(&'a Node, &Tensor)| {
            let origin = self.data_inputs(node).next().map(|name| self.links.trace_back(name, keeps_values).0);
            let follows_softmax = origin.and_then(|name| self.links.producer(name)).is_some_and(|n| n.is("Softmax"));
            let is_pre_emphasis = weight.len() == 2 && signals.contains(id(node));
            spectra.contains(id(node))
                || is_pre_emphasis
                || follows_softmax && is_ramp(weight)
                || is_box_conversion(weight)
        };
        let fixed = layers().filter(is_fixed).map(|(node, _)| id(node)).collect();
        (bases, fixed)
    }
}

impl Regions<'_> {
    /// Whether a constant that this node reads, not as a layer's parameter or bias, is a table such as anchors.
    pub fn holds_table(&self, node: &Node, constant: &Tensor) -> bool {
        self.front_end.contains(id(node))
            || self.last.contains(id(node)) && (self.decoded.contains(id(node)) || is_regular(constant))
    }
}

/// Positions and sizes on a grid repeat, or are round. Learned numbers do neither, unless they are all the same.
fn is_regular(constant: &Tensor) -> bool {
    let values = constant.to_f32();
    let distinct = values.iter().map(|value| value.to_bits()).collect::<HashSet<_>>().len();
    let are_round = values.iter().all(|value| (2.0 * value).fract() == 0.0) && values.iter().any(|&value| value > 1.0);
    distinct > 1 && values.iter().all(|&value| value >= 0.0) && (are_round || 2 * distinct <= values.len())
}
