//! Lowers FakeQuant and its gradient, to terms that the two share.

use qat_expr::chain::Function::*;
use qat_expr::chain::{FloatFormat, Fold, Folding, Kind, Read, Store, TermId};
use qat_graph::{QuantSpec, QuantSpecExt};

use super::Lowering;

/// The terms of quantizing one element.
struct LevelTerms {
    spec: QuantSpec,
    scale: TermId,
    /// `x / scale`.
    ratio: TermId,
    /// The clamped level, less the zero point.
    level: TermId,
    /// Whether clamping changed nothing.
    inside: TermId,
}

impl Lowering<'_> {
    pub(super) fn fake_quant(&mut self) -> Option<()> {
        let levels = self.levels(0)?;
        let y = self.apply(Dequantize, &[levels.level, levels.scale]);
        self.write(0, y, Store::Each);
        Some(())
    }

    /// Lowers the straight-through gradient of `x`, and the scale's gradient if it is wanted.
    pub(super) fn fake_quant_gradient(&mut self) -> Option<()> {
        let dy = self.input(0);
        let levels = self.levels(1)?;
        let zero = self.chain.float(0.0);
        let dx = self.apply(Select, &[levels.inside, dy, zero]);
        self.write(0, dx, Store::Each);
        if self.step.wanted.get(1) == Some(&true) {
            let passed = self.apply(Select, &[levels.inside, levels.ratio, zero]);
            let slope = self.apply(Sub, &[levels.level, passed]);
            let term = self.apply(Mul, &[dy, slope]);
            let [outer, channels, inner] = levels.spec.split(&self.chain.shape);
            let others: Vec<usize> = (0..self.chain.shape.len())
                .filter(|&axis| Some(axis) != levels.spec.axis)
                .collect();
            let fold = match levels.spec.block_size {
                0 => Fold::over_axes(Folding::Sum, &self.chain.shape, &others)?,
                block => Fold {
                    block,
                    blocked_axis: levels.spec.axis,
                    ..Fold::sum([1, outer, channels, inner])
                },
            };
            self.write(1, term, Store::Fold(fold));
        }
        Some(())
    }

    /// Adds the terms of quantizing. `x`, the scale and the zero point are the operands from
    /// `first` on.
    fn levels(&mut self, first: usize) -> Option<LevelTerms> {
        let mut spec = QuantSpec::of_fake_quant(&self.step.node).ok()?;
        spec.block_size = spec
            .axis
            .map_or(0, |axis| spec.block_size.min(self.chain.shape[axis]));
        let x = self.input(first);
        let format = FloatFormat::of(spec.dtype);
        let [scale, zero_point] =
            [first + 1, first + 2].map(|index| self.quantizer_parameter(index, &spec));
        let ratio = self.apply(Ratio(format), &[x, scale]);
        let arguments = [
            ratio,
            zero_point,
            self.chain.float(spec.min),
            self.chain.float(spec.max),
        ];
        let level = self.apply(Level(format), &arguments);
        let inside = self.apply(Inside(format), &arguments);
        Some(LevelTerms {
            spec,
            scale,
            ratio,
            level,
            inside,
        })
    }

    /// Returns the float term of a scale or zero point, which is the operand at `index`.
    fn quantizer_parameter(&mut self, index: usize, spec: &QuantSpec) -> TermId {
        let slot = self.required(index);
        let kind = Kind::of(self.plan.values[slot].dtype);
        let term = match spec.axis {
            None => self.input(index),
            Some(axis) if spec.block_size == 0 => self.chain.read_along(slot, Some(axis), kind),
            Some(axis) => {
                let read = Read {
                    slot,
                    shape: self.plan.shape(slot),
                    block: Some((axis, spec.block_size)),
                    is_packed: false,
                };
                self.chain.read(read, kind)
            }
        };
        self.convert(term, Kind::Float)
    }
}
