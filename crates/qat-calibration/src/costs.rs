//! Estimates what each layer's quantizers do to the outputs of a model in training, and what other
//! types would do.
//!
//! The float weights are not at hand: a master weight may lie on its levels, or have been trained
//! to suit them. So a weight's cost is the [effect](crate::effects) of noise as large as that of
//! rounding, which is uniform within a step.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_base::Stage;
use qat_graph::operators::moves_elements;
use qat_graph::{DType, Facts, Graph, Node, Tensor, UseDef};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::float_model::PREFIX;
use qat_passes::graph_analysis::GraphAnalysis;
use qat_passes::loss::{LOSS, LOSS_TERMS};
use qat_targets::layers::is_layer;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::context::{CalibrationContext, StoredQuantizer};
use crate::effects::{Change, effects};
use crate::probe::{Progress, Runner};
use crate::range::Fit;
use crate::reference::Reference;
use crate::widths::{LayerWidths, Width, weight_bytes};

/// What the quantizers of a model cost.
#[derive(Default)]
pub struct LayerCosts {
    /// Each layer. One with no quantized weight of its own has a single width, of no bytes.
    pub layers: Vec<LayerWidths>,
    /// The effects of the quantizers that no layer reads, such as those on a residual sum.
    pub other_error: f64,
}

/// Lists the quantized layers and lookups in the model's scope, each with the outputs of the
/// quantizers on its input and on its weight. Their names are those that the option `layer`
/// matches.
pub fn layers_of(model: &AnalyzedModel) -> Result<IndexMap<String, Vec<String>>> {
    let working = model.working()?;
    let use_def = UseDef::new(working.graph);
    let source = UseDef::new(&model.source().graph);
    let quantizer_of = |name| {
        let (origin, _) = use_def.trace_back(name, moves_elements);
        use_def
            .producer(origin)
            .filter(|node| node.is("qat.FakeQuant"))
    };
    let mut layers = IndexMap::new();
    for node in &working.graph.nodes {
        let quantizers: Vec<&Node> = if is_layer(node) {
            let operands = node.inputs.iter().take(2);
            operands.filter_map(|name| quantizer_of(name)).collect()
        } else if node.is("Gather") {
            let is_table =
                |quantizer: &&Node| working.graph.constant(&quantizer.inputs[0]).is_some();
            quantizer_of(&node.inputs[0])
                .filter(is_table)
                .into_iter()
                .collect()
        } else {
            continue;
        };
        let mut output = working.source_name(&node.outputs[0]);
        let mut name = &node.name;
        // Where the source looks up integers and then dequantizes them, fusing has written a new
        // Gather. An Identity gives its result the name that the DequantizeLinear's had.
        if let [(copy, _)] = use_def.readers(&node.outputs[0])
            && node.is("Gather")
            && source.producer(output).is_none()
        {
            output = working.source_name(&copy.outputs[0]);
            let is_after_lookup = |own: &Node| own.is_any(&["DequantizeLinear", "Sum"]);
            let lookup = source.producer(source.trace_back(output, is_after_lookup).0);
            name = lookup.map_or(name, |lookup| &lookup.name);
        }
        let name = if name.is_empty() { output } else { name };
        if !quantizers.is_empty() {
            let outputs = quantizers.iter().map(|node| node.outputs[0].clone());
            layers.insert(name.to_owned(), outputs.collect());
        }
    }
    Ok(layers)
}

impl<'a> CalibrationContext<'a> {
    /// Estimates each layer's cost, from one backward pass over the data. `layers` is the result of
    /// [`layers_of`].
    pub fn layer_costs(&self, layers: &IndexMap<String, Vec<String>>) -> Result<LayerCosts> {
        let quantizers = self.stored_quantizers();
        let effects = self.quantizer_effects(&quantizers)?;
        let by_output: HashMap<&String, (&StoredQuantizer, f64)> = effects
            .iter()
            .map(|&(stored, effect)| (&stored.quantizer.output, (stored, effect)))
            .collect();
        let mut reader_counts: HashMap<&String, usize> = HashMap::new();
        for name in layers.values().flatten() {
            *reader_counts.entry(name).or_default() += 1;
        }

        let mut costs = LayerCosts::default();
        let mut counted_weights = HashSet::new();
        for (layer, names) in layers {
            let mut own = LayerWidths {
                layer: layer.clone(),
                widths: vec![Width {
                    dtype: DType::Float32,
                    bytes: 0,
                    error: 0.0,
                }],
                chosen: 0,
                input_error: 0.0,
            };
            for name in names {
                let Some(&(stored, effect)) = by_output.get(name) else {
                    continue;
                };
                match self.tensors.get(stored.input) {
                    None => own.input_error += effect / reader_counts[name] as f64,
                    // A weight that layers share is listed with the first.
                    Some(weight) if counted_weights.insert(stored.input) => {
                        (own.widths, own.chosen) = self.widths(stored, weight, effect);
                    }
                    Some(_) => {}
                }
            }
            costs.layers.push(own);
        }
        costs.other_error = effects
            .iter()
            .filter(|(stored, _)| !reader_counts.contains_key(&stored.quantizer.output))
            .map(|(_, effect)| effect)
            .sum();
        Ok(costs)
    }

    /// Returns the effect of each quantizer on a weight, and of each on an activation that has one
    /// scale.
    fn quantizer_effects<'s>(
        &self,
        quantizers: &'s [StoredQuantizer<'a>],
    ) -> Result<Vec<(&'s StoredQuantizer<'a>, f64)>> {
        let graph = self.model_alone(self.without_rounding(quantizers));
        let facts = Facts::of(&graph)?;
        let results = GraphAnalysis::new(&graph, &facts).results(&graph.output_names());
        if results.is_empty() {
            return Ok(Vec::new());
        }
        let runner = Runner {
            graph: &graph,
            facts: &facts,
            data: self.data,
            device: self.device,
            monitor: self.monitor,
        };
        let projection =
            Reference::new(runner, &results, Stage::MeasuringErrors)?.projection(None)?;

        let use_def = UseDef::new(&graph);
        let measured: Vec<(&StoredQuantizer, &Node)> = quantizers
            .iter()
            .filter(|stored| self.tensors.contains_key(stored.input) || stored.scales.len() == 1)
            .filter_map(|stored| Some((stored, use_def.producer(&stored.quantizer.output)?)))
            .collect();
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let changes = measured
            .iter()
            .map(|&(stored, node)| match self.tensors.get(stored.input) {
                // The node is the Identity that has taken the quantizer's place.
                Some(weight) => Change::Constant {
                    node,
                    index: 0,
                    values: with_rounding_noise(stored, weight, &mut random),
                    offset: None,
                },
                None => Change::Rounding {
                    value: &node.outputs[0],
                    spec: stored.quantizer.spec,
                    fit: Fit {
                        scale: stored.scales[0],
                        zero_point: stored.zero_points[0],
                    },
                },
            });
        let progress = Progress::new(self.monitor, Stage::MeasuringErrors, 1);
        let found = effects(runner, &projection, changes, &progress)?;
        Ok(measured
            .iter()
            .map(|&(stored, _)| stored)
            .zip(found)
            .collect())
    }

    /// Takes the loss, its inputs and the float model out of an eval graph.
    fn model_alone(&self, mut graph: Graph) -> Graph {
        graph.outputs.retain(|info| {
            ![LOSS, LOSS_TERMS].contains(&info.name.as_str()) && !info.name.starts_with(PREFIX)
        });
        graph.prune();
        let is_label = |name: &String| {
            let mut heads = self.description.heads.iter();
            heads.any(|head| head.expected.as_ref() == Some(name))
        };
        graph.inputs.retain(|info| !is_label(&info.name));
        graph
    }

    /// Lists a weight's own type, whose effect is given, with int4 and int8. Returns the position
    /// of its own too.
    fn widths(
        &self,
        stored: &StoredQuantizer,
        weight: &Tensor,
        effect: f64,
    ) -> (Vec<Width>, usize) {
        let spec = stored.quantizer.spec;
        let scale_count = stored.scales.len();
        let width = |dtype: DType, error: f64| Width {
            dtype,
            bytes: weight_bytes(dtype, weight.len(), scale_count),
            error,
        };
        let mut widths = vec![width(spec.dtype, effect)];
        if spec.dtype.is_integer() {
            let steps = f64::from(spec.max - spec.min);
            let steps_of_int8 = if self.description.reduced_range {
                128.0
            } else {
                254.0
            };
            for (dtype, other_steps) in [(DType::Int4, 15.0), (DType::Int8, steps_of_int8)] {
                if dtype.bits() != spec.dtype.bits() {
                    widths.push(width(dtype, effect * (steps / other_steps).powi(2)));
                }
            }
        }
        widths.sort_by_key(|width| width.dtype.bits());
        let chosen = widths.partition_point(|width| width.dtype.bits() < spec.dtype.bits());
        (widths, chosen)
    }
}

/// Moves each value of a weight at random, by up to half of its quantizer's step.
fn with_rounding_noise(
    stored: &StoredQuantizer,
    weight: &Tensor,
    random: &mut ChaCha8Rng,
) -> Tensor {
    let spec = &stored.quantizer.spec;
    // A float8's step grows with its value, and is on average this share of it.
    let relative_step =
        (spec.dtype.mini_float()).map(|format| 0.7 * 0.5_f32.powi(format.mantissa_bits));
    let moved = |(&value, position): (&f32, usize)| {
        let step = relative_step.map_or(stored.scales[position], |share| share * value);
        value + step * (random.random::<f32>() - 0.5)
    };
    let positions = spec.scale_positions(weight.shape());
    Tensor::from_f32(
        weight.shape(),
        weight.to_f32().iter().zip(positions).map(moved).collect(),
    )
}
