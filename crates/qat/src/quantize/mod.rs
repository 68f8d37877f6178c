//! From a float model to a QDQ one.

mod job;
mod judging;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use qat_base::ErrorKind;
use qat_base::options::one_of;
use qat_eval::scoring::{EngineScores, METRICS, Metric, Scored};
use qat_quantize::{Finding, QuantizeOptions, Target};
use qat_ranks::Group;
use qat_report::scorecard::{Outcome, Scorecard};
use qat_train::observer::Event;
use serde::Serialize;

use crate::dataset::Dataset;
use crate::destination::Packaging;
use crate::device::Device;
use crate::error::{Result, public};
use crate::observe::{Reply, observer};
use crate::output::model_bytes;
use crate::source::{ModelSource, names_artifacts};
use job::Job;

/// A QDQ model in memory, and how it came about.
#[derive(Clone)]
#[non_exhaustive]
pub struct Quantized {
    model: qat_graph::Model,
    /// The files of the float model and the data.
    inputs: Vec<PathBuf>,
    packaging: Packaging,
    /// How many layers with a weight the model has.
    pub layers: usize,
    /// How many of them are quantized.
    pub quantized_layers: usize,
    /// How many activations have a quantizer.
    pub activations: usize,
    /// How many samples their ranges were calibrated on.
    pub samples: usize,
    /// Decisions and doubts that the user should know of.
    pub notices: Vec<String>,
}

/// Calibrates a float model on data, which needs no labels, and gives it quantizers for an engine.
/// The same arguments give the same bytes, whatever else runs before or beside it. The model's
/// metadata says how the data was read.
///
/// ```
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// # let float = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/float.onnx");
/// let digits = qat::Dataset::open(mnist.join("train-images-idx3-ubyte.gz"))?;
/// let mut options = qat::QuantizeOptions::default();
/// options.weights = Some(qat::QuantType::Int4);
/// options.calibration_samples = 64;
/// let quantized = qat::quantize(float, &digits, &qat::Device::auto()?, &options)?;
/// assert!(quantized.to_bytes()?.len() < std::fs::read(float)?.len() / 6);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn quantize<'a>(
    model: impl Into<ModelSource<'a>>,
    data: &Dataset,
    device: &Device,
    options: &QuantizeOptions,
) -> Result<Quantized> {
    quantize_with(model, data, device, options, |_| {})
}

/// Like [`quantize`], and tells `observe` of its progress. That [may cancel](Reply) it.
pub fn quantize_with<'a, R: Reply>(
    model: impl Into<ModelSource<'a>>,
    data: &Dataset,
    device: &Device,
    options: &QuantizeOptions,
    observe: impl FnMut(Event) -> R,
) -> Result<Quantized> {
    let observer = observer(Group::alone(), observe);
    public(ErrorKind::InvalidModel, || {
        let job = Job::new(
            model.into(),
            &data.inner,
            &device.runtime,
            options,
            &observer,
        )?;
        let packaging = Packaging::of(job.source, [&job.data], &observer)?;
        Ok(job.account_of(&job.quantize(&packaging)?, packaging))
    })
}

/// How [`quantize_to_file`] judges its result. Each is also a flag of `qat quantize`.
#[derive(Clone, Debug, Default, Args)]
#[non_exhaustive]
pub struct ScoreOptions {
    /// The data to score on. By default that is 32 to 128 samples of the calibration data.
    #[arg(skip)]
    pub eval_data: Option<Dataset>,
    /// What to judge by. By default, what suits the model and the data.
    #[arg(long, value_parser = one_of(&METRICS))]
    pub metric: Option<Metric>,
    /// Do not check the result in onnxruntime, even if its library is found.
    #[arg(long)]
    pub no_engine_check: bool,
}

/// The outcome of [`quantize_to_file`]. It serializes as a [`Finetuned`](crate::Finetuned) does,
/// without `trained`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QuantizedFile {
    /// The model that was written, and how it came about.
    #[serde(skip)]
    pub model: Quantized,
    /// Its size on disk.
    #[serde(skip)]
    pub bytes: u64,
    /// The float model's scores. `None` if the models could not be scored; a notice says why.
    pub float: Option<Scored>,
    /// The written model's scores, likewise.
    pub quantized: Option<Scored>,
    /// Always false, as nothing has trained.
    improved: bool,
    /// Why the target has no integer kernels for the model's types, if it has none.
    pub missing_kernels: Option<String>,
    /// How the model does in onnxruntime, if it was checked there.
    pub engine: Option<EngineScores>,
}

impl QuantizedFile {
    /// Returns the scores as text for people, if there are any.
    pub fn scorecard(&self) -> Option<Scorecard> {
        let outcome = Outcome {
            float: self.float.as_ref(),
            quantized: self.quantized.as_ref()?,
            trained: None,
            includes_distillation: false,
            missing_kernels: self.missing_kernels.as_deref(),
            engine: self.engine.as_ref(),
        };
        Some(outcome.scorecard())
    }
}

/// Does what `qat quantize` does: it quantizes as [`quantize_with`] does, scores the result beside
/// the float model, and writes it to `out`.
///
/// For the target `ort`, it first checks the result in [onnxruntime](crate::Engine::OnnxRuntime),
/// if that is found. A model that does clearly worse there is an error, and is not written.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// # let (float, out) = (mnist.join("float.onnx"), scratch.path().join("model.onnx"));
/// let digits = qat::Dataset::open(mnist.join("train-images-idx3-ubyte.gz"))?;
/// let device = qat::Device::auto()?;
/// let written =
///     qat::quantize_to_file(&float, &digits, &out, &device, &Default::default(), &Default::default(), |_| {})?;
/// assert!(written.quantized.unwrap().evaluation.agreement > Some(0.95));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn quantize_to_file<'a, R: Reply>(
    model: impl Into<ModelSource<'a>>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
    options: &QuantizeOptions,
    scoring: &ScoreOptions,
    observe: impl FnMut(Event) -> R,
) -> Result<QuantizedFile> {
    let observer = observer(Group::alone(), observe);
    public(ErrorKind::InvalidModel, || {
        Job::new(
            model.into(),
            &data.inner,
            &device.runtime,
            options,
            &observer,
        )?
        .write(out.as_ref(), scoring)
    })
}

impl Quantized {
    /// Writes the model, and returns its size in bytes. One of over 1.5 GiB keeps its tensors in
    /// `<path>.data`. One that came from a [folder](ModelSource::Path) is written as a folder.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<u64> {
        public(ErrorKind::InvalidModel, || {
            let destination = self.packaging.at(path.as_ref())?;
            destination.check(&self.inputs)?;
            destination.write(&self.model)?;
            destination.size_of(&self.model)
        })
    }

    /// Returns the model as a file would hold it. One of over 1.5 GiB can only be saved.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        public(ErrorKind::InvalidModel, || {
            let is_one_file = self.packaging.parts(&self.model)?.is_none();
            anyhow::ensure!(
                is_one_file,
                "the model is an encoder and its decoders, so it can only be saved"
            );
            model_bytes(&self.model)
        })
    }
}

impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Quantized({} of {} layers)",
            self.quantized_layers, self.layers
        )
    }
}

/// Lists what an engine would refuse in a QDQ model, or would not run in integers. An artifact
/// folder stands for its source model. The rules for TensorRT and QNN come from their documentation, and were not
/// run on them.
///
/// ```
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/corpus/ort_defaults/model.onnx");
/// let findings = qat::check_target(model, qat::Target::TensorRt)?;
/// assert!(findings.iter().any(|finding| finding.reason == "the target tensorrt takes no int32 biases"));
/// # Ok::<(), qat::Error>(())
/// ```
pub fn check_target<'a>(model: impl Into<ModelSource<'a>>, target: Target) -> Result<Vec<Finding>> {
    let source = model.into();
    public(ErrorKind::InvalidModel, || {
        let model = match source {
            ModelSource::Path(path) if names_artifacts(path) => {
                qat_store::Folder::open(path)?.source()?
            }
            _ => source.read()?.0,
        };
        qat_quantize::findings(&model, target).with_context(|| source.describe())
    })
}
