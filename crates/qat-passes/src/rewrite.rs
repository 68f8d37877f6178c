//! How a pass rewrites a graph: a pattern looks at each node, and may return a patch for it.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use qat_graph::{Builder, Dim, Fact, Facts, Graph, Node, show_dims};

/// What takes the place of a node. It defines the same values, with the same types and shapes.
pub enum Patch {
    /// This node does. It comes after any that the pattern has written with the builder.
    Replace(Node),
    /// The nodes that the pattern has written with the builder do.
    Written,
}

/// Where a debug build finds the types and shapes that the patches must keep.
#[derive(Clone, Copy)]
pub enum Check<'a> {
    /// In these facts of the graph, which the pass has at hand.
    Against(&'a Facts),
    /// By inferring them, if anything was patched and the graph allows it.
    ByInference,
    /// Nowhere, because the shape rules do not hold for the graph, as at an older opset.
    Impossible,
}

/// Returns the graph with the patches that `pattern` gives for its nodes.
///
/// The pattern sees each node in order, always in the unchanged graph. It returns `None` to keep
/// the node. What it writes with the builder goes before the node or its patch, under names that
/// start with the node's first output. All calls share the builder, so equal expressions are
/// written once.
///
/// # Panics
///
/// In a debug build, if a patch changes the type or the shape of a value.
pub fn rewrite<'a>(
    graph: &'a Graph,
    check: Check,
    mut pattern: impl FnMut(&'a Node, &Builder) -> Result<Option<Patch>>,
) -> Result<Graph> {
    let builder = Builder::beside(graph);
    let mut patched_values = HashSet::new();
    for node in &graph.nodes {
        builder.enter(node.output(0).unwrap_or_default());
        let Some(patch) = pattern(node, &builder).with_context(|| node.describe())? else {
            builder.push(node.clone());
            continue;
        };
        if let Patch::Replace(replacement) = patch {
            builder.push(replacement);
        }
        if cfg!(debug_assertions) {
            patched_values.extend(defined_values(node));
        }
    }
    let rewritten = with_nodes(graph, builder.take_nodes());
    if !patched_values.is_empty() {
        match check {
            Check::Against(facts) => assert_patches_fit(&rewritten, &patched_values, facts),
            Check::ByInference => {
                // A later pass says what is wrong with a graph that has no facts.
                if let Ok(facts) = Facts::of(graph) {
                    assert_patches_fit(&rewritten, &patched_values, &facts);
                }
            }
            Check::Impossible => {}
        }
    }
    Ok(rewritten)
}

fn defined_values(node: &Node) -> impl Iterator<Item = &str> {
    node.outputs
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
}

/// Infers the nodes that the patches brought, from the `old` facts of the values that they read,
/// and compares. A node whose inference fails is passed over, with those that depend on it.
fn assert_patches_fit(rewritten: &Graph, patched_values: &HashSet<&str>, old: &Facts) {
    let is_new = |name: &str| patched_values.contains(name) || old.get(name).is_none();
    let mut new = Facts::default();
    for node in rewritten
        .nodes
        .iter()
        .filter(|node| defined_values(node).any(is_new))
    {
        for name in &node.inputs {
            if let Some(fact) = old.get(name) {
                new.insert(name, fact.clone());
            }
        }
        let Ok(outputs) = new.infer(node) else {
            continue;
        };
        for (name, after) in node.outputs.iter().zip(&outputs) {
            let Some(before) = old.get(name) else {
                continue;
            };
            assert!(
                before.dtype == after.dtype && could_be_equal(&before.shape, &after.shape),
                "a patch changed '{name}' from {} to {}",
                show_type(before),
                show_type(after)
            );
        }
    }
}

fn show_type(fact: &Fact) -> String {
    format!("{} {}", fact.dtype, show_dims(&fact.shape))
}

/// Whether two shapes have the same rank, and agree wherever both sizes are known.
pub fn could_be_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.may_equal(*b))
}

/// Returns a graph with the same name, interface and initializers, and these nodes. It declares no
/// types of inner values, as those may no longer hold.
pub fn with_nodes(graph: &Graph, nodes: Vec<Node>) -> Graph {
    Graph {
        name: graph.name.clone(),
        nodes,
        initializers: graph.initializers.clone(),
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.clone(),
        ..Graph::default()
    }
}

/// Applies a pass to each subgraph, innermost first, and then to the graph itself.
pub fn with_subgraphs(graph: &Graph, pass: &impl Fn(&Graph) -> Result<Graph>) -> Result<Graph> {
    let mut graph = graph.clone();
    for inner in graph.nodes.iter_mut().flat_map(Node::subgraphs_mut) {
        *inner = with_subgraphs(inner, pass)?;
    }
    pass(&graph)
}

/// Renames any inner value that has one of the `reserved` names, which the artifacts' contract
/// fixes. Fails if an input or an output has one.
pub fn free_names(graph: &mut Graph, reserved: &[String]) -> Result<()> {
    let defined: HashSet<&str> = graph.defined_names().collect();
    let taken: Vec<&String> = reserved
        .iter()
        .filter(|name| defined.contains(name.as_str()))
        .collect();
    for name in taken {
        let is_public = graph
            .inputs
            .iter()
            .chain(&graph.outputs)
            .any(|info| info.name == *name);
        ensure!(
            !is_public,
            "the model's input, output or weight '{name}' has a name that training needs; \
             rename it, or if the model computes its own loss, name that with `loss_on`"
        );
        let other = Builder::beside(graph).fresh(name);
        graph.rename(name, &other);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;
    use crate::testing::{graph, node, operators};

    /// Rewrites the Relu in a small graph as the value that `write` returns for its input.
    fn with_relu_as(write: impl Fn(&Builder, &str) -> String) -> Graph {
        let source = graph(&[2, 3], &[], [node("h = Relu x"), node("y = Neg h")]);
        let pattern = |node: &Node, b: &Builder| {
            if !node.is("Relu") {
                return Ok(None);
            }
            b.define(&node.outputs[0], &write(b, &node.inputs[0]));
            Ok(Some(Patch::Written))
        };
        rewrite(&source, Check::ByInference, pattern).unwrap()
    }

    #[test]
    fn a_patch_takes_the_place_of_its_node() {
        let rewritten = with_relu_as(|b, x| b.op("Max", &[x, &b.float(0.0)]));
        assert_eq!(operators(&rewritten), ["Max", "Identity", "Neg"]);
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic(expected = "a patch changed 'h' from float32 [?, 2, 3] to float32 [?, 3, 2]")]
    fn a_patch_must_keep_the_shape() {
        with_relu_as(|b, x| b.transpose(x, &[0, 2, 1]));
    }

    #[test]
    #[cfg_attr(
        debug_assertions,
        should_panic(expected = "from float32 [?, 2, 3] to int64")
    )]
    fn a_patch_must_keep_the_type_in_a_debug_build() {
        let rewritten = with_relu_as(|b, x| b.cast(x, DType::Int64));
        assert_eq!(operators(&rewritten), ["Cast", "Identity", "Neg"]);
    }
}
