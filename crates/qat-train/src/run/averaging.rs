//! A moving average of the parameters, scales included.
//!
//! It settles the weights that oscillate between two levels.

use anyhow::Result;
use qat_runtime::Buffer;

use crate::module::Module;
use crate::state::Snapshot;

/// Neighbouring steps differ little, so a window takes only about this many samples.
const SAMPLES_PER_WINDOW: u64 = 16;

/// An exponential moving average of the trainable parameters.
pub struct Average {
    /// About how many steps it is over; 0 for no average.
    window: u64,
    /// How many states have gone into it.
    pub samples: u64,
    /// The average of each parameter, in the order of the description. Empty before the first
    /// sample.
    pub values: Vec<Buffer>,
}

impl Average {
    /// Starts an empty average over about so many steps.
    pub fn new(window: u64) -> Self {
        Self {
            window,
            samples: 0,
            values: Vec::new(),
        }
    }

    /// Adds the module's parameters after this step, if a sample is due.
    pub fn add(&mut self, module: &Module, step: u64) -> Result<()> {
        let interval = (self.window / SAMPLES_PER_WINDOW).max(1);
        if self.window == 0 || !step.is_multiple_of(interval) {
            return Ok(());
        }
        self.samples += 1;
        // A plain mean at first, so that the start does not linger.
        let share = (interval as f32 / self.window as f32).max(1.0 / self.samples as f32);
        let state = module.state.lock();
        let mut old = std::mem::take(&mut self.values).into_iter();
        for name in &module.folder.description().parameters {
            let new = state.tensor(name)?.clone();
            self.values.push(match old.next() {
                Some(old) => module.device.weighted_sum(old, new, [1.0 - share, share])?,
                None => new,
            });
        }
        Ok(())
    }

    /// Puts the average in place of the parameters, and returns the state as it was.
    pub fn install(&self, module: &Module) -> Snapshot {
        let mut state = module.state.lock();
        let before = state.snapshot();
        state.tensors.extend(
            module
                .folder
                .description()
                .parameters
                .iter()
                .cloned()
                .zip(self.values.iter().cloned()),
        );
        before
    }
}
