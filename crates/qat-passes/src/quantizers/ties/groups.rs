//! Groups the scales that must stay equal.

use std::collections::HashMap;

use indexmap::IndexMap;
use qat_graph::operators::moves_elements;
use qat_graph::{DType, Graph, Node, UseDef};

use super::Graphs;
use crate::quantizers::Origin;
use crate::quantizers::operators::is_barrier;

/// Sets of scales that hold the same numbers and must go on doing so. One scale, the leader, stands
/// for each set.
pub struct ScaleGroups<'a> {
    /// A union-find forest, in which each scale but a leader points toward its leader.
    parents: IndexMap<&'a str, &'a str>,
}

impl<'a> ScaleGroups<'a> {
    /// Groups equal scales: those of a Q and its DQs, those of one integer weight, and those before
    /// and after operators that can share a quantizer.
    pub(super) fn find(graphs: &Graphs<'a>) -> Self {
        let source = graphs.source.graph;
        let mut groups = Self {
            parents: IndexMap::new(),
        };
        let mut first_of_weight = HashMap::new();
        for quantizer in graphs
            .quantizers
            .iter()
            .filter(|quantizer| quantizer.spec.dtype != DType::Int32)
        {
            let earlier = match quantizer.origin {
                Origin::IntegerWeight => Some(
                    *first_of_weight
                        .entry(&quantizer.tensor)
                        .or_insert(quantizer),
                ),
                _ => graphs
                    .by_output
                    .get(before_moves(&graphs.fused, &quantizer.tensor))
                    .copied(),
            };
            if let Some(earlier) = earlier {
                groups.join_if_equal(source, &earlier.scale, &quantizer.scale);
            }
            for copy in &quantizer.scale_copies {
                groups.join_if_equal(source, &quantizer.scale, copy);
            }
        }
        groups
    }

    /// Returns the scale that stands for this one's group.
    pub fn leader<'n>(&self, mut scale: &'n str) -> &'n str
    where
        'a: 'n,
    {
        while let Some(parent) = self.parents.get(scale) {
            scale = parent;
        }
        scale
    }

    /// Lists the scales for which another one stands.
    pub fn followers(&self) -> impl Iterator<Item = &'a str> {
        self.parents.keys().copied()
    }

    /// Joins the groups of two scales, if they hold the same numbers.
    fn join_if_equal(&mut self, source: &Graph, first: &'a str, second: &'a str) {
        let first = self.leader(first);
        let second = self.leader(second);
        let Some((a, b)) = source.constant(first).zip(source.constant(second)) else {
            return;
        };
        // A single scale may be a scalar in one place and a vector in another.
        let are_equal = a.bytes() == b.bytes() && (a.len() == 1 || a == b);
        if first != second && are_equal {
            self.parents.insert(second, first);
        }
    }
}

/// Follows a value back through the operators whose output can share its input's quantizer.
pub fn before_moves<'a>(use_def: &UseDef<'a>, mut name: &'a str) -> &'a str {
    let can_share = |node: &&Node| {
        moves_elements(node)
            || is_barrier(node)
            || node.is_any(&["AveragePool", "Resize", "Pad", "Relu"])
    };
    while let Some(node) = use_def.producer(name).filter(can_share) {
        name = &node.inputs[0];
    }
    name
}
