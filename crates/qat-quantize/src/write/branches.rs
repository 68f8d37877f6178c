//! An If with layers in it. A merged decoder has the same layers in both branches, and only one was calibrated.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::{AttributeValue, Graph, Links, Node};

use super::Writer;
use crate::Target;
use crate::layers::is_layer;

impl<'a> Writer<'a> {
    /// Quantizes the branch that is taken by the plan, and the other's layers like those with the same constants.
    pub(super) fn write_branches(&mut self, old: &'a Node, taken: &str, node: &mut Node) -> Result<()> {
        let Some(AttributeValue::Graph(branch)) = old.attribute(taken) else { return Ok(()) };
        let outer = std::mem::take(&mut self.graph.nodes);
        self.add_all(branch)?;
        let written = Graph { nodes: std::mem::take(&mut self.graph.nodes), ..Graph::clone(branch) };
        for attribute in &mut node.attributes {
            if let AttributeValue::Graph(graph) = &mut attribute.value {
                let mut new =
                    if attribute.name == taken { written.clone() } else { self.mirrored(graph, branch, &written) };
                new.prune();
                new.drop_stale_declarations(graph);
                **graph = new;
            }
        }
        self.graph.nodes = outer;
        Ok(())
    }

    fn mirrored(&mut self, other: &Graph, branch: &Graph, written: &Graph) -> Graph {
        let links = Links::new(written);
        let by_name: HashMap<&str, &Node> = written.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
        let is_own = |name: &String| other.defined_names().any(|own| own == name);
        // The results of layers with blocks, with any bias.
        let mut blocked: HashSet<&String> = HashSet::new();
        for node in &other.nodes {
            let weight = usize::from(is_layer(node));
            let is_twin = |twin: &&Node| {
                twin.is(&node.kind()) && twin.input(weight) == node.input(weight) && twin.attributes == node.attributes
            };
            let has_shared_weight = (is_layer(node) || node.is("Gather"))
                && node.inputs.get(weight).is_some_and(|name| self.source.constant(name).is_some() && !is_own(name));
            let (mut copy, twin) = (node.clone(), branch.nodes.iter().filter(|_| has_shared_weight).find(is_twin));
            match twin {
                Some(twin) if self.plan.tables.contains(twin.outputs[0].as_str()) => {
                    let dequantize = links.producer(&twin.outputs[0]).filter(|node| node.is("DequantizeLinear"));
                    if let Some((dequantize, gather)) =
                        dequantize.and_then(|own| Some((own, links.producer(&own.inputs[0])?)))
                    {
                        let rows = self.names.fresh(&format!("{}_quantized", node.outputs[0]));
                        (copy.inputs[0], copy.outputs[0]) = (gather.inputs[0].clone(), rows.clone());
                        self.graph.nodes.push(copy);
                        copy = self.like(dequantize, &rows);
                        copy.outputs.clone_from(&node.outputs);
                    }
                }
                Some(twin) if is_layer(twin) => {
                    let quantized = by_name[twin.name.as_str()];
                    copy.attributes.clone_from(&quantized.attributes);
                    blocked.extend(node.outputs.iter().filter(|_| self.has_blocks(&twin.outputs[0])));
                    for (index, name) in quantized.inputs.iter().enumerate().take(node.inputs.len()) {
                        let is_shared = node.inputs[index] == twin.inputs[index] && !is_own(&node.inputs[index]);
                        if is_shared && links.producer(name).is_none() {
                            copy.inputs[index].clone_from(name);
                        } else if index == 0 || is_shared {
                            copy.inputs[index] = self.repeat_quantizer(&links, name, &node.inputs[index]);
                        }
                    }
                }
                _ if self.rules.target != Target::Ort || !node.inputs.iter().any(|name| blocked.contains(name)) => {}
                _ if node.is("Add") => blocked.extend(&node.outputs),
                _ if node.is_any(&["Relu", "Clip"]) => copy.inputs[0] = self.behind_barrier(&node.inputs[0]),
                _ => {}
            }
            self.graph.nodes.push(copy);
        }
        Graph { nodes: std::mem::take(&mut self.graph.nodes), ..other.clone() }
    }

    /// Quantizes `value` as `name` was in the written branch, if it was. Returns the result.
    fn repeat_quantizer(&mut self, links: &Links, name: &str, value: &str) -> String {
        let Some(dequantize) = links.producer(name).filter(|node| node.is("DequantizeLinear")) else {
            return value.into();
        };
        let levels = match links.producer(&dequantize.inputs[0]) {
            None => dequantize.inputs[0].clone(),
            Some(quantize) if quantize.is("QuantizeLinear") => self.push_like(quantize, value),
            Some(_) => return value.into(),
        };
        self.push_like(dequantize, &levels)
    }

    fn like(&mut self, model: &Node, input: &str) -> Node {
        let (name, outputs) = (self.names.fresh(&model.name), vec![self.names.fresh(&model.outputs[0])]);
        let mut node = Node { name, outputs, ..model.clone() };
        node.inputs[0] = input.into();
        node
    }

    fn push_like(&mut self, model: &Node, input: &str) -> String {
        let node = self.like(model, input);
        let output = node.outputs[0].clone();
        self.graph.nodes.push(node);
        output
    }
}

/// onnxruntime 1.32 fails to load a branch in which it would make a MatMulNBits of a weight from outside. So each branch
/// gets its own copy of such a weight, under one name, which export keeps alike.
pub fn move_weights_into_branches(graph: &mut Graph) {
    let mut readers: HashMap<String, usize> = HashMap::new();
    for node in &graph.nodes {
        HashSet::<&str>::from_iter(node.reads())
            .into_iter()
            .for_each(|name| *readers.entry(name.into()).or_default() += 1);
    }
    for node in graph.nodes.iter_mut().filter(|node| node.is("If")) {
        let moved: HashSet<String> = node.subgraphs().flat_map(packed_constants).collect();
        for branch in node.subgraphs_mut() {
            let read: HashSet<String> = branch.nodes.iter().flat_map(Node::reads).map(str::to_owned).collect();
            let is_moved = |name: &String| moved.contains(name) && read.contains(name) && readers.get(name) == Some(&1);
            let own = graph.initializers.iter().filter(|(name, _)| is_moved(name));
            branch.initializers.extend(own.map(|(name, stored)| (name.clone(), stored.clone())));
        }
    }
}

/// Those behind the weights of the matrix products that have blocks or a float input.
fn packed_constants(branch: &Graph) -> Vec<String> {
    let links = Links::new(branch);
    let dequantize = |node: &Node, at| links.producer(node.input(at)?).filter(|maker| maker.is("DequantizeLinear"));
    let packed = |node: &Node| {
        dequantize(node, 1).filter(|weight| weight.int("block_size") > Some(0) || dequantize(node, 0).is_none())
    };
    let products = branch.nodes.iter().filter(|node| node.is_any(&["MatMul", "Gemm"]));
    products.filter_map(packed).flat_map(|weight| weight.inputs.clone()).collect()
}
