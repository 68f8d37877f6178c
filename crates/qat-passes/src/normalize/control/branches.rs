//! Replaces an If by the branch that its condition picks. If that depends on the data, each branch
//! becomes a region.

use anyhow::{Result, ensure};
use qat_graph::operators::control::{subgraphs, truth};
use qat_graph::operators::region;
use qat_graph::{MERGE, Node};

use super::Flattener;
use super::sequences::Sequence;
use crate::graph_analysis::has_layers;
use crate::probe;

/// Input sizes that are very short, odd or very long, at which a model may take another branch.
const UNUSUAL_SIZES: [usize; 5] = [1, 2, 3, 1031, 1 << 20];

/// What is known of the condition of an If.
#[derive(Clone, Copy)]
struct Condition {
    value: bool,
    /// Whether it has this value for every input, and not only for ordinary ones.
    is_certain: bool,
}

impl Flattener<'_> {
    pub(super) fn add_if(&mut self, node: &Node) -> Result<()> {
        let branches = subgraphs(node)?;
        ensure!(
            branches
                .iter()
                .all(|branch| branch.outputs.len() >= node.outputs.len()),
            "it has more outputs than its branch"
        );
        if let Some(value) = truth(self.fact(&node.inputs[0])?) {
            let is_certain = true;
            return self.add_branch(node, Condition { value, is_certain });
        }
        let condition = &node.inputs[0];
        let usual = self.truth_at(condition, &probe::SIZES);
        let has_cache = self
            .graph
            .inputs
            .iter()
            .any(|info| info.empty_cache_shape(1).is_some());
        // One branch alone stays within one plan, which is faster. But layers in the other show
        // that it is meant to run, and so do unusual sizes that pick it. A decoder's other branch
        // is for a cache that is not empty.
        let other_runs = |value: bool| {
            has_layers(branches[usize::from(value)])
                || (UNUSUAL_SIZES.iter())
                    .any(|&size| self.truth_at(condition, &[size]) == Some(!value))
        };
        let mut assumed = usual.filter(|&value| has_cache || !other_runs(value));
        if assumed.is_none() {
            let before = self.clone();
            assumed = match self.add_both_branches(node) {
                Ok(None) => None,
                Ok(by_rank) => usual.or(by_rank),
                // The other branch may not take the shapes that the model declares.
                Err(error) => Some(usual.ok_or(error)?),
            };
            if assumed.is_some() {
                *self = before;
            }
        }
        let Some(value) = assumed else { return Ok(()) };
        let is_certain = false;
        self.add_branch(node, Condition { value, is_certain })
    }

    /// Returns the value that a condition on sizes that vary has at all of these that the graph takes.
    fn truth_at(&self, condition: &str, sizes: &[usize]) -> Option<bool> {
        // The sizes in a loop's first iteration say nothing of the later ones.
        if self.regions.iter().any(|region| region.is_loop) {
            return None;
        }
        let mut probes = sizes
            .iter()
            .filter_map(|&size| probe::facts(&self.graph, None, size));
        let first = truth(&probes.next()?[condition])?;
        probes
            .all(|facts| truth(&facts[condition]) == Some(first))
            .then_some(first)
    }

    /// Adds the nodes of the branch that a condition picks, in place of the If.
    fn add_branch(&mut self, node: &Node, condition: Condition) -> Result<()> {
        if let Some(name) = node.output(0) {
            self.control
                .conditions
                .insert(name.to_owned(), condition.value);
        }
        let branch = self.open(subgraphs(node)?[usize::from(!condition.value)])?;
        self.add_all(&branch.nodes)?;
        for (inner, outer) in branch.output_names().into_iter().zip(&node.outputs) {
            if outer.is_empty() {
                continue;
            }
            self.add(&if condition.is_certain {
                Node::new("Identity", &[inner], &[outer])
            } else {
                // This refuses the inputs for which the other branch would run.
                Node::new("qat.Assume", &[inner, &node.inputs[0]], &[outer])
                    .with("value", condition.value)
            })?;
        }
        Ok(())
    }

    /// Adds a region for each branch, and the node that merges their results.
    ///
    /// That cannot be done if the results differ in rank, as when PyTorch squeezes an axis only where
    /// its size is 1. It then returns the condition that gives the lower rank.
    fn add_both_branches(&mut self, node: &Node) -> Result<Option<bool>> {
        let mut tokens = Vec::new();
        // For each branch and each of its outputs, the tensor or those of the sequence.
        let mut results: Vec<Vec<Vec<String>>> = Vec::new();
        let mut is_sequence = Vec::new();
        for (branch, value) in subgraphs(node)?.into_iter().zip([true, false]) {
            let token = self.b.fresh("branch");
            let condition = self.entered(&node.inputs[0])?;
            let start = Node::new(region::BRANCH, &[&condition], &[&token]).with("value", value);
            self.push_at(start, self.regions.len() + 1)?;
            self.begin_region(node, &token);
            let branch = self.open(branch)?;
            self.add_all(&branch.nodes)?;
            let outputs = &branch.output_names()[..node.outputs.len()];
            is_sequence = outputs
                .iter()
                .map(|name| self.sequences.contains_key(*name))
                .collect();
            results.push(
                outputs
                    .iter()
                    .map(|name| self.tensors_of(name))
                    .collect::<Result<_>>()?,
            );
            self.regions.pop();
            tokens.push(token);
        }

        let mut outputs = Vec::new();
        for (index, output) in node.outputs.iter().enumerate() {
            let count = results[0][index].len();
            ensure!(
                count == results[1][index].len(),
                "the length of its sequence '{output}' depends on its condition"
            );
            if is_sequence[index] {
                let tensors: Vec<String> = (0..count).map(|_| self.b.fresh(output)).collect();
                outputs.extend(tensors.clone());
                self.sequences.insert(output.clone(), Sequence::of(tensors));
            } else {
                outputs.push(self.named(output));
            }
        }
        let [when_true, when_false] = [0, 1].map(|side| results[side].concat());
        for (a, b) in when_true.iter().zip(&when_false) {
            let ranks = [self.fact(a)?.rank(), self.fact(b)?.rank()];
            if ranks[0] != ranks[1] {
                return Ok(Some(ranks[0] < ranks[1]));
            }
        }
        let merge = Node {
            name: node.name.clone(),
            inputs: [tokens, when_true, when_false].concat(),
            outputs,
            ..Node::new(MERGE, &[], &[])
        };
        self.push_at(merge, self.regions.len())?;
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{Graph, Tensor};

    use super::super::flatten;
    use super::*;
    use crate::testing::{graph, node, operators, weights};

    /// `y` is `x * w` if `subject` equals 3, and else `-x`.
    fn branching(subject: Node) -> Result<Graph> {
        branching_on([subject])
    }

    /// Does the same, where several nodes compute the subject.
    fn branching_on(subject: impl IntoIterator<Item = Node>) -> Result<Graph> {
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
        let nodes = subject
            .into_iter()
            .chain([node("is_three = Equal subject three"), choice])
            .collect::<Vec<_>>();
        let (inlined, _) = flatten(&graph(&[3], &[("three", Tensor::vector(&[3]))], nodes))?;
        Ok(inlined)
    }

    #[test]
    fn a_static_size_picks_a_branch_whose_weights_keep_their_names() {
        let graph = branching(node("subject = Shape x").with("start", 1)).unwrap();
        assert_eq!(
            (operators(&graph), graph.constant("w").is_some()),
            (vec!["Mul", "Identity"], true)
        );
    }

    #[test]
    fn a_varying_size_keeps_both_branches_if_an_unusual_one_picks_the_other() {
        let graph = branching(node("subject = Shape x").with("end", 1)).unwrap();
        assert_eq!(operators(&graph).last(), Some(&"Merge"));
        assert!(
            [2, 3]
                .iter()
                .all(|&size| probe::facts(&graph, Some(size), 0).is_some())
        );
    }

    #[test]
    fn a_branch_that_no_size_picks_is_left_out() {
        let graph = branching_on([node("count = Size x"), node("subject = Neg count")]).unwrap();
        assert_eq!(operators(&graph), ["Size", "Neg", "Equal", "Neg", "Assume"]);
    }

    #[test]
    fn a_condition_on_values_gives_a_region_to_each_branch() {
        let graph = branching(node("subject = ArgMax x").with("axis", 1)).unwrap();
        let regions = ["Branch", "Enter", "Mul", "Branch", "Enter", "Neg", "Merge"];
        assert_eq!(operators(&graph)[2..], regions);
    }
}
