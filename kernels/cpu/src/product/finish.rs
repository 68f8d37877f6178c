//! From a block's sums to its results: zero points, scales, and the rows' places.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Block, Format, Job, Output, TILE_ROWS, Words, multiply};
use crate::Values;
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, multiversion};

/// Results are finished so many at a time, and handed on while they are in L1.
const PIECE: usize = 1536;
/// What packing takes off the right operand's bytes.
const SIGN_SHIFT: i32 = 128;
static ONES: [u8; 4 * MAX_LANES] = [1; 4 * MAX_LANES];

/// Where a product's rows lie in its output.
#[derive(Clone, Debug)]
pub enum Rows {
    Apart(usize),
    /// The count and the stride of each axis that the rows run over, from the slowest.
    Grid([(usize, usize); 4]),
}

impl Rows {
    fn offset(&self, mut row: usize) -> usize {
        match self {
            Self::Apart(pitch) => row * pitch,
            Self::Grid(axes) => axes.iter().rev().fold(0, |offset, &(count, stride)| {
                let position = row % count;
                row /= count;
                offset + position * stride
            }),
        }
    }
}

/// What it takes to remove the zero points from sums of products of bytes: the total of each column, and of each row
/// unless the right operand is symmetric. The same instructions compute them, against ones.
pub struct Totals {
    columns: Scratch,
    rows: Option<Scratch>,
    /// For each column: its offset, its factor for a row's total, and its scale.
    terms: Scratch,
    pitch: usize,
    needs_columns: bool,
}

impl Totals {
    pub fn new(job: &Job) -> Self {
        let all_zeros_are = |values: Values, zero: i32| matches!(values, Values::Levels(l) if l.zeros.iter().all(|&z| z as i32 == zero));
        let (pitch, has_zeros) = (job.blocking.pitch(), job.format == Format::Int8);
        let rows =
            (has_zeros && !all_zeros_are(job.right, SIGN_SHIFT)).then(|| Scratch::new(job.blocking.rows * MAX_LANES));
        let needs_columns = has_zeros && !all_zeros_are(job.left, 0);
        Self { columns: Scratch::new(TILE_ROWS * pitch), rows, terms: Scratch::new(3 * pitch), pitch, needs_columns }
    }

    pub fn clear(&mut self) {
        self.columns.fill(0.0);
        self.rows.iter_mut().for_each(|rows| rows.fill(0.0));
    }

    pub fn add(&mut self, left: &Words, right: &Words, is_first: bool) {
        let ones = Words { data: &ONES, free: 1, depth: left.depth, free_stride: 4, depth_stride: 0 };
        if self.needs_columns {
            multiply(Format::Int8, &ones, right, &mut self.columns, self.pitch, is_first);
        }
        if let Some(rows) = &mut self.rows {
            multiply(Format::Int8, left, &ones, rows, MAX_LANES, is_first);
        }
    }

    /// With `b'` as packed, `(a - za)(b - zb)` is `a b' + a c - za (b' + c)`, where `c = 128 - zb`.
    fn set_terms(&mut self, job: &Job, block: &Block) {
        let (Values::Levels(left), Values::Levels(right)) = (job.left, job.right) else { return };
        let (offsets, rest) = self.terms.split_at_mut(self.pitch);
        let (factors, scales) = rest.split_at_mut(self.pitch);
        let (totals, depth): (&[i32], _) = (cast_slice(&self.columns), job.product.depth as i32);
        for (at, column) in block.columns.clone().enumerate() {
            let channel = if right.scales.len() == 1 { 0 } else { block.starts.channel + column };
            let factor = SIGN_SHIFT - right.zeros[channel] as i32;
            let left_zero = if self.needs_columns { left.zeros[0] as i32 } else { 0 };
            let offset = left_zero.wrapping_mul(totals[at].wrapping_add(depth * factor)).wrapping_neg();
            (offsets[at], factors[at]) = (f32::from_bits(offset as u32), f32::from_bits(factor as u32));
            scales[at] = left.scales[0] * right.scales[channel];
        }
    }
}

multiversion! {
    pub fn add_partials<V>(partials: &[f32], sums: &mut [f32]) {
        sums.copy_from_slice(&partials[..sums.len()]);
        for partial in partials.chunks_exact(sums.len()).skip(1) {
            for (sum, partial) in sums.iter_mut().zip(partial) {
                *sum += partial;
            }
        }
    }
}

/// # Safety
/// The block's elements of the output are its own.
pub unsafe fn emit(
    job: &Job,
    block: &Block,
    sums: &mut [f32],
    mut totals: Option<&mut Totals>,
    output: &mut impl Output,
) {
    let (pitch, columns) = (job.blocking.pitch(), block.columns.len());
    let factor = job.left.common_scale() * job.right.common_scale();
    let is_contiguous = matches!(job.product.output, Rows::Apart(apart) if apart == columns);
    totals.iter_mut().for_each(|totals| totals.set_terms(job, block));
    let height = (PIECE / columns).max(1);
    for first in (0..block.rows.len()).step_by(height) {
        let count = height.min(block.rows.len() - first);
        let piece = &mut sums[first * pitch..][..count * pitch];
        match &totals {
            Some(totals) => dequantize(cast_slice_mut(piece), totals, first),
            None if factor != 1.0 => scale(piece, factor),
            None => {}
        }
        let start =
            |row| block.starts.output + job.product.output.offset(block.rows.start + first + row) + block.columns.start;
        if is_contiguous {
            (1..if pitch == columns { 0 } else { count })
                .for_each(|row| piece.copy_within(row * pitch..row * pitch + columns, row * columns));
            unsafe { output.put(start(0), &piece[..count * columns]) };
        } else {
            piece
                .chunks(pitch)
                .enumerate()
                .for_each(|(row, values)| unsafe { output.put(start(row), &values[..columns]) });
        }
    }
}

multiversion! {
    fn scale<V>(values: &mut [f32], factor: f32) {
        for value in values {
            *value *= factor;
        }
    }
}

multiversion! {
    /// Leaves the bits of floats.
    fn dequantize<V>(sums: &mut [i32], totals: &Totals, first_row: usize) {
        let (pitch, terms): (_, &[i32]) = (totals.pitch, cast_slice(&totals.terms));
        for (row, sums) in sums.chunks_exact_mut(pitch).enumerate() {
            let total = totals.rows.as_ref().map_or(0, |rows| rows[(first_row + row) * MAX_LANES].to_bits() as i32);
            let [offsets, factors, scales] = [&terms[..pitch], &terms[pitch..][..pitch], &terms[2 * pitch..][..pitch]];
            for at in (0..pitch).step_by(V::LANES) {
                let mut results = [0; MAX_LANES];
                for (lane, result) in results[..V::LANES].iter_mut().enumerate() {
                    // SAFETY: all four are as long as the pitch, which is whole vectors.
                    let [sum, offset, factor, scale] = unsafe {
                        let at = at + lane;
                        [*sums.get_unchecked(at), *offsets.get_unchecked(at), *factors.get_unchecked(at), *scales.get_unchecked(at)]
                    };
                    let exact = sum.wrapping_add(offset).wrapping_add(total.wrapping_mul(factor));
                    *result = (exact as f32 * f32::from_bits(scale as u32)).to_bits() as i32;
                }
                // As one vector, which keeps the compiler from vectorizing across the blocks.
                V::load(cast_slice(&results)).store(cast_slice_mut(&mut sums[at..][..V::LANES]));
            }
        }
    }
}
