//! Sums whose order depends on the shape alone.

use rayon::prelude::*;

use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, multiversion};
use crate::{GRAIN, items_per_task};

/// Fewer rows than this are not worth a set of partial sums.
const MIN_BLOCK_ROWS: usize = 64;

/// Sums a tensor seen as `[outer, sums.len(), inner]` over `outer` and `inner`.
pub fn sum_channels(x: &[f32], inner: usize, sums: &mut [f32]) {
    if x.is_empty() {
        return sums.fill(0.0);
    }
    let channels = sums.len();
    let row = channels * inner;
    assert!(x.len().is_multiple_of(row), "sum_channels: {} elements are not rows of {channels} x {inner}", x.len());

    // Summing blocks first gives every thread work when channels are few, and bounds the rounding error.
    let block = if channels == 1 { GRAIN } else { row * items_per_task(row).max(MIN_BLOCK_ROWS) };
    if x.len() <= block {
        return sum_block(x, inner, sums);
    }
    let mut partials = Scratch::new(x.len().div_ceil(block) * channels);
    x.par_chunks(block).zip(partials.par_chunks_mut(channels)).for_each(|(x, sums)| sum_block(x, inner, sums));
    sum_channels(&partials, 1, sums);
}

fn sum_block(x: &[f32], inner: usize, sums: &mut [f32]) {
    let inner = if sums.len() == 1 { x.len() } else { inner };
    let row = sums.len() * inner;
    let channels_per_task = items_per_task(x.len() / sums.len());
    let channels_per_task = channels_per_task.next_multiple_of(if inner == 1 { MAX_LANES } else { 1 });
    sums.par_chunks_mut(channels_per_task).enumerate().for_each(|(task, sums)| {
        let x = &x[task * channels_per_task * inner..];
        if inner == 1 { sum_rows(x, row, sums) } else { sum_runs(x, row, inner, sums) }
    });
}

multiversion! {
    fn sum_rows<V>(x: &[f32], row_stride: usize, sums: &mut [f32]) {
        sums.fill(0.0);
        for row in x.chunks(row_stride) {
            for (sum, value) in sums.iter_mut().zip(row) {
                *sum += value;
            }
        }
    }
}

multiversion! {
    fn sum_runs<V>(x: &[f32], row_stride: usize, inner: usize, sums: &mut [f32]) {
        for (channel, sum) in sums.iter_mut().enumerate() {
            let mut total = V::zero();
            for row in x[channel * inner..].chunks(row_stride) {
                let mut run = V::zero();
                for values in row[..inner].chunks(V::LANES) {
                    run = run.add(V::load(values));
                }
                total = total.add(run);
            }
            *sum = total.sum();
        }
    }
}
