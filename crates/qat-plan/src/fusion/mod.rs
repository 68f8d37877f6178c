//! Joins steps, so that a device makes fewer passes over memory.

mod chains;
mod layers;
mod levels;
mod masks;
#[cfg(test)]
mod tests;
mod updates;

pub use layers::Layer;
pub use levels::Levels;
pub use updates::{Parameter, Update};

use crate::chain::{Chain, lower};
use crate::{Plan, Slot, Step};

/// What a fused step does.
#[derive(Clone, Debug)]
pub enum Fused {
    Chain(Chain),
    /// The sum of the squares of all elements of all operands, which are the gradients of these parameters.
    SumOfSquares(Vec<String>),
    Update(Update),
    Layer(Layer),
}

/// What a device's kernels can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fusions {
    /// The most tensors that a chain may read and write.
    pub chain_tensors: usize,
    /// Chains may hold integer functions that can fail.
    pub failures: bool,
    pub integer_sums: bool,
    /// Chains may fold rows, and so hold softmax and normalization.
    pub rows: bool,
    /// Products and max pooling become a [`Layer`].
    pub layers: bool,
    /// Results of quantizers with at most 256 levels are stored as [`Levels`]. It needs `layers`.
    pub levels: bool,
}

impl Plan {
    /// Leaves no elementwise operator outside a chain, and makes one step of the optimizer's updates.
    pub fn fuse(&mut self, limits: Fusions) {
        updates::fuse(self);
        self.mark_liveness();
        for index in 0..self.steps.len() {
            if let Some(chain) = lower(self, &self.steps[index], limits) {
                let step = &self.steps[index];
                let is_wanted = |slot| step.results.iter().zip(&step.wanted).any(|pair| pair == (&slot, &true));
                let chain = chain.keeping(is_wanted);
                self.steps[index].set_chain(chain);
            }
        }
        masks::save(self);
        self.mark_liveness();
        chains::merge(self, limits);
        if limits.layers {
            layers::wrap(self);
        }
        if limits.levels {
            levels::store(self);
        }
        self.mark_liveness();
    }

    /// The inputs that the last step alone reads and replaces, each with the output that it becomes, by position.
    pub fn updated_inputs(&self) -> Vec<(usize, usize)> {
        updates::replaced_inputs(self)
    }
}

impl Step {
    pub(crate) fn chain(&self) -> Option<&Chain> {
        if let Some(Fused::Chain(chain)) = &self.fused { Some(chain) } else { None }
    }

    pub(crate) fn set_chain(&mut self, chain: Chain) {
        let (reads, writes) = (chain.reads.iter().map(|read| Some(read.slot)), chain.writes.iter().map(|w| w.slot));
        let step = Self::new(self.node.clone(), reads, writes.collect());
        *self = Self { fused: Some(Fused::Chain(chain)), is_backward: self.is_backward, ..step };
    }
}

/// Which steps make and read each value, by position.
pub(crate) struct Uses {
    pub makers: Vec<Option<usize>>,
    pub readers: Vec<Vec<usize>>,
    pub is_output: Vec<bool>,
}

impl Uses {
    pub fn of(plan: &Plan) -> Self {
        let count = plan.values.len();
        let mut uses =
            Self { makers: vec![None; count], readers: vec![Vec::new(); count], is_output: vec![false; count] };
        for (index, step) in plan.steps.iter().enumerate() {
            step.results.iter().for_each(|&slot| uses.makers[slot] = Some(index));
            step.reads().for_each(|slot| uses.readers[slot].push(index));
        }
        uses.readers.iter_mut().for_each(Vec::dedup);
        plan.outputs.iter().for_each(|&slot| uses.is_output[slot] = true);
        uses
    }

    /// The one step that needs a value.
    pub fn only_reader(&self, slot: Slot) -> Option<usize> {
        if let (&[reader], false) = (self.readers[slot].as_slice(), self.is_output[slot]) { Some(reader) } else { None }
    }
}

/// The value of a constant that is one number.
fn number(plan: &Plan, slot: Slot) -> Option<f32> {
    plan.values[slot].value.as_ref().filter(|value| value.len() == 1).map(|value| value.to_f32()[0])
}
