//! Builds the graph of one trial: the float model's working graph with some quantizers on. It needs
//! no analysis of its own, since they change no value's type or shape.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_calibration::effects::{fake_quant, fake_quant_by};
use qat_calibration::range::Fit;
use qat_graph::{Builder, Graph, Node, QuantSpec};

use super::{Candidate, Draft, WeightRead};
use crate::placement::NodeInput;

/// ONNX's number for float32, as the `to` of a Cast.
const ONNX_FLOAT32: i64 = 1;

/// The graph of a trial in the making.
struct TrialBuilder<'a, 'r> {
    draft: &'r Draft<'a, 'r>,
    /// The quantizers that are on in this trial.
    chosen: HashSet<Candidate<'a>>,
    /// The reads of the chosen weights.
    weights: HashMap<NodeInput<'a>, WeightRead<'a>>,
    /// Collects the nodes.
    builder: Builder,
    /// Holds all but the nodes.
    graph: Graph,
}

/// The quantizer of an activation that is on in a trial.
#[derive(Clone, Copy)]
struct ActiveQuantizer {
    spec: QuantSpec,
    fit: Fit,
    /// Whether every reader takes the quantized value.
    replaces_float: bool,
}

impl<'a> Draft<'a, '_> {
    /// Returns the working graph with only these quantizers.
    pub fn trial_graph(&self, chosen: &[Candidate<'a>]) -> Result<Graph> {
        let working = self.float.working.graph;
        let chosen: HashSet<Candidate> = chosen.iter().copied().collect();
        let mut reads = self.weight_reads()?;
        reads.retain(|read| chosen.contains(&Candidate::Weight(read.name)));
        let mut trial = TrialBuilder {
            draft: self,
            chosen,
            weights: reads.into_iter().map(|read| (read.input, read)).collect(),
            builder: Builder::beside(working),
            graph: Graph {
                nodes: Vec::new(),
                ..working.clone()
            },
        };
        for node in &working.nodes {
            trial.add_node(node);
        }
        Ok(Graph {
            nodes: trial.builder.take_nodes(),
            ..trial.graph
        })
    }
}

impl<'a> TrialBuilder<'a, '_> {
    /// Copies a node of the working graph, with the chosen quantizers on its inputs and outputs.
    fn add_node(&mut self, old: &'a Node) {
        let mut node = old.clone();
        for index in 0..old.inputs.len() {
            if let Some(rounded) = self.round_input(old, index) {
                node.inputs[index] = rounded;
            }
        }

        // A quantizer that replaces a float takes over its name, and the node gets a new output.
        let mut rounded_outputs = Vec::new();
        let casts_from_float = old.is("Cast") && old.int("to") != Some(ONNX_FLOAT32);
        for (index, name) in old.outputs.iter().enumerate() {
            if !casts_from_float
                && self.has_producer(name)
                && let Some(quantizer) = self.active_quantizer(name)
                && quantizer.replaces_float
            {
                node.outputs[index] = self.builder.fresh(name);
                rounded_outputs.push((name, node.outputs[index].clone(), quantizer));
            }
        }
        self.builder.push(node);
        for (name, unrounded, quantizer) in rounded_outputs {
            let rounded = fake_quant(&unrounded, quantizer.spec, quantizer.fit, &self.builder);
            self.builder.define(name, &rounded);
        }
    }

    /// Returns the rounded value for an input of a node, if the trial has a quantizer there.
    fn round_input(&mut self, node: &'a Node, index: usize) -> Option<String> {
        let name = &node.inputs[index];
        let input = NodeInput {
            node: self.draft.float.working.source_name(&node.outputs[0]),
            index,
        };
        if let Some(&read) = self.weights.get(&input) {
            return Some(self.add_weight(read));
        }
        let quantizer = self.active_quantizer(name)?;
        let is_rounded_here = if quantizer.replaces_float {
            // Any value but an input of the model has been rounded after its producer.
            !self.has_producer(name)
        } else {
            self.draft.placement.quantized_reads.contains(&input)
        };
        is_rounded_here.then(|| fake_quant(name, quantizer.spec, quantizer.fit, &self.builder))
    }

    /// Adds a rounded weight, corrects its bias, and returns its name.
    fn add_weight(&mut self, read: WeightRead) -> String {
        let weights = self.draft.weights;
        let rounded = weights.get(read.name, &read.grid);
        if let Some(correction) = &rounded.correction {
            let bias = correction.applied_to(weights.float_values(&correction.bias));
            self.graph.set_constant(&correction.bias, bias);
        }
        let float_values = weights.float_values(read.name);
        // The builder's own constants are copied, so that equal ones can be found.
        let value = self.builder.fresh(read.name);
        if rounded.levels.is_some() {
            self.graph
                .set_constant(&value, rounded.values(float_values));
            return value;
        }
        // Rounding as it runs spares a copy of the weight.
        let spec = rounded.grid.spec;
        let scale_shape = spec.scale_shape(float_values.shape());
        self.graph.set_constant(&value, float_values.clone());
        fake_quant_by(&value, spec, &rounded.fits, &scale_shape, &self.builder)
    }

    /// Whether a node of the user's graph makes this value of the working graph.
    fn has_producer(&self, name: &'a str) -> bool {
        let float = self.draft.float;
        float
            .use_def
            .producer(float.working.source_name(name))
            .is_some()
    }

    /// Returns the quantizer of a value of the working graph, if it has one that is chosen.
    fn active_quantizer(&self, name: &'a str) -> Option<ActiveQuantizer> {
        let Draft {
            float,
            placement,
            ranges,
            ..
        } = self.draft;
        let name = float.working.source_name(name);
        let quantizer = placement.activations.get(name)?;
        let owner = placement.range_owner(name);
        if !self.chosen.contains(&Candidate::Activation(owner)) {
            return None;
        }
        Some(ActiveQuantizer {
            spec: QuantSpec::per_tensor(quantizer.dtype).ok()?,
            fit: ranges.fits[owner],
            replaces_float: quantizer.replaces_float,
        })
    }
}
