//! Finds the input that tells tokens from padding.

use qat_graph::Dim::Unknown;
use qat_graph::{Dim, Node, ValueInfo};

use super::GraphAnalysis;
use super::caches::is_fused_attention;
use super::flow::{self, Values};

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

    /// Whether the second axis of a value is as long as the mask's.
    fn has_length_of(&self, name: &str, mask: &ValueInfo) -> bool {
        let length_of = |name: &str| self.shape(name).get(1).copied().unwrap_or(Unknown);
        let length = length_of(name);
        if length == length_of(&mask.name) {
            return length != Unknown;
        }
        // A mask that shares its length with no input may still cover the tokens, as it does beside a
        // cache, or where the exporter has named each axis anew.
        let inputs = || self.use_def.graph.inputs.iter();
        let as_long = |length| inputs().filter(move |info| length_of(&info.name) == length);
        let own_length = length_of(&mask.name);
        let varies = |length| matches!(length, Dim::Symbolic(_));
        varies(length)
            && varies(own_length)
            && as_long(own_length).count() == 1
            && as_long(length).count() > 0
    }
}
