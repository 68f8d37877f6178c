//! Writes a run into its checkpoint, and goes on from one as if the run had never stopped.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_base::options::Settings;
use qat_base::{ErrorKind, WithKind};
use qat_eval::scoring::Evaluation;
use qat_runtime::Buffer;
use qat_store::run::{
    AVERAGE_PREFIX, BEST_PREFIX, BestRecord, RunRecord, StoredScores, StoredSettings,
};
use qat_store::{Checkpoint, Header};

use super::Run;
use super::best::Best;
use super::settings::{DATA, DATA_CHECKSUM, STEPS};
use crate::schedule::Schedule;
use crate::state::Snapshot;

const START_ANEW: &str = "start anew with `overwrite` in place of `resume`";

// The two types have the same JSON, so that the conversions need no list of fields.
fn to_stored(scores: &Evaluation) -> Result<StoredScores> {
    Ok(serde_json::from_value(serde_json::to_value(scores)?)?)
}

fn from_stored(scores: &StoredScores) -> Result<Evaluation> {
    serde_json::from_value(serde_json::to_value(scores)?).context("it is damaged")
}

impl<D> Run<'_, D> {
    /// Writes `trained.safetensors`, with all that the run needs to go on. Only rank 0 does.
    pub(super) fn write_checkpoint(&self) -> Result<()> {
        if !self.trainer.ranks.is_root() {
            return Ok(());
        }
        let module = &self.trainer.module;
        // No loss has seen the last update.
        if let Some((name, bad)) = module.first_not_finite_parameter()? {
            return Err(ErrorKind::Diverged.error(format!(
                "the parameter '{name}' became {bad}, so nothing was saved; lower the learning rate"
            )));
        }
        let Checkpoint {
            mut tensors,
            header,
        } = module.state.to_checkpoint()?;
        for (name, buffer) in self.best.iter().flat_map(|best| &best.state.tensors) {
            let tensor = buffer.to_host()?;
            if tensors[name] != tensor {
                tensors.insert(format!("{BEST_PREFIX}{name}"), tensor);
            }
        }
        for (name, buffer) in module
            .folder
            .description()
            .parameters
            .iter()
            .zip(&self.average.values)
        {
            tensors.insert(format!("{AVERAGE_PREFIX}{name}"), buffer.to_host()?);
        }
        let header = Header {
            run: Some(self.record()?.to_json()?),
            history: self.reporter.history.clone(),
            setback: self.setback(),
            ..header
        };
        self.keep_tokenizer()?;
        Checkpoint { tensors, header }.save(&module.folder.trained_checkpoint())
    }

    fn record(&self) -> Result<RunRecord> {
        let best_record = |best: &Best| {
            let evaluation = to_stored(&best.evaluation)?;
            anyhow::Ok(BestRecord {
                min_merit: best.min_merit,
                evaluation,
                header: best.state.header.clone(),
            })
        };
        let parts = self.trainer.module.parts;
        Ok(RunRecord {
            settings: StoredSettings::new(&self.settings),
            completed: self.completed,
            peak_rate: self.peak_rate,
            totals: self.reporter.totals,
            evaluation: self.evaluation.as_ref().map(to_stored).transpose()?,
            average_samples: self.average.samples,
            pending_pull: self
                .dampening
                .as_ref()
                .map_or(0.0, |dampening| dampening.pending_pull),
            best: self.best.as_ref().map(best_record).transpose()?,
            is_step_open: self.is_step_open,
            parts: (parts > self.options.accumulate).then_some(parts),
            failed_batch: self.failed_batch.clone(),
        })
    }

    /// Copies the tokenizer into the folder, so that later commands find it wherever that is moved.
    fn keep_tokenizer(&self) -> Result<()> {
        let Some(source) = self.job.data.preprocessing().and_then(|own| own.tokenizer) else {
            return Ok(());
        };
        let Ok(bytes) = std::fs::read(source) else {
            return Ok(());
        };
        qat_store::write_file(&self.trainer.module.folder.tokenizer(), |file| {
            Ok(file.write_all(&bytes)?)
        })
    }

    /// Takes over the run that the folder's trained checkpoint holds.
    pub(super) fn resume(&mut self) -> Result<()> {
        let path = self.trainer.module.folder.trained_checkpoint();
        let read =
            || std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        let checkpoint = match self
            .trainer
            .ranks
            .broadcast_from_root("passes the saved run on", read)?
        {
            Some(bytes) => Checkpoint::from_bytes(&bytes)?,
            None => {
                let initial = self.trainer.module.state.to_checkpoint()?;
                Checkpoint::load_sharing(&path, &initial.tensors)?
            }
        };
        self.take_over(checkpoint)
            .with_kind(ErrorKind::InvalidArtifacts)
            .with_context(|| format!("cannot resume from {}", path.display()))?;
        if self.has_ended() {
            self.job
                .observer
                .notice("the saved run has ended, so there is nothing left to do");
            return Ok(());
        }
        self.job.observer.notice(&format!(
            "resuming after step {} of {}",
            self.completed, self.total_steps
        ));
        self.ensure_room()
    }

    fn take_over(
        &mut self,
        Checkpoint {
            tensors,
            mut header,
        }: Checkpoint,
    ) -> Result<()> {
        self.trainer.module.folder.ensure_owns(&header)?;
        let Some(record) = header.run.take() else {
            bail!("`qat train` did not save it, so it holds no run; {START_ANEW}");
        };
        let record = RunRecord::from_json(record)?;
        self.ensure_same_run(&record)?;

        // A tensor that the file lacks under a prefix is the same as the one without it.
        let stored = |prefix: &str, name: &str, like: &Buffer| {
            let tensor = tensors
                .get(&format!("{prefix}{name}"))
                .or(tensors.get(name));
            let fitting = tensor
                .filter(|tensor| tensor.dtype() == like.dtype() && tensor.shape() == like.shape());
            fitting
                .map(|tensor| Buffer::from(tensor.clone()))
                .with_context(|| format!("it lacks the tensor '{name}'"))
        };
        let module = &mut self.trainer.module;
        let mut state = module.state.lock();
        let all_stored = |prefix: &str| -> Result<IndexMap<_, _>> {
            state
                .tensors
                .iter()
                .map(|(name, like)| Ok((name.clone(), stored(prefix, name, like)?)))
                .collect()
        };
        if let Some(BestRecord {
            min_merit,
            evaluation,
            header,
        }) = record.best
        {
            let state = Snapshot {
                tensors: all_stored(BEST_PREFIX)?,
                header,
            };
            self.best = Some(Best {
                min_merit,
                evaluation: from_stored(&evaluation)?,
                state,
            });
        }
        let latest = all_stored("")?;
        if record.average_samples > 0 {
            let names = module.folder.description().parameters.iter();
            self.average.values = names
                .map(|name| stored(AVERAGE_PREFIX, name, &latest[name]))
                .collect::<Result<_>>()?;
            self.average.samples = record.average_samples;
        }
        if let Some(dampening) = &mut self.dampening {
            dampening.pending_pull = record.pending_pull;
        }
        self.reporter.resume(
            record.completed,
            record.totals,
            std::mem::take(&mut header.history),
        );
        state.restore(Snapshot {
            tensors: latest,
            header,
        });
        drop(state);
        module.parts = record.parts.unwrap_or(0).max(self.options.accumulate);
        self.completed = record.completed;
        self.peak_rate = record.peak_rate;
        self.evaluation = record.evaluation.as_ref().map(from_stored).transpose()?;
        self.is_step_open = record.is_step_open;
        Ok(())
    }

    /// Refuses to go on from a run with other data or options.
    fn ensure_same_run(&self, record: &RunRecord) -> Result<()> {
        let mut saved = record.settings.to_settings();
        if record.failed_batch.is_some()
            && record.failed_batch == self.describe_failed_batch(record.completed).ok()
        {
            // The data differs at most in the batch that stopped the run, which may have been
            // mended.
            saved.remove(DATA);
            saved.remove(DATA_CHECKSUM);
        }
        let is_within_run = record.completed <= self.total_steps;
        let changes = changes(&saved, &self.settings);
        if changes.is_empty() {
            ensure!(is_within_run, "it is damaged");
        } else if changes.keys().eq([STEPS]) && self.can_change_length() && is_within_run {
            self.job.observer.notices(changes.values());
        } else {
            let changes = Vec::from_iter(changes.into_values()).join("; ");
            return Err(ErrorKind::Conflict.error(format!(
                "{changes}; repeat the run's command, or {START_ANEW}"
            )));
        }
        Ok(())
    }

    /// Whether the steps so far would have been the same in a run of another length.
    fn can_change_length(&self) -> bool {
        let options = self.options;
        let has_average = options.average_steps > Some(0);
        options.schedule == Schedule::Constant
            && !options.keep_best
            && !has_average
            && self.dampening.is_none()
    }
}

/// Returns a sentence for each setting that has changed. One that only one side knows has not.
fn changes(saved: &Settings, present: &Settings) -> Settings {
    let change = |(name, old): (&String, &String)| {
        let new = present.get(name).filter(|new| *new != old)?;
        Some((name.clone(), format!("{name} was {old}, and is now {new}")))
    };
    saved.iter().filter_map(change).collect()
}
