//! Puts the placed quantizers into the user's graph.
//!
//! An activation gets a QuantizeLinear and a DequantizeLinear. A weight becomes integers behind a
//! DequantizeLinear (`weights`). So do those in branches and loops (`subgraphs`).

mod subgraphs;
mod weights;

use std::collections::HashMap;

use anyhow::{Context, Result};
use qat_calibration::range::{Fit, parameter_tensors, storable};
use qat_graph::{DType, Graph, Names, Node, QuantSpec, QuantSpecExt, Tensor};
use qat_passes::constants::replace_constants;
use qat_targets::Target;

use crate::adapt::barrier;
use crate::draft::Draft;
use crate::inlined::InlinedSubgraphs;
use crate::placement::{NodeInput, RangeRule};
pub use subgraphs::move_weights_inside;
use weights::StoredWeight;

/// Returns the QDQ form of the `original` graph, which still has the `subgraphs` that the draft's
/// graph inlines.
pub fn write<'a>(
    original: &'a Graph,
    subgraphs: &'a InlinedSubgraphs,
    draft: &'a Draft<'a, 'a>,
) -> Result<Graph> {
    let mut biases = HashMap::new();
    for read in draft.weight_reads()? {
        if let Some(correction) = &draft.weights.get(read.name, &read.grid).correction {
            let name = &correction.bias;
            let corrected = correction.applied_to(draft.weights.float_values(name));
            let float_type = draft.float.float_type(name).unwrap_or(DType::Float32);
            biases.insert(name.clone(), corrected.cast(float_type));
        }
    }
    let mut writer = Writer {
        draft,
        subgraphs,
        biases,
        graph: Graph {
            nodes: Vec::new(),
            ..original.clone()
        },
        names: Names::of(original),
        dequantized: HashMap::new(),
        activation_parameters: HashMap::new(),
        weights: Vec::new(),
    };
    writer.add_nodes(original)?;
    let mut graph = writer.graph;
    replace_constants(&mut graph, &writer.biases);
    if draft.rules.target == Target::Ort {
        move_weights_inside(&mut graph);
    }
    graph.prune();
    graph.drop_stale_declarations(original);
    Ok(graph)
}

/// The QDQ graph in the making.
struct Writer<'a> {
    draft: &'a Draft<'a, 'a>,
    subgraphs: &'a InlinedSubgraphs,
    /// The corrected biases, by name.
    biases: HashMap<String, Tensor>,
    graph: Graph,
    names: Names,
    /// For each quantized activation, the output of its DequantizeLinear.
    dequantized: HashMap<&'a str, String>,
    /// The stored scale and zero point of each activation that has a range of its own.
    activation_parameters: HashMap<&'a str, Parameters>,
    /// The weights written so far, which layers share where they can.
    weights: Vec<StoredWeight<'a>>,
}

/// The names of a quantizer's two constants.
#[derive(Clone)]
struct Parameters {
    scale: String,
    zero_point: String,
}

impl Parameters {
    /// Returns the inputs of a QuantizeLinear or DequantizeLinear that converts this value.
    fn inputs<'a>(&'a self, value: &'a str) -> [&'a str; 3] {
        [value, &self.scale, &self.zero_point]
    }
}

impl<'a> Writer<'a> {
    /// Quantizes the inputs of a graph or subgraph, and copies its nodes, except those that a
    /// quantizer replaces.
    fn add_nodes(&mut self, graph: &'a Graph) -> Result<()> {
        for info in &graph.inputs {
            self.quantize_activation(&info.name, &info.name)?;
        }
        for node in &graph.nodes {
            if !self.draft.placement.is_absorbed(node) {
                self.add_node(node).with_context(|| node.describe())?;
            }
        }
        Ok(())
    }

    /// Copies one node, with the quantizers of its inputs and outputs.
    fn add_node(&mut self, old: &'a Node) -> Result<()> {
        let placement = &self.draft.placement;
        let id = old.output(0).unwrap_or_default();
        if placement.tables.contains_key(id) {
            return self.add_lookup(old);
        }
        let mut node = old.clone();
        if let Some(inlined) = self.subgraphs.get(id) {
            self.write_subgraphs(old, inlined, &mut node)?;
        }
        for (index, name) in old.inputs.iter().enumerate() {
            if placement.reads_quantized(old, index) {
                node.inputs[index].clone_from(&self.dequantized[name.as_str()]);
            } else if let Some(grid) = placement.weights.get(&NodeInput::of(old, index)) {
                self.quantize_weight(old, index, grid, &mut node)?;
            }
        }
        if self.would_hide_blocks(old) && node.inputs[0] == old.inputs[0] {
            node.inputs[0] = self.add_barrier(&old.inputs[0]);
        }

        // Where a quantizer replaces the Relu or Clip after the node, the node makes that output.
        let outputs: Vec<&str> = old
            .outputs
            .iter()
            .map(|name| {
                placement
                    .absorbed
                    .get(name.as_str())
                    .copied()
                    .unwrap_or(name)
            })
            .collect();
        node.outputs = outputs
            .iter()
            .map(|name| self.name_before_quantizer(name))
            .collect();
        self.graph.nodes.push(node.clone());
        for (name, float_name) in outputs.into_iter().zip(&node.outputs) {
            self.quantize_activation(name, float_name)?;
        }
        Ok(())
    }

    /// Returns the name for an activation's float value. The graph's outputs and what subgraphs
    /// read cannot be rewired, so there the quantized value takes over the name.
    fn name_before_quantizer(&mut self, name: &str) -> String {
        let Draft {
            float, placement, ..
        } = self.draft;
        let must_keep_name = float
            .read_counts
            .get(name)
            .is_some_and(|&count| count > float.use_def.readers(name).len());
        let replaces_float = placement
            .activations
            .get(name)
            .is_some_and(|quantizer| quantizer.replaces_float);
        if must_keep_name && replaces_float {
            self.names.fresh(&format!("{name}_float"))
        } else {
            name.into()
        }
    }

    /// Returns the scale and zero point of a quantized activation, as the file will hold them.
    fn activation_fit(&self, name: &'a str) -> Fit {
        let owner = self.draft.placement.range_owner(name);
        let fit = self.draft.ranges.fits[owner];
        match self.draft.placement.activations[owner].range {
            RangeRule::Fixed(_) => fit,
            _ => Fit {
                scale: storable(fit.scale, self.float_type(name)),
                ..fit
            },
        }
    }

    /// Returns the type of a float value, which its scale must have too.
    fn float_type(&self, name: &str) -> DType {
        self.draft.float.float_type(name).unwrap_or(DType::Float32)
    }

    /// Adds the QuantizeLinear and DequantizeLinear of an activation, if it is quantized. Its float
    /// value is now called `float_name`.
    fn quantize_activation(&mut self, name: &'a str, float_name: &str) -> Result<()> {
        let placement = &self.draft.placement;
        let Some(quantizer) = placement.activations.get(name) else {
            return Ok(());
        };
        let spec = QuantSpec::per_tensor(quantizer.dtype)?;
        let owner = placement.range_owner(name);
        if !self.activation_parameters.contains_key(owner) {
            let tensors = parameter_tensors(
                &[self.activation_fit(name)],
                &[],
                self.float_type(name),
                spec.dtype,
            );
            let stored = self.store_parameters(owner, tensors);
            self.activation_parameters.insert(owner, stored);
        }
        let parameters = self.activation_parameters[owner].clone();
        let levels = self.names.fresh(&format!("{name}_quantized"));
        let output = if float_name == name {
            self.names.fresh(&format!("{name}_dequantized"))
        } else {
            name.into()
        };
        self.add_q_or_dq(
            "QuantizeLinear",
            name,
            parameters.inputs(float_name),
            &levels,
            &spec,
        );
        self.add_q_or_dq(
            "DequantizeLinear",
            name,
            parameters.inputs(&levels),
            &output,
            &spec,
        );
        self.dequantized.insert(name, output);
        Ok(())
    }

    /// Whether the node is a Relu or Clip after a layer with blocks, or after that layer's bias.
    /// onnxruntime makes no MatMulNBits of a layer that one follows.
    fn would_hide_blocks(&self, node: &Node) -> bool {
        if self.draft.rules.target != Target::Ort || !node.is_any(&["Relu", "Clip"]) {
            return false;
        }
        let input = &node.inputs[0];
        let adds_bias =
            |add: &Node| add.is("Add") && add.inputs.iter().any(|name| self.has_blocks(name));
        self.has_blocks(input)
            || self
                .draft
                .float
                .use_def
                .producer(input)
                .is_some_and(adds_bias)
    }

    /// Whether this value is the output of a layer whose weight is quantized in blocks.
    fn has_blocks(&self, name: &str) -> bool {
        self.draft
            .placement
            .weights
            .get(&NodeInput::weight_of(name))
            .is_some_and(|grid| grid.spec.block_size > 0)
    }

    /// Adds a barrier after a value, and returns its output.
    fn add_barrier(&mut self, name: &str) -> String {
        let node = barrier(name, &mut self.names);
        self.push(node)
    }

    /// Adds a node, and returns its first output.
    fn push(&mut self, node: Node) -> String {
        let output = node.outputs[0].clone();
        self.graph.nodes.push(node);
        output
    }

    /// Stores the scale and the zero point for the value with this name.
    fn store_parameters(&mut self, name: &str, [scale, zero_point]: [Tensor; 2]) -> Parameters {
        Parameters {
            scale: self.store(&format!("{name}_scale"), scale),
            zero_point: self.store(&format!("{name}_zero_point"), zero_point),
        }
    }

    /// Stores a constant under a fresh name that starts with `stem`, and returns that name.
    fn store(&mut self, stem: &str, tensor: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.graph.set_constant(&name, tensor);
        name
    }

    /// Adds a QuantizeLinear or DequantizeLinear, named after the value that it is for.
    fn add_q_or_dq(
        &mut self,
        operator: &str,
        value: &str,
        inputs: [&str; 3],
        output: &str,
        spec: &QuantSpec,
    ) {
        let mut node = Node::new(operator, &inputs, &[output]);
        node.name = self.names.fresh(&format!("{value}_{operator}"));
        node.attributes = spec.to_attributes();
        node.attributes
            .retain(|attribute| ["axis", "block_size"].contains(&attribute.name.as_str()));
        self.graph.nodes.push(node);
    }
}
