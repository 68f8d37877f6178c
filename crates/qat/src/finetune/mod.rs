//! The whole job in one call: quantize, generate, choose a rate, train, keep the best, export.

mod conclusion;
mod fitting;
mod hold_back;
mod job;
mod recipe;
mod request;
mod saved_run;
mod start;
mod task;
mod workplace;

use std::cell::Cell;
use std::path::{Path, PathBuf};

use qat_base::ErrorKind;
use qat_eval::scoring::{EngineScores, Scored};
use qat_quantize::QuantizeOptions;
use qat_ranks::Group;
use qat_report::scorecard::{Outcome, Scorecard};
use qat_train::observer::Event;
use serde::{Deserialize, Serialize};

use crate::dataset::Dataset;
use crate::destination::Packaging;
use crate::device::Device;
use crate::error::{Result, public};
use crate::export::ExportOptions;
use crate::generate::GenerateOptions;
use crate::observe::{Reply, observer};
use crate::source::ModelSource;
use crate::training::trainer::TrainOptions;
use request::Request;
use workplace::{Ending, Workplace};

/// The options of [`finetune`]. Each is also a flag of `qat finetune`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FinetuneOptions {
    /// How a float model is quantized. A QDQ model keeps its quantizers, and is only adapted to the
    /// target. Its `loss_on` and `fixed_inputs` are those of the loss.
    pub quantize: QuantizeOptions,
    /// What trains, and against which loss. By default, scales and zero points are learned. A float
    /// model is its own `float_model`.
    pub generate: GenerateOptions,
    /// How it trains. By default: 1000 steps, after re-fitting and re-estimating, and the best
    /// state is kept. Without `eval_data`, some of the training data is held back.
    pub train: TrainOptions,
    /// How the result is written.
    pub export: ExportOptions,
    /// Whether the data decides the kind of loss, as it does by default: cross-entropy if it has
    /// `labels`, binary for a model with one score; squared error if it has `target`; and otherwise
    /// distillation alone.
    pub choose_loss: bool,
    /// A folder to keep the artifacts in. Otherwise they lie in `<out>.qat-run`, until there is
    /// nothing left to resume.
    pub artifacts: Option<PathBuf>,
    /// A file for the [`report`](crate::report).
    pub report: Option<PathBuf>,
    /// Whether to leave out the check in [onnxruntime](crate::Engine::OnnxRuntime). Otherwise, for
    /// the target `ort` and if that is found, a model that does clearly worse there is an error.
    pub no_engine_check: bool,
}

impl Default for FinetuneOptions {
    fn default() -> Self {
        let mut train = TrainOptions::default();
        train.steps = Some(1000);
        train.refit = true;
        train.reestimate_batch_norm = true;
        train.keep_best = true;
        Self {
            quantize: QuantizeOptions::default(),
            generate: GenerateOptions {
                learn_scales: true,
                learn_zero_points: true,
                ..GenerateOptions::default()
            },
            train,
            export: ExportOptions::default(),
            choose_loss: true,
            artifacts: None,
            report: None,
            no_engine_check: false,
        }
    }
}

impl FinetuneOptions {
    /// Returns the defaults of `qat finetune` for this data. A recording has hundreds of frames, so
    /// with those a run is 40 steps on batches of 4.
    pub fn for_data(data: &Dataset) -> Self {
        let mut options = Self::default();
        if data.inner.is_audio() {
            options.train.steps = Some(40);
            options.train.batch_size = 4;
        }
        options
    }
}

/// The outcome of [`finetune`], on the held-back data. The losses are those of
/// [`evaluate`](crate::evaluate), with no share of distillation.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finetuned {
    /// The float model, if there is one.
    pub float: Option<Scored>,
    /// The QDQ model before training.
    pub quantized: Scored,
    /// The model that was written.
    pub trained: Scored,
    /// Whether that has trained or fitted numbers. If nothing better was found, it is the quantized
    /// model.
    pub improved: bool,
    /// Why the target has no integer kernels for the model's types, if it has none.
    pub missing_kernels: Option<String>,
    /// How the written model does in onnxruntime, if it was checked there.
    #[serde(default)]
    pub engine: Option<EngineScores>,
}

impl Finetuned {
    /// Returns the scores as text for people.
    pub fn scorecard(&self) -> Scorecard {
        self.outcome().scorecard()
    }

    fn outcome(&self) -> Outcome<'_> {
        Outcome {
            float: self.float.as_ref(),
            quantized: &self.quantized,
            trained: Some(&self.trained),
            includes_distillation: false,
            missing_kernels: self.missing_kernels.as_deref(),
            engine: self.engine.as_ref(),
        }
    }
}

/// Takes a float or a QDQ model, and writes a trained QDQ model to `out`. That is never worse on
/// the held-back data than the QDQ model that training started from: by the `metric`, and by loss
/// where that is equal. Under distillation alone and with no `metric`, a lower loss also wins if the
/// agreement or the perplexity stays within its confidence interval.
///
/// `observe` hears of each [`Event`], and [may cancel](Reply) the job.
///
/// Several [ranks](crate::Ranks) share the training, as in a [`Trainer`](crate::Trainer). Rank 0
/// does what comes before and after.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let mnist = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist");
/// # let model = format!("{mnist}/model.onnx");
/// # let out = scratch.path().join("trained.onnx");
/// let digits = qat::Dataset::open(format!("{mnist}/train-images-idx3-ubyte.gz"))?;
/// let mut options = qat::FinetuneOptions::default();
/// options.train.steps = Some(60);
/// let outcome = qat::finetune(&model, &digits, &out, &qat::Device::auto()?, &options, |_event| {})?;
/// assert!(outcome.trained.evaluation.accuracy > outcome.quantized.evaluation.accuracy);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn finetune<'a, R: Reply>(
    model: impl Into<ModelSource<'a>>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
    options: &FinetuneOptions,
    mut observe: impl FnMut(Event) -> R,
) -> Result<Finetuned> {
    public(ErrorKind::InvalidModel, || {
        let ranks = Group::world()?;
        let has_trained = Cell::new(false);
        let observer = observer(ranks, |event| {
            has_trained.set(has_trained.get() || matches!(event, Event::Step(_)));
            observe(event)
        });
        let source = model.into();
        let all_data = options.train.eval_data.iter().chain([data]);
        let packaging = Packaging::of(source, all_data.map(|data| &data.inner), &observer);
        let destination = packaging.and_then(|packaging| packaging.at(out.as_ref()));
        ranks.together(|| {
            let destination = destination?;
            let request = Request {
                source,
                data: &data.inner,
                out: destination.model_file(),
                destination: &destination,
                device: &device.runtime,
                options,
                ranks,
                observer: &observer,
            };
            let mut workplace = Workplace::new(options.artifacts.as_deref(), destination.path())?;
            let outcome = job::run(&request, &mut workplace);
            workplace.clear_up(match outcome {
                Ok(_) => Ending::Succeeded,
                Err(_) if has_trained.get() => Ending::FailedAfterAStep,
                Err(_) => Ending::FailedBeforeTraining,
            });
            outcome
        })
    })
}
