//! The covariance of a layer's inputs or of its outputs' gradients, and the feedback that follows
//! from it.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::Range;

use anyhow::Result;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, Mat, MatRef, Par};
use qat_runtime::Device;
use qat_runtime::memory::is_out_of_memory;

use super::on_device::{DeviceMoments, Picks};

/// The damping grows by so much if a block has as many elements as it has seen vectors.
const DAMPING_FOR_FEW: f64 = 0.3;
/// An element that hardly varies is damped as if it had this share of the mean variance. It may
/// vary more in other samples.
const MIN_DAMPED_VARIANCE: f64 = 0.1;

/// The weighted second moments of vectors, in blocks along the diagonal. Two elements in different
/// blocks count as unrelated.
pub struct Covariance {
    /// The elements of each block, and the lower triangle of their moments.
    blocks: Vec<(Range<usize>, Mat<f32>)>,
    /// The weighted sum of the vectors.
    sums: Vec<f64>,
    /// The sum of the weights.
    weight: f64,
    /// The sum of the squares of the weights.
    squared_weight: f64,
    groups: usize,
    /// The part of the sums and of the moments that a device still holds.
    on_device: Option<DeviceMoments>,
}

/// How the error of each element of a block is passed on to those that are rounded after it.
pub struct Feedback {
    /// The elements in the order in which they are rounded.
    pub order: Vec<usize>,
    /// At `(later, earlier)`, the share of an earlier element's error that a later one takes. Both
    /// are positions in `order`.
    pub shares: Mat<f32>,
}

impl Covariance {
    /// Starts with no vectors. They have so many `groups` of `width` elements, and no block crosses
    /// a group or is wider than `max_width`.
    pub fn new(groups: usize, width: usize, max_width: usize) -> Self {
        let block_width = width.div_ceil(width.div_ceil(max_width));
        let mut blocks = Vec::new();
        for first in (0..groups * width).step_by(width) {
            for start in (first..first + width).step_by(block_width) {
                let range = start..(start + block_width).min(first + width);
                blocks.push((range.clone(), matrix(range.len(), range.len(), |_, _| 0.0)));
            }
        }
        Self {
            blocks,
            sums: vec![0.0; groups * width],
            weight: 0.0,
            squared_weight: 0.0,
            groups,
            on_device: None,
        }
    }

    /// Returns the number of elements in a vector.
    pub fn width(&self) -> usize {
        self.sums.len()
    }

    /// Adds vectors that lie one after the other, each with a weight.
    pub fn add(&mut self, mut vectors: Vec<f32>, weights: &[f64]) {
        let width = self.width();
        for (vector, &weight) in vectors.chunks_mut(width).zip(weights) {
            let root = weight.sqrt() as f32;
            for (value, sum) in vector.iter_mut().zip(&mut self.sums) {
                *sum += weight * f64::from(*value);
                *value *= root;
            }
            self.weight += weight;
            self.squared_weight += weight * weight;
        }
        let vectors = MatRef::from_column_major_slice(&vectors, width, weights.len());
        for (range, moments) in &mut self.blocks {
            let part = vectors.subrows(range.start, range.len());
            triangular::matmul(
                moments.as_mut(),
                BlockStructure::TriangularLower,
                Accum::Add,
                part,
                BlockStructure::Rectangular,
                part.transpose(),
                BlockStructure::Rectangular,
                1.0,
                Par::Seq,
            );
        }
    }

    /// Adds vectors on the device that has them, or on the host if the device is short of memory.
    /// [`Covariance::fetch`] must follow before anything is read.
    pub fn add_on_device(&mut self, picks: &Picks, device: &Device) -> Result<()> {
        if picks.weights.is_empty() {
            return Ok(());
        }
        let moments = self.on_device.get_or_insert_with(|| {
            let of_first_group = &self.blocks[..self.blocks.len() / self.groups];
            let ranges = of_first_group.iter().map(|(range, _)| range.clone());
            DeviceMoments::new(self.groups, ranges.collect())
        });
        match moments.add(picks, device) {
            Err(error) if is_out_of_memory(&error) => self.add(picks.fetch()?, &picks.weights),
            outcome => {
                outcome?;
                self.weight += picks.weights.iter().sum::<f64>();
                self.squared_weight += picks.weights.iter().map(|own| own * own).sum::<f64>();
            }
        }
        Ok(())
    }

    /// Fetches what has been added on a device.
    pub fn fetch(&mut self) -> Result<()> {
        let Some(on_device) = self.on_device.take() else {
            return Ok(());
        };
        let (sums, blocks) = on_device.fetch()?;
        for (total, sum) in self.sums.iter_mut().zip(sums) {
            *total += f64::from(sum);
        }
        for (at, (range, moments)) in self.blocks.iter_mut().enumerate() {
            let size = range.len();
            let added = &blocks[at % blocks.len()][at / blocks.len() * size * size..];
            // The matrix is symmetric, so its rows serve as columns.
            for (column, added) in added.chunks(size).take(size).enumerate() {
                let pairs = moments.col_as_slice_mut(column).iter_mut().zip(added);
                for (moment, added) in pairs.skip(column) {
                    *moment += added;
                }
            }
        }
        Ok(())
    }

    /// Returns the weighted mean of the vectors.
    pub fn mean(&self) -> Vec<f64> {
        self.sums.iter().map(|sum| sum / self.weight).collect()
    }

    /// Returns the weighted mean square of each element.
    pub fn mean_squares(&self) -> Vec<f32> {
        let diagonals = self.blocks.iter().flat_map(|(range, moments)| {
            (0..range.len()).map(|at| f64::from(moments[(at, at)]) / self.weight)
        });
        diagonals.map(|square| square as f32).collect()
    }

    /// Makes it what it would be if each element of the vectors had had its factor.
    pub fn rescale(&mut self, factors: &[f32]) {
        for (sum, &factor) in self.sums.iter_mut().zip(factors) {
            *sum *= f64::from(factor);
        }
        for (range, moments) in &mut self.blocks {
            let factors = &factors[range.clone()];
            for (column, own) in factors.iter().enumerate() {
                for (moment, other) in moments.col_as_slice_mut(column).iter_mut().zip(factors) {
                    *moment *= own * other;
                }
            }
        }
    }

    /// Returns the feedback within each block, or `None` if nothing usable has been seen.
    ///
    /// With `is_centred`, the mean is left out, as a bias will take back the error that it causes.
    /// `damping` is the least share by which the diagonal is raised.
    pub fn feedback(&self, is_centred: bool, damping: f64) -> Option<Vec<Feedback>> {
        let mut centre = self.mean();
        if !is_centred {
            centre.fill(0.0);
        }
        // The fewer vectors there are for each element, the more of a correlation is chance.
        let vectors = self.weight * self.weight / self.squared_weight;
        let of_block = |(range, moments): &(Range<usize>, Mat<f32>)| {
            let centre = &centre[range.clone()];
            let covariance = |a: usize, b: usize| {
                f64::from(moments[(a.max(b), a.min(b))]) / self.weight - centre[a] * centre[b]
            };
            let damping = damping + DAMPING_FOR_FEW * range.len() as f64 / vectors;
            // Float32's own rounding can leave the matrix short of positive definite.
            [1.0, 30.0]
                .into_iter()
                .find_map(|factor| feedback(range.clone(), covariance, factor * damping))
        };
        self.blocks.iter().map(of_block).collect()
    }
}

/// Returns a matrix with these elements. It runs out of memory as a `Vec` does, where faer's own
/// constructors would panic.
pub fn matrix(rows: usize, columns: usize, element: impl FnMut(usize, usize) -> f32) -> Mat<f32> {
    let mut matrix = Mat::new();
    if matrix.try_reserve(rows, columns).is_err() {
        handle_alloc_error(Layout::array::<f32>(rows * columns).unwrap_or(Layout::new::<f32>()));
    }
    matrix.resize_with(rows, columns, element);
    matrix
}

/// Replaces the lower triangle of a symmetric matrix by its Cholesky factor. Returns `None` if the
/// matrix is not positive definite.
pub fn factor_in_place(matrix: &mut Mat<f32>) -> Option<()> {
    let needs = cholesky_in_place_scratch::<f32>(matrix.nrows(), Par::Seq, Default::default());
    let outcome = cholesky_in_place(
        matrix.as_mut(),
        Default::default(),
        Par::Seq,
        MemStack::new(&mut MemBuffer::new(needs)),
        Default::default(),
    );
    outcome.ok().map(drop)
}

/// Factors the covariance of some elements, which `covariance` numbers from 0.
///
/// With `H = M Mᵀ` and `M` upper triangular, the cost `e H eᵀ` of the errors `e` is a sum of one
/// square for each element, which depends on no later one. Each element can so be rounded to make
/// its own square least. `M` is the Cholesky factor of `H` in the reverse order.
fn feedback(
    elements: Range<usize>,
    covariance: impl Fn(usize, usize) -> f64,
    damping: f64,
) -> Option<Feedback> {
    let size = elements.len();
    let variances: Vec<f64> = (0..size).map(|at| covariance(at, at).max(0.0)).collect();
    let mean_variance = variances.iter().sum::<f64>() / size as f64;
    if !mean_variance.is_finite() {
        return None;
    }
    let unit = if mean_variance > 0.0 {
        mean_variance
    } else {
        1.0
    };
    // The elements that vary most are rounded first, while most others can still make up for them.
    let mut reversed: Vec<usize> = (0..size).collect();
    reversed.sort_by(|&a, &b| variances[a].total_cmp(&variances[b]));

    let mut factor = matrix(size, size, |row, column| {
        if row > column {
            (covariance(reversed[row], reversed[column]) / unit) as f32
        } else {
            let variance = variances[reversed[row]] / unit;
            (variance + damping * (variance + MIN_DAMPED_VARIANCE)) as f32
        }
    });
    factor_in_place(&mut factor)?;

    let factor = factor.reverse_rows_and_cols();
    let shares = matrix(size, size, |later, earlier| {
        if later > earlier {
            factor[(earlier, later)] / factor[(later, later)]
        } else {
            0.0
        }
    });
    let order = reversed.iter().rev().map(|at| elements.start + at);
    Some(Feedback {
        order: order.collect(),
        shares,
    })
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;
    use qat_runtime::Buffer;

    use super::*;
    use crate::round::on_device::PADDING;

    #[test]
    fn a_device_sums_what_the_host_does() {
        let device = Device::cpu(Some(1)).unwrap();
        let values = (0..2 * 10 * 6).map(|at| (at as f32).sin());
        let tensor = Buffer::from(Tensor::from_f32(&[2, 10, 6], values.collect()));
        // Two groups of 5 channels and 3 taps, in blocks of 8 and 7.
        let [mut on_device, mut on_host] = [(); 2].map(|()| Covariance::new(2, 15, 8));
        for count in [9, 4] {
            let place = |at: i64| if at % 4 == 0 { PADDING } else { at * 5 % 12 };
            let picks = Picks {
                tensor: &tensor,
                channel_axis: 1,
                taps: 3,
                places: (0..3 * count).map(place).collect(),
                factors: (0..count).map(|at| 0.5 + at as f64).collect(),
                weights: (0..count).map(|at| 1.0 / (1 + at) as f64).collect(),
            };
            on_device.add_on_device(&picks, &device).unwrap();
            on_host.add(picks.fetch().unwrap(), &picks.weights);
        }
        on_device.fetch().unwrap();

        let numbers = |own: &Covariance| {
            let moments = own.blocks.iter().flat_map(|(range, moments)| {
                (0..range.len()).flat_map(|column| moments.col_as_slice(column))
            });
            let mut all = Vec::from_iter(moments.map(|&moment| f64::from(moment)));
            all.extend(
                own.mean()
                    .into_iter()
                    .chain([own.weight, own.squared_weight]),
            );
            all
        };
        assert!(on_host.mean_squares().iter().all(|&square| square > 0.1));
        for (ours, theirs) in numbers(&on_device).into_iter().zip(numbers(&on_host)) {
            assert!((ours - theirs).abs() < 1e-4, "{ours} {theirs}");
        }
    }
}
