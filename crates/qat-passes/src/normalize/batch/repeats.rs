//! Makes the constants that were sized for one batch grow with it: a class token, a recurrent
//! layer's initial state, or the sizes of a Resize.

use std::ops::Range;

use anyhow::{Result, ensure};
use qat_graph::Dim::Known;
use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::{Fact, Node};

use super::BatchRewriter;

/// The positions of a recurrent layer's sequence lengths and initial states among its inputs.
const RECURRENT_STATES: Range<usize> = 4..7;
/// The position of the output's sizes among the inputs of a Resize.
const RESIZE_SIZES: usize = 3;

impl BatchRewriter<'_> {
    /// Rewrites those inputs of a node that have no samples, but must have a size for each.
    pub(super) fn grow_constant_inputs(&self, node: &mut Node) -> Result<()> {
        let Some(place) = node.inputs.iter().find_map(|name| self.places.get(name)) else {
            return Ok(());
        };
        if node.is("Resize") {
            if let Some(sizes) = node.input(RESIZE_SIZES)
                && self.ignores_batch_size(sizes)
                && node.ints("axes").is_none()
            {
                let rank = self.base[&node.inputs[0]].rank();
                node.inputs[RESIZE_SIZES] = self.in_proportion(sizes, rank, place.axis);
            }
            return Ok(());
        }

        let is_recurrent = layer::kind(node) == Some(LayerKind::Recurrent);
        if !is_recurrent && !node.is("Concat") {
            return Ok(());
        }
        for (index, name) in node.inputs.iter_mut().enumerate() {
            if (is_recurrent && !RECURRENT_STATES.contains(&index))
                || self.places.contains_key(name)
            {
                continue;
            }
            let Some(fact) = self.base.get(name) else {
                continue;
            };
            let axis = place.axis.min(fact.rank().saturating_sub(1));
            let is_same_for_all =
                || self.is_broadcast(name, axis) || (is_recurrent && is_zero(fact));
            if self.batch_size > 1 && is_same_for_all() {
                ensure!(
                    fact.shape.get(axis) == Some(&Known(self.batch_size)),
                    "'{name}' does not fit the batch"
                );
                *name = self.b.gather(name, &self.b.ints(&[0]), axis as i64);
            } else {
                ensure!(
                    fact.shape.get(axis) == Some(&Known(1)),
                    "'{name}' holds values for a whole batch"
                );
            }
            *name = self.repeated_for_each_sample(name, fact.rank() - axis - 1);
        }
        Ok(())
    }

    /// Writes a value repeated for each sample, along the axis that has `later_axes` after it.
    fn repeated_for_each_sample(&self, name: &str, later_axes: usize) -> String {
        let b = &self.b;
        let shape = b.concat(&[&self.sample_count(), &b.ints(&vec![1; later_axes])], 0);
        b.op("Expand", &[name, &shape])
    }

    /// Whether the value is one row that an Expand repeats along this axis.
    fn is_broadcast(&self, name: &str, axis: usize) -> bool {
        let Some(expand) = self
            .nodes
            .iter()
            .rfind(|node| node.is("Expand") && node.outputs[0] == name)
        else {
            return false;
        };
        let row = &self.grown[&expand.inputs[0]].shape;
        let axis_in_row = (axis + row.len()).checked_sub(self.base[name].rank());
        axis_in_row.is_none_or(|at| row.get(at) == Some(&Known(1)))
    }
}

/// Whether a value is known to hold only zeros.
fn is_zero(fact: &Fact) -> bool {
    fact.value
        .as_ref()
        .is_some_and(|tensor| tensor.to_f32().iter().all(|&value| value == 0.0))
}
