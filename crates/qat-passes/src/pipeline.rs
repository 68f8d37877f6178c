//! The passes in their order.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_graph::{Builder, DType, Facts, Graph, Links, Model, Stored, Tensor, ValueInfo};
use serde::{Deserialize, Serialize};

use crate::anatomy::{Anatomy, Profile};
use crate::backward::{GradientOverrides, differentiate};
use crate::batch_norm::{Statistic, with_batch_statistics};
use crate::expand::expand_composites;
use crate::float_model::{PREFIX, Teacher, start_from};
use crate::loss::{
    Distillation, Head, LOSS, LossKind, LossOptions, WithLoss, add_loss, has_unread_outputs, read_values,
};
use crate::normalize::{Scope, Unsupported, normalize, to_inference_mode};
use crate::optimizer::{OptimizerKind, OptimizerOptions, Parameter, Role, next_name, optimizer_graph};
use crate::parameters::{Selection, Usage, classify, pruned_weights};
use crate::quantizers::{
    Fused, Limits, Origin, Quantizer, Ties, dequantize_output, free_zero_points, fuse, keep_reduced_range,
    learn_zero_points, resolve_zero_points, scale_names, tie_scales,
};
use crate::rewrite::free_names;

/// Counts the releases that turned the same model and options into other artifacts. Format 1's first wrote none.
pub const REVISION: u32 = 1;

/// A float constant that is no longer may be a setting, such as the scales of a Resize, which the planner must see.
const MOST_SETTINGS: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub loss: LossOptions,
    pub optimizer: OptimizerOptions,
    pub learn_scales: bool,
    pub learn_zero_points: bool,
    /// Masters start from its weights, and distillation imitates it.
    pub float_model: Option<Model>,
    /// See [`Distillation`].
    pub distill_weight: f32,
    pub train: Vec<String>,
    pub freeze: Vec<String>,
    /// Values that the training and eval graphs also return.
    pub extra_outputs: Vec<String>,
    /// Whether training normalizes by each batch's statistics, and returns the running ones as `<name>_next`.
    pub trains_batch_norm: bool,
    /// Whether the zeros of pruned weights train like other elements.
    pub train_zeros: bool,
    /// Whether the last quantizer too passes no gradient to a clamped value, as in ONNX Runtime's training.
    pub blocks_all_clamped_gradients: bool,
}

/// What the passes found and decided. Part of the artifact format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The [`REVISION`] of the passes that wrote the artifacts.
    #[serde(default)]
    pub revision: u32,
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
    /// Whether the int8 weights train within a narrower range than the model enforces.
    #[serde(default)]
    pub reduced_range: bool,
    /// For artifacts that came from ONNX Runtime, the frozen tensors that its graphs take from its checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ort_frozen: Option<Vec<String>>,
    #[serde(default)]
    pub scope: Scope,
    /// Those that the graphs hold, if any.
    #[serde(default)]
    pub class_weights: Vec<f32>,
    /// Whether each run weighs the classes by their counts in its data, unless it is told otherwise.
    #[serde(default)]
    pub balances_classes: bool,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
}

pub struct Artifacts {
    pub training: Graph,
    pub eval: Graph,
    pub optimizer: Graph,
    pub checkpoint: IndexMap<String, Tensor>,
    pub description: Description,
}

/// The working graph with FakeQuant in place of Q and DQ. It still has composite operators.
pub fn fused_graph(model: &Model, scope: &Scope) -> Result<Graph> {
    with_fake_quants(&normalize(model, scope)?.graph)
}

pub fn with_fake_quants(normalized: &Graph) -> Result<Graph> {
    Ok(fuse(&resolve_zero_points(normalized)?)?.graph)
}

/// All of the model's outputs, ready for the runtime.
pub fn inference_graph(model: &Model, fixed_inputs: &[(String, String)]) -> Result<Graph> {
    let scope = Scope { fixed_inputs: fixed_inputs.into(), ends: Vec::new(), is_whole: true };
    expand_composites(&fused_graph(model, &scope)?)
}

/// What a model takes and gives, for the choice of its loss.
pub struct Outline {
    pub inputs: Vec<ValueInfo>,
    /// Of the first value that a label loss would read.
    pub profile: Profile,
    pub has_one_number_a_sample: bool,
    pub predicts_next_token: bool,
    /// Whether the value that the loss reads is the model's own loss.
    pub has_own_loss: bool,
    /// Whether a loss with labels would say nothing about some outputs.
    pub has_unread_outputs: bool,
}

pub fn outline(model: &Model, loss: &LossOptions) -> Result<Outline> {
    let real = with_real_output(model, loss);
    let (model, loss) = real.as_ref().map_or((model, loss), |(model, loss)| (model, loss));
    let graph = fused_graph(model, &loss.scope())?;
    let facts = Facts::of(&graph)?;
    let anatomy = Anatomy::new(&graph, &facts);
    let read = read_values(&anatomy, &LossOptions { on: loss.on.clone(), ..LossOptions::default() })?.swap_remove(0);
    let outputs = graph.output_names();
    let fact = facts
        .get(&read)
        .with_context(|| format!("--loss-on '{read}' names no value of the model; its outputs are {outputs:?}"))?;
    let labelled = LossOptions { kind: LossKind::CrossEntropy, class_weights: Vec::new(), ..loss.clone() };
    Ok(Outline {
        has_own_loss: anatomy.named_loss(&loss.on).is_some(),
        has_unread_outputs: has_unread_outputs(&anatomy, &labelled).unwrap_or(false),
        inputs: graph.inputs.clone(),
        profile: anatomy.profile(&read),
        has_one_number_a_sample: matches!(fact.shape[..], [_] | [_, Some(1)]),
        predicts_next_token: anatomy.predicts_next_token(&read),
    })
}

/// A graph for the runtime with a loss. Beside a label loss, the float model only gives its outputs.
pub fn scoring_graph(model: &Model, loss: &LossOptions, float: Option<&Model>) -> Result<(Graph, Vec<Head>)> {
    let real = with_real_output(model, loss);
    let (model, loss) = real.as_ref().map_or((model, loss), |(model, loss)| (model, loss));
    let mut graph = fused_graph(model, &loss.scope())?;
    let attach = |float| deployed_graph(float, &graph, loss).and_then(|float| Teacher::attach(&mut graph, &float));
    let teacher = float.map(attach).transpose().context("the float model")?;
    let distillation =
        teacher.as_ref().map(|teacher| Distillation { teacher, weight: 0.0, holds_unread_outputs: false });
    let WithLoss { graph, heads, .. } = add_loss(&graph, loss, distillation.as_ref())?;
    Ok((expand_composites(&graph)?, heads))
}

/// The part of a float model that matches the quantized graph.
fn deployed_graph(float: &Model, quantized: &Graph, loss: &LossOptions) -> Result<Graph> {
    let (mut scope, links) = (loss.scope(), Links::new(quantized));
    let has = |name: &str| float.graph.defined_names().any(|own| own == name);
    for name in scope.ends.iter_mut().filter(|name| !has(name)) {
        *name = links.trace_back(name, |node| node.is("qat.FakeQuant")).0.to_owned();
    }
    scope.fixed_inputs.retain(|(name, _)| has(name));
    fused_graph(to_inference_mode(float).as_ref().unwrap_or(float), &scope)
}

/// If the loss would read quantized integers, a model and options with which it reads what they stand for.
fn with_real_output(model: &Model, loss: &LossOptions) -> Option<(Model, LossOptions)> {
    let output = match loss.on.as_slice() {
        [] => &model.graph.outputs.first()?.name,
        [only] => only,
        _ => return None,
    };
    let (model, real) = dequantize_output(model, output)?;
    let distill =
        loss.distill.iter().map(|(name, meaning)| (if name == output { real.clone() } else { name.clone() }, *meaning));
    Some((model, LossOptions { distill: distill.collect(), on: vec![real], ..loss.clone() }))
}

/// The fused model, and what in it would train. It has no loss yet.
pub struct Prepared {
    /// The scales that must not grow.
    capped: HashSet<String>,
    pub graph: Graph,
    pub checkpoint: IndexMap<String, Tensor>,
    pub description: Description,
}

pub fn prepare(model: &Model, options: &Options) -> Result<Prepared> {
    let switched = to_inference_mode(model);
    let normalized = normalize(switched.as_ref().unwrap_or(model), &options.loss.scope())?;
    let resolved = resolve_zero_points(&normalized.graph)?;
    refuse(
        &resolved.without_value,
        "training needs static quantization, with scales and zero points stored as constants",
    )?;
    let fused = fuse(&resolved)?;
    refuse(
        &fused.integer_paths,
        "no gradient can cross that; put a DequantizeLinear before it and a QuantizeLinear after",
    )?;
    let reduced = keep_reduced_range(&fused);

    let selection = Selection::new(&options.train, &options.freeze);
    let loss_on = &options.loss.on;
    let of_tables = if options.learn_scales { fixed_scales(&fused, &normalized.hoisted, loss_on)? } else { Vec::new() };
    let fixed =
        resolved.fixed_scales.iter().chain(&normalized.unwritable).chain(&of_tables).map(String::as_str).collect();
    let (limits, learn) = (Limits { fixed, source_names: &normalized.source_names }, |scale: &str| {
        options.learn_scales && !selection.is_frozen(scale)
    });
    let mut tied = tie_scales(reduced.as_ref().unwrap_or(&fused), &resolved.graph, &limits, learn)?;
    tied.ties.zero_points = free_zero_points(&tied, &normalized.graph, &resolved.graph, &normalized.unwritable);

    let scales: Vec<&str> = scale_names(&resolved.graph).collect();
    let is_scale: HashSet<&str> = scales.iter().copied().collect();
    let (unwritable, constants): (Vec<_>, Vec<_>) = (classify(&tied.graph, &normalized.hoisted, loss_on)?.into_iter())
        .filter(|(name, _)| !is_scale.contains(name.as_str()))
        .partition(|(name, _)| normalized.unwritable.contains(name));
    ensure!(
        options.learn_scales || !options.learn_zero_points,
        "zero points train only with their scales; add --learn-scales"
    );
    let zero_points = if options.learn_zero_points { learn_zero_points(&mut tied)? } else { Vec::new() };
    let parameters = [selection.apply(&constants, &scales)?, tied.learned, zero_points].concat();

    let mut notices = normalized.notices.clone();
    let lost = unwritable.iter().find(|(_, usage)| *usage == Usage::Weight).map(|(name, _)| name);
    notices.extend(
        lost.map(|name| format!("weights inside a function, such as '{name}', cannot be exported and do not train")),
    );
    notices.extend(fused.without_master.first().map(|name| {
        format!("integer weights such as '{name}' do not train, as they are reworked before their DequantizeLinear")
    }));
    for (applies, notice) in [
        (tied.quantizers.is_empty(), "the model has no quantizers, so it trains in float"),
        (switched.is_some(), "layers that were exported in training mode train and export in inference mode"),
        (reduced.is_some(), "the int8 weights lie within -64 to 64, and stay so, as x86 CPUs without VNNI need"),
    ] {
        notices.extend(applies.then(|| notice.to_owned()));
    }
    let description = Description {
        revision: REVISION,
        data_inputs: tied.graph.inputs.iter().map(|info| info.name.clone()).collect(),
        parameters,
        quantizers: tied.quantizers,
        ties: tied.ties,
        reduced_range: reduced.is_some(),
        scope: options.loss.scope(),
        notices,
        ..Description::default()
    };
    let checkpoint = initial_checkpoint(&tied.graph, &constants, &description);
    Ok(Prepared { graph: tied.graph, checkpoint, description, capped: tied.capped })
}

/// The scales of quantized scalars, masks and tables, and those inside the model's own loss. Learning one would change
/// a constant that must not train, or the loss itself.
fn fixed_scales(fused: &Fused, hoisted: &HashSet<String>, loss_on: &[String]) -> Result<Vec<String>> {
    let usages: HashMap<String, Usage> = classify(&fused.graph, hoisted, loss_on)?.into_iter().collect();
    let facts = Facts::of(&fused.graph)?;
    let own_loss = Anatomy::new(&fused.graph, &facts).own_loss(loss_on);
    let is_fixed = |quantizer: &&Quantizer| {
        let is_table = quantizer.spec.dtype != DType::Int32 && usages.get(&quantizer.tensor) == Some(&Usage::Fixed);
        is_table || own_loss.contains(quantizer.output.as_str())
    };
    Ok(fused.quantizers.iter().filter(is_fixed).map(|quantizer| quantizer.scale.clone()).collect())
}

fn refuse(nodes: &[String], advice: &str) -> Result<(), Unsupported> {
    if nodes.is_empty() { Ok(()) } else { Err(Unsupported { nodes: nodes.to_vec(), advice: advice.into() }) }
}

/// Plain scalars stay in the graph, where the planner can see their values.
fn initial_checkpoint(
    graph: &Graph,
    constants: &[(String, Usage)],
    description: &Description,
) -> IndexMap<String, Tensor> {
    let norms = graph.nodes.iter().filter(|node| node.is("BatchNormalization"));
    let statistics: HashSet<&str> = norms.flat_map(|node| node.inputs.iter().skip(3)).map(String::as_str).collect();
    let is_scalar =
        |name: &str| graph.constant(name).is_some_and(|tensor| tensor.len() <= 1) && !statistics.contains(name);
    let tensors = constants.iter().filter(|(name, usage)| *usage == Usage::Weight || !is_scalar(name));
    let mut stored: HashSet<&String> = tensors.map(|(name, _)| name).chain(&description.parameters).collect();
    for quantizer in &description.quantizers {
        stored.extend([&quantizer.scale, &quantizer.zero_point]);
        stored.extend((quantizer.origin == Origin::IntegerWeight).then_some(&quantizer.tensor));
    }
    stored.extend(description.ties.biases.iter().map(|tie| &tie.input_scale));
    let entries = graph.initializers.iter().filter(|(name, _)| stored.contains(name));
    entries.map(|(name, stored)| (name.clone(), stored.tensor.clone())).collect()
}

pub fn generate(model: &Model, options: &Options) -> Result<Artifacts> {
    if let Some((model, loss)) = with_real_output(model, &options.loss) {
        let notice = format!("the output is quantized, so the loss reads its real values, '{}'", loss.on[0]);
        let mut artifacts = generate(&model, &Options { loss, ..options.clone() })?;
        artifacts.description.notices.push(notice);
        artifacts.description.scope = options.loss.scope();
        return Ok(artifacts);
    }
    let mut prepared = prepare(model, options)?;
    let teacher = use_float_model(&mut prepared, options).context("the float model")?;
    let Prepared { graph, mut checkpoint, mut description, capped } = prepared;
    let weight = options.distill_weight;
    let distillation = teacher.as_ref().map(|teacher| Distillation { teacher, weight, holds_unread_outputs: true });
    let other_outputs = graph.outputs.len() > 1;
    let WithLoss { mut graph, heads, held, last_quantizers } = add_loss(&graph, &options.loss, distillation.as_ref())?;
    let mut overrides = GradientOverrides::default();
    if !options.blocks_all_clamped_gradients {
        overrides.inward_quantizers = last_quantizers;
    }
    if !options.train_zeros {
        overrides.pruned_weights = pruned_weights(&description.parameters, &description.quantizers, &checkpoint);
    }
    if teacher.is_some() {
        // The two graphs then share one copy of its weights.
        let is_weight = |(name, stored): &(&String, &Stored)| {
            name.starts_with(PREFIX) && stored.tensor.dtype().is_float() && stored.tensor.len() > MOST_SETTINGS
        };
        checkpoint.extend(
            graph.initializers.iter().filter(is_weight).map(|(name, stored)| (name.clone(), stored.tensor.clone())),
        );
    }
    let distill_weight = teacher.as_ref().map(|_| weight).filter(|&weight| weight > 0.0);
    description.notices.extend(loss_notices(&heads, &options.loss, other_outputs, distill_weight));
    description.notices.extend(held.iter().filter_map(|Head { output, profile, .. }| {
        Some(format!("'{output}' has no labels, so it is held to what it was, by {}", profile.as_ref()?.meaning))
    }));
    let first_pruned = description.parameters.iter().find(|name| overrides.pruned_weights.contains(*name));
    description.notices.extend(first_pruned.map(|name| {
        let count = overrides.pruned_weights.len();
        format!("pruned weights keep their zeros: {count}, such as '{name}'; --train-zeros lets those train")
    }));
    description.data_inputs = graph.inputs.iter().map(|info| info.name.clone()).collect();
    if let Some(name) = checkpoint.keys().find(|name| graph.constant(name).is_none()) {
        bail!("the model's weight '{name}' has a name that training needs; rename it");
    }
    let extra_outputs = declare_outputs(&mut graph, &options.extra_outputs)?;

    graph.initializers.retain(|name, _| !checkpoint.contains_key(name));
    graph.inputs.extend(checkpoint.iter().map(|(name, tensor)| ValueInfo::fixed(name, tensor.dtype(), tensor.shape())));
    let mut eval = Graph { name: "eval".into(), ..expand_composites(&graph)? };

    let (forward, updated) =
        if options.trains_batch_norm { updating_statistics(&graph, &checkpoint)? } else { (eval.clone(), Vec::new()) };
    let mut forward = Graph { name: "training".into(), ..forward };
    forward.outputs.truncate(2);
    forward.outputs.extend(extra_outputs.into_iter().chain(updated));
    let (training, parameters) =
        differentiate(&forward, LOSS, &description.parameters, &description.data_inputs, &overrides)?;
    ensure!(!parameters.is_empty(), "nothing would train: the loss depends on no weight that is not frozen");

    let limit = |name: &String| if capped.contains(name) { checkpoint[name].to_f32()[0] } else { f32::MAX };
    let mut roles = HashMap::new();
    for Quantizer { scale, zero_point, spec, .. } in
        description.quantizers.iter().filter(|q| checkpoint.contains_key(&q.scale))
    {
        roles.extend([(scale, Role::Scale(limit(scale))), (zero_point, Role::ZeroPoint(spec.max - spec.min))]);
    }
    let updated: Vec<Parameter> = (parameters.iter())
        .map(|name| Parameter {
            name,
            shape: checkpoint[name].shape(),
            role: roles.get(name).copied().unwrap_or(Role::Weight),
        })
        .collect();
    let optimizer =
        optimizer_graph(&updated, &checkpoint.keys().map(String::as_str).collect::<Vec<_>>(), &options.optimizer)?;
    if options.loss.kind == LossKind::External && !heads.is_empty() {
        eval.outputs.drain(..2);
        eval.prune();
        eval.inputs.retain(|info| heads.iter().all(|head| head.expected.as_ref() != Some(&info.name)));
    }
    let description = Description {
        class_weights: options.loss.class_weights.clone(),
        loss: if heads.is_empty() { LossKind::Own } else { options.loss.kind },
        heads,
        optimizer: options.optimizer.kind,
        extra_outputs: options.extra_outputs.clone(),
        parameters,
        ..description
    };
    Ok(Artifacts { training, eval, optimizer, checkpoint, description })
}

/// `distill_weight` is there if a float model teaches.
fn loss_notices(
    heads: &[Head],
    loss: &LossOptions,
    has_several_outputs: bool,
    distill_weight: Option<f32>,
) -> Vec<String> {
    let mut notices = Vec::new();
    for Head { output, logits_of, profile, .. } in heads {
        if loss.kind.reads_labels() && loss.on.is_empty() && has_several_outputs {
            notices.push(format!("the labels are for the first output only, '{output}'; --loss-on chooses others"));
        }
        notices.extend(
            logits_of.iter().map(|kind| format!("'{output}' comes from a {kind}, so the loss reads its logits")),
        );
        if let Some(profile) = profile.as_ref().filter(|_| loss.kind == LossKind::Distill) {
            let padding =
                profile.mask.as_ref().map(|mask| format!(", where '{mask}' shows no padding")).unwrap_or_default();
            notices.push(format!(
                "'{output}' is distilled by {}{padding}; --distill chooses another way",
                profile.meaning
            ));
        } else if let Some(weight) = distill_weight {
            let way = match loss.kind {
                LossKind::CrossEntropy => "KL divergence",
                LossKind::BceWithLogits => "binary KL divergence",
                _ => "its difference from the float model's",
            };
            notices.push(format!("'{output}' is also distilled, by {way}, as {weight} of the loss"));
        }
    }
    notices
}

/// The expanded graph with BatchNormalization in training mode, and the values that follow its running statistics.
fn updating_statistics(graph: &Graph, checkpoint: &IndexMap<String, Tensor>) -> Result<(Graph, Vec<ValueInfo>)> {
    let (mut graph, mut statistics) = with_batch_statistics(graph)?;
    statistics.retain(|statistic| checkpoint.contains_key(&statistic.stored));
    let names: Vec<String> = statistics.iter().map(|statistic| next_name(&statistic.stored)).collect();
    free_names(&mut graph, &names)?;
    let (b, mut outputs) = (Builder::beside(&graph), Vec::new());
    for (Statistic { stored, measured, momentum }, name) in statistics.iter().zip(&names) {
        b.define(name, &b.add(&b.scaled(stored, *momentum), &b.scaled(measured, 1.0 - momentum)));
        outputs.push(ValueInfo::fixed(name, DType::Float32, checkpoint[stored].shape()));
    }
    graph.nodes.extend(b.take_nodes());
    graph.outputs.extend(outputs.clone());
    Ok((expand_composites(&graph)?, outputs))
}

/// Starts the masters from its weights, and returns it as a teacher if the loss needs one.
pub(crate) fn use_float_model(prepared: &mut Prepared, options: &Options) -> Result<Option<Teacher>> {
    let weight = options.distill_weight;
    ensure!((0.0..=1.0).contains(&weight), "its weight in the loss is {weight}, but must be from 0 to 1");
    let teaches = options.loss.kind == LossKind::Distill || weight > 0.0;
    ensure!(!teaches || options.loss.kind != LossKind::External, "an external loss takes no share of distillation");
    let Some(model) = &options.float_model else {
        ensure!(!teaches, "distillation needs it; name it with --float-model");
        return Ok(None);
    };
    let float = deployed_graph(model, &prepared.graph, &options.loss)?;
    let unmatched = start_from(&float, &prepared.description.quantizers, &mut prepared.checkpoint);
    prepared.description.notices.extend(unmatched.first().map(|name| {
        let count = unmatched.len();
        format!("weights that match none in the float model start from their integers: {count}, such as '{name}'")
    }));
    let facts = Facts::of(&prepared.graph)?;
    let teaches = teaches || has_unread_outputs(&Anatomy::new(&prepared.graph, &facts), &options.loss).unwrap_or(false);
    teaches.then(|| Teacher::attach(&mut prepared.graph, &float)).transpose()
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
