//! Joins steps, so that a device makes fewer passes over memory.

mod attention;
mod bf16;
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
pub use attention::AttentionLimits;
use lower::lower;

/// What a device's kernels can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fusions {
    /// The most tensors that merging may give a chain to read and write.
    pub chain_tensors: usize,
    /// Whether chains may hold integer functions that can fail.
    pub failures: bool,
    /// Whether chains may sum int64 values.
    pub integer_sums: bool,
    /// The longest row that a chain may reduce, as softmax and normalization do.
    pub max_row_length: usize,
    /// Whether such a chain may also end in a fold, or be an epilogue.
    pub rows_anywhere: bool,
    /// Whether GEMMs, convolutions and max pooling become a [`Layer`](crate::Layer).
    pub layers: bool,
    /// Whether the results of quantizers with at most 256 levels are stored as
    /// [`Levels`](crate::Levels). It needs `layers`.
    pub levels: bool,
    /// If GEMMs take a scale for each channel only between two operands of levels, the greatest
    /// depth at which they do.
    pub channel_scales_to_depth: Option<usize>,
    /// Whether the GEMMs of the backward pass read bfloat16 in place of floats. They then take any
    /// weight's levels.
    pub bf16_backward: bool,
    /// The attention that becomes a few [`ScorePass`](crate::ScorePass)es, if any does. It needs
    /// `layers`.
    pub attention: Option<AttentionLimits>,
    /// Whether a depthwise convolution takes its weight with the channels last.
    pub depthwise_channels_last: bool,
}

impl Fusions {
    /// Returns the most tensors that a chain may have once it reads and writes narrower forms too.
    pub fn max_tensors(&self) -> usize {
        2 * self.chain_tensors
    }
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
            levels::store(self, limits);
        }
        if let Some(limits) = limits.attention {
            attention::fuse(self, limits);
        }
        if limits.bf16_backward {
            bf16::store(self, limits);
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
