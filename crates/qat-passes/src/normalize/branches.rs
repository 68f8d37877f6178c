//! Replaces each If by the branch that its condition picks.
//!
//! The condition must follow from constants, fixed inputs and shapes.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use qat_graph::{AttributeValue, DType, Fact, Facts, Graph, Names, Node, ValueInfo};

use super::support;
use crate::probe;
use crate::rewrite::with_nodes;

/// Returns the graph without If nodes, and the condition of each of those by its first output.
pub fn inline(source: &Graph) -> Result<(Graph, HashMap<String, bool>)> {
    let mut conditions = HashMap::new();
    if !source.nodes.iter().any(|node| node.is("If")) {
        return Ok((source.clone(), conditions));
    }
    let mut inliner = BranchInliner {
        graph: with_nodes(source, Vec::new()),
        facts: Facts::of_sources(source)?,
        names: Names::of(source),
        defined: source.defined_names().map(str::to_owned).collect(),
        pending: source.nodes.iter().rev().cloned().collect(),
    };
    while let Some(node) = inliner.pending.pop() {
        if !node.is("If") {
            inliner.facts.infer(&node)?;
            inliner.graph.nodes.push(node);
            continue;
        }
        let condition = inliner.settle(&node)?;
        if let Some(name) = node.output(0) {
            conditions.insert(name.to_owned(), condition.value);
        }
        inliner.inline_branch(&node, condition)?;
    }
    Ok((inliner.graph, conditions))
}

/// What is known of the condition of an If.
#[derive(Clone, Copy)]
struct Condition {
    value: bool,
    /// Whether it has this value at every input size, and not only at ordinary ones.
    is_certain: bool,
}

/// Copies a graph node by node. A branch joins the nodes that are still to come, so that an If
/// inside it is inlined in its turn.
struct BranchInliner {
    /// The new graph so far.
    graph: Graph,
    /// The facts of that graph.
    facts: Facts,
    names: Names,
    /// The names of the source's main graph, and of the branches that have been inlined.
    defined: HashSet<String>,
    /// The nodes that are still to come, the next one last.
    pending: Vec<Node>,
}

impl BranchInliner {
    /// Works out the condition of an If.
    fn settle(&self, node: &Node) -> Result<Condition> {
        let name = &node.inputs[0];
        if let Some(value) = truth(&self.facts, name) {
            return Ok(Condition {
                value,
                is_certain: true,
            });
        }
        if let Some(value) = usual_truth(&self.graph, name) {
            return Ok(Condition {
                value,
                is_certain: false,
            });
        }
        let remedy = remedy(&self.graph, name);
        bail!(
            "{}: its condition '{name}' does not follow from shapes; {remedy}",
            node.describe()
        )
    }

    /// Takes over the constants of the branch that an If picks, and makes its nodes the next ones.
    fn inline_branch(&mut self, node: &Node, condition: Condition) -> Result<()> {
        let attribute = if condition.value {
            "then_branch"
        } else {
            "else_branch"
        };
        let Some(AttributeValue::Graph(branch)) = node.attribute(attribute) else {
            bail!("{} lacks a branch", node.describe());
        };
        ensure!(
            branch.outputs.len() >= node.outputs.len(),
            "{} has more outputs than its branch",
            node.describe()
        );
        support::check(branch)?;

        // A name stays if it can, so that export finds the branch's weights.
        let mut renamed = HashMap::new();
        for name in branch.defined_names() {
            if !self.defined.insert(name.to_owned()) {
                renamed.insert(name, self.names.fresh(name));
            }
        }
        let new_name = |name: &str| {
            renamed
                .get(name)
                .cloned()
                .unwrap_or_else(|| name.to_owned())
        };

        for (name, stored) in &branch.initializers {
            self.facts
                .insert(&new_name(name), Fact::constant(stored.tensor.clone()));
            self.graph
                .set_constant(&new_name(name), stored.tensor.clone());
        }
        for (inner, outer) in branch
            .outputs
            .iter()
            .zip(&node.outputs)
            .filter(|(_, outer)| !outer.is_empty())
        {
            let result = new_name(&inner.name);
            self.pending.push(if condition.is_certain {
                Node::new("Identity", &[&result], &[outer])
            } else {
                // This refuses the input sizes at which the other branch would run.
                Node::new("qat.Assume", &[&result, &node.inputs[0]], &[outer])
                    .with("value", condition.value)
            });
        }
        for mut inner in branch.nodes.iter().rev().cloned() {
            inner.rename_values(&|name| renamed.get(name).cloned());
            self.pending.push(inner);
        }
        Ok(())
    }
}

/// Says what the user can do about a condition that depends on the data.
fn remedy(graph: &Graph, condition: &str) -> String {
    let mut before = Graph {
        outputs: vec![ValueInfo::new(condition, DType::Bool, [])],
        ..graph.clone()
    };
    before.prune();
    let reads = before.read_counts();
    let is_switch = |info: &&ValueInfo| {
        reads.contains_key(info.name.as_str())
            && info.shape.as_ref().is_some_and(|shape| shape.len() <= 1)
    };
    match graph.inputs.iter().find(is_switch) {
        Some(switch) => format!("settle it with `fix_input={}=VALUE`", switch.name),
        None => "export one branch only".into(),
    }
}

/// Returns the value of a condition, if the facts hold it.
fn truth(facts: &Facts, condition: &str) -> Option<bool> {
    facts
        .value(condition)?
        .to_i64()
        .first()
        .map(|&value| value != 0)
}

/// Returns the value that a condition on sizes that vary has at every ordinary input size.
fn usual_truth(graph: &Graph, condition: &str) -> Option<bool> {
    let mut probes = probe::SIZES
        .into_iter()
        .filter_map(|size| probe::facts(graph, None, size));
    let first = truth(&probes.next()?, condition)?;
    probes
        .all(|facts| truth(&facts, condition) == Some(first))
        .then_some(first)
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;

    use super::*;
    use crate::testing::{graph, node, operators, weights};

    /// `y` is `x * w` if `subject` equals 3, and else `-x`.
    fn branching(subject: Node) -> Result<Graph> {
        let branch = |constants, text| Graph {
            inputs: Vec::new(),
            ..graph(&[], constants, [node(text)])
        };
        let choice = node("y = If is_three")
            .with(
                "then_branch",
                branch(&[("w", weights(&[3]))], "t = Mul x w"),
            )
            .with("else_branch", branch(&[], "t = Neg x"));
        let nodes = [subject, node("is_three = Equal subject three"), choice];
        let (inlined, _) = inline(&graph(&[3], &[("three", Tensor::vector(&[3]))], nodes))?;
        Ok(inlined)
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
        assert!(
            probe::facts(&graph, Some(2), 0).is_some()
                && probe::facts(&graph, Some(3), 0).is_none()
        );
    }

    #[test]
    fn a_condition_on_values_is_refused() {
        let error = branching(node("subject = ArgMax x"))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("its condition 'is_three' does not follow from shapes"),
            "{error}"
        );
    }
}
