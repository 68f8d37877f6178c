//! Flattens a model that will be written out again, and so must keep all that normalizing drops.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::{DType, Function, Graph, Model, Node, ValueInfo};

use super::float_types::FloatTypes;
use super::{functions, opset, opset_of, unfuse};
use crate::rewrite::with_subgraphs;

/// Returns the user's model without functions, sorted, and at `min_opset` if it had a lower one.
/// All else stays as it was.
pub fn flattened(source: &Model, min_opset: i64) -> Result<Model> {
    let version = opset_of(source)?;
    let mut model = without_calls(source)?;
    sort_nested(&mut model.graph)?;
    if (model.graph.with_nested().iter()).any(|graph| graph.nodes.iter().any(unfuse::is_fused)) {
        let types = FloatTypes::of(&model.graph);
        replace_nodes(&mut model, |graph| unfuse::unfused(graph, version, &types))?;
    }
    if version < min_opset {
        raise_opset(&mut model, version, min_opset)?;
    }
    if model.ir_version < 4 {
        // Every constant had to be an input too. From IR 4 on, that would let a caller replace it,
        // so that no engine could fold it.
        let graph = &mut model.graph;
        (graph.inputs).retain(|info| !graph.initializers.contains_key(&info.name));
    }
    model.ir_version = model.ir_version.max(min_ir_version(min_opset));
    Ok(model)
}

/// Inlines the model's functions, and imports the domains that their bodies use.
fn without_calls(source: &Model) -> Result<Model> {
    let mut model = source.clone();
    model.graph = functions::inline(source)?;
    for (domain, version) in source
        .functions
        .iter()
        .flat_map(|function| &function.opsets)
    {
        model.import_opset(domain, *version);
    }
    // A call stays where we have an operator of the function's name, and other engines may not.
    let kinds: HashSet<String> = model
        .graph
        .with_nested()
        .iter()
        .flat_map(|graph| &graph.nodes)
        .map(Node::kind)
        .collect();
    let is_called =
        |function: &Function| kinds.contains(&format!("{}.{}", function.domain, function.name));
    if !model.functions.iter().any(is_called) {
        model.functions.clear();
    }
    Ok(model)
}

/// Moves the model from opset `version` to `target`.
fn raise_opset(model: &mut Model, version: i64, target: i64) -> Result<()> {
    for node in model
        .graph
        .with_nested()
        .into_iter()
        .flat_map(|graph| &graph.nodes)
    {
        opset::ensure_writable(node, version, target)?;
    }
    let types = FloatTypes::of(&model.graph);
    replace_nodes(model, |graph| opset::raise(graph, version, target, &types))?;
    for (domain, imported) in &mut model.opsets {
        if domain.is_empty() || domain == "ai.onnx" {
            *imported = target;
        }
    }
    Ok(())
}

/// Gives the model's graph and its subgraphs the nodes that a pass makes of them.
fn replace_nodes(model: &mut Model, pass: impl Fn(&Graph) -> Result<Graph>) -> Result<()> {
    model.graph = with_subgraphs(&model.graph, &|graph| {
        Ok(Graph {
            nodes: pass(graph)?.nodes,
            ..graph.clone()
        })
    })?;
    Ok(())
}

/// Returns the IR version that has the types of an opset. From 4 on, a constant need not be an
/// input.
fn min_ir_version(opset: i64) -> i64 {
    match opset {
        25.. => 13,
        21.. => 10,
        19.. => 9,
        13.. => 7,
        _ => 4,
    }
}

/// Sorts a graph and each of its subgraphs.
fn sort_nested(graph: &mut Graph) -> Result<()> {
    graph.sort()?;
    for node in graph
        .nodes
        .iter_mut()
        .filter(|node| node.subgraphs().next().is_some())
    {
        let captured: Vec<String> = node.reads().into_iter().map(str::to_owned).collect();
        for inner in node.subgraphs_mut() {
            // While it is sorted, a subgraph takes the values from outside as inputs.
            let own: HashSet<String> = inner.defined_names().map(str::to_owned).collect();
            let input_count = inner.inputs.len();
            let outside = captured.iter().filter(|name| !own.contains(*name));
            inner
                .inputs
                .extend(outside.map(|name| ValueInfo::new(name, DType::Float32, [])));
            sort_nested(inner)?;
            inner.inputs.truncate(input_count);
        }
    }
    Ok(())
}
