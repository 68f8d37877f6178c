//! What calibration wants to know of a large tensor: its extremes, its histogram, and sums over
//! bands of its values.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::float_bits::{MAGNITUDE, is_nan};
use crate::gpu::{Gpu, MAX_ITERATIONS, THREADS, buffer, launch};
use crate::guard::Guard;

/// The sign bit of a float32.
const SIGN: u32 = 0x8000_0000;
/// All the bits of a word.
const ALL: u32 = 0xffff_ffff;
/// The bits of 1 as a float32.
const ONE: u32 = 0x3f80_0000;
/// The values that one thread takes, of which it makes one atomic update.
const VALUES_PER_THREAD: usize = 32;
/// The fewest values that a thread sorts into bands, so that its sums are no larger than they are.
const MIN_BANDED_PER_THREAD: usize = 512;
/// The most threads that sort the values of one sample, unless their loops would get too long.
const MAX_BANDING_THREADS: usize = 2048;

/// The least and the greatest value that two keys of [`Gpu::find_extremes`] stand for.
pub fn extremes_of([low, high]: [u32; 2]) -> [f32; 2] {
    [!low, high].map(|key| f32::from_bits(if key >= SIGN { key ^ SIGN } else { !key }))
}

impl Gpu {
    /// Raises the pair of `keys` with this index, which starts as zeros, to stand for the extremes of
    /// `count` floats. NaN lies beyond the infinity of its sign.
    pub fn find_extremes(&self, x: &Handle, count: usize, keys: &Handle, index: usize) {
        let threads = count.div_ceil(VALUES_PER_THREAD);
        launch!(
            self,
            find_extremes,
            threads.div_ceil(THREADS),
            buffer(x),
            buffer(keys),
            count,
            threads,
            index
        );
    }

    /// Clamps `count` floats to the limits, and counts each in its bin. `counts` has a word for each
    /// bin, and a last one that takes the zeros. NaN goes to the first bin.
    pub fn count_in_bins(
        &self,
        x: &Handle,
        count: usize,
        [low, high]: [f32; 2],
        bins_per_unit: f32,
        counts: &Handle,
    ) {
        let threads = count.div_ceil(VALUES_PER_THREAD);
        launch!(
            self,
            count_in_bins,
            threads.div_ceil(THREADS),
            buffer(x),
            buffer(counts),
            count,
            threads,
            counts.size_in_used() as usize / 4 - 1,
            low,
            high,
            bins_per_unit
        );
    }

    /// Sorts the values of each sample, other than zeros, into so many `bands` on each side of 0.
    ///
    /// A value's size is its magnitude times the inverse of its side, and 1 at most. Its band is the
    /// number of `step`s by which the bits of that lie below those of 1. For each sample, the result
    /// has each band's count, sum of gradients, and sum of gradients times sizes; and then the sum of
    /// all squared gradients.
    pub fn sum_bands(
        &self,
        [x, gradients]: [&Handle; 2],
        [samples, length]: [usize; 2],
        [below, above]: [f32; 2],
        step: u32,
        bands: usize,
    ) -> Handle {
        let width = 6 * bands + 1;
        let threads = length
            .div_ceil(MIN_BANDED_PER_THREAD)
            .min(MAX_BANDING_THREADS)
            .max(length.div_ceil(2 * MAX_ITERATIONS));
        let partial = self.client.empty(4 * samples * threads * width);
        launch!(
            self,
            sum_bands,
            (samples * threads).div_ceil(THREADS),
            buffer(x),
            buffer(gradients),
            buffer(&partial),
            samples,
            length,
            threads,
            below,
            above,
            step,
            bands
        );
        let sums = self.client.empty(4 * samples * width);
        launch!(
            self,
            join_bands,
            (samples * width).div_ceil(THREADS),
            buffer(&partial),
            buffer(&sums),
            samples,
            threads,
            width
        );
        sums
    }
}

/// The kernel for [`Gpu::find_extremes`]. A key is an integer that sorts as its float does.
#[cube(launch, create_dummy_kernel)]
fn find_extremes(
    x: &[u32],
    keys: &mut [Atomic<u32>],
    count: usize,
    threads: usize,
    index: usize,
    guard: &mut Guard,
) {
    let mut at = CUBE_POS * THREADS + UNIT_POS as usize;
    if at < threads {
        let mut low = 0u32;
        let mut high = 0u32;
        while at < count {
            let bits = x[at];
            let key = bits ^ select(bits >= SIGN, ALL, SIGN);
            low = max(low, key ^ ALL);
            high = max(high, key);
            at += threads;
        }
        // Few threads hold a new extreme, and a load is cheaper than an update.
        if low > keys[2 * index].load() {
            keys[2 * index].fetch_max(low);
        }
        if high > keys[2 * index + 1].load() {
            keys[2 * index + 1].fetch_max(high);
        }
    }
    guard.check_accesses();
}

/// The kernel for [`Gpu::count_in_bins`].
#[cube(launch, create_dummy_kernel)]
fn count_in_bins(
    x: &[f32],
    counts: &mut [Atomic<u32>],
    count: usize,
    threads: usize,
    bins: usize,
    low: f32,
    high: f32,
    bins_per_unit: f32,
    guard: &mut Guard,
) {
    let mut at = CUBE_POS * THREADS + UNIT_POS as usize;
    if at < threads {
        // Half of a Relu's outputs are 0, and would all wait for one word.
        let mut zeros = 0u32;
        while at < count {
            let value = min(max(x[at], low), high);
            if is_nan(x[at]) {
                counts[0].fetch_add(1u32);
            } else if value == 0.0 {
                zeros += 1;
            } else {
                let position = min((value - low) * bins_per_unit, f32::cast_from(bins));
                counts[min(usize::cast_from(position), bins - 1)].fetch_add(1u32);
            }
            at += threads;
        }
        if zeros > 0 {
            counts[bins].fetch_add(zeros);
        }
    }
    guard.check_accesses();
}

/// The first kernel for [`Gpu::sum_bands`], in which each of a sample's threads makes sums of its own.
#[cube(launch, create_dummy_kernel)]
fn sum_bands(
    x: &[f32],
    gradients: &[f32],
    partial: &mut [f32],
    samples: usize,
    length: usize,
    threads: usize,
    below: f32,
    above: f32,
    step: u32,
    #[comptime] bands: usize,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own < samples * threads {
        let width = comptime!(6 * bands + 1);
        let last_band = comptime!(bands - 1);
        // Registers cannot be indexed, so the sums lie in the buffer from the start.
        let first = own * width;
        for slot in 0..width {
            partial[first + slot] = 0.0;
        }
        let start = own / threads * length;
        let mut squares = 0.0f32;
        let mut at = own % threads;
        while at < length {
            let value = x[start + at];
            if value != 0.0 {
                let gradient = gradients[start + at];
                let share = value * select(value > 0.0, above, below);
                let size = min(u32::reinterpret(share) & MAGNITUDE, ONE);
                let mut band = min(usize::cast_from((ONE - size) / step), last_band);
                if value > 0.0 {
                    band += bands;
                }
                partial[first + 3 * band] += 1.0;
                partial[first + 3 * band + 1] += gradient;
                partial[first + 3 * band + 2] += gradient * f32::reinterpret(size);
                squares += gradient * gradient;
            }
            at += threads;
        }
        partial[first + width - 1] = squares;
    }
    guard.check_accesses();
}

/// The second kernel for [`Gpu::sum_bands`], which adds up the sums of each sample's threads.
#[cube(launch, create_dummy_kernel)]
fn join_bands(
    partial: &[f32],
    sums: &mut [f32],
    samples: usize,
    threads: usize,
    width: usize,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own < samples * width {
        let first = own / width * threads * width + own % width;
        let mut sum = 0.0f32;
        for thread in 0..threads {
            sum += partial[first + thread * width];
        }
        sums[own] = sum;
    }
    guard.check_accesses();
}
