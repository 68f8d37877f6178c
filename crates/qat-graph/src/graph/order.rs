//! Ordering and pruning the nodes of a graph.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use anyhow::{Result, bail, ensure};

use super::{Graph, Node};

/// Closes the two [regions](crate::operators::region) of an If. It takes their tokens, the results
/// of the first, and those of the second. It gives those of the one that ran.
pub const MERGE: &str = "qat.Merge";
/// Closes the region of a loop. It takes the token, the next condition, the initial and the next
/// values of its `states`, and the rows of the scan outputs. It gives what a Loop does.
pub const LOOP_END: &str = "qat.LoopEnd";

impl Node {
    /// Returns the tokens of the regions that the node closes.
    pub fn closed_regions(&self) -> &[String] {
        let count = usize::from(self.is(LOOP_END)) + 2 * usize::from(self.is(MERGE));
        self.inputs.get(..count).unwrap_or_default()
    }
}

impl Graph {
    /// Puts each node after those that it reads, and otherwise keeps the order.
    /// Refuses cycles, names that are defined twice and names that are not defined.
    pub fn sort(&mut self) -> Result<()> {
        let order = self.running_order()?;
        let mut nodes: Vec<_> = self.nodes.drain(..).map(Some).collect();
        self.nodes = order
            .into_iter()
            .filter_map(|index| nodes[index].take())
            .collect();
        Ok(())
    }

    /// Maps each name to the position of the node that defines it, or to `None` for an input or
    /// an initializer.
    fn producer_positions(&self) -> Result<HashMap<&str, Option<usize>>> {
        let given = self
            .inputs
            .iter()
            .map(|info| &info.name)
            .chain(self.initializers.keys());
        let mut producers: HashMap<&str, Option<usize>> =
            given.map(|name| (name.as_str(), None)).collect();
        for (index, node) in self.nodes.iter().enumerate() {
            for name in node.outputs.iter().filter(|name| !name.is_empty()) {
                let earlier = producers.insert(name, Some(index));
                ensure!(
                    earlier.is_none(),
                    "{} defines '{name}', which is already defined",
                    node.describe()
                );
            }
        }
        Ok(producers)
    }

    /// Returns the positions of the nodes in topological order. Of the nodes that are ready, the
    /// earliest always goes first.
    fn running_order(&self) -> Result<Vec<usize>> {
        let producers = self.producer_positions()?;
        if let Some(missing) = self
            .output_names()
            .into_iter()
            .find(|name| !producers.contains_key(name))
        {
            bail!("nothing in the graph makes its output '{missing}'");
        }

        let mut waiting_for = vec![0; self.nodes.len()];
        let mut dependents = vec![Vec::new(); self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            for name in node.reads() {
                let Some(&producer) = producers.get(name) else {
                    bail!(
                        "{} reads '{name}', which has no value anywhere in the model",
                        node.describe()
                    );
                };
                if let Some(producer) = producer {
                    waiting_for[index] += 1;
                    dependents[producer].push(index);
                }
            }
        }

        let mut ready: BinaryHeap<_> = (0..self.nodes.len())
            .filter(|&index| waiting_for[index] == 0)
            .map(Reverse)
            .collect();
        let mut order = Vec::with_capacity(self.nodes.len());
        while let Some(Reverse(index)) = ready.pop() {
            order.push(index);
            for &dependent in &dependents[index] {
                waiting_for[dependent] -= 1;
                if waiting_for[dependent] == 0 {
                    ready.push(Reverse(dependent));
                }
            }
        }
        if let Some(stuck) = waiting_for.iter().position(|&count| count > 0) {
            bail!(
                "the graph has a cycle: {} can never run",
                self.nodes[stuck].describe()
            );
        }
        Ok(order)
    }

    /// Drops the nodes and initializers that no output depends on. The graph must be sorted.
    ///
    /// A region stays whole or goes, since a loop's values depend on those of earlier iterations.
    pub fn prune(&mut self) {
        let mut live: HashSet<String> = self.outputs.iter().map(|info| info.name.clone()).collect();
        let mut is_needed = vec![false; self.nodes.len()];
        loop {
            for (node, is_needed) in self.nodes.iter().zip(&mut is_needed).rev() {
                let mut ties = node.outputs.iter().chain(node.closed_regions());
                if !*is_needed && ties.any(|name| live.contains(name)) {
                    *is_needed = true;
                    live.extend(node.reads().into_iter().map(str::to_owned));
                }
            }
            let is_missing_end = |(node, is_needed): (&Node, &bool)| {
                !is_needed && node.closed_regions().iter().any(|name| live.contains(name))
            };
            if !self.nodes.iter().zip(&is_needed).any(is_missing_end) {
                break;
            }
        }
        let mut is_needed = is_needed.into_iter();
        self.nodes.retain(|_| is_needed.next() == Some(true));
        self.initializers.retain(|name, _| live.contains(name));
    }
}

#[cfg(test)]
mod tests {
    use crate::graph::{Graph, Node, ValueInfo};
    use qat_expr::DType;

    /// Builds a graph from `x` to `y`, with a Relu for each pair of an input and an output.
    fn graph(use_def: &[(&str, &str)]) -> Graph {
        Graph {
            nodes: use_def
                .iter()
                .map(|&(from, to)| Node::new("Relu", &[from], &[to]))
                .collect(),
            inputs: vec![ValueInfo::fixed("x", DType::Float32, &[1])],
            outputs: vec![ValueInfo::fixed("y", DType::Float32, &[1])],
            ..Graph::default()
        }
    }

    #[test]
    fn sorts_and_prunes() {
        let mut shuffled = graph(&[("a", "y"), ("x", "unused"), ("x", "a")]);
        shuffled.sort().unwrap();
        shuffled.prune();
        assert_eq!(shuffled, graph(&[("x", "a"), ("a", "y")]));
    }

    #[test]
    fn refuses_broken_wiring() {
        let error = |use_def| graph(use_def).sort().unwrap_err().to_string();
        assert!(error(&[("a", "y"), ("y", "a")]).contains("cycle"));
        assert!(error(&[("x", "y"), ("x", "y")]).contains("'y', which is already defined"));
        assert!(error(&[("lost", "y")]).contains("'lost', which has no value"));
        assert!(error(&[("x", "a")]).contains("output 'y'"));
    }
}
