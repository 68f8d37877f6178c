//! Finds what lies before the first learned layers and after the last: a signal's front end, and
//! the decoding of results.

use std::collections::HashSet;

use qat_graph::{Node, Tensor};

use super::GraphAnalysis;
use super::fixed_layers::{is_box_conversion, is_filter_bank, is_fourier_basis, is_ramp};
use super::flow::{self, Values};

/// The operators that take a layer's output apart, or give it its meaning.
const DECODES: [&str; 7] = [
    "Slice", "Split", "Gather", "Concat", "Sigmoid", "Softmax", "Exp",
];
const ARITHMETIC: [&str; 5] = ["Add", "Sub", "Mul", "Div", "Pow"];

/// The parts of a graph outside its learned layers. Nodes are named by their first outputs.
#[derive(Default)]
pub struct Regions<'a> {
    /// The layers with computed weights, such as a Fourier basis.
    pub fixed_layers: Values<'a>,
    /// The nodes around a Fourier basis that no learned layer comes before.
    pub front_end: Values<'a>,
    /// The nodes after the last learned layers, if they do more than finish one layer's output.
    pub decoding: Values<'a>,
    /// The nodes that no learned layer follows.
    last: Values<'a>,
    /// The values among those that are no longer a layer's features.
    decoded: Values<'a>,
}

/// Returns the name by which [`Regions`] knows a node.
fn id(node: &Node) -> &str {
    node.output(0).unwrap_or_default()
}

impl<'a> GraphAnalysis<'a> {
    /// Finds the fixed layers, the front end and the decoding. A graph without learned layers has
    /// none of them.
    pub fn regions(&self) -> Regions<'a> {
        let graph = self.use_def.graph;
        let bases = self.fourier_bases();
        let fixed_layers = self.fixed_layers(&bases);
        let is_learned = |node: &Node| self.is_layer(node) && !fixed_layers.contains(id(node));
        if !graph.nodes.iter().any(is_learned) {
            return Regions::default();
        }

        let after_learned = flow::after(graph, |node| is_learned(node) || self.is_lookup(node));
        let front_end = self.front_end(&bases, &after_learned);

        let before_learned = flow::before(graph, is_learned);
        let is_last = |node: &&Node| !is_learned(node) && !flow::makes_any(node, &before_learned);
        let last_nodes: Vec<&Node> = graph.nodes.iter().filter(is_last).collect();
        let last = last_nodes.iter().map(|node| id(node)).collect();
        let mut regions = Regions {
            fixed_layers,
            front_end,
            last,
            ..Regions::default()
        };
        self.find_decoding(&last_nodes, &mut regions);
        regions
    }

    /// Returns the nodes on the data that lie before or after a Fourier basis, up to the first
    /// learned layer.
    fn front_end(&self, bases: &Values, after_learned: &Values) -> Values<'a> {
        let graph = self.use_def.graph;
        let is_first_basis =
            |node: &Node| bases.contains(id(node)) && !after_learned.contains(id(node));
        let before = flow::before(graph, is_first_basis);
        let after = flow::after(graph, is_first_basis);
        let is_front = |name: &&str| {
            self.from_data.contains(name)
                && (before.contains(name) || after.contains(name))
                && !after_learned.contains(name)
        };
        graph.nodes.iter().map(id).filter(is_front).collect()
    }

    /// Fills in `decoded` and `decoding`, from the nodes that no learned layer follows.
    fn find_decoding(&self, last_nodes: &[&'a Node], regions: &mut Regions<'a>) {
        let on_data = || {
            last_nodes
                .iter()
                .copied()
                .filter(|node| self.from_data.contains(id(node)))
        };
        let mut decodes = false;
        for node in on_data() {
            let reads_only_decoded = self
                .data_inputs(node)
                .all(|name| regions.decoded.contains(name));
            // What has been normalized is features again, and may have a gain.
            let normalizes =
                node.is_any(&["Sqrt", "ReduceL2"]) || node.op_type.ends_with("Normalization");
            if node.is_any(&DECODES) || (reads_only_decoded && !normalizes) {
                regions.decoded.extend(flow::outputs(node));
            }
            decodes |= node.is("Concat")
                || regions.fixed_layers.contains(id(node))
                || (reads_only_decoded && node.is_any(&ARITHMETIC));
        }
        if decodes {
            regions.decoding = on_data().map(id).collect();
        }
    }

    /// Returns the constant that a layer applies to the data, as the graph stores it.
    fn stored_weight(&self, node: &'a Node) -> Option<&'a Tensor> {
        let (weight, _) = self.stored(flow::weight_of(node, &self.from_data)?)?;
        Some(weight)
    }

    /// Whether the node is a layer whose weight a MelWeightMatrix computes.
    fn applies_mel_matrix(&self, node: &'a Node) -> bool {
        let weight = flow::weight_of(node, &self.from_data);
        (weight.and_then(|name| self.origin_node(name)))
            .is_some_and(|node| node.is("MelWeightMatrix"))
    }

    /// Returns the Fourier transforms, and the layers whose weight is a Fourier basis.
    fn fourier_bases(&self) -> Values<'a> {
        let nodes = self.use_def.graph.nodes.iter();
        nodes
            .filter(|node| {
                node.is_any(&["STFT", "DFT"])
                    || self.stored_weight(node).is_some_and(is_fourier_basis)
            })
            .map(id)
            .collect()
    }

    /// Returns the layers whose weights were computed: the Fourier bases, the filter banks after
    /// them, a pre-emphasis before them, and a detector's conversions.
    fn fixed_layers(&self, bases: &Values) -> Values<'a> {
        let graph = self.use_def.graph;
        let is_basis = |node: &Node| bases.contains(id(node));
        let keeps_spectrum = |node: &'a Node| {
            // Without a basis there is no spectrum, and no need to read the weights.
            !bases.is_empty()
                && (!self.is_layer(node)
                    || self.applies_mel_matrix(node)
                    || self.stored_weight(node).is_some_and(is_filter_bank))
        };
        let spectra = flow::spread_from(graph, Values::new(), is_basis, keeps_spectrum);
        let signals = flow::before(graph, is_basis);

        let mut fixed = Values::new();
        for node in &graph.nodes {
            if self.applies_mel_matrix(node) {
                fixed.insert(id(node));
            }
            let Some(weight) = self.stored_weight(node) else {
                continue;
            };
            let before = self
                .data_inputs(node)
                .next()
                .and_then(|name| self.origin_node(name));
            let takes_expectation =
                before.is_some_and(|node| node.is("Softmax")) && is_ramp(weight);
            let is_pre_emphasis = weight.len() == 2 && signals.contains(id(node));
            if spectra.contains(id(node))
                || is_pre_emphasis
                || takes_expectation
                || is_box_conversion(weight)
            {
                fixed.insert(id(node));
            }
        }
        fixed
    }
}

impl Regions<'_> {
    /// Whether a constant that this node reads, not as a layer's parameter or bias, is a table such
    /// as a detector's anchors.
    pub fn holds_table(&self, node: &Node, constant: &Tensor) -> bool {
        let name = id(node);
        self.front_end.contains(name)
            || (self.last.contains(name) && (self.decoded.contains(name) || is_regular(constant)))
    }
}

/// Whether the values repeat or are round, as positions and sizes on a grid do. Learned numbers do
/// neither, unless they are all the same.
fn is_regular(constant: &Tensor) -> bool {
    let values = constant.to_f32();
    let distinct = values
        .iter()
        .map(|value| value.to_bits())
        .collect::<HashSet<_>>()
        .len();
    let are_round = values.iter().all(|value| (2.0 * value).fract() == 0.0)
        && values.iter().any(|&value| value > 1.0);
    distinct > 1
        && values.iter().all(|&value| value >= 0.0)
        && (are_round || 2 * distinct <= values.len())
}
