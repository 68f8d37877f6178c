//! Brings a user's model, the *source*, to the one form that the passes expect: functions
//! inlined, control flow flat, topologically sorted, at one opset, in float32, with its constants as
//! initializers and, where possible, a dynamic batch size.

mod batch;
mod cache_sizes;
mod constants;
mod control;
mod flatten;
mod float_types;
mod floats;
mod functions;
mod inference_mode;
mod opset;
mod random_keys;
mod retired;
mod scope;
mod softmax;
mod spectra;
mod support;
mod tail;
mod unfuse;

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use qat_graph::{Graph, Model, Node, Opaque};

use crate::constants::writable_constants;
use crate::integer_forms::lower;
use crate::packed::freeze;
use crate::rewrite::{with_nodes, with_subgraphs};
pub use control::ControlFlow;
pub use flatten::flattened;
pub use float_types::FloatTypes;
use functions::Functions;
pub use inference_mode::to_inference_mode;
pub use scope::Scope;
pub(crate) use scope::{CACHE_SWITCH, fact_of_end};
pub use support::Unsupported;

/// The opsets that a model may have.
pub const OPSETS: RangeInclusive<i64> = 7..=29;

/// A normalized graph, and what relates its values to those of the source.
pub struct Normalized {
    /// The graph. It still has Q and DQ nodes, and composite operators.
    pub graph: Graph,
    /// The initializers that were `Constant` nodes, which are less likely to be weights. It also
    /// names the source's inputs, as those that the scope fixes become initializers too.
    pub hoisted: HashSet<String>,
    /// The initializers that export cannot find in the source, such as those of a function's body.
    pub unwritable: HashSet<String>,
    /// The source's name for each output of a node of its main graph, by the name in `graph`.
    pub source_names: HashMap<String, String>,
    /// What has become of each If, Loop and Scan.
    pub control: ControlFlow,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
}

/// Normalizes the part of a model that `scope` covers. Call it through an
/// [`AnalyzedModel`](crate::analysis::AnalyzedModel), which caches the result.
///
/// Fails with [`Unsupported`] if the model has operators or attributes that we lack.
pub(crate) fn normalize(model: &Model, scope: &Scope) -> Result<Normalized> {
    // A model of classical machine learning may have no standard operator.
    let has_standard = model.graph.nodes.iter().any(|node| node.domain.is_empty());
    let version = opset_of(model).or_else(|error| {
        if has_standard {
            Err(error)
        } else {
            Ok(qat_graph::OPSET)
        }
    })?;
    ensure!(
        OPSETS.contains(&version),
        "the model has opset {version}, and {} to {} are supported; \
         convert it with onnx.version_converter",
        OPSETS.start(),
        OPSETS.end()
    );
    ensure!(!model.graph.outputs.is_empty(), "the model has no outputs");
    let lowered = lower(model)?;
    let model = lowered.as_ref().map_or(model, |lowered| &lowered.model);
    // Packed weights get standard readers, so that no later pass has to know onnxruntime's.
    let frozen = freeze(model);
    let model = frozen.as_ref().unwrap_or(model);
    let mut notices = Vec::new();

    let mut graph = functions::inline(model)?;
    notices.extend(scope.fix_inputs(&mut graph)?);
    let mut graph = at_our_opset_in_float32(&graph, version)?;
    graph.sort()?;
    let (graph, inner_names) = floats::cast_at_interface(&graph);
    let (mut graph, mut hoisted) = constants::hoist(&graph);
    graph.prune();
    cache_sizes::fix(&mut graph);
    // Drops unsupported nodes at the end, such as a detector's NonMaxSuppression.
    notices.extend(tail::cut(&mut graph, scope)?);

    let (graph, mut control) = control::flatten(&graph)?;
    // Flattening has brought the subgraphs' `Constant` nodes into the main graph.
    let (graph, from_branches) = constants::hoist(&graph);
    hoisted.extend(from_branches);
    let inputs = model
        .graph
        .inputs
        .iter()
        .filter(|info| model.graph.constant(&info.name).is_none());
    hoisted.extend(inputs.map(|info| info.name.clone()));
    // A graph output that is not float32 was renamed to make room for its Cast. If control flow
    // makes it, that must be found under the source's name too.
    for (outer, inner) in &inner_names {
        if let Some(&condition) = control.conditions.get(inner) {
            control.conditions.insert(outer.clone(), condition);
        }
        if let Some(tokens) = control.tokens.get(inner).cloned() {
            control.tokens.insert(outer.clone(), tokens);
        }
    }

    let (mut graph, batch_notice) = batch::free(&softmax::recognize(&graph)?);
    notices.extend(batch_notice);
    if !scope.is_whole && scope.ends.is_empty() {
        notices.extend(spectra::add(&mut graph)?);
    }
    random_keys::add(&mut graph);

    let writable = writable_constants(&model.graph);
    Ok(Normalized {
        unwritable: graph
            .initializers
            .keys()
            .filter(|name| !writable.contains_key(*name))
            .cloned()
            .collect(),
        source_names: source_names(model, &inner_names),
        notices,
        control,
        graph,
        hoisted,
    })
}

fn opset_of(model: &Model) -> Result<i64> {
    model
        .opset()
        .context("the model imports no standard operators")
}

/// Rewrites a graph of opset `version`, and its subgraphs, at our opset and in float32.
fn at_our_opset_in_float32(graph: &Graph, version: i64) -> Result<Graph> {
    let types = FloatTypes::of(graph);
    with_subgraphs(graph, &|graph| {
        floats::check_precision(graph, &types)?;
        let plain = with_nodes(graph, graph.nodes.iter().map(plain_node).collect());
        let plain = unfuse::unfused(&plain, version, &types)?;
        let raised = opset::raise(&plain, version, qat_graph::OPSET, &types)?;
        Ok(floats::widen(&raised))
    })
}

/// Returns the node without its metadata and its trailing omitted inputs and outputs. `ai.onnx`
/// operators and Microsoft's Q and DQ move to the default domain.
fn plain_node(node: &Node) -> Node {
    let mut node = Node {
        rest: Opaque::default(),
        ..node.clone()
    };
    if node.domain == "ai.onnx"
        || node.is_any(&[
            "com.microsoft.QuantizeLinear",
            "com.microsoft.DequantizeLinear",
        ])
    {
        node.domain.clear();
    }
    drop_omitted_at_end(&mut node.inputs);
    // Split's outputs, omitted ones included, say how many parts it makes.
    if !node.is("Split") {
        drop_omitted_at_end(&mut node.outputs);
    }
    node
}

fn drop_omitted_at_end(names: &mut Vec<String>) {
    while names.last().is_some_and(String::is_empty) {
        names.pop();
    }
}

/// Returns [`Normalized::source_names`]. `inner_names` holds the values that were renamed to make
/// room for a Cast.
fn source_names(model: &Model, inner_names: &HashMap<String, String>) -> HashMap<String, String> {
    let functions = Functions::of(model);
    let mut names = HashMap::new();
    // Branches and function calls have been replaced by their bodies.
    for node in model
        .graph
        .nodes
        .iter()
        .filter(|node| !node.is("If") && functions.called_by(node).is_none())
    {
        for name in &node.outputs {
            names.insert(inner_names.get(name).unwrap_or(name).clone(), name.clone());
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, model, node};

    #[test]
    fn opsets_out_of_range_are_refused() {
        let error = normalize(
            &model(graph(&[2], &[], [node("y = Relu x")]), 6),
            &Scope::default(),
        )
        .err()
        .unwrap();
        assert!(
            error
                .to_string()
                .contains("opset 6, and 7 to 29 are supported")
        );
    }
}
