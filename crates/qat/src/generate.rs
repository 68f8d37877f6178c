//! From a model to an artifact folder.

use std::path::{Path, PathBuf};

use anyhow::Context;
use qat_graph::Model;

use qat_passes::optimizer::OptimizerOptions;
use qat_passes::pipeline;
use qat_store::{Folder, Header, Lock};

use crate::error::public;
use crate::{ClassWeights, LossOptions, ModelSource, Result, Summary};

/// An update rule. Both follow PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// AdamW, with betas 0.9 and 0.999 and epsilon 1e-8.
    #[default]
    AdamW,
    /// Stochastic gradient descent. With no other setting it is exactly `w -= lr * g`.
    Sgd,
}

/// The settings of [`generate_artifacts`]. Each is also a flag of `qat-gen`.
/// [`finetune`](crate::finetune) makes its own choice for each number that is `None`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The loss.
    pub loss: LossOptions,
    /// The update rule.
    pub optimizer: OptimizerKind,
    /// `None` is 0.01 for AdamW and 0 for SGD. Scales never decay.
    pub weight_decay: Option<f32>,
    /// SGD's momentum.
    pub momentum: f32,
    /// Scales the gradients down together where their norm is above this.
    pub max_grad_norm: Option<f32>,
    /// Trains the quantizers' scales too, by LSQ.
    pub learn_scales: bool,
    /// Also trains the activations' zero points, by LSQ+, where the model shows that its engine takes any.
    pub learn_zero_points: bool,
    /// The learning rate of scales and zero points, as a multiple of the weights'. `None` is 1.
    pub scale_lr_factor: Option<f32>,
    /// The model that this one was quantized from. Weights that are stored as integers start from its values.
    pub float_model: Option<PathBuf>,
    /// The share of a label loss that goes to imitating the float model's output instead, from 0 to 1. `None` is 0.
    pub distill_weight: Option<f32>,
    /// Globs for the parameters to train, instead of all. One whose matches are all frozen is an exception to
    /// `freeze`. An exact name also adds a constant that would not train by default.
    pub train: Vec<String>,
    /// Globs for parameters and scales that must not train.
    pub freeze: Vec<String>,
    /// Lets the zeros of pruned weights train. By default they stay zero.
    pub train_zeros: bool,
    /// Values of the model that each step also returns, in [`StepOutput::outputs`](crate::StepOutput::outputs).
    pub extra_outputs: Vec<String>,
    /// Whether to give up a trained checkpoint in the folder that belongs to other artifacts. Otherwise that is an error.
    pub overwrite: bool,
}

/// Writes the training, eval and optimizer graphs and the initial checkpoint into `folder`, which is created if need
/// be. Other files in it are left alone, and after an error all are.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// let mut options = qat::GenerateOptions::default();
/// options.learn_scales = true;
/// let bytes = std::fs::read(path)?;
/// let summary = qat::generate_artifacts(&bytes, scratch.path().join("artifacts"), &options)?;
/// assert_eq!(summary.quantizers.iter().filter(|quantizer| quantizer.zero_point_created).count(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn generate_artifacts<'a>(
    model: impl Into<ModelSource<'a>>,
    folder: impl AsRef<Path>,
    options: &GenerateOptions,
) -> Result<Summary> {
    let (source, folder) = (model.into(), folder.as_ref());
    public(|| {
        let (mut model, mut files) = source.read()?;
        crate::model_config::take_along(&mut model, source)?;
        let float = options.read_float_model(&mut files)?;
        let lock = Folder::lock(folder)?;
        files.iter().try_for_each(|file| Folder::ensure_not_own_file(folder, file))?;
        Folder::ensure_replaceable(&lock)?;
        create_artifacts(&model, float, &lock, options, &source.describe())
    })
}

/// Generates the artifacts in the locked folder. `name` is what errors call the model.
pub(crate) fn create_artifacts(
    model: &Model,
    float: Option<Model>,
    lock: &Lock,
    options: &GenerateOptions,
    name: &str,
) -> anyhow::Result<Summary> {
    let mut artifacts = pipeline::generate(model, &options.to_pass_options(float)).with_context(|| name.to_owned())?;
    let description = &mut artifacts.description;
    description.balances_classes = options.loss.class_weights == Some(ClassWeights::Balanced);
    if options.loss.class_weights.is_some() {
        crate::loss::ensure_has_classes(description.loss)?;
    }
    let summary = Summary::of_artifacts(&artifacts.eval, &artifacts.checkpoint, &artifacts.description);
    Folder::create(lock, model, &artifacts, Header::default(), options.overwrite)?;
    Ok(summary)
}

impl GenerateOptions {
    /// Adds the files that it consists of.
    pub(crate) fn read_float_model(&self, files: &mut Vec<PathBuf>) -> anyhow::Result<Option<Model>> {
        let Some(path) = &self.float_model else { return Ok(None) };
        let (model, own_files) = qat_onnx::read_with_files(path)?;
        files.extend(own_files);
        Ok(Some(model))
    }

    fn to_pass_options(&self, float_model: Option<Model>) -> pipeline::Options {
        let kind = match self.optimizer {
            OptimizerKind::AdamW => qat_passes::optimizer::OptimizerKind::AdamW,
            OptimizerKind::Sgd => qat_passes::optimizer::OptimizerKind::Sgd,
        };
        let Self { weight_decay, momentum, max_grad_norm, learn_scales, learn_zero_points, scale_lr_factor, .. } =
            *self;
        pipeline::Options {
            loss: self.loss.to_pass_options(),
            optimizer: OptimizerOptions {
                kind,
                weight_decay,
                momentum,
                max_gradient_norm: max_grad_norm,
                scale_rate_factor: scale_lr_factor,
                adamw: Vec::new(),
            },
            learn_scales,
            learn_zero_points,
            float_model: float_model.map(Into::into),
            distill_weight: self.distill_weight.unwrap_or(0.0),
            train: self.train.clone(),
            freeze: self.freeze.clone(),
            extra_outputs: self.extra_outputs.clone(),
            train_zeros: self.train_zeros,
            ..pipeline::Options::default()
        }
    }
}
