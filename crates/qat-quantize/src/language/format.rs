//! The forms in which MatMulNBits takes a weight, and the scales that suit each.

use qat_calibration::range::{Fit, storable};
use qat_graph::DType;
use qat_passes::packed::Layout;

/// The type of a matrix's levels, and how many of a row share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// An integer of 2, 4 or 8 bits. An unsigned one has a zero point for each block.
    pub dtype: DType,
    pub block_size: usize,
    /// The float type that holds the scales.
    pub scale_type: DType,
}

/// Adding this leaves a float no bits for a fraction, so adding and subtracting it rounds.
const ROUNDER: f32 = 12_582_912.0;

impl Format {
    pub fn has_zero_points(self) -> bool {
        self.dtype.widened() == DType::UInt8
    }

    /// Returns the sizes of a matrix in this format.
    pub fn layout(self, rows: usize, columns: usize) -> Layout {
        Layout {
            depth: columns,
            columns: rows,
            bits: self.dtype.bits(),
            block_size: self.block_size,
        }
    }

    /// Returns the highest level. Levels are stored from 0 up, whatever their type.
    pub fn top(self) -> f32 {
        ((1 << self.dtype.bits()) - 1) as f32
    }

    /// Returns the fit of a block with the least squared error, in which each value counts by its
    /// `importance`.
    pub fn fit(self, values: &[f32], importance: &[f32]) -> Fit {
        let low = values.iter().fold(0.0, |low: f32, &value| low.min(value));
        let high = values.iter().fold(0.0, |high: f32, &value| high.max(value));
        let top = self.top();
        let middle = (top + 1.0) / 2.0;
        let fit_at = |share: f32| {
            if self.has_zero_points() {
                let step = (high - low) / top;
                return Fit {
                    scale: step * share,
                    zero_point: (-low / step.max(f32::MIN_POSITIVE)).round().min(top),
                };
            }
            // There is one level more below the middle than above it. The scale's sign gives that
            // to the largest value.
            let peak = if high > -low { high } else { low };
            Fit {
                scale: peak / -middle * share,
                zero_point: middle,
            }
        };
        let scored = self.shares().iter().map(|&share| {
            let fit = fit_at(share);
            (weighted_error(values, importance, fit, top), fit)
        });
        let best = scored.min_by(|(a, _), (b, _)| a.total_cmp(b));
        let fit = best.map_or_else(|| fit_at(1.0), |(_, fit)| fit);
        Fit {
            scale: storable(fit.scale.abs(), self.scale_type).copysign(fit.scale),
            ..fit
        }
    }

    /// Lists the scales that are tried, as shares of the one that just covers a block.
    fn shares(self) -> &'static [f32] {
        match self.dtype.bits() {
            2 => &[1.0, 0.9, 0.8, 0.72, 0.64, 0.57, 0.5],
            4 => &[1.1, 1.05, 1.0, 0.95, 0.9, 0.85],
            _ => &[1.0],
        }
    }
}

/// Returns the level nearest to a value, given the inverse of its scale.
#[inline]
pub fn level(value: f32, inverse_scale: f32, zero_point: f32, top: f32) -> f32 {
    let exact = value * inverse_scale + zero_point;
    // Unlike `clamp`, these are one instruction each, and turn NaN into a level.
    let raised = if exact > 0.0 { exact } else { 0.0 };
    let clamped = if raised < top { raised } else { top };
    (clamped + ROUNDER) - ROUNDER
}

/// Returns the weighted squared error of a fit. It is written so that it vectorizes on any CPU.
fn weighted_error(values: &[f32], importance: &[f32], fit: Fit, top: f32) -> f32 {
    const LANES: usize = 8;
    let inverse_scale = fit.scale.recip();
    let cost = |value: f32, importance: f32| {
        let steps = level(value, inverse_scale, fit.zero_point, top) - fit.zero_point;
        (value - steps * fit.scale).powi(2) * importance
    };
    let (values, last_values) = values.as_chunks::<LANES>();
    let (importance, last_importance) = importance.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (values, importance) in values.iter().zip(importance) {
        for lane in 0..LANES {
            sums[lane] += cost(values[lane], importance[lane]);
        }
    }
    let last = last_values.iter().zip(last_importance);
    last.map(|(&value, &importance)| cost(value, importance))
        .chain(sums)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format(dtype: DType) -> Format {
        Format {
            dtype,
            block_size: 16,
            scale_type: DType::Float32,
        }
    }

    fn rounded(format: Format, values: &[f32], importance: &[f32]) -> Vec<f32> {
        let Fit { scale, zero_point } = format.fit(values, importance);
        let round = |&value| level(value, scale.recip(), zero_point, format.top());
        let levels = values.iter().map(round);
        levels.map(|level| (level - zero_point) * scale).collect()
    }

    #[test]
    fn values_on_a_grid_come_back_whichever_side_their_peak_is_on() {
        for (dtype, values) in [
            (DType::Int4, [-4.0, 3.5, 0.5, 0.0]),
            (DType::Int4, [4.0, -3.5, 0.5, 0.0]),
            (DType::UInt4, [6.0, -1.5, 0.5, 0.0]),
            (DType::Int2, [2.0, -1.0, 1.0, 0.0]),
            (DType::UInt2, [3.0, 2.0, 1.0, 0.0]),
            (DType::Int4, [0.0; 4]),
            (DType::UInt8, [0.0; 4]),
        ] {
            assert_eq!(rounded(format(dtype), &values, &[1.0; 4]), values);
        }
    }

    #[test]
    fn a_peak_that_does_not_matter_is_clipped() {
        let values = [-2.0, -1.0, 0.5, -0.5];
        let found = rounded(format(DType::Int2), &values, &[0.0, 1.0, 1.0, 1.0]);
        assert_eq!(found, [-1.0, -1.0, 0.5, -0.5]);
    }
}
