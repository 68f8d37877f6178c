//! Finds the input that tells tokens from padding.

use qat_graph::{Extent, Fact, Node, ValueInfo};

use super::GraphAnalysis;
use super::caches::is_fused_attention;
use super::flow::{self, Values};
use crate::probe;

impl<'a> GraphAnalysis<'a> {
    /// Returns the mask for the second axis of a value, if that axis counts tokens.
    pub(super) fn padding_mask(&self, name: &str) -> Option<&'a str> {
        let reaches_scores =
            self.values_reaching(|node| node.is("Softmax") || is_fused_attention(node));
        let looked_up = self.values_reaching(|node| node.is("Gather") && self.is_lookup(node));
        let is_mask = |input: &str| {
            let fact = &self.facts[input];
            let words = input.to_lowercase();
            // Frameworks disagree on which value marks the padding in a `padding_mask`.
            if fact.rank() != 2 || words.contains("pad") {
                return false;
            }
            let only_hides_scores = reaches_scores.contains(input) && !looked_up.contains(input);
            let is_named_otherwise = ["position", "type", "ids"]
                .iter()
                .any(|word| words.contains(word));
            words.contains("mask")
                || (only_hides_scores && !is_named_otherwise && fact.dtype.is_integer())
        };
        let mut inputs = self.use_def.graph.inputs.iter();
        let mask = inputs.find(|input| is_mask(&input.name) && self.has_length_of(name, input))?;
        Some(&mask.name)
    }

    /// Returns the values whose elements reach a node for which `is_end` holds, with no layer or
    /// lookup on the way.
    fn values_reaching(&self, is_end: impl Fn(&Node) -> bool) -> Values<'a> {
        flow::before_through(self.use_def.graph, is_end, |node| {
            !self.is_layer(node) && !self.is_lookup(node)
        })
    }

    /// Whether the second axis of a value is as long as the mask's, and not only by chance.
    fn has_length_of(&self, name: &str, mask: &ValueInfo) -> bool {
        let length_of = |name: &str| self.shape(name).get(1).copied().flatten();
        let Some(length) = length_of(&mask.name) else {
            return false;
        };
        if length_of(name) != Some(length) {
            return false;
        }
        let inputs = self.use_def.graph.inputs.iter();
        let as_long: Vec<&ValueInfo> = inputs
            .filter(|info| second_extent(info) == second_extent(mask))
            .collect();
        if as_long.len() < 2 || !matches!(second_extent(mask), Some(Extent::Named(_))) {
            return true;
        }
        // Probing gives every varying axis one size, so an encoder's mask has as many tokens as its
        // decoder's output. Only a value that belongs to the mask grows with it.
        let batch_size = self.shape(&mask.name)[0];
        self.length_with_longer(name, &as_long, batch_size, length) != Some(length)
    }

    /// Returns the size of a value's second axis when these inputs have one token more than the
    /// `length` that all others have.
    fn length_with_longer(
        &self,
        name: &str,
        inputs: &[&ValueInfo],
        batch_size: Option<usize>,
        length: usize,
    ) -> Option<usize> {
        let graph = self.use_def.graph;
        let mut facts = probe::sources(graph, batch_size, length)?;
        for info in inputs {
            let mut shape = facts[&info.name].shape.clone();
            shape[1] = Some(length + 1);
            facts.insert(&info.name, Fact::new(info.dtype?, shape));
        }
        for node in &graph.nodes {
            facts.infer(node).ok()?;
        }
        facts[name].shape[1]
    }
}

fn second_extent(info: &ValueInfo) -> Option<&Extent> {
    info.shape.as_ref()?.get(1)
}
