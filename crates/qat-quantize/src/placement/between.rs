//! Places the quantizers that each target wants around the operators that have no weights.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_calibration::layers::before_layers;
use qat_calibration::range::Grid;
use qat_graph::{DType, Node, QuantSpec, operators};
use qat_targets::layers::{interpolates, is_layer, shares_quantizer};
use qat_targets::{Target, is_byte};

use super::layers::is_normalization;
use super::{NodeInput, Placer, is_recurrent};

/// The operators for which onnxruntime has integer kernels, or that it folds into one.
const ORT_KERNELS: [&str; 8] = [
    "Add",
    "Mul",
    "Concat",
    "GlobalAveragePool",
    "Sigmoid",
    "LeakyRelu",
    "Relu",
    "Clip",
];

impl<'a> Placer<'a, '_> {
    /// Returns the positions of the floats that a node computes with. Its other inputs only say
    /// how, and must stay exact.
    fn operands(&self, node: &'a Node) -> Vec<usize> {
        let has_one_operand = shares_quantizer(node)
            || node.is_any(&["Clip", "Pow", "Pad", "Dropout", "BatchNormalization"]);
        let is_setting = |index: &usize| {
            (has_one_operand && *index > 0)
                || operators::find(node).is_some_and(|operator| operator.settings.contains(index))
        };
        (0..node.inputs.len())
            .filter(|index| {
                !is_setting(index) && self.float.float_type(&node.inputs[*index]).is_some()
            })
            .collect()
    }

    /// Quantizes each output of a node that is read. An operator that only moves or selects values
    /// passes its input's quantizer on, and any other takes `dtype`.
    fn quantize_outputs(&mut self, node: &'a Node, mut dtype: DType) {
        let needs_own_range = self.rules.target == Target::Ort && interpolates(node);
        let mut shared = None;
        if shares_quantizer(node)
            && !needs_own_range
            && let Some(input) = node.input(0)
            && let Some(quantizer) = self.placement.activations.get(input)
        {
            shared = Some(input);
            dtype = quantizer.dtype;
        }
        for output in &node.outputs {
            if self.float.is_activation(output)
                && self.float.read_counts.contains_key(output.as_str())
            {
                self.quantize_output(output, dtype, shared);
            }
        }
    }

    /// Places for onnxruntime: an 8-bit Conv ends in integers, and so does what only connects such
    /// layers. Matrix products fuse without that, and what follows the last layers is better off in
    /// float.
    pub(super) fn place_between_layers(&mut self, nodes: &[&'a Node]) {
        let before_layer = before_layers(nodes.iter().copied());
        for &node in nodes {
            let Some(dtype) = self.types(node).activations else {
                continue;
            };
            if !is_byte(dtype) || self.placement.is_absorbed(node) {
                continue;
            }
            let has_kernel = match self
                .placement
                .weights
                .get(&NodeInput::weight_of(&node.outputs[0]))
            {
                Some(grid) => {
                    let kernel_type = self.rules.target.kernel_weight_type(grid.spec, dtype);
                    node.is("Conv") && is_byte(kernel_type)
                }
                None => {
                    (node.is_any(&ORT_KERNELS) || shares_quantizer(node))
                        && node.outputs.iter().any(|name| before_layer.contains(name))
                }
            };
            let operands = if is_layer(node) {
                vec![0]
            } else {
                self.operands(node)
            };
            let is_quantized_alike = |&index: &usize| {
                self.placement
                    .activations
                    .get(node.inputs[index].as_str())
                    .is_some_and(|known| known.dtype == dtype)
            };
            if has_kernel && !operands.is_empty() && operands.iter().all(is_quantized_alike) {
                for index in operands {
                    self.quantize_input(node, index, dtype);
                }
                self.quantize_outputs(node, dtype);
            }
        }
    }

    /// Places for TensorRT, which fuses a residual Add into the Conv that ends the longer branch.
    /// That needs the other branch, the skip connection, quantized.
    pub(super) fn place_on_skip_connections(&mut self, nodes: &[&'a Node]) {
        // For each value, the most layers on any path to it.
        let mut depths: HashMap<&String, usize> = HashMap::new();
        for &node in nodes {
            let depth_of = |name: &String| depths.get(name).copied().unwrap_or(0);
            if node.is("Add")
                && let [first, second] = node.inputs.as_slice()
                && let Some(dtype) = self.types(node).activations
            {
                // A branch that ends in no Conv is `None`, which compares as the shortest.
                let [first_depth, second_depth] = [first, second]
                    .map(|name| self.ends_in_quantized_conv(name).then(|| depth_of(name)));
                let skip = if first_depth >= second_depth { 1 } else { 0 };
                let has_conv = first_depth.is_some() || second_depth.is_some();
                if has_conv && self.float.is_activation(&node.inputs[skip]) {
                    self.quantize_input(node, skip, dtype);
                }
            }
            let depth =
                node.inputs.iter().map(depth_of).max().unwrap_or(0) + usize::from(is_layer(node));
            depths.extend(node.outputs.iter().map(|name| (name, depth)));
        }
    }

    /// Whether a value has one reader, and comes from a Conv with a quantized input, perhaps
    /// through a BatchNormalization.
    fn ends_in_quantized_conv(&self, name: &'a str) -> bool {
        let (origin, _) = self
            .float
            .use_def
            .trace_back(name, |node| node.is("BatchNormalization"));
        let is_quantized_conv = |node: &Node| {
            node.is("Conv")
                && self
                    .placement
                    .quantized_reads
                    .contains(&NodeInput::of(node, 0))
        };
        self.float.only_reader(name).is_some()
            && self
                .float
                .use_def
                .producer(origin)
                .is_some_and(is_quantized_conv)
    }

    /// Places for QNN, which takes only operators with a quantizer on every side.
    pub(super) fn place_around_all(&mut self, nodes: &[&'a Node]) -> Result<()> {
        // The signals are what follows from float inputs or from tables. What follows from integer
        // inputs alone is a mask or a position, and stays exact.
        let inputs = self
            .float
            .graph
            .inputs
            .iter()
            .map(|info| info.name.as_str());
        let mut signals: HashSet<&str> = inputs
            .filter(|name| self.float.is_activation(name))
            .collect();
        for &node in nodes {
            if self.is_lookup(node)
                || node
                    .inputs
                    .iter()
                    .any(|name| signals.contains(name.as_str()))
            {
                signals.extend(
                    node.outputs
                        .iter()
                        .map(String::as_str)
                        .filter(|name| self.float.is_activation(name)),
                );
                self.place_around(node)?;
            }
        }
        let mut outputs = nodes.iter().map(|node| node.outputs[0].as_str());
        if let Some(name) = outputs.find(|name| self.masked.contains(name)) {
            self.placement.notice_mask(name);
        }
        Ok(())
    }

    /// Quantizes the operands and the outputs of one node, unless it must stay float.
    fn place_around(&mut self, node: &'a Node) -> Result<()> {
        let id = node.outputs[0].as_str();
        let Some(dtype) = self.types(node).activations else {
            return Ok(());
        };
        let is_unquantizable = node.is_any(&["Cast", "CastLike"])
            || is_recurrent(node)
            || node.subgraphs().next().is_some();
        if is_unquantizable || self.masked.contains(id) || self.placement.is_absorbed(node) {
            return Ok(());
        }
        let is_placed_as_layer = (is_layer(node) || is_normalization(node))
            && self
                .placement
                .weights
                .contains_key(&NodeInput::weight_of(id));
        if !is_placed_as_layer {
            for index in self.operands(node) {
                let name = node.inputs[index].as_str();
                if self.masked.contains(name) {
                    continue;
                }
                if self.float.is_activation(name) {
                    self.quantize_input(node, index, dtype);
                } else if self.float.weight(node, index).is_some() {
                    let grid = Grid {
                        spec: QuantSpec::per_tensor(dtype)?,
                        zero_point: None,
                    };
                    self.placement
                        .weights
                        .insert(NodeInput::of(node, index), grid);
                }
            }
        }
        self.quantize_outputs(node, dtype);
        Ok(())
    }
}
