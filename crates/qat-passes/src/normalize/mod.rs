//! From a user's model to the working graph: flat, sorted, at one opset, in float32, with its constants as
//! initializers and its batch size free.

mod batch;
mod branches;
mod constants;
mod float_types;
mod floats;
mod functions;
mod inference_mode;
mod opset;
pub(crate) mod probe;
mod scope;
mod softmax;
mod support;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Graph, Model, Node, Opaque, ValueInfo};

use crate::rewrite::{with_nodes, with_subgraphs};
pub use float_types::FloatTypes;
pub use inference_mode::to_inference_mode;
pub use scope::Scope;
pub use support::Unsupported;

/// The opsets that a model may have.
pub const OPSETS: std::ops::RangeInclusive<i64> = 10..=29;

pub struct Normalized {
    pub graph: Graph,
    /// The initializers that were `Constant` nodes.
    pub hoisted: HashSet<String>,
    /// The initializers that export cannot find in the source, such as those of a function's body.
    pub unwritable: HashSet<String>,
    /// For the output of each node that stands in the source's main graph, its name there.
    pub source_names: HashMap<String, String>,
    /// For each If by its first output, the value of its condition.
    pub conditions: HashMap<String, bool>,
    pub notices: Vec<String>,
}

/// Fails with [`Unsupported`] if the model has operators or attributes that we lack.
pub fn normalize(model: &Model, scope: &Scope) -> Result<Normalized> {
    let version = model.opset().context("the model imports no standard operators")?;
    let (oldest, newest) = (OPSETS.start(), OPSETS.end());
    ensure!(
        OPSETS.contains(&version),
        "the model has opset {version}, and {oldest} to {newest} are supported; convert it with onnx.version_converter"
    );
    ensure!(!model.graph.outputs.is_empty(), "the model has no outputs");
    let unpacked = crate::packed::unpack(model);
    let model = unpacked.as_ref().map_or(model, |unpacked| &unpacked.model);
    let mut graph = functions::inline(model)?;
    let switch = scope.fix_inputs(&mut graph)?;
    let types = FloatTypes::of(&graph);
    let mut graph = with_subgraphs(&graph, &|graph| {
        floats::check_precision(graph, &types)?;
        let plain = with_nodes(graph, graph.nodes.iter().map(plain_node).collect());
        Ok(floats::widen(&opset::raise(&plain, version, &types)?))
    })?;
    graph.sort()?;
    let (graph, renamed) = floats::cast_at_interface(&graph);
    let (mut graph, mut hoisted) = constants::hoist(&graph);
    graph.prune();
    let cut = scope.cut_tail(&mut graph)?;
    let (graph, mut conditions) = branches::inline(&graph)?;
    let (graph, from_branches) = constants::hoist(&graph);
    hoisted.extend(from_branches);
    hoisted.extend(
        model.graph.inputs.iter().map(|info| info.name.clone()).filter(|name| model.graph.constant(name).is_none()),
    );
    let (graph, tied) = batch::free(&softmax::recognize(&graph)?);
    let outer = renamed.iter().filter_map(|(outer, inner)| Some((outer.clone(), *conditions.get(inner)?)));
    conditions.extend(outer.collect::<Vec<_>>());

    let (writable, functions) = (crate::constants::writable_constants(&model.graph), functions::by_call(model));
    let in_main_graph = model.graph.nodes.iter().filter(|node| !node.is("If") && functions.get(node).is_none());
    let names = |name: &String| (renamed.get(name).unwrap_or(name).clone(), name.clone());
    Ok(Normalized {
        unwritable: graph.initializers.keys().filter(|name| !writable.contains_key(*name)).cloned().collect(),
        source_names: in_main_graph.flat_map(|node| &node.outputs).map(names).collect(),
        notices: [switch, cut, tied].into_iter().flatten().collect(),
        conditions,
        graph,
        hoisted,
    })
}

/// The user's model without functions, sorted, and at this opset if it had a lower one. All else stays as it was.
pub fn flattened(source: &Model, least_opset: i64) -> Result<Model> {
    let (mut model, version) = (source.clone(), source.opset().context("the model imports no standard operators")?);
    model.graph = functions::inline(source)?;
    for import in source.functions.iter().flat_map(|function| &function.opsets) {
        model.opsets.extend(model.opsets.iter().all(|(domain, _)| *domain != import.0).then(|| import.clone()));
    }
    let called: HashSet<String> =
        model.graph.with_nested().iter().flat_map(|graph| &graph.nodes).map(Node::kind).collect();
    let is_called = |function: &qat_graph::Function| called.contains(&format!("{}.{}", function.domain, function.name));
    if !model.functions.iter().any(is_called) {
        model.functions.clear();
    }
    sort_nested(&mut model.graph)?;
    if version < least_opset {
        for node in model.graph.with_nested().into_iter().flat_map(|graph| &graph.nodes) {
            opset::ensure_writable(node, version, least_opset)?;
        }
        let types = FloatTypes::of(&model.graph);
        let raise = |graph: &Graph| {
            Ok(Graph { nodes: opset::raise_to(graph, version, least_opset, &types)?.nodes, ..graph.clone() })
        };
        model.graph = with_subgraphs(&model.graph, &raise)?;
        let standard = model.opsets.iter_mut().filter(|(domain, _)| domain.is_empty() || domain == "ai.onnx");
        standard.for_each(|(_, version)| *version = least_opset);
    }
    // The types that come with an opset need its IR version, and from 4 on a constant need not be an input.
    model.ir_version = model.ir_version.max(match least_opset {
        21.. => 10,
        19.. => 9,
        13.. => 7,
        _ => 4,
    });
    Ok(model)
}

/// Sorts a graph and each of its subgraphs.
fn sort_nested(graph: &mut Graph) -> Result<()> {
    graph.sort()?;
    for node in graph.nodes.iter_mut().filter(|node| node.subgraphs().next().is_some()) {
        let captured: Vec<String> = node.reads().into_iter().map(str::to_owned).collect();
        for inner in node.subgraphs_mut() {
            // While it is sorted, a subgraph takes the values from outside as inputs.
            let own: HashSet<String> = inner.defined_names().map(str::to_owned).collect();
            let count = inner.inputs.len();
            let outside = captured.iter().filter(|name| !own.contains(*name));
            inner.inputs.extend(outside.map(|name| ValueInfo::new(name, DType::Float32, [])));
            sort_nested(inner)?;
            inner.inputs.truncate(count);
        }
    }
    Ok(())
}

/// Drops what does not affect results, and the other spellings of standard operators.
fn plain_node(node: &Node) -> Node {
    let mut node = Node { rest: Opaque::default(), ..node.clone() };
    if node.domain == "ai.onnx" || node.is_any(&["com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"]) {
        node.domain.clear();
    }
    while node.inputs.pop_if(|name| name.is_empty()).is_some() {}
    // Split counts its outputs, read or not.
    while !node.is("Split") && node.outputs.pop_if(|name| name.is_empty()).is_some() {}
    node
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, model, node};

    #[test]
    fn opsets_out_of_range_are_refused() {
        let error = normalize(&model(graph(&[2], &[], [node("y = Relu x")]), 9), &Scope::default()).err().unwrap();
        assert!(error.to_string().contains("opset 9, and 10 to 29 are supported"));
    }
}
