//! When a run saves: by steps, by the clock, and after an error that leaves its state good.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use qat_base::error::{find, with_advice};
use qat_runtime::{Buffer, NotFiniteGradient, NotFiniteLoss};
use qat_store::run::FailedBatch;

use super::Run;

/// The time between saves by the clock is at least so many times that of a save.
const TRAINING_PER_SAVE: u32 = 20;
/// An allowance for a checkpoint's header.
const HEADER_BYTES: usize = 16 << 10;
/// An allowance for each tensor's entry in that header.
const ENTRY_BYTES: usize = 256;

/// Weights whose loss has grown more than so many times since the run's first step have diverged.
const MAX_LOSS_GROWTH: f32 = 10.0;

/// The last save of a run, or its start.
pub struct LastSave {
    has_failed: bool,
    ended: Instant,
    took: Duration,
}

impl LastSave {
    /// Starts the clock.
    pub fn now() -> Self {
        Self {
            has_failed: false,
            ended: Instant::now(),
            took: Duration::ZERO,
        }
    }
}

impl<D> Run<'_, D> {
    /// Fails if the disk cannot take the largest save of this run, and what `finetune` writes after
    /// it.
    pub(super) fn ensure_room(&self) -> Result<()> {
        if !self.trainer.ranks.is_root() {
            return Ok(());
        }
        let module = &self.trainer.module;
        let state = module.state.lock();
        let bytes = |tensor: &Buffer| {
            tensor.shape().iter().product::<usize>() * tensor.dtype().bits() / 8 + ENTRY_BYTES
        };
        let parameters = module
            .folder
            .description()
            .parameters
            .iter()
            .filter_map(|name| state.tensors.get(name));
        // The best state has its own parameters and two moments, and the average its own
        // parameters.
        let copies = 3 * usize::from(self.options.keep_best)
            + usize::from(self.options.average_steps > Some(0));
        let own: usize = state.tensors.values().map(bytes).sum();
        let total = HEADER_BYTES + own + copies * parameters.map(bytes).sum::<usize>();

        let checkpoint = module.folder.trained_checkpoint();
        let mut files = vec![(checkpoint.as_path(), total as u64)];
        files.extend(
            self.job
                .finetuning
                .as_ref()
                .and_then(|finetuning| finetuning.result),
        );
        qat_store::ensure_room(&files)
    }

    /// Whether the clock or the count of steps calls for a save.
    pub(super) fn is_save_due(&self) -> bool {
        let LastSave { ended, took, .. } = self.last_save;
        let is_late = ended.elapsed() >= self.options.save_interval.max(TRAINING_PER_SAVE * took);
        is_late
            || self
                .options
                .save_every
                .is_some_and(|steps| self.completed.is_multiple_of(steps))
    }

    /// Writes `trained.safetensors`. Every step that has started must have been reported.
    pub(super) fn save(&mut self) -> Result<()> {
        let began = Instant::now();
        // A save that fails is not tried again on the way out.
        self.last_save.has_failed = true;
        // Saving copies the state, which should not come on top of the memory of a step.
        self.trainer.module.device.release_kept_memory();
        self.write_checkpoint()
            .with_context(|| format!("after step {}", self.completed))?;
        self.reporter.keep_metrics()?;
        self.last_save = LastSave {
            took: began.elapsed(),
            ..LastSave::now()
        };
        Ok(())
    }

    /// Saves the steps before an error if their state is good. Returns the error, which then says
    /// so.
    pub(super) fn save_after(&mut self, error: Error) -> Error {
        let has_news = self.reporter.last_step() > 0
            && !self.last_save.has_failed
            && self.reporter.has_counted_terms();
        if !has_news || !self.trainer.ranks.is_root() || !self.rewind() {
            return error;
        }
        // Weights that have diverged must not replace the last save.
        let is_not_finite =
            find::<NotFiniteLoss>(&error).is_some() || find::<NotFiniteGradient>(&error).is_some();
        if is_not_finite && !self.is_sound_on_last_batch() {
            return error;
        }
        if !self.is_step_open {
            self.failed_batch = self.describe_failed_batch(self.completed).ok();
        }
        if self.save().is_err() {
            return error;
        }
        with_advice(
            error,
            format!(
                "the run was saved after step {}, so `resume` goes on from there",
                self.completed
            ),
        )
    }

    /// Whether the weights still give the last good batch a loss like the run's first. If so, the
    /// batch after it was at fault.
    fn is_sound_on_last_batch(&mut self) -> bool {
        let batch = self.batch_of(self.completed - 1);
        let module = &mut self.trainer.module;
        if self.is_step_open || module.running_statistic().is_some() {
            return false;
        }
        module.lazy_reset_grad();
        let loss = batch
            .and_then(|batch| module.add_gradients(&batch))
            .map(|output| output.loss);
        let first = self.reporter.first_loss;
        loss.is_ok_and(|loss| first.is_some_and(|first| loss <= MAX_LOSS_GROWTH * first.abs()))
    }

    /// Describes the data apart from the batch of this step, which counts from 0.
    pub(super) fn describe_failed_batch(&self, step: u64) -> Result<FailedBatch> {
        const ROWS_AT_ONCE: usize = 64;
        let in_batch: HashSet<usize> = self.order.rows_of(step).into_iter().collect();
        let others: Vec<usize> = (0..self.order.count)
            .filter(|row| !in_batch.contains(row))
            .collect();
        let mut checksum = crc32fast::Hasher::new();
        for rows in others.chunks(ROWS_AT_ONCE) {
            let parts = self.samples.parts(rows)?;
            for tensor in parts.iter().flat_map(|part| &part.tensors) {
                checksum.update(tensor.bytes());
            }
        }
        Ok(FailedBatch {
            samples: self.order.count,
            checksum_of_others: checksum.finalize(),
        })
    }

    /// Forgets the steps that a GPU was given after the one that failed. They have changed no
    /// weight.
    ///
    /// Returns false if they may have changed something else.
    fn rewind(&mut self) -> bool {
        let good = self.reporter.last_step();
        if good == self.completed {
            return true;
        }
        let module = &self.trainer.module;
        if self.options.average_steps > Some(0)
            || self.dampening.is_some()
            || module.running_statistic().is_some()
        {
            return false;
        }
        module.state.lock().header.step -= self.completed - good;
        self.set_completed(good);
        self.is_step_open = false;
        true
    }
}
