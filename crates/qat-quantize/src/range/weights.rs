//! The scales of a weight, whose values are all at hand.

use std::sync::{Mutex, PoisonError};

use qat_graph::{QuantSpec, Tensor};
use rayon::prelude::*;

use super::{Fit, Grid, extremes};
use crate::Calibration;
use crate::options::Rules;

/// The search tries this many limits, evenly from all of the range down to a quarter.
const CANDIDATES: usize = 31;

/// Fits each weight once for each grid.
#[derive(Default)]
pub struct WeightFits(Mutex<Vec<(String, Grid, Vec<Fit>)>>);

impl WeightFits {
    pub fn of(&self, name: &str, weight: &Tensor, grid: &Grid, rules: &Rules) -> Vec<Fit> {
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., fits)) = known().iter().find(|(own, own_grid, _)| own == name && own_grid == grid) {
            return fits.clone();
        }
        let fits = fit_weight(weight, grid, rules.method_for(grid.spec.dtype) == Calibration::Mse);
        known().push((name.into(), *grid, fits.clone()));
        fits
    }
}

/// One fit for each scale, by min-max or else by least squared error. None has a scale of 0.
fn fit_weight(weight: &Tensor, grid: &Grid, searches: bool) -> Vec<Fit> {
    let fit = |values: &Vec<f32>| {
        let [low, high] = extremes(values);
        if searches { least_error(values, grid, grid.covering(low, high)) } else { grid.covering(low, high) }
    };
    let mut fits: Vec<Fit> = groups(weight, &grid.spec).par_iter().map(fit).collect();
    // A channel of zeros takes a scale like its neighbours', so that it can train and its bias keeps its precision.
    let mut usable: Vec<f32> = fits.iter().map(|fit| fit.scale).filter(|scale| scale.is_normal()).collect();
    usable.sort_by(f32::total_cmp);
    let usual = usable.get(usable.len() / 2).copied().unwrap_or(1.0 / grid.steps());
    fits.iter_mut().filter(|fit| !fit.scale.is_normal()).for_each(|fit| fit.scale = usual);
    fits
}

/// The scales with the least squared error at these zero points. A scale stays unless another is better.
pub fn refit_weight(weight: &Tensor, spec: &QuantSpec, scales: &[f32], zero_points: &[f32]) -> Vec<f32> {
    let refit = |((values, &scale), &zero_point): ((&Vec<f32>, &f32), &f32)| {
        least_error(values, &Grid { spec: *spec, zero_point: Some(zero_point) }, Fit { scale, zero_point }).scale
    };
    groups(weight, spec).par_iter().zip(scales).zip(zero_points).map(refit).collect()
}

/// The values under each scale.
fn groups(weight: &Tensor, spec: &QuantSpec) -> Vec<Vec<f32>> {
    let mut groups = vec![Vec::new(); spec.scale_shape(weight.shape()).iter().product()];
    weight.to_f32().iter().zip(spec.scale_positions(weight.shape())).for_each(|(&value, at)| groups[at].push(value));
    groups
}

fn least_error(values: &[f32], grid: &Grid, start: Fit) -> Fit {
    // Clipping gains a float8 nothing, as its precision is relative.
    if !grid.spec.dtype.is_integer() || !start.scale.is_normal() {
        return start;
    }
    let [low, high] = extremes(values);
    let shares = (0..CANDIDATES).map(|step| 1.0 - 0.75 * step as f32 / (CANDIDATES - 1) as f32);
    let candidates = shares.map(|share| grid.covering(low * share, high * share)).filter(|fit| fit.scale.is_normal());
    let scored = [start].into_iter().chain(candidates).map(|fit| (squared_error(values, &grid.spec, fit), fit));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(start, |(_, fit)| fit)
}

/// Close enough to rank scales, and written so that it vectorizes on any CPU.
fn squared_error(values: &[f32], spec: &QuantSpec, Fit { scale, zero_point }: Fit) -> f64 {
    // Adding this leaves a float no bits for a fraction.
    const ROUNDER: f32 = 12_582_912.0;
    let (inverse, low, high) = (1.0 / scale, spec.min - zero_point, spec.max - zero_point);
    let error = |value: f32| {
        let exact = value * inverse;
        let raised = if exact < low { low } else { exact };
        (exact - ((if raised > high { high } else { raised } + ROUNDER) - ROUNDER)).powi(2)
    };
    let in_steps = |block: &[f32]| {
        let ((chunks, rest), mut sums) = (block.as_chunks::<8>(), [0.0; 8]);
        for chunk in chunks {
            sums.iter_mut().zip(chunk).for_each(|(sum, &value)| *sum += error(value));
        }
        f64::from(sums.into_iter().chain(rest.iter().map(|&value| error(value))).sum::<f32>())
    };
    values.chunks(1 << 14).map(in_steps).sum::<f64>() * f64::from(scale).powi(2)
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;

    #[test]
    fn the_quick_error_is_that_of_the_reference_quantizer() {
        let spec = QuantSpec::per_tensor(DType::UInt4).unwrap();
        let values: Vec<f32> = (0..1003).map(|at| (at as f32 * 1.7).sin() * 2.0).collect();
        let plain: f32 = values.iter().map(|&value| (value - (spec.level(value, 0.2, 5.0) - 5.0) * 0.2).powi(2)).sum();
        let quick = squared_error(&values, &spec, Fit { scale: 0.2, zero_point: 5.0 }) as f32;
        assert!((quick - plain).abs() < 1e-4 * plain, "{quick} {plain}");
    }

    #[test]
    fn weights_that_lie_on_their_levels_keep_their_scale() {
        let spec = QuantSpec::per_tensor(DType::Int4).unwrap();
        let weight = Tensor::from_f32(&[4], vec![0.3, -0.9, 1.5, 0.0]);
        assert_eq!(refit_weight(&weight, &spec, &[0.3], &[0.0]), [0.3]);
    }
}
