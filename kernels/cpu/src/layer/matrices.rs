//! MatMul and Gemm as a product.

use super::{Layer, Precision};
use crate::product::{Matrix, Product, Rows, Side, Starts};

/// A batch of matrices with any strides, but one of a matrix's two must be 1 or that of a single element.
#[derive(Clone, Debug)]
pub struct Matrices {
    /// The batch axes, which both operands share, and then the two of a matrix.
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    /// For a right operand with a scale for each channel: 0 if those are its rows, and 1 if its columns.
    pub channel_axis: usize,
}

impl Matrices {
    /// Which of a matrix's axes is the depth: 1 on the left, and 0 on the right.
    fn side(&self, depth_axis: usize) -> Side {
        let [sizes, strides] = [&self.shape, &self.strides].map(|all| [all[all.len() - 2], all[all.len() - 1]]);
        let is_adjacent = |axis: usize| strides[axis] == 1 && sizes[axis] > 1;
        let along = [depth_axis, 1 - depth_axis].into_iter().find(|&axis| is_adjacent(axis));
        let along = along.or([depth_axis, 1 - depth_axis].into_iter().find(|&axis| sizes[axis] == 1));
        let along = along.expect("a matrix has no adjacent elements");
        Side {
            source: Matrix::plain(strides[1 - along]),
            is_along_depth: along == depth_axis,
            channel_is_line: self.channel_axis != along,
        }
    }

    /// Makes one tall matrix of the last batch axis and the rows, if they lie so.
    fn stack(&mut self) -> bool {
        let Some(last) = self.shape.len().checked_sub(3) else { return false };
        let (rows, stride) = (self.shape[last + 1], self.strides[last + 1]);
        let is_row_adjacent = self.strides[last + 2] == 1 || self.shape[last + 2] == 1;
        let fits = self.shape[last] == 1 || is_row_adjacent && (rows == 1 || self.strides[last] == rows * stride);
        if fits {
            self.strides[last + 1] = if rows == 1 { self.strides[last] } else { stride };
            self.shape[last + 1] *= self.shape[last];
            _ = (self.shape.remove(last), self.strides.remove(last));
        }
        fits
    }
}

impl Layer {
    /// The result is row-major.
    pub fn matrix_product(mut a: Matrices, mut b: Matrices, precision: Precision) -> Self {
        while b.shape.len() > 2 && (b.strides[b.shape.len() - 3] == 0 || b.shape[b.shape.len() - 3] == 1) && a.stack() {
            _ = (b.strides.remove(b.shape.len() - 3), b.shape.remove(b.shape.len() - 3));
        }
        let axes = a.shape.len() - 2;
        let (rows, depth, columns) = (a.shape[axes], a.shape[axes + 1], b.shape[axes + 1]);
        assert!(a.shape[..axes] == b.shape[..axes] && b.shape[axes] == depth, "cannot multiply {a:?} by {b:?}");
        let starts = |index: usize| {
            let (mut starts, mut rest) = (Starts { output: index * rows * columns, ..Starts::default() }, index);
            for axis in (0..axes).rev() {
                starts.left += rest % a.shape[axis] * a.strides[axis];
                starts.right += rest % a.shape[axis] * b.strides[axis];
                rest /= a.shape[axis];
            }
            starts
        };
        let batch: Vec<Starts> = (0..a.shape[..axes].iter().product()).map(starts).collect();
        let (length, output, allows_bf16) =
            (batch.len() * rows * columns, Rows::Apart(columns), precision == Precision::Bf16);
        Self::of_products(
            vec![Product { rows, columns, depth, left: a.side(1), right: b.side(0), batch, output, allows_bf16 }],
            length,
        )
    }
}
