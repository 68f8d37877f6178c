//! Compares one output with the float model's.

use qat_graph::Tensor;
use qat_passes::graph_analysis::{OutputKind, OutputSpec};
use qat_passes::loss::Head;
use serde::{Deserialize, Serialize};

use super::estimate::{BySample, Estimate, Interval};
use super::mean::Mean;
use crate::prediction::{argmax, log_probabilities, threshold};

/// How near an output is to the float model's. Padding does not count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The name of the output.
    pub output: String,
    /// The mean cosine between the two vectors at each position. For an output with one number at
    /// each position, it is the cosine between the two whole outputs.
    pub cosine: f64,
    /// For classes or scores, the share of equal answers. For detections, the share of the scores
    /// above one half in either model that are so in both.
    pub agreement: Option<f64>,
    /// The float output's energy over that of the difference, in decibels. `None` if they are
    /// equal.
    pub sqnr_db: Option<f64>,
    /// The norm of the difference, over that of the float output less each channel's mean. At 1,
    /// the output tells no more than a constant would. `None` if only the float output is all 0.
    #[serde(default)]
    pub error: Option<f64>,
}

/// One batch's output of both models.
pub struct OutputPair<'a> {
    /// The output of the model that is scored.
    pub ours: &'a Tensor,
    /// The float model's output.
    pub float: &'a Tensor,
    /// The input that shows which positions are padding.
    pub mask: Option<&'a Tensor>,
}

/// The sums behind a [`Comparison`].
///
/// A position is a sample, a token or a pixel: whatever has a vector of channels.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Differences {
    /// The share of the answers on which both models agree.
    pub agreement: Estimate,
    /// The positions' mean KL divergence from the float model, if that is wanted.
    pub divergence: Option<Estimate>,
    /// The mean cosine of the positions that have several channels.
    cosine: Estimate,
    /// The mean over the positions of the difference's energy.
    noise: Estimate,
    energies: Energies,
    /// The mean of each channel of the float output.
    channel_means: Vec<Mean>,
}

/// Sums of squares over pairs of values.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Energies {
    ours: f64,
    float: f64,
    /// That of the differences.
    noise: f64,
}

fn is_finite(pair: &[f32; 2]) -> bool {
    pair.iter().all(|value| value.is_finite())
}

impl Energies {
    /// Sums over pairs of our value and the float model's. Pairs that are not finite do not count.
    fn of(pairs: impl Iterator<Item = [f32; 2]>) -> Self {
        let mut sums = Self::default();
        for pair in pairs.filter(is_finite) {
            let [ours, float] = pair.map(f64::from);
            sums.merge(Self {
                ours: ours * ours,
                float: float * float,
                noise: (ours - float).powi(2),
            });
        }
        sums
    }

    fn merge(&mut self, other: Self) {
        self.ours += other.ours;
        self.float += other.float;
        self.noise += other.noise;
    }

    /// Returns the cosine between the two vectors, by the law of cosines.
    fn cosine(self) -> f64 {
        let Self { ours, float, noise } = self;
        if noise == 0.0 {
            1.0
        } else if ours * float > 0.0 {
            (ours + float - noise) / (2.0 * (ours * float).sqrt())
        } else {
            0.0
        }
    }
}

/// Returns the KL divergence of our probabilities from the float model's, given their logarithms.
fn kl_divergence(ours: &[f64], float: &[f64]) -> f64 {
    let term = |(ours, float): (&f64, &f64)| f64::from((*float as f32).exp()) * (float - ours);
    // A class that the float model rules out gives NaN, and counts for nothing.
    let terms = ours
        .iter()
        .zip(float)
        .map(term)
        .filter(|term| !term.is_nan());
    // JSON has no infinity.
    terms.sum::<f64>().clamp(0.0, f32::MAX.into())
}

impl Differences {
    /// Starts with no terms. The KL divergence costs two exponentials for each class, so it is only
    /// measured where it is wanted.
    pub fn new(wants_divergence: bool) -> Self {
        Self {
            divergence: wants_divergence.then(Estimate::default),
            ..Self::default()
        }
    }

    /// Adds a batch. `is_binary` says that each element is a yes-or-no answer of its own.
    pub fn add(&mut self, head: &Head, profile: &OutputSpec, is_binary: bool, pair: OutputPair) {
        let shape = pair.float.shape();
        if pair.ours.shape() != shape {
            return;
        }
        let ours = pair.ours.to_f32();
        let float = pair.float.to_f32();
        let profile = OutputSpec {
            axis: head.class_axis.or(profile.axis),
            ..profile.clone()
        };
        let (channels, stride) = profile.channels(shape);
        self.channel_means
            .resize(channels.max(self.channel_means.len()), Mean::default());
        let mut agreement = BySample::new(shape);
        let mut cosine = BySample::new(shape);
        let mut noise = BySample::new(shape);
        let mut divergence = BySample::new(shape);
        for start in profile.places(shape, pair.mask) {
            let pair_at = |channel: usize| {
                [
                    ours[start + channel * stride],
                    float[start + channel * stride],
                ]
            };
            let pairs = || (0..channels).map(pair_at);
            let energies = Energies::of(pairs());
            self.energies.merge(energies);
            noise.add(start, energies.noise);
            if channels > 1 {
                cosine.add(start, energies.cosine());
            }
            for (mean, pair) in self.channel_means.iter_mut().zip(pairs()) {
                if is_finite(&pair) {
                    mean.add(pair[1].into());
                }
            }

            if head.class_axis.is_some() {
                let our_class = argmax(pairs().map(|[ours, _]| ours));
                let float_class = argmax(pairs().map(|[_, float]| float));
                agreement.add(start, our_class == float_class);
                if self.divergence.is_some() {
                    let [ours, float] = [0, 1]
                        .map(|model| log_probabilities(head, pairs().map(|pair| pair[model])));
                    divergence.add(start, kl_divergence(&ours, &float));
                }
            } else if is_binary {
                for scores in pairs() {
                    let [ours, float] = scores.map(|score| score > threshold(head));
                    agreement.add(start, ours == float);
                }
            } else if profile.meaning == OutputKind::Detections {
                for &channel in profile
                    .score_channels
                    .iter()
                    .filter(|&&channel| channel < channels)
                {
                    let [ours, float] = pair_at(channel).map(|score| score > 0.5);
                    if ours || float {
                        agreement.add(start, ours == float);
                    }
                }
            }
        }
        self.agreement.add_samples(&agreement.means);
        self.cosine.add_samples(&cosine.means);
        self.noise.add_samples(&noise.means);
        if let Some(own) = &mut self.divergence {
            own.add_samples(&divergence.means);
        }
    }

    /// Adds the sums of other samples.
    pub fn merge(&mut self, other: &Self) {
        self.agreement.merge(other.agreement);
        self.cosine.merge(other.cosine);
        self.noise.merge(other.noise);
        if let (Some(own), Some(other)) = (&mut self.divergence, other.divergence) {
            own.merge(other);
        }
        self.energies.merge(other.energies);
        let channels = self.channel_means.len().max(other.channel_means.len());
        self.channel_means.resize(channels, Mean::default());
        for (own, other) in self.channel_means.iter_mut().zip(&other.channel_means) {
            own.merge(*other);
        }
    }

    /// Returns [`Comparison::cosine`], unless nothing was compared.
    pub fn cosine(&self) -> Option<f64> {
        self.noise.mean.value()?;
        Some(self.cosine.mean.value().unwrap_or(self.energies.cosine()))
    }

    /// Returns the interval of the cosine, if that is a mean over several samples.
    pub fn cosine_interval(&self) -> Option<Interval> {
        let cosine = self.cosine.mean.value()?;
        let margin = self.cosine.margin()?;
        Some([(cosine - margin).max(-1.0), (cosine + margin).min(1.0)])
    }

    /// Returns [`Comparison::error`], unless nothing was compared.
    pub fn error(&self) -> Option<f64> {
        self.noise.mean.value()?;
        let Energies { float, noise, .. } = self.energies;
        let of_means: f64 = self
            .channel_means
            .iter()
            .filter_map(|channel| Some(channel.value()? * channel.sum()))
            .sum();
        let variation = float - of_means;
        // An output that is constant, as any is on one sample, has only its size to go by.
        let signal = if variation > 1e-12 * float {
            variation
        } else {
            float
        };
        if noise == 0.0 {
            return Some(0.0);
        }
        (signal > 0.0).then(|| (noise / signal).sqrt())
    }

    /// Returns the interval of the error, from how the difference varies among the samples.
    pub fn error_interval(&self) -> Option<Interval> {
        let error = self.error()?;
        let noise = self.noise.mean.value()?.max(f64::MIN_POSITIVE);
        let energies = self.noise.interval_of_positive()?;
        Some(energies.map(|energy| error * (energy / noise).sqrt()))
    }

    /// Returns the comparison for the output of this name, unless nothing was compared.
    pub fn comparison(&self, output: &str) -> Option<Comparison> {
        let decibels = 10.0 * (self.energies.float / self.energies.noise).log10();
        Some(Comparison {
            output: output.into(),
            cosine: self.cosine()?,
            agreement: self.agreement.mean.value(),
            sqnr_db: decibels.is_finite().then_some(decibels),
            error: self.error(),
        })
    }
}
