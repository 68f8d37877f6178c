//! Lowers softmax, normalization and their gradients to chains that reduce rows.

use qat_expr::chain::Function::*;
use qat_expr::chain::{Chain, Kind, Store, TermId};
use qat_graph::operators::reduce;

use super::Lowering;

impl Lowering<'_> {
    /// Returns the axes of the step's rows, if it can be a chain that reduces rows.
    pub(super) fn row_axes(&self, kind: &str) -> Option<Vec<usize>> {
        let ctx = self.plan.ctx(self.step);
        let shape = self.plan.shape(self.step.operand(0)?);
        let row_axes: Vec<usize> = match kind {
            "Softmax" | "LogSoftmax" => vec![ctx.axis(-1).ok()?],
            "qat.Standardize" | "qat.StandardizeGrad" => {
                (ctx.axis(-1).ok()?..shape.len()).collect()
            }
            // As in the gradient of a softmax, where the sum is spread over its row again.
            "ReduceSum" if shape.len() == self.chain.shape.len() => reduce::axes(&ctx)
                .ok()
                .filter(|axes| axes.len() == 1 && axes[0] + 1 == shape.len())?,
            _ => return None,
        };
        let is_float = Kind::of(ctx.input(0).dtype) == Kind::Float;
        (is_float && row_length(&shape, &row_axes) <= self.target.max_row_length)
            .then_some(row_axes)
    }

    /// Lowers a step for which [`Lowering::row_axes`] has found these axes.
    pub(super) fn along_rows(&mut self, kind: &str, row_axes: Vec<usize>) {
        self.chain = Chain {
            row_axes,
            ..Chain::over(&self.plan.shape(self.required(0)))
        };
        let x = self.input(0);
        match kind {
            "ReduceSum" => {
                let sum = self.apply(RowSum, &[x]);
                self.write(0, sum, Store::PerRow);
            }
            "qat.Standardize" => self.standardize(x),
            "qat.StandardizeGrad" => self.standardize_gradient(x),
            _ => self.softmax(kind, x),
        }
    }

    /// Writes `x` over its standard deviation, and the inverse of that deviation if the step has a
    /// second result.
    fn standardize(&mut self, x: TermId) {
        let x = self.centered(x);
        let square = self.apply(Mul, &[x, x]);
        let variance = self.row_mean(square);
        let padded = self.with(
            Add,
            variance,
            self.step.node.float("epsilon").unwrap_or(0.0),
        );
        let deviation = self.apply(Sqrt, &[padded]);
        let one = self.chain.float(1.0);
        let y = self.apply(Div, &[x, deviation]);
        let inverse = self.apply(Div, &[one, deviation]);
        self.write(0, y, Store::Each);
        if self.step.results.len() > 1 {
            self.write(1, inverse, Store::PerRow);
        }
    }

    /// Writes `(dy - mean(dy) - y * mean(dy * y)) * inverse`, without `mean(dy)` where the node
    /// does not center.
    fn standardize_gradient(&mut self, dy: TermId) {
        let y = self.input(1);
        let inverse = self.input(2);
        let product = self.apply(Mul, &[dy, y]);
        let mean = self.row_mean(product);
        let centered = self.centered(dy);
        let along_y = self.apply(Mul, &[y, mean]);
        let rest = self.apply(Sub, &[centered, along_y]);
        let dx = self.apply(Mul, &[rest, inverse]);
        self.write(0, dx, Store::Each);
    }

    /// Writes Softmax or LogSoftmax, as `kind` says.
    fn softmax(&mut self, kind: &str, x: TermId) {
        let peak = self.apply(RowMax, &[x]);
        let shifted = self.apply(Sub, &[x, peak]);
        let exponential = self.apply(Exp, &[shifted]);
        let sum = self.apply(RowSum, &[exponential]);
        let y = if kind == "LogSoftmax" {
            let logarithm = self.apply(Log, &[sum]);
            self.apply(Sub, &[shifted, logarithm])
        } else {
            self.apply(Div, &[exponential, sum])
        };
        self.write(0, y, Store::Each);
    }

    /// Subtracts the row's mean, if the node centers.
    fn centered(&mut self, x: TermId) -> TermId {
        if !self.step.node.flag("center") {
            return x;
        }
        let mean = self.row_mean(x);
        self.apply(Sub, &[x, mean])
    }

    fn row_mean(&mut self, x: TermId) -> TermId {
        let sum = self.apply(RowSum, &[x]);
        self.with(
            Div,
            sum,
            row_length(&self.chain.shape, &self.chain.row_axes) as f32,
        )
    }
}

fn row_length(shape: &[usize], row_axes: &[usize]) -> usize {
    row_axes.iter().map(|&axis| shape[axis]).product()
}
