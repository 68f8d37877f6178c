//! Rounds one matrix to one format, and packs it as MatMulNBits reads it.

use qat_calibration::range::Fit;
use qat_graph::{DType, Tensor};
use qat_passes::packed::Layout;
use rayon::prelude::*;

use super::format::{Format, level};
use crate::round::compensate::{Rows, compensate};
use crate::round::covariance::Feedback;

/// So many rows that pass nothing on to each other are rounded at a time.
const UNRELATED_ROWS: usize = 128;

/// How the errors of a matrix are passed on.
pub struct Compensation {
    /// The feedback in each block of columns.
    pub columns: Vec<Feedback>,
    /// The feedback in each block of rows, if rows are related.
    pub rows: Option<Vec<Feedback>>,
}

/// A matrix on a grid, with a byte for each level.
#[derive(Clone)]
pub struct Rounded {
    format: Format,
    layout: Layout,
    /// The fit of each block, row by row.
    fits: Vec<Fit>,
    levels: Vec<u8>,
}

/// The constants of a MatMulNBits.
pub struct Packed {
    pub format: Format,
    pub layout: Layout,
    pub levels: Tensor,
    pub scales: Tensor,
    pub zero_points: Option<Tensor>,
}

impl Rounded {
    /// Fits the scales of a matrix, and gives each element its nearest level. `importance` tells
    /// how much the errors of each column count.
    pub fn nearest(values: &[f32], importance: &[f32], format: Format) -> Self {
        let columns = importance.len();
        let layout = format.layout(values.len() / columns, columns);
        let size = format.block_size;
        let top = format.top();
        let unfitted = Fit {
            scale: 1.0,
            zero_point: 0.0,
        };
        let mut fits = vec![unfitted; layout.columns * layout.blocks()];
        let mut levels = vec![0; values.len()];
        let rows = values
            .par_chunks(columns)
            .zip(levels.par_chunks_mut(columns));
        rows.zip(fits.par_chunks_mut(layout.blocks()))
            .for_each(|((values, levels), fits)| {
                let blocks = values.chunks(size).zip(importance.chunks(size));
                for (((values, importance), levels), fit) in
                    blocks.zip(levels.chunks_mut(size)).zip(fits)
                {
                    *fit = format.fit(values, importance);
                    let inverse_scale = fit.scale.recip();
                    for (own, &value) in levels.iter_mut().zip(values) {
                        *own = level(value, inverse_scale, fit.zero_point, top) as u8;
                    }
                }
            });
        Self {
            format,
            layout,
            fits,
            levels,
        }
    }

    /// Rounds the same `values` with the same scales, so that their errors make up for each other.
    pub fn compensated(&self, values: &[f32], compensation: &Compensation) -> Self {
        let columns = self.layout.depth;
        let blocks = self.layout.blocks();
        let block_shift = self.layout.block_size.trailing_zeros();
        let top = self.format.top();
        let all_rows = Vec::from_iter(0..self.layout.columns);
        let row_blocks: Vec<Rows> = match &compensation.rows {
            Some(blocks) => blocks.iter().map(Rows::Related).collect(),
            None => Vec::from_iter(all_rows.chunks(UNRELATED_ROWS).map(Rows::Unrelated)),
        };

        // Each block of rows is a run of as many as the first has.
        let height = row_blocks[0].order().len();
        let mut levels = vec![0; values.len()];
        let tasks = levels.par_chunks_mut(height * columns).zip(row_blocks);
        tasks.enumerate().for_each(|(task, (levels, rows))| {
            let first = task * height * columns;
            for feedback in &compensation.columns {
                compensate(rows, feedback, |row, column, raise| {
                    let Fit { scale, zero_point } =
                        self.fits[row * blocks + (column >> block_shift)];
                    let position = row * columns + column;
                    let value = values[position];
                    let own = level(value + raise, scale.recip(), zero_point, top);
                    levels[position - first] = own as u8;
                    value - (own - zero_point) * scale
                });
            }
        });
        Self {
            levels,
            fits: self.fits.clone(),
            ..*self
        }
    }

    /// Returns the errors in some rows, from the row `first` on, given their float `values`.
    pub fn errors(&self, first: usize, values: &[f32]) -> Vec<f32> {
        let columns = self.layout.depth;
        let size = self.layout.block_size;
        let mut errors = values.to_vec();
        let mut fits = self.fits[first * self.layout.blocks()..].iter();
        let levels = self.levels[first * columns..].chunks(columns);
        for (errors, levels) in errors.chunks_mut(columns).zip(levels) {
            let blocks = errors.chunks_mut(size).zip(levels.chunks(size));
            for ((errors, levels), fit) in blocks.zip(fits.by_ref()) {
                for (error, &level) in errors.iter_mut().zip(levels) {
                    *error -= (f32::from(level) - fit.zero_point) * fit.scale;
                }
            }
        }
        errors
    }

    pub fn pack(&self) -> Packed {
        let Self { format, layout, .. } = *self;
        let scales = self.fits.iter().map(|fit| f64::from(fit.scale));
        let zero_points = format.has_zero_points().then(|| {
            let levels: Vec<u8> = self.fits.iter().map(|fit| fit.zero_point as u8).collect();
            pack_rows(&levels, layout.bits, &layout.zero_point_shape())
        });
        Packed {
            format,
            layout,
            levels: pack_rows(&self.levels, layout.bits, &layout.weight_shape()),
            scales: Tensor::from_reals(
                format.scale_type,
                &[layout.columns, layout.blocks()],
                scales,
            ),
            zero_points,
        }
    }
}

impl Packed {
    /// Returns constants of the right sizes for a matrix, with nothing in them.
    pub fn zeros(format: Format, rows: usize, columns: usize) -> Self {
        let layout = format.layout(rows, columns);
        let bytes = |shape: Vec<usize>| Tensor::zeros(DType::UInt8, &shape);
        Self {
            format,
            layout,
            levels: bytes(layout.weight_shape()),
            scales: Tensor::zeros(format.scale_type, &[rows, layout.blocks()]),
            zero_points: format
                .has_zero_points()
                .then(|| bytes(layout.zero_point_shape())),
        }
    }

    /// Returns the size of its constants.
    pub fn bytes(&self) -> u64 {
        let tensors = [&self.levels, &self.scales].into_iter();
        let tensors = tensors.chain(&self.zero_points);
        tensors.map(|tensor| tensor.bytes().len() as u64).sum()
    }
}

/// Packs rows of levels into bytes of this shape, whose first axis counts the rows. The end of each
/// row is padded with zeros.
fn pack_rows(levels: &[u8], bits: usize, shape: &[usize]) -> Tensor {
    let row_bytes = shape[1..].iter().product();
    let mut bytes = vec![0; shape[0] * row_bytes];
    let rows = levels.par_chunks(levels.len() / shape[0]);
    rows.zip(bytes.par_chunks_mut(row_bytes))
        .for_each(|(levels, bytes)| {
            for (byte, levels) in bytes.iter_mut().zip(levels.chunks(8 / bits)) {
                let push = |packed: u16, &level: &u8| (packed << bits) | u16::from(level);
                *byte = levels.iter().rfold(0, push) as u8;
            }
        });
    Tensor::from_bytes(DType::UInt8, shape, bytes).expect("the length follows from the shape")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::noise;

    #[test]
    fn the_reader_of_packed_weights_finds_the_rounded_values() {
        use DType::{Int2, Int4, Int8, UInt2, UInt4, UInt8};
        let values = noise(&[5, 40], 1).into_f32();
        for dtype in [Int2, UInt2, Int4, UInt4, Int8, UInt8] {
            let format = Format {
                dtype,
                block_size: 16,
                scale_type: DType::Float16,
            };
            let rounded = Rounded::nearest(&values, &[1.0; 40], format);
            let errors = rounded.errors(0, &values);
            assert_eq!(rounded.errors(2, &values[80..120]), errors[80..120]);

            let packed = rounded.pack();
            let layout = packed.layout;
            let levels = layout.unpack(&packed.levels, 40, dtype).into_f32();
            let scales = packed.scales.to_f32();
            let zero_points = packed.zero_points.map_or(vec![0.0; 15], |zero_points| {
                layout.unpack(&zero_points, 3, dtype).into_f32()
            });
            for (at, (value, error)) in values.iter().zip(&errors).enumerate() {
                let [row, column] = [at / 40, at % 40];
                let steps = levels[column * 5 + row] - zero_points[column / 16 * 5 + row];
                let found = steps * scales[row * 3 + column / 16];
                assert!((value - error - found).abs() < 1e-6, "{dtype} at {at}");
                assert!(error.abs() < 2.0 / format.top(), "{dtype} at {at}");
            }
        }
    }
}
