//! From a float model to a QDQ one.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use qat_passes::loss::{LossKind, LossOptions};
use qat_passes::pipeline;

use crate::data_checks::LabelCheck;
use crate::error::public;
use crate::{Dataset, Device, Finding, ModelSource, QuantizeOptions, Result, Target, model_config};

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

/// Calibrates a float model on data, which needs no labels, and gives it quantizers for an engine. The same arguments
/// give the same bytes, whatever else runs before or beside it. The model's metadata says how the data was read.
///
/// ```
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// # let float = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/float.onnx");
/// let digits = qat::Dataset::open(mnist.join("train-images-idx3-ubyte.gz"))?;
/// let mut options = qat::QuantizeOptions::default();
/// (options.weights, options.calibration_samples) = (Some(qat::QuantType::Int4), 64);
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
    let source = model.into();
    public(|| {
        let (mut float, mut inputs) = source.read()?;
        let data = calibration_data(&float, source, data, device, options)?;
        model_config::store(&mut float, &data.arrays.model_config())?;
        let done = qat_quantize::quantize(&float, &data.arrays, &device.runtime, options, &qat_base::Silent);
        let qat_quantize::Quantized {
            model, layers: [quantized_layers, layers], activations, samples, notices, ..
        } = done.with_context(|| format!("cannot quantize {}", source.describe()))?;
        inputs.extend_from_slice(data.arrays.files());
        Ok(Quantized { model, inputs, layers, quantized_layers, activations, samples, notices })
    })
}

/// Returns the data as it is read for this model. Its class names stay only if they fit the model, as they are stored.
fn calibration_data(
    float: &qat_graph::Model,
    source: ModelSource,
    data: &Dataset,
    device: &Device,
    options: &QuantizeOptions,
) -> anyhow::Result<Dataset> {
    let mut data = data.for_model(|| model_config::of_model(float, source))?;
    let loss = LossOptions {
        kind: LossKind::Distill,
        on: options.loss_on.clone(),
        fixed_inputs: options.fixed_inputs.clone(),
        ..LossOptions::default()
    };
    // A language model is calibrated on all of a long text, and not only on its start.
    if data.arrays.is_text() && pipeline::outline(float, &loss).is_ok_and(|outline| outline.predicts_next_token) {
        data.arrays = data.arrays.predicting_next_token(true);
    }
    LabelCheck { model: float, loss, device }.apply(&data)
}

impl Quantized {
    /// Writes the model, and returns its size in bytes. One of over 1.5 GiB keeps its tensors in `<path>.data`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<u64> {
        public(|| {
            ensure_not_input(path.as_ref(), &self.inputs)?;
            qat_store::write_model(path.as_ref(), &self.model)?;
            file_size(&self.model, path.as_ref())
        })
    }

    /// The model as a file would hold it. One of over 1.5 GiB can only be saved.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        public(|| crate::export::model_bytes(&self.model))
    }
}

impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quantized({} of {} layers)", self.quantized_layers, self.layers)
    }
}

/// Refuses a place for a model where it, or its external data, would replace one of these files.
pub(crate) fn ensure_not_input(out: &Path, inputs: &[PathBuf]) -> anyhow::Result<()> {
    let written = [out.to_owned(), out.with_added_extension("data")];
    written.iter().try_for_each(|path| inputs.iter().try_for_each(|input| qat_store::ensure_distinct(path, input)))
}

/// The bytes that a model takes at this path, with its external data.
pub(crate) fn file_size(model: &qat_graph::Model, path: &Path) -> anyhow::Result<u64> {
    let data_name = format!("{}.data", path.file_name().unwrap_or_default().to_string_lossy());
    let encoded = qat_onnx::encode_in_pieces(model, &data_name)?;
    Ok(encoded.model.iter().chain(encoded.data.iter().flatten()).map(|piece| piece.len() as u64).sum())
}

/// What an engine would refuse in a QDQ model, or would not run in integers. A folder stands for its source model.
/// The rules for TensorRT and QNN come from their documentation, and were not run on them.
///
/// ```
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/corpus/ort_defaults/model.onnx");
/// let findings = qat::check_target(model, qat::Target::TensorRt)?;
/// assert!(findings.iter().any(|finding| finding.reason == "the target tensorrt takes no int32 biases"));
/// # Ok::<(), qat::Error>(())
/// ```
pub fn check_target<'a>(model: impl Into<ModelSource<'a>>, target: Target) -> Result<Vec<Finding>> {
    let source = model.into();
    public(|| {
        let model = match source {
            ModelSource::Path(path) if path.is_dir() => qat_store::Folder::open(path)?.source()?,
            _ => source.read()?.0,
        };
        qat_quantize::findings(&model, target).with_context(|| source.describe())
    })
}
