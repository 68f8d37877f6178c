//! A mean over samples, and how far it may be from the mean over all data of their kind.

use serde::{Deserialize, Serialize};

use super::mean::Mean;

/// So many standard errors on either side hold 95% of a normal distribution.
const Z: f64 = 1.96;

/// The ends of a 95% confidence interval, the lower one first.
pub type Interval = [f64; 2];

/// A mean over terms, with the sums that tell its uncertainty.
///
/// The terms of one sample, such as its tokens or pixels, are not independent. So the uncertainty
/// comes from how the samples differ, as in cluster sampling.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Estimate {
    pub mean: Mean,
    samples: u64,
    /// Over the samples: the square of the sum of its terms, that sum times their number, and the
    /// square of their number.
    moments: [f64; 3],
}

impl Estimate {
    /// Adds samples, each as the mean of its terms.
    pub fn add_samples(&mut self, samples: &[Mean]) {
        for &mean in samples.iter().filter(|mean| mean.count() > 0) {
            let sum = mean.sum();
            let count = mean.count() as f64;
            self.merge(Self {
                mean,
                samples: 1,
                moments: [sum * sum, sum * count, count * count],
            });
        }
    }

    /// Adds the samples of another estimate.
    pub fn merge(&mut self, other: Self) {
        self.mean.merge(other.mean);
        self.samples += other.samples;
        for (own, other) in self.moments.iter_mut().zip(other.moments) {
            *own += other;
        }
    }

    /// Returns the estimate over all samples of these.
    pub fn pooled(estimates: impl Iterator<Item = Self>) -> Self {
        let mut total = Self::default();
        estimates.for_each(|part| total.merge(part));
        total
    }

    /// Returns Wilson's interval, for terms that are 0 or 1. It has a width even if all are alike.
    pub fn interval_of_share(self) -> Option<Interval> {
        let share = self.mean.value()?;
        let samples = self.samples as f64;
        let variance = self.variance(share);
        // So many independent terms would leave the same doubt.
        let terms = if variance > 0.0 && 0.0 < share && share < 1.0 {
            (share * (1.0 - share) / variance).min(self.mean.count() as f64)
        } else {
            samples
        };
        let centre = share + Z * Z / (2.0 * terms);
        let margin = Z * ((share * (1.0 - share) + Z * Z / (4.0 * terms)) / terms).sqrt();
        Some(
            [centre - margin, centre + margin]
                .map(|end| (end / (1.0 + Z * Z / terms)).clamp(0.0, 1.0)),
        )
    }

    /// Returns half the width of Student's interval, unless there are too few samples for one.
    pub fn margin(self) -> Option<f64> {
        let freedom = self.samples.checked_sub(1).filter(|&count| count > 0)? as f64;
        let variance = self.variance(self.mean.value()?) * (freedom + 1.0) / freedom;
        // The Cornish-Fisher series for Student's quantile. Its last term is raised, which keeps it
        // within 2% even for two samples.
        let quantile = [3.0, 2.556, 2.822, 2.372, Z]
            .into_iter()
            .fold(0.0, |rest, coefficient| rest / freedom + coefficient);
        Some(quantile * variance.sqrt())
    }

    /// Returns the interval of a mean that is skewed and never negative, from that of its logarithm.
    pub fn interval_of_positive(self) -> Option<Interval> {
        let mean = self.mean.value()?;
        let factor = (self.margin()? / mean.max(f64::MIN_POSITIVE)).exp();
        Some([mean / factor, mean * factor])
    }

    fn variance(self, mean: f64) -> f64 {
        let [squares, products, counts] = self.moments;
        let residuals = squares - 2.0 * mean * products + mean * mean * counts;
        residuals.max(0.0) / (self.mean.count() as f64).powi(2)
    }
}

/// The terms of one batch of an output, by the sample that each belongs to.
pub struct BySample {
    /// The mean of each sample's terms.
    pub means: Vec<Mean>,
    elements_per_sample: usize,
}

impl BySample {
    /// Starts with no terms, for an output of this shape.
    pub fn new(shape: &[usize]) -> Self {
        Self {
            means: vec![Mean::default(); shape.first().copied().unwrap_or(1)],
            elements_per_sample: shape.iter().skip(1).product(),
        }
    }

    /// Adds a term that comes from the output's element at this position.
    pub fn add(&mut self, position: usize, term: impl Into<f64>) {
        self.means[position / self.elements_per_sample].add(term.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn estimate(samples: impl Iterator<Item = Mean>) -> Estimate {
        let mut estimate = Estimate::default();
        estimate.add_samples(&Vec::from_iter(samples));
        estimate
    }

    fn assert_near(found: Interval, expected: Interval) {
        let is_near = (0..2).all(|end| (found[end] - expected[end]).abs() < 1e-3);
        assert!(is_near, "{found:?}");
    }

    #[test]
    fn a_share_has_wilsons_interval_and_copies_of_a_term_do_not_narrow_it() {
        for copies in [1, 50] {
            let right = |sample| Mean::new(f64::from(sample < 81) * copies as f64, copies);
            let interval = estimate((0..100).map(right)).interval_of_share();
            assert_near(interval.unwrap(), [0.7222, 0.8749]);
        }
        let flawless = estimate((0..10).map(|_| Mean::new(1.0, 1)));
        assert_near(flawless.interval_of_share().unwrap(), [0.7225, 1.0]);
    }

    #[test]
    fn a_mean_has_students_interval() {
        // The margins for the numbers from 1 to the count, from a table of Student's quantiles.
        for (count, expected) in [(2, 6.353), (3, 2.484), (5, 1.963), (30, 3.287)] {
            let numbers = estimate((1..=count).map(|number| Mean::new(f64::from(number), 1)));
            let margin = numbers.margin().unwrap();
            assert!((margin / expected - 1.0).abs() < 0.02, "{count}: {margin}");
        }
        assert_eq!(estimate([Mean::new(3.0, 7)].into_iter()).margin(), None);
    }
}
