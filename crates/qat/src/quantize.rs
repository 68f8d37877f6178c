//! From a float model to a QDQ one.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use qat_base::{ErrorKind, WithKind};
use qat_eval::checks::LabelCheck;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::{LossKind, LossOptions};
use qat_quantize::{Finding, QuantizeOptions, Target};
use qat_ranks::Group;
use qat_train::observer::{Event, Observer};

use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public};
use crate::model_config;
use crate::observe::{Reply, observer};
use crate::output::{ensure_not_input, file_size, model_bytes};
use crate::source::ModelSource;

/// A QDQ model in memory, and how it came about.
#[derive(Clone)]
#[non_exhaustive]
pub struct Quantized {
    model: qat_graph::Model,
    /// The files of the float model and the data.
    inputs: Vec<PathBuf>,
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
        run(
            model.into(),
            &data.inner,
            &device.runtime,
            options,
            &observer,
        )
    })
}

fn run(
    source: ModelSource,
    data: &qat_data::Dataset,
    device: &qat_runtime::Device,
    options: &QuantizeOptions,
    monitor: &Observer,
) -> anyhow::Result<Quantized> {
    let (mut model, mut inputs) = source.read()?;
    let loss = LossOptions {
        kind: LossKind::Distill,
        on: options.loss_on.clone(),
        fixed_inputs: options.fixed_inputs.clone(),
        ..LossOptions::default()
    };
    let float = AnalyzedModel::new(model.clone(), loss.scope());
    let mut data = data.for_model(|| model_config::of_model(&model, source))?;
    // A language model is calibrated on all of a long text, and not only on its start.
    if data.is_text()
        && float
            .signature(&loss)
            .is_ok_and(|signature| signature.predicts_next_token)
    {
        data = data.predicting_next_token(true);
    }
    // The class names go into the model's metadata, so they stay only if they fit the model.
    let data = LabelCheck {
        model: &float,
        loss,
        device,
        monitor,
    }
    .apply(&data)
    .with_kind(ErrorKind::InvalidData)?;
    model_config::store(&mut model, &data.model_config())?;

    let quantized =
        qat_quantize::quantize(&float.with_source(model), &data, device, options, monitor)
            .with_context(|| format!("cannot quantize {}", source.describe()))?;
    monitor.notices(&quantized.notices);
    inputs.extend_from_slice(data.files());
    Ok(Quantized {
        model: quantized.model.source().clone(),
        inputs,
        layers: quantized.layers,
        quantized_layers: quantized.quantized_layers,
        activations: quantized.activations,
        samples: quantized.samples,
        notices: monitor.notices_so_far(),
    })
}

impl Quantized {
    /// Writes the model, and returns its size in bytes. One of over 1.5 GiB keeps its tensors in
    /// `<path>.data`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<u64> {
        public(ErrorKind::InvalidModel, || {
            ensure_not_input(path.as_ref(), &self.inputs)?;
            qat_store::write_model(path.as_ref(), &self.model)?;
            file_size(&self.model, path.as_ref())
        })
    }

    /// Returns the model as a file would hold it. One of over 1.5 GiB can only be saved.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        public(ErrorKind::InvalidModel, || model_bytes(&self.model))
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

/// Lists what an engine would refuse in a QDQ model, or would not run in integers. A folder stands
/// for its source model. The rules for TensorRT and QNN come from their documentation, and were not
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
            ModelSource::Path(path) if path.is_dir() => qat_store::Folder::open(path)?.source()?,
            _ => source.read()?.0,
        };
        qat_quantize::findings(&model, target).with_context(|| source.describe())
    })
}
