//! An activation's values in fixed bins, and the ranges that follow from them.

use super::{Fit, Grid, entropy};
use crate::Calibration;

/// Transformers have outliers hundreds of times their usual values, which must still spread over many bins.
const BINS: usize = 8192;
/// The search tries limits that shrink by a constant factor, down to 2^-10.
const STEPS_PER_OCTAVE: i32 = 12;
const OCTAVES: i32 = 10;

/// Its bins are set before the first value, and it only counts, so the order and grouping of values do not matter.
pub struct Histogram {
    low: f32,
    high: f32,
    counts: Vec<u64>,
    /// Every quantizer holds 0 exactly, so zeros stay out of the bins.
    zeros: u64,
}

impl Histogram {
    /// Values beyond the limits count as the limits.
    pub fn new([low, high]: [f32; 2]) -> Self {
        Self { low: low.min(0.0), high: high.max(0.0), counts: vec![0; BINS], zeros: 0 }
    }

    fn width(&self) -> f32 {
        self.high / BINS as f32 - self.low / BINS as f32
    }

    fn edge(&self, bin: usize) -> f32 {
        (f64::from(self.low) + f64::from(self.width()) * bin as f64) as f32
    }

    pub fn add(&mut self, values: &[f32]) {
        let density = 1.0 / self.width().max(f32::MIN_POSITIVE);
        for &value in values {
            let value = value.clamp(self.low, self.high);
            let bin = (((value - self.low) * density) as usize).min(BINS - 1);
            // Half of a Relu's outputs are 0, so a branch would be mispredicted.
            self.counts[bin] += u64::from(value != 0.0);
            self.zeros += u64::from(value == 0.0);
        }
    }

    pub fn fit(&self, grid: &Grid, method: Calibration) -> Fit {
        let [low, high] = match method {
            Calibration::MinMax => [self.low, self.high],
            Calibration::Mse => return self.least_error(grid, 2.0),
            Calibration::Percentile(percent) => self.percentile(percent),
            Calibration::Entropy => {
                let zero = (-self.low / self.width().max(f32::MIN_POSITIVE)) as usize;
                let kept = entropy::best_bins(&self.counts, zero.min(BINS), grid.steps() as usize + 1);
                [self.edge(kept.start), self.edge(kept.end)]
            }
        };
        grid.covering(low, high.min(self.high))
    }

    fn percentile(&self, percent: f64) -> [f32; 2] {
        let spare = (self.counts.iter().sum::<u64>() + self.zeros) as f64 * (1.0 - percent / 100.0);
        let dropped = |counts: &mut dyn Iterator<Item = &u64>| {
            let mut totals = counts.scan(0, |total, count| {
                *total += count;
                Some(*total)
            });
            totals.position(|total| total as f64 > spare)
        };
        match (dropped(&mut self.counts.iter()), dropped(&mut self.counts.iter().rev())) {
            (Some(below), Some(above)) => [self.edge(below), self.edge(BINS - above)],
            // The percentile is 0 itself, which leaves no range.
            _ => [self.low, self.high],
        }
    }

    /// By the sum of the errors to this power. It shrinks both limits together, and then each alone.
    pub fn least_error(&self, grid: &Grid, power: f64) -> Fit {
        let filled = self.counts.iter().enumerate().filter(|(_, count)| **count > 0);
        let bins: Vec<(f32, f64)> =
            filled.map(|(bin, &count)| (self.edge(bin) + self.width() / 2.0, count as f64)).collect();
        let error = |[low, high]: [f32; 2]| self.error(&bins, grid, grid.covering(low, high), power);
        let reach = self.high.max(-self.low);
        let mut best = ([self.low, self.high], error([self.low, self.high]));
        let sides: &[[bool; 2]] = match grid.zero_point {
            None if self.low < 0.0 => &[[true, true], [true, false], [false, true], [true, false], [false, true]],
            _ => &[[true, true]],
        };
        for &[moves_low, moves_high] in sides {
            let [low, high] = best.0;
            for step in 0..=OCTAVES * STEPS_PER_OCTAVE {
                let limit = reach * (-step as f32 / STEPS_PER_OCTAVE as f32).exp2();
                let limits = [
                    if moves_low { self.low.max(-limit) } else { low },
                    if moves_high { self.high.min(limit) } else { high },
                ];
                let error = error(limits);
                if error < best.1 {
                    best = (limits, error);
                }
            }
        }
        grid.covering(best.0[0], best.0[1])
    }

    fn error(&self, bins: &[(f32, f64)], grid: &Grid, fit: Fit, power: f64) -> f64 {
        let ([low, high], Fit { scale, zero_point }) = (grid.ends(fit), fit);
        // Where a bin spans several levels, its centre says nothing about rounding.
        let is_fine = grid.spec.dtype.is_integer() && scale < 2.0 * self.width();
        let raised = |error: f32| match f64::from(error.abs()) {
            error if power == 2.0 => error * error,
            error => error.powf(power),
        };
        let rounding = raised(scale / 2.0) / (power + 1.0);
        let error = |value: f32| match is_fine && (low..=high).contains(&value) {
            true => rounding,
            false => raised(value - (grid.spec.level(value, scale, zero_point) - zero_point) * scale),
        };
        bins.iter().map(|&(value, count)| count * error(value)).sum()
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, QuantSpec};

    use super::*;
    use crate::range::extremes;

    /// The quantiles of a Laplace distribution, whose best clipping is known.
    fn laplace() -> Vec<f32> {
        let side = (0..200_000).map(|at| -((at as f32 + 0.5) / 200_000.0).ln());
        side.flat_map(|value| [value, -value]).collect()
    }

    fn ends(values: &[f32], dtype: DType, method: Calibration) -> [f32; 2] {
        let grid = Grid { spec: QuantSpec::per_tensor(dtype).unwrap(), zero_point: None };
        let mut histogram = Histogram::new(extremes(values));
        histogram.add(values);
        grid.ends(histogram.fit(&grid, method))
    }

    #[test]
    fn mse_finds_the_known_limit_for_a_laplace_distribution() {
        // By exhaustive search in numpy: of 16 levels with one at 0, the best lie 0.662 apart, eight on one side.
        let [low, high] = ends(&laplace(), DType::UInt4, Calibration::Mse);
        assert!(((high - low) / 15.0 - 0.662).abs() < 0.02, "{low} {high}");
        assert!((high.max(-low) / high.min(-low) - 8.0 / 7.0).abs() < 1e-3, "{low} {high}");
    }

    #[test]
    fn a_percentile_is_that_of_the_values() {
        let [low, high] = ends(&laplace(), DType::UInt16, Calibration::Percentile(99.0));
        let expected = 50f32.ln();
        assert!((high - expected).abs() < 0.01 && (low + expected).abs() < 0.01, "{low} {high}");
    }

    #[test]
    fn entropy_drops_an_outlier_and_keeps_an_even_spread() {
        let [_, high] = ends(&[laplace(), vec![100.0]].concat(), DType::UInt8, Calibration::Entropy);
        assert!((5.0..20.0).contains(&high), "{high}");
        let even: Vec<f32> = (0..=100_000).map(|at| at as f32 / 100_000.0).collect();
        assert!(ends(&even, DType::UInt8, Calibration::Entropy)[1] > 0.99);
    }
}
