//! The part of a graph that computes the model's own training loss, and is never deployed.

use qat_graph::Node;

use super::Anatomy;
use super::flow::{self, Values};

impl<'a> Anatomy<'a> {
    /// The value that is the model's own loss, if the user has named a single number as what the loss reads.
    pub fn named_loss<'n>(&self, loss_on: &'n [String]) -> Option<&'n str> {
        let [only] = loss_on else { return None };
        let fact = self.facts.get(only)?;
        (fact.count() == Some(1) && fact.rank() <= 1).then_some(only)
    }

    /// The outputs of the nodes that serve only the model's own loss. That is the named one, or any scalar output.
    pub fn own_loss(&self, loss_on: &[String]) -> Values<'a> {
        let graph = self.links.graph;
        let named = self.named_loss(loss_on);
        let is_loss = |name: &str| {
            let fact = &self.facts[name];
            named == Some(name) || fact.rank() == 0 && fact.dtype.is_float()
        };
        let (mut losses, predictions): (Values, Values) =
            graph.output_names().into_iter().partition(|name| is_loss(name));
        losses.extend(named.and_then(|name| self.links.producer(name)).into_iter().flat_map(flow::outputs));
        if losses.is_empty() {
            return Values::new();
        }
        let makes = |node: &Node, values: &Values| flow::outputs(node).any(|name| values.contains(name));
        let feeds_loss = flow::before(graph, |node| makes(node, &losses));
        let feeds_prediction = flow::before(graph, |node| makes(node, &predictions));

        // A layer that reads the targets belongs to the loss, as in a perceptual one.
        let inputs = graph.inputs.iter().map(|info| info.name.as_str());
        let targets = inputs.filter(|name| !predictions.is_empty() && !feeds_prediction.contains(name));
        let from_targets = flow::spread_from(graph, targets.collect(), |_| false, |node| !flow::reads_only_shape(node));
        let ends_model = |node: &Node| makes(node, &predictions) || self.is_layer(node) && !makes(node, &from_targets);
        let feeds_model = flow::before(graph, ends_model);

        let in_loss = |node: &&Node| {
            (makes(node, &losses) || makes(node, &feeds_loss)) && !ends_model(node) && !makes(node, &feeds_model)
        };
        graph
            .nodes
            .iter()
            .filter(in_loss)
            .flat_map(flow::outputs)
            .filter(|name| self.from_data.contains(name))
            .collect()
    }
}
