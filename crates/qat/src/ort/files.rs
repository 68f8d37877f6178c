//! Writes the artifacts, and reads the model back from a training graph's file.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use qat_base::ErrorKind;
use qat_eval::loss::{LossOptions, pass_options};
use qat_graph::{Encoding, Model, ValueInfo};
use qat_passes::ort::{self, AdamWSettings};
use qat_store::Staging;
use qat_store::ort::OrtCheckpoint;

use super::State;
use crate::error::{Result, public};
use crate::output::{ensure_not_input, model_bytes};
use crate::{Loss, ModelSource};

/// The key under which a training graph's metadata holds the eval graph, as a module may get only
/// the former.
const EVAL_KEY: &str = "qat.eval_model";

/// The arguments of ONNX Runtime's `generate_artifacts` that shape the graphs.
#[derive(Default)]
pub struct Request {
    /// The initializers that train. Without any, all weights do that are not frozen.
    pub requires_grad: Vec<String>,
    /// The initializers that the checkpoint holds, but that do not train.
    pub frozen_params: Vec<String>,
    /// One of the four built-in losses. Without one, the model's first output is the loss.
    pub loss: Option<Loss>,
    /// The values that the loss reads, instead of the model's outputs.
    pub loss_input_names: Vec<String>,
    /// The values that both graphs return after the loss.
    pub additional_output_names: Vec<String>,
}

/// The training and eval graphs of a model, and its parameters.
pub struct Generated {
    training: Model,
    eval: Model,
    checkpoint: OrtCheckpoint,
    /// The files that the model was read from.
    sources: Vec<PathBuf>,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
}

impl Generated {
    /// Generates the graphs.
    pub fn new(source: ModelSource, request: Request) -> Result<Self> {
        public(ErrorKind::InvalidModel, || {
            let (model, sources) = source.read()?;
            let kind_of = |kind| {
                let mut options = LossOptions::default();
                options.kind = kind;
                pass_options(&options).kind
            };
            let request = ort::Request {
                trainable: request.requires_grad,
                frozen: request.frozen_params,
                loss: request.loss.map(kind_of),
                loss_inputs: request.loss_input_names,
                extra_outputs: request.additional_output_names,
            };
            let mut made = ort::generate(&model, &request).with_context(|| source.describe())?;
            embed(&made.eval, &mut made.training)?;
            Ok(Self {
                training: made.training,
                eval: made.eval,
                checkpoint: OrtCheckpoint {
                    trainable: made.trainable,
                    frozen: made.frozen,
                    ..OrtCheckpoint::default()
                },
                sources,
                notices: made.notices,
            })
        })
    }

    /// Returns the training and the eval graph as files would hold them.
    pub fn to_bytes(&self) -> Result<(Vec<u8>, Vec<u8>)> {
        public(ErrorKind::InvalidModel, || {
            Ok((model_bytes(&self.training)?, model_bytes(&self.eval)?))
        })
    }

    /// Returns the parameters' first values.
    pub fn state(&self) -> State {
        State::new(self.checkpoint.clone())
    }

    /// Writes all files or none, each with `prefix` before its name. `optimizer` is a serialized model.
    pub fn save(
        &self,
        folder: &Path,
        prefix: &str,
        optimizer: Option<&[u8]>,
        with_nominal: bool,
    ) -> Result<()> {
        public(ErrorKind::Io, || {
            let path = |name: &str| {
                let path = folder.join(format!("{prefix}{name}"));
                ensure_not_input(&path, &self.sources).map(|()| path)
            };
            std::fs::create_dir_all(folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
            let mut staging = Staging::default();
            staging.add_model(&path("training_model.onnx")?, &self.training)?;
            staging.add_model(&path("eval_model.onnx")?, &self.eval)?;
            if let Some(bytes) = optimizer {
                staging.add_model(
                    &path("optimizer_model.onnx")?,
                    &qat_onnx::from_bytes(bytes)?,
                )?;
            }
            staging.join(self.checkpoint.staged(&path("checkpoint")?)?);
            if with_nominal {
                let nominal = self.checkpoint.to_nominal();
                staging.join(nominal.staged(&path("nominal_checkpoint")?)?);
            }
            staging.commit()
        })
    }
}

/// Puts the eval graph in the training graph's metadata. The constants that both have become
/// inputs, so that they are stored once.
fn embed(eval: &Model, training: &mut Model) -> anyhow::Result<()> {
    let mut eval = eval.clone();
    let graph = &mut eval.graph;
    graph.initializers.retain(|name, stored| {
        let tensor = &stored.tensor;
        let is_shared = training.graph.constant(name) == Some(tensor);
        if is_shared {
            (graph.inputs).push(ValueInfo::fixed(name, tensor.dtype(), tensor.shape()));
        }
        stored.encoding = Encoding::Raw;
        !is_shared
    });
    let text = BASE64_STANDARD.encode(model_bytes(&eval)?);
    qat_onnx::set_metadata(training, vec![(EVAL_KEY.into(), text)])
}

/// Returns the eval graph that belongs to a training graph.
pub(super) fn implied_eval(training: &Model) -> anyhow::Result<Model> {
    let metadata = qat_onnx::metadata(training)?;
    let Some((_, text)) = metadata.iter().find(|(key, _)| key == EVAL_KEY) else {
        return ort::forward_part(training);
    };
    let mut eval = qat_onnx::from_bytes(&BASE64_STANDARD.decode(text)?)?;
    let graph = &mut eval.graph;
    let inputs = HashSet::<String>::from_iter(graph.inputs.iter().map(|info| info.name.clone()));
    let shared =
        (training.graph.initializers.clone().into_iter()).filter(|(name, _)| inputs.contains(name));
    graph.initializers.extend(shared);
    (graph.inputs).retain(|info| !graph.initializers.contains_key(&info.name));
    Ok(eval)
}

/// What an optimizer graph holds.
pub struct OptimizerSettings {
    /// AdamW's two betas, its epsilon, its weight decay, and whether it corrects its moments for
    /// their start at zero. Without these it is SGD.
    pub adamw: Option<(f32, f32, f32, f32, bool)>,
    /// The joint norm above which the gradients are scaled down.
    pub max_norm: Option<f32>,
}

impl OptimizerSettings {
    /// Returns the optimizer graph as a file would hold it.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let adamw = (self.adamw).map(|(beta1, beta2, epsilon, weight_decay, corrects_bias)| {
            let settings = AdamWSettings {
                beta1,
                beta2,
                epsilon,
                correct_bias: corrects_bias.into(),
                ..AdamWSettings::DEFAULT
            };
            (settings, weight_decay)
        });
        public(ErrorKind::InvalidOption, || {
            model_bytes(&ort::optimizer_model(
                adamw,
                self.max_norm,
                qat_onnx::float_sequence,
            )?)
        })
    }
}
