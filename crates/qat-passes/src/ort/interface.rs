//! Generates training and eval graphs with the inputs and outputs of ONNX Runtime's.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Function, Model, Names, Node, OPSET, Tensor, ValueInfo};

use super::{
    DOMAIN, GRADIENT_BUFFER, GRADIENT_FLAG, OrtArtifacts, RESET, TrainingSettings, declaration,
    import, loss, storing,
};
use crate::analysis::AnalyzedModel;
use crate::backward::gradient_name;
use crate::functions::portable_model;
use crate::loss::{LOSS, LossKind};
use crate::optimizer::next_name;
use crate::pipeline::{Artifacts, Options};
use crate::quantizers::scale_names;

/// The operator that adds a gradient to its buffer, in place.
const ACCUMULATOR: &str = "InPlaceAccumulatorV2";

/// The arguments of ONNX Runtime's `generate_artifacts` that shape the graphs.
#[derive(Default)]
pub struct Request {
    /// The initializers that train. Without any, all weights do that are not frozen.
    pub trainable: Vec<String>,
    /// The initializers that the checkpoint holds, but that do not train.
    pub frozen: Vec<String>,
    /// A built-in loss. Without one, the model's first output is the loss.
    pub loss: Option<LossKind>,
    /// The values that the loss reads, instead of the model's outputs.
    pub loss_inputs: Vec<String>,
    /// The values that both graphs return after the loss.
    pub extra_outputs: Vec<String>,
}

/// The graphs and parameters for a [`Request`].
pub struct Generated {
    /// The fused model with its gradients, which it adds to buffers.
    pub training: Model,
    /// The model with its loss, which takes its parameters as inputs.
    pub eval: Model,
    /// The parameters that train, in the model's order.
    pub trainable: Vec<(String, Tensor)>,
    /// The other parameters.
    pub frozen: Vec<(String, Tensor)>,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
}

/// Generates the graphs for a model.
pub fn generate(model: &Model, request: &Request) -> Result<Generated> {
    let given = AnalyzedModel::from(model.clone());
    let model = given.in_inference_mode().source();
    let (trainable, frozen) = parameter_names(model, request)?;
    let mut eval = with_loss(model, request)?;
    let graph = &mut eval.graph;
    let is_parameter = |name: &String| trainable.contains(name) || frozen.contains(name);
    let mut parameters = Vec::new();
    // An initializer that is also an input is a constant, as no step could leave it out.
    (graph.inputs).retain(|info| !graph.initializers.contains_key(&info.name));
    for (name, stored) in std::mem::take(&mut graph.initializers) {
        if is_parameter(&name) {
            let tensor = stored.tensor;
            (graph.inputs).push(ValueInfo::fixed(&name, tensor.dtype(), tensor.shape()));
            parameters.push((name, tensor));
        } else {
            graph.initializers.insert(name, stored);
        }
    }
    graph.value_infos.retain(|info| !is_parameter(&info.name));
    eval.ir_version = eval.ir_version.max(4);

    let (trainable, frozen): (Vec<_>, Vec<_>) =
        (parameters.iter().cloned()).partition(|(name, _)| trainable.contains(name));
    let outputs = eval.graph.outputs.iter().skip(1);
    let ort = OrtArtifacts {
        training: TrainingSettings {
            trainable: trainable.iter().map(|(name, _)| name.clone()).collect(),
            extra_outputs: outputs.map(|info| info.name.clone()).collect(),
            trains_batch_norm: true,
            has_dropout: false,
        },
        eval,
        optimizer: None,
        parameters: parameters.into_iter().collect(),
    };
    let (_, artifacts) = import(&ort)?;
    let trained = &artifacts.description.parameters;
    if let Some((name, _)) = trainable.iter().find(|(name, _)| !trained.contains(name)) {
        bail!("no gradient reaches '{name}'; move it from `requires_grad` to `frozen_params`");
    }
    let mut notices = Vec::new();
    if model.graph.nodes.iter().any(|node| node.is("Dropout")) {
        notices.push("Dropout drops nothing here".into());
    }
    let unknown = (request.frozen.iter()).filter(|name| model.graph.constant(name).is_none());
    notices.extend(unknown.map(|name| format!("the model has no initializer '{name}' to freeze")));
    Ok(Generated {
        training: training_model(&ort, &artifacts)?,
        eval: ort.eval,
        trainable,
        frozen,
        notices,
    })
}

/// Returns the names of the trainable parameters, and of the frozen ones.
fn parameter_names(model: &Model, request: &Request) -> Result<(HashSet<String>, HashSet<String>)> {
    let graph = &model.graph;
    let mut frozen = HashSet::from_iter(request.frozen.iter().cloned());
    let scales = HashSet::<&str>::from_iter(scale_names(graph));
    for name in &request.trainable {
        let tensor = graph.constant(name).with_context(|| {
            format!("`requires_grad` names '{name}', but the model has no such initializer")
        })?;
        ensure!(
            !frozen.contains(name),
            "'{name}' is in both `requires_grad` and `frozen_params`"
        );
        ensure!(
            tensor.dtype() == DType::Float32 && !scales.contains(name.as_str()),
            "`requires_grad` names '{name}', but only weights of float32 train here; \
             `finetune` also trains integer weights, scales and zero points"
        );
    }
    let mut trainable = HashSet::from_iter(request.trainable.iter().cloned());
    if trainable.is_empty() {
        let prepared = AnalyzedModel::from(model.clone()).prepare(&Options::default())?;
        let is_float =
            |name: &String| graph.constant(name).map(Tensor::dtype) == Some(DType::Float32);
        trainable.extend(prepared.description.parameters.into_iter().filter(is_float));
        trainable.retain(|name| !frozen.contains(name));
        ensure!(
            !trainable.is_empty(),
            "nothing would train: the model has no weight of float32 that is not frozen; \
             `finetune` also trains integer weights"
        );
    }
    // Training changes the running statistics, so a checkpoint must hold them.
    let norms = graph
        .nodes
        .iter()
        .filter(|node| node.is("BatchNormalization"));
    frozen.extend(norms.flat_map(|node| node.inputs.iter().skip(3)).cloned());
    Ok((trainable, frozen))
}

/// Returns the model with the outputs of an eval graph.
fn with_loss(source: &Model, request: &Request) -> Result<Model> {
    let mut model = source.clone();
    let mut reads = request.loss_inputs.clone();
    if reads.is_empty() {
        reads.extend(source.graph.output_names().into_iter().map(String::from));
    }
    let declare = |name: &String| declaration(source, name);
    let mut outputs = match request.loss {
        Some(kind) => vec![loss::add(&mut model, kind, &reads)?],
        None => reads.iter().map(declare).collect::<Result<_>>()?,
    };
    for name in &request.extra_outputs {
        if outputs.iter().all(|info| info.name != *name) {
            outputs.push(declare(name)?);
        }
    }
    // Export may ask for the model's own outputs later, so their nodes stay.
    model.graph.outputs = outputs;
    Ok(model)
}

/// Returns our training graph with ONNX Runtime's inputs and outputs.
fn training_model(ort: &OrtArtifacts, artifacts: &Artifacts) -> Result<Model> {
    let mut graph = artifacts.training.clone();
    let store = storing(artifacts.checkpoint.values());
    for (name, tensor) in &artifacts.checkpoint {
        let mut own_name = name.clone();
        match ort.parameters.get(name) {
            Some(given) if given.dtype() == tensor.dtype() => continue,
            // Fusion has made floats of a zero point.
            Some(_) => own_name = Names::of(&graph).fresh(name),
            None => {}
        }
        graph.rename(name, &own_name);
        graph.initializers.insert(own_name, store(tensor));
    }
    graph.inputs.clone_from(&ort.eval.graph.inputs);
    (graph.initializers).retain(|name, _| !ort.parameters.contains_key(name));

    let mut outputs = ort.eval.graph.outputs.clone();
    let loss = &outputs[0].name;
    if graph.defined_names().all(|name| name != loss) {
        graph.nodes.push(Node::new("Identity", &[LOSS], &[loss]));
    }
    for name in &ort.training.trainable {
        let buffer = format!("{name}{GRADIENT_BUFFER}");
        let flag = format!("{name}{GRADIENT_FLAG}");
        let shape = ort.parameters[name].shape();
        (graph.inputs).push(ValueInfo::fixed(&buffer, DType::Float32, shape));
        outputs.push(ValueInfo::fixed(&flag, DType::Bool, &[1]));
        let gradient = gradient_name(name);
        graph
            .nodes
            .push(accumulating(&buffer, &gradient, RESET, &flag));
    }
    // A step must also replace the running statistics, and only an accumulator writes to an input.
    let overwrite = Names::of(&graph).fresh("overwrite");
    graph.set_constant(&overwrite, always());
    for name in ort.eval.graph.inputs.iter().map(|info| &info.name) {
        let next = next_name(name);
        if graph.output_names().contains(&next.as_str()) {
            let flag = format!("{name}{GRADIENT_FLAG}");
            outputs.push(ValueInfo::fixed(&flag, DType::Bool, &[1]));
            graph
                .nodes
                .push(accumulating(name, &next, &overwrite, &flag));
        }
    }
    (graph.inputs).push(ValueInfo::fixed(RESET, DType::Bool, &[1]));
    graph.outputs = outputs;
    graph.prune();
    let mut model = portable_model(&graph)?;
    model.import_opset(DOMAIN, 1);
    model.functions.push(accumulator());
    Ok(model)
}

/// Returns a node that adds `value` to `buffer`, or overwrites that.
fn accumulating(buffer: &str, value: &str, overwrite: &str, flag: &str) -> Node {
    Node::new(
        &format!("{DOMAIN}.{ACCUMULATOR}"),
        &[buffer, value, overwrite],
        &[flag],
    )
}

/// Returns a flag that is set.
fn always() -> Tensor {
    Tensor::from_integers(DType::Bool, &[1], vec![1])
}

/// Returns a body for the accumulator, by which an onnxruntime that cannot train loads the graph.
/// No standard operator writes to its input, so it only gives the flag.
fn accumulator() -> Function {
    let nodes = vec![Node::new("Constant", &[], &["flag"]).with("value", always())];
    Function {
        name: ACCUMULATOR.into(),
        domain: DOMAIN.into(),
        inputs: ["buffer", "value", "overwrite"].map(String::from).into(),
        outputs: vec!["flag".into()],
        nodes,
        opsets: vec![(String::new(), OPSET)],
        ..Function::default()
    }
}
