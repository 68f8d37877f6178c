//! The whole job in one call: quantize, generate, choose a rate, train, keep the best, export.

mod recipe;
mod workplace;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use qat_graph::{Model, ValueInfo};
use qat_passes::pipeline;
use qat_store::{Checkpoint, Folder, Staging};
use serde::Serialize;

use crate::dataset::checked_batch_size;
use crate::error::public;
use crate::evaluate::score_model;
use crate::export::exported;
use crate::generate::create_artifacts;
use crate::quantize::{ensure_not_input, file_size};
use crate::{
    Dataset, Device, Evaluation, Event, ExportOptions, GenerateOptions, Loss, ModelSource, QuantizeOptions, Result,
    TrainOptions, Trainer,
};
use workplace::Workplace;

/// Of the samples, at most a tenth and this many are held back.
const MOST_HELD_BACK: usize = 2000;
/// With fewer samples than this, none can be spared.
const LEAST_SAMPLES: usize = 20;

/// The settings of [`finetune`]. Each is also a flag of `qat finetune`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FinetuneOptions {
    /// For a float model. A QDQ model keeps its quantizers.
    pub quantize: QuantizeOptions,
    /// By default, scales and zero points are learned. A float model is its own `float_model`.
    pub generate: GenerateOptions,
    /// By default: 1000 steps, after re-fitting and re-estimating, and the best state is kept. Without `eval_data`,
    /// some of the training data is held back.
    pub train: TrainOptions,
    /// How the result is written.
    pub export: ExportOptions,
    /// Whether the data decides the kind of loss, as it does by default: cross-entropy if it has `labels`, squared
    /// error if it has `target`, and otherwise distillation alone.
    pub choose_loss: bool,
    /// A folder to keep the artifacts in. Otherwise they lie in `<out>.qat-run`, until there is nothing left to resume.
    pub artifacts: Option<PathBuf>,
    /// A file for the [`report`](crate::report).
    pub report: Option<PathBuf>,
}

impl Default for FinetuneOptions {
    fn default() -> Self {
        Self {
            quantize: QuantizeOptions::default(),
            generate: GenerateOptions { learn_scales: true, learn_zero_points: true, ..GenerateOptions::default() },
            train: TrainOptions {
                steps: Some(1000),
                refit: true,
                reestimate_batch_norm: true,
                keep_best: true,
                ..TrainOptions::default()
            },
            export: ExportOptions::default(),
            choose_loss: true,
            artifacts: None,
            report: None,
        }
    }
}

/// The outcome of [`finetune`]. The losses are those of [`evaluate`](crate::evaluate), with no share of distillation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finetuned {
    /// The float model, if there is one.
    pub float: Option<Scored>,
    /// The QDQ model before training.
    pub quantized: Scored,
    /// The model that was written.
    pub trained: Scored,
    /// Whether that has trained numbers. If training found nothing better, it is the quantized model.
    pub improved: bool,
}

/// One model's result on the held-back data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Scored {
    /// Its scores.
    pub evaluation: Evaluation,
    /// Its size on disk.
    pub bytes: u64,
}

/// Takes a float or a QDQ model, and writes a trained QDQ model to `out`. That is never worse on the held-back data
/// than the QDQ model that training started from: by accuracy, and by loss where that is equal or there is none.
///
/// ```
/// # let (scratch, mnist) = (tempfile::tempdir()?, concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist"));
/// # let (model, out) = (format!("{mnist}/model.onnx"), scratch.path().join("trained.onnx"));
/// let digits = qat::Dataset::open(format!("{mnist}/train-images-idx3-ubyte.gz"))?;
/// let mut options = qat::FinetuneOptions::default();
/// options.train.steps = Some(60);
/// let outcome = qat::finetune(&model, &digits, &out, &qat::Device::auto()?, &options, |_event| {})?;
/// assert!(outcome.trained.evaluation.accuracy > outcome.quantized.evaluation.accuracy);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn finetune<'a>(
    model: impl Into<ModelSource<'a>>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
    options: &FinetuneOptions,
    mut observe: impl FnMut(Event),
) -> Result<Finetuned> {
    let source = model.into();
    let out = out.as_ref();
    public(|| {
        let workplace = Workplace::new(options.artifacts.as_deref(), out)?;
        let job = Job { data, out, folder: workplace.path(), device, options: options.clone(), observe: &mut observe };
        let outcome = job.run(source);
        workplace.clear_up(outcome.is_ok());
        outcome
    })
}

struct Job<'a> {
    data: &'a Dataset,
    out: &'a Path,
    /// For the artifacts.
    folder: &'a Path,
    device: &'a Device,
    options: FinetuneOptions,
    observe: &'a mut dyn FnMut(Event),
}

impl Job<'_> {
    fn notice(&mut self, text: &str) {
        (self.observe)(Event::Notice(text));
    }

    fn run(mut self, source: ModelSource) -> anyhow::Result<Finetuned> {
        let (given, mut files) = source.read()?;
        let mut float = self.options.generate.read_float_model(&mut files)?;
        self.check_outputs(files)?;
        let is_quantized = qat_quantize::is_quantized(&given);
        float = float.or_else(|| (!is_quantized).then(|| given.clone()));
        let inputs = pipeline::fused_graph(&given).with_context(|| source.describe())?.inputs;
        self.choose_loss(&inputs, float.is_some())?;

        let (training, held_back) = self.split(&inputs)?;
        let start = if is_quantized {
            given
        } else {
            self.quantize(&given, &training).with_context(|| format!("cannot quantize {}", source.describe()))?
        };
        let (loss, batch_size, device, out) =
            (self.options.generate.loss.to_pass_options(), self.options.train.part_size(), self.device, self.out);
        let score = |model: &Model| {
            let evaluation = score_model(model, &loss, float.as_ref(), &held_back, batch_size, device)?;
            anyhow::Ok(Scored { evaluation, bytes: file_size(model, out)? })
        };
        let quantized = score(&start).with_context(|| source.describe())?;
        let float_scores = float.as_ref().map(score).transpose().context("the float model")?;

        let steps = self.options.train.total_steps(training.arrays.select(&inputs)?.count()?);
        let searches_rate = self.options.train.learning_rate.is_none();
        let prepared = pipeline::prepare(&start, &pipeline::Options::default()).with_context(|| source.describe())?;
        recipe::complete(&mut self.options.generate, &mut self.options.train, &prepared, steps, float.is_some());
        drop(prepared);
        let (folder, summary) =
            create_artifacts(&start, float.clone(), self.folder, &self.options.generate, &source.describe())?;
        summary.notices.iter().for_each(|text| self.notice(text));
        self.options.train.refit &= !summary.learned_scales.is_empty();
        self.options.train.eval_data = Some(held_back.clone());
        Trainer::new(self.folder, device)?.run(&training, &self.options.train, searches_rate, self.observe)?;

        // The export itself is scored, so that the promise holds for the file.
        let mut model = exported(&folder, &Checkpoint::load(&folder.trained_checkpoint())?, &self.options.export)?;
        let mut trained = score(&model)?;
        let improved = trained.evaluation.is_better_than(&quantized.evaluation);
        if !improved {
            self.notice("training found nothing better on the held-back data, so the result has the numbers that it started with");
            model = if self.options.export.fold_weights { qat_passes::export::fold_weights(&start)? } else { start };
            trained = Scored { bytes: file_size(&model, out)?, ..quantized.clone() };
        }
        qat_store::write_model(out, &model)?;
        let outcome = Finetuned { float: float_scores, quantized, trained, improved };
        if let Some(report) = &self.options.report {
            crate::report::write(&folder, &held_back, report, device, Some((&outcome, &source.describe())))?;
        }
        Ok(outcome)
    }

    /// Finds what would stop the results from being saved before the work is done.
    fn check_outputs(&self, mut taken: Vec<PathBuf>) -> anyhow::Result<()> {
        let FinetuneOptions { train, artifacts, report, .. } = &self.options;
        taken.extend([self.data].into_iter().chain(&train.eval_data).flat_map(|data| data.arrays.files()).cloned());
        for path in [self.out].into_iter().chain(report.as_deref()).chain(train.metrics_file.as_deref()) {
            ensure_not_input(path, &taken)?;
            // The artifact folder may not be there yet.
            if artifacts.as_ref().is_none_or(|folder| path.parent() != Some(folder)) {
                Staging::default().create(path)?;
            }
            taken.push(path.to_owned());
        }
        train.check_may_write(&Folder::trained_checkpoint_in(self.folder))?;
        taken.iter().try_for_each(|path| Folder::ensure_not_own_file(self.folder, path))
    }

    fn choose_loss(&mut self, inputs: &[ValueInfo], has_float: bool) -> anyhow::Result<()> {
        let (loss, data) = (&mut self.options.generate.loss, self.data);
        let answers =
            data.arrays.answers(inputs, &if loss.on.len() > 1 { format!("{}_", loss.on[0]) } else { String::new() });
        if !self.options.choose_loss || answers == Some("labels") {
            return Ok(());
        }
        let (kind, choice) = match answers.is_some() {
            true => {
                (Loss::Mse, "has targets and no labels, so the loss is their squared error; --loss chooses another")
            }
            // The value may be the model's own loss.
            false if !has_float && !loss.on.is_empty() => return Ok(()),
            false => (Loss::Distill, "has no 'labels' or 'target', so the model learns to imitate the float model"),
        };
        ensure!(
            has_float || kind != Loss::Distill,
            "{} has no array 'labels' or 'target'; add one, or name the float model with --float-model",
            data.describe()
        );
        loss.kind = kind;
        self.notice(&format!("{} {choice}", data.describe()));
        Ok(())
    }

    /// The data to train on, and that to score on.
    fn split(&mut self, inputs: &[ValueInfo]) -> anyhow::Result<(Dataset, Dataset)> {
        let (count, train) = (self.data.arrays.select(inputs)?.count()?, &self.options.train);
        let batch_size = checked_batch_size(train.batch_size)?;
        if let Some(eval_data) = &train.eval_data {
            return Ok((self.data.clone(), eval_data.clone()));
        }
        // Scoring should stay a small part of a short run.
        let affordable =
            usize::try_from(train.total_steps(count)).unwrap_or(usize::MAX).saturating_mul(batch_size) / 16;
        let unit = qat_data::fixed_batch_size(inputs).unwrap_or(1).max(1);
        let held = (count / 10).min(MOST_HELD_BACK).min(affordable.max(256)) / unit * unit;
        if count < LEAST_SAMPLES || held == 0 {
            self.notice(&format!(
                "with {count} samples none is held back, so the scores are those of the training data"
            ));
            return Ok((self.data.clone(), self.data.clone()));
        }
        let [held_back, training] = self.data.arrays.split(count, held, train.seed).map(|arrays| Dataset { arrays });
        self.notice(&format!("{held} of the {count} samples are held back for scoring; --eval-data names others"));
        Ok((training, held_back))
    }

    fn quantize(&mut self, float: &Model, data: &Dataset) -> anyhow::Result<Model> {
        let quantized = qat_quantize::quantize(float, &data.arrays, &self.device.runtime, &self.options.quantize)?;
        quantized.notices.iter().for_each(|text| self.notice(text));
        Ok(quantized.model)
    }
}
