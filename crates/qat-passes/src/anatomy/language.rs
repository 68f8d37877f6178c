//! Whether an output predicts each next token.

use qat_graph::{Node, Tensor};

use super::caches::is_fused_attention;
use super::{Anatomy, flow};

impl<'a> Anatomy<'a> {
    /// Whether it has a score for each row of a table that the input looks up, at each of several places.
    pub(super) fn scores_vocabulary(&self, name: &str) -> bool {
        let is_alike = |node: &Node| self.facts[&node.inputs[0]].shape.first() == self.shape(name).last();
        let mut lookups = self.links.graph.nodes.iter().filter(|node| node.is("Gather") && self.is_lookup(node));
        self.facts[name].rank() == 3 && self.class_axis(name) == Some(2) && lookups.any(is_alike)
    }

    /// A masked language model also scores the vocabulary, but sees the tokens after each place.
    pub fn predicts_next_token(&self, name: &str) -> bool {
        let graph = self.links.graph;
        let says_causal = |node: &Node| node.is("Trilu") || node.flag("is_causal") || node.flag("unidirectional");
        let looks_ahead = |node: &'a Node| {
            let is_inner_softmax =
                node.is("Softmax") && self.facts[&node.outputs[0]].shape.last() != self.facts[name].shape.last();
            is_inner_softmax
                || is_fused_attention(node)
                || node.is("Conv")
                || node.text("direction").is_some_and(|way| way != "forward")
        };
        let has_triangle = || {
            let facts = self.probed().unwrap_or(self.facts);
            let names = graph.initializers.keys().map(String::as_str).chain(graph.nodes.iter().flat_map(flow::outputs));
            names.filter_map(|name| facts.value(name)).any(is_triangle)
        };
        self.scores_vocabulary(name)
            && (graph.output_names().iter().any(|output| self.is_cache(output))
                || graph.nodes.iter().any(says_causal)
                || !graph.nodes.iter().any(looks_ahead)
                || has_triangle())
    }
}

/// Whether its first square has one value above the diagonal, and another on it and below.
fn is_triangle(tensor: &Tensor) -> bool {
    let &[.., rows, size] = tensor.shape() else { return false };
    if rows != size || size < 3 || tensor.is_empty() {
        return false;
    }
    let values = tensor.to_f32();
    let expected = |at: usize| values[usize::from(at % size > at / size)];
    values[0] != values[1] && (0..size * size).all(|at| values[at] == expected(at))
}
