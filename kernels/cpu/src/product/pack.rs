//! Copies the right operand into panels, and finished sums into an output whose columns are not adjacent.

use super::adjacent;
use crate::simd::transpose::{deinterleave, deinterleave_raw, interleave};
use crate::simd::{LINE_FLOATS, MAX_LANES, Vector, prefetch};

/// Runs shorter than this are cheaper to move a scalar at a time than to transpose.
const MIN_RUN: usize = 3;

/// Prefetches every column of some lines. `fetched` remembers the last line, so that its neighbours are skipped.
#[inline(always)]
pub(super) fn prefetch_lines(base: *const f32, lines: &[usize], columns: usize, stride: usize, fetched: &mut usize) {
    let (step, count) =
        if stride < LINE_FLOATS { (LINE_FLOATS, (columns * stride).div_ceil(LINE_FLOATS)) } else { (stride, columns) };
    for &line in lines {
        if line / LINE_FLOATS != *fetched {
            *fetched = line / LINE_FLOATS;
            (0..count).for_each(|index| prefetch(base.wrapping_add(line + index * step)));
        }
    }
}

/// Sets `panel[k]` to `source[lines[k] + column * column_stride]` for each column, filled up with zeros.
#[inline(always)]
pub(super) fn pack<V: Vector, const WIDTH: usize>(
    source: &[f32],
    lines: &[usize],
    columns: usize,
    column_stride: usize,
    panel: &mut [[V; WIDTH]],
) {
    if column_stride == 1 {
        for (vectors, &line) in panel.iter_mut().zip(lines) {
            let line = &source[line..][..columns];
            for (index, vector) in vectors.iter_mut().enumerate() {
                *vector = V::load(&line[index * V::LANES..]);
            }
        }
        return;
    }
    let mut k = 0;
    while k < lines.len() {
        let run = adjacent(&lines[k..]);
        if run < MIN_RUN {
            for (vectors, &line) in panel[k..].iter_mut().zip(&lines[k..k + run]) {
                for (index, vector) in vectors.iter_mut().enumerate() {
                    let count = V::LANES.min(columns - index * V::LANES);
                    *vector = V::gather(&source[line + index * V::LANES * column_stride..], column_stride, count);
                }
            }
            k += run;
            continue;
        }
        for index in 0..WIDTH {
            let count = V::LANES.min(columns - index * V::LANES);
            let source = &source[lines[k] + index * V::LANES * column_stride..];
            interleave(source, column_stride, count, run, &mut panel[k..].as_flattened_mut()[index..], WIDTH);
        }
        k += run;
    }
}

/// Writes `sums[row]` to `output + lines[row] + column * column_stride` for each column.
///
/// # Safety
/// Those elements are valid, and no other thread touches them.
#[inline(always)]
pub(super) unsafe fn unpack<V: Vector, const WIDTH: usize>(
    sums: &[[V; WIDTH]],
    lines: &[usize],
    columns: usize,
    column_stride: usize,
    output: *mut f32,
) {
    assert!(lines.len() <= sums.len());
    let mut row = 0;
    while row < lines.len() {
        let run = adjacent(&lines[row..]);
        let length = if run >= MIN_RUN { run } else { V::LANES.min(lines.len() - row) };
        for index in 0..WIDTH {
            let count = V::LANES.min(columns - index * V::LANES);
            // SAFETY: these rows and columns are among those that the caller vouches for.
            unsafe {
                let output = output.add(index * V::LANES * column_stride);
                if run >= MIN_RUN {
                    let vectors = sums.as_ptr().add(row).cast::<V>().add(index);
                    deinterleave_raw(vectors, WIDTH, run, output.add(lines[row]), column_stride, count);
                    continue;
                }
                let mut vectors = [V::zero(); MAX_LANES];
                for (vector, sums) in vectors.iter_mut().zip(&sums[row..][..length]) {
                    *vector = sums[index];
                }
                let mut transposed = [[0.0; MAX_LANES]; MAX_LANES];
                deinterleave(&vectors[..V::LANES], transposed.as_flattened_mut(), MAX_LANES, V::LANES);
                for (column, values) in transposed[..count].iter().enumerate() {
                    for (&line, &value) in lines[row..][..length].iter().zip(values) {
                        *output.add(line + column * column_stride) = value;
                    }
                }
            }
        }
        row += length;
    }
}
