//! Decides what trains: ties the scales, tells weights from other constants, and makes the first
//! checkpoint.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use qat_graph::{DType, Facts, Graph, Tensor};

use super::description::{Description, REVISION};
use super::options::Options;
use super::packed::{frozen_levels_notice, with_trainable_levels};
use crate::analysis::AnalyzedModel;
use crate::graph_analysis::GraphAnalysis;
use crate::integer_forms::integer_product_notice;
use crate::normalize::Unsupported;
use crate::packed::{FrozenWeight, frozen_weights};
use crate::parameters::{Selection, Usage, classify};
use crate::quantizers::{
    Fused, Limits, Origin, Quantizer, Tied, free_zero_points, keep_reduced_range,
    learn_zero_points, scale_names, tie_scales,
};

/// The fused model, and what in it would train. It has no loss yet.
pub struct Prepared {
    /// The graph with FakeQuant nodes and tied scales.
    pub graph: Graph,
    /// The tensors that training takes as inputs, with their first values.
    pub checkpoint: IndexMap<String, Tensor>,
    /// What has been decided so far. The loss and the optimizer are still the defaults.
    pub description: Description,
    /// The weights that stay packed, with their levels frozen.
    pub packed: Vec<FrozenWeight>,
    /// The types and shapes of the graph's values.
    pub(super) facts: Facts,
    /// The scales that must not grow.
    pub(super) capped_scales: HashSet<String>,
}

impl AnalyzedModel {
    /// Decides what in the model would train. It ignores the float model and the optimizer.
    ///
    /// Fails with [`Unsupported`] if some nodes cannot be run or trained through.
    pub fn prepare(&self, options: &Options) -> Result<Prepared> {
        let selection = Selection::new(&options.train, &options.freeze);
        let scoped = with_trainable_levels(&self.with_scope(&options.loss.scope()), &selection);
        let model = scoped.in_inference_mode();
        ensure_trainable(model)?;
        let normalized = model.normalized()?;
        let fused = model.fused()?;
        let reduced = keep_reduced_range(fused);
        let mut tied = tie(
            model,
            reduced.as_ref().unwrap_or(fused),
            &selection,
            options,
        )?;

        let mut facts = Facts::of(&tied.graph)?;
        let packed = frozen_weights(&tied.graph);
        let mut scales: Vec<&str> = scale_names(&model.with_zero_points()?.graph).collect();
        // The levels are listed too, so that `freeze` can name them.
        scales.extend(
            packed
                .iter()
                .flat_map(|weight| [&*weight.scales, &*weight.levels]),
        );
        let is_scale: HashSet<&str> = scales.iter().copied().collect();
        let mut constants = classify(
            &GraphAnalysis::new(&tied.graph, &facts),
            &normalized.hoisted,
            &options.loss.on,
        );
        constants.retain(|(name, _)| !is_scale.contains(name.as_str()));
        let (unwritable, constants): (Vec<_>, Vec<_>) = constants
            .into_iter()
            .partition(|(name, _)| normalized.unwritable.contains(name));

        ensure!(
            options.learn_scales || !options.learn_zero_points,
            "zero points train only with their scales; add `learn_scales`"
        );
        let mut zero_points = Vec::new();
        if options.learn_zero_points {
            zero_points = learn_zero_points(&mut tied)?;
            facts = Facts::of(&tied.graph)?;
        }
        let weights = selection.apply(&constants, &scales)?;

        let mut notices = normalized.notices.clone();
        notices.extend(untrainable_weight_notices(&unwritable, fused));
        notices.extend(integer_product_notice(&tied.graph));
        notices.extend(frozen_levels_notice(&packed, &selection, options));
        if tied.quantizers.is_empty() && packed.is_empty() {
            notices.push("the model has no quantizers, so it trains in float".into());
        }
        if scoped.has_training_mode() {
            notices.push(
                "layers that were exported in training mode train and export in inference mode"
                    .into(),
            );
        }
        if reduced.is_some() {
            notices.push(
                "the int8 weights lie within -64 to 64, and stay so, as x86 CPUs without VNNI need"
                    .into(),
            );
        }

        let packed_scales = (packed.iter().map(|weight| weight.scales.clone()))
            .filter(|scales| options.learn_scales && !selection.is_frozen(scales))
            .filter(|scales| !normalized.unwritable.contains(scales))
            .collect();
        let description = Description {
            revision: REVISION,
            data_inputs: tied
                .graph
                .inputs
                .iter()
                .map(|info| info.name.clone())
                .collect(),
            parameters: [weights, tied.learned, zero_points, packed_scales].concat(),
            quantizers: tied.quantizers,
            ties: tied.ties,
            reduced_range: reduced.is_some(),
            scope: options.loss.scope(),
            notices,
            ..Description::default()
        };
        let checkpoint = initial_checkpoint(&tied.graph, &constants, &packed, &description);
        Ok(Prepared {
            graph: tied.graph,
            checkpoint,
            description,
            packed,
            facts,
            capped_scales: tied.capped,
        })
    }
}

/// Refuses a model that is quantized in a way that training cannot follow.
fn ensure_trainable(model: &AnalyzedModel) -> Result<()> {
    refuse(
        &model.with_zero_points()?.without_value,
        "training needs scales and zero points that are constants, or those of dynamic quantization",
    )?;
    refuse(
        &model.fused()?.integer_paths,
        "no gradient can cross that; put a DequantizeLinear before it and a QuantizeLinear after",
    )?;
    Ok(())
}

/// Fails with this advice if any nodes are listed.
fn refuse(nodes: &[String], advice: &str) -> Result<(), Unsupported> {
    if nodes.is_empty() {
        Ok(())
    } else {
        Err(Unsupported {
            nodes: nodes.to_vec(),
            advice: advice.into(),
        })
    }
}

/// Ties the scales that must stay related, and chooses those that are learned. `fused` is the
/// model's fused graph, or that with a reduced range.
fn tie(
    model: &AnalyzedModel,
    fused: &Fused,
    selection: &Selection,
    options: &Options,
) -> Result<Tied> {
    let normalized = model.normalized()?;
    let resolved = model.with_zero_points()?;
    let of_fixed_values = if options.learn_scales {
        scales_of_fixed_values(model)?
    } else {
        Vec::new()
    };
    let fixed = resolved
        .fixed_scales
        .iter()
        .chain(&normalized.unwritable)
        .chain(&of_fixed_values);
    let limits = Limits {
        fixed: fixed.map(String::as_str).collect(),
        source_names: &normalized.source_names,
    };
    let is_learned = |scale: &str| {
        options.learn_scales && !selection.is_frozen(scale) && !options.fixed_scales.contains(scale)
    };
    let mut tied = tie_scales(fused, &resolved.graph, &limits, is_learned)?;
    tied.ties.zero_points = free_zero_points(
        &tied,
        &normalized.graph,
        &resolved.graph,
        &normalized.unwritable,
    );
    Ok(tied)
}

/// Lists the scales of quantized scalars, masks and tables, and those inside the model's own loss.
/// Learning one would change a constant that must not train, or the loss itself.
fn scales_of_fixed_values(model: &AnalyzedModel) -> Result<Vec<String>> {
    let working = model.working()?;
    let analysis = working.graph_analysis();
    let loss_on = &working.scope.ends;
    let usages: HashMap<String, Usage> = classify(&analysis, &working.normalized.hoisted, loss_on)
        .into_iter()
        .collect();
    let own_loss = analysis.own_loss(loss_on);
    let is_fixed = |quantizer: &&Quantizer| {
        let is_table = quantizer.spec.dtype != DType::Int32
            && usages.get(&quantizer.tensor) == Some(&Usage::Fixed);
        is_table || own_loss.contains(quantizer.output.as_str())
    };
    let quantizers = model.fused()?.quantizers.iter();
    Ok(quantizers
        .filter(is_fixed)
        .map(|quantizer| quantizer.scale.clone())
        .collect())
}

/// Tells of the weights that cannot train. `unwritable` holds the constants that export could not
/// find in the source.
fn untrainable_weight_notices(unwritable: &[(String, Usage)], fused: &Fused) -> Vec<String> {
    let mut notices = Vec::new();
    if let Some((name, _)) = unwritable.iter().find(|(_, usage)| *usage == Usage::Weight) {
        notices.push(format!(
            "weights inside a function, such as '{name}', cannot be exported and do not train"
        ));
    }
    if let Some(name) = fused.without_master.first() {
        notices.push(format!(
            "integer weights such as '{name}' do not train, as they are reworked before their \
             DequantizeLinear"
        ));
    }
    notices
}

/// Collects the tensors that training takes as inputs, in the graph's order. Plain scalars stay in
/// the graph, where the planner can see their values.
fn initial_checkpoint(
    graph: &Graph,
    constants: &[(String, Usage)],
    packed: &[FrozenWeight],
    description: &Description,
) -> IndexMap<String, Tensor> {
    let norms = graph
        .nodes
        .iter()
        .filter(|node| node.is("BatchNormalization"));
    let statistics: HashSet<&str> = norms
        .flat_map(|node| node.inputs.iter().skip(3))
        .map(String::as_str)
        .collect();
    let is_plain_scalar = |name: &str| {
        graph.constant(name).is_some_and(|tensor| tensor.len() <= 1) && !statistics.contains(name)
    };

    let mut kept: HashSet<&String> = description.parameters.iter().collect();
    for (name, usage) in constants {
        if *usage == Usage::Weight || !is_plain_scalar(name) {
            kept.insert(name);
        }
    }
    for quantizer in &description.quantizers {
        kept.extend([&quantizer.scale, &quantizer.zero_point]);
        if quantizer.origin == Origin::IntegerWeight {
            kept.insert(&quantizer.tensor);
        }
    }
    for weight in packed {
        kept.extend([&weight.levels, &weight.scales]);
        kept.extend(&weight.zero_points);
    }
    kept.extend(description.ties.biases.iter().map(|tie| &tie.input_scale));

    let entries = graph
        .initializers
        .iter()
        .filter(|(name, _)| kept.contains(name));
    entries
        .map(|(name, stored)| (name.clone(), stored.tensor.clone()))
        .collect()
}
