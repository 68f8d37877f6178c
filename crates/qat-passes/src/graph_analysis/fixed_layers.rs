//! Recognizes weights that were computed and not learned.
//!
//! The tolerances allow for weights that are stored in 8 bits.

use std::ops::Range;

use qat_graph::Tensor;

/// A basis has at least so many frequencies and samples.
const MIN_WAVES: usize = 8;
/// So many rows and columns are enough to judge a large basis.
const MAX_SAMPLED: usize = 64;

/// A weight with its first axis against the rest, or the other way round.
struct WeightMatrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

/// The sums for a least-squares fit of each value's two neighbours, added up, to the value itself.
#[derive(Default)]
struct NeighbourFit {
    /// The sum of the values' squares.
    own: f64,
    /// The sum of each value times its neighbours.
    shared: f64,
    /// The sum of the neighbours' squares.
    beside: f64,
}

impl<'a> WeightMatrix<'a> {
    /// Returns the weight as a matrix, and as the transpose of that.
    fn both_ways(values: &'a [f32], shape: &[usize]) -> [Self; 2] {
        let rows = shape.first().copied().unwrap_or(1).max(1);
        let columns = values.len() / rows;
        [
            Self {
                values,
                rows,
                columns,
                row_stride: columns,
                column_stride: 1,
            },
            Self {
                values,
                rows: columns,
                columns: rows,
                row_stride: 1,
                column_stride: columns,
            },
        ]
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.row_stride + column * self.column_stride].into()
    }

    /// Whether each column is a sine wave down every `step`th row, at a pitch of its own.
    ///
    /// Neighbours in such a wave add up to a fixed multiple of the value between them, whatever its
    /// phase and whatever window scales the column. That multiple tells the pitch.
    fn has_waves(&self, step: usize) -> bool {
        // The first row may be scaled apart from the others, and sines may follow the cosines from
        // the middle on.
        let rows = 2 * step..(self.rows / 2).min(MAX_SAMPLED).saturating_sub(step);
        if self.columns < MIN_WAVES || rows.len() < 3 {
            return false;
        }
        let mut unexplained = 0.0;
        let mut total = 0.0;
        let mut multiples = Vec::new();
        for column in (0..self.columns).step_by(self.columns.div_ceil(MAX_SAMPLED)) {
            let NeighbourFit {
                own,
                shared,
                beside,
            } = self.fit_neighbours(column, rows.clone(), step);
            if own > 0.0 {
                unexplained = unexplained + beside - shared * shared / own;
                total += beside;
                multiples.push(shared / own);
            }
        }
        if multiples.len() < MIN_WAVES / 2 {
            return false;
        }
        multiples.sort_by(f64::total_cmp);
        let range_of_pitches =
            multiples[multiples.len() * 9 / 10] - multiples[multiples.len() / 10];
        range_of_pitches > 1.0 && unexplained < 0.01 * total
    }

    fn fit_neighbours(&self, column: usize, rows: Range<usize>, step: usize) -> NeighbourFit {
        let mut fit = NeighbourFit::default();
        for row in rows {
            let value = self.at(row, column);
            let neighbours = self.at(row - step, column) + self.at(row + step, column);
            fit.own += value * value;
            fit.shared += value * neighbours;
            fit.beside += neighbours * neighbours;
        }
        fit
    }

    /// Whether each row is zero but for one short run.
    fn is_banded(&self) -> bool {
        let run_length = |row| {
            let mut filled = (0..self.columns).filter(|&column| self.at(row, column) != 0.0);
            let Some(first) = filled.next() else { return 0 };
            filled.next_back().unwrap_or(first) - first + 1
        };
        2 * (0..self.rows).map(run_length).sum::<usize>() <= self.rows * self.columns
    }
}

/// Whether the weight is a Fourier or cosine basis, with any window. Its sines may follow its
/// cosines, or alternate with them.
pub fn is_fourier_basis(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    WeightMatrix::both_ways(&values, weight.shape())
        .iter()
        .any(|matrix| matrix.has_waves(1) || matrix.has_waves(2))
}

/// Whether the weight is a bank of filters that each pass one band, as a mel filter bank is.
pub fn is_filter_bank(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    values.iter().all(|&value| value >= 0.0)
        && WeightMatrix::both_ways(&values, weight.shape())
            .iter()
            .any(WeightMatrix::is_banded)
}

/// Whether the weight holds the evenly spaced bins by which a detector takes the mean of a
/// distribution.
pub fn is_ramp(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    let [first, _, .., last] = values[..] else {
        return false;
    };
    let step = (last - first) / (values.len() - 1) as f32;
    let is_vector = weight.shape().contains(&values.len());
    let is_even = |(at, value): (usize, &f32)| {
        (value - first - step * at as f32).abs() <= 0.01 * (last - first)
    };
    is_vector && step > 0.0 && values.iter().enumerate().all(is_even)
}

/// Whether the weight is the matrix between a box's centre and size and its corners.
pub fn is_box_conversion(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    let count = |size: f32| {
        values
            .iter()
            .filter(|value| (value.abs() - size).abs() < 0.01)
            .count()
    };
    weight.shape() == [4, 4] && [0.0, 0.5, 1.0].map(count) == [8, 4, 4]
}

#[cfg(test)]
mod tests {
    use std::f32::consts::{PI, TAU};

    use super::*;

    fn matrix(shape: &[usize], at: impl Fn(usize, usize) -> f32) -> Tensor {
        let columns: usize = shape[1..].iter().product();
        Tensor::from_f32(
            shape,
            (0..shape[0] * columns)
                .map(|place| at(place / columns, place % columns))
                .collect(),
        )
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
            matrix(&[17, 1, 1, 32], |row, n| {
                (127.0 * wave(row, n, true)).round()
            }),
            matrix(&[32, 17], |n, column| wave(column, n, false)),
            matrix(&[13, 40], |k, n| {
                (PI * k as f32 * (n as f32 + 0.5) / 40.0).cos()
            }),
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
        assert!(
            patterns
                .iter()
                .all(|pattern| !is_fourier_basis(&matrix(&[32, 32], pattern)))
        );
    }
}
