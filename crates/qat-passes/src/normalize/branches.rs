//! Replaces each If by the branch that its condition picks. The condition must follow from constants, fixed
//! inputs and shapes.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use qat_graph::{AttributeValue, DType, Facts, Graph, Names, Node, ValueInfo};

use super::{probe, support};
use crate::rewrite::with_nodes;

/// Also returns the condition of each If, by its first output.
pub fn inline(source: &Graph) -> Result<(Graph, HashMap<String, bool>)> {
    let mut conditions = HashMap::new();
    if !source.nodes.iter().any(|node| node.is("If")) {
        return Ok((source.clone(), conditions));
    }
    let (mut graph, mut facts) = (with_nodes(source, Vec::new()), Facts::of_sources(source)?);
    let (mut names, mut defined) =
        (Names::of(source), source.defined_names().map(str::to_owned).collect::<HashSet<_>>());
    let mut pending: Vec<Node> = source.nodes.iter().rev().cloned().collect();
    while let Some(node) = pending.pop() {
        if !node.is("If") {
            facts.infer(&node)?;
            graph.nodes.push(node);
            continue;
        }
        let condition = &node.inputs[0];
        let known = truth(&facts, condition);
        let taken = known.or_else(|| usual_truth(&graph, condition)).with_context(|| {
            format!(
                "{}: its condition '{condition}' does not follow from shapes; {}",
                node.describe(),
                remedy(&graph, condition)
            )
        })?;
        conditions.extend(node.output(0).map(|name| (name.to_owned(), taken)));
        let Some(AttributeValue::Graph(branch)) = node.attribute(if taken { "then_branch" } else { "else_branch" })
        else {
            anyhow::bail!("{} lacks a branch", node.describe());
        };
        ensure!(branch.outputs.len() >= node.outputs.len(), "{} has more outputs than its branch", node.describe());
        support::check(branch)?;

        // A name stays if it can, so that export finds the branch's weights.
        let clashing = branch.defined_names().filter(|name| !defined.insert((*name).to_owned()));
        let renamed: HashMap<&str, String> = clashing.map(|name| (name, names.fresh(name))).collect();
        let own_name = |name: &str| renamed.get(name).cloned().unwrap_or_else(|| name.to_owned());
        for (name, stored) in &branch.initializers {
            facts.insert(&own_name(name), qat_graph::Fact::constant(stored.tensor.clone()));
            graph.set_constant(&own_name(name), stored.tensor.clone());
        }
        for (inner, outer) in branch.outputs.iter().zip(&node.outputs).filter(|(_, outer)| !outer.is_empty()) {
            let copy = match known {
                Some(_) => Node::new("Identity", &[&own_name(&inner.name)], &[outer]),
                None => Node::new("qat.Assume", &[&own_name(&inner.name), condition], &[outer]).with("value", taken),
            };
            pending.push(copy);
        }
        for mut inner in branch.nodes.iter().rev().cloned() {
            inner.rename_values(&|name| renamed.get(name).cloned());
            pending.push(inner);
        }
    }
    Ok((graph, conditions))
}

fn remedy(graph: &Graph, condition: &str) -> String {
    let mut before = Graph { outputs: vec![ValueInfo::new(condition, DType::Bool, [])], ..graph.clone() };
    before.prune();
    let reads = before.read_counts();
    let is_switch = |info: &&ValueInfo| {
        reads.contains_key(info.name.as_str()) && info.shape.as_ref().is_some_and(|shape| shape.len() <= 1)
    };
    let switch = graph.inputs.iter().find(is_switch);
    switch.map_or("export one branch only".into(), |info| format!("settle it with --fix-input {}=VALUE", info.name))
}

fn truth(facts: &Facts, condition: &str) -> Option<bool> {
    facts.value(condition)?.to_i64().first().map(|&value| value != 0)
}

/// The value that a condition has at every ordinary input size, where it reads sizes that vary.
fn usual_truth(graph: &Graph, condition: &str) -> Option<bool> {
    let mut probes = probe::SIZES.into_iter().filter_map(|size| probe::facts(graph, None, size));
    let first = truth(&probes.next()?, condition)?;
    probes.all(|facts| truth(&facts, condition) == Some(first)).then_some(first)
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;

    use super::*;
    use crate::testing::{graph, node, operators, weights};

    /// `y` is `x * w` if `subject` equals 3, and else `-x`.
    fn branching(subject: Node) -> Result<Graph> {
        let branch = |constants, text| Graph { inputs: Vec::new(), ..graph(&[], constants, [node(text)]) };
        let choice = node("y = If is_three")
            .with("then_branch", branch(&[("w", weights(&[3]))], "t = Mul x w"))
            .with("else_branch", branch(&[], "t = Neg x"));
        inline(&graph(
            &[3],
            &[("three", Tensor::vector(&[3]))],
            [subject, node("is_three = Equal subject three"), choice],
        ))
        .map(|(graph, _)| graph)
    }

    #[test]
    fn a_static_size_picks_a_branch_whose_weights_keep_their_names() {
        let graph = branching(node("subject = Shape x").with("start", 1)).unwrap();
        assert_eq!(
            (operators(&graph), graph.constant("w").is_some()),
            (vec!["Shape", "Equal", "Mul", "Identity"], true)
        );
    }

    #[test]
    fn a_varying_size_picks_the_usual_branch_and_refuses_the_other() {
        let graph = branching(node("subject = Shape x").with("end", 1)).unwrap();
        assert_eq!(operators(&graph), ["Shape", "Equal", "Neg", "Assume"]);
        assert!(probe::facts(&graph, Some(2), 0).is_some() && probe::facts(&graph, Some(3), 0).is_none());
    }

    #[test]
    fn a_condition_on_values_is_refused() {
        let error = branching(node("subject = ArgMax x")).unwrap_err().to_string();
        assert!(error.contains("its condition 'is_three' does not follow from shapes"), "{error}");
    }
}
