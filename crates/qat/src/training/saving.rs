//! When a run saves: by steps, by the clock, and after an error that leaves its state good.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use qat_runtime::{Buffer, NotFiniteGradient, NotFiniteLoss};

use super::run::Run;

/// The time between saves by the clock is at least so many times that of a save.
const TRAINING_PER_SAVE: u32 = 20;
/// An allowance for the part of a checkpoint that is no tensor: in all, and for each tensor.
const HEADER_BYTES: usize = 16 << 10;
const ENTRY_BYTES: usize = 256;

/// The last save of a run, or its start.
pub struct LastSave {
    step: u64,
    ended: Instant,
    took: Duration,
}

impl LastSave {
    pub fn at(step: u64) -> Self {
        Self { step, ended: Instant::now(), took: Duration::ZERO }
    }
}

impl Run<'_> {
    /// Fails if the disk cannot take the largest save of this run, and what `finetune` writes after it.
    pub fn ensure_room(&self) -> Result<()> {
        if !self.trainer.ranks.is_lead() {
            return Ok(());
        }
        let module = &self.trainer.module;
        let state = module.state.lock();
        let bytes =
            |tensor: &Buffer| tensor.shape().iter().product::<usize>() * tensor.dtype().bits() / 8 + ENTRY_BYTES;
        let parameters = module.folder.description().parameters.iter().filter_map(|name| state.tensors.get(name));
        // The best state has its own parameters and two moments, and the average its own parameters.
        let copies = 3 * usize::from(self.options.keep_best) + usize::from(self.options.average_steps > Some(0));
        let own: usize = state.tensors.values().map(bytes).sum();
        let total = HEADER_BYTES + own + copies * parameters.map(bytes).sum::<usize>();

        let checkpoint = module.folder.trained_checkpoint();
        let mut files = vec![(checkpoint.as_path(), total as u64)];
        files.extend(self.finetuning.iter().flat_map(|finetuning| &finetuning.results));
        qat_store::ensure_room(&files)
    }

    pub fn is_save_due(&self) -> bool {
        let LastSave { ended, took, .. } = self.last_save;
        let is_late = ended.elapsed() >= self.options.save_interval.max(TRAINING_PER_SAVE * took);
        is_late || self.options.save_every.is_some_and(|steps| self.completed.is_multiple_of(steps))
    }

    /// Writes `trained.safetensors`. Every step that has started must have been reported.
    pub fn save(&mut self) -> Result<()> {
        let began = Instant::now();
        // A save that fails is not tried again on the way out.
        self.last_save.step = self.completed;
        self.write_checkpoint().with_context(|| format!("after step {}", self.completed))?;
        self.reporter.keep_metrics()?;
        self.last_save = LastSave { took: began.elapsed(), ..LastSave::at(self.completed) };
        Ok(())
    }

    /// Saves the steps before an error if their state is good. Returns the error, which then says so.
    pub fn saved_after(&mut self, error: Error) -> Error {
        // The weights may have diverged, and must not replace the last save.
        let may_have_diverged = error.is::<NotFiniteLoss>() || error.is::<NotFiniteGradient>();
        let has_news = self.reporter.last_step() > self.last_save.step && self.reporter.has_counted_terms();
        if may_have_diverged || !has_news || !self.trainer.ranks.is_lead() || !self.rewind() || self.save().is_err() {
            return error;
        }
        anyhow!("{error:#}; the run was saved after step {}, so --resume goes on from there", self.completed)
    }

    /// Forgets the steps that a GPU was given after the one that failed. They have changed no weight.
    ///
    /// Returns false if they may have changed something else.
    fn rewind(&mut self) -> bool {
        let good = self.reporter.last_step();
        if good == self.completed {
            return true;
        }
        let module = &self.trainer.module;
        if self.options.average_steps > Some(0) || self.dampening.is_some() || module.running_statistic().is_some() {
            return false;
        }
        module.state.lock().header.step -= self.completed - good;
        self.move_to(good);
        self.is_step_open = false;
        true
    }
}
