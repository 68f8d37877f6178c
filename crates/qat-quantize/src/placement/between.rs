//! What each target wants around the operators that have no weights.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::{Node, QuantSpec, operators};

use super::Placer;
use crate::Target;
use crate::layers::{before_layers, interpolates, is_layer, is_normalization, shares_quantizer};
use crate::range::Grid;
use qat_targets::{Types, is_byte};

/// onnxruntime has integer kernels for these, or folds them into one.
const ORT_KERNELS: [&str; 8] = ["Add", "Mul", "Concat", "GlobalAveragePool", "Sigmoid", "LeakyRelu", "Relu", "Clip"];

impl<'a> Placer<'a, '_> {
    fn is_absorbed(&self, node: &Node) -> bool {
        node.input(0).is_some_and(|name| self.plan.absorbed.contains_key(name))
    }

    /// The positions of the floats that a node computes with. The others only say how, and must stay exact.
    fn operands(&self, node: &'a Node) -> Vec<usize> {
        let only_first =
            shares_quantizer(node) || node.is_any(&["Clip", "Pow", "Pad", "Dropout", "BatchNormalization"]);
        let is_setting = |index: &usize| {
            only_first && *index > 0 || operators::find(node).is_some_and(|operator| operator.settings.contains(index))
        };
        (0..node.inputs.len())
            .filter(|index| !is_setting(index) && self.source.float_type(&node.inputs[*index]).is_some())
            .collect()
    }

    fn quantize_outputs(&mut self, node: &'a Node, dtype: qat_graph::DType) {
        let has_own_range = self.rules.target == Target::Ort && interpolates(node);
        let input = node.input(0).filter(|_| shares_quantizer(node) && !has_own_range);
        let shared = input.and_then(|name| Some((name, self.plan.activations.get(name)?.dtype)));
        for output in node
            .outputs
            .iter()
            .filter(|name| self.source.is_activation(name) && self.source.read_counts.contains_key(name.as_str()))
        {
            self.quantize_output(output, shared.map_or(dtype, |(_, dtype)| dtype), shared.map(|(name, _)| name));
        }
    }

    /// For onnxruntime: an 8-bit Conv ends in integers, and so does what only connects such layers. Matrix products
    /// fuse without that, and what follows the last layers is better off in float.
    pub(super) fn place_between_layers(&mut self, nodes: &[&'a Node]) {
        let before_layer = before_layers(nodes.iter().copied());
        for &node in nodes {
            let Some(dtype) = self.types(node).activations.filter(|&dtype| is_byte(dtype) && !self.is_absorbed(node))
            else {
                continue;
            };
            let has_kernel = match self.plan.weights.get(&(node.outputs[0].as_str(), 1)) {
                Some(grid) => node.is("Conv") && is_byte(grid.spec.dtype),
                None => {
                    (node.is_any(&ORT_KERNELS) || shares_quantizer(node))
                        && node.outputs.iter().any(|name| before_layer.contains(name))
                }
            };
            let operands = if is_layer(node) { vec![0] } else { self.operands(node) };
            let is_ready = |&index: &usize| {
                self.plan.activations.get(node.inputs[index].as_str()).is_some_and(|known| known.dtype == dtype)
            };
            if has_kernel && !operands.is_empty() && operands.iter().all(is_ready) {
                operands.into_iter().for_each(|index| self.quantize_input(node, index, dtype));
                self.quantize_outputs(node, dtype);
            }
        }
    }

    /// For TensorRT, which fuses a residual Add into the Conv that ends the longer branch.
    pub(super) fn place_on_skip_connections(&mut self, nodes: &[&'a Node]) {
        let mut depths = HashMap::new();
        for &node in nodes {
            let depth_of = |name: &String| depths.get(name).copied().unwrap_or(0);
            let conv_depth = |name: &'a String| {
                let (start, _) = self.source.links.trace_back(name, |node| node.is("BatchNormalization"));
                let conv = self
                    .source
                    .links
                    .producer(start)
                    .filter(|node| node.is("Conv") && self.source.only_reader(name).is_some())?;
                self.plan.reads.contains(&(conv.outputs[0].as_str(), 0)).then(|| depth_of(name))
            };
            let depth = node.inputs.iter().map(depth_of).max().unwrap_or(0) + usize::from(is_layer(node));
            if let (true, [first, second], Some(dtype)) =
                (node.is("Add"), node.inputs.as_slice(), self.types(node).activations)
            {
                let (first, second) = (conv_depth(first), conv_depth(second));
                let skip = usize::from(first >= second);
                if first.or(second).is_some() && self.source.is_activation(&node.inputs[skip]) {
                    self.quantize_input(node, skip, dtype);
                }
            }
            depths.extend(node.outputs.iter().map(|name| (name, depth)));
        }
    }

    /// For QNN, which takes only operators with a quantizer on every side.
    pub(super) fn place_around_all(&mut self, nodes: &[&'a Node]) -> Result<()> {
        // What follows from integer inputs alone is a mask or a position, and stays exact.
        let inputs = self.source.graph.inputs.iter().map(|info| info.name.as_str());
        let mut signals: HashSet<&str> = inputs.filter(|name| self.source.is_activation(name)).collect();
        for &node in nodes {
            if !self.is_lookup(node) && !node.inputs.iter().any(|name| signals.contains(name.as_str())) {
                continue;
            }
            signals.extend(node.outputs.iter().map(String::as_str).filter(|name| self.source.is_activation(name)));
            let (id, types) = (node.outputs[0].as_str(), self.types(node));
            let is_skipped =
                node.is_any(&["Cast", "CastLike", "LSTM", "GRU", "RNN"]) || node.subgraphs().next().is_some();
            let Types { activations: Some(dtype), .. } = types else { continue };
            if is_skipped || self.masked.contains(id) || self.is_absorbed(node) {
                continue;
            }
            let has_own_rules = (is_layer(node) || is_normalization(node)) && self.plan.weights.contains_key(&(id, 1));
            for index in self.operands(node).into_iter().filter(|_| !has_own_rules) {
                if self.masked.contains(node.inputs[index].as_str()) {
                    continue;
                } else if self.source.is_activation(&node.inputs[index]) {
                    self.quantize_input(node, index, dtype);
                } else if self.source.weight(node, index).is_some() {
                    self.plan
                        .weights
                        .insert((id, index), Grid { spec: QuantSpec::per_tensor(dtype)?, zero_point: None });
                }
            }
            self.quantize_outputs(node, dtype);
        }
        let first_masked = nodes.iter().map(|node| &node.outputs[0]).find(|name| self.masked.contains(name.as_str()));
        self.plan.notices.extend(first_masked.map(|name| super::masks::notice(name)));
        Ok(())
    }
}
