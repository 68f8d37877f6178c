//! How and where each value lies: its storage type, its strides, and its place in one arena.
//!
//! Transposes, broadcasts, slices and most reshapes become views. Convolutions keep their tensors
//! channels-last, and a chain works in the order of what it reads, so that order spreads. A copy is
//! added only where a step cannot do without.

mod arena;
mod layouts;
mod strides;
#[cfg(test)]
mod tests;

use qat_expr::chain::Slot;
use qat_graph::{Node, operators};

use crate::fusion::Fusions;
use crate::plan::Plan;
use crate::step::{Fused, Step};
pub use qat_expr::{Element, dense_strides};

/// The steps other than chains and layers that work on the arena. They take dense operands, but for
/// the logits of a loss, whose classes must come last.
const SLICE_STEPS: [&str; 4] = [
    "Gather",
    SPARSE_STEP,
    "qat.CrossEntropy",
    "qat.CrossEntropyGrad",
];
/// The step whose result is mostly zeros. That result stays outside the arena, so that the zeros
/// need not be written again.
pub const SPARSE_STEP: &str = "qat.GatherGrad";

/// Whether a node that is neither a chain nor a layer works on the arena. All optional kernels do.
fn takes_slices(node: &Node) -> bool {
    node.is_any(&SLICE_STEPS)
        || operators::find(node).is_some_and(|operator| operator.has_optional_kernel)
}

/// Where the elements of one value lie.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// The value that owns the memory.
    pub storage: Slot,
    /// The element of the storage at which the value starts, if it is only a part of that.
    pub part_start: Option<usize>,
    /// How each element is stored.
    pub element: Element,
    /// The value's shape.
    pub shape: Vec<usize>,
    /// The stride of each axis, in elements.
    pub strides: Vec<usize>,
}

/// Where all values of a plan lie, and in which order its steps visit them.
pub struct Memory {
    /// The view of each value, by slot.
    pub views: Vec<View>,
    /// For each step, the axes of its results if it chooses their order, from the slowest to the fastest.
    pub orders: Vec<Vec<usize>>,
    /// For each step, whether it works on slices. The others take and return whole dense tensors.
    pub is_sliced: Vec<bool>,
    /// The first byte of each value in the arena, by slot. Inputs, outputs, constants and what the
    /// steps without slices touch lie outside.
    pub offsets: Vec<Option<usize>>,
    /// The size of the arena.
    pub arena_bytes: usize,
    /// For each step, the storages that no later step needs.
    pub dying: Vec<Vec<Slot>>,
}

impl Memory {
    /// Lays a fused plan out, and rewrites it with the copies and epilogues that this brings. Its
    /// steps' operands then only say what they read, and no longer what dies.
    pub fn plan(plan: &mut Plan, limits: Fusions) -> Self {
        let mut memory = layouts::assign(plan, limits);
        arena::place(plan, &mut memory);
        memory
    }

    /// Returns each value that owns the memory of an operand or an output, once.
    pub fn storages_in_use(&self, plan: &Plan) -> Vec<Slot> {
        let operands = plan.steps.iter().flat_map(Step::reads);
        let used = operands.chain(plan.outputs.iter().copied());
        let mut storages: Vec<Slot> = used.map(|slot| self.views[slot].storage).collect();
        storages.sort_unstable();
        storages.dedup();
        storages
    }

    /// Returns the size of the arena, plus the most that the results outside it take at one time.
    pub fn peak_bytes(&self, plan: &Plan) -> usize {
        let mut bytes_outside = vec![0; self.views.len()];
        let mut live = 0_usize;
        let mut peak = 0;
        for (index, step) in plan.steps.iter().enumerate() {
            let mut new = 0_usize;
            // An update works in place.
            if !matches!(step.fused, Some(Fused::Update(_))) {
                for &slot in step
                    .results
                    .iter()
                    .filter(|&&slot| self.offsets[slot].is_none())
                {
                    bytes_outside[slot] = self.views[slot].bytes();
                    new = new.saturating_add(bytes_outside[slot]);
                }
            }
            live = live.saturating_add(new);
            // burn's operators make temporaries of about their result's size.
            let temporaries = if self.is_sliced[index] {
                0
            } else {
                new.saturating_mul(2)
            };
            peak = peak.max(live.saturating_add(temporaries));
            for &slot in &self.dying[index] {
                live = live.saturating_sub(bytes_outside[slot]);
            }
        }
        peak.saturating_add(self.arena_bytes)
    }
}
