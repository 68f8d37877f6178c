//! The input that tells tokens from padding.

use qat_graph::{Extent, Fact, Node, ValueInfo};

use super::Anatomy;
use super::caches::is_fused_attention;
use super::flow::{self, Values};
use crate::normalize::probe;

impl<'a> Anatomy<'a> {
    /// The mask for the second axis of a value, if that counts tokens.
    pub(super) fn padding_mask(&self, name: &str) -> Option<&'a str> {
        let mut masks = self.links.graph.inputs.iter().filter(|info| self.is_mask(info));
        masks.find(|mask| self.follows(name, mask)).map(|mask| mask.name.as_str())
    }

    /// Frameworks disagree on which value marks the padding in a `padding_mask`, so that is never taken.
    fn is_mask(&self, input: &'a ValueInfo) -> bool {
        let (graph, name) = (self.links.graph, input.name.to_lowercase());
        if self.facts[&input.name].rank() != 2 || name.contains("pad") {
            return false;
        }
        let passes = |node: &Node| !flow::reads_only_shape(node) && !self.is_layer(node) && !self.is_lookup(node);
        let reached = flow::spread_from(graph, Values::from([input.name.as_str()]), |_| false, passes);
        let reads = |node: &Node| node.inputs.iter().any(|name| reached.contains(name.as_str()));
        let hides = graph.nodes.iter().any(|node| (node.is("Softmax") || is_fused_attention(node)) && reads(node));
        let looks_up = graph.nodes.iter().any(|node| node.is("Gather") && self.is_lookup(node) && reads(node));
        let is_other = ["position", "type", "ids"].iter().any(|word| name.contains(word));
        name.contains("mask") || hides && !looks_up && !is_other && self.facts[&input.name].dtype.is_integer()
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
