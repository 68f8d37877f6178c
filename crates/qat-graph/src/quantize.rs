//! The reference quantization arithmetic. Kernels and export must agree with it bit for bit.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Attribute, DType, Dim, Fact, Node, Tensor, show_dims};

/// All that a quantizer is, apart from the values of its scale and zero point. Part of the artifact format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuantSpec {
    /// The type of the quantized values.
    pub dtype: DType,
    /// The lowest level. It is above that of `dtype` where the model clips the integers.
    pub min: f32,
    pub max: f32,
    /// `None` for one scale per tensor.
    pub axis: Option<usize>,
    /// How many positions along `axis` share a scale; 0 for one scale per slice along `axis`.
    pub block_size: usize,
}

impl QuantSpec {
    /// One scale, and the whole range of the type.
    pub fn per_tensor(dtype: DType) -> Result<Self> {
        let integers = dtype.integer_range().filter(|_| dtype.bits() <= 32).map(|(min, max)| (min as f32, max as f32));
        let range = integers.or(dtype.mini_float().map(|format| (-format.max(), format.max())));
        let (min, max) = range.with_context(|| format!("quantizing to {dtype} is not supported"))?;
        Ok(Self { dtype, min, max, axis: None, block_size: 0 })
    }

    /// The quantizer of a QuantizeLinear or DequantizeLinear node.
    pub fn of_linear(node: &Node, dtype: DType, x: &Fact, scale: &Fact) -> Result<Self> {
        let mut spec = Self::per_tensor(dtype)?;
        // A single scale is per tensor whatever `axis` says.
        if scale.count() != Some(1) {
            spec.axis = Some(x.axis(node.int("axis").unwrap_or(1))?);
            spec.block_size = block_size(node)?;
        }
        spec.check_shapes(&x.shape, &scale.shape)?;
        Ok(spec)
    }

    /// The quantizer of a FakeQuant node or its gradient.
    pub fn of_fake_quant(node: &Node) -> Result<Self> {
        let dtype = DType::from_onnx(node.int("dtype").context("it lacks the attribute 'dtype'")?);
        let whole = Self::per_tensor(dtype)?;
        let (min, max) = (node.float("quant_min").unwrap_or(whole.min), node.float("quant_max").unwrap_or(whole.max));
        ensure!(min <= max, "its range {min} to {max} is empty");
        let axis = node.int("axis").map(usize::try_from).transpose().ok().context("its axis is negative")?;
        Ok(Self { dtype, min, max, axis, block_size: block_size(node)? })
    }

    pub fn to_attributes(self) -> Vec<Attribute> {
        let mut attributes = vec![
            Attribute::new("dtype", self.dtype.to_onnx()),
            Attribute::new("quant_min", self.min),
            Attribute::new("quant_max", self.max),
        ];
        attributes.extend(self.axis.map(|axis| Attribute::new("axis", axis)));
        attributes.extend((self.block_size > 0).then(|| Attribute::new("block_size", self.block_size)));
        attributes
    }

    /// Checks that a scale or zero point of this shape covers `x`.
    pub fn check_shapes(&self, x: &[Dim], parameter: &[Dim]) -> Result<()> {
        let fits = |expected: &[Dim]| {
            let agree = |(a, b): (&Dim, &Dim)| a.is_none() || b.is_none() || a == b;
            expected.len() == parameter.len() && expected.iter().zip(parameter).all(agree)
        };
        let covered = match self.axis {
            None => parameter.iter().all(|&dim| dim == Some(1)),
            Some(axis) if axis >= x.len() => false,
            Some(axis) if self.block_size == 0 => fits(&x[axis..=axis]),
            Some(axis) => {
                let mut blocks = x.to_vec();
                blocks[axis] = x[axis].map(|size| size.div_ceil(self.block_size));
                fits(&blocks)
            }
        };
        let (parameter, x, granularity) = (show_dims(parameter), show_dims(x), self.granularity());
        ensure!(
            covered,
            "a scale or zero point of shape {parameter} does not fit a tensor of shape {x}, {granularity}"
        );
        Ok(())
    }

    /// For messages: `per tensor`, `per axis 0`, `per block of 32 on axis 1`.
    pub fn granularity(&self) -> String {
        match (self.axis, self.block_size) {
            (None, _) => "per tensor".into(),
            (Some(axis), 0) => format!("per axis {axis}"),
            (Some(axis), size) => format!("per block of {size} on axis {axis}"),
        }
    }

    /// A shape as `[outer, channels, inner]` around the quantized axis.
    pub fn split(&self, shape: &[usize]) -> [usize; 3] {
        match self.axis {
            None => [1, 1, shape.iter().product()],
            Some(axis) => [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()],
        }
    }

    /// The shape of the scale for a tensor of this shape.
    pub fn scale_shape(&self, shape: &[usize]) -> Vec<usize> {
        let in_blocks =
            |axis: usize| [&shape[..axis], &[shape[axis].div_ceil(self.block_size)], &shape[axis + 1..]].concat();
        self.axis.map_or_else(Vec::new, |axis| if self.block_size == 0 { vec![shape[axis]] } else { in_blocks(axis) })
    }

    /// For each element of a tensor of this shape, the position of its scale.
    pub fn scale_positions(&self, shape: &[usize]) -> impl Iterator<Item = usize> + use<> {
        let ([outer, channels, inner], block) = (self.split(shape), self.block_size);
        (0..outer * channels).flat_map(move |row| {
            let (first, step) = match block {
                0 => (row % channels, 0),
                _ => ((row / channels * channels.div_ceil(block) + row % channels / block) * inner, 1),
            };
            (0..inner).map(move |offset| first + offset * step)
        })
    }

    /// QuantizeLinear of one value. It divides, because multiplying by `1 / scale` rounds differently.
    pub fn level(&self, x: f32, scale: f32, zero_point: f32) -> f32 {
        let rounded = match self.dtype.mini_float() {
            Some(format) => format.round(x / scale),
            None => (x / scale).round_ties_even(),
        };
        (rounded + zero_point).clamp(self.min, self.max)
    }

    /// The greatest value of the type. That of int32 is not a float32, so `max` and levels can lie just above it.
    pub fn top_level(&self) -> f64 {
        self.dtype.integer_range().map_or(f64::INFINITY, |(_, max)| max as f64)
    }

    /// QuantizeLinear. The shapes must have passed [`QuantSpec::check_shapes`].
    pub fn quantize(&self, x: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor {
        let top = self.top_level();
        let levels = self.map(x, scale, zero_point, |x, scale, zero_point| self.level(x, scale, zero_point));
        Tensor::from_reals(self.dtype, x.shape(), levels.into_iter().map(|level| f64::from(level).min(top)))
    }

    /// DequantizeLinear, to float32.
    pub fn dequantize(&self, levels: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor {
        let values = self.map(levels, scale, zero_point, |level, scale, zero_point| (level - zero_point) * scale);
        Tensor::from_f32(levels.shape(), values)
    }

    fn map(&self, x: &Tensor, scale: &Tensor, zero_point: &Tensor, f: impl Fn(f32, f32, f32) -> f32) -> Vec<f32> {
        let (mut values, scale, zero_point) = (x.to_f32().into_owned(), scale.to_f32(), zero_point.to_f32());
        let [_, channels, inner] = self.split(x.shape());
        if self.block_size > 0 {
            let positions = values.iter_mut().zip(self.scale_positions(x.shape()));
            positions.for_each(|(value, at)| *value = f(*value, scale[at], zero_point[at]));
            return values;
        }
        // These two loops vectorize.
        let parameters = || scale.iter().zip(zero_point.iter());
        for slices in values.chunks_mut((channels * inner).max(1)) {
            if inner == 1 {
                slices.iter_mut().zip(parameters()).for_each(|(value, (&s, &z))| *value = f(*value, s, z));
                continue;
            }
            for (slice, (&s, &z)) in slices.chunks_mut(inner).zip(parameters()) {
                slice.iter_mut().for_each(|value| *value = f(*value, s, z));
            }
        }
        values
    }
}

fn block_size(node: &Node) -> Result<usize> {
    let size = node.int("block_size").unwrap_or(0);
    usize::try_from(size).ok().with_context(|| format!("its block_size {size} is negative"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divides_and_rounds_ties_to_even_before_adding_the_zero_point() {
        let spec = QuantSpec::per_tensor(DType::Int8).unwrap();
        assert_eq!(spec.level(1.55, 0.1, 0.0), 15.0);
        assert_eq!([0.5, 1.5, 2.5].map(|x| spec.level(x, 1.0, 1.0)), [1.0, 3.0, 3.0]);
        assert_eq!([-1e9, 1e9].map(|x| spec.level(x, 1.0, 0.0)), [-128.0, 127.0]);
        assert!(spec.level(f32::NAN, 1.0, 0.0).is_nan());
    }

    #[test]
    fn int32_saturates_without_wrapping() {
        let spec = QuantSpec::per_tensor(DType::Int32).unwrap();
        let levels = spec.quantize(&Tensor::scalar(1e20), &Tensor::scalar(1.0), &Tensor::scalar(0.0));
        assert_eq!(*levels.to_i64(), [i32::MAX.into()]);
    }

    #[test]
    fn scales_spread_per_axis_and_per_block() {
        let per_axis = QuantSpec { axis: Some(1), ..QuantSpec::per_tensor(DType::Int8).unwrap() };
        assert_eq!(per_axis.scale_positions(&[2, 2, 2]).collect::<Vec<_>>(), [0, 0, 1, 1, 0, 0, 1, 1]);
        let blocked = QuantSpec { axis: Some(0), block_size: 2, ..per_axis };
        assert_eq!(blocked.scale_positions(&[3, 2]).collect::<Vec<_>>(), [0, 1, 0, 1, 2, 3]);
        assert!(blocked.check_shapes(&[Some(3), Some(2)], &[Some(1), Some(2)]).is_err());
    }
}
