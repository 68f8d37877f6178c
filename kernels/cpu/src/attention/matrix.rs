//! The small matrices of one attention task, laid out so that the GEMM's tiles can multiply them.

use std::ops::Range;

use bytemuck::cast_slice;

use crate::gemm::{SumMode, TILE_ROWS, WordFormat, Words, multiply};
use crate::scratch::Scratch;
use crate::simd::MAX_LANES;

/// Rows of floats, with room for whole tiles around them. What lies in that room is arbitrary.
pub struct Matrix {
    data: Scratch,
    pitch: usize,
}

impl Matrix {
    /// Makes room for a matrix of at most this size.
    pub fn new(rows: usize, columns: usize) -> Self {
        // A range of columns may start anywhere, and is read in whole vectors.
        let pitch = columns.next_multiple_of(MAX_LANES) + MAX_LANES;
        Self {
            data: Scratch::new(rows.next_multiple_of(TILE_ROWS) * pitch),
            pitch,
        }
    }

    /// Copies rows of this length.
    pub fn of_rows<'a>(rows: impl ExactSizeIterator<Item = &'a [f32]>, length: usize) -> Self {
        let mut matrix = Self::new(rows.len(), length);
        for (index, row) in rows.enumerate() {
            matrix.row_mut(index, length).copy_from_slice(row);
        }
        matrix
    }

    /// Copies columns of this length.
    pub fn of_columns<'a>(
        columns: impl ExactSizeIterator<Item = &'a [f32]>,
        length: usize,
    ) -> Self {
        let mut matrix = Self::new(length, columns.len());
        let pitch = matrix.pitch;
        for (index, column) in columns.enumerate() {
            for (row, value) in matrix.data.chunks_exact_mut(pitch).zip(column) {
                row[index] = *value;
            }
        }
        matrix
    }

    /// Returns the start of a row.
    pub fn row(&self, index: usize, length: usize) -> &[f32] {
        &self.data[index * self.pitch..][..length]
    }

    /// Returns the start of a row, to be overwritten.
    pub fn row_mut(&mut self, index: usize, length: usize) -> &mut [f32] {
        &mut self.data[index * self.pitch..][..length]
    }

    /// Returns a part as the left operand of a product.
    pub fn as_left(&self, rows: usize, columns: usize) -> Words<'_> {
        Words {
            data: cast_slice(&self.data),
            free: rows,
            depth: columns,
            free_stride: 4 * self.pitch,
            depth_stride: 4,
            scales: &[],
        }
    }

    /// Returns a part as the right operand of a product. As the left one, it is transposed.
    pub fn as_right(&self, rows: Range<usize>, columns: Range<usize>) -> Words<'_> {
        Words {
            data: cast_slice(&self.data[rows.start * self.pitch + columns.start..]),
            free: columns.len(),
            depth: rows.len(),
            free_stride: 4,
            depth_stride: 4 * self.pitch,
            scales: &[],
        }
    }

    /// Overwrites the first rows and columns with a product.
    pub fn set_product(&mut self, left: Words, right: Words) {
        let format = WordFormat::Float;
        multiply(
            format,
            &left,
            &right,
            &mut self.data,
            self.pitch,
            SumMode::Overwrite,
        );
    }
}
