//! Measurements on a model in training, whose weights still have their float values beside their quantizers.

mod batch_norm;
mod errors;
mod refit;

use std::collections::HashMap;

use indexmap::IndexMap;
use qat_data::Dataset;
use qat_graph::{Builder, DType, Graph, Node, Tensor};
use qat_passes::pipeline::Description;
use qat_passes::quantizers::Quantizer;
use qat_runtime::Device;

use crate::range::{Fit, Grid};
pub use batch_norm::estimate_batch_norm;
pub use errors::{LayerCost, QuantizerError, layers_of};
pub use refit::Refit;

/// New values for some tensors of the checkpoint.
pub type Updates = Vec<(String, Tensor)>;

/// An eval graph with the values of its checkpoint, and data to run it on.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub graph: &'a Graph,
    pub description: &'a Description,
    pub tensors: &'a IndexMap<String, Tensor>,
    pub data: &'a Dataset,
    pub batch_size: usize,
    pub device: &'a Device,
}

/// A FakeQuant whose scale and zero point are in the checkpoint.
struct Site<'a> {
    quantizer: &'a Quantizer,
    input: &'a str,
    scales: Vec<f32>,
    zero_points: Vec<f32>,
    has_free_zero_point: bool,
}

impl Site<'_> {
    /// The least and greatest value that it stands for, if it has one scale.
    fn ends(&self) -> Option<[f32; 2]> {
        let (&[scale], &[zero_point]) = (self.scales.as_slice(), self.zero_points.as_slice()) else { return None };
        let [low, high] = Grid { spec: self.quantizer.spec, zero_point: None }.ends(Fit { scale, zero_point });
        // A free zero point is at the lowest level where the negative values were under half a step, as after a Gelu.
        Some([if self.has_free_zero_point && low == 0.0 { -scale / 2.0 } else { low }, high])
    }
}

impl<'a> Subject<'a> {
    /// Biases are left out, as they lose next to nothing.
    fn sites(&self) -> Vec<Site<'a>> {
        let fake_quants = self.graph.nodes.iter().filter(|node| node.is("qat.FakeQuant"));
        let by_output: HashMap<&String, &Node> = fake_quants.map(|node| (&node.outputs[0], node)).collect();
        let site = |quantizer: &'a Quantizer| {
            let node = by_output.get(&quantizer.output).filter(|node| node.inputs[1] == quantizer.scale)?;
            let (scales, zero_points) = (self.tensors.get(&quantizer.scale)?, self.tensors.get(&quantizer.zero_point)?);
            // One that trains is a float.
            let level = |z: &f32| z.round_ties_even().clamp(quantizer.spec.min, quantizer.spec.max);
            let (scales, zero_points): (_, Vec<f32>) =
                (scales.to_f32().into_owned(), zero_points.to_f32().iter().map(level).collect());
            (scales.len() == zero_points.len()).then_some(Site {
                quantizer,
                input: &node.inputs[0],
                scales,
                zero_points,
                has_free_zero_point: self.description.ties.zero_points.iter().any(|free| free.scale == quantizer.scale),
            })
        };
        self.description
            .quantizers
            .iter()
            .filter(|quantizer| quantizer.spec.dtype != DType::Int32)
            .filter_map(site)
            .collect()
    }

    /// The graph with the checkpoint as constants, in which these quantizers do not round. Those with one scale still
    /// clamp, as they may stand for a Relu or a Clip.
    fn without_rounding<'s>(&self, sites: impl IntoIterator<Item = &'s Site<'a>>) -> Graph
    where
        'a: 's,
    {
        let (mut graph, b) = (self.graph.clone(), Builder::beside(self.graph));
        let by_output: HashMap<&String, &Site> = sites.into_iter().map(|site| (&site.quantizer.output, site)).collect();
        for node in &self.graph.nodes {
            match node.outputs.first().and_then(|name| by_output.get(name)) {
                Some(site) => {
                    let clamp = |[low, high]: [f32; 2]| b.op("Clip", &[site.input, &b.float(low), &b.float(high)]);
                    b.define(&node.outputs[0], &site.ends().map_or(site.input.into(), clamp));
                }
                None => b.push(node.clone()),
            }
        }
        graph.nodes = b.take_nodes();
        let stored = self.graph.inputs.iter().filter_map(|info| self.tensors.get_key_value(&info.name));
        graph.initializers.extend(stored.map(|(name, tensor)| (name.clone(), tensor.clone().into())));
        graph.inputs.retain(|info| !self.tensors.contains_key(&info.name));
        graph
    }
}
