//! Softmax, normalization and their gradients as chains that fold rows.

use qat_graph::operators::reduce;

use super::Function::*;
use super::lower::Lowering;
use super::{Chain, Kind, Store, TermId};

/// A device keeps a row of every live term in its cache.
const LONGEST_ROW: usize = 1 << 16;

impl Lowering<'_> {
    /// Changes nothing unless it succeeds.
    pub(super) fn along_rows(&mut self, kind: &str) -> Option<()> {
        let (site, node) = (self.plan.site(self.step), &self.step.node);
        let shape = self.plan.shape(self.step.operand(0)?);
        let row_axes: Vec<usize> = match kind {
            "Softmax" | "LogSoftmax" => vec![site.axis(-1).ok()?],
            "qat.Standardize" | "qat.StandardizeGrad" => (site.axis(-1).ok()?..shape.len()).collect(),
            // As in the gradient of a softmax, where the sum is spread over its row again.
            "ReduceSum" if shape.len() == self.chain.shape.len() => {
                reduce::axes(&site).ok().filter(|axes| axes.len() == 1 && axes[0] + 1 == shape.len())?
            }
            _ => return None,
        };
        let length: usize = row_axes.iter().map(|&axis| shape[axis]).product();
        (length <= LONGEST_ROW && Kind::of(site.input(0).dtype) == Kind::Float).then_some(())?;
        self.chain = Chain { row_axes, ..Chain::over(&shape) };

        let x = self.input(0);
        let centered = |lowering: &mut Self| match node.flag("center") {
            true => {
                let mean = lowering.row_mean(x, length);
                lowering.apply(Sub, &[x, mean])
            }
            false => x,
        };
        match kind {
            "ReduceSum" => {
                let sum = self.apply(RowSum, &[x]);
                self.write(0, sum, Store::PerRow);
            }
            "qat.Standardize" => {
                let x = centered(self);
                let square = self.apply(Mul, &[x, x]);
                let variance = self.row_mean(square, length);
                let padded = self.with(Add, variance, node.float("epsilon").unwrap_or(0.0));
                let (deviation, one) = (self.apply(Sqrt, &[padded]), self.chain.float(1.0));
                let [y, inverse] = [x, one].map(|dividend| self.apply(Div, &[dividend, deviation]));
                self.write(0, y, Store::Each);
                if self.step.results.len() > 1 {
                    self.write(1, inverse, Store::PerRow);
                }
            }
            "qat.StandardizeGrad" => {
                let (y, inverse) = (self.input(1), self.input(2));
                let product = self.apply(Mul, &[x, y]);
                let mean = self.row_mean(product, length);
                let (dy, along_y) = (centered(self), self.apply(Mul, &[y, mean]));
                let rest = self.apply(Sub, &[dy, along_y]);
                let dx = self.apply(Mul, &[rest, inverse]);
                self.write(0, dx, Store::Each);
            }
            _ => {
                let y = self.softmax(x, kind == "LogSoftmax");
                self.write(0, y, Store::Each);
            }
        }
        Some(())
    }

    fn softmax(&mut self, x: TermId, is_log: bool) -> TermId {
        let peak = self.apply(RowMax, &[x]);
        let shifted = self.apply(Sub, &[x, peak]);
        let exponential = self.apply(Exp, &[shifted]);
        let sum = self.apply(RowSum, &[exponential]);
        if !is_log {
            return self.apply(Div, &[exponential, sum]);
        }
        let logarithm = self.apply(Log, &[sum]);
        self.apply(Sub, &[shifted, logarithm])
    }

    fn row_mean(&mut self, x: TermId, length: usize) -> TermId {
        let sum = self.apply(RowSum, &[x]);
        self.with(Div, sum, length as f32)
    }
}
