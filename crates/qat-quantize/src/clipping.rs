//! Fits an activation's range to the model's results: a narrower range rounds more finely, and
//! loses what it clips.
//!
//! Both costs are weighed by the gradient. So padding and outliers that change no result may be
//! clipped, and a rare large value that carries the answer is kept.
//!
//! Before a function that saturates, a value may have no gradient only because it lies far out.
//! There each value also counts as if it had the mean gradient.

use anyhow::{Context, Result};
use qat_calibration::range::Grid;
use qat_graph::Tensor;
use qat_runtime::accelerator::{BandSums, Bands};
use qat_runtime::{Buffer, Device};

use crate::observe::Statistic;

/// The limits that are tried on each side: eight for each halving, down to 1/64 of the extreme.
const LIMITS: usize = 49;
/// Taking so much off the bits of a float32 lowers it by an eighth of its octave.
const LIMIT_STEP: u32 = 1 << 20;
/// Multiplies what clipping was seen to lose. The errors of one outlier add up over the layers that
/// it passes, and those of rounding do not.
const CAUTION: f64 = 3.0;
/// New samples reach further than those that were seen. So a limit also pays this share of the loss
/// at one that is [`TAIL_STEPS`] lower, which is about two thirds of it.
const TAIL_WEIGHT: f64 = 0.1;
const TAIL_STEPS: usize = 5;

/// Returns the share of the extreme that the limit with this number keeps.
fn share(limit: usize) -> f32 {
    f32::from_bits(1_f32.to_bits() - limit as u32 * LIMIT_STEP)
}

/// What each possible range of one activation would cost.
pub struct ClippingCosts {
    name: String,
    /// The least and the greatest value in the calibration data.
    extremes: [f32; 2],
    /// The sum of the squared gradients of the values that rounding moves, which are all but 0.
    rounding_weight: f64,
    /// For the negative and the positive side, the effect of clipping at each limit.
    losses: [[f64; LIMITS]; 2],
    /// For each side, how many values lie between each limit and the next.
    counts: [[u64; LIMITS]; 2],
    /// Whether a value without a gradient may be clipped freely.
    trusts_gradients: bool,
}

/// Sums over the values of one sample that lie between two limits.
#[derive(Clone, Copy, Default)]
struct Band {
    gradients: f64,
    /// The sum of the gradients times the values, each as a share of the extreme.
    products: f64,
}

impl ClippingCosts {
    pub fn new(name: &str, extremes: [f32; 2], trusts_gradients: bool) -> Self {
        Self {
            name: name.into(),
            extremes,
            rounding_weight: 0.0,
            losses: [[0.0; LIMITS]; 2],
            counts: [[0; LIMITS]; 2],
            trusts_gradients,
        }
    }

    fn add_sample(&mut self, values: &[f32], gradients: &[f32]) {
        let inverses = self.extremes.map(f32::recip);
        let mut bands = [[Band::default(); LIMITS]; 2];
        let mut rounding_weight = 0.0;
        for (&value, &gradient) in values.iter().zip(gradients) {
            let side = usize::from(value > 0.0);
            let size = (value * inverses[side]).abs().min(1.0);
            let band = ((1_f32.to_bits() - size.to_bits()) / LIMIT_STEP) as usize;
            let gradient = if value == 0.0 {
                0.0
            } else {
                f64::from(gradient)
            };
            let band = band.min(LIMITS - 1);
            self.counts[side][band] += u64::from(value != 0.0);
            let band = &mut bands[side][band];
            band.gradients += gradient;
            band.products += gradient * f64::from(size);
            rounding_weight += gradient * gradient;
        }
        self.rounding_weight += rounding_weight;
        self.add_losses(&bands);
    }

    /// Does what [`ClippingCosts::add_sample`] does, for a sample that a GPU has sorted into bands.
    fn add_band_sums(&mut self, sums: &BandSums) {
        let mut bands = [[Band::default(); LIMITS]; 2];
        let places = bands.as_flattened_mut().iter_mut();
        let places = places.zip(self.counts.as_flattened_mut());
        for ((band, total), &[count, gradients, products]) in places.zip(&sums.bands) {
            *total += count as u64;
            band.gradients = gradients.into();
            band.products = products.into();
        }
        self.rounding_weight += f64::from(sums.squares);
        self.add_losses(&bands);
    }

    /// Adds what each limit would clip of one sample.
    fn add_losses(&mut self, bands: &[[Band; LIMITS]; 2]) {
        // Clipping moves all values the same way, so their errors are summed before the square.
        for (side, bands) in bands.iter().enumerate() {
            let mut beyond = Band::default();
            for (limit, band) in bands.iter().enumerate() {
                let excess = beyond.products - beyond.gradients * f64::from(share(limit));
                self.losses[side][limit] += (excess * f64::from(self.extremes[side])).powi(2);
                beyond.gradients += band.gradients;
                beyond.products += band.products;
            }
        }
    }

    /// Returns what clipping one side at this limit would lose if all values had the mean gradient.
    fn loss_at_mean_gradient(&self, side: usize, limit: usize) -> f64 {
        let of_band = |(band, &count): (usize, &u64)| {
            let excess =
                ((share(band) + share(band + 1)) / 2.0 - share(limit)) * self.extremes[side];
            count as f64 * f64::from(excess).powi(2)
        };
        let squares: f64 = self.counts[side][..limit]
            .iter()
            .enumerate()
            .map(of_band)
            .sum();
        let values: u64 = self.counts.as_flattened().iter().sum();
        squares * self.rounding_weight / values as f64
    }

    /// Returns the limits that cost least on this grid, or `None` if no gradient tells.
    pub fn best_limits(&self, grid: &Grid) -> Option<[f32; 2]> {
        if !self.rounding_weight.is_normal() {
            return None;
        }
        let expected = |side: usize, limit: usize| {
            let losses = &self.losses[side];
            let seen = CAUTION * losses[limit]
                + TAIL_WEIGHT * losses[(limit + TAIL_STEPS).min(LIMITS - 1)];
            if self.trusts_gradients {
                seen
            } else {
                seen + self.loss_at_mean_gradient(side, limit)
            }
        };
        let losses: [[f64; LIMITS]; 2] =
            [0, 1].map(|side| std::array::from_fn(|limit| expected(side, limit)));
        let [low, high] = self.extremes;
        let pairs = (0..LIMITS).flat_map(|below| (0..LIMITS).map(move |above| (below, above)));
        let costs = pairs.map(|(below, above)| {
            let limits = [low * share(below), high * share(above)];
            let step = f64::from(grid.covering(limits[0], limits[1]).scale);
            let clipping = losses[0][below] + losses[1][above];
            let rounding = self.rounding_weight * step * step / 12.0;
            (rounding + clipping, limits)
        });
        let (_, limits) = costs.min_by(|(a, _), (b, _)| a.total_cmp(b))?;
        Some(limits)
    }
}

impl Statistic for ClippingCosts {
    fn reads(&self) -> [&str; 2] {
        [&self.name, &self.name]
    }

    fn add(&mut self, value: &Tensor, gradient: &Tensor) {
        let sample_size = value.shape().iter().skip(1).product();
        let values = value.to_f32();
        let gradients = gradient.to_f32();
        for (values, gradients) in values
            .chunks(sample_size)
            .zip(gradients.chunks(sample_size))
        {
            self.add_sample(values, gradients);
        }
    }

    fn add_on_gpu(&mut self, value: &Buffer, gradient: &Buffer, device: &Device) -> Result<()> {
        let bands = Bands {
            extremes: self.extremes,
            step: LIMIT_STEP,
            count: LIMITS,
        };
        let gpu = device.accelerator().context("the device is no GPU")?;
        for sample in gpu.band_sums(bands, value, gradient)? {
            self.add_band_sums(&sample);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, QuantSpec};

    use super::*;

    /// Returns the upper limit for values up to 1, and one of 40 that has this gradient.
    fn upper_limit(outlier_gradient: f32, trusts_gradients: bool) -> f32 {
        let mut values: Vec<f32> = (0..1000).map(|at| at as f32 / 1000.0).collect();
        let mut gradients = vec![1.0; 1000];
        values.push(40.0);
        gradients.push(outlier_gradient);
        let mut costs = ClippingCosts::new("x", [0.0, 40.0], trusts_gradients);
        costs.add_sample(&values, &gradients);
        let grid = Grid {
            spec: QuantSpec::per_tensor(DType::UInt8).unwrap(),
            zero_point: None,
        };
        costs.best_limits(&grid).unwrap()[1]
    }

    #[test]
    fn an_outlier_is_clipped_only_if_no_result_depends_on_it() {
        assert_eq!(upper_limit(1.0, true), 40.0);
        assert_eq!(upper_limit(0.0, false), 40.0);
        assert!((1.0..1.6).contains(&upper_limit(0.0, true)));
    }
}
