//! Joins steps, so that a device makes fewer passes over memory.

mod chains;
mod layers;
mod levels;
mod lower;
mod masks;
#[cfg(test)]
mod tests;
mod transposes;
mod updates;

use qat_expr::chain::Slot;

use crate::plan::Plan;
use lower::lower;

/// What a device's kernels can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fusions {
    /// The most tensors that a chain may read and write.
    pub chain_tensors: usize,
    /// Whether chains may hold integer functions that can fail.
    pub failures: bool,
    /// Whether chains may sum int64 values.
    pub integer_sums: bool,
    /// Whether chains may reduce rows, and so hold softmax and normalization.
    pub rows: bool,
    /// Whether GEMMs, convolutions and max pooling become a [`Layer`](crate::Layer).
    pub layers: bool,
    /// Whether the results of quantizers with at most 256 levels are stored as
    /// [`Levels`](crate::Levels). It needs `layers`.
    pub levels: bool,
}

impl Plan {
    /// Joins steps as far as a device's kernels allow. It leaves no elementwise operator outside a
    /// chain, and makes one step of the optimizer's updates.
    pub fn fuse(&mut self, limits: Fusions) {
        transposes::absorb(self);
        updates::fuse(self);
        self.mark_liveness();
        self.lower_steps(limits);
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

    /// Makes each step that can be a chain a chain of its own, which writes only the wanted
    /// results.
    fn lower_steps(&mut self, limits: Fusions) {
        for index in 0..self.steps.len() {
            let step = &self.steps[index];
            let Some(chain) = lower(self, step, limits) else {
                continue;
            };
            let is_wanted = |slot: Slot| {
                step.results
                    .iter()
                    .zip(&step.wanted)
                    .any(|(&result, &wanted)| result == slot && wanted)
            };
            let chain = chain.keeping(is_wanted);
            self.steps[index].set_chain(chain);
        }
    }

    /// Returns the inputs that the last step alone reads and replaces, so that it may update them
    /// in place. Each pair is the position of an input, and that of the output that it becomes.
    pub fn updated_inputs(&self) -> Vec<(usize, usize)> {
        updates::replaced_inputs(self)
    }
}
