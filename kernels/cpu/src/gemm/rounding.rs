//! Rounds a gradient to 16-bit integers, so that its products with levels can be summed exactly.
//!
//! Each row or column gets a scale for each chunk of the depth, which takes its largest magnitude
//! there to 32,767. A level less its zero point is within ±255, so a chunk of 256 products fits in
//! 32 bits. The tiles multiply those sums by the scales, and add them up as floats.

use super::blocking::CHUNK_WORDS;
use crate::simd::{MAX_LANES, multiversion};

const MAX_INTEGER: f32 = i16::MAX as f32;
/// Smaller magnitudes count as this one, whose factor is still finite.
const MIN_MAGNITUDE: f32 = 1e-33;

const _: () = assert!(2 * CHUNK_WORDS * 255 * i16::MAX as usize <= i32::MAX as usize);

/// Lines of floats that are `pitch` apart. Each has zeros from its `length` to a whole vector.
pub struct Lines<'a> {
    pub values: &'a mut [f32],
    pub pitch: usize,
    pub length: usize,
}

impl Lines<'_> {
    /// Yields each line, with its zeros.
    #[inline(always)]
    fn each(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let length = self.length.next_multiple_of(MAX_LANES);
        let lines = self.values.chunks_exact_mut(self.pitch);
        lines.map(move |line| &mut line[..length])
    }
}

/// Returns the factor that takes a magnitude to the largest integer, and the scale that undoes it.
///
/// The magnitude comes as its bits, which order as it does, with NaN above all. So a value that is
/// not finite spoils its scale, and shows in the results.
#[inline(always)]
fn factor_and_scale(largest: u32) -> (f32, f32) {
    let largest = f32::from_bits(largest.max(MIN_MAGNITUDE.to_bits()));
    (MAX_INTEGER / largest, largest * (1.0 / MAX_INTEGER))
}

multiversion! {
    /// Multiplies lines along the depth by a weight for each step, fits each to the range of the
    /// integers, and writes its scale.
    pub fn fit_each_line<V>(lines: &mut Lines, weights: &[f32], scales: &mut [f32]) {
        for (line, scale) in lines.each().zip(scales) {
            let mut largest = V::zero();
            for (values, weights) in line.chunks_exact_mut(V::LANES).zip(weights.chunks_exact(V::LANES)) {
                let weighted = V::load(values).multiply(V::load(weights));
                largest = largest.max_magnitude(weighted);
                weighted.store(values);
            }
            let mut lanes = [0.0; MAX_LANES];
            largest.store(&mut lanes);
            let lanes: [u32; MAX_LANES] = bytemuck::cast(lanes);
            let factor;
            (factor, *scale) = factor_and_scale(lanes.into_iter().fold(0, u32::max));
            for values in line.chunks_exact_mut(V::LANES) {
                V::load(values).multiply(V::splat(factor)).store(values);
            }
        }
    }
}

multiversion! {
    /// Raises the `largest` magnitude at each position to that of any of these steps of the depth,
    /// each times its weight.
    pub fn measure_across<V>(lines: &mut Lines, weights: &[f32], largest: &mut [f32]) {
        for (line, &weight) in lines.each().zip(weights) {
            for (values, largest) in line.chunks_exact(V::LANES).zip(largest.chunks_exact_mut(V::LANES)) {
                let weighted = V::load(values).multiply(V::splat(weight));
                V::load(largest).max_magnitude(weighted).store(largest);
            }
        }
    }
}

multiversion! {
    /// Replaces the largest magnitudes by their factors, and writes their scales.
    pub fn to_factors<V>(largest: &mut [f32], scales: &mut [f32]) {
        for (own, scale) in largest.iter_mut().zip(scales) {
            (*own, *scale) = factor_and_scale(own.to_bits());
        }
    }
}

multiversion! {
    /// Multiplies steps of the depth by their weights, and by a factor for each position.
    pub fn fit_across<V>(lines: &mut Lines, weights: &[f32], factors: &[f32]) {
        for (line, &weight) in lines.each().zip(weights) {
            for (values, factors) in line.chunks_exact_mut(V::LANES).zip(factors.chunks_exact(V::LANES)) {
                let weighted = V::load(values).multiply(V::splat(weight));
                weighted.multiply(V::load(factors)).store(values);
            }
        }
    }
}
