//! Dequantizes weights whose levels are packed into words, and finds the gradient of their scales.

use qat_expr::Packing;
use rayon::prelude::*;

use crate::simd::{Vector, multiversion};
use crate::tasks::GRAIN;

/// How many levels are unpacked at a time. Every block has a whole number of such groups.
const GROUP: usize = Packing::MIN_BLOCK_SIZE;

/// The levels of a matrix, row by row.
#[derive(Clone, Copy)]
pub struct PackedLevels<'a> {
    /// How they are packed.
    pub packing: Packing,
    /// The words of all rows.
    pub words: &'a [i64],
    /// The zero point of each block, unless all are the middle level.
    pub zero_points: Option<&'a [f32]>,
}

impl PackedLevels<'_> {
    /// Writes each level less its zero point, times the scale of its block.
    pub fn dequantize(self, scales: &[f32], values: &mut [f32]) {
        self.check(scales.len(), values.len());
        let depth = self.packing.depth;
        values
            .par_chunks_mut(depth)
            .zip(scales.par_chunks(self.packing.blocks()))
            .enumerate()
            .with_min_len(GRAIN.div_ceil(depth))
            .for_each(|(row, (values, scales))| dequantize_row(self.row(row), scales, values));
    }

    /// Writes the gradient of each scale, from the gradient `dy` of the dequantized values.
    pub fn scale_gradient(self, dy: &[f32], gradient: &mut [f32]) {
        self.check(gradient.len(), dy.len());
        let depth = self.packing.depth;
        gradient
            .par_chunks_mut(self.packing.blocks())
            .zip(dy.par_chunks(depth))
            .enumerate()
            .with_min_len(GRAIN.div_ceil(depth))
            .for_each(|(row, (gradient, dy))| row_gradient(self.row(row), dy, gradient));
    }

    /// Checks that there are as many scales and values as the words stand for.
    fn check(self, scales: usize, values: usize) {
        let rows = self.words.len() / self.packing.words();
        assert!(
            self.packing.is_valid()
                && scales == rows * self.packing.blocks()
                && values == rows * self.packing.depth,
            "the floats do not fit the packed levels"
        );
    }

    fn row(self, row: usize) -> Self {
        let words = self.packing.words();
        let blocks = self.packing.blocks();
        Self {
            packing: self.packing,
            words: &self.words[row * words..][..words],
            zero_points: self.zero_points.map(|all| &all[row * blocks..][..blocks]),
        }
    }

    #[inline(always)]
    fn zero_point(self, block: usize) -> f32 {
        let middle = f32::from(self.packing.middle_level());
        self.zero_points.map_or(middle, |all| all[block])
    }

    /// Returns the levels of the group with this number.
    #[inline(always)]
    fn group<const BITS: usize>(self, number: usize) -> [f32; GROUP] {
        let halves: &[u32] = bytemuck::cast_slice(self.words);
        let halves = &halves[number * BITS / 2..][..BITS / 2];
        let mut levels = [0.0; GROUP];
        for (at, level) in levels.iter_mut().enumerate() {
            let shifted = halves[at * BITS / 32] >> (at * BITS % 32);
            *level = (shifted & ((1 << BITS) - 1)) as i32 as f32;
        }
        levels
    }
}

multiversion! {
    fn dequantize_row<V>(row: PackedLevels, scales: &[f32], values: &mut [f32]) {
        match row.packing.bits {
            2 => dequantize_blocks::<V, 2>(row, scales, values),
            4 => dequantize_blocks::<V, 4>(row, scales, values),
            _ => dequantize_blocks::<V, 8>(row, scales, values),
        }
    }
}

#[inline(always)]
fn dequantize_blocks<V: Vector, const BITS: usize>(
    row: PackedLevels,
    scales: &[f32],
    values: &mut [f32],
) {
    let groups = row.packing.block_size / GROUP;
    for (block, values) in values.chunks_mut(row.packing.block_size).enumerate() {
        let zero_point = V::splat(row.zero_point(block));
        let scale = V::splat(scales[block]);
        for (group, values) in values.chunks_mut(GROUP).enumerate() {
            let levels = row.group::<BITS>(block * groups + group);
            for (levels, values) in levels.chunks(V::LANES).zip(values.chunks_mut(V::LANES)) {
                let centered = V::load(levels).subtract(zero_point);
                centered.multiply(scale).store(values);
            }
        }
    }
}

multiversion! {
    fn row_gradient<V>(row: PackedLevels, dy: &[f32], gradient: &mut [f32]) {
        match row.packing.bits {
            2 => block_gradients::<V, 2>(row, dy, gradient),
            4 => block_gradients::<V, 4>(row, dy, gradient),
            _ => block_gradients::<V, 8>(row, dy, gradient),
        }
    }
}

#[inline(always)]
fn block_gradients<V: Vector, const BITS: usize>(
    row: PackedLevels,
    dy: &[f32],
    gradient: &mut [f32],
) {
    let groups = row.packing.block_size / GROUP;
    for (block, dy) in dy.chunks(row.packing.block_size).enumerate() {
        let zero_point = V::splat(row.zero_point(block));
        let mut sum = V::zero();
        for (group, dy) in dy.chunks(GROUP).enumerate() {
            let levels = row.group::<BITS>(block * groups + group);
            for (levels, dy) in levels.chunks(V::LANES).zip(dy.chunks(V::LANES)) {
                let centered = V::load(levels).subtract(zero_point);
                sum = centered.multiply_add(V::load(dy), sum);
            }
        }
        gradient[block] = sum.sum();
    }
}
