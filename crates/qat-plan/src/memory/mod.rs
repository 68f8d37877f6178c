//! Where each value lies, for a device that owns its memory: its strides, and its place in one arena.
//!
//! Transposes, broadcasts and most reshapes become views. Convolutions keep their tensors channels-last, and a chain
//! works in the order of what it reads, so that order spreads. A copy is added only where a step cannot do without.

mod arena;
mod layouts;
mod strides;
#[cfg(test)]
mod tests;

use crate::{Fused, Plan, Slot};
pub use qat_expr::{Element, dense_strides};

/// The steps other than chains and layers that work on the arena. They take dense operands, but for the logits of a
/// loss, whose classes must come last.
const SLICE_STEPS: [&str; 4] = ["Gather", SPARSE_STEP, "qat.CrossEntropy", "qat.CrossEntropyGrad"];
/// Its result is mostly zeros, and stays outside the arena so that they need not be written again.
pub const SPARSE_STEP: &str = "qat.GatherGrad";

#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// The value that owns the memory.
    pub storage: Slot,
    pub element: Element,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

pub struct Memory {
    /// By slot.
    pub views: Vec<View>,
    /// By step: the axes of its chain or epilogue, from the slowest to the fastest.
    pub orders: Vec<Vec<usize>>,
    /// By step: whether it works on slices. The others take and return whole dense tensors.
    pub is_sliced: Vec<bool>,
    /// By slot: the first byte in the arena. Inputs, outputs, constants and what the other steps touch lie outside.
    pub offsets: Vec<Option<usize>>,
    pub arena_bytes: usize,
    /// By step: the storages that no later step needs.
    pub dying: Vec<Vec<Slot>>,
}

impl Memory {
    /// Rewrites a fused plan. Its steps' operands then only say what they read, and no longer what dies.
    pub fn plan(plan: &mut Plan) -> Self {
        let mut memory = layouts::assign(plan);
        arena::place(plan, &mut memory);
        memory
    }

    /// The arena, and the most that the results outside it take at one time.
    pub fn peak_bytes(&self, plan: &Plan) -> usize {
        let (mut outside, mut live, mut peak) = (vec![0; self.views.len()], 0_usize, 0);
        for (index, step) in plan.steps.iter().enumerate() {
            // An update works in place.
            let results = step.results.iter().filter(|_| !matches!(step.fused, Some(Fused::Update(_))));
            let new = results.filter(|&&slot| self.offsets[slot].is_none()).fold(0_usize, |sum, &slot| {
                outside[slot] = self.views[slot].bytes();
                sum.saturating_add(outside[slot])
            });
            live = live.saturating_add(new);
            // burn's operators make temporaries of about their result's size.
            peak = live.saturating_add(if self.is_sliced[index] { 0 } else { new.saturating_mul(2) }).max(peak);
            live = self.dying[index].iter().fold(live, |live, &slot| live.saturating_sub(outside[slot]));
        }
        peak.saturating_add(self.arena_bytes)
    }
}
