//! Quantizers as nodes describe them, and as they act on tensors.

use anyhow::{Context, Result, ensure};
use qat_expr::{DType, QuantSpec};

use crate::fact::Fact;
use crate::graph::{Attribute, Node};
use crate::tensor::Tensor;

/// The methods of [`QuantSpec`] that need a node or a tensor, which its own crate does not know.
pub trait QuantSpecExt: Sized {
    /// Reads the quantizer of a QuantizeLinear or DequantizeLinear node.
    fn of_linear(node: &Node, dtype: DType, x: &Fact, scale: &Fact) -> Result<Self>;

    /// Reads the quantizer of a FakeQuant node or its gradient.
    fn of_fake_quant(node: &Node) -> Result<Self>;

    /// Returns the attributes of a FakeQuant node that has this quantizer.
    fn to_attributes(self) -> Vec<Attribute>;

    /// Computes QuantizeLinear. The shapes must have passed [`QuantSpec::check_shapes`].
    fn quantize(&self, x: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor;

    /// Computes DequantizeLinear, to float32.
    fn dequantize(&self, levels: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor;
}

impl QuantSpecExt for QuantSpec {
    fn of_linear(node: &Node, dtype: DType, x: &Fact, scale: &Fact) -> Result<Self> {
        let mut spec = Self::per_tensor(dtype)?;
        // A single scale is per tensor whatever `axis` says.
        if scale.count() != Some(1) {
            spec.axis = Some(x.axis(node.int("axis").unwrap_or(1))?);
            spec.block_size = block_size(node)?;
        }
        spec.check_shapes(&x.shape, &scale.shape)?;
        Ok(spec)
    }

    fn of_fake_quant(node: &Node) -> Result<Self> {
        let dtype = DType::from_onnx(
            node.int("dtype")
                .context("it lacks the attribute 'dtype'")?,
        );
        let whole = Self::per_tensor(dtype)?;
        let min = node.float("quant_min").unwrap_or(whole.min);
        let max = node.float("quant_max").unwrap_or(whole.max);
        ensure!(min <= max, "its range {min} to {max} is empty");
        let axis = node
            .int("axis")
            .map(usize::try_from)
            .transpose()
            .ok()
            .context("its axis is negative")?;
        Ok(Self {
            dtype,
            min,
            max,
            axis,
            block_size: block_size(node)?,
        })
    }

    fn to_attributes(self) -> Vec<Attribute> {
        let mut attributes = vec![
            Attribute::new("dtype", self.dtype.to_onnx()),
            Attribute::new("quant_min", self.min),
            Attribute::new("quant_max", self.max),
        ];
        if let Some(axis) = self.axis {
            attributes.push(Attribute::new("axis", axis));
        }
        if self.block_size > 0 {
            attributes.push(Attribute::new("block_size", self.block_size));
        }
        attributes
    }

    fn quantize(&self, x: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor {
        let mut levels = x.to_f32().into_owned();
        self.quantize_in_place(
            &mut levels,
            x.shape(),
            &scale.to_f32(),
            &zero_point.to_f32(),
        );
        let top = self.top_level();
        Tensor::from_reals(
            self.dtype,
            x.shape(),
            levels.into_iter().map(|level| f64::from(level).min(top)),
        )
    }

    fn dequantize(&self, levels: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Tensor {
        let mut values = levels.to_f32().into_owned();
        self.dequantize_in_place(
            &mut values,
            levels.shape(),
            &scale.to_f32(),
            &zero_point.to_f32(),
        );
        Tensor::from_f32(levels.shape(), values)
    }
}

/// Reads the attribute `block_size`, which is 0 for a quantizer without blocks.
fn block_size(node: &Node) -> Result<usize> {
    let size = node.int("block_size").unwrap_or(0);
    usize::try_from(size)
        .ok()
        .with_context(|| format!("its block_size {size} is negative"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int32_saturates_without_wrapping() {
        let spec = QuantSpec::per_tensor(DType::Int32).unwrap();
        let levels = spec.quantize(
            &Tensor::scalar(1e20),
            &Tensor::scalar(1.0),
            &Tensor::scalar(0.0),
        );
        assert_eq!(*levels.to_i64(), [i32::MAX.into()]);
    }
}
