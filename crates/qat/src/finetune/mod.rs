//! The whole job in one call: quantize, generate, choose a rate, train, keep the best, export.

mod hold_back;
mod recipe;
mod workplace;

use std::path::{Path, PathBuf};

use anyhow::Context;
use qat_graph::Model;
use qat_passes::pipeline::{self, Outline};
use qat_store::{Checkpoint, Folder, Staging};
use serde::Serialize;

use crate::error::public;
use crate::export::exported;
use crate::generate::create_artifacts;
use crate::loss::choose_loss;
use crate::quantize::{ensure_not_input, file_size};
use crate::scoring::score_model;
use crate::{
    Dataset, Device, Evaluation, Event, ExportOptions, GenerateOptions, ModelSource, QuantizeOptions, Result,
    TrainOptions, Trainer,
};
use workplace::Workplace;

/// The settings of [`finetune`]. Each is also a flag of `qat finetune`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FinetuneOptions {
    /// For a float model. A QDQ model keeps its quantizers. Its `loss_on` and `fixed_inputs` are those of the loss.
    pub quantize: QuantizeOptions,
    /// By default, scales and zero points are learned. A float model is its own `float_model`.
    pub generate: GenerateOptions,
    /// By default: 1000 steps, after re-fitting and re-estimating, and the best state is kept. Without `eval_data`,
    /// some of the training data is held back.
    pub train: TrainOptions,
    /// How the result is written.
    pub export: ExportOptions,
    /// Whether the data decides the kind of loss, as it does by default: cross-entropy if it has `labels`, binary for a
    /// model with one score; squared error if it has `target`; and otherwise distillation alone.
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
    /// Why the target has no integer kernels for the model's types, if it has none.
    pub missing_kernels: Option<String>,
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
/// than the QDQ model that training started from: by the [metric](TrainOptions::metric), and by loss where that is equal.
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
        let job = Job {
            data: data.clone(),
            out,
            folder: workplace.path(),
            device,
            options: options.clone(),
            observe: &mut observe,
        };
        let outcome = job.run(source);
        workplace.clear_up(outcome.is_ok());
        outcome
    })
}

struct Job<'a> {
    data: Dataset,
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
        let outline = pipeline::outline(&given, &self.options.generate.loss.to_pass_options())
            .with_context(|| source.describe())?;
        self.adapt_to(&outline, float.is_some())?;
        let (training, held_back, notice) = hold_back::split(&self.data, &outline.inputs, &self.options.train)?;
        notice.iter().for_each(|text| self.notice(text));
        let start = if is_quantized {
            given
        } else {
            self.quantize(&given, &training).with_context(|| format!("cannot quantize {}", source.describe()))?
        };
        let (loss, scoring, device, out) =
            (self.options.generate.loss.clone(), self.options.train.scoring(), self.device, self.out);
        let score = |model: &Model| {
            let evaluation = score_model(model, &loss, float.as_ref(), &held_back, scoring, device)?;
            anyhow::Ok(Scored { evaluation, bytes: file_size(model, out)? })
        };
        let quantized = score(&start).with_context(|| source.describe())?;
        let float_scores = float.as_ref().map(score).transpose().context("the float model")?;

        let steps = self.options.train.total_steps(training.arrays.select(&outline.inputs)?.count()?);
        let searches_rate = self.options.train.learning_rate.is_none();
        let scoped = pipeline::Options { loss: loss.to_pass_options(), ..pipeline::Options::default() };
        let prepared = pipeline::prepare(&start, &scoped).with_context(|| source.describe())?;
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
            model = if self.options.export.fold_weights {
                qat_passes::export::fold_weights(&start, &scoped.loss.scope())?
            } else {
                start
            };
            trained = Scored { bytes: file_size(&model, out)?, ..quantized.clone() };
        }
        qat_store::write_model(out, &model)?;
        let missing_kernels = qat_quantize::missing_kernels(&model, self.options.quantize.target);
        let outcome = Finetuned { float: float_scores, quantized, trained, improved, missing_kernels };
        if let Some(report) = &self.options.report {
            crate::report::write(&folder, &held_back, report, device, Some((&outcome, &source.describe())))?;
        }
        Ok(outcome)
    }

    /// Finds what would stop the results from being saved before the work is done.
    fn check_outputs(&self, mut taken: Vec<PathBuf>) -> anyhow::Result<()> {
        let FinetuneOptions { train, artifacts, report, .. } = &self.options;
        taken.extend([&self.data].into_iter().chain(&train.eval_data).flat_map(|data| data.arrays.files()).cloned());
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

    /// Settles what depends on the kind of model, and the options that stand in two places.
    fn adapt_to(&mut self, model: &Outline, has_float: bool) -> anyhow::Result<()> {
        let FinetuneOptions { quantize, generate: GenerateOptions { loss, .. }, train, choose_loss: chooses, .. } =
            &mut self.options;
        (quantize.loss_on, quantize.fixed_inputs) = (loss.on.clone(), loss.fixed_inputs.clone());
        loss.class_weights = train.class_weights.take().or(loss.class_weights.take());
        for data in [&mut self.data].into_iter().chain(&mut train.eval_data) {
            data.arrays = data.arrays.predicting_next_token(model.predicts_next_token);
        }
        if *chooses {
            let reason;
            (loss.kind, reason) = choose_loss(loss, model, &self.data, has_float)?;
            reason.into_iter().for_each(|reason| self.notice(&format!("{} {reason}", self.data.describe())));
        }
        Ok(())
    }

    fn quantize(&mut self, float: &Model, data: &Dataset) -> anyhow::Result<Model> {
        let quantized = qat_quantize::quantize(float, &data.arrays, &self.device.runtime, &self.options.quantize)?;
        quantized.notices.iter().for_each(|text| self.notice(text));
        Ok(quantized.model)
    }
}
