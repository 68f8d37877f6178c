//! Quantizes the branches of an If, and the body of a Loop or a Scan.
//!
//! Often only one branch was calibrated. A merged decoder has the same layers in its other branch,
//! so each of those copies the quantizers of its twin: the node with the same operator, attributes
//! and weight.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use qat_graph::{AttributeValue, Graph, Names, Node, Stored, UseDef};
use qat_targets::Target;
use qat_targets::layers::is_layer;

use super::Writer;

impl<'a> Writer<'a> {
    /// Quantizes the subgraphs of `node`, the copy of `old`. The placement covers those in the
    /// `inlined` attributes.
    pub(super) fn write_subgraphs(
        &mut self,
        old: &'a Node,
        inlined: &[&str],
        node: &mut Node,
    ) -> Result<()> {
        // The writer's list of nodes serves each subgraph in turn.
        let outer_nodes = std::mem::take(&mut self.graph.nodes);
        let mut placed = Vec::new();
        for &name in inlined {
            if let Some(AttributeValue::Graph(float)) = old.attribute(name) {
                self.add_nodes(float)?;
                let quantized = Graph {
                    nodes: std::mem::take(&mut self.graph.nodes),
                    ..Graph::clone(float)
                };
                placed.push((float, quantized));
            }
        }
        for attribute in &mut node.attributes {
            let AttributeValue::Graph(subgraph) = &mut attribute.value else {
                continue;
            };
            let mut quantized = match inlined.iter().position(|&name| name == attribute.name) {
                Some(position) => placed[position].1.clone(),
                None => self.mirror(subgraph, placed[0].0, &placed[0].1),
            };
            quantized.prune();
            quantized.drop_stale_declarations(subgraph);
            **subgraph = quantized;
        }
        self.graph.nodes = outer_nodes;
        Ok(())
    }

    /// Quantizes the `other` branch like the taken one, which is given before and after quantizing.
    fn mirror(&mut self, other: &Graph, taken_float: &Graph, taken_quantized: &Graph) -> Graph {
        let use_def = UseDef::new(taken_quantized);
        let by_name: HashMap<&str, &Node> = taken_quantized
            .nodes
            .iter()
            .map(|node| (node.name.as_str(), node))
            .collect();
        // The outputs of layers with blocks, and those outputs with a bias added.
        let mut after_blocks: HashSet<&String> = HashSet::new();
        for node in &other.nodes {
            let twin = self.find_twin(node, other, taken_float);
            let mut copy = node.clone();
            if let Some(twin) = twin
                && self
                    .draft
                    .placement
                    .tables
                    .contains_key(twin.outputs[0].as_str())
            {
                copy = self.mirror_lookup(node, twin, &use_def).unwrap_or(copy);
            } else if let Some(twin) = twin
                && is_layer(twin)
            {
                if self.has_blocks(&twin.outputs[0]) {
                    after_blocks.extend(&node.outputs);
                }
                copy = self.mirror_layer(node, other, twin, by_name[twin.name.as_str()], &use_def);
            } else if self.draft.rules.target == Target::Ort
                && node.inputs.iter().any(|name| after_blocks.contains(name))
            {
                // As in the taken branch, a Relu or Clip must not hide the blocks from onnxruntime.
                if node.is("Add") {
                    after_blocks.extend(&node.outputs);
                } else if node.is_any(&["Relu", "Clip"]) {
                    copy.inputs[0] = self.add_barrier(&node.inputs[0]);
                }
            }
            self.graph.nodes.push(copy);
        }
        Graph {
            nodes: std::mem::take(&mut self.graph.nodes),
            ..other.clone()
        }
    }

    /// Returns the twin in the `taken` branch of a layer or lookup of the `other` branch.
    fn find_twin<'g>(&self, node: &Node, other: &Graph, taken: &'g Graph) -> Option<&'g Node> {
        let weight_index = if is_layer(node) {
            1
        } else if node.is("Gather") {
            0
        } else {
            return None;
        };
        let weight = node.inputs.get(weight_index)?;
        if self.draft.float.constant(weight).is_none() || defines(other, weight) {
            return None;
        }
        taken.nodes.iter().find(|twin| {
            twin.is(&node.kind())
                && twin.input(weight_index) == node.input(weight_index)
                && twin.attributes == node.attributes
        })
    }

    /// Adds a Gather from the twin's quantized table, and returns the DequantizeLinear that is to
    /// follow it. `use_def` are those of the quantized taken branch.
    fn mirror_lookup(&mut self, node: &Node, twin: &Node, use_def: &UseDef) -> Option<Node> {
        let twin_dequantize = use_def
            .producer(&twin.outputs[0])
            .filter(|node| node.is("DequantizeLinear"))?;
        let twin_gather = use_def.producer(&twin_dequantize.inputs[0])?;
        let mut gather = node.clone();
        gather.inputs[0].clone_from(&twin_gather.inputs[0]);
        gather.outputs[0] = self.names.fresh(&format!("{}_quantized", node.outputs[0]));
        let rows = self.push(gather);
        Some(Node {
            outputs: node.outputs.clone(),
            ..self.copy_with_input(twin_dequantize, &rows)
        })
    }

    /// Returns a layer of the `other` branch with the quantizers that its twin has been given.
    fn mirror_layer(
        &mut self,
        node: &Node,
        other: &Graph,
        twin: &Node,
        quantized_twin: &Node,
        use_def: &UseDef,
    ) -> Node {
        let mut copy = Node {
            attributes: quantized_twin.attributes.clone(),
            ..node.clone()
        };
        for (index, (input, twin_input)) in
            node.inputs.iter().zip(&quantized_twin.inputs).enumerate()
        {
            let is_shared = *input == twin.inputs[index] && !defines(other, input);
            if is_shared && use_def.producer(twin_input).is_none() {
                // The twin reads it from outside the If, where this branch can read it too.
                copy.inputs[index].clone_from(twin_input);
            } else if index == 0 || is_shared {
                copy.inputs[index] = self.repeat_quantizer(use_def, twin_input, input);
            }
        }
        copy
    }

    /// Gives `input` the quantizer that `twin_input` comes from, if it comes from one. Returns the
    /// value to read.
    fn repeat_quantizer(&mut self, use_def: &UseDef, twin_input: &str, input: &str) -> String {
        let Some(dequantize) = use_def
            .producer(twin_input)
            .filter(|node| node.is("DequantizeLinear"))
        else {
            return input.into();
        };
        let levels = match use_def.producer(&dequantize.inputs[0]) {
            None => dequantize.inputs[0].clone(),
            Some(cast) if cast.is("Cast") => {
                let copy = self.copy_with_input(cast, &cast.inputs[0]);
                self.push(copy)
            }
            Some(quantize) if quantize.is("QuantizeLinear") => {
                let copy = self.copy_with_input(quantize, input);
                self.push(copy)
            }
            Some(_) => return input.into(),
        };
        let copy = self.copy_with_input(dequantize, &levels);
        self.push(copy)
    }

    /// Returns a copy of a node with another first input, and with a fresh name and output.
    fn copy_with_input(&mut self, template: &Node, input: &str) -> Node {
        let name = self.names.fresh(&template.name);
        let output = self.names.fresh(&template.outputs[0]);
        let mut node = Node {
            name,
            outputs: vec![output],
            ..template.clone()
        };
        node.inputs[0] = input.into();
        node
    }
}

/// Whether a branch has a value of its own by this name.
fn defines(branch: &Graph, name: &str) -> bool {
    branch.defined_names().any(|own| own == name)
}

/// Gives each subgraph its own copy of the weights that onnxruntime packs into a MatMulNBits.
///
/// onnxruntime 1.32 fails to load a subgraph in which it would pack a weight from outside. The copies
/// in the two branches of an If have one name, so that export keeps them alike.
pub fn move_weights_inside(graph: &mut Graph) {
    fn move_into(
        subgraph: &mut Graph,
        constants: &Constants,
        is_shared: &dyn Fn(&str) -> bool,
        names: &mut Names,
    ) {
        for name in IndexSet::<String>::from_iter(packed_constants(subgraph)) {
            let Some(stored) = constants.get(&name) else {
                continue;
            };
            // No subgraph may hide a name of the graph around it.
            let own_name = if is_shared(&name) {
                names.fresh(&name)
            } else {
                name.clone()
            };
            subgraph.rename(&name, &own_name);
            subgraph.initializers.insert(own_name, stored.clone());
        }
        for inner in subgraph.nodes.iter_mut().flat_map(Node::subgraphs_mut) {
            move_into(inner, constants, is_shared, names);
        }
    }
    if graph
        .nodes
        .iter()
        .all(|node| node.subgraphs().next().is_none())
    {
        return;
    }
    // A constant stays where it is if any graph reads it and does not pack it.
    let mut staying: HashSet<String> = HashSet::new();
    for (position, part) in graph.with_nested().into_iter().enumerate() {
        let packed = if position == 0 {
            Vec::new()
        } else {
            packed_constants(part)
        };
        let read = part.nodes.iter().flat_map(|node| &node.inputs);
        staying.extend(read.filter(|name| !packed.contains(name)).cloned());
    }
    let mut names = Names::of(graph);
    for subgraph in graph.nodes.iter_mut().flat_map(Node::subgraphs_mut) {
        move_into(
            subgraph,
            &graph.initializers,
            &|name| staying.contains(name),
            &mut names,
        );
    }
}

/// A graph's initializers.
type Constants = IndexMap<String, Stored>;

/// Returns the constants behind the weights that onnxruntime packs: those of the MatMul and Gemm
/// nodes that have blocks or a float input.
fn packed_constants(branch: &Graph) -> Vec<String> {
    let use_def = UseDef::new(branch);
    let dequantize_at = |node: &Node, index| {
        use_def
            .producer(node.input(index)?)
            .filter(|producer| producer.is("DequantizeLinear"))
    };
    let mut constants = Vec::new();
    for node in branch
        .nodes
        .iter()
        .filter(|node| node.is_any(&["MatMul", "Gemm"]))
    {
        if let Some(weight) = dequantize_at(node, 1)
            && (weight.int("block_size") > Some(0) || dequantize_at(node, 0).is_none())
        {
            constants.extend_from_slice(&weight.inputs);
        }
    }
    constants
}
