//! From a model to an artifact folder.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use qat_base::ErrorKind;
use qat_base::options::{Switch, non_negative, one_of};
use qat_eval::loss::{ClassWeights, LossOptions, ensure_has_classes, pass_options};
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::optimizer::OptimizerOptions;
use qat_passes::pipeline;
use qat_report::summary::{self, Summary};
use qat_store::{Folder, Header, Lock};
use serde::Serialize;

use crate::error::{Result, public};
use crate::model_config;
use crate::source::ModelSource;

/// An update rule. Both follow PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// AdamW, with betas 0.9 and 0.999 and epsilon 1e-8.
    #[default]
    AdamW,
    /// Stochastic gradient descent. With no other setting it is exactly `w -= lr * g`.
    Sgd,
}

impl OptimizerKind {
    const ALL: [Self; 2] = [Self::AdamW, Self::Sgd];
}

impl fmt::Display for OptimizerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

// The headings in the help.
const WHAT_TRAINS: &str = "What trains";
const OPTIMIZER: &str = "Optimizer";

/// The options of [`generate_artifacts`]. Each is also a flag of `qat-gen`.
///
/// [`finetune`](crate::finetune) makes its own choice for each number that is `None`.
#[derive(Clone, Debug, Default, Args, Serialize)]
#[command(next_help_heading = "Loss")]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The loss.
    #[command(flatten)]
    #[serde(flatten)]
    pub loss: LossOptions,
    /// The model that this one was quantized from. Weights that are stored as integers start from
    /// its values, and distillation imitates it.
    #[arg(long, value_name = "FLOAT")]
    #[serde(skip)]
    pub float_model: Option<PathBuf>,
    /// The share of a label loss that goes to imitating the float model's output instead, from 0
    /// to 1. In qat-gen it is 0 by default.
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub distill_weight: Option<f32>,
    /// Values of the model that the training and eval graphs also return.
    ///
    /// Each step has them in [`StepOutput::outputs`](crate::StepOutput::outputs).
    #[arg(long = "extra-output", value_name = "TENSOR")]
    #[serde(rename = "extra_output")]
    pub extra_outputs: Vec<String>,
    /// Trains the quantizers' scales too, by LSQ.
    #[arg(long, switch(), help_heading = WHAT_TRAINS)]
    pub learn_scales: bool,
    /// With the scales, trains the activations' zero points by LSQ+, where the model shows that its
    /// engine takes any.
    #[arg(long, switch(), help_heading = WHAT_TRAINS)]
    pub learn_zero_points: bool,
    /// Globs for parameters and scales that must not train.
    #[arg(long, value_name = "GLOB", help_heading = WHAT_TRAINS)]
    pub freeze: Vec<String>,
    /// Globs for the parameters to train, instead of all. One whose matches are all frozen is an
    /// exception to `freeze`. An exact name also adds a constant that would not train by default.
    #[arg(long, value_name = "GLOB", help_heading = WHAT_TRAINS)]
    pub train: Vec<String>,
    /// Lets the zeros of pruned weights train. By default they stay zero.
    #[arg(long, help_heading = WHAT_TRAINS)]
    pub train_zeros: bool,
    /// The update rule; adamw by default.
    #[arg(long, required = false, value_parser = one_of(&OptimizerKind::ALL), help_heading = OPTIMIZER)]
    pub optimizer: OptimizerKind,
    /// The weight decay. In qat-gen it is 0.01 for adamw and 0 for sgd by default. Scales never
    /// decay.
    #[arg(long, value_name = "X", value_parser = non_negative, help_heading = OPTIMIZER)]
    pub weight_decay: Option<f32>,
    /// The momentum of sgd; 0 by default.
    #[arg(long, value_name = "X", required = false, value_parser = non_negative, help_heading = OPTIMIZER)]
    pub momentum: f32,
    /// Scales the gradients down together where their norm is above this.
    #[arg(long, value_name = "X", value_parser = non_negative, help_heading = OPTIMIZER)]
    pub max_grad_norm: Option<f32>,
    /// The learning rate of scales and zero points, as a multiple of the weights'. In qat-gen it is
    /// 1 by default.
    #[arg(long, value_name = "X", value_parser = non_negative, help_heading = OPTIMIZER)]
    pub scale_lr_factor: Option<f32>,
    /// Whether to give up a trained checkpoint in the folder that belongs to other artifacts.
    /// Otherwise that is an error.
    #[arg(skip)]
    #[serde(skip)]
    pub overwrite: bool,
}

/// Writes the training, eval and optimizer graphs and the initial checkpoint into `folder`, which
/// is created if need be. Other files in it are left alone, and after an error all are.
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
    let source = model.into();
    let folder = folder.as_ref();
    public(ErrorKind::InvalidModel, || {
        let (mut model, mut files) = source.read()?;
        model_config::take_along(&mut model, source)?;
        let float = options.read_float_model(&mut files)?;
        let lock = Folder::lock(folder)?;
        for file in &files {
            Folder::ensure_not_own_file(folder, file)?;
        }
        Folder::ensure_replaceable(&lock)?;
        create_artifacts(
            &model.into(),
            &options.to_pass_options(float.map(Into::into)),
            &lock,
            options,
            &source.describe(),
        )
    })
}

/// Generates the artifacts in the locked folder. `name` is what errors call the model.
pub(crate) fn create_artifacts(
    model: &AnalyzedModel,
    passes: &pipeline::Options,
    lock: &Lock,
    options: &GenerateOptions,
    name: &str,
) -> anyhow::Result<Summary> {
    let mut artifacts = model.generate(passes).with_context(|| name.to_owned())?;
    artifacts.description.balances_classes =
        options.loss.class_weights == Some(ClassWeights::Balanced);
    if options.loss.class_weights.is_some() {
        ensure_has_classes(artifacts.description.loss)?;
    }
    let summary = summary::of_artifacts(
        &artifacts.eval,
        &artifacts.checkpoint,
        &artifacts.description,
    );
    Folder::create(
        lock,
        model.source(),
        &artifacts,
        Header::default(),
        options.overwrite,
    )?;
    Ok(summary)
}

impl GenerateOptions {
    /// Reads the float model, if one is named, and adds the files that it came from to `files`.
    pub(crate) fn read_float_model(
        &self,
        files: &mut Vec<PathBuf>,
    ) -> anyhow::Result<Option<Model>> {
        let Some(path) = &self.float_model else {
            return Ok(None);
        };
        let (model, own_files) = ModelSource::from(path).read()?;
        files.extend(own_files);
        Ok(Some(model))
    }

    /// Returns the options as the passes take them.
    pub(crate) fn to_pass_options(&self, float_model: Option<AnalyzedModel>) -> pipeline::Options {
        let kind = match self.optimizer {
            OptimizerKind::AdamW => qat_passes::optimizer::OptimizerKind::AdamW,
            OptimizerKind::Sgd => qat_passes::optimizer::OptimizerKind::Sgd,
        };
        pipeline::Options {
            loss: pass_options(&self.loss),
            optimizer: OptimizerOptions {
                kind,
                weight_decay: self.weight_decay,
                momentum: self.momentum,
                max_gradient_norm: self.max_grad_norm,
                scale_rate_factor: self.scale_lr_factor,
                ..OptimizerOptions::default()
            },
            learn_scales: self.learn_scales,
            learn_zero_points: self.learn_zero_points,
            float_model,
            distill_weight: self.distill_weight.unwrap_or(0.0),
            train: self.train.clone(),
            freeze: self.freeze.clone(),
            extra_outputs: self.extra_outputs.clone(),
            train_zeros: self.train_zeros,
            ..pipeline::Options::default()
        }
    }
}
