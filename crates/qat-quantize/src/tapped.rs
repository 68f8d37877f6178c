//! The graph that shows the methods what each quantizer sees.

use std::collections::HashMap;

use qat_calibration::probe::Runner;
use qat_data::Dataset;
use qat_graph::{Builder, DType, Facts, Graph, Node};

use crate::float_graph::FloatGraph;
use crate::placement::{NodeInput, Placement};

/// The working graph, with a value of its own for what the readers of each quantizer see.
///
/// An activation may go both to a layer, quantized, and around it in float. Only the gradient that
/// comes back through the layer says what its rounding costs.
pub struct TappedGraph<'a> {
    pub graph: Graph,
    facts: Facts,
    /// That value for each activation with a range of its own, by its name in the user's graph.
    pub taps: HashMap<&'a str, String>,
    /// The position of each node, by the name that its first output has in the user's graph.
    positions: HashMap<&'a str, usize>,
}

impl<'a> TappedGraph<'a> {
    pub fn new(float: &FloatGraph<'a>, placement: &Placement<'a>) -> Self {
        let working = float.working;
        let mut facts = working.facts.clone();
        let mut taps = HashMap::new();
        let quantizer_of = |name: &'a str| {
            let source = working.source_name(name);
            let quantizer = placement.activations.get(source)?;
            let is_float32 = working.facts.get(name)?.dtype == DType::Float32;
            (is_float32 && placement.range_owner(source) == source).then_some(quantizer)
        };
        let b = Builder::beside(working.graph);
        for old in &working.graph.nodes {
            let mut node = old.clone();
            for (index, name) in old.inputs.iter().enumerate() {
                let Some(quantizer) = quantizer_of(name) else {
                    continue;
                };
                let read = NodeInput {
                    node: working.source_name(&old.outputs[0]),
                    index,
                };
                if !quantizer.replaces_float {
                    if !placement.quantized_reads.contains(&read) {
                        continue;
                    }
                    node.inputs[index] = b.op("Identity", &[name]);
                    facts.insert(&node.inputs[index], working.facts[name].clone());
                }
                taps.insert(working.source_name(name), node.inputs[index].clone());
            }
            for name in &old.outputs {
                if quantizer_of(name).is_some_and(|quantizer| quantizer.replaces_float) {
                    taps.insert(working.source_name(name), name.clone());
                }
            }
            b.push(node);
        }

        let nodes = b.take_nodes();
        let by_output: HashMap<&str, usize> = nodes
            .iter()
            .enumerate()
            .map(|(position, node)| (node.outputs[0].as_str(), position))
            .collect();
        let mut positions = HashMap::new();
        for old in &working.graph.nodes {
            let output = old.outputs[0].as_str();
            let id = working.source_name(output);
            // Normalizing may have put another operator in a node's place.
            let is_alike = |source: &Node| source.op_type == old.op_type;
            if float.use_def.producer(id).is_some_and(is_alike) {
                positions.insert(id, by_output[output]);
            }
        }
        Self {
            graph: Graph {
                nodes,
                ..working.graph.clone()
            },
            facts,
            taps,
            positions,
        }
    }

    /// Returns the node that stands for the user's node with this first output.
    pub fn node(&self, output: &str) -> Option<&Node> {
        Some(&self.graph.nodes[*self.positions.get(output)?])
    }

    /// Returns a runner of this graph on these samples, and otherwise like `runner`.
    pub fn runner<'r>(&'r self, runner: Runner<'r>, data: &'r Dataset) -> Runner<'r> {
        Runner {
            graph: &self.graph,
            facts: &self.facts,
            data,
            ..runner
        }
    }
}
