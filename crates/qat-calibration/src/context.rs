//! A model in training, as measurements see it. Its weights still have their float values beside
//! their quantizers.

use std::collections::HashMap;

use indexmap::IndexMap;
use qat_base::Monitor;
use qat_data::Dataset;
use qat_graph::operators::integer::DYNAMIC_FAKE_QUANT;
use qat_graph::{Builder, DType, Graph, Node, Tensor};
use qat_passes::pipeline::Description;
use qat_passes::quantizers::{Origin, Quantizer};
use qat_runtime::Device;

use crate::range::{Fit, Grid};

/// New values for some tensors of the checkpoint, each with the tensor's name.
pub type Updates = Vec<(String, Tensor)>;

/// An eval graph with the values of its checkpoint, and data to run it on.
#[derive(Clone, Copy)]
pub struct CalibrationContext<'a> {
    /// The eval graph, which takes the checkpoint's tensors as inputs.
    pub graph: &'a Graph,
    /// The graph's quantizers, parameters and outputs.
    pub description: &'a Description,
    /// The tensors of the checkpoint, by name.
    pub tensors: &'a IndexMap<String, Tensor>,
    /// The samples to measure on. All of them are used.
    pub data: &'a Dataset,
    /// How many samples run at a time.
    pub batch_size: usize,
    /// The device that runs the graph.
    pub device: &'a Device,
    /// Takes the progress after each batch, and may cancel the measurement.
    pub monitor: &'a dyn Monitor,
}

/// A FakeQuant node whose scale and zero point are in the checkpoint, with their present values.
pub(crate) struct StoredQuantizer<'a> {
    pub quantizer: &'a Quantizer,
    /// The name of the value that it rounds.
    pub input: &'a str,
    pub scales: Vec<f32>,
    pub zero_points: Vec<f32>,
    /// Whether the zero point may change.
    pub has_free_zero_point: bool,
}

impl StoredQuantizer<'_> {
    /// Returns the least and the greatest value that it stands for, if it has only one scale.
    pub fn limits(&self) -> Option<[f32; 2]> {
        let &[scale] = self.scales.as_slice() else {
            return None;
        };
        let &[zero_point] = self.zero_points.as_slice() else {
            return None;
        };
        let grid = Grid {
            spec: self.quantizer.spec,
            zero_point: None,
        };
        let [low, high] = grid.ends(Fit { scale, zero_point });
        // A free zero point is also at the lowest level where there were negative values of under
        // half a step, as after a Gelu.
        let may_hide_negatives = self.has_free_zero_point && low == 0.0;
        Some([
            if may_hide_negatives {
                -scale / 2.0
            } else {
                low
            },
            high,
        ])
    }
}

impl<'a> CalibrationContext<'a> {
    /// Lists the quantizers to measure. Those of biases are left out, as they lose next to nothing.
    pub(crate) fn stored_quantizers(&self) -> Vec<StoredQuantizer<'a>> {
        let fake_quants = self
            .graph
            .nodes
            .iter()
            .filter(|node| node.is("qat.FakeQuant"));
        let by_output: HashMap<&String, &Node> =
            fake_quants.map(|node| (&node.outputs[0], node)).collect();
        self.description
            .quantizers
            .iter()
            .filter(|quantizer| quantizer.spec.dtype != DType::Int32)
            .filter_map(|quantizer| {
                self.stored_quantizer(quantizer, by_output.get(&quantizer.output)?)
            })
            .collect()
    }

    /// Looks up the numbers of a quantizer, if its FakeQuant `node` reads them from the checkpoint.
    fn stored_quantizer(
        &self,
        quantizer: &'a Quantizer,
        node: &'a Node,
    ) -> Option<StoredQuantizer<'a>> {
        if node.inputs[1] != quantizer.scale {
            return None;
        }
        let scales = self.tensors.get(&quantizer.scale)?.to_f32().into_owned();
        // A zero point that trains is stored as a float.
        let nearest_level = |value: &f32| {
            value
                .round_ties_even()
                .clamp(quantizer.spec.min, quantizer.spec.max)
        };
        let zero_points: Vec<f32> = self
            .tensors
            .get(&quantizer.zero_point)?
            .to_f32()
            .iter()
            .map(nearest_level)
            .collect();
        if scales.len() != zero_points.len() {
            return None;
        }
        let has_free_zero_point = self
            .description
            .ties
            .zero_points
            .iter()
            .any(|free| free.scale == quantizer.scale);
        Some(StoredQuantizer {
            quantizer,
            input: &node.inputs[0],
            scales,
            zero_points,
            has_free_zero_point,
        })
    }

    /// Returns the graph with the checkpoint as constants and with no quantizer. Its layers read
    /// their weights directly. Activations are still clamped.
    pub fn float_graph(&self) -> Graph {
        let mut activations = self.stored_quantizers();
        activations.retain(|stored| stored.quantizer.origin == Origin::Activation);
        let mut graph = self.without_rounding(&activations);
        for (name, stored) in &mut graph.initializers {
            if let Some(tensor) = self.tensors.get(name) {
                stored.tensor = tensor.clone();
            }
        }
        let mut bypassed: HashMap<String, String> = HashMap::new();
        for node in &mut graph.nodes {
            for input in &mut node.inputs {
                if let Some(source) = bypassed.get(input) {
                    input.clone_from(source);
                }
            }
            if node.is_any(&["qat.FakeQuant", DYNAMIC_FAKE_QUANT]) {
                bypassed.insert(node.outputs[0].clone(), node.inputs[0].clone());
                // It may be an output.
                *node = Node::new("Identity", &[&node.inputs[0]], &[&node.outputs[0]]);
            }
        }
        graph.prune();
        graph
    }

    /// Returns the graph with the checkpoint as constants, in which these quantizers do not round.
    /// Those with one scale still clamp, as they may stand for a Relu or a Clip.
    pub(crate) fn without_rounding<'s>(
        &self,
        quantizers: impl IntoIterator<Item = &'s StoredQuantizer<'a>>,
    ) -> Graph
    where
        'a: 's,
    {
        let by_output: HashMap<&String, &StoredQuantizer> = quantizers
            .into_iter()
            .map(|stored| (&stored.quantizer.output, stored))
            .collect();
        let b = Builder::beside(self.graph);
        for node in &self.graph.nodes {
            let Some(stored) = node.outputs.first().and_then(|name| by_output.get(name)) else {
                b.push(node.clone());
                continue;
            };
            let unrounded = match stored.limits() {
                Some([low, high]) => b.op("Clip", &[stored.input, &b.float(low), &b.float(high)]),
                None => stored.input.into(),
            };
            b.define(&node.outputs[0], &unrounded);
        }

        let mut graph = Graph {
            nodes: b.take_nodes(),
            ..self.graph.clone()
        };
        for info in &self.graph.inputs {
            if let Some(tensor) = self.tensors.get(&info.name) {
                graph
                    .initializers
                    .insert(info.name.clone(), tensor.clone().into());
            }
        }
        graph
            .inputs
            .retain(|info| !self.tensors.contains_key(&info.name));
        graph
    }
}
