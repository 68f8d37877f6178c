//! Finds the layers that can be quantized, and the values and quantizers that lead to them.

use std::collections::HashSet;

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::operators::moves_elements;
use qat_graph::{Node, UseDef};
use qat_passes::analysis::AnalyzedModel;
use qat_targets::layers::is_layer;

/// Returns the values that some layer depends on. The nodes must be in topological order.
pub fn before_layers<'a>(nodes: impl DoubleEndedIterator<Item = &'a Node>) -> HashSet<&'a String> {
    let mut found = HashSet::new();
    for node in nodes.rev() {
        if is_layer(node) || node.outputs.iter().any(|name| found.contains(name)) {
            found.extend(&node.inputs);
        }
    }
    found
}

/// Lists the quantized layers in the model's scope by name, each with the outputs of the quantizers
/// on its input and on its weight.
pub fn layers_of(model: &AnalyzedModel) -> Result<IndexMap<String, Vec<String>>> {
    let graph = &model.fused()?.graph;
    let use_def = UseDef::new(graph);
    let is_quantized = |name: &&str| {
        use_def
            .producer(name)
            .is_some_and(|node| node.is("qat.FakeQuant"))
    };
    let mut layers = IndexMap::new();
    for node in graph.nodes.iter().filter(|node| is_layer(node)) {
        let operands = node
            .inputs
            .iter()
            .take(2)
            .map(|name| use_def.trace_back(name, moves_elements).0);
        let quantizers: Vec<String> = operands.filter(is_quantized).map(str::to_owned).collect();
        let name = if node.name.is_empty() {
            &node.outputs[0]
        } else {
            &node.name
        };
        layers.insert(name.clone(), quantizers);
    }
    layers.retain(|_, quantizers| !quantizers.is_empty());
    Ok(layers)
}
