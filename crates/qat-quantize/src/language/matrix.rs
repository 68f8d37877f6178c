//! A weight matrix whose values are computed from the float model's only when they are needed.

use std::sync::Arc;

use anyhow::{Result, bail};
use faer::linalg::matmul::matmul;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Mat, MatMut, MatRef, Par};
use qat_base::ErrorKind;
use qat_graph::Tensor;
use rayon::prelude::*;

use super::format::Format;
use crate::round::covariance::matrix;

/// A tall matrix has at least so many rows for each column.
const TALL_RATIO: usize = 16;
/// So many vectors are changed at a time.
const VECTORS_PER_TASK: usize = 256;

/// A layer's weight with a row for each output channel, or a table with a row for each token.
pub struct Matrix {
    /// The name of the float model's constant.
    pub name: String,
    pub rows: usize,
    pub columns: usize,
    /// The formats that it may get. With none, it stays float.
    pub formats: Vec<Format>,
    /// Whether its type is not the budget's to choose.
    pub is_pinned: bool,
    /// The float32 values that it starts from.
    source: Tensor,
    /// Whether `source` holds it column by column.
    is_transposed: bool,
    /// What is done to those values, in order.
    changes: Vec<(Along, Change)>,
}

/// The direction in which a change sees a matrix as vectors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Along {
    /// Each row is a vector, with an element for each input of the layer.
    Rows,
    /// Each column is one, with an element for each output.
    Columns,
}

/// A change of vectors.
#[derive(Clone)]
pub enum Change {
    /// Each element is multiplied by its factor.
    Scale(Vec<f32>),
    /// Each element loses its offset.
    Shift(Vec<f32>),
    /// From the element `start` on, each run of as many elements as the square `map` takes is
    /// multiplied by that.
    Map { map: Arc<Mat<f32>>, start: usize },
}

impl Change {
    /// Changes one vector, which is held in a tensor of any shape.
    pub fn of_vector(&self, vector: &Tensor) -> Tensor {
        let mut values = vector.to_f32().into_owned();
        self.apply(MatMut::from_column_major_slice_mut(
            &mut values,
            vector.len(),
            1,
        ));
        Tensor::from_f32(vector.shape(), values)
    }

    /// Changes each column of `vectors`.
    fn apply(&self, mut vectors: MatMut<f32>) {
        let count = vectors.ncols();
        if count > VECTORS_PER_TASK {
            let half = (count / 2).next_multiple_of(VECTORS_PER_TASK / 2);
            let (left, right) = vectors.split_at_col_mut(half);
            rayon::join(|| self.apply(left), || self.apply(right));
            return;
        }
        match self {
            Self::Scale(factors) => {
                for vector in vectors.col_iter_mut() {
                    for (value, factor) in vector.iter_mut().zip(factors) {
                        *value *= factor;
                    }
                }
            }
            Self::Shift(offsets) => {
                for vector in vectors.col_iter_mut() {
                    for (value, offset) in vector.iter_mut().zip(offsets) {
                        *value -= offset;
                    }
                }
            }
            Self::Map { map, start } => {
                let width = map.nrows();
                let mut mapped = matrix(width, count, |_, _| 0.0);
                for first in (*start..vectors.nrows()).step_by(width) {
                    let mut run = vectors.rb_mut().subrows_mut(first, width);
                    matmul(&mut mapped, Accum::Replace, &**map, run.rb(), 1.0, Par::Seq);
                    run.copy_from(&mapped);
                }
            }
        }
    }
}

impl Matrix {
    /// Makes a matrix that stays float. `source` has two axes.
    pub fn new(name: &str, source: Tensor, is_transposed: bool) -> Self {
        Self {
            name: name.into(),
            rows: source.shape()[usize::from(is_transposed)],
            columns: source.shape()[usize::from(!is_transposed)],
            formats: Vec::new(),
            is_pinned: false,
            source,
            is_transposed,
            changes: Vec::new(),
        }
    }

    /// Makes a matrix with these values.
    pub fn from_values(name: &str, values: MatRef<f32>) -> Self {
        let elements = values.row_iter().flat_map(|row| row.iter().copied());
        let source = Tensor::from_f32(&[values.nrows(), values.ncols()], elements.collect());
        Self::new(name, source, false)
    }

    /// Adds a change, after all earlier ones.
    pub fn change(&mut self, along: Along, change: Change) {
        self.changes.push((along, change));
    }

    /// Whether it has far more rows than columns, as that of a real vocabulary has.
    pub fn is_tall(&self) -> bool {
        self.rows >= TALL_RATIO * self.columns
    }

    /// Whether it is still the float model's own constant, and is to stay that.
    pub fn is_untouched(&self) -> bool {
        self.formats.is_empty() && self.changes.is_empty()
    }

    /// Whether both start from the same values.
    pub fn has_values_of(&self, other: &Self) -> bool {
        if [self.rows, self.columns] != [other.rows, other.columns] {
            return false;
        }
        if self.is_transposed == other.is_transposed {
            return self.source == other.source;
        }
        self.name == other.name || self.with_source(|own| other.with_source(|others| own == others))
    }

    /// Returns a tensor of the right shape that costs no memory, and whose values mean nothing.
    pub fn placeholder(&self) -> Tensor {
        self.source.reshaped(&[self.rows, self.columns])
    }

    /// Shows `read` the values that it starts from.
    pub fn with_source<T>(&self, read: impl FnOnce(MatRef<f32>) -> T) -> T {
        let values = self.source.to_f32();
        let outcome = read(if self.is_transposed {
            MatRef::from_column_major_slice(&values, self.rows, self.columns)
        } else {
            MatRef::from_row_major_slice(&values, self.rows, self.columns)
        });
        self.source.evict();
        outcome
    }

    /// Returns its values row by row, with all changes made. Fails if any is not finite.
    pub fn load(&self) -> Result<Tensor> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.with_source(|source| copy_rows(source, &mut values));
        if let Some(bad) = values.par_iter().find_first(|value| !value.is_finite()) {
            bail!(ErrorKind::InvalidModel.error(format!(
                "its constant '{}' holds {bad}; mend the model",
                self.name
            )));
        }
        for (along, change) in &self.changes {
            self.apply(*along, change, &mut values);
        }
        Ok(Tensor::from_f32(&[self.rows, self.columns], values))
    }

    /// Makes a change to values of this matrix that have been loaded already.
    pub fn apply(&self, along: Along, change: &Change, values: &mut [f32]) {
        let whole = MatMut::from_row_major_slice_mut(values, self.rows, self.columns);
        change.apply(match along {
            Along::Rows => whole.transpose_mut(),
            Along::Columns => whole,
        });
    }
}

/// Copies a matrix row by row, a few rows at a time, so that a transposed one stays in the cache.
fn copy_rows(source: MatRef<f32>, values: &mut [f32]) {
    const ROWS_PER_TASK: usize = 32;
    let columns = source.ncols();
    let tasks = values.par_chunks_mut(ROWS_PER_TASK * columns).enumerate();
    tasks.for_each(|(task, part)| {
        let rows = part.len() / columns;
        MatMut::from_row_major_slice_mut(part, rows, columns)
            .copy_from(source.subrows(task * ROWS_PER_TASK, rows));
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::noise;

    #[test]
    fn changes_apply_in_order_to_rows_columns_and_runs() {
        let source = noise(&[6, 700], 1);
        let map = Mat::from_fn(2, 2, |row, column| [[1.0, 2.0], [3.0, 4.0]][row][column]);
        let factors: Vec<f32> = (0..700).map(|at| at as f32).collect();
        let mut matrix = Matrix::new("w", source.clone(), true);
        let runs = Change::Map {
            map: Arc::new(map),
            start: 2,
        };
        matrix.change(Along::Rows, runs);
        matrix.change(Along::Columns, Change::Scale(factors));

        let loaded = matrix.load().unwrap().into_f32();
        let source = source.into_f32();
        for (row, values) in loaded.chunks(6).enumerate() {
            let [a, b, c, d, e, f] = std::array::from_fn(|column| source[column * 700 + row]);
            let mapped = [
                a,
                b,
                c + 2.0 * d,
                3.0 * c + 4.0 * d,
                e + 2.0 * f,
                3.0 * e + 4.0 * f,
            ];
            for (value, expected) in values.iter().zip(mapped) {
                assert!((value - expected * row as f32).abs() < 1e-2, "row {row}");
            }
        }
    }

    #[test]
    fn a_transposed_copy_has_the_same_values() {
        let table = noise(&[5, 3], 1);
        let of = |name, source, is_transposed| Matrix::new(name, source, is_transposed);
        let lookup = of("table", table.clone(), false);
        assert!(lookup.has_values_of(&of("head", table.transposed(), true)));
        assert!(!lookup.has_values_of(&of("head", table.reshaped(&[3, 5]), true)));
    }
}
