//! Turns a block's sums into its results: removes zero points, applies scales, and puts the rows in
//! their places.

use bytemuck::{cast_slice, cast_slice_mut};

use super::tiles::{SumMode, TILE_ROWS, WordFormat, Words, multiply};
use super::{Block, GemmJob, GemmOutput};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, multiversion};
use crate::values::Values;

/// How many results are finished at a time, so that they are handed on while they are in L1.
const PIECE: usize = 1536;
/// What packing takes off the right operand's bytes.
const SIGN_SHIFT: i32 = 128;
/// A vector of words whose bytes are all 1. Multiplying by it sums the other operand.
static ONES: [u8; 4 * MAX_LANES] = [1; 4 * MAX_LANES];

/// Where the rows of a GEMM's result lie in its output.
#[derive(Clone, Debug)]
pub enum OutputRows {
    /// The rows are this many elements apart.
    Strided(usize),
    /// The rows run over four axes, given from the slowest.
    Grid([GridAxis; 4]),
}

/// One axis of an [`OutputRows::Grid`].
#[derive(Clone, Copy, Debug)]
pub struct GridAxis {
    pub count: usize,
    pub stride: usize,
}

impl OutputRows {
    /// Returns the element at which a row starts.
    fn offset(&self, mut row: usize) -> usize {
        match self {
            Self::Strided(pitch) => row * pitch,
            Self::Grid(axes) => axes
                .iter()
                .rev()
                .fold(0, |offset, &GridAxis { count, stride }| {
                    let position = row % count;
                    row /= count;
                    offset + position * stride
                }),
        }
    }
}

/// What it takes to turn integer sums into results.
///
/// Removing the zero points from sums of products of bytes needs the total of each column of the
/// right operand, and of each row of the left. The GEMM's own instructions compute those, against
/// ones.
pub struct IntegerTotals {
    /// The bits of each column's total, in the first row of a tile.
    columns: Scratch,
    /// The bits of each row's total, a vector apart. They are not needed if the right operand is
    /// symmetric.
    rows: Option<Scratch>,
    /// For each column: its offset, its factor for a row's total, and its scale.
    terms: Scratch,
    pitch: usize,
    /// Whether the columns' totals are needed, because the left operand has a zero point.
    needs_columns: bool,
}

impl IntegerTotals {
    /// Makes room for the totals of one block of an integer GEMM.
    pub fn new(job: &GemmJob) -> Self {
        let all_zeros_are = |values: Values, expected: i32| match values {
            Values::Levels(levels) => levels.zeros.iter().all(|&zero| zero as i32 == expected),
            Values::Floats(_) => false,
        };
        let pitch = job.blocking.pitch();
        // Packing to 16 bits has already removed the zero points.
        let has_zeros = job.format == WordFormat::Int8;
        let needs_rows = has_zeros && !all_zeros_are(job.right, SIGN_SHIFT);
        let rows = needs_rows.then(|| Scratch::new(job.blocking.rows * MAX_LANES));
        let needs_columns = has_zeros && !all_zeros_are(job.left, 0);
        Self {
            columns: Scratch::new(TILE_ROWS * pitch),
            rows,
            terms: Scratch::new(3 * pitch),
            pitch,
            needs_columns,
        }
    }

    /// Sets the totals to those of an empty depth.
    pub fn clear(&mut self) {
        self.columns.fill(0.0);
        if let Some(rows) = &mut self.rows {
            rows.fill(0.0);
        }
    }

    /// Takes in one chunk of the packed operands.
    pub fn add(&mut self, left: &Words, right: &Words, mode: SumMode) {
        let ones = Words {
            data: &ONES,
            free: 1,
            depth: left.depth,
            free_stride: 4,
            depth_stride: 0,
            scales: &[],
        };
        if self.needs_columns {
            multiply(
                WordFormat::Int8,
                &ones,
                right,
                &mut self.columns,
                self.pitch,
                mode,
            );
        }
        if let Some(rows) = &mut self.rows {
            multiply(WordFormat::Int8, left, &ones, rows, MAX_LANES, mode);
        }
    }

    /// Computes the terms of a block's columns from their totals.
    ///
    /// With `b'` as packed, `(a - za)(b - zb)` is `a b' + a c - za (b' + c)`, where `c = 128 - zb`.
    fn set_terms(&mut self, job: &GemmJob, block: &Block) {
        let (Values::Levels(left), Values::Levels(right)) = (job.left, job.right) else {
            return;
        };
        let (offsets, rest) = self.terms.split_at_mut(self.pitch);
        let (factors, scales) = rest.split_at_mut(self.pitch);
        let totals: &[i32] = cast_slice(&self.columns);
        let depth = job.gemm.depth as i32;
        for (at, column) in block.columns.clone().enumerate() {
            let channel = if right.scales.len() == 1 {
                0
            } else {
                block.starts.channel + column
            };
            let factor = SIGN_SHIFT - right.zeros[channel] as i32;
            let left_zero = if self.needs_columns {
                left.zeros[0] as i32
            } else {
                0
            };
            let offset = left_zero
                .wrapping_mul(totals[at].wrapping_add(depth * factor))
                .wrapping_neg();
            offsets[at] = f32::from_bits(offset as u32);
            factors[at] = f32::from_bits(factor as u32);
            scales[at] = left.scales[0] * right.scales[channel];
        }
    }
}

multiversion! {
    /// Adds up a block's sums over the shares of its depth, in their order.
    pub fn add_partials<V>(partials: &[f32], sums: &mut [f32]) {
        sums.copy_from_slice(&partials[..sums.len()]);
        for partial in partials.chunks_exact(sums.len()).skip(1) {
            for (sum, partial) in sums.iter_mut().zip(partial) {
                *sum += partial;
            }
        }
    }
}

/// Turns a block's sums into results in place, and hands them to the output piece by piece.
///
/// # Safety
/// Nothing else takes the block's elements of the output.
pub unsafe fn emit(
    job: &GemmJob,
    block: &Block,
    sums: &mut [f32],
    mut totals: Option<&mut IntegerTotals>,
    output: &mut impl GemmOutput,
) {
    let pitch = job.blocking.pitch();
    let columns = block.columns.len();
    let factor = job.left.common_scale() * job.right.common_scale();
    let is_contiguous = matches!(job.gemm.output, OutputRows::Strided(apart) if apart == columns);
    if let Some(totals) = &mut totals {
        totals.set_terms(job, block);
    }
    let height = (PIECE / columns).max(1);
    for first in (0..block.rows.len()).step_by(height) {
        let count = height.min(block.rows.len() - first);
        let piece = &mut sums[first * pitch..][..count * pitch];
        match &totals {
            Some(totals) => dequantize(cast_slice_mut(piece), totals, first),
            None if factor != 1.0 && job.format != WordFormat::Rounded => scale(piece, factor),
            None => {}
        }
        let start = |row| {
            block.starts.output
                + job.gemm.output.offset(block.rows.start + first + row)
                + block.columns.start
        };
        if is_contiguous {
            // Without the gaps between its rows, the piece goes out in one call.
            if pitch != columns {
                for row in 1..count {
                    piece.copy_within(row * pitch..row * pitch + columns, row * columns);
                }
            }
            // SAFETY: these rows are part of the block, which the caller owns.
            unsafe { output.put(start(0), &piece[..count * columns]) };
        } else {
            for (row, values) in piece.chunks(pitch).enumerate() {
                // SAFETY: this row is part of the block, which the caller owns.
                unsafe { output.put(start(row), &values[..columns]) };
            }
        }
    }
}

multiversion! {
    /// Multiplies each value by the factor.
    fn scale<V>(values: &mut [f32], factor: f32) {
        for value in values {
            *value *= factor;
        }
    }
}

multiversion! {
    /// Replaces rows of integer sums by the bits of their float results.
    fn dequantize<V>(sums: &mut [i32], totals: &IntegerTotals, first_row: usize) {
        let pitch = totals.pitch;
        let terms: &[i32] = cast_slice(&totals.terms);
        for (row, sums) in sums.chunks_exact_mut(pitch).enumerate() {
            let total = totals.rows.as_ref().map_or(0, |rows| {
                rows[(first_row + row) * MAX_LANES].to_bits() as i32
            });
            let offsets = &terms[..pitch];
            let factors = &terms[pitch..][..pitch];
            let scales = &terms[2 * pitch..][..pitch];
            for at in (0..pitch).step_by(V::LANES) {
                let mut results = [0; MAX_LANES];
                for (lane, result) in results[..V::LANES].iter_mut().enumerate() {
                    // SAFETY: all four are as long as the pitch, which is whole vectors.
                    let [sum, offset, factor, scale] = unsafe {
                        let at = at + lane;
                        [
                            *sums.get_unchecked(at),
                            *offsets.get_unchecked(at),
                            *factors.get_unchecked(at),
                            *scales.get_unchecked(at),
                        ]
                    };
                    let exact = sum
                        .wrapping_add(offset)
                        .wrapping_add(total.wrapping_mul(factor));
                    *result = (exact as f32 * f32::from_bits(scale as u32)).to_bits() as i32;
                }
                // As one vector, which keeps the compiler from vectorizing across the blocks.
                V::load(cast_slice(&results)).store(cast_slice_mut(&mut sums[at..][..V::LANES]));
            }
        }
    }
}
