//! The CPU's kernels for the operators that other devices run by their function bodies.

use anyhow::Result;
use bytemuck::cast_slice_mut;
use qat_graph::InferenceContext;
use qat_graph::operators::packed::{self, DEQUANTIZE_PACKED, DEQUANTIZE_PACKED_GRAD};
use qat_kernels_cpu::PackedLevels;
use qat_plan::{Slot, Step};

use super::slices::{Outcome, SlicedRun};

/// Whether a kernel here takes the node at these sizes.
pub fn has_kernel(ctx: &InferenceContext) -> bool {
    let has_elements = ctx.present().all(|fact| fact.count() != Some(0));
    has_elements
        && ctx
            .node
            .is_any(&[DEQUANTIZE_PACKED, DEQUANTIZE_PACKED_GRAD])
}

/// The kernel that dequantizes packed levels, or finds the gradient of their scales.
pub fn dequantize(step: &Step) -> Result<SlicedRun> {
    let packing = packed::packing(&step.node)?;
    let slots: Vec<Slot> = step.reads().collect();
    let is_gradient = step.node.is(DEQUANTIZE_PACKED_GRAD);
    Ok(Box::new(move |mut call| {
        let levels = PackedLevels {
            packing,
            words: call.operands.get(slots[0]),
            zero_points: slots.get(2).map(|&slot| call.operands.get(slot)),
        };
        let floats = call.operands.get(slots[1]);
        let results = cast_slice_mut(call.results[0]);
        if is_gradient {
            levels.scale_gradient(floats, results);
        } else {
            levels.dequantize(floats, results);
        }
        Ok(Outcome::Done)
    }))
}
