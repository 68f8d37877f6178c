//! The whole job in one call: quantize, generate, choose a rate, train, keep the best, export.

mod hold_back;
mod job;
mod recipe;
mod workplace;

use std::path::{Path, PathBuf};

use qat_ranks::Group;
use serde::{Deserialize, Serialize};

use crate::error::public;
use crate::{
    Dataset, Device, Evaluation, Event, ExportOptions, GenerateOptions, ModelSource, QuantizeOptions, Result,
    TrainOptions,
};
use job::Job;
use workplace::Workplace;

/// The settings of [`finetune`]. Each is also a flag of `qat finetune`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FinetuneOptions {
    /// For a float model. A QDQ model keeps its quantizers, and is only adapted to the target. Its
    /// `loss_on` and `fixed_inputs` are those of the loss.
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
#[derive(Clone, Debug, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Serialize, Deserialize)]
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
/// Several [ranks](crate::Ranks) share the training, as in a [`Trainer`](crate::Trainer). Rank 0 does what comes before and after.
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
    let mut run = |ranks: &'static Group| {
        let mut workplace = Workplace::new(options.artifacts.as_deref(), out)?;
        let mut observe = |event: Event| {
            if ranks.is_lead() {
                observe(event);
            }
        };
        let job = Job {
            source,
            data: data.clone(),
            out,
            workplace: &mut workplace,
            device,
            ranks,
            options: options.clone(),
            observe: &mut observe,
            told: Default::default(),
        };
        let outcome = job.run();
        workplace.clear_up(outcome.is_ok());
        outcome
    };
    public(|| Group::world().and_then(|ranks| ranks.together(|| run(ranks))))
}
