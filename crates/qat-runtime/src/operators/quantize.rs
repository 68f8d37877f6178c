//! FakeQuant and its gradient.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::tensor::IndexingUpdateOp;
use qat_graph::{MiniFloat, QuantSpec, QuantSpecExt, Tensor};

use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, single};

/// The kernel for FakeQuant or its gradient, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(Some(match kind {
        "qat.FakeQuant" => {
            let quantizer = FakeQuant::new(setup)?;
            single(move |operands| {
                let levels = quantizer.levels(operands, 0);
                levels.centred * levels.scale
            })
        }
        "qat.FakeQuantGrad" => {
            let quantizer = FakeQuant::new(setup)?;
            let wants_scale = setup.wants(1);
            Box::new(move |operands| {
                let dy = operands.take(0).reshape(&quantizer.shape);
                let levels = quantizer.levels(operands, 1);
                let mut gradients = vec![dy.clone().only_where(levels.inside.clone())];
                if wants_scale {
                    // The slope by the scale is the rounding error inside the range, and the
                    // clamped level outside.
                    let slopes = levels.centred - levels.ratio.only_where(levels.inside);
                    gradients.push(quantizer.collect(dy * slopes));
                }
                Ok(gradients)
            })
        }
        _ => return Ok(None),
    }))
}

/// Rounds to the nearest float8 value, ties to even, saturating.
pub fn round_to_mini_float<B: Backend>(x: Array<B>, format: MiniFloat) -> Array<B> {
    let x = x.clamp(-format.max(), format.max());
    // Veltkamp's splitting keeps the leading bits of a normal number. Subnormal values lie on a
    // fixed grid.
    let magnified = x.clone() * (2f32.powi(23 - format.mantissa_bits) + 1.0);
    let normal = magnified.clone() - (magnified - x.clone());
    let step = format.min_normal() * 2f32.powi(-format.mantissa_bits);
    let is_subnormal = x
        .scalar_like(format.min_normal())
        .greater(x.clone().map(B::float_abs));
    normal.replaced(is_subnormal, (x / step).map(B::float_round) * step)
}

/// What a FakeQuant step and its gradient know before they run.
struct FakeQuant<B: Backend> {
    spec: QuantSpec,
    /// The tensor's shape as `[outer, channels, inner]`.
    shape: [usize; 3],
    /// For blocked scales, the block of each channel.
    blocks: Option<Array<B>>,
}

/// A quantized tensor, with the intermediate values that its gradient needs.
struct Quantized<B: Backend> {
    /// The scale, shaped to broadcast over the tensor.
    scale: Array<B>,
    /// The quotient `x / scale`.
    ratio: Array<B>,
    /// The clamped level, less the zero point.
    centred: Array<B>,
    /// A mask of where clamping changed nothing.
    inside: Array<B>,
}

impl<B: Backend> FakeQuant<B> {
    fn new(setup: &Setup<B>) -> Result<Self> {
        let spec = QuantSpec::of_fake_quant(setup.node())?;
        let shape = spec.split(&setup.output_shape());
        let blocks = || {
            Tensor::from_i64(
                &[shape[1]],
                (0..shape[1])
                    .map(|at| (at / spec.block_size) as i64)
                    .collect(),
            )
        };
        Ok(Self {
            spec,
            shape,
            blocks: (spec.block_size > 0).then(|| setup.upload(blocks())),
        })
    }

    /// The shape of a blocked scale, as `[outer, blocks, inner]`.
    fn blocked_shape(&self) -> [usize; 3] {
        [
            self.shape[0],
            self.shape[1].div_ceil(self.spec.block_size),
            self.shape[2],
        ]
    }

    /// Makes a scale or zero point broadcast over the tensor.
    fn spread(&self, parameter: Array<B>) -> Array<B> {
        match &self.blocks {
            Some(blocks) => parameter
                .to_float()
                .reshape(&self.blocked_shape())
                .select(1, blocks.clone()),
            None => parameter.to_float().reshape(&[1, self.shape[1], 1]),
        }
    }

    /// Sums the terms under each scale.
    fn collect(&self, terms: Array<B>) -> Array<B> {
        let Some(blocks) = self.blocks.clone() else {
            return terms.sum(&[0, 2]);
        };
        let zeros = terms.zeros(&self.blocked_shape());
        zeros.map(|zeros| {
            B::float_select_assign(zeros, 1, blocks.int(), terms.float(), IndexingUpdateOp::Add)
        })
    }

    /// Quantizes x. It, the scale and the zero point are the operands from `first` on.
    fn levels(&self, operands: &mut Operands<B>, first: usize) -> Quantized<B> {
        let scale = self.spread(operands.take(first + 1));
        let zero_point = self.spread(operands.take(first + 2));
        let ratio = operands.take(first).reshape(&self.shape) / scale.clone();
        let format = self.spec.dtype.mini_float();
        let rounded = if format.is_none() {
            ratio.clone().map(B::float_round)
        } else {
            ratio.clone()
        };
        let unclamped = rounded + zero_point.clone();
        let clamped = unclamped.clone().clamp(self.spec.min, self.spec.max);
        let inside = clamped.clone().equal(unclamped);
        let level = match format {
            Some(format) => round_to_mini_float(clamped, format),
            None => clamped,
        };
        Quantized {
            scale,
            ratio,
            centred: level - zero_point,
            inside,
        }
    }
}
