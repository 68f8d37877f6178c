//! Leaves out the nodes at the end of a graph that we cannot run, or that only select among its
//! results, such as a detector's NonMaxSuppression.

use std::collections::HashSet;

use qat_graph::{DType, Graph, Node, ValueInfo, operators};

use super::scope::Scope;
use super::support::{self, Unsupported};
use crate::graph_analysis::{Tail, before_layers, from_data, holds_layers};

/// These choose among results or rename them, so what they read is what a loss should.
const SELECTIONS: [&str; 5] = ["NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique"];

/// Leaves out those nodes, if nothing in the scope needs them. Returns a notice if
/// it had to choose where to cut. The graph must be pruned.
pub fn cut(graph: &mut Graph, scope: &Scope) -> Result<Option<String>, Unsupported> {
    let source = graph.clone();
    let varying = from_data(&source);
    let before_layers = before_layers(&source);
    let makes_other_than_tensor = |node: &Node| {
        let mut outputs = source.outputs.iter();
        outputs.any(|info| info.dtype.is_none() && node.outputs.contains(&info.name))
    };
    // What selects among the results passes no gradient to those that it drops, so a loss does
    // better before it. One that a layer follows is a part of the model.
    let is_obstacle = |node: &Node| {
        let selects = if node.is("TopK") {
            node.input(1).is_some_and(|count| varying.contains(count))
        } else {
            holds_selection(node) && node.reads().iter().any(|name| varying.contains(name))
        };
        let is_final = !holds_layers(node)
            && !node
                .outputs
                .iter()
                .any(|name| before_layers.contains(name.as_str()));
        operators::check(node).is_err() || (selects && is_final) || makes_other_than_tensor(node)
    };
    let first_obstacle = if scope.is_whole {
        None
    } else {
        source.nodes.iter().find(|node| is_obstacle(node))
    };
    let Some(first_obstacle) = first_obstacle else {
        support::check(graph)?;
        return Ok(None);
    };
    let lost = downstream(&source, is_obstacle);

    let is_defined = |name: &&str| source.defined_names().any(|own| own == *name);
    let named: Vec<&str> = scope
        .ends
        .iter()
        .map(String::as_str)
        .filter(is_defined)
        .collect();
    if !named.is_empty() {
        graph
            .outputs
            .retain(|info| !lost.contains(&info.name) || named.contains(&info.name.as_str()));
        end_in(graph, &named);
        support::check(graph)?;
        return Ok(None);
    }

    // Floats after an unknown operator may be the very results, unless that only selects.
    let loses_floats = source
        .outputs
        .iter()
        .any(|info| lost.contains(&info.name) && info.dtype.is_some_and(DType::is_float));
    let starts_tail =
        |node: &&Node| is_obstacle(node) && node.reads().iter().all(|name| !lost.contains(*name));
    let loses_no_result =
        !loses_floats || source.nodes.iter().filter(starts_tail).all(holds_selection);
    let tail = Tail::of(&source, is_obstacle);
    let follows_all_layers = !tail.has_layers && !tail.sources.is_empty();
    let ends = format!("'{}'", tail.sources.join("', '"));
    if follows_all_layers && loses_no_result {
        graph.outputs.retain(|info| !lost.contains(&info.name));
        end_in(graph, &tail.sources);
        return Ok(Some(format!(
            "the model is cut before {}, which stays as it is with all after it; \
             what is worked on ends in {ends}, and `loss_on` names other values",
            first_obstacle.describe()
        )));
    }

    if let Err(mut unsupported) = support::check(graph) {
        if follows_all_layers {
            unsupported.advice +=
                &format!(", or name a value before them with `loss_on`, such as {ends}");
        }
        return Err(unsupported);
    }
    Ok(None)
}

/// Makes these values outputs, and drops what no output needs.
fn end_in(graph: &mut Graph, ends: &[&str]) {
    for name in ends {
        if !graph.output_names().contains(name) {
            graph.outputs.push(ValueInfo {
                shape: None,
                ..ValueInfo::new(name, DType::Float32, [])
            });
        }
    }
    graph.prune();
}

/// Whether the node selects among results, or a node in its subgraphs does with more than a TopK.
fn holds_selection(node: &Node) -> bool {
    let selects = |node: &Node| {
        let is_foreign = operators::find(node).is_none();
        node.is_any(&SELECTIONS)
            || (is_foreign && (node.domain == "ai.onnx.ml" || node.op_type.contains("NMS")))
    };
    let mut inner = node
        .subgraphs()
        .flat_map(Graph::with_nested)
        .flat_map(|graph| &graph.nodes);
    selects(node) || inner.any(|node| selects(node) && !node.is("TopK"))
}

/// Returns the outputs of the nodes for which `is_start` holds, and of all nodes after them.
fn downstream(graph: &Graph, is_start: impl Fn(&Node) -> bool) -> HashSet<String> {
    let mut found = HashSet::new();
    for node in &graph.nodes {
        if is_start(node) || node.reads().iter().any(|name| found.contains(*name)) {
            found.extend(node.outputs.iter().filter(|name| !name.is_empty()).cloned());
        }
    }
    found
}
