//! The passes in their order.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_graph::{Facts, Graph, Model, Tensor, ValueInfo};
use serde::{Deserialize, Serialize};

use crate::backward::differentiate;
use crate::expand::expand_composites;
use crate::loss::{Head, LOSS, LossKind, LossOptions, add_loss};
use crate::normalize::normalize;
use crate::optimizer::{OptimizerKind, OptimizerOptions, Parameter, optimizer_graph};
use crate::parameters::{Selection, classify};
use crate::quantizers::{Origin, Quantizer, Ties, fuse, resolve_zero_points, tie_scales};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub loss: LossOptions,
    pub optimizer: OptimizerOptions,
    pub learn_scales: bool,
    pub train: Vec<String>,
    pub freeze: Vec<String>,
    /// Values that the training and eval graphs also return.
    pub extra_outputs: Vec<String>,
}

/// What the passes found and decided. Part of the artifact format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub loss: LossKind,
    pub heads: Vec<Head>,
    pub optimizer: OptimizerKind,
    /// The inputs that come from the data: the model's own, then labels or targets.
    pub data_inputs: Vec<String>,
    pub extra_outputs: Vec<String>,
    /// The tensors of the checkpoint that train, learned scales included.
    pub parameters: Vec<String>,
    pub quantizers: Vec<Quantizer>,
    pub ties: Ties,
}

pub struct Artifacts {
    pub training: Graph,
    pub eval: Graph,
    pub optimizer: Graph,
    pub checkpoint: IndexMap<String, Tensor>,
    pub description: Description,
}

/// The model's outputs, ready for the runtime.
pub fn inference_graph(model: &Model) -> Result<Graph> {
    expand_composites(&fuse(&resolve_zero_points(&normalize(model)?.graph)?)?.graph)
}

/// [`inference_graph`] with a loss.
pub fn scoring_graph(model: &Model, loss: &LossOptions) -> Result<(Graph, Vec<Head>)> {
    let (graph, heads) = add_loss(&fuse(&resolve_zero_points(&normalize(model)?.graph)?)?.graph, loss)?;
    Ok((expand_composites(&graph)?, heads))
}

/// The fused model, and what in it would train. It has no loss yet.
pub struct Prepared {
    pub graph: Graph,
    pub checkpoint: IndexMap<String, Tensor>,
    pub description: Description,
}

pub fn prepare(model: &Model, options: &Options) -> Result<Prepared> {
    let normalized = normalize(model)?;
    let resolved = resolve_zero_points(&normalized.graph)?;
    if let Some(problem) = resolved.without_value.first() {
        bail!("{problem}; training needs static quantization, with scales and zero points stored as constants");
    }
    let fused = fuse(&resolved)?;
    if let Some(problem) = fused.integer_paths.first() {
        bail!("{problem}, which no gradient can cross; put a DequantizeLinear before it and a QuantizeLinear after");
    }
    let selection = Selection::new(&options.train, &options.freeze);
    let learn = |scale: &str| options.learn_scales && !selection.is_frozen(scale);
    let tied = tie_scales(&fused, &resolved.graph, &resolved.computed_scales, learn)?;

    let scales: Vec<&str> = tied.quantizers.iter().map(|quantizer| quantizer.scale.as_str()).collect();
    let mut stored: HashSet<&str> = scales.iter().copied().collect();
    let mut constants = classify(&tied.graph, &normalized.hoisted)?;
    constants.retain(|(name, _)| !stored.contains(name.as_str()));
    let mut parameters = selection.apply(&constants, &scales)?;
    parameters.extend(tied.learned);

    // Plain scalars stay in the graph, where the planner can see their values.
    let is_tensor = |name: &&str| tied.graph.constant(name).is_some_and(|tensor| tensor.len() > 1);
    stored.extend(constants.iter().map(|(name, _)| name.as_str()).filter(is_tensor));
    stored.extend(
        constants.iter().filter(|(_, usage)| *usage == crate::parameters::Usage::Weight).map(|(name, _)| name.as_str()),
    );
    stored.extend(parameters.iter().map(String::as_str));
    for quantizer in &tied.quantizers {
        stored.insert(&quantizer.zero_point);
        stored.extend((quantizer.origin == Origin::IntegerWeight).then_some(quantizer.tensor.as_str()));
    }
    let checkpoint = tied.graph.initializers.iter().filter(|(name, _)| stored.contains(name.as_str()));
    let checkpoint = checkpoint.map(|(name, stored)| (name.clone(), stored.tensor.clone())).collect();
    let description = Description {
        data_inputs: tied.graph.inputs.iter().map(|info| info.name.clone()).collect(),
        parameters,
        quantizers: tied.quantizers,
        ties: tied.ties,
        ..Description::default()
    };
    Ok(Prepared { graph: tied.graph, checkpoint, description })
}

pub fn generate(model: &Model, options: &Options) -> Result<Artifacts> {
    let Prepared { graph, checkpoint, mut description } = prepare(model, options)?;
    let (mut graph, heads) = add_loss(&graph, &options.loss)?;
    description.data_inputs = graph.inputs.iter().map(|info| info.name.clone()).collect();
    let extra_outputs = declare_outputs(&mut graph, &options.extra_outputs)?;

    graph.initializers.retain(|name, _| !checkpoint.contains_key(name));
    graph.inputs.extend(checkpoint.iter().map(|(name, tensor)| ValueInfo::fixed(name, tensor.dtype(), tensor.shape())));
    let eval = Graph { name: "eval".into(), ..expand_composites(&graph)? };

    let mut forward = Graph { name: "training".into(), ..eval.clone() };
    forward.outputs.truncate(2);
    forward.outputs.extend(extra_outputs);
    let (training, parameters) = differentiate(&forward, LOSS, &description.parameters, &description.data_inputs)?;
    ensure!(!parameters.is_empty(), "nothing would train: the loss depends on no weight that is not frozen");

    let scales: HashSet<&str> = description.quantizers.iter().map(|quantizer| quantizer.scale.as_str()).collect();
    let updated: Vec<Parameter> = (parameters.iter())
        .map(|name| Parameter { name, shape: checkpoint[name].shape(), is_scale: scales.contains(name.as_str()) })
        .collect();
    let optimizer =
        optimizer_graph(&updated, &checkpoint.keys().map(String::as_str).collect::<Vec<_>>(), &options.optimizer)?;
    let description = Description {
        loss: options.loss.kind,
        heads,
        optimizer: options.optimizer.kind,
        extra_outputs: options.extra_outputs.clone(),
        parameters,
        ..description
    };
    Ok(Artifacts { training, eval, optimizer, checkpoint, description })
}

/// Adds the extra outputs and returns them. Outputs take the types that they really have, as ONNX's checker demands.
fn declare_outputs(graph: &mut Graph, extra: &[String]) -> Result<Vec<ValueInfo>> {
    let facts = Facts::of(graph)?;
    let mut added: Vec<ValueInfo> = Vec::new();
    for name in extra.iter().filter(|name| !graph.output_names()[..2].contains(&name.as_str())) {
        let fact = facts.get(name).with_context(|| format!("the fused model has no value named '{name}' to return"))?;
        added.retain(|info| info.name != *name);
        added.push(fact.to_info(name));
    }
    let missing: Vec<_> =
        added.iter().filter(|info| !graph.output_names().contains(&info.name.as_str())).cloned().collect();
    graph.outputs.extend(missing);
    graph.outputs.iter_mut().for_each(|info| *info = facts[&info.name].to_info(&info.name));
    Ok(added)
}
