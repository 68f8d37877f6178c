//! Builds the training artifacts: adds the loss, then the gradients, then the optimizer.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_graph::{Builder, DType, Facts, Graph, Tensor, ValueInfo};

use super::description::Description;
use super::notices::{LossSetting, held_notice, pruning_notice};
use super::options::Options;
use super::prepare::Prepared;
use super::real_output::LossSubject;
use super::teacher::use_float_model;
use crate::analysis::AnalyzedModel;
use crate::backward::{GradientOverrides, differentiate};
use crate::batch_norm::{Statistic, with_batch_statistics};
use crate::expand::expand_composites;
use crate::float_model::PREFIX;
use crate::graph_analysis::GraphAnalysis;
use crate::loss::{Distillation, Head, LOSS, LossKind, WithLoss, add_loss};
use crate::optimizer::{OptimizerOptions, Parameter, ParameterRole, next_name, optimizer_graph};
use crate::packed::FrozenWeight;
use crate::parameters::pruned_weights;
use crate::rewrite::free_names;

/// A float constant of at most this length may be a setting, such as the scales of a Resize, which
/// the planner must see.
const MAX_SETTING_LENGTH: usize = 64;

/// How many outputs the loss puts before the model's: `loss` and `loss_terms`.
const LOSS_OUTPUTS: usize = 2;

/// The tensors that the graphs take as inputs besides the data, by name.
type Checkpoint = IndexMap<String, Tensor>;

/// Everything that training needs.
pub struct Artifacts {
    /// The graph that computes the loss and the gradient of each parameter.
    pub training: Graph,
    /// The graph that computes the loss and the model's outputs.
    pub eval: Graph,
    /// The graph that computes the parameters' next values from their gradients.
    pub optimizer: Graph,
    /// The tensors that those graphs take as inputs, with their first values.
    pub checkpoint: IndexMap<String, Tensor>,
    /// What the passes found and decided.
    pub description: Description,
}

impl AnalyzedModel {
    /// Builds the training, eval and optimizer graphs, and their first checkpoint.
    pub fn generate(&self, options: &Options) -> Result<Artifacts> {
        let LossSubject {
            model,
            loss,
            real_output,
        } = LossSubject::new(self, &options.loss);
        let mut artifacts = generate_artifacts(
            &model,
            &Options {
                loss,
                ..options.clone()
            },
        )?;
        if let Some(name) = real_output {
            let description = &mut artifacts.description;
            description.notices.push(format!(
                "the output is quantized, so the loss reads its real values, '{name}'"
            ));
            // The scope is later applied to the source, which lacks the added output.
            description.scope = options.loss.scope();
        }
        Ok(artifacts)
    }
}

/// Builds the artifacts of a model whose loss reads real numbers.
fn generate_artifacts(model: &AnalyzedModel, options: &Options) -> Result<Artifacts> {
    let mut prepared = model.prepare(options)?;
    let WithLoss {
        mut graph,
        heads,
        last_quantizers,
        ..
    } = add_training_loss(&mut prepared, options)?;
    let Prepared {
        checkpoint,
        mut description,
        capped_scales,
        packed,
        ..
    } = prepared;

    let mut overrides = GradientOverrides::default();
    if !options.blocks_all_clamped_gradients {
        overrides.inward_quantizers = last_quantizers;
    }
    if !options.train_zeros {
        overrides.pruned_weights = pruned_weights(
            &description.parameters,
            &description.quantizers,
            &checkpoint,
        );
    }
    description.notices.extend(pruning_notice(
        &description.parameters,
        &overrides.pruned_weights,
    ));
    description.data_inputs = graph.inputs.iter().map(|info| info.name.clone()).collect();

    if let Some(name) = checkpoint
        .keys()
        .find(|name| graph.constant(name).is_none())
    {
        bail!("the model's weight '{name}' has a name that training needs; rename it");
    }
    let extra_outputs = declare_outputs(&mut graph, &options.extra_outputs)?;
    take_checkpoint_as_inputs(&mut graph, &checkpoint);
    let mut eval = Graph {
        name: "eval".into(),
        ..expand_composites(&graph)?
    };

    let (mut forward, next_statistics) = if options.trains_batch_norm {
        updating_statistics(&graph, &checkpoint)?
    } else {
        (eval.clone(), Vec::new())
    };
    forward.name = "training".into();
    forward.outputs.truncate(LOSS_OUTPUTS);
    forward
        .outputs
        .extend(extra_outputs.into_iter().chain(next_statistics));
    let (training, parameters) = differentiate(
        &forward,
        LOSS,
        &description.parameters,
        &description.data_inputs,
        &overrides,
    )?;
    ensure!(
        !parameters.is_empty(),
        "nothing would train: the loss depends on no weight that is not frozen"
    );
    description.parameters = parameters;

    let optimizer = build_optimizer(
        &description,
        &checkpoint,
        &capped_scales,
        &packed,
        &options.optimizer,
    )?;
    if options.loss.kind == LossKind::External && !heads.is_empty() {
        remove_loss(&mut eval, &heads);
    }
    let description = Description {
        class_weights: options.loss.class_weights.clone(),
        loss: if heads.is_empty() {
            LossKind::Own
        } else {
            options.loss.kind
        },
        heads,
        optimizer: options.optimizer.kind,
        extra_outputs: options.extra_outputs.clone(),
        ..description
    };
    Ok(Artifacts {
        training,
        eval,
        optimizer,
        checkpoint,
        description,
    })
}

/// Returns the prepared graph with its loss. Any teacher's weights join the checkpoint, and what
/// the user should know joins the notices.
fn add_training_loss(prepared: &mut Prepared, options: &Options) -> Result<WithLoss> {
    let teacher = use_float_model(prepared, options).context("the float model")?;
    if teacher.is_some() {
        prepared.facts = Facts::of(&prepared.graph)?;
    }
    let weight = options.distill_weight;
    let distillation = teacher.as_ref().map(|teacher| Distillation {
        teacher,
        weight,
        holds_unread_outputs: true,
    });
    let with_loss = add_loss(
        &GraphAnalysis::new(&prepared.graph, &prepared.facts),
        &options.loss,
        distillation.as_ref(),
    )?;
    if teacher.is_some() {
        add_teacher_weights(&with_loss.graph, &mut prepared.checkpoint);
    }

    let setting = LossSetting {
        options: &options.loss,
        output_count: prepared.graph.outputs.len(),
        distill_weight: if teacher.is_some() { weight } else { 0.0 },
    };
    let notices = &mut prepared.description.notices;
    notices.extend(
        with_loss
            .heads
            .iter()
            .flat_map(|head| setting.notices(head)),
    );
    notices.extend(with_loss.held.iter().filter_map(held_notice));
    Ok(with_loss)
}

/// Puts the teacher's weights in the checkpoint, so that the training and eval graphs share one
/// copy of them.
fn add_teacher_weights(graph: &Graph, checkpoint: &mut Checkpoint) {
    for (name, stored) in &graph.initializers {
        let tensor = &stored.tensor;
        if name.starts_with(PREFIX)
            && tensor.dtype().is_float()
            && tensor.len() > MAX_SETTING_LENGTH
        {
            checkpoint.insert(name.clone(), tensor.clone());
        }
    }
}

/// Adds the extra outputs and returns them. Every output takes the type that it really has, as
/// ONNX's checker demands.
fn declare_outputs(graph: &mut Graph, extra: &[String]) -> Result<Vec<ValueInfo>> {
    let facts = Facts::of(graph)?;
    let mut added: Vec<ValueInfo> = Vec::new();
    for name in extra {
        if graph.output_names()[..LOSS_OUTPUTS].contains(&name.as_str()) {
            continue;
        }
        let fact = facts
            .get(name)
            .with_context(|| format!("the fused model has no value named '{name}' to return"))?;
        added.retain(|info| info.name != *name);
        added.push(fact.to_info(name));
    }
    for info in &added {
        if !graph.output_names().contains(&info.name.as_str()) {
            graph.outputs.push(info.clone());
        }
    }
    for info in &mut graph.outputs {
        *info = facts[&info.name].to_info(&info.name);
    }
    Ok(added)
}

/// Turns the initializers that the checkpoint holds into inputs.
fn take_checkpoint_as_inputs(graph: &mut Graph, checkpoint: &Checkpoint) {
    graph
        .initializers
        .retain(|name, _| !checkpoint.contains_key(name));
    for (name, tensor) in checkpoint {
        graph
            .inputs
            .push(ValueInfo::fixed(name, tensor.dtype(), tensor.shape()));
    }
}

/// Returns the expanded graph with BatchNormalization in training mode, and the outputs that hold
/// the next values of its running statistics.
fn updating_statistics(graph: &Graph, checkpoint: &Checkpoint) -> Result<(Graph, Vec<ValueInfo>)> {
    let (mut graph, mut statistics) = with_batch_statistics(graph)?;
    statistics.retain(|statistic| checkpoint.contains_key(&statistic.stored));
    let names: Vec<String> = statistics
        .iter()
        .map(|statistic| next_name(&statistic.stored))
        .collect();
    free_names(&mut graph, &names)?;
    let b = Builder::beside(&graph);
    let mut outputs = Vec::new();
    for (
        Statistic {
            stored,
            measured,
            momentum,
        },
        name,
    ) in statistics.iter().zip(&names)
    {
        b.define(
            name,
            &b.add(
                &b.scaled(stored, *momentum),
                &b.scaled(measured, 1.0 - momentum),
            ),
        );
        outputs.push(ValueInfo::fixed(
            name,
            DType::Float32,
            checkpoint[stored].shape(),
        ));
    }
    graph.nodes.extend(b.take_nodes());
    graph.outputs.extend(outputs.clone());
    Ok((expand_composites(&graph)?, outputs))
}

/// Builds the optimizer graph, in which scales and zero points have rules of their own.
fn build_optimizer(
    description: &Description,
    checkpoint: &Checkpoint,
    capped_scales: &HashSet<String>,
    packed: &[FrozenWeight],
    options: &OptimizerOptions,
) -> Result<Graph> {
    let mut roles = HashMap::new();
    for quantizer in &description.quantizers {
        let Some(scale) = checkpoint.get(&quantizer.scale) else {
            continue;
        };
        let limit = if capped_scales.contains(&quantizer.scale) {
            scale.to_f32()[0]
        } else {
            f32::MAX
        };
        roles.insert(&quantizer.scale, ParameterRole::Scale(limit));
        roles.insert(
            &quantizer.zero_point,
            ParameterRole::ZeroPoint(quantizer.spec.max - quantizer.spec.min),
        );
    }
    roles.extend(
        packed
            .iter()
            .map(|weight| (&weight.scales, ParameterRole::SignedScale)),
    );
    let mut parameters = Vec::new();
    for name in &description.parameters {
        let role = roles.get(name).copied().unwrap_or(ParameterRole::Weight);
        parameters.push(Parameter {
            name,
            shape: checkpoint[name].shape(),
            role,
        });
    }
    let taken_names: Vec<&str> = checkpoint.keys().map(String::as_str).collect();
    optimizer_graph(&parameters, &taken_names, options)
}

/// Takes the loss out of the eval graph, with its inputs. An external loss only stands for the
/// gradients that the caller gives, so its value means nothing.
fn remove_loss(eval: &mut Graph, heads: &[Head]) {
    eval.outputs.drain(..LOSS_OUTPUTS);
    eval.prune();
    eval.inputs.retain(|info| {
        heads
            .iter()
            .all(|head| head.expected.as_ref() != Some(&info.name))
    });
}
