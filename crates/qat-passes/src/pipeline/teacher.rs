//! Brings the float model in: as the start of the master weights, and as a teacher.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use qat_graph::{Graph, UseDef};

use super::options::Options;
use super::prepare::Prepared;
use crate::analysis::AnalyzedModel;
use crate::float_model::{Teacher, start_from};
use crate::graph_analysis::GraphAnalysis;
use crate::loss::{LossKind, LossOptions, has_unread_outputs};

/// Returns the float model in inference mode, and in the scope that matches the quantized graph's.
pub fn matching_float_model(
    float: &AnalyzedModel,
    quantized: &Graph,
    loss: &LossOptions,
) -> AnalyzedModel {
    let use_def = UseDef::new(quantized);
    let is_in_float_model =
        |name: &str| float.source().graph.defined_names().any(|own| own == name);
    let mut scope = loss.scope();
    for end in &mut scope.ends {
        // The float model lacks a quantizer's output, but has its input.
        if !is_in_float_model(end) {
            let (unquantized, _) = use_def.trace_back(end, |node| node.is("qat.FakeQuant"));
            *end = unquantized.to_owned();
        }
    }
    scope
        .fixed_inputs
        .retain(|(name, _)| is_in_float_model(name));
    float.with_scope(&scope).in_inference_mode().clone()
}

impl Prepared {
    /// Returns the scales of the weights that are not the float model's at their nearest levels, as
    /// after compensated rounding or earlier training.
    ///
    /// Such a weight starts exactly on its levels, where a scale's gradient is only noise. A scale
    /// that wandered would round the weight anew, and undo the care that chose its levels.
    pub fn scales_of_fitted_weights(
        &self,
        float: &AnalyzedModel,
        loss: &LossOptions,
    ) -> Result<HashSet<String>> {
        let float = matching_float_model(float, &self.graph, loss);
        let quantizers = &self.description.quantizers;
        let unmatched = start_from(
            &float.fused()?.graph,
            quantizers,
            &mut self.checkpoint.clone(),
        );
        let unmatched: HashSet<String> = unmatched.into_iter().collect();
        let of_unmatched = quantizers
            .iter()
            .filter(|quantizer| unmatched.contains(&quantizer.tensor));
        Ok(of_unmatched
            .map(|quantizer| quantizer.scale.clone())
            .collect())
    }
}

/// Starts the master weights from the float model's. If the loss needs a teacher, it also adds the
/// float model to the prepared graph, whose facts are then out of date.
pub fn use_float_model(prepared: &mut Prepared, options: &Options) -> Result<Option<Teacher>> {
    let weight = options.distill_weight;
    ensure!(
        (0.0..=1.0).contains(&weight),
        "its weight in the loss is {weight}, but must be from 0 to 1"
    );
    let distills = options.loss.kind == LossKind::Distill || weight > 0.0;
    ensure!(
        !distills || options.loss.kind != LossKind::External,
        "an external loss takes no share of distillation"
    );
    let Some(float) = &options.float_model else {
        ensure!(
            !distills,
            "distillation needs it; name it with `float_model`"
        );
        return Ok(None);
    };
    let float = matching_float_model(float, &prepared.graph, &options.loss);
    let float_graph = &float.fused()?.graph;

    let unmatched = start_from(
        float_graph,
        &prepared.description.quantizers,
        &mut prepared.checkpoint,
    );
    if let Some(first) = unmatched.first()
        && !options.is_from_float_model
    {
        prepared.description.notices.push(format!(
            "weights that match none in the float model start from their integers: {}, \
             such as '{first}'; that is as it should be after compensated rounding",
            unmatched.len()
        ));
    }

    let holds_outputs = || {
        let analysis = GraphAnalysis::new(&prepared.graph, &prepared.facts);
        has_unread_outputs(&analysis, &options.loss).unwrap_or(false)
    };
    if !distills && !holds_outputs() {
        return Ok(None);
    }
    Teacher::attach(&mut prepared.graph, &float.working()?).map(Some)
}
