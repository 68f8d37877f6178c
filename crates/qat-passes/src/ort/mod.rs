//! ONNX Runtime's training artifacts. Importing recovers the model and the settings that they were
//! generated with, and generates our own from those. [`generate`] writes graphs with their interface.

mod forward;
mod interface;
mod loss;
mod optimizer;

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Encoding, Graph, Model, Names, Node, Stored, Tensor, ValueInfo};

use crate::analysis::AnalyzedModel;
use crate::loss::LossOptions;
use crate::normalize::Scope;
use crate::pipeline::{Artifacts, Options};
pub use forward::forward_part;
pub use interface::{Generated, Request, generate};
pub use optimizer::{AdamWSettings, optimizer_model, read_options};

/// How the name of the input that accumulates a trainable parameter's gradient ends.
const GRADIENT_BUFFER: &str = "_grad.accumulation.buffer";
/// How the name of the output that tells that it has done so ends.
const GRADIENT_FLAG: &str = "_grad.accumulation.out";
/// The input that says whether a step overwrites the gradients.
const RESET: &str = "lazy_reset_grad";
/// The domain of ONNX Runtime's own operators.
const DOMAIN: &str = "com.microsoft";
/// Parameters of more bytes than this, in all, become external data.
const MAX_INLINE_BYTES: usize = 1 << 30;
/// Even then, a tensor of up to this many bytes stays in the model's file.
const MAX_SMALL_TENSOR_BYTES: usize = 1024;

/// What a training graph tells of how its model trains.
#[derive(Clone)]
pub struct TrainingSettings {
    /// The names of the parameters that train.
    pub trainable: Vec<String>,
    /// The values that a step returns after the loss.
    pub extra_outputs: Vec<String>,
    trains_batch_norm: bool,
    has_dropout: bool,
}

impl TrainingSettings {
    /// Reads the settings from a training graph that ONNX Runtime or [`generate`] has written.
    pub fn of(training: &Model) -> Result<Self> {
        let graph = &training.graph;
        let has = |op_type: &str| graph.nodes.iter().any(|node| node.op_type == op_type);
        let inputs = graph.inputs.iter();
        let trainable = inputs.filter_map(|info| info.name.strip_suffix(GRADIENT_BUFFER));
        let trainable = Vec::from_iter(trainable.map(String::from));
        ensure!(
            !trainable.is_empty(),
            "it has no gradient buffers, so it is no training graph in ONNX Runtime's form"
        );
        let outputs = graph.output_names().into_iter().skip(1);
        let extra_outputs = outputs.filter(|name| !name.ends_with(GRADIENT_FLAG));
        Ok(Self {
            trainable,
            extra_outputs: extra_outputs.map(String::from).collect(),
            trains_batch_norm: has("BatchNormInternal") || training.producer == "qat",
            has_dropout: has("DropoutGrad"),
        })
    }
}

/// The contents of a folder of ONNX Runtime's training artifacts.
pub struct OrtArtifacts {
    /// What the training graph tells.
    pub training: TrainingSettings,
    /// The model with its loss, which takes its parameters as inputs.
    pub eval: Model,
    /// The optimizer graph, if the folder has one.
    pub optimizer: Option<Graph>,
    /// The checkpoint's parameters, trainable and frozen.
    pub parameters: HashMap<String, Tensor>,
}

impl OrtArtifacts {
    /// Generates the artifacts for a model and a loss that train as these do.
    fn generate_alike(
        &self,
        model: &Model,
        loss: LossOptions,
        more_outputs: &[String],
    ) -> Result<Artifacts> {
        let options = Options {
            loss,
            optimizer: read_options(self.optimizer.as_ref()).context("the optimizer graph")?,
            train: self.training.trainable.clone(),
            freeze: vec!["*".into()],
            extra_outputs: [&self.training.extra_outputs, more_outputs].concat(),
            trains_batch_norm: self.training.trains_batch_norm,
            train_zeros: true,
            blocks_all_clamped_gradients: true,
            ..Options::default()
        };
        AnalyzedModel::from(model.clone()).generate(&options)
    }
}

/// Returns the source model, and our artifacts for it.
pub fn import(ort: &OrtArtifacts) -> Result<(Model, Artifacts)> {
    let trainable = &ort.training.trainable;
    let (model, mut artifacts) = generate_with_loss(ort, with_parameters(ort)?)?;

    let description = &mut artifacts.description;
    let inputs = ort.eval.graph.inputs.iter().map(|info| &info.name);
    let frozen =
        inputs.filter(|name| ort.parameters.contains_key(*name) && !trainable.contains(name));
    description.ort_frozen = Some(frozen.cloned().collect());
    if ort.optimizer.is_none() {
        let notice = "there is no optimizer graph, so it trains with ONNX Runtime's default AdamW";
        description.notices.push(notice.into());
    }
    if ort.training.has_dropout {
        description
            .notices
            .push("Dropout drops nothing here".into());
    }
    Ok((model, artifacts))
}

/// Generates artifacts for the `whole` eval model. Our own loss takes the place of its loss if the
/// two agree, and else that stays part of the model. Returns the model that they are for, too.
fn generate_with_loss(ort: &OrtArtifacts, mut whole: Model) -> Result<(Model, Artifacts)> {
    let loss_name = whole
        .graph
        .outputs
        .first()
        .context("the eval graph has no outputs")?
        .name
        .clone();
    if let Some((model, loss)) = loss::split_off(&whole, &loss_name)? {
        let artifacts = ort.generate_alike(&model, loss, &[])?;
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
    let mut on = vec![loss_name];
    let mut unreduced = Vec::new();
    // ONNX Runtime starts the backward pass from ones, whatever the shape of the loss.
    if whole.graph.outputs[0]
        .shape
        .as_ref()
        .is_none_or(|shape| !shape.is_empty())
    {
        let graph = &mut whole.graph;
        let sum = Names::of(graph).fresh("loss/sum");
        (graph.nodes).push(Node::new("ReduceSum", &[&on[0]], &[&sum]).with("keepdims", 0));
        graph.outputs.push(ValueInfo::new(&sum, DType::Float32, []));
        unreduced = std::mem::replace(&mut on, vec![sum]);
    }
    let loss = LossOptions {
        on,
        ..LossOptions::default()
    };
    let mut artifacts = ort.generate_alike(&whole, loss, &unreduced)?;
    let notice = "the loss stays part of the model, as it is none of ours; \
                  the export has it too, and no accuracy is reported";
    artifacts.description.notices.push(notice.into());
    Ok((whole, artifacts))
}

/// Returns the eval model with the checkpoint's values as constants.
pub fn with_parameters(ort: &OrtArtifacts) -> Result<Model> {
    const ADVICE: &str = "name the checkpoint that belongs to these graphs";
    let mut trainable = ort.training.trainable.iter();
    if let Some(name) = trainable.find(|name| !ort.parameters.contains_key(*name)) {
        bail!("the checkpoint has no parameter '{name}'; {ADVICE}");
    }
    let store = storing(ort.parameters.values());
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
        (model.graph.initializers).insert(info.name.clone(), store(tensor));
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

/// Returns how to store each of these tensors, so that all fit in a model.
fn storing<'a>(all: impl Iterator<Item = &'a Tensor>) -> impl Fn(&Tensor) -> Stored {
    let is_large = all.map(|tensor| tensor.bytes().len()).sum::<usize>() > MAX_INLINE_BYTES;
    move |tensor| Stored {
        encoding: if is_large && tensor.bytes().len() > MAX_SMALL_TENSOR_BYTES {
            Encoding::External
        } else {
            Encoding::Raw
        },
        ..tensor.clone().into()
    }
}

/// Returns the type and shape of any value of a model: those that it declares, or else inferred ones.
fn declaration(model: &Model, name: &str) -> Result<ValueInfo> {
    let graph = &model.graph;
    let declared = (graph.outputs.iter()).find(|info| info.name == name && info.shape.is_some());
    if let Some(info) = declared {
        return Ok(info.clone());
    }
    ensure!(
        graph.defined_names().any(|own| own == name),
        "the model has no value named '{name}'; its outputs are {:?}",
        graph.output_names()
    );
    let mut model = model.clone();
    model.graph.outputs = vec![ValueInfo::untyped(name)];
    let scope = Scope {
        ends: vec![name.into()],
        ..Scope::default()
    };
    let analyzed = AnalyzedModel::new(model, scope);
    let fact = analyzed.working()?.facts.get(name);
    Ok(fact
        .with_context(|| format!("the shape of '{name}' is not known"))?
        .to_info(name))
}

/// Returns a model that gives these values, with only the nodes and inputs that they need.
pub fn with_outputs(model: &Model, names: &[String]) -> Result<Model> {
    ensure!(!names.is_empty(), "name at least one output");
    let mut cut = model.clone();
    let graph = &mut cut.graph;
    let outputs = names.iter().map(|name| declaration(model, name));
    graph.outputs = outputs.collect::<Result<_>>()?;
    graph.prune();
    graph.drop_stale_declarations(&model.graph);
    let mut inputs = std::mem::take(&mut graph.inputs);
    let reads = graph.read_counts();
    inputs.retain(|info| reads.contains_key(info.name.as_str()));
    graph.inputs = inputs;
    Ok(cut)
}
