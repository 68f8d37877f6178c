//! Fits the scales of a weight. All of its values are at hand, so it needs no histogram.

use qat_graph::{QuantSpec, Tensor};
use rayon::prelude::*;

use super::{Calibration, Fit, Grid, extremes};

/// How many limits the search tries, evenly from all of the range down to a quarter of it.
const CANDIDATES: usize = 31;

/// Returns one fit for each of a weight's scales, none of which is 0.
///
/// [`Calibration::Mse`] searches for the least squared error. Any other method gives min-max.
pub fn fit_weight(weight: &Tensor, grid: &Grid, method: Calibration) -> Vec<Fit> {
    let fit = |values: &Vec<f32>| {
        let [low, high] = extremes(values);
        let min_max = grid.covering(low, high);
        if method == Calibration::Mse {
            least_error(values, grid, min_max)
        } else {
            min_max
        }
    };
    let mut fits: Vec<Fit> = values_by_scale(weight, &grid.spec)
        .par_iter()
        .map(fit)
        .collect();

    // A channel of zeros takes a scale like its neighbours', so that it can train and its bias
    // keeps its precision.
    let mut usable: Vec<f32> = fits
        .iter()
        .map(|fit| fit.scale)
        .filter(|scale| scale.is_normal())
        .collect();
    usable.sort_by(f32::total_cmp);
    let median = usable
        .get(usable.len() / 2)
        .copied()
        .unwrap_or(1.0 / grid.steps());
    for fit in fits.iter_mut().filter(|fit| !fit.scale.is_normal()) {
        fit.scale = median;
    }
    fits
}

/// Returns the scales with the least squared error at these zero points. A scale stays as it is
/// unless another is better.
pub fn refit_weight(
    weight: &Tensor,
    spec: &QuantSpec,
    scales: &[f32],
    zero_points: &[f32],
) -> Vec<f32> {
    let groups = values_by_scale(weight, spec);
    let with_parameters = groups.par_iter().zip(scales).zip(zero_points);
    with_parameters
        .map(|((values, &scale), &zero_point)| {
            let grid = Grid {
                spec: *spec,
                zero_point: Some(zero_point),
            };
            least_error(values, &grid, Fit { scale, zero_point }).scale
        })
        .collect()
}

/// Sorts a weight's values into one group for each scale.
fn values_by_scale(weight: &Tensor, spec: &QuantSpec) -> Vec<Vec<f32>> {
    let mut groups = vec![Vec::new(); spec.scale_shape(weight.shape()).iter().product()];
    for (&value, position) in weight
        .to_f32()
        .iter()
        .zip(spec.scale_positions(weight.shape()))
    {
        groups[position].push(value);
    }
    groups
}

/// Returns the fit with the least squared error, among `start` and ever narrower ranges.
fn least_error(values: &[f32], grid: &Grid, start: Fit) -> Fit {
    // Clipping gains a float8 nothing, as its precision is relative.
    if !grid.spec.dtype.is_integer() || !start.scale.is_normal() {
        return start;
    }
    let [low, high] = extremes(values);
    let shares = (0..CANDIDATES).map(|step| 1.0 - 0.75 * step as f32 / (CANDIDATES - 1) as f32);
    let candidates = shares
        .map(|share| grid.covering(low * share, high * share))
        .filter(|fit| fit.scale.is_normal());
    let scored = [start]
        .into_iter()
        .chain(candidates)
        .map(|fit| (squared_error(values, &grid.spec, fit), fit));
    scored
        .min_by(|(a, _), (b, _)| a.total_cmp(b))
        .map_or(start, |(_, fit)| fit)
}

/// Returns the squared error of a fit, exactly enough to rank scales. It is written so that it
/// vectorizes on any CPU.
fn squared_error(values: &[f32], spec: &QuantSpec, Fit { scale, zero_point }: Fit) -> f64 {
    // Adding this leaves a float no bits for a fraction, so adding and subtracting it rounds.
    const ROUNDER: f32 = 12_582_912.0;
    // Longer sums would lose too much in float32.
    const BLOCK_SIZE: usize = 1 << 14;
    let inverse_scale = 1.0 / scale;
    let low = spec.min - zero_point;
    let high = spec.max - zero_point;
    // Errors are measured in steps of the grid until the end.
    let value_error = |value: f32| {
        let exact = value * inverse_scale;
        let raised = if exact < low { low } else { exact };
        let clamped = if raised > high { high } else { raised };
        let rounded = (clamped + ROUNDER) - ROUNDER;
        (exact - rounded).powi(2)
    };
    let block_error = |block: &[f32]| {
        let (chunks, rest) = block.as_chunks::<8>();
        let mut sums = [0.0; 8];
        for chunk in chunks {
            sums.iter_mut()
                .zip(chunk)
                .for_each(|(sum, &value)| *sum += value_error(value));
        }
        f64::from(
            sums.into_iter()
                .chain(rest.iter().map(|&value| value_error(value)))
                .sum::<f32>(),
        )
    };
    values.chunks(BLOCK_SIZE).map(block_error).sum::<f64>() * f64::from(scale).powi(2)
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;

    #[test]
    fn the_quick_error_is_that_of_the_reference_quantizer() {
        let spec = QuantSpec::per_tensor(DType::UInt4).unwrap();
        let values: Vec<f32> = (0..1003).map(|at| (at as f32 * 1.7).sin() * 2.0).collect();
        let plain: f32 = values
            .iter()
            .map(|&value| (value - (spec.level(value, 0.2, 5.0) - 5.0) * 0.2).powi(2))
            .sum();
        let quick = squared_error(
            &values,
            &spec,
            Fit {
                scale: 0.2,
                zero_point: 5.0,
            },
        ) as f32;
        assert!((quick - plain).abs() < 1e-4 * plain, "{quick} {plain}");
    }

    #[test]
    fn weights_that_lie_on_their_levels_keep_their_scale() {
        let spec = QuantSpec::per_tensor(DType::Int4).unwrap();
        let weight = Tensor::from_f32(&[4], vec![0.3, -0.9, 1.5, 0.0]);
        assert_eq!(refit_weight(&weight, &spec, &[0.3], &[0.0]), [0.3]);
    }
}
