//! The input that tells tokens from padding.

use qat_graph::{Extent, Fact, Node, ValueInfo};

use super::Anatomy;
use super::caches::is_fused_attention;
use super::flow::{self, Values};
use crate::normalize::probe;

impl<'a> Anatomy<'a> {
    /// The mask for the second axis of a value, if that counts tokens.
    pub(super) fn padding_mask(&self, name: &str) -> Option<&'a str> {
        let hiding = self.values_reaching(|node| node.is("Softmax") || is_fused_attention(node));
        let looked_up = self.values_reaching(|node| node.is("Gather") && self.is_lookup(node));
        let is_mask = |input: &&ValueInfo| {
            let name = input.name.as_str();
            self.is_mask(name, hiding.contains(name) && !looked_up.contains(name))
        };
        let mut masks = self.links.graph.inputs.iter().filter(is_mask);
        masks.find(|mask| self.follows(name, mask)).map(|mask| mask.name.as_str())
    }

    /// Returns the values whose elements reach a node for which `is_end` holds, with no layer or lookup on the way.
    fn values_reaching(&self, is_end: impl Fn(&Node) -> bool) -> Values<'a> {
        let mut found = Values::new();
        for node in self.links.graph.nodes.iter().rev() {
            let passes = || !flow::reads_only_shape(node) && !self.is_layer(node) && !self.is_lookup(node);
            if is_end(node) || flow::outputs(node).any(|name| found.contains(name)) && passes() {
                found.extend(node.reads());
            }
        }
        found
    }

    /// Frameworks disagree on which value marks the padding in a `padding_mask`, so that is never taken.
    fn is_mask(&self, input: &str, only_hides_scores: bool) -> bool {
        let fact = &self.facts[input];
        let name = input.to_lowercase();
        if fact.rank() != 2 || name.contains("pad") {
            return false;
        }
        let is_other = ["position", "type", "ids"].iter().any(|word| name.contains(word));
        name.contains("mask") || only_hides_scores && !is_other && fact.dtype.is_integer()
    }

    fn follows(&self, name: &str, mask: &ValueInfo) -> bool {
        let length = |name: &str| self.shape(name).get(1).copied().flatten();
        let Some(size) = length(&mask.name).filter(|&size| length(name) == Some(size)) else { return false };
        let extent = |info: &ValueInfo| info.shape.as_ref()?.get(1).cloned();
        let graph = self.links.graph;
        let tied: Vec<&ValueInfo> = graph.inputs.iter().filter(|info| extent(info) == extent(mask)).collect();
        let Some(Extent::Named(_)) = extent(mask).filter(|_| tied.len() > 1) else { return true };
        // An encoder's mask has as many tokens as its decoder's output only by chance.
        let longer = || {
            let mut facts = probe::sources(graph, self.shape(&mask.name)[0], size)?;
            for info in tied {
                let mut shape = facts[&info.name].shape.clone();
                shape[1] = Some(size + 1);
                facts.insert(&info.name, Fact::new(info.dtype?, shape));
            }
            graph.nodes.iter().try_for_each(|node| facts.infer(node).map(drop)).ok()?;
            facts[name].shape[1]
        };
        longer() != Some(size)
    }
}
