//! Counts an activation's values in fixed bins, and derives its range from them.

use qat_runtime::accelerator::Bins;

use super::{Calibration, Fit, Grid, entropy};

/// The number of bins. Transformers have outliers hundreds of times their usual values, and the
/// usual values must still spread over many bins.
const BINS: usize = 8192;
/// The search for the least error tries so many limits for each halving of the range.
const STEPS_PER_OCTAVE: i32 = 12;
/// That search halves the range so many times.
const OCTAVES: i32 = 10;

/// The distribution of an activation's values.
///
/// Its bins are set before the first value and it only counts, so neither the order nor the
/// batching of the values matters.
pub struct Histogram {
    /// The lower edge of the first bin, at most 0.
    low: f32,
    /// The upper edge of the last bin, at least 0.
    high: f32,
    counts: Vec<u64>,
    /// The number of zeros. They stay out of the bins, as every quantizer holds 0 exactly.
    zeros: u64,
}

/// The limits that one round of the search for the least error moves.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Both,
    Low,
    High,
}

/// A bin that holds values.
struct FilledBin {
    centre: f32,
    count: f64,
}

impl Histogram {
    /// Makes an empty histogram between these limits, widened to include 0. Values beyond the
    /// limits will count as the limits.
    pub fn new([low, high]: [f32; 2]) -> Self {
        Self {
            low: low.min(0.0),
            high: high.max(0.0),
            counts: vec![0; BINS],
            zeros: 0,
        }
    }

    fn bin_width(&self) -> f32 {
        // Dividing first keeps the difference finite.
        self.high / BINS as f32 - self.low / BINS as f32
    }

    fn lower_edge(&self, bin: usize) -> f32 {
        (f64::from(self.low) + f64::from(self.bin_width()) * bin as f64) as f32
    }

    /// Returns its bins, for a GPU to count in.
    pub(crate) fn bins(&self) -> Bins {
        Bins {
            limits: [self.low, self.high],
            per_unit: 1.0 / self.bin_width().max(f32::MIN_POSITIVE),
            count: BINS,
        }
    }

    /// Adds what a GPU has counted in each bin, and then the zeros.
    pub(crate) fn add_counts(&mut self, counts: &[u64]) {
        for (total, count) in self.counts.iter_mut().chain([&mut self.zeros]).zip(counts) {
            *total += count;
        }
    }

    /// Counts these values.
    pub fn add(&mut self, values: &[f32]) {
        let bins_per_unit = self.bins().per_unit;
        for &value in values {
            let value = value.clamp(self.low, self.high);
            let bin = (((value - self.low) * bins_per_unit) as usize).min(BINS - 1);
            // Half of a Relu's outputs are 0, so a branch would be mispredicted.
            self.counts[bin] += u64::from(value != 0.0);
            self.zeros += u64::from(value == 0.0);
        }
    }

    /// Returns the scale and zero point that this method finds for the counted values.
    pub fn fit(&self, grid: &Grid, method: Calibration) -> Fit {
        let [low, high] = match method {
            Calibration::MinMax => [self.low, self.high],
            Calibration::Mse => return self.least_error(grid, 2.0),
            Calibration::Percentile(percent) => self.percentile_limits(percent),
            Calibration::Entropy => self.entropy_limits(grid),
        };
        grid.covering(low, high.min(self.high))
    }

    /// Returns the narrowest limits of which each covers this percentage of the values.
    fn percentile_limits(&self, percent: f64) -> [f32; 2] {
        let total = self.counts.iter().sum::<u64>() + self.zeros;
        let max_dropped = total as f64 * (1.0 - percent / 100.0);
        if let Some(below) = droppable_bins(self.counts.iter(), max_dropped)
            && let Some(above) = droppable_bins(self.counts.iter().rev(), max_dropped)
        {
            [self.lower_edge(below), self.lower_edge(BINS - above)]
        } else {
            // The percentile is 0 itself, which would leave no range.
            [self.low, self.high]
        }
    }

    /// Returns the limits with which the grid changes the distribution least.
    fn entropy_limits(&self, grid: &Grid) -> [f32; 2] {
        let zero_bin = (-self.low / self.bin_width().max(f32::MIN_POSITIVE)) as usize;
        let kept = entropy::best_bins(&self.counts, zero_bin.min(BINS), grid.steps() as usize + 1);
        [self.lower_edge(kept.start), self.lower_edge(kept.end)]
    }

    /// Returns the fit with the least sum of the errors, each raised to this power.
    ///
    /// The search shrinks both limits together, and then each alone if the zero point is free.
    pub fn least_error(&self, grid: &Grid, power: f64) -> Fit {
        let bins = self.filled_bins();
        let error_of =
            |[low, high]: [f32; 2]| self.total_error(&bins, grid, grid.covering(low, high), power);
        let rounds: &[Side] = if grid.zero_point.is_none() && self.low < 0.0 {
            &[Side::Both, Side::Low, Side::High, Side::Low, Side::High]
        } else {
            &[Side::Both]
        };
        let max_magnitude = self.high.max(-self.low);
        let mut best_limits = [self.low, self.high];
        let mut best_error = error_of(best_limits);
        for &side in rounds {
            let [kept_low, kept_high] = best_limits;
            for step in 0..=OCTAVES * STEPS_PER_OCTAVE {
                let magnitude = max_magnitude * (-step as f32 / STEPS_PER_OCTAVE as f32).exp2();
                let low = if side == Side::High {
                    kept_low
                } else {
                    self.low.max(-magnitude)
                };
                let high = if side == Side::Low {
                    kept_high
                } else {
                    self.high.min(magnitude)
                };
                let error = error_of([low, high]);
                if error < best_error {
                    best_limits = [low, high];
                    best_error = error;
                }
            }
        }
        grid.covering(best_limits[0], best_limits[1])
    }

    fn filled_bins(&self) -> Vec<FilledBin> {
        let centre = |bin: usize| self.lower_edge(bin) + self.bin_width() / 2.0;
        let filled = self
            .counts
            .iter()
            .enumerate()
            .filter(|(_, count)| **count > 0);
        filled
            .map(|(bin, &count)| FilledBin {
                centre: centre(bin),
                count: count as f64,
            })
            .collect()
    }

    /// Estimates the sum of the errors that a fit makes, each raised to this power.
    fn total_error(&self, bins: &[FilledBin], grid: &Grid, fit: Fit, power: f64) -> f64 {
        let [low, high] = grid.ends(fit);
        let Fit { scale, zero_point } = fit;
        let raised = |error: f32| {
            let error = f64::from(error.abs());
            if power == 2.0 {
                error * error
            } else {
                error.powf(power)
            }
        };
        // Where a bin spans several levels, its centre says nothing about rounding. Its values then
        // get the mean error of values that are spread evenly.
        let has_coarse_bins = grid.spec.dtype.is_integer() && scale < 2.0 * self.bin_width();
        let mean_rounding_error = raised(scale / 2.0) / (power + 1.0);
        let error_at = |value: f32| {
            if has_coarse_bins && (low..=high).contains(&value) {
                mean_rounding_error
            } else {
                raised(value - (grid.spec.level(value, scale, zero_point) - zero_point) * scale)
            }
        };
        bins.iter()
            .map(|bin| bin.count * error_at(bin.centre))
            .sum()
    }
}

/// Returns how many of the first bins together hold at most `max_dropped` values, or `None` if all
/// of them do.
fn droppable_bins<'a>(
    mut counts: impl Iterator<Item = &'a u64>,
    max_dropped: f64,
) -> Option<usize> {
    let mut dropped = 0;
    counts.position(|count| {
        dropped += count;
        dropped as f64 > max_dropped
    })
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, QuantSpec};

    use super::*;
    use crate::range::extremes;

    /// Returns the quantiles of a Laplace distribution, whose best clipping is known.
    fn laplace() -> Vec<f32> {
        let side = (0..200_000).map(|at| -((at as f32 + 0.5) / 200_000.0).ln());
        side.flat_map(|value| [value, -value]).collect()
    }

    fn ends(values: &[f32], dtype: DType, method: Calibration) -> [f32; 2] {
        let grid = Grid {
            spec: QuantSpec::per_tensor(dtype).unwrap(),
            zero_point: None,
        };
        let mut histogram = Histogram::new(extremes(values));
        histogram.add(values);
        grid.ends(histogram.fit(&grid, method))
    }

    #[test]
    fn mse_finds_the_known_limit_for_a_laplace_distribution() {
        // By exhaustive search in numpy: of 16 levels with one at 0, the best lie 0.662 apart, with
        // eight on one side.
        let [low, high] = ends(&laplace(), DType::UInt4, Calibration::Mse);
        assert!(((high - low) / 15.0 - 0.662).abs() < 0.02, "{low} {high}");
        assert!(
            (high.max(-low) / high.min(-low) - 8.0 / 7.0).abs() < 1e-3,
            "{low} {high}"
        );
    }

    #[test]
    fn a_percentile_is_that_of_the_values() {
        let [low, high] = ends(&laplace(), DType::UInt16, Calibration::Percentile(99.0));
        let expected = 50f32.ln();
        assert!(
            (high - expected).abs() < 0.01 && (low + expected).abs() < 0.01,
            "{low} {high}"
        );
    }

    #[test]
    fn entropy_drops_an_outlier_and_keeps_an_even_spread() {
        let [_, high] = ends(
            &[laplace(), vec![100.0]].concat(),
            DType::UInt8,
            Calibration::Entropy,
        );
        assert!((5.0..20.0).contains(&high), "{high}");
        let even: Vec<f32> = (0..=100_000).map(|at| at as f32 / 100_000.0).collect();
        assert!(ends(&even, DType::UInt8, Calibration::Entropy)[1] > 0.99);
    }
}
