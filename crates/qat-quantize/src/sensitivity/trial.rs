//! Builds the graph of one trial: the float model's working graph with some FakeQuant nodes added.
//! It needs no analysis of its own, since they change no value's type or shape.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_calibration::range::{Fit, parameter_tensors};
use qat_graph::{Builder, DType, Graph, Node, QuantSpec, QuantSpecExt};

use super::{Candidate, SensitivityCheck, WeightRead};
use crate::calibrate::Ranges;
use crate::placement::{NodeInput, Placement};

/// ONNX's number for float32, as the `to` of a Cast.
const ONNX_FLOAT32: i64 = 1;

/// The graph of a trial in the making.
struct TrialBuilder<'a, 'r> {
    check: &'r SensitivityCheck<'a, 'r>,
    placement: &'r Placement<'a>,
    ranges: &'r Ranges<'a>,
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

impl<'a> SensitivityCheck<'a, '_> {
    /// Returns the working graph with only these quantizers.
    pub(super) fn trial_graph(
        &self,
        chosen: &[Candidate<'a>],
        placement: &Placement<'a>,
        ranges: &Ranges<'a>,
    ) -> Result<Graph> {
        let working = self.float.working.graph;
        let chosen: HashSet<Candidate> = chosen.iter().copied().collect();
        let mut reads = self.weight_reads(placement)?;
        reads.retain(|read| chosen.contains(&Candidate::Weight(read.name)));
        let mut trial = TrialBuilder {
            check: self,
            placement,
            ranges,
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
            let rounded = self.fake_quant(&unrounded, quantizer.spec, &[quantizer.fit], &[]);
            self.builder.define(name, &rounded);
        }
    }

    /// Adds a quantizer before an input of a node, if the trial has one there. Returns its output.
    fn round_input(&mut self, node: &'a Node, index: usize) -> Option<String> {
        let SensitivityCheck {
            float,
            rules,
            weight_fits,
            runner,
            ..
        } = *self.check;
        let name = &node.inputs[index];
        let input = NodeInput {
            node: float.working.source_name(&node.outputs[0]),
            index,
        };
        if let Some(&read) = self.weights.get(&input)
            && let Some(weight) = float.constant(read.name)
        {
            let spec = read.grid.spec;
            let fits = runner
                .device
                .install(|| weight_fits.of(read.name, weight, &read.grid, rules));
            return Some(self.fake_quant(name, spec, &fits, &spec.scale_shape(weight.shape())));
        }
        let quantizer = self.active_quantizer(name)?;
        let is_rounded_here = if quantizer.replaces_float {
            // Any value but an input of the model has been rounded after its producer.
            !self.has_producer(name)
        } else {
            self.placement.quantized_reads.contains(&input)
        };
        is_rounded_here.then(|| self.fake_quant(name, quantizer.spec, &[quantizer.fit], &[]))
    }

    /// Whether a node of the user's graph makes this value of the working graph.
    fn has_producer(&self, name: &'a str) -> bool {
        let float = self.check.float;
        float
            .use_def
            .producer(float.working.source_name(name))
            .is_some()
    }

    /// Returns the quantizer of a value of the working graph, if it has one that is chosen.
    fn active_quantizer(&self, name: &'a str) -> Option<ActiveQuantizer> {
        let name = self.check.float.working.source_name(name);
        let quantizer = self.placement.activations.get(name)?;
        let owner = self.placement.range_owner(name);
        if !self.chosen.contains(&Candidate::Activation(owner)) {
            return None;
        }
        let spec = QuantSpec::per_tensor(quantizer.dtype).ok()?;
        Some(ActiveQuantizer {
            spec,
            fit: self.ranges.fits[owner],
            replaces_float: quantizer.replaces_float,
        })
    }

    /// Adds a FakeQuant node with these scales and zero points, and returns its output.
    fn fake_quant(
        &mut self,
        input: &str,
        spec: QuantSpec,
        fits: &[Fit],
        scale_shape: &[usize],
    ) -> String {
        let tensors = parameter_tensors(fits, scale_shape, DType::Float32, spec.dtype.widened());
        let [scale, zero_point] = tensors.map(|tensor| {
            let name = self.builder.fresh("parameter");
            self.graph.set_constant(&name, tensor);
            name
        });
        self.builder
            .multi(
                "qat.FakeQuant",
                &[input, &scale, &zero_point],
                &spec.to_attributes(),
                1,
            )
            .swap_remove(0)
    }
}
