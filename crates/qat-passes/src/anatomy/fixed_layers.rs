//! Layers whose weights were computed and not learned. The tolerances allow for weights that are stored in 8 bits.

use qat_graph::Tensor;

/// A basis has at least so many frequencies and samples.
const LEAST_WAVES: usize = 8;
/// So many rows and columns are enough to judge a large one.
const MOST_SEEN: usize = 64;

/// A weight with its first axis against the rest, or the other way round.
struct Matrix<'a> {
    values: &'a [f32],
    sizes: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    fn both_ways(values: &'a [f32], shape: &[usize]) -> [Self; 2] {
        let rows = shape.first().copied().unwrap_or(1).max(1);
        let columns = values.len() / rows;
        [([rows, columns], [columns, 1]), ([columns, rows], [1, columns])].map(|(sizes, strides)| Self {
            values,
            sizes,
            strides,
        })
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.strides[0] + column * self.strides[1]].into()
    }

    /// Whether each column is a sine wave down the rows, at a pitch of its own. Neighbours in such a wave add up to
    /// a fixed multiple of the value between them, whatever its phase and whatever window scales the column.
    fn has_waves(&self, step: usize) -> bool {
        let [rows, columns] = self.sizes;
        // The first row may be scaled apart from the others, and sines may follow the cosines from the middle on.
        let middles = 2 * step..(rows / 2).min(MOST_SEEN).saturating_sub(step);
        if columns < LEAST_WAVES || middles.len() < 3 {
            return false;
        }
        let (mut unexplained, mut total, mut factors) = (0.0, 0.0, Vec::new());
        for column in (0..columns).step_by(columns.div_ceil(MOST_SEEN)) {
            let (mut own, mut shared, mut beside) = (0.0, 0.0, 0.0);
            for row in middles.clone() {
                let (middle, sum) = (self.at(row, column), self.at(row - step, column) + self.at(row + step, column));
                (own, shared, beside) = (own + middle * middle, shared + middle * sum, beside + sum * sum);
            }
            if own > 0.0 {
                (unexplained, total) = (unexplained + beside - shared * shared / own, total + beside);
                factors.push(shared / own);
            }
        }
        factors.sort_by(f64::total_cmp);
        let pitches = factors.get(factors.len() * 9 / 10).map_or(0.0, |high| high - factors[factors.len() / 10]);
        factors.len() >= LEAST_WAVES / 2 && pitches > 1.0 && unexplained < 0.01 * total
    }

    /// Whether each row is zero but for one short run.
    fn is_banded(&self) -> bool {
        let [rows, columns] = self.sizes;
        let width = |row| {
            let mut filled = (0..columns).filter(|&column| self.at(row, column) != 0.0);
            filled.next().map_or(0, |first| filled.next_back().unwrap_or(first) - first + 1)
        };
        2 * (0..rows).map(width).sum::<usize>() <= rows * columns
    }
}

/// A Fourier or cosine basis, with any window. Its sines may follow its cosines, or alternate with them.
pub fn is_fourier_basis(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    Matrix::both_ways(&values, weight.shape()).iter().any(|matrix| matrix.has_waves(1) || matrix.has_waves(2))
}

/// Such as a mel filter bank.
pub fn is_filter_bank(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    values.iter().all(|&value| value >= 0.0) && Matrix::both_ways(&values, weight.shape()).iter().any(Matrix::is_banded)
}

/// The evenly spaced bins by which a detector takes the mean of a distribution.
pub fn is_ramp(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    let [first, _, .., last] = values[..] else { return false };
    let (step, is_vector) = ((last - first) / (values.len() - 1) as f32, weight.shape().contains(&values.len()));
    let is_even = |(at, value): (usize, &f32)| (value - first - step * at as f32).abs() <= 0.01 * (last - first);
    is_vector && step > 0.0 && values.iter().enumerate().all(is_even)
}

/// The matrix between a box's centre and size and its corners.
pub fn is_box_conversion(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    let count = |size: f32| values.iter().filter(|value| (value.abs() - size).abs() < 0.01).count();
    weight.shape() == [4, 4] && [0.0, 0.5, 1.0].map(count) == [8, 4, 4]
}

#[cfg(test)]
mod tests {
    use std::f32::consts::{PI, TAU};

    use super::*;

    fn matrix(shape: &[usize], at: impl Fn(usize, usize) -> f32) -> Tensor {
        let columns: usize = shape[1..].iter().product();
        Tensor::from_f32(shape, (0..shape[0] * columns).map(|place| at(place / columns, place % columns)).collect())
    }

    #[test]
    fn a_basis_is_known_in_each_layout_and_with_a_window_or_rounded() {
        let wave = |k: usize, n: usize, is_sine: bool| {
            let angle = TAU * (k * n) as f32 / 32.0;
            (PI * n as f32 / 32.0).sin().powi(2) * if is_sine { -angle.sin() } else { angle.cos() }
        };
        for weight in [
            matrix(&[34, 1, 32], |row, n| wave(row % 17, n, row >= 17)),
            matrix(&[34, 1, 32], |row, n| wave(row / 2, n, row % 2 == 1)),
            matrix(&[17, 1, 1, 32], |row, n| (127.0 * wave(row, n, true)).round()),
            matrix(&[32, 17], |n, column| wave(column, n, false)),
            matrix(&[13, 40], |k, n| (PI * k as f32 * (n as f32 + 0.5) / 40.0).cos()),
        ] {
            assert!(is_fourier_basis(&weight), "{:?}", weight.shape());
        }
    }

    #[test]
    fn noise_ramps_and_one_long_wave_are_no_basis() {
        let patterns: [fn(usize, usize) -> f32; 4] = [
            |row, column| ((row * 7919 + column * 104_729).pow(2) % 1009) as f32 - 504.0,
            |row, column| (row + column) as f32,
            |row, column| (0.37 * (row * 32 + column) as f32).sin(),
            |_, _| 0.0,
        ];
        assert!(patterns.iter().all(|pattern| !is_fourier_basis(&matrix(&[32, 32], pattern))));
    }
}
