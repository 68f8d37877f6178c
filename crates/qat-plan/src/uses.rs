//! Which steps make and read each value of a plan.

use qat_expr::chain::Slot;

use crate::plan::Plan;

/// The use-def chains of a plan. Each list is indexed by slot, and names steps by their position.
pub struct Uses {
    /// The step that computes the value, unless it is an input or a constant.
    pub makers: Vec<Option<usize>>,
    /// The steps that read the value, each once and in their order.
    pub readers: Vec<Vec<usize>>,
    /// Whether the value is an output of the plan.
    pub is_output: Vec<bool>,
}

impl Uses {
    /// Finds the uses in the plan as it is now.
    pub fn of(plan: &Plan) -> Self {
        let mut makers = vec![None; plan.values.len()];
        let mut readers = vec![Vec::new(); plan.values.len()];
        for (index, step) in plan.steps.iter().enumerate() {
            for &slot in &step.results {
                makers[slot] = Some(index);
            }
            for slot in step.reads() {
                readers[slot].push(index);
            }
        }
        readers.iter_mut().for_each(Vec::dedup);
        Self {
            makers,
            readers,
            is_output: plan.output_flags(),
        }
    }

    /// Returns the one step that reads a value, if nothing else needs it.
    pub fn only_reader(&self, slot: Slot) -> Option<usize> {
        match self.readers[slot][..] {
            [reader] if !self.is_output[slot] => Some(reader),
            _ => None,
        }
    }
}
