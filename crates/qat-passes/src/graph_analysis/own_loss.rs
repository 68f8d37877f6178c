//! Finds the part of a graph that computes the model's own training loss, and is never deployed.

use qat_graph::Node;

use super::GraphAnalysis;
use super::flow::{self, Values, makes_any};

impl<'a> GraphAnalysis<'a> {
    /// Returns the value that is the model's own loss, if the user has named a single number as
    /// what the loss reads.
    pub fn named_loss<'n>(&self, loss_on: &'n [String]) -> Option<&'n str> {
        let [only] = loss_on else { return None };
        let fact = self.facts.get(only)?;
        (fact.count() == Some(1) && fact.rank() <= 1).then_some(only)
    }

    /// Returns the outputs of the nodes that serve only the model's own loss. That loss is the
    /// named one, or any scalar output.
    pub fn own_loss(&self, loss_on: &[String]) -> Values<'a> {
        let graph = self.use_def.graph;
        let named = self.named_loss(loss_on);
        let is_loss = |name: &str| {
            let fact = &self.facts[name];
            named == Some(name) || (fact.rank() == 0 && fact.dtype.is_float())
        };
        let (mut losses, predictions): (Values, Values) = graph
            .output_names()
            .into_iter()
            .partition(|name| is_loss(name));
        if let Some(producer) = named.and_then(|name| self.use_def.producer(name)) {
            losses.extend(flow::outputs(producer));
        }
        if losses.is_empty() {
            return Values::new();
        }

        // A layer that reads the targets belongs to the loss, as in a perceptual one.
        let from_targets = flow::dependents(graph, self.target_inputs(&predictions));
        let ends_model = |node: &Node| {
            makes_any(node, &predictions)
                || (self.is_layer(node) && !makes_any(node, &from_targets))
        };
        let feeds_model = flow::before(graph, ends_model);
        let feeds_loss = flow::before(graph, |node| makes_any(node, &losses));

        let mut found = Values::new();
        for node in &graph.nodes {
            let serves_loss = makes_any(node, &losses) || makes_any(node, &feeds_loss);
            if serves_loss && !ends_model(node) && !makes_any(node, &feeds_model) {
                found.extend(flow::outputs(node).filter(|name| self.from_data.contains(name)));
            }
        }
        found
    }

    /// Returns the inputs that no prediction depends on. Without predictions, none can be told.
    fn target_inputs(&self, predictions: &Values) -> Values<'a> {
        if predictions.is_empty() {
            return Values::new();
        }
        let graph = self.use_def.graph;
        let feeds_prediction = flow::before(graph, |node| makes_any(node, predictions));
        let inputs = graph.inputs.iter().map(|info| info.name.as_str());
        inputs
            .filter(|name| !feeds_prediction.contains(name))
            .collect()
    }
}
