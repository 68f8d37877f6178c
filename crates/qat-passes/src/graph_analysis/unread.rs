//! Finds the outputs about which a loss says nothing. They would drift as shared weights train.

use qat_graph::Node;
use qat_graph::operators::{self, Role};

use super::GraphAnalysis;
use super::flow::{self, Values};

impl<'a> GraphAnalysis<'a> {
    /// Returns those of the outputs that are results of layers, and do not follow from the values
    /// that the loss reads.
    pub fn unread_outputs(&self, outputs: &[&'a str], read: &[&'a str]) -> Vec<&'a str> {
        let graph = self.use_def.graph;
        let has_weights = |node: &Node| self.is_layer(node) || self.is_lookup(node);
        let results = flow::after(graph, has_weights);

        // A loss on probabilities also settles their logits, and all else that is computed from
        // those alone.
        let mut settled: Values = read
            .iter()
            .map(|name| self.before_reversible_nodes(name))
            .collect();
        for node in graph.nodes.iter().filter(|node| !has_weights(node)) {
            if node
                .reads()
                .iter()
                .all(|name| settled.contains(name) || !results.contains(name))
            {
                settled.extend(flow::outputs(node));
            }
        }
        let mut unread = self.compared(outputs);
        unread.retain(|name| results.contains(name) && !settled.contains(name));
        unread
    }

    /// Follows a value back through the nodes that drop none of their one varying input's elements.
    fn before_reversible_nodes(&self, mut name: &'a str) -> &'a str {
        while let Some(node) = self.use_def.producer(name) {
            let keeps_all = matches!(operators::role(node), Role::Reshape | Role::Elementwise)
                || node.is_any(&[
                    "Transpose",
                    "Cast",
                    "qat.FakeQuant",
                    "Softmax",
                    "LogSoftmax",
                ]);
            match self.only_data_input(node) {
                Some(input) if keeps_all => name = input,
                _ => break,
            }
        }
        name
    }
}
