//! How far a model's results are from the float model's, channel by channel.

use std::collections::HashMap;

use anyhow::Result;
use qat_calibration::probe::{Probe, Progress};
use qat_data::Dataset;
use qat_graph::{Graph, Tensor};
use qat_passes::anatomy::{Meaning, Profile};

use crate::calibrate::Run;

const MOST_SAMPLES: usize = 64;
const BATCH_SIZE: usize = 8;
/// Of the float model's results, which are kept.
const MOST_ELEMENTS: usize = 1 << 24;
/// Fewer values do not show that a channel varies.
const LEAST_PLACES: usize = 8;
/// Among channels of one kind, a quiet one is judged by this share of the others' variance.
const QUIET: f64 = 0.05;

#[derive(Clone, Debug, Default)]
pub struct Harm {
    /// The squared error as a share of the variance: the mean over the channels, in the worst result.
    pub error: f64,
    /// A result, and a channel of it that varies in float and has become constant.
    pub flat: Option<(String, usize)>,
}

pub struct Reference<'a> {
    run: Run<'a>,
    progress: &'a Progress<'a>,
    results: &'a [(String, Profile)],
    /// The results, and then their masks.
    values: Vec<&'a str>,
    data: Dataset,
    batches: Vec<HashMap<&'a str, Tensor>>,
}

impl<'a> Reference<'a> {
    pub fn new(run: Run<'a>, results: &'a [(String, Profile)], progress: &'a Progress<'a>) -> Result<Self> {
        let masks = results.iter().filter_map(|(_, profile)| profile.mask.as_deref());
        let values = results.iter().map(|(name, _)| name.as_str()).chain(masks).collect();
        let count = run.data.select(&run.working.inputs)?.count()?;
        let mut reference =
            Self { run, progress, results, values, data: run.data.sample(count, 1), batches: Vec::new() };
        let size: usize = reference.outputs_of(run.working)?.iter().flat_map(HashMap::values).map(Tensor::len).sum();
        reference.data = run.data.sample(count, (MOST_ELEMENTS / size.max(1)).clamp(1, MOST_SAMPLES));
        reference.batches = reference.outputs_of(run.working)?;
        Ok(reference)
    }

    fn outputs_of(&self, graph: &Graph) -> Result<Vec<HashMap<&'a str, Tensor>>> {
        let names = &self.values;
        let mut batches = Vec::new();
        Probe::new(graph, &self.values, &self.data, self.run.device)?.for_each(
            BATCH_SIZE,
            self.progress,
            |_, tensors| {
                batches.push(names.iter().copied().zip(tensors).collect());
                Ok(())
            },
        )?;
        Ok(batches)
    }

    pub fn compare(&self, graph: &Graph) -> Result<Harm> {
        let (ours, mut harm) = (self.outputs_of(graph)?, Harm::default());
        for (name, profile) in self.results {
            let own = judge(&self.channels(name, profile, &ours), profile);
            (harm.error, harm.flat) =
                (harm.error.max(own.0), harm.flat.or(own.1.map(|channel| (name.clone(), channel))));
        }
        Ok(harm)
    }

    /// Returns the norm of the difference as a share of how much the result varies, for the worst result.
    pub fn distance(&self, graph: &Graph) -> Result<f64> {
        let ours = self.outputs_of(graph)?;
        let distance = |(name, profile): &(String, Profile)| {
            let channels = self.channels(name, profile, &ours);
            let noise: f64 = channels.iter().map(|channel| channel.unshifted_noise).sum();
            let variation: f64 = channels.iter().map(|channel| channel.count as f64 * channel.variance()).sum();
            (noise / variation.max(f64::MIN_POSITIVE)).sqrt()
        };
        Ok(self.results.iter().map(distance).fold(0.0, f64::max))
    }

    fn channels(&self, name: &str, profile: &Profile, ours: &[HashMap<&str, Tensor>]) -> Vec<Channel> {
        let mut channels = Vec::new();
        for (float, ours) in self.batches.iter().zip(ours) {
            let mask = profile.mask.as_deref().map(|mask| &float[mask]);
            add(&mut channels, profile, [&float[name], &ours[name]], mask);
        }
        channels
    }
}

#[derive(Clone, Default)]
struct Channel {
    count: usize,
    /// The float model's first value, from which the sums count, and the other model's.
    first: [f32; 2],
    sum: f64,
    squares: f64,
    /// The squared error, without any shift that all class scores share, and with it.
    noise: f64,
    unshifted_noise: f64,
    has_varied: bool,
}

impl Channel {
    fn variance(&self) -> f64 {
        let count = self.count.max(1) as f64;
        self.squares / count - (self.sum / count).powi(2)
    }
}

fn add(channels: &mut Vec<Channel>, profile: &Profile, [float, ours]: [&Tensor; 2], mask: Option<&Tensor>) {
    let ((width, stride), values) = (profile.channels(float.shape()), [float.to_f32(), ours.to_f32()]);
    channels.resize(width.max(channels.len()), Channel::default());
    for start in profile.places(float.shape(), mask).into_iter().filter(|_| float.shape() == ours.shape()) {
        let pairs = (0..width).map(|channel| values.each_ref().map(|own| own[start + channel * stride]));
        // A shift of all class scores means nothing.
        let shift = match profile.meaning {
            Meaning::Classes => {
                pairs.clone().map(|[x, y]| f64::from(y - x)).filter(|d| d.is_finite()).sum::<f64>() / width as f64
            }
            _ => 0.0,
        };
        for (channel, [x, y]) in channels.iter_mut().zip(pairs).filter(|(_, [x, _])| x.is_finite()) {
            if channel.count == 0 {
                channel.first = [x, y];
            }
            let offset = f64::from(x - channel.first[0]);
            (channel.count, channel.sum, channel.squares) =
                (channel.count + 1, channel.sum + offset, channel.squares + offset * offset);
            channel.noise += (f64::from(y - x) - shift).powi(2);
            channel.unshifted_noise += f64::from(y - x).powi(2);
            channel.has_varied |= y != channel.first[1];
        }
    }
}

/// The mean error, and a channel that has become constant.
fn judge(channels: &[Channel], profile: &Profile) -> (f64, Option<usize>) {
    let is_of_a_kind = |at: &usize| match profile.meaning {
        Meaning::Classes | Meaning::Chances | Meaning::Embedding => true,
        Meaning::Detections => profile.score_channels.contains(at),
        Meaning::Numbers | Meaning::ClassesOrNumbers => false,
    };
    let alike: Vec<f64> = (0..channels.len()).filter(is_of_a_kind).map(|at| channels[at].variance()).collect();
    let quiet = QUIET * alike.iter().sum::<f64>() / alike.len().max(1) as f64;
    let (mut total, mut judged, mut flat) = (0.0, 0_usize, None);
    for (at, channel) in channels.iter().enumerate().filter(|(_, channel)| channel.count >= LEAST_PLACES) {
        // Float32's own rounding is no variation.
        let floor = (1e-10 * f64::from(channel.first[0]).powi(2)).max(if is_of_a_kind(&at) { quiet } else { 0.0 });
        let variance = channel.variance().max(floor);
        if variance > 0.0 {
            (total, judged) = (total + (channel.noise / channel.count as f64 / variance).min(1.0), judged + 1);
            flat = flat.or((channel.variance() > floor && !channel.has_varied).then_some(at));
        }
    }
    (total / judged.max(1) as f64, flat)
}
