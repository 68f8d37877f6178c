//! What a checkpoint holds beside the state, so that a run goes on from it as if it had never stopped.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_data::Samples;
use qat_runtime::Buffer;
use qat_store::{Checkpoint, Header};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::best::Best;
use super::reporting::Totals;
use super::run::Run;
use super::saving::FailedBatch;
use super::state::Saved;
use crate::{ClassWeights, Dataset, Evaluation, Schedule, TrainOptions};

/// Both start with [`RUN_PREFIX`](super::state::RUN_PREFIX).
const AVERAGE: &str = "qat_run/average/";
const BEST: &str = "qat_run/best/";
const DATA: &str = "--data";
const DATA_DIGEST: &str = "the checksum of the images and large arrays in --data";
const STEPS: &str = "the number of steps";

/// All that decides a run's result, under the names that messages use. Part of the checkpoint format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn new(
        options: &TrainOptions,
        total_steps: u64,
        source: &Dataset,
        data: &Samples,
        eval_data: Option<&Samples>,
    ) -> Result<Self> {
        let digest = |samples: &Samples, source: &Dataset| {
            anyhow::Ok(format!("{:08x}", samples.digest(&|text| source.arrays.tell(text))?))
        };
        let eval_digest = eval_data.zip(options.eval_data.as_ref()).map(|(samples, source)| digest(samples, source));
        let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
        let schedule = match options.schedule {
            Schedule::Constant => "constant",
            Schedule::Linear => "linear",
            Schedule::Cosine => "cosine",
        };
        let settings = [
            (DATA, data.identity()?),
            ("--eval-data", eval_data.map_or(Ok("none".into()), Samples::identity)?),
            (DATA_DIGEST, digest(data, source)?),
            ("the checksum of the images and large arrays in --eval-data", eval_digest.unwrap_or(Ok("none".into()))?),
            (STEPS, total_steps.to_string()),
            ("--batch-size", options.batch_size.to_string()),
            ("--lr", options.peak_rate().to_string()),
            ("--schedule", schedule.into()),
            ("--warmup-steps", options.warmup_steps.unwrap_or(0).to_string()),
            ("--no-shuffle", switch(!options.shuffle)),
            ("--seed", options.seed.to_string()),
            ("--eval-every", options.eval_every.map_or("each epoch".into(), |steps| steps.to_string())),
            ("--metric", options.metric.map_or("the usual one".into(), |metric| metric.to_string())),
            (
                "--class-weights",
                match &options.class_weights {
                    None => "those of the artifacts".into(),
                    Some(ClassWeights::Balanced) => "balanced".into(),
                    Some(ClassWeights::Listed(weights)) => format!("{weights:?}"),
                },
            ),
            ("--keep-best", switch(options.keep_best)),
            ("--refit", switch(options.refit)),
            ("--reestimate-batch-norm", switch(options.reestimate_batch_norm)),
            ("--average-steps", options.average_steps.unwrap_or(0).to_string()),
            ("--dampening", options.dampening.unwrap_or(0.0).to_string()),
        ];
        Ok(Self(settings.map(|(name, value)| (name.to_owned(), value)).into()))
    }

    fn differences_from(&self, old: &Self) -> Vec<String> {
        let differing =
            old.0.iter().filter_map(|(name, old)| Some((name, old, self.0.get(name).filter(|new| *new != old)?)));
        differing.map(|(name, old, new)| format!("{name} was {old}, and is now {new}")).collect()
    }
}

/// The header's `run`. Part of the checkpoint format.
#[derive(Serialize, Deserialize)]
struct Record {
    settings: Settings,
    completed: u64,
    peak_rate: f32,
    totals: Totals,
    evaluation: Option<Evaluation>,
    average_samples: u64,
    pending_pull: f32,
    best: Option<BestRecord>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_step_open: bool,
    /// Into how many parts a lack of memory has cut the batches. That changes the order of the sums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parts: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    failed_batch: Option<FailedBatch>,
}

#[derive(Serialize, Deserialize)]
struct BestRecord {
    #[serde(alias = "least_share")]
    least_merit: Option<f64>,
    evaluation: Evaluation,
    header: Header,
}

/// An evaluation that names no metric was judged by its share of right answers, if it has one.
fn with_metrics(mut record: Value) -> Value {
    for place in ["/evaluation", "/best/evaluation"] {
        if let Some(Value::Object(scores)) = record.pointer_mut(place)
            && !scores.contains_key("metric")
            && let Some(metric) = ["accuracy", "agreement", "loss"]
                .into_iter()
                .find(|name| scores.get(*name).is_some_and(Value::is_number))
        {
            scores.extend([("metric".into(), metric.into()), ("value".into(), scores[metric].clone())]);
        }
    }
    record
}

impl Run<'_> {
    pub fn ensure_ranks_agree(&self) -> Result<()> {
        let TrainOptions { accumulate, resume, save_every, .. } = *self.options;
        self.trainer.ranks.ensure_same(|| {
            let others = [
                ("the artifacts' hash", self.trainer.module.state.lock().header.artifacts.clone().unwrap_or_default()),
                ("the version of qat", env!("CARGO_PKG_VERSION").into()),
                ("--accumulate", accumulate.to_string()),
                ("--resume", if resume { "on" } else { "off" }.into()),
                ("--save-every", save_every.map_or("not set".into(), |steps| steps.to_string())),
            ];
            Ok(self.settings.0.clone().into_iter().chain(others.map(|(name, value)| (name.into(), value))).collect())
        })
    }

    pub fn write_checkpoint(&self) -> Result<()> {
        if !self.trainer.ranks.is_lead() {
            return Ok(());
        }
        let module = &self.trainer.module;
        // No loss has seen the last update.
        if let Some((name, bad)) = module.first_not_finite_parameter()? {
            bail!("the parameter '{name}' became {bad}, so nothing was saved; lower the learning rate");
        }
        let Checkpoint { mut tensors, header } = module.state.snapshot()?;
        for (name, buffer) in self.best.iter().flat_map(|best| &best.state.tensors) {
            let tensor = buffer.to_host()?;
            if tensors[name] != tensor {
                tensors.insert(format!("{BEST}{name}"), tensor);
            }
        }
        for (name, buffer) in module.folder.description().parameters.iter().zip(&self.average.values) {
            tensors.insert(format!("{AVERAGE}{name}"), buffer.to_host()?);
        }
        let best = |best: &Best| BestRecord {
            least_merit: best.least_merit,
            evaluation: best.evaluation.clone(),
            header: best.state.header.clone(),
        };
        let record = Record {
            settings: self.settings.clone(),
            completed: self.completed,
            peak_rate: self.peak_rate,
            totals: self.reporter.totals,
            evaluation: self.evaluation.clone(),
            average_samples: self.average.samples,
            pending_pull: self.dampening.as_ref().map_or(0.0, |pull| pull.pending),
            best: self.best.as_ref().map(best),
            is_step_open: self.is_step_open,
            failed_batch: self.failed_batch.clone(),
            parts: (module.parts > self.options.accumulate).then_some(module.parts),
        };
        let header = Header {
            run: Some(serde_json::to_value(record)?),
            history: self.reporter.history.clone(),
            setback: self.setback(),
            ..header
        };
        self.keep_tokenizer()?;
        Checkpoint { tensors, header }.save(&module.folder.trained_checkpoint())
    }

    /// Later commands then find it, wherever the folder is moved.
    fn keep_tokenizer(&self) -> Result<()> {
        let Some(source) = self.data.arrays.preprocessing().and_then(|own| own.tokenizer) else { return Ok(()) };
        let (copy, Ok(bytes)) = (self.trainer.module.folder.tokenizer(), std::fs::read(source)) else { return Ok(()) };
        qat_store::write_file(&copy, |file| Ok(std::io::Write::write_all(file, &bytes)?))
    }

    pub fn resume(&mut self) -> Result<()> {
        let path = self.trainer.module.folder.trained_checkpoint();
        let read = || std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        let checkpoint = match self.trainer.ranks.send_from_lead("passes the saved run on", read)? {
            Some(bytes) => Checkpoint::from_bytes(&bytes),
            None => Checkpoint::load(&path),
        }?;
        self.take_over(checkpoint).with_context(|| format!("cannot resume from {}", path.display()))?;
        if self.completed == self.total_steps && !self.is_step_open {
            self.reporter.notice("the saved run has ended, so there is nothing left to do");
            return Ok(());
        }
        self.reporter.notice(&format!("resuming after step {} of {}", self.completed, self.total_steps));
        self.ensure_room()
    }

    fn take_over(&mut self, Checkpoint { tensors, mut header }: Checkpoint) -> Result<()> {
        const ANEW: &str = "start anew with --overwrite in place of --resume";
        self.trainer.module.folder.check_owns(&header)?;
        let record =
            header.run.take().with_context(|| format!("`qat train` did not save it, so it holds no run; {ANEW}"))?;
        let mut record: Record = serde_json::from_value(with_metrics(record)).context("it is damaged")?;
        if record.failed_batch.is_some() && record.failed_batch == self.failed_batch(record.completed).ok() {
            // The data differs at most in the batch that stopped the run, which the user may have mended.
            record.settings.0.retain(|name, _| ![DATA, DATA_DIGEST].contains(&name.as_str()));
        }
        match self.settings.differences_from(&record.settings).as_slice() {
            [] => ensure!(record.completed <= self.total_steps, "it is damaged"),
            [only] if only.starts_with(STEPS) && self.can_change_length() && record.completed <= self.total_steps => {
                self.reporter.notice(only)
            }
            differences => bail!("{}; repeat the run's command, or {ANEW}", differences.join("; ")),
        }

        let module = &self.trainer.module;
        let stored = |prefix: &str, name: &str, like: &Buffer| {
            let tensor = tensors.get(&format!("{prefix}{name}")).or(tensors.get(name));
            let fitting = tensor.filter(|tensor| (tensor.dtype(), tensor.shape()) == (like.dtype(), like.shape()));
            fitting.map(|tensor| Buffer::from(tensor.clone())).with_context(|| format!("it lacks the tensor '{name}'"))
        };
        let mut state = module.state.lock();
        let all = |prefix: &str| -> Result<IndexMap<_, _>> {
            state.tensors.iter().map(|(name, like)| Ok((name.clone(), stored(prefix, name, like)?))).collect()
        };
        if let Some(BestRecord { least_merit, evaluation, header }) = record.best {
            self.best = Some(Best { least_merit, evaluation, state: Saved { tensors: all(BEST)?, header } });
        }
        let (own, averaged) =
            (all("")?, module.folder.description().parameters.iter().filter(|_| record.average_samples > 0));
        self.average.values = averaged.map(|name| stored(AVERAGE, name, &own[name])).collect::<Result<_>>()?;
        self.average.samples = record.average_samples;
        self.dampening.iter_mut().for_each(|pull| pull.pending = record.pending_pull);
        self.reporter.resume(record.completed, record.totals, std::mem::take(&mut header.history));
        state.restore(Saved { tensors: own, header });
        drop(state);
        self.completed = record.completed;
        self.peak_rate = record.peak_rate;
        self.evaluation = record.evaluation;
        self.is_step_open = record.is_step_open;
        self.trainer.module.parts = record.parts.unwrap_or(0).max(self.options.accumulate);
        Ok(())
    }

    /// Whether the steps so far would have been the same in a run of another length.
    fn can_change_length(&self) -> bool {
        let TrainOptions { schedule, keep_best, average_steps, .. } = *self.options;
        schedule == Schedule::Constant && !keep_best && average_steps.unwrap_or(0) == 0 && self.dampening.is_none()
    }
}
