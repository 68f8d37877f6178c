//! Tells whether an output predicts each next token.

use qat_graph::operators::group_query::GROUP_QUERY_ATTENTION;
use qat_graph::{Node, Tensor};

use super::caches::is_fused_attention;
use super::{GraphAnalysis, flow};
use crate::probe;

impl<'a> GraphAnalysis<'a> {
    /// Whether a value has, at each of several places, a score for each row of a table that the
    /// input looks up.
    pub(super) fn scores_vocabulary(&self, name: &str) -> bool {
        let has_as_many_rows =
            |node: &Node| self.facts[&node.inputs[0]].shape.first() == self.shape(name).last();
        let mut lookups = self
            .use_def
            .graph
            .nodes
            .iter()
            .filter(|node| node.is("Gather") && self.is_lookup(node));
        self.facts[name].rank() == 3
            && self.class_axis(name) == Some(2)
            && lookups.any(has_as_many_rows)
    }

    /// Whether a value holds a causal language model's logits. A masked language model also scores
    /// the vocabulary, but sees the tokens after each place.
    pub fn predicts_next_token(&self, name: &str) -> bool {
        if !self.scores_vocabulary(name) {
            return false;
        }
        let graph = self.use_def.graph;
        graph
            .output_names()
            .iter()
            .any(|output| self.is_cache(output))
            || graph.nodes.iter().any(says_causal)
            || !graph
                .nodes
                .iter()
                .any(|node| self.may_look_ahead(node, name))
            || *self
                .answers
                .has_causal_mask
                .get_or_init(|| self.has_causal_mask())
    }

    /// Whether the node may let a token see later ones, in a model with these logits.
    fn may_look_ahead(&self, node: &Node, logits: &str) -> bool {
        let last_size = |name: &str| self.facts[name].shape.last();
        let is_attention_softmax =
            node.is("Softmax") && last_size(&node.outputs[0]) != last_size(logits);
        let runs_backward = node
            .text("direction")
            .is_some_and(|direction| direction != "forward");
        is_attention_softmax || is_fused_attention(node) || node.is("Conv") || runs_backward
    }

    /// Whether the graph stores a triangular mask, or computes one from shapes.
    fn has_causal_mask(&self) -> bool {
        let graph = self.use_def.graph;
        // A mask has elements only once the number of tokens is known.
        let sampled = probe::any_facts(graph);
        let facts = sampled.as_ref().unwrap_or(self.facts);
        let names = graph
            .initializers
            .keys()
            .map(String::as_str)
            .chain(graph.nodes.iter().flat_map(flow::outputs));
        names.filter_map(|name| facts.value(name)).any(is_triangle)
    }
}

/// Whether the node's operator or an attribute shows that attention is causal.
fn says_causal(node: &Node) -> bool {
    node.is_any(&["Trilu", GROUP_QUERY_ATTENTION])
        || node.flag("is_causal")
        || node.flag("unidirectional")
}

/// Whether the tensor's first square has one value above the diagonal, and another on it and below.
fn is_triangle(tensor: &Tensor) -> bool {
    let &[.., rows, size] = tensor.shape() else {
        return false;
    };
    if rows != size || size < 3 || tensor.is_empty() {
        return false;
    }
    let values = tensor.to_f32();
    let lower = values[0];
    let upper = values[1];
    let expected = |at: usize| if at % size > at / size { upper } else { lower };
    lower != upper && (0..size * size).all(|at| values[at] == expected(at))
}
