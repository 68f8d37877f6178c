//! What a quantizer is, and the reference quantization arithmetic. Kernels and export must agree
//! with that arithmetic bit for bit.

use crate::dtype::DType;
use crate::shape::{Dim, show_dims};
use anyhow::{Result, bail, ensure};

/// A quantizer's type, range and granularity: all but the values of its scale and zero point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantSpec {
    /// The type of the quantized values.
    pub dtype: DType,
    /// The lowest level. It is above that of `dtype` where the model clips the integers.
    pub min: f32,
    /// The highest level. It is below that of `dtype` where the model clips the integers.
    pub max: f32,
    /// The axis along which the scale varies, or `None` for one scale per tensor.
    pub axis: Option<usize>,
    /// How many positions along `axis` share a scale, or 0 for one scale per slice along `axis`.
    pub block_size: usize,
}

impl QuantSpec {
    /// Whether it has at most 32 levels, which is 5 bits.
    pub fn is_narrow(&self) -> bool {
        self.max - self.min < 32.0
    }

    /// Returns the quantizer that has one scale and uses the whole range of `dtype`.
    pub fn per_tensor(dtype: DType) -> Result<Self> {
        let (min, max) = match (dtype.integer_range(), dtype.mini_float()) {
            (Some((min, max)), _) if dtype.bits() <= 32 => (min as f32, max as f32),
            (_, Some(format)) => (-format.max(), format.max()),
            _ => bail!("quantizing to {dtype} is not supported"),
        };
        Ok(Self {
            dtype,
            min,
            max,
            axis: None,
            block_size: 0,
        })
    }

    /// Checks that a scale or zero point of shape `parameter` covers a tensor of shape `x`.
    pub fn check_shapes(&self, x: &[Dim], parameter: &[Dim]) -> Result<()> {
        let fits = |expected: &[Dim]| {
            let agree = |(a, b): (&Dim, &Dim)| a.may_equal(*b);
            expected.len() == parameter.len() && expected.iter().zip(parameter).all(agree)
        };
        let covered = match self.axis {
            None => parameter.iter().all(|&dim| dim == Dim::Known(1)),
            Some(axis) if axis >= x.len() => false,
            Some(axis) if self.block_size == 0 => fits(&x[axis..=axis]),
            Some(axis) => {
                let mut blocks = x.to_vec();
                blocks[axis] = x[axis]
                    .known()
                    .map(|size| size.div_ceil(self.block_size))
                    .into();
                fits(&blocks)
            }
        };
        ensure!(
            covered,
            "a scale or zero point of shape {} does not fit a tensor of shape {}, {}",
            show_dims(parameter),
            show_dims(x),
            self.granularity()
        );
        Ok(())
    }

    /// Describes the granularity for a message: `per tensor`, `per axis 0` or
    /// `per block of 32 on axis 1`.
    pub fn granularity(&self) -> String {
        match (self.axis, self.block_size) {
            (None, _) => "per tensor".into(),
            (Some(axis), 0) => format!("per axis {axis}"),
            (Some(axis), size) => format!("per block of {size} on axis {axis}"),
        }
    }

    /// Splits a shape into `[outer, channels, inner]` around the quantized axis.
    pub fn split(&self, shape: &[usize]) -> [usize; 3] {
        match self.axis {
            None => [1, 1, shape.iter().product()],
            Some(axis) => [
                shape[..axis].iter().product(),
                shape[axis],
                shape[axis + 1..].iter().product(),
            ],
        }
    }

    /// Returns the shape of the scale for a tensor of this shape.
    pub fn scale_shape(&self, shape: &[usize]) -> Vec<usize> {
        match self.axis {
            None => Vec::new(),
            Some(axis) if self.block_size == 0 => vec![shape[axis]],
            Some(axis) => {
                let mut blocks = shape.to_vec();
                blocks[axis] = shape[axis].div_ceil(self.block_size);
                blocks
            }
        }
    }

    /// Yields, for each element of a tensor of this shape, the position of its scale.
    pub fn scale_positions(&self, shape: &[usize]) -> impl Iterator<Item = usize> + use<> {
        let [outer, channels, inner] = self.split(shape);
        let block = self.block_size;
        (0..outer * channels).flat_map(move |row| {
            // Blocked scales also vary along the inner axes.
            let (first, step) = match block {
                0 => (row % channels, 0),
                _ => (
                    (row / channels * channels.div_ceil(block) + row % channels / block) * inner,
                    1,
                ),
            };
            (0..inner).map(move |offset| first + offset * step)
        })
    }

    /// Quantizes one value, as QuantizeLinear does. It divides, because multiplying by `1 / scale`
    /// rounds differently.
    pub fn level(&self, x: f32, scale: f32, zero_point: f32) -> f32 {
        let rounded = match self.dtype.mini_float() {
            Some(format) => format.round(x / scale),
            None => (x / scale).round_ties_even(),
        };
        (rounded + zero_point).clamp(self.min, self.max)
    }

    /// Returns the greatest value of an integer type, and infinity for others. That of int32 is not
    /// a float32, so `max` and levels can lie just above it.
    pub fn top_level(&self) -> f64 {
        self.dtype
            .integer_range()
            .map_or(f64::INFINITY, |(_, max)| max as f64)
    }

    /// Replaces the elements of a tensor by their levels, as QuantizeLinear does. The shapes must
    /// have passed [`QuantSpec::check_shapes`].
    pub fn quantize_in_place(
        &self,
        values: &mut [f32],
        shape: &[usize],
        scale: &[f32],
        zero_point: &[f32],
    ) {
        self.map(values, shape, scale, zero_point, |x, scale, zero_point| {
            self.level(x, scale, zero_point)
        });
    }

    /// Replaces the levels of a tensor by the values that they stand for, as DequantizeLinear does.
    /// The shapes must have passed [`QuantSpec::check_shapes`].
    pub fn dequantize_in_place(
        &self,
        levels: &mut [f32],
        shape: &[usize],
        scale: &[f32],
        zero_point: &[f32],
    ) {
        self.map(
            levels,
            shape,
            scale,
            zero_point,
            |level, scale, zero_point| (level - zero_point) * scale,
        );
    }

    /// Replaces each element by `f` of itself, its scale and its zero point.
    fn map(
        &self,
        values: &mut [f32],
        shape: &[usize],
        scale: &[f32],
        zero_point: &[f32],
        f: impl Fn(f32, f32, f32) -> f32,
    ) {
        if self.block_size > 0 {
            let positions = values.iter_mut().zip(self.scale_positions(shape));
            positions.for_each(|(value, at)| *value = f(*value, scale[at], zero_point[at]));
            return;
        }
        // Without blocks no position needs computing, and both inner loops vectorize.
        let [_, channels, inner] = self.split(shape);
        let parameters = || scale.iter().zip(zero_point);
        for slices in values.chunks_mut((channels * inner).max(1)) {
            if inner == 1 {
                slices
                    .iter_mut()
                    .zip(parameters())
                    .for_each(|(value, (&s, &z))| *value = f(*value, s, z));
                continue;
            }
            for (slice, (&s, &z)) in slices.chunks_mut(inner).zip(parameters()) {
                slice.iter_mut().for_each(|value| *value = f(*value, s, z));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divides_and_rounds_ties_to_even_before_adding_the_zero_point() {
        let spec = QuantSpec::per_tensor(DType::Int8).unwrap();
        assert_eq!(spec.level(1.55, 0.1, 0.0), 15.0);
        assert_eq!(
            [0.5, 1.5, 2.5].map(|x| spec.level(x, 1.0, 1.0)),
            [1.0, 3.0, 3.0]
        );
        assert_eq!(
            [-1e9, 1e9].map(|x| spec.level(x, 1.0, 0.0)),
            [-128.0, 127.0]
        );
        assert!(spec.level(f32::NAN, 1.0, 0.0).is_nan());
    }

    #[test]
    fn scales_spread_per_axis_and_per_block() {
        let per_axis = QuantSpec {
            axis: Some(1),
            ..QuantSpec::per_tensor(DType::Int8).unwrap()
        };
        assert_eq!(
            per_axis.scale_positions(&[2, 2, 2]).collect::<Vec<_>>(),
            [0, 0, 1, 1, 0, 0, 1, 1]
        );
        let blocked = QuantSpec {
            axis: Some(0),
            block_size: 2,
            ..per_axis
        };
        assert_eq!(
            blocked.scale_positions(&[3, 2]).collect::<Vec<_>>(),
            [0, 1, 0, 1, 2, 3]
        );
        assert!(
            blocked
                .check_shapes(
                    &[Dim::Known(3), Dim::Known(2)],
                    &[Dim::Known(1), Dim::Known(2)]
                )
                .is_err()
        );
    }
}
