//! Derives a quantizer's scale and zero point from the values that it must hold.

mod entropy;
mod histogram;
mod weights;

use std::fmt;

use qat_graph::{DType, QuantSpec, Tensor};

pub use histogram::Histogram;
pub use weights::{fit_weight, refit_weight};

/// How an activation's range follows from the values that it takes. It displays as `minmax`,
/// `mse`, `percentile` or `entropy`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Calibration {
    /// The range from the least value to the greatest.
    MinMax,
    /// The range with the least squared error.
    Mse,
    /// The range of which each end covers this percentage of the values, such as 99.999.
    Percentile(f64),
    /// The range that changes the distribution of the values least, by KL divergence.
    Entropy,
}

impl fmt::Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MinMax => "minmax",
            Self::Mse => "mse",
            Self::Percentile(_) => "percentile",
            Self::Entropy => "entropy",
        })
    }
}

/// A scale and a zero point. Level `n` stands for the value `(n - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fit {
    /// The distance between the values of two neighbouring levels.
    pub scale: f32,
    /// The level that stands for 0.
    pub zero_point: f32,
}

/// Returns a tensor of the scales and a tensor of the zero points, both of this shape.
pub fn parameter_tensors(
    fits: &[Fit],
    shape: &[usize],
    scale_type: DType,
    level_type: DType,
) -> [Tensor; 2] {
    [
        Tensor::from_reals(scale_type, shape, fits.iter().map(|fit| fit.scale.into())),
        Tensor::from_reals(
            level_type,
            shape,
            fits.iter().map(|fit| fit.zero_point.into()),
        ),
    ]
}

/// The levels that a quantizer may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    /// The type, the lowest and highest level, and which elements share a scale.
    pub spec: QuantSpec,
    /// The level that must stand for 0, or `None` if any level may.
    pub zero_point: Option<f32>,
}

impl Grid {
    /// Makes a grid with 0 in the middle. Beyond 4 bits the lowest level stays unused, so that both
    /// sides have as many levels.
    pub fn symmetric(mut spec: QuantSpec) -> Self {
        // Adding 0 turns -0 into 0.
        let middle = ((spec.min + spec.max) / 2.0).ceil() + 0.0;
        if spec.dtype.bits() > 4 {
            spec.min = 2.0 * middle - spec.max;
        }
        Self {
            spec,
            zero_point: Some(middle),
        }
    }

    /// Returns the finest fit that reaches both values and holds 0 exactly. Its scale is 0 if both
    /// values are.
    pub fn covering(&self, low: f32, high: f32) -> Fit {
        let QuantSpec { min, max, .. } = self.spec;
        let low = low.min(0.0);
        let high = high.max(0.0);
        if let Some(zero_point) = self.zero_point {
            let scale_for =
                |extent: f32, levels: f32| if levels > 0.0 { extent / levels } else { 0.0 };
            let scale = scale_for(high, max - zero_point).max(scale_for(-low, zero_point - min));
            return Fit { scale, zero_point };
        }
        let scale = (f64::from(high) - f64::from(low)) / f64::from(max - min);
        let negative_levels = if scale > 0.0 {
            (f64::from(-low) / scale).round_ties_even() as f32
        } else {
            0.0
        };
        Fit {
            scale: scale as f32,
            zero_point: (min + negative_levels).min(max),
        }
    }

    /// Returns the least and the greatest value that a fit can represent.
    pub fn ends(&self, fit: Fit) -> [f32; 2] {
        [self.spec.min, self.spec.max].map(|level| (level - fit.zero_point) * fit.scale)
    }

    /// Returns the distance from the lowest level to the highest.
    pub fn steps(&self) -> f32 {
        self.spec.max - self.spec.min
    }
}

/// Returns the nearest scale that is a positive normal number of this float type.
pub fn storable(scale: f32, float_type: DType) -> f32 {
    match float_type {
        DType::Float16 => Tensor::scalar(scale.clamp(2f32.powi(-14), 65504.0))
            .cast(float_type)
            .to_f32()[0],
        _ => scale.clamp(f32::MIN_POSITIVE, f32::MAX),
    }
}

/// Returns the least and the greatest of these values, ignoring NaN.
pub fn extremes(values: &[f32]) -> [f32; 2] {
    // Lanes, and comparisons instead of `min`, let this vectorize.
    let mut lows = [f32::INFINITY; 8];
    let mut highs = [f32::NEG_INFINITY; 8];
    for chunk in values.chunks(8) {
        for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(chunk) {
            *low = if value < *low { value } else { *low };
            *high = if value > *high { value } else { *high };
        }
    }
    [
        lows.into_iter().fold(f32::INFINITY, f32::min),
        highs.into_iter().fold(f32::NEG_INFINITY, f32::max),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_always_holds_zero_and_never_overflows() {
        let spec = |dtype| QuantSpec::per_tensor(dtype).unwrap();
        let free = Grid {
            spec: spec(DType::UInt8),
            zero_point: None,
        };
        assert_eq!(
            free.covering(-1.0, 4.1),
            Fit {
                scale: 0.02,
                zero_point: 50.0
            }
        );
        assert_eq!(
            free.covering(2.0, 255.0),
            Fit {
                scale: 1.0,
                zero_point: 0.0
            }
        );
        assert!(free.covering(f32::MIN, f32::MAX).scale.is_finite());
        assert_eq!(
            Grid::symmetric(spec(DType::Int8)).covering(-254.0, 3.0),
            Fit {
                scale: 2.0,
                zero_point: 0.0
            }
        );
        assert_eq!(
            Grid::symmetric(spec(DType::UInt8)).covering(-254.0, 3.0),
            Fit {
                scale: 2.0,
                zero_point: 128.0
            }
        );
        assert_eq!(
            Grid::symmetric(spec(DType::Int4))
                .covering(-16.0, 3.0)
                .scale,
            2.0
        );
    }
}
