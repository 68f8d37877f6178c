//! From the values that a quantizer must hold to its scale and zero point.

mod entropy;
mod histogram;
mod weights;

use qat_graph::{DType, QuantSpec, Tensor};

pub use histogram::Histogram;
pub use weights::{WeightFits, refit_weight};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fit {
    pub scale: f32,
    pub zero_point: f32,
}

/// The scales and the zero points as tensors.
pub fn parameter_tensors(fits: &[Fit], shape: &[usize], float: DType, dtype: DType) -> [Tensor; 2] {
    [
        Tensor::from_reals(float, shape, fits.iter().map(|fit| fit.scale.into())),
        Tensor::from_reals(dtype, shape, fits.iter().map(|fit| fit.zero_point.into())),
    ]
}

/// The levels that a quantizer may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub spec: QuantSpec,
    /// `None` if it is free.
    pub zero_point: Option<f32>,
}

impl Grid {
    /// With 0 in the middle. Beyond 4 bits the lowest level stays unused, so that both sides are equal.
    pub fn symmetric(mut spec: QuantSpec) -> Self {
        let middle = ((spec.min + spec.max) / 2.0).ceil() + 0.0;
        if spec.dtype.bits() > 4 {
            spec.min = 2.0 * middle - spec.max;
        }
        Self { spec, zero_point: Some(middle) }
    }

    /// The finest fit that reaches both values, and holds 0 exactly. Its scale is 0 if both are.
    pub fn covering(&self, low: f32, high: f32) -> Fit {
        let (QuantSpec { min, max, .. }, low, high) = (self.spec, low.min(0.0), high.max(0.0));
        let Some(zero_point) = self.zero_point else {
            let scale = (f64::from(high) - f64::from(low)) / f64::from(max - min);
            let below = if scale > 0.0 { (f64::from(-low) / scale).round_ties_even() as f32 } else { 0.0 };
            return Fit { scale: scale as f32, zero_point: (min + below).min(max) };
        };
        let step = |extent: f32, levels: f32| if levels > 0.0 { extent / levels } else { 0.0 };
        Fit { scale: step(high, max - zero_point).max(step(-low, zero_point - min)), zero_point }
    }

    /// The least and the greatest value of a fit.
    pub fn ends(&self, fit: Fit) -> [f32; 2] {
        [self.spec.min, self.spec.max].map(|level| (level - fit.zero_point) * fit.scale)
    }

    pub fn steps(&self) -> f32 {
        self.spec.max - self.spec.min
    }
}

/// The nearest scale that is a positive normal number of this float type.
pub fn storable(scale: f32, float: DType) -> f32 {
    match float {
        DType::Float16 => Tensor::scalar(scale.clamp(2f32.powi(-14), 65504.0)).cast(float).to_f32()[0],
        _ => scale.clamp(f32::MIN_POSITIVE, f32::MAX),
    }
}

pub fn extremes(values: &[f32]) -> [f32; 2] {
    // Lanes, and comparisons instead of `min`, let this vectorize.
    let (mut lows, mut highs) = ([f32::INFINITY; 8], [f32::NEG_INFINITY; 8]);
    for chunk in values.chunks(8) {
        for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(chunk) {
            (*low, *high) = (if value < *low { value } else { *low }, if value > *high { value } else { *high });
        }
    }
    [lows.into_iter().fold(f32::INFINITY, f32::min), highs.into_iter().fold(f32::NEG_INFINITY, f32::max)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_always_holds_zero_and_never_overflows() {
        let spec = |dtype| QuantSpec::per_tensor(dtype).unwrap();
        let free = Grid { spec: spec(DType::UInt8), zero_point: None };
        assert_eq!(free.covering(-1.0, 4.1), Fit { scale: 0.02, zero_point: 50.0 });
        assert_eq!(free.covering(2.0, 255.0), Fit { scale: 1.0, zero_point: 0.0 });
        assert!(free.covering(f32::MIN, f32::MAX).scale.is_finite());
        assert_eq!(Grid::symmetric(spec(DType::Int8)).covering(-254.0, 3.0), Fit { scale: 2.0, zero_point: 0.0 });
        assert_eq!(Grid::symmetric(spec(DType::UInt8)).covering(-254.0, 3.0), Fit { scale: 2.0, zero_point: 128.0 });
        assert_eq!(Grid::symmetric(spec(DType::Int4)).covering(-16.0, 3.0).scale, 2.0);
    }
}
