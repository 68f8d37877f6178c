//! Fits the ranges and the weights' levels of a QDQ model that was quantized elsewhere. Only
//! numbers that would train are changed, and export writes them, so the graph stays as it is.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_base::Monitor;
use qat_calibration::probe::Runner;
use qat_calibration::range::{Fit, Grid};
use qat_calibration::{ActivationRange, CalibrationContext, Updates};
use qat_data::Dataset;
use qat_graph::{Facts, Model, OPSET, Tensor, UseDef};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::export::export;
use qat_passes::pipeline::{self, Prepared};
use qat_passes::quantizers::{Origin, Quantizer};
use qat_runtime::Device;

use crate::clipping::ClippingCosts;
use crate::float_graph::FloatGraph;
use crate::judge::Judge;
use crate::linear::LinearLayer;
use crate::refine::observe_for_fitting;
use crate::round::{WeightStatistics, compensate_each, max_block_width};
use crate::weights::RoundedWeight;

/// A method that changes a model's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// Each activation gets the range that costs the results least.
    Ranges,
    /// Each weight gets the scales of least error, and is rounded with compensation.
    Rounding,
}

/// What the methods are fitted on, and where.
pub struct Requantizer<'a> {
    /// Says what trains, and so may change, and names any float model.
    pub training: &'a pipeline::Options,
    /// The samples to fit on. All of them are used.
    pub data: &'a Dataset,
    /// The device that runs the model.
    pub device: &'a Device,
    /// Takes the progress, and may cancel the work.
    pub monitor: &'a dyn Monitor,
}

impl Requantizer<'_> {
    /// Tries each method on top of those that were kept, and asks `keeps` about the model that it
    /// gives. It tries nothing without float weights, or under narrow activations.
    pub fn run(
        &self,
        model: &AnalyzedModel,
        mut keeps: impl FnMut(Method, &AnalyzedModel) -> Result<bool>,
    ) -> Result<()> {
        let prepared = model.with_float_masters(self.training)?;
        let mut tensors = prepared.checkpoint.clone();
        for (method, updates) in self.proposals(model.source(), &prepared)? {
            if updates.is_empty() {
                continue;
            }
            let mut changed = tensors.clone();
            changed.extend(updates);
            let candidate = export(model.source(), &prepared.description, &changed)?;
            if keeps(method, &model.with_source(candidate))? {
                tensors = changed;
            }
        }
        Ok(())
    }

    /// Measures the model without its rounding, and returns the new tensors of each method.
    fn proposals(&self, source: &Model, prepared: &Prepared) -> Result<Vec<(Method, Updates)>> {
        let weights = prepared.weights_between_levels();
        // Under narrow activations the weights must move far. A fitted start has a lower loss, but
        // DistilBERT with 4 bits then trains to a clearly lower accuracy than from its float weights.
        let mut quantizers = prepared.description.quantizers.iter();
        let is_narrow =
            quantizers.any(|own| own.origin == Origin::Activation && own.spec.is_narrow());
        if weights.is_empty() || is_narrow {
            return Ok(Vec::new());
        }
        let context = CalibrationContext {
            graph: &prepared.graph,
            description: &prepared.description,
            tensors: &prepared.checkpoint,
            data: self.data,
            batch_size: 1,
            device: self.device,
            monitor: self.monitor,
        };
        let unrounded = unrounded_model(source, &context);
        let working = unrounded.working()?;
        let facts = Facts::with_all_constants(working.graph)?;
        let float = FloatGraph::new(working.graph, working, &facts);
        let runner = Runner {
            graph: working.graph,
            facts: working.facts,
            data: self.data,
            device: self.device,
            monitor: self.monitor,
        };
        let results = working.results()?;
        let Some(judge) = Judge::new(runner, &results)? else {
            return Ok(Vec::new());
        };

        let mut of_ranges = start_clipping_costs(&float, context.activation_ranges());
        let mut of_weights = start_statistics(&float, &weights, runner.sample_count()?);
        observe_for_fitting(runner, &judge, &mut of_weights, &mut of_ranges)?;

        let range_updates = of_ranges.iter().filter_map(|(range, costs)| {
            let [low, high] = costs.best_limits(&range.grid)?;
            Some(range.updates(range.grid.covering(low, high), context.tensors))
        });
        let levels = rounding_updates(&context, &weights, of_weights, runner)?;
        Ok(vec![
            (Method::Ranges, range_updates.flatten().collect()),
            (Method::Rounding, levels),
        ])
    }
}

/// Returns the float model within a QDQ model. Activations are still clamped, as a quantizer may
/// stand for a Relu.
fn unrounded_model(source: &Model, context: &CalibrationContext) -> AnalyzedModel {
    let mut opsets = source.opsets.clone();
    opsets.retain(|(domain, _)| !["", "ai.onnx"].contains(&domain.as_str()));
    opsets.push((String::new(), OPSET));
    AnalyzedModel::from(Model {
        ir_version: source.ir_version,
        opsets,
        graph: context.float_graph(),
        ..Model::default()
    })
}

/// Starts the clipping costs of each activation's range, unless no layer follows it.
fn start_clipping_costs<'a>(
    float: &FloatGraph,
    ranges: Vec<ActivationRange<'a>>,
) -> Vec<(ActivationRange<'a>, ClippingCosts)> {
    let with_costs = |range: ActivationRange<'a>| {
        // Only the gradient behind the quantizer says what its rounding costs.
        let name = range.quantizers[0].output.as_str();
        let may_fit = !range.is_last && range.grid.spec.dtype.is_integer();
        let costs = ClippingCosts::new(name, range.limits, float.trusts_gradients(name));
        (may_fit && float.is_activation(name)).then_some((range, costs))
    };
    ranges.into_iter().filter_map(with_costs).collect()
}

/// Starts the statistics of each layer that has one of these weights, for so many samples.
fn start_statistics<'a>(
    float: &FloatGraph<'a>,
    weights: &HashMap<&str, &Quantizer>,
    samples: usize,
) -> Vec<WeightStatistics<'a>> {
    let nodes = float.graph.nodes.iter();
    let mut layers = Vec::from_iter(nodes.filter_map(|node| LinearLayer::of(float, node)));
    layers.retain(|layer| weights.contains_key(layer.weight_name()));
    let max_width = max_block_width(&layers);
    let start =
        |layer: LinearLayer<'a>| WeightStatistics::of_layer(layer, layer.node, samples, max_width);
    layers.into_iter().map(start).collect()
}

/// Returns new scales for these weights, and compensated values and biases for those that have
/// statistics.
fn rounding_updates(
    context: &CalibrationContext,
    weights: &HashMap<&str, &Quantizer>,
    statistics: Vec<WeightStatistics>,
    runner: Runner,
) -> Result<Updates> {
    // The rows that most texts use, such as that of the first token, may hold a table's greatest
    // values. Clipping those for the sake of all other rows costs more than 8-bit rounding does.
    let use_def = UseDef::new(context.graph);
    let is_fine_table = |own: &Quantizer| {
        let mut readers = use_def.readers(&own.output).iter();
        let is_looked_up = readers.any(|&(node, index)| node.is("Gather") && index == 0);
        is_looked_up && own.spec.axis.is_none() && !own.spec.is_narrow()
    };
    let refitted = weights.values().filter(|own| !is_fine_table(own));
    let scales: HashSet<&String> = refitted.map(|own| &own.scale).collect();
    let mut updates = context.refit_weights();
    updates.retain(|(name, _)| scales.contains(name));
    let mut tensors = context.tensors.clone();
    tensors.extend(updates.iter().cloned());

    let parameters: HashSet<&String> = context.description.parameters.iter().collect();
    let rounded = compensate_each(statistics, runner, |name, compensator| {
        let weight = &tensors[name];
        let rounded = compensator.round(weight, &at_nearest_levels(weights[name], &tensors));
        let mut own = vec![(name.to_owned(), rounded.values(weight))];
        if let Some(correction) = rounded.correction
            && parameters.contains(&correction.bias)
        {
            let bias = correction.applied_to(&tensors[&correction.bias]);
            own.push((correction.bias, bias));
        }
        own
    })?;
    updates.extend(rounded);
    Ok(updates)
}

/// Describes a weight whose elements each take the nearest level of its quantizer.
fn at_nearest_levels(quantizer: &Quantizer, tensors: &IndexMap<String, Tensor>) -> RoundedWeight {
    let scales = tensors[&quantizer.scale].to_f32();
    let zero_points = tensors[&quantizer.zero_point].to_f32();
    let fit = |(&scale, &zero_point)| Fit { scale, zero_point };
    RoundedWeight {
        grid: Grid {
            spec: quantizer.spec,
            zero_point: None,
        },
        fits: scales.iter().zip(zero_points.iter()).map(fit).collect(),
        levels: None,
        correction: None,
    }
}
