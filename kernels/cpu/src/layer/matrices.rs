//! MatMul and Gemm as a batch of GEMMs.

use super::{Algorithm, Layer, Precision};
use crate::gemm::{BatchOffsets, Gemm, Matrix, OperandLayout, OutputRows};

/// The layout of a batch of matrices.
///
/// Any strides are allowed, but one of a matrix's two axes must have a stride of 1 or a size of 1.
#[derive(Clone, Debug)]
pub struct Matrices {
    /// The batch axes, which both operands share, and then the rows and the columns.
    pub shape: Vec<usize>,
    /// The stride of each axis, in elements. It is 0 along a batch axis that is broadcast.
    pub strides: Vec<usize>,
    /// For a right operand with a scale for each channel: 0 if those are its rows, and 1 if its
    /// columns.
    pub channel_axis: usize,
}

impl Matrices {
    /// Describes a matrix as lines. `depth_axis` is 1 for the left operand, and 0 for the right.
    fn side(&self, depth_axis: usize) -> OperandLayout {
        let sizes = &self.shape[self.shape.len() - 2..];
        let strides = &self.strides[self.strides.len() - 2..];
        let axes = [depth_axis, 1 - depth_axis];
        let adjacent = axes
            .into_iter()
            .find(|&axis| strides[axis] == 1 && sizes[axis] > 1);
        let single = axes.into_iter().find(|&axis| sizes[axis] == 1);
        let line_axis = adjacent
            .or(single)
            .expect("a matrix has no adjacent elements");
        OperandLayout {
            source: Matrix::plain(strides[1 - line_axis]),
            is_along_depth: line_axis == depth_axis,
            channel_is_line: self.channel_axis != line_axis,
        }
    }

    /// Returns the last batch axis, if every position along it has the same matrix.
    fn broadcast_batch_axis(&self) -> Option<usize> {
        let axis = self.shape.len().checked_sub(3)?;
        (self.strides[axis] == 0 || self.shape[axis] == 1).then_some(axis)
    }

    /// Merges the last batch axis into the rows, if the matrices lie one below the other. Returns
    /// whether it did.
    fn stack(&mut self) -> bool {
        let Some(last) = self.shape.len().checked_sub(3) else {
            return false;
        };
        let rows = self.shape[last + 1];
        let stride = self.strides[last + 1];
        let is_row_adjacent = self.strides[last + 2] == 1 || self.shape[last + 2] == 1;
        let fits = self.shape[last] == 1
            || is_row_adjacent && (rows == 1 || self.strides[last] == rows * stride);
        if fits {
            self.strides[last + 1] = if rows == 1 {
                self.strides[last]
            } else {
                stride
            };
            self.shape[last + 1] *= self.shape[last];
            self.remove_axis(last);
        }
        fits
    }

    fn remove_axis(&mut self, axis: usize) {
        self.shape.remove(axis);
        self.strides.remove(axis);
    }
}

impl Layer {
    /// Prepares the GEMM of two batches of matrices. Its result is row-major.
    pub fn gemm(mut a: Matrices, mut b: Matrices, precision: Precision) -> Self {
        // GEMMs that share their right operand run faster as one tall GEMM.
        while let Some(axis) = b.broadcast_batch_axis()
            && a.stack()
        {
            b.remove_axis(axis);
        }
        let batch_rank = a.shape.len() - 2;
        let batch_shape = &a.shape[..batch_rank];
        let rows = a.shape[batch_rank];
        let depth = a.shape[batch_rank + 1];
        let columns = b.shape[batch_rank + 1];
        assert!(
            *batch_shape == b.shape[..batch_rank] && b.shape[batch_rank] == depth,
            "cannot multiply {a:?} by {b:?}"
        );
        let starts = |index: usize| {
            let mut starts = BatchOffsets {
                output: index * rows * columns,
                ..BatchOffsets::default()
            };
            let mut rest = index;
            for (axis, size) in batch_shape.iter().enumerate().rev() {
                starts.left += rest % size * a.strides[axis];
                starts.right += rest % size * b.strides[axis];
                rest /= size;
            }
            starts
        };
        let gemm = Gemm {
            rows,
            columns,
            depth,
            left: a.side(1),
            right: b.side(0),
            batch: (0..batch_shape.iter().product()).map(starts).collect(),
            output: OutputRows::Strided(columns),
            precision,
        };
        Self {
            multiply_adds: gemm.multiply_adds(),
            length: gemm.batch.len() * rows * columns,
            algorithm: Algorithm::Gemms(vec![gemm]),
        }
    }
}
