//! Measures how far a changed model's results are from the unchanged model's, channel by channel.

use std::collections::HashMap;

use anyhow::Result;
use qat_base::{Monitor, Stage};
use qat_calibration::probe::{Probe, Progress};
use qat_data::Dataset;
use qat_graph::{Graph, Tensor};
use qat_passes::analysis::WorkingGraph;
use qat_passes::graph_analysis::{OutputKind, OutputSpec};
use qat_runtime::Device;

/// The most samples that a comparison runs on.
const MAX_SAMPLES: usize = 64;
const BATCH_SIZE: usize = 8;
/// The most elements of the reference's results, all of which are kept in memory.
const MAX_ELEMENTS: usize = 1 << 24;
/// The fewest values that can show whether a channel varies.
const MIN_VALUES: usize = 8;
/// Among channels of one kind, none counts as varying by less than this share of their mean
/// variance. A quiet channel would otherwise make any error look large.
const MIN_VARIANCE_SHARE: f64 = 0.05;

/// A model with all that it takes to run it on data.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    /// The model in the form that the runtime takes.
    pub working: WorkingGraph<'a>,
    pub data: &'a Dataset,
    pub device: &'a Device,
    pub monitor: &'a dyn Monitor,
}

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
    samples: Dataset,
    expected: Vec<BatchResults<'a>>,
}

impl<'a> Reference<'a> {
    /// Runs the runner's model on as many samples as the size of its results allows.
    pub fn new(runner: Runner<'a>, results: &'a [(String, OutputSpec)]) -> Result<Self> {
        let masks = results
            .iter()
            .filter_map(|(_, profile)| profile.mask.as_deref());
        let names = results
            .iter()
            .map(|(name, _)| name.as_str())
            .chain(masks)
            .collect();
        let graph = runner.working.graph;
        let count = runner.data.select(&graph.inputs)?.count()?;
        // Two passes follow here, and at least one comparison.
        let progress = Progress::new(runner.monitor, Stage::CheckingOutputs, 3);
        let samples = runner.data.sample(count, 1);
        let mut reference = Self {
            runner,
            progress,
            results,
            names,
            samples,
            expected: Vec::new(),
        };

        let sample_size: usize = reference
            .run(graph)?
            .iter()
            .flat_map(HashMap::values)
            .map(Tensor::len)
            .sum();
        let affordable = (MAX_ELEMENTS / sample_size.max(1)).clamp(1, MAX_SAMPLES);
        reference.samples = runner.data.sample(count, affordable);
        reference.expected = reference.run(graph)?;
        Ok(reference)
    }

    /// Runs a graph whose results have the types and shapes of the reference's.
    fn run(&self, graph: &Graph) -> Result<Vec<BatchResults<'a>>> {
        let names = &self.names;
        let mut probe = Probe::with_facts(
            graph,
            self.runner.working.facts,
            names,
            &self.samples,
            self.runner.device,
        )?;
        let mut batches = Vec::new();
        probe.for_each(BATCH_SIZE, &self.progress, |_, tensors| {
            batches.push(names.iter().copied().zip(tensors).collect());
            Ok(())
        })?;
        Ok(batches)
    }

    /// Runs a changed working graph, and returns what the change has done to the results.
    pub fn damage(&self, graph: &Graph) -> Result<Damage> {
        let actual = self.run(graph)?;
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
        let actual = self.run(graph)?;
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
        // A shift of all logits changes no probability.
        let shift = if matches!(profile.meaning, OutputKind::Classes) {
            let differences = pairs
                .clone()
                .map(|(expected, actual)| f64::from(actual - expected));
            differences
                .filter(|difference| difference.is_finite())
                .sum::<f64>()
                / channel_count as f64
        } else {
            0.0
        };
        for (channel, (expected, actual)) in channels.iter_mut().zip(pairs) {
            if expected.is_finite() {
                channel.add(expected, actual, shift);
            }
        }
    }
}

/// Averages the errors of one result's channels, and looks for one that has become constant.
fn damage_to_result(name: &str, profile: &OutputSpec, channels: &[ChannelSums]) -> Damage {
    // Channels of one kind, such as logits, have the same unit, so their variances can be compared.
    let is_of_one_kind = |index: &usize| match profile.meaning {
        OutputKind::Classes | OutputKind::Chances | OutputKind::Embedding => true,
        OutputKind::Detections => profile.score_channels.contains(index),
        OutputKind::Numbers | OutputKind::ClassesOrNumbers => false,
    };
    let variances: Vec<f64> = (0..channels.len())
        .filter(is_of_one_kind)
        .map(|index| channels[index].variance())
        .collect();
    let shared_floor =
        MIN_VARIANCE_SHARE * variances.iter().sum::<f64>() / variances.len().max(1) as f64;

    let mut error_sum = 0.0;
    let mut counted = 0_usize;
    let mut flat_channel = None;
    for (index, channel) in channels
        .iter()
        .enumerate()
        .filter(|(_, channel)| channel.count >= MIN_VALUES)
    {
        // Float32's own rounding is no variation.
        let rounding_floor = 1e-10 * f64::from(channel.first_expected).powi(2);
        let floor = rounding_floor.max(if is_of_one_kind(&index) {
            shared_floor
        } else {
            0.0
        });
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
