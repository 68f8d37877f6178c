//! Finds the outputs that hold probabilities, and the channels that do, as some of a detector's.

use qat_graph::Node;
use qat_graph::operators::{self, Role, region, reshape};

use super::class_axis::reshaped_axis;
use super::{GraphAnalysis, keeps_values};

/// The operators whose results lie between the least and the greatest element of their first input.
const POOLS: [&str; 7] = [
    "AveragePool",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "MaxPool",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
];

impl<'a> GraphAnalysis<'a> {
    /// Tells whether all elements of a value are probabilities, though they may have been moved,
    /// pooled, or returned from a branch or a loop. Returns `Softmax` if they are still those of all
    /// classes, and `Sigmoid` if each stands alone.
    pub(crate) fn probabilities(&self, name: &'a str) -> Option<&'static str> {
        let classes = |name: &str| Some(self.shape(name)[self.class_axis(name)?]);
        let mut has_all_classes = true;
        let mut pending = vec![name];
        while let Some(value) = pending.pop() {
            let node = self.use_def.producer(value)?;
            if node.is("Softmax") {
                has_all_classes &= classes(name) == classes(value);
            } else if node.is("Sigmoid") {
                has_all_classes = false;
            } else if !node.closed_regions().is_empty() {
                pending.extend(region::returned_as(node, value));
            } else if (keeps_values(node) || node.is_any(&POOLS)) && node.output(0) == Some(value) {
                pending.push(node.input(0)?);
            } else {
                return None;
            }
        }
        Some(if has_all_classes {
            "Softmax"
        } else {
            "Sigmoid"
        })
    }

    /// Returns, for each position along an axis, whether it holds what a Sigmoid gave, moved at
    /// most. `None` means that this cannot be told.
    pub(super) fn chances_along(&self, name: &'a str, axis: usize) -> Option<Vec<bool>> {
        let size = self.shape(name).get(axis)?.known()?;
        let origin = self.node_before_moves(name);
        if !origin.is_some_and(|node| node.is("Concat")) {
            // All elements come from one node.
            return Some(vec![origin.is_some_and(|node| node.is("Sigmoid")); size]);
        }

        // Go back one node at a time, to keep track of the axis.
        let node = self.use_def.producer(name)?;
        let ctx = self.fullest_facts().ctx(node);
        let input = node.input(0)?;
        if node.is("Concat") {
            let parts: Vec<_> = node
                .inputs
                .iter()
                .map(|part| self.chances_along(part, axis))
                .collect::<Option<_>>()?;
            if ctx.axis(0).ok()? == axis {
                return Some(parts.concat());
            }
            return Some(
                (0..size)
                    .map(|at| parts.iter().all(|part| part.get(at) == Some(&true)))
                    .collect(),
            );
        }
        let input_axis = if node.is("Transpose") {
            reshape::permutation(&ctx).ok()?[axis]
        } else if operators::role(node) == Role::Reshape {
            reshaped_axis(self.shape(name), axis, self.shape(input))?
        } else if self.shape(input).len() == self.shape(name).len() {
            axis
        } else {
            return None;
        };
        self.chances_along(input, input_axis)
            .filter(|is_chance| is_chance.len() == size)
    }

    /// Returns the node that computed a value's elements, looking past moves and splits.
    fn node_before_moves(&self, name: &str) -> Option<&'a Node> {
        let mut node = self.use_def.producer(name)?;
        while keeps_values(node) || node.is("Split") {
            node = self.use_def.producer(&node.inputs[0])?;
        }
        Some(node)
    }
}
