//! Measures how far a changed model's results are from the unchanged model's, channel by channel.

use std::collections::HashMap;

use anyhow::Result;
use qat_base::Stage;
use qat_data::Dataset;
use qat_graph::{Graph, Tensor};
use qat_passes::float_model::following;
use qat_passes::graph_analysis::{GraphAnalysis, OutputKind, OutputSpec};

use crate::gradients::{ProjectedResult, Projection};
use crate::probe::{Probe, Progress, Runner};

/// A result with so many classes is taken to score a vocabulary.
const MIN_VOCABULARY: usize = 1024;
/// The most samples that a comparison runs on.
const MAX_SAMPLES: usize = 64;
const MAX_BATCH_SIZE: usize = 8;
/// The most elements of the results in one batch.
const MAX_BATCH_ELEMENTS: usize = 1 << 22;
/// The most elements of the reference's results, all of which are kept in memory.
const MAX_ELEMENTS: usize = 1 << 24;
/// The fewest values that can show whether a channel varies.
const MIN_VALUES: usize = 8;
/// Among channels of one kind, none counts as varying by less than this share of their mean
/// variance. A quiet channel would otherwise make any error look large.
const MIN_VARIANCE_SHARE: f64 = 0.05;

/// What a change has done to a model's results.
#[derive(Clone, Debug, Default)]
pub struct Damage {
    /// The squared error as a share of the variance, averaged over the worst result's channels.
    pub error: f64,
    /// The first channel that varies in the reference and has become constant.
    pub flat_channel: Option<FlatChannel>,
}

/// A channel that has become constant.
#[derive(Clone, Debug)]
pub struct FlatChannel {
    /// The name of the result that has it.
    pub result: String,
    /// Its position along the result's axis of channels.
    pub index: usize,
}

/// The results of one batch and their masks, by name.
type BatchResults<'a> = HashMap<&'a str, Tensor>;

/// The results of the unchanged model on a few samples, to compare changed models with.
pub struct Reference<'a> {
    runner: Runner<'a>,
    progress: Progress<'a>,
    /// The values that are compared, each with the way to compare it.
    results: &'a [(String, OutputSpec)],
    /// The names of the results, and then those of their masks.
    names: Vec<&'a str>,
    /// The choices that a changed model takes from the unchanged one, so that their results line up.
    choices: Vec<&'a str>,
    samples: Dataset,
    /// The number of elements that the results have for one sample.
    sample_elements: usize,
    expected: Vec<BatchResults<'a>>,
}

impl<'a> Reference<'a> {
    /// Runs the runner's model on as many samples as the size of its results allows. Its
    /// runs count as work of this stage.
    pub fn new(
        runner: Runner<'a>,
        results: &'a [(String, OutputSpec)],
        stage: Stage,
    ) -> Result<Self> {
        let masks = results
            .iter()
            .filter_map(|(_, profile)| profile.mask.as_deref());
        let names = results
            .iter()
            .map(|(name, _)| name.as_str())
            .chain(masks)
            .collect();
        let graph = runner.graph;
        let compared = Vec::from_iter(results.iter().map(|(name, _)| name.as_str()));
        let choices = GraphAnalysis::new(graph, runner.facts).choices(&compared);
        let count = runner.sample_count()?;
        // Two passes follow here, and at least one comparison.
        let progress = Progress::new(runner.monitor, stage, 3);
        let samples = runner.data.sample(count, 1);
        let mut reference = Self {
            runner,
            progress,
            results,
            names,
            choices: choices.values,
            samples,
            sample_elements: 1,
            expected: Vec::new(),
        };

        let sample_size: usize = reference
            .run(graph)?
            .iter()
            .flat_map(HashMap::values)
            .map(Tensor::len)
            .sum();
        reference.sample_elements = sample_size.max(1);
        let affordable = (MAX_ELEMENTS / reference.sample_elements).clamp(1, MAX_SAMPLES);
        reference.samples = runner.data.sample(count, affordable);
        reference.expected = reference.run(graph)?;
        Ok(reference)
    }

    /// Returns the samples that it compares on.
    pub fn samples(&self) -> &Dataset {
        &self.samples
    }

    /// Runs a graph whose results have the types and shapes of the reference's.
    fn run(&self, graph: &Graph) -> Result<Vec<BatchResults<'a>>> {
        let names = &self.names;
        let mut probe = Probe::with_facts(
            graph,
            self.runner.facts,
            names,
            &self.samples,
            self.runner.device,
        )?;
        let mut batches = Vec::new();
        let batch_size = (MAX_BATCH_ELEMENTS / self.sample_elements).clamp(1, MAX_BATCH_SIZE);
        probe.for_each(batch_size, &self.progress, |_, tensors| {
            batches.push(names.iter().copied().zip(tensors).collect());
            Ok(())
        })?;
        Ok(batches)
    }

    /// Runs a changed working graph with the unchanged one's choices.
    fn run_changed(&self, graph: &Graph) -> Result<Vec<BatchResults<'a>>> {
        self.run(&following(graph, self.runner.graph, &self.choices)?)
    }

    /// Runs a changed working graph, and returns what the change has done to the results.
    pub fn damage(&self, graph: &Graph) -> Result<Damage> {
        let actual = self.run_changed(graph)?;
        let mut damage = Damage::default();
        for (name, profile) in self.results {
            let own = damage_to_result(name, profile, &self.compare(name, profile, &actual));
            damage.error = damage.error.max(own.error);
            damage.flat_channel = damage.flat_channel.or(own.flat_channel);
        }
        Ok(damage)
    }

    /// Runs a changed working graph, and returns the norm of the difference as a share of how much
    /// the result varies, for the worst result.
    pub fn distance(&self, graph: &Graph) -> Result<f64> {
        let actual = self.run_changed(graph)?;
        let distance = |(name, profile): &(String, OutputSpec)| {
            let channels = self.compare(name, profile, &actual);
            let error: f64 = channels.iter().map(|channel| channel.squared_error).sum();
            let variation: f64 = channels
                .iter()
                .map(|channel| channel.count as f64 * channel.variance())
                .sum();
            (error / variation.max(f64::MIN_POSITIVE)).sqrt()
        };
        Ok(self.results.iter().map(distance).fold(0.0, f64::max))
    }

    /// Returns the projection under which an effect is a share of the results' variance, averaged
    /// over the results. With `only`, it is a share of that one channel's.
    pub fn projection(&self, only: Option<&FlatChannel>) -> Result<Projection> {
        let samples = self.samples.select(&self.runner.graph.inputs)?.count()?;
        let mut results = Vec::new();
        for (name, profile) in self.results {
            let channels = self.compare(name, profile, &self.expected);
            let mut variances = unit_variances(profile, &channels);
            let shape = &self.runner.facts[name].shape;
            let has_fixed_channels = profile.axis.is_some_and(|axis| shape[axis].is_known());
            if !has_fixed_channels {
                variances = vec![mean(&variances)];
            }
            let mut values: usize = channels.iter().map(|channel| channel.count).sum();
            values *= self.results.len();
            if let Some(only) = only {
                if only.result != *name {
                    continue;
                }
                if has_fixed_channels {
                    values = channels[only.index].count;
                    variances.fill(0.0);
                    variances[only.index] = channels[only.index].variance();
                }
            }
            let weight = |variance: &f64| {
                let weight = (samples as f64 / values as f64 / variance).sqrt() as f32;
                if weight.is_finite() { weight } else { 0.0 }
            };
            results.push(ProjectedResult {
                name: name.clone(),
                profile: profile.clone(),
                channel_weights: variances.iter().map(weight).collect(),
            });
        }
        Ok(Projection {
            results,
            result_elements: self.sample_elements,
        })
    }

    /// Compares one result over all batches, and returns the sums for each of its channels.
    fn compare(
        &self,
        name: &str,
        profile: &OutputSpec,
        actual: &[BatchResults],
    ) -> Vec<ChannelSums> {
        let mut channels = Vec::new();
        for (expected, actual) in self.expected.iter().zip(actual) {
            let mask = profile.mask.as_deref().map(|mask| &expected[mask]);
            add_batch(&mut channels, profile, &expected[name], &actual[name], mask);
        }
        channels
    }
}

/// Running sums over the expected and the actual values of one channel.
#[derive(Clone, Default)]
struct ChannelSums {
    count: usize,
    first_expected: f32,
    first_actual: f32,
    /// The sum of the expected values, each less the first, which keeps the variance precise.
    offset_sum: f64,
    /// The sum of the squares of those offsets.
    offset_squares: f64,
    squared_error: f64,
    /// The squared error without the shift that all logits of a sample share.
    centred_squared_error: f64,
    /// Whether any actual value differs from the first.
    actual_varies: bool,
}

impl ChannelSums {
    /// Counts one pair of values. `shift` is the part of their difference that means nothing.
    fn add(&mut self, expected: f32, actual: f32, shift: f64) {
        if self.count == 0 {
            self.first_expected = expected;
            self.first_actual = actual;
        }
        let offset = f64::from(expected - self.first_expected);
        let difference = f64::from(actual - expected);
        self.count += 1;
        self.offset_sum += offset;
        self.offset_squares += offset * offset;
        self.squared_error += difference.powi(2);
        self.centred_squared_error += (difference - shift).powi(2);
        self.actual_varies |= actual != self.first_actual;
    }

    /// Returns the variance that float32's own rounding can cause, and that means nothing.
    fn rounding_variance(&self) -> f64 {
        1e-10 * f64::from(self.first_expected).powi(2)
    }

    /// Returns the variance of the expected values.
    fn variance(&self) -> f64 {
        let count = self.count.max(1) as f64;
        self.offset_squares / count - (self.offset_sum / count).powi(2)
    }
}

/// Adds one batch of a result to the sums of its channels, at the positions that the mask leaves.
fn add_batch(
    channels: &mut Vec<ChannelSums>,
    profile: &OutputSpec,
    expected: &Tensor,
    actual: &Tensor,
    mask: Option<&Tensor>,
) {
    let (channel_count, stride) = profile.channels(expected.shape());
    channels.resize(channel_count.max(channels.len()), ChannelSums::default());
    if expected.shape() != actual.shape() {
        return;
    }
    let expected_values = expected.to_f32();
    let actual_values = actual.to_f32();
    for start in profile.places(expected.shape(), mask) {
        let positions = (0..channel_count).map(|channel| start + channel * stride);
        let pairs = positions.map(|position| (expected_values[position], actual_values[position]));
        let mean_of = |term: fn((f32, f32)) -> f32| {
            let finite = pairs.clone().map(term).filter(|term| term.is_finite());
            finite.map(f64::from).sum::<f64>() / channel_count as f64
        };
        // A shift of all logits changes no probability.
        let has_logits = profile.meaning == OutputKind::Classes;
        let shift = if has_logits {
            mean_of(|(expected, actual)| actual - expected)
        } else {
            0.0
        };
        // In a vocabulary's logits, such a shift can be nearly all of the variance, and would hide
        // any error beside it.
        let level = if has_logits && channel_count >= MIN_VOCABULARY {
            mean_of(|(expected, _)| expected) as f32
        } else {
            0.0
        };
        for (channel, (expected, actual)) in channels.iter_mut().zip(pairs) {
            if expected.is_finite() {
                channel.add(expected - level, actual - level, shift);
            }
        }
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}

/// Whether a channel has the same unit as others, as logits do, so that their variances compare.
fn shares_unit(profile: &OutputSpec, channel: usize) -> bool {
    match profile.meaning {
        OutputKind::Classes | OutputKind::Chances | OutputKind::Embedding => true,
        OutputKind::Detections => profile.score_channels.contains(&channel),
        OutputKind::Numbers | OutputKind::ClassesOrNumbers => false,
    }
}

/// Returns the mean variance of the channels that share a unit.
fn shared_variance(profile: &OutputSpec, channels: &[ChannelSums]) -> f64 {
    let sharing = (0..channels.len()).filter(|&index| shares_unit(profile, index));
    mean(&Vec::from_iter(
        sharing.map(|index| channels[index].variance()),
    ))
}

/// Returns for each channel the variance that its errors are measured against. That is 0 for a
/// channel that does not vary.
fn unit_variances(profile: &OutputSpec, channels: &[ChannelSums]) -> Vec<f64> {
    let shared = shared_variance(profile, channels);
    let unit = |(index, channel): (usize, &ChannelSums)| {
        if shares_unit(profile, index) {
            shared
        } else if channel.variance() > channel.rounding_variance() {
            channel.variance()
        } else {
            0.0
        }
    };
    channels.iter().enumerate().map(unit).collect()
}

/// Averages the errors of one result's channels, and looks for one that has become constant.
fn damage_to_result(name: &str, profile: &OutputSpec, channels: &[ChannelSums]) -> Damage {
    let shared_floor = MIN_VARIANCE_SHARE * shared_variance(profile, channels);
    let mut error_sum = 0.0;
    let mut counted = 0_usize;
    let mut flat_channel = None;
    for (index, channel) in channels
        .iter()
        .enumerate()
        .filter(|(_, channel)| channel.count >= MIN_VALUES)
    {
        let mut floor = channel.rounding_variance();
        if shares_unit(profile, index) {
            floor = floor.max(shared_floor);
        }
        let variance = channel.variance().max(floor);
        if variance > 0.0 {
            error_sum += (channel.centred_squared_error / channel.count as f64 / variance).min(1.0);
            counted += 1;
            if flat_channel.is_none() && channel.variance() > floor && !channel.actual_varies {
                flat_channel = Some(FlatChannel {
                    result: name.into(),
                    index,
                });
            }
        }
    }
    Damage {
        error: error_sum / counted.max(1) as f64,
        flat_channel,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shift_of_a_vocabularys_logits_hides_no_error() {
        let profile = OutputSpec {
            meaning: OutputKind::Classes,
            axis: Some(1),
            score_channels: Vec::new(),
            mask: None,
        };
        let error_with = |shift: f32| {
            let logits = |noise: f32| {
                let logit = |at: usize| {
                    let token = (at / MIN_VOCABULARY) as f32;
                    (at as f32 * 0.7).sin() + noise * (at as f32 * 1.3).sin() + shift * token
                };
                let values = (0..64 * MIN_VOCABULARY).map(logit);
                Tensor::from_f32(&[64, MIN_VOCABULARY], values.collect())
            };
            let mut channels = Vec::new();
            add_batch(&mut channels, &profile, &logits(0.0), &logits(0.3), None);
            damage_to_result("logits", &profile, &channels).error
        };
        for shift in [0.0, 5.0] {
            assert!(
                (error_with(shift) - 0.09).abs() < 0.02,
                "{}",
                error_with(shift)
            );
        }
    }
}
