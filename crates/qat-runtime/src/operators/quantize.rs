//! FakeQuant and its gradient.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::tensor::IndexingUpdateOp;
use qat_graph::{MiniFloat, QuantSpec, QuantSpecExt, Tensor};

use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, single};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(Some(match kind {
        "qat.FakeQuant" => {
            let quantizer = Quantizer::new(setup)?;
            single(move |operands| {
                let levels = quantizer.levels(operands, 0);
                levels.centred * levels.scale
            })
        }
        "qat.FakeQuantGrad" => {
            let (quantizer, wants_scale) = (Quantizer::new(setup)?, setup.wants(1));
            Box::new(move |operands| {
                let (dy, levels) = (operands.take(0).reshape(&quantizer.shape), quantizer.levels(operands, 1));
                let mut gradients = vec![dy.clone().only_where(levels.inside.clone())];
                if wants_scale {
                    gradients.push(quantizer.collect(dy * (levels.centred - levels.ratio.only_where(levels.inside))));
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
    // Veltkamp's splitting keeps the leading bits of a normal number. Subnormal values lie on a fixed grid.
    let magnified = x.clone() * (2f32.powi(23 - format.mantissa_bits) + 1.0);
    let normal = magnified.clone() - (magnified - x.clone());
    let step = format.min_normal() * 2f32.powi(-format.mantissa_bits);
    let is_subnormal = x.scalar_like(format.min_normal()).greater(x.clone().map(B::float_abs));
    normal.replaced(is_subnormal, (x / step).map(B::float_round) * step)
}

struct Quantizer<B: Backend> {
    spec: QuantSpec,
    /// `[outer, channels, inner]`.
    shape: [usize; 3],
    /// For blocked scales, the block of each channel.
    blocks: Option<Array<B>>,
}

struct Levels<B: Backend> {
    scale: Array<B>,
    /// `x / scale`.
    ratio: Array<B>,
    /// The clamped level, less the zero point.
    centred: Array<B>,
    /// Where clamping changed nothing.
    inside: Array<B>,
}

impl<B: Backend> Quantizer<B> {
    fn new(setup: &Setup<B>) -> Result<Self> {
        let spec = QuantSpec::of_fake_quant(setup.node())?;
        let shape = spec.split(&setup.output_shape());
        let blocks = || Tensor::from_i64(&[shape[1]], (0..shape[1]).map(|at| (at / spec.block_size) as i64).collect());
        Ok(Self { spec, shape, blocks: (spec.block_size > 0).then(|| setup.upload(blocks())) })
    }

    fn blocked_shape(&self) -> [usize; 3] {
        [self.shape[0], self.shape[1].div_ceil(self.spec.block_size), self.shape[2]]
    }

    /// Makes a scale or zero point broadcast over the tensor.
    fn spread(&self, parameter: Array<B>) -> Array<B> {
        match &self.blocks {
            Some(blocks) => parameter.to_float().reshape(&self.blocked_shape()).select(1, blocks.clone()),
            None => parameter.to_float().reshape(&[1, self.shape[1], 1]),
        }
    }

    /// Sums the terms under each scale.
    fn collect(&self, terms: Array<B>) -> Array<B> {
        let Some(blocks) = self.blocks.clone() else { return terms.sum(&[0, 2]) };
        let zeros = terms.zeros(&self.blocked_shape());
        zeros.map(|zeros| B::float_select_assign(zeros, 1, blocks.int(), terms.float(), IndexingUpdateOp::Add))
    }

    /// x, scale and zero point start at operand `first`.
    fn levels(&self, operands: &mut Operands<B>, first: usize) -> Levels<B> {
        let (scale, zero_point) = (self.spread(operands.take(first + 1)), self.spread(operands.take(first + 2)));
        let (ratio, format) = (operands.take(first).reshape(&self.shape) / scale.clone(), self.spec.dtype.mini_float());
        let unclamped =
            if format.is_none() { ratio.clone().map(B::float_round) } else { ratio.clone() } + zero_point.clone();
        let clamped = unclamped.clone().clamp(self.spec.min, self.spec.max);
        let inside = clamped.clone().equal(unclamped);
        Levels { scale, ratio, centred: format.into_iter().fold(clamped, round_to_mini_float) - zero_point, inside }
    }
}
