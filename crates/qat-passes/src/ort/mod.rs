//! Imports ONNX Runtime's training artifacts: it recovers the model and the settings that they were
//! generated with, and generates our own from those.

mod loss;
mod optimizer;

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{Encoding, Graph, Model, Stored, Tensor};

use crate::analysis::AnalyzedModel;
use crate::loss::LossOptions;
use crate::pipeline::{Artifacts, Options};

/// How the name of the input that accumulates a trainable parameter's gradient ends.
const GRADIENT_BUFFER: &str = "_grad.accumulation.buffer";
/// Parameters of more bytes than this, in all, become external data.
const MAX_INLINE_BYTES: usize = 1 << 30;
/// Even then, a tensor of up to this many bytes stays in the model's file.
const MAX_SMALL_TENSOR_BYTES: usize = 1024;

/// The contents of a folder of ONNX Runtime's training artifacts.
pub struct OrtArtifacts {
    /// The graph that computes the gradients.
    pub training: Graph,
    /// The model with its loss, which takes its parameters as inputs.
    pub eval: Model,
    /// The optimizer graph, if the folder has one.
    pub optimizer: Option<Graph>,
    /// The checkpoint's parameters, trainable and frozen.
    pub parameters: HashMap<String, Tensor>,
}

impl OrtArtifacts {
    /// Returns the names of the parameters that train.
    fn trainable(&self) -> Vec<&str> {
        self.training
            .inputs
            .iter()
            .filter_map(|info| info.name.strip_suffix(GRADIENT_BUFFER))
            .collect()
    }

    /// Whether the training graph has a node of this operator.
    fn trains_with(&self, op_type: &str) -> bool {
        self.training
            .nodes
            .iter()
            .any(|node| node.op_type == op_type)
    }

    /// Generates the artifacts for a model and a loss that train as these do.
    fn generate_alike(&self, model: &Model, loss: LossOptions) -> Result<Artifacts> {
        let options = Options {
            loss,
            optimizer: optimizer::read_options(self.optimizer.as_ref())
                .context("the optimizer graph")?,
            train: self.trainable().into_iter().map(String::from).collect(),
            freeze: vec!["*".into()],
            trains_batch_norm: self.trains_with("BatchNormInternal"),
            train_zeros: true,
            blocks_all_clamped_gradients: true,
            ..Options::default()
        };
        AnalyzedModel::from(model.clone()).generate(&options)
    }
}

/// Returns the source model, and our artifacts for it.
pub fn import(ort: &OrtArtifacts) -> Result<(Model, Artifacts)> {
    let trainable = ort.trainable();
    ensure!(
        !trainable.is_empty(),
        "the training graph has no gradient buffers, so ONNX Runtime did not write it"
    );
    let (model, mut artifacts) = generate_with_loss(ort, with_parameters(ort)?)?;

    let description = &mut artifacts.description;
    let inputs = ort.eval.graph.inputs.iter().map(|info| &info.name);
    let frozen = inputs
        .filter(|name| ort.parameters.contains_key(*name) && !trainable.contains(&name.as_str()));
    description.ort_frozen = Some(frozen.cloned().collect());
    if ort.optimizer.is_none() {
        let notice = "there is no optimizer graph, so it trains with ONNX Runtime's default AdamW";
        description.notices.push(notice.into());
    }
    if ort.trains_with("DropoutGrad") {
        description
            .notices
            .push("Dropout drops nothing here".into());
    }
    Ok((model, artifacts))
}

/// Generates artifacts for the `whole` eval model. Our own loss takes the place of its loss if the
/// two agree, and else that stays part of the model. Returns the model that they are for, too.
fn generate_with_loss(ort: &OrtArtifacts, whole: Model) -> Result<(Model, Artifacts)> {
    let loss_name = whole
        .graph
        .outputs
        .first()
        .context("the eval graph has no outputs")?
        .name
        .clone();
    if let Some((model, loss)) = loss::split_off(&whole, &loss_name)? {
        let artifacts = ort.generate_alike(&model, loss)?;
        // Our losses would look past a last Softmax or Sigmoid, and ONNX Runtime's do not.
        if artifacts
            .description
            .heads
            .iter()
            .all(|head| head.logits_of.is_none())
        {
            return Ok((model, artifacts));
        }
    }
    let mut artifacts = ort.generate_alike(
        &whole,
        LossOptions {
            on: vec![loss_name],
            ..LossOptions::default()
        },
    )?;
    let notice = "the loss stays part of the model, as it is none of ours; \
                  the export has it too, and no accuracy is reported";
    artifacts.description.notices.push(notice.into());
    Ok((whole, artifacts))
}

/// Returns the eval model with the checkpoint's values as constants.
fn with_parameters(ort: &OrtArtifacts) -> Result<Model> {
    const ADVICE: &str = "name the checkpoint that belongs to these graphs";
    if let Some(name) = ort
        .trainable()
        .into_iter()
        .find(|name| !ort.parameters.contains_key(*name))
    {
        bail!("the checkpoint has no parameter '{name}'; {ADVICE}");
    }
    let is_large = ort
        .parameters
        .values()
        .map(|tensor| tensor.bytes().len())
        .sum::<usize>()
        > MAX_INLINE_BYTES;
    let mut model = ort.eval.clone();
    for info in &ort.eval.graph.inputs {
        let Some(tensor) = ort.parameters.get(&info.name) else {
            continue;
        };
        ensure!(
            info.accepts(tensor.shape()) && info.dtype == Some(tensor.dtype()),
            "the checkpoint has '{}' as {} {:?}, but the graphs take {}; {ADVICE}",
            info.name,
            tensor.dtype(),
            tensor.shape(),
            info.show_shape()
        );
        let is_external = is_large && tensor.bytes().len() > MAX_SMALL_TENSOR_BYTES;
        let encoding = if is_external {
            Encoding::External
        } else {
            Encoding::Raw
        };
        model.graph.initializers.insert(
            info.name.clone(),
            Stored {
                encoding,
                ..tensor.clone().into()
            },
        );
    }
    model
        .graph
        .inputs
        .retain(|info| !ort.parameters.contains_key(&info.name));
    // Before IR version 4, every initializer must also be an input.
    model.ir_version = model.ir_version.max(4);
    model.graph.sort()?;
    Ok(model)
}
