//! Changes of basis that make a matrix easier to round.

use std::f64::consts::TAU;

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Accum, Mat, MatRef, Par};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::round::covariance::{factor_in_place, matrix};

/// A whitening looks at about so many rows of a table for each of its columns.
const ROWS_PER_COLUMN: usize = 32;
/// The share of their mean by which a whitening raises the variances. It bounds how far a
/// direction that hardly occurs is stretched.
const DAMPING: f32 = 1e-2;

/// Returns an orthogonal matrix that spreads each element of a vector evenly over all.
///
/// It is the Hartley transform between random signs. Unlike Hadamard's, that has every size.
pub fn rotation(size: usize) -> Mat<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let signs: Vec<f64> = (0..size)
        .map(|_| if random.random() { 1.0 } else { -1.0 })
        .collect();
    let cosine_and_sine = |step: usize| {
        let angle = TAU * step as f64 / size as f64;
        (angle.cos() + angle.sin()) / (size as f64).sqrt()
    };
    let waves: Vec<f64> = (0..size).map(cosine_and_sine).collect();
    matrix(size, size, |row, column| {
        (waves[row * column % size] * signs[column]) as f32
    })
}

/// An invertible map of a table's rows.
pub struct Basis {
    pub map: Mat<f32>,
    pub inverse: Mat<f32>,
}

/// Returns the mean of a table's rows.
pub fn mean_row(table: MatRef<f32>) -> Vec<f32> {
    let shares = matrix(table.nrows(), 1, |_, _| (table.nrows() as f32).recip());
    product(table.transpose(), shares.as_ref())
        .col_as_slice(0)
        .to_vec()
}

/// Returns the map after which a table's rows vary alike in all directions around `centre`, at their old size.
///
/// The rows of an embedding table have much in common. Rounding them as they are spends levels on
/// that common part.
pub fn whitening(table: MatRef<f32>, centre: &[f32]) -> Basis {
    let size = table.ncols();
    let step = table.nrows().div_ceil(ROWS_PER_COLUMN * size);
    let drawn = matrix(table.nrows() / step, size, |row, column| {
        table[(row * step, column)] - centre[column]
    });
    let moments = product(drawn.transpose(), drawn.as_ref());
    let mean = moments.diagonal().column_vector().sum() / size as f32;
    let mut factor = matrix(size, size, |row, column| {
        moments[(row, column)] / mean + if row == column { DAMPING } else { 0.0 }
    });
    let rotation = rotation(size);
    if factor_in_place(&mut factor).is_none() {
        return Basis {
            inverse: rotation.transpose().to_owned(),
            map: rotation,
        };
    }

    let lower = matrix(size, size, |row, column| {
        if row < column {
            0.0
        } else {
            factor[(row, column)]
        }
    });
    let mut inverted = matrix(size, size, |_, _| 0.0);
    invert_lower_triangular(inverted.as_mut(), lower.as_ref(), Par::Seq);
    Basis {
        map: product(rotation.as_ref(), inverted.as_ref()),
        inverse: product(lower.as_ref(), rotation.transpose()),
    }
}

/// Multiplies two matrices on this thread.
pub fn product(left: MatRef<f32>, right: MatRef<f32>) -> Mat<f32> {
    let mut result = matrix(left.nrows(), right.ncols(), |_, _| 0.0);
    matmul(&mut result, Accum::Replace, left, right, 1.0, Par::Seq);
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::noise;

    fn distance_from_identity(square: Mat<f32>) -> f32 {
        (&square - Mat::<f32>::identity(square.nrows(), square.nrows())).norm_max()
    }

    #[test]
    fn a_rotation_of_any_size_is_orthogonal_and_has_no_large_element() {
        for size in [1, 6, 37, 64] {
            let rotation = rotation(size);
            assert!(distance_from_identity(&rotation * rotation.transpose()) < 1e-5);
            assert!(rotation.norm_max() < (2.001 / size as f32).sqrt());
        }
    }

    #[test]
    fn whitening_removes_what_rows_have_in_common_and_can_be_undone() {
        let values = noise(&[500, 16], 1).into_f32();
        let table = Mat::from_fn(500, 16, |row, column| values[row * 16 + column] + 0.6);
        let Basis { map, inverse } = whitening(table.as_ref(), &[0.0; 16]);
        assert!(distance_from_identity(&inverse * &map) < 1e-4);
        let white = &table * map.transpose();
        let moments = white.transpose() * &white;
        let scaled = &moments * faer::Scale(1.0 / moments[(0, 0)]);
        assert!(distance_from_identity(scaled) < 0.05);
    }

    #[test]
    fn a_table_of_zeros_is_only_rotated() {
        let Basis { map, inverse } = whitening(Mat::zeros(40, 8).as_ref(), &[0.0; 8]);
        assert!(distance_from_identity(&inverse * &map) < 1e-5);
    }
}
