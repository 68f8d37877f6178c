//! Rounds a matrix so that later elements make up for the errors of earlier ones.
//!
//! With `E` the errors, `A` the covariance of the layer's inputs and `G` that of its outputs'
//! gradients, the results lose about `trace(G E A Eᵀ)`. Feedback along each row alone is GPTQ
//! (Frantar et al., arXiv 2210.17323). Feedback from row to row as well lowers the whole trace.

use faer::linalg::matmul::matmul;
use faer::{Accum, Par};

use super::covariance::{Feedback, matrix};

/// The columns that are rounded between two matrix products.
const TILE_COLUMNS: usize = 64;
/// The rows that are.
const TILE_ROWS: usize = 16;

/// The rows of a matrix that are rounded together.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    /// Each passes its errors on to the later ones.
    Related(&'a Feedback),
    /// Each stands alone.
    Unrelated(&'a [usize]),
}

impl<'a> Rows<'a> {
    /// Returns the rows in the order in which they are rounded.
    pub fn order(self) -> &'a [usize] {
        match self {
            Self::Related(feedback) => &feedback.order,
            Self::Unrelated(order) => order,
        }
    }
}

/// Rounds some rows of a matrix, in the columns of one block.
///
/// `round` takes a row, a column, and how much the element should be raised before it is rounded.
/// It keeps the result, and returns the element's error: its own value less the rounded one.
pub fn compensate(rows: Rows, columns: &Feedback, mut round: impl FnMut(usize, usize, f32) -> f32) {
    let row_order = rows.order();
    let row_count = row_order.len();
    let column_count = columns.order.len();
    // Each row of the matrix is a column here, so that its elements are adjacent.
    let mut errors = matrix(column_count, row_count, |_, _| 0.0);
    for start in (0..column_count).step_by(TILE_COLUMNS) {
        let width = TILE_COLUMNS.min(column_count - start);
        // What each element takes from its own row. Once it is rounded, its error is added, and
        // that sum is what later rows take from it.
        let mut along_rows = matrix(width, row_count, |_, _| 0.0);
        matmul(
            along_rows.as_mut(),
            Accum::Replace,
            columns.shares.submatrix(start, 0, width, start),
            errors.subrows(0, start),
            1.0,
            Par::Seq,
        );
        let mut across_rows = matrix(width, TILE_ROWS, |_, _| 0.0);
        for first in (0..row_count).step_by(TILE_ROWS) {
            let height = TILE_ROWS.min(row_count - first);
            if let Rows::Related(feedback) = rows {
                matmul(
                    across_rows.subcols_mut(0, height),
                    Accum::Replace,
                    along_rows.subcols(0, first),
                    feedback
                        .shares
                        .submatrix(first, 0, height, first)
                        .transpose(),
                    1.0,
                    Par::Seq,
                );
            }
            for (row, &own_row) in row_order.iter().enumerate().skip(first).take(height) {
                let along = along_rows.col_as_slice_mut(row);
                let across = across_rows.col_as_slice(row - first);
                let row_errors = &mut errors.col_as_slice_mut(row)[start..];
                for at in 0..width {
                    let column = columns.order[start + at];
                    let error = round(own_row, column, along[at] + across[at]);
                    row_errors[at] = error;
                    along[at] += error;
                    let shares = &columns.shares.col_as_slice(start + at)[start + at + 1..];
                    add_scaled(&mut along[at + 1..], shares, error);
                }
                if let Rows::Related(feedback) = rows {
                    for later in row + 1..first + height {
                        let across = across_rows.col_as_slice_mut(later - first);
                        add_scaled(across, along, feedback.shares[(later, row)]);
                    }
                }
            }
        }
    }
}

fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value * factor;
    }
}

#[cfg(test)]
mod tests {
    use faer::Mat;

    use super::*;
    use crate::round::covariance::Covariance;
    use crate::testing::noise;

    const ROWS: usize = 37;
    const COLUMNS: usize = 150;

    /// Returns vectors whose neighbouring elements are alike, and their feedback.
    fn correlated(width: usize, seed: u64) -> (Mat<f32>, Feedback) {
        let mut vectors = noise(&[2000, width], seed).into_f32();
        for at in 1..vectors.len() {
            vectors[at] += 0.9 * vectors[at - 1];
        }
        let matrix = Mat::from_fn(2000, width, |row, column| vectors[row * width + column]);
        let mut covariance = Covariance::new(1, width, width);
        covariance.add(vectors, &[1.0; 2000]);
        (matrix, covariance.feedback(false, 0.01).unwrap().remove(0))
    }

    fn errors(weight: &[f32], rows: Rows, columns: &Feedback) -> Mat<f32> {
        let mut errors = Mat::zeros(ROWS, COLUMNS);
        compensate(rows, columns, |row, column, raise| {
            let value = weight[row * COLUMNS + column];
            errors[(row, column)] = value - (value + raise).round();
            errors[(row, column)]
        });
        errors
    }

    fn weight() -> Vec<f32> {
        let values = noise(&[ROWS, COLUMNS], 3).into_f32();
        values.iter().map(|value| 5.0 * value).collect()
    }

    #[test]
    fn each_element_is_the_nearest_to_what_a_plain_sum_of_its_feedback_asks() {
        let (_, columns) = correlated(COLUMNS, 1);
        let (_, rows) = correlated(ROWS, 2);
        let errors = errors(&weight(), Rows::Related(&rows), &columns);
        let share = |feedback: &Feedback, later: usize, earlier: usize| {
            feedback.shares[(later, earlier)] + f32::from(later == earlier)
        };
        for row in 0..ROWS {
            for column in 0..COLUMNS {
                let mut residual = 0.0;
                for earlier_row in 0..=row {
                    for earlier_column in 0..=column {
                        residual += share(&rows, row, earlier_row)
                            * share(&columns, column, earlier_column)
                            * errors[(rows.order[earlier_row], columns.order[earlier_column])];
                    }
                }
                assert!(residual.abs() < 0.501, "{residual} at {row}, {column}");
            }
        }
    }

    #[test]
    fn each_side_of_feedback_lowers_the_cost() {
        let (inputs, columns) = correlated(COLUMNS, 1);
        let (gradients, rows) = correlated(ROWS, 2);
        let weight = weight();
        let cost = |errors: Mat<f32>| (&gradients * errors * inputs.transpose()).squared_norm_l2();
        let nearest = cost(Mat::from_fn(ROWS, COLUMNS, |row, column| {
            let value = weight[row * COLUMNS + column];
            value - value.round()
        }));
        let one_sided = cost(errors(&weight, Rows::Unrelated(&rows.order), &columns));
        let two_sided = cost(errors(&weight, Rows::Related(&rows), &columns));
        assert!(one_sided < 0.35 * nearest, "{one_sided} {nearest}");
        assert!(two_sided < 0.35 * one_sided, "{two_sided} {one_sided}");
    }
}
