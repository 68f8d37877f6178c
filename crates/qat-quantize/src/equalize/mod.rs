//! Rescales channels so that they share their quantizer's range more evenly. The float function
//! stays as it is.
//!
//! This is known as cross-layer equalization where the factors go into the layer before, and as
//! smoothing where they go into a normalization or a Mul. `groups` finds the places, `statistics`
//! measures them, `factors` chooses the numbers, and `rewrite` changes the graph. `tables` does the
//! like for the rows of lookup tables.

mod factors;
mod groups;
mod rewrite;
mod statistics;
mod tables;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use qat_calibration::gradients::Projection;
use qat_calibration::probe::Runner;
use qat_data::Dataset;
use qat_graph::Dim::Known;
use qat_graph::Node;
use rayon::prelude::*;

use crate::calibrate::activation_grid;
use crate::float_graph::FloatGraph;
use crate::judge::Judge;
use crate::linear::LinearLayer;
use crate::observe::{Statistic, observe};
use crate::options::Granularity;
use crate::placement::{NodeInput, Placement};
use crate::prepare::PreparedModel;
use crate::rules::Rules;
use crate::tapped::TappedGraph;
use crate::tied;
use factors::{ErrorModel, QuantizedReader, QuantizedValue, Rescaling};
use groups::{Group, GroupFinder};
use rewrite::Rewrite;
use statistics::ChannelStatistics;

/// The most samples that the channels are measured on.
const MAX_SAMPLES: usize = 128;
/// A group is rescaled only if that leaves at most this share of its modelled error.
const MAX_REMAINING_ERROR: f64 = 0.9;
/// The most that the float results may move, as a share of how much they vary.
const MAX_DISTANCE: f64 = 2e-3;
/// A Mul takes about as long for each element as so many of a layer's integer products.
const PRODUCTS_PER_MUL: f64 = 60.0;
/// A layer's output takes about so many passes like a Mul's: to scale, activate and quantize it.
const PASSES_PER_OUTPUT: f64 = 3.0;
/// A Mul that adds 1% to the layers' time must take so many percent off the squared error.
const GAIN_PER_TIME: f64 = 3.0;

/// Equalizes one placed graph.
pub struct Equalizer<'a, 'r> {
    pub float: &'r FloatGraph<'a>,
    pub placement: &'r Placement<'a>,
    pub rules: &'r Rules<'r>,
}

/// The statistics of values, by their names in the tapped graph.
type Observed = IndexMap<String, ChannelStatistics>;

impl<'a> Equalizer<'a, '_> {
    /// Returns the model with even channels, or `None` if nothing gains. Activations are rescaled
    /// only if there are samples to fit on, and a judge.
    pub fn run(
        &self,
        model: &PreparedModel,
        fitting: Option<(&Dataset, &Judge)>,
    ) -> Result<Option<PreparedModel>> {
        let mut rewrite = Rewrite::new(self.float);
        let tied_layer = |id: &str| {
            tied::layer_of(self.float, self.placement, id)
                .filter(|_| self.rules.options.granularity != Granularity::PerTensor)
        };
        if let Some((data, judge)) = fitting
            && !self.float.has_branches
        {
            let tied = self
                .placement
                .tables
                .keys()
                .filter(|_| self.rules.keeps_ties);
            let tied = tied.filter_map(|id| tied_layer(id)?.output(0));
            let groups = GroupFinder {
                tied: &Vec::from_iter(tied),
                float: self.float,
                placement: self.placement,
                style: self.rules.target.placement_style(),
            }
            .groups();
            for (group, rescaling) in self.choose(
                &groups,
                Runner {
                    data,
                    ..judge.runner
                },
                &judge.projection,
            )? {
                rewrite.rescale(group, &rescaling);
            }
        }
        let mut scaled_tables = IndexSet::new();
        for (&id, &dtype) in &self.placement.tables {
            let tied = tied_layer(id);
            if (self.float.own_table(id).is_some() || tied.is_some())
                && let Some(lookup) = self.float.use_def.producer(id)
                && scaled_tables.insert(&lookup.inputs[0])
            {
                let lookups = self.float.lookups_of(&lookup.inputs[0]);
                tables::add_gains(&lookups, tied, dtype, self.rules, &mut rewrite)?;
            }
        }
        let Some(graph) = rewrite.applied_to(&model.analyzed.source().graph) else {
            return Ok(None);
        };
        let equalized = model.with_graph(graph)?;
        // An offset far above a channel's range can cost a sum its float32 precision.
        if let Some((_, judge)) = fitting
            && judge
                .reference
                .distance(equalized.analyzed.working()?.graph)?
                > MAX_DISTANCE
        {
            return Ok(None);
        }
        Ok(Some(equalized))
    }

    /// Gives the lookups of the equalized graph the types that they had before. Placing that graph
    /// anew would miss a lookup whose output the user has named, and take its gains for a table.
    pub fn carry_tables_over<'b>(&self, equalized: &FloatGraph<'b>, placement: &mut Placement<'b>) {
        placement.tables.clear();
        for (&id, &dtype) in &self.placement.tables {
            let Some(mut lookup) = equalized.use_def.producer(id) else {
                continue;
            };
            while lookup.is("Mul")
                && let Some(earlier) = equalized.use_def.producer(&lookup.inputs[0])
            {
                lookup = earlier;
            }
            placement.tables.insert(&lookup.outputs[0], dtype);
            if self.placement.chosen_by_user.contains(id) {
                placement.chosen_by_user.insert(&lookup.outputs[0]);
            }
        }
    }

    /// Measures the groups, and returns those that gain, each with its new units.
    fn choose<'g>(
        &self,
        groups: &'g [Group<'a>],
        runner: Runner,
        projection: &Projection,
    ) -> Result<Vec<(&'g Group<'a>, Rescaling)>> {
        let tapped = TappedGraph::new(self.float, self.placement);
        let mut observed = Observed::new();
        for group in groups {
            self.add_statistics(group, &tapped, &mut observed);
        }
        let samples = runner.data.sample(runner.sample_count()?, MAX_SAMPLES);
        let statistics = observed.values_mut().map(|seen| seen as &mut dyn Statistic);
        observe(
            tapped.runner(runner, &samples),
            projection,
            statistics.collect(),
        )?;

        let models: Vec<ErrorModel> = groups
            .iter()
            .map(|group| self.error_model(group, &tapped, &observed))
            .collect::<Result<_>>()?;
        let options = |(group, model): (&Group, &ErrorModel)| {
            let may_shift = group.shift.is_some() && model.values.len() == 1;
            [
                model.unscaled(false),
                model.unscaled(may_shift),
                model.best(may_shift),
            ]
        };
        let options: Vec<[Rescaling; 3]> = runner
            .device
            .install(|| groups.par_iter().zip(&models).map(options).collect());

        let errors = options.iter().map(|[_, _, best]| best.error);
        let total_error: f64 = errors.filter(|error| error.is_finite()).sum();
        let total_time: f64 = models
            .iter()
            .flat_map(|model| &model.readers)
            .map(time_of_layer)
            .sum();
        let mut chosen = Vec::new();
        for ((group, model), [unchanged, shifted, mut best]) in
            groups.iter().zip(&models).zip(options)
        {
            let time_share = self.added_time(group, model) / total_time.max(1.0);
            if shifted.error - best.error < GAIN_PER_TIME * time_share * total_error {
                best = shifted;
            }
            let is_finite = best
                .factors
                .iter()
                .chain(&best.offsets)
                .all(|value| value.is_finite());
            if is_finite && best.error < MAX_REMAINING_ERROR * unchanged.error {
                chosen.push((group, best));
            }
        }
        Ok(chosen)
    }

    /// Estimates the time that a group's factors add to the model, in integer products.
    fn added_time(&self, group: &Group<'a>, model: &ErrorModel) -> f64 {
        let is_quantized = |node: &Node| {
            self.placement
                .quantized_reads
                .contains(&NodeInput::of(node, 0))
        };
        let (passes, seen) = if group.sources.is_empty() {
            (1.0, model.readers.first().map(|reader| reader.input))
        } else if group.readers.is_empty() {
            // The operators that read the value as integers would compute in float after a Mul.
            let readers = group
                .values
                .keys()
                .flat_map(|value| self.float.use_def.readers(value));
            let unfused = readers.filter(|(node, _)| is_quantized(node)).count();
            (
                (1 + 2 * unfused) as f64,
                model.values.first().map(|value| value.seen),
            )
        } else {
            return 0.0;
        };
        let elements = seen.map_or(0, |seen| seen.places) * group.channels;
        passes * PRODUCTS_PER_MUL * elements as f64
    }

    /// Starts the statistics of a group's quantized values, and of both sides of its readers.
    fn add_statistics(&self, group: &Group<'a>, tapped: &TappedGraph, observed: &mut Observed) {
        let mut add = |name: &str, value: &str, axis: usize, channels: usize| {
            let trusts_gradients = self.float.trusts_gradients(value);
            let start = || ChannelStatistics::new(name, axis, channels, trusts_gradients);
            observed.entry(name.into()).or_insert_with(start);
        };
        for (value, &axis) in &group.values {
            if let Some(tap) = tapped.taps.get(value) {
                add(tap, value, axis, group.channels);
            }
        }
        for layer in &group.readers {
            if let Some(node) = tapped.node(layer.output())
                && let Some(shape) = self.float.shape(layer.output())
                && let Known(channels) = shape[layer.channel_axis(shape.len())]
            {
                let input = layer.node.inputs[0].as_str();
                add(&node.inputs[0], input, group.values[input], group.channels);
                add(
                    &node.outputs[0],
                    layer.output(),
                    layer.channel_axis(shape.len()),
                    channels,
                );
            }
        }
    }

    fn error_model<'s>(
        &self,
        group: &Group<'s>,
        tapped: &TappedGraph,
        observed: &'s Observed,
    ) -> Result<ErrorModel<'s>> {
        let mut values = Vec::new();
        for value in group.values.keys() {
            if let Some(tap) = tapped.taps.get(value) {
                let dtype = self.placement.activations[value].dtype;
                values.push(QuantizedValue {
                    grid: activation_grid(dtype, self.rules.target)?,
                    seen: &observed[tap],
                });
            }
        }
        let reader = |&layer: &LinearLayer<'s>| {
            let node = tapped.node(layer.output())?;
            Some(QuantizedReader {
                layer,
                grid: *self
                    .placement
                    .weights
                    .get(&NodeInput::weight_of(layer.output()))?,
                input: observed.get(&node.inputs[0])?,
                output: observed.get(&node.outputs[0])?,
            })
        };
        Ok(ErrorModel {
            channels: group.channels,
            values,
            readers: group.readers.iter().filter_map(reader).collect(),
        })
    }
}

/// Estimates the time that a layer has taken on the samples, in integer products.
fn time_of_layer(reader: &QuantizedReader) -> f64 {
    let layout = reader.layer.layout;
    let outputs = (reader.output.places * layout.channels) as f64;
    outputs * (layout.depth as f64 + PASSES_PER_OUTPUT * PRODUCTS_PER_MUL)
}
