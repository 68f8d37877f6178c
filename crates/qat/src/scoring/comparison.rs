//! One output beside the float model's.

use qat_graph::Tensor;
use qat_passes::anatomy::{Meaning, Profile};
use qat_passes::loss::Head;
use serde::{Deserialize, Serialize};

use super::answers::{greatest, threshold};

/// How near an output is to the float model's. Padding does not count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The name of the output.
    pub output: String,
    /// The mean cosine between the two vectors at each place. For an output with one number at each, that of all.
    pub cosine: f64,
    /// For classes or scores, the share of equal answers. For detections, the share of the scores above one half in
    /// either model that are so in both.
    pub agreement: Option<f64>,
    /// The float output's energy over that of the difference, in decibels. `None` if they are equal.
    pub sqnr_db: Option<f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Differences {
    pub agreed: u64,
    pub answers: u64,
    places: u64,
    /// The sum of the places' cosines, and how many have one.
    cosines: (f64, u64),
    whole: Products,
}

/// The sums of the squares of ours, of the float model's and of their differences.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Products([f64; 3]);

impl Products {
    fn of(pairs: impl Iterator<Item = [f32; 2]>) -> Self {
        let finite = pairs.filter(|pair| pair.iter().all(|value| value.is_finite())).map(|pair| pair.map(f64::from));
        finite.fold(Self::default(), |sums, [ours, float]| {
            sums.plus(Self([ours * ours, float * float, (ours - float).powi(2)]))
        })
    }

    fn plus(self, other: Self) -> Self {
        Self([0, 1, 2].map(|at| self.0[at] + other.0[at]))
    }

    fn cosine(self) -> f64 {
        let [ours, float, noise] = self.0;
        if noise == 0.0 {
            1.0
        } else if ours * float > 0.0 {
            (ours + float - noise) / (2.0 * (ours * float).sqrt())
        } else {
            0.0
        }
    }
}

impl Differences {
    /// The pair is ours and the float model's. `has_scores` says that each element is an answer of its own.
    pub fn add(&mut self, head: &Head, profile: &Profile, has_scores: bool, pair: [&Tensor; 2], mask: Option<&Tensor>) {
        let (shape, values) = (pair[1].shape(), pair.map(Tensor::to_f32));
        let profile = Profile { axis: head.class_axis.or(profile.axis), ..profile.clone() };
        let (width, stride) = profile.channels(shape);
        for start in profile.places(shape, mask).into_iter().filter(|_| pair[0].shape() == shape) {
            let at = |channel: usize| [values[0][start + channel * stride], values[1][start + channel * stride]];
            let own = Products::of((0..width).map(at));
            (self.places, self.whole) = (self.places + 1, self.whole.plus(own));
            if width > 1 {
                self.cosines = (self.cosines.0 + own.cosine(), self.cosines.1 + 1);
            }
            let mut answer =
                |is_agreed: bool| (self.agreed, self.answers) = (self.agreed + u64::from(is_agreed), self.answers + 1);
            if head.class_axis.is_some() {
                let [ours, float] = [0, 1].map(|model| greatest((0..width).map(|channel| at(channel)[model])));
                answer(ours == float);
            } else if has_scores {
                (0..width)
                    .map(|channel| at(channel).map(|score| score > threshold(head)))
                    .for_each(|[ours, float]| answer(ours == float));
            } else if profile.meaning == Meaning::Detections {
                let scores =
                    profile.score_channels.iter().filter(|&&channel| channel < width).map(|&channel| at(channel));
                let found = scores.map(|pair| pair.map(|score| score > 0.5)).filter(|found| found.contains(&true));
                found.for_each(|[ours, float]| answer(ours == float));
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        *self = Self {
            agreed: self.agreed + other.agreed,
            answers: self.answers + other.answers,
            places: self.places + other.places,
            cosines: (self.cosines.0 + other.cosines.0, self.cosines.1 + other.cosines.1),
            whole: self.whole.plus(other.whole),
        };
    }

    pub fn cosine(&self) -> Option<f64> {
        let (sum, count) = self.cosines;
        (self.places > 0).then(|| if count > 0 { sum / count as f64 } else { self.whole.cosine() })
    }

    pub fn comparison(&self, output: &str) -> Option<Comparison> {
        let [_, signal, noise] = self.whole.0;
        Some(Comparison {
            output: output.into(),
            cosine: self.cosine()?,
            agreement: (self.answers > 0).then(|| self.agreed as f64 / self.answers as f64),
            sqnr_db: Some(10.0 * (signal / noise).log10()).filter(|decibels| decibels.is_finite()),
        })
    }
}
