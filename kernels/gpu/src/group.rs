//! Reductions among the threads of a cube.

use cubecl::prelude::*;
use qat_expr::chain::Folding;

use crate::float_bits::{maximum, minimum};
use crate::gpu::THREADS;
use crate::instructions::{Instructions, WARP, shuffle_xor};

/// How many threads should share `length` elements: a power of two.
pub fn group_size(length: usize) -> usize {
    (length / 4).next_power_of_two().min(THREADS)
}

/// The value that leaves a fold unchanged. It is passed at run time, as WGSL has no constant for
/// infinity.
pub fn neutral(folding: Folding) -> f32 {
    match folding {
        Folding::Sum => 0.0,
        Folding::Product => 1.0,
        Folding::Max => f32::NEG_INFINITY,
        Folding::Min => f32::INFINITY,
    }
}

/// Folds two values into one.
#[cube]
pub fn combine(a: f32, b: f32, #[comptime] folding: Folding) -> f32 {
    match folding {
        Folding::Sum => a + b,
        Folding::Product => a * b,
        Folding::Max => maximum(a, b),
        Folding::Min => minimum(a, b),
    }
}

/// Folds the values of `size` threads that are `spacing` apart, of which this is number `member`,
/// and gives each the result. All threads of the cube must call it, and not in a loop: each call has
/// shared memory of its own, but no barrier after its last read.
#[cube]
pub fn across(
    value: f32,
    member: usize,
    size: usize,
    spacing: usize,
    #[comptime] folding: Folding,
) -> f32 {
    let mut shared = Shared::<[f32]>::new_slice(THREADS);
    let own = UNIT_POS as usize;
    shared[own] = value;
    sync_cube();
    let mut half = size / 2;
    while half > 0 {
        if member < half {
            shared[own] = combine(shared[own], shared[own + half * spacing], folding);
        }
        sync_cube();
        half /= 2;
    }
    shared[own - member * spacing]
}

/// Folds the values of a run of `size` adjacent threads, and gives each the result. All threads of the
/// cube must call it.
#[cube]
pub fn across_run(
    value: f32,
    #[comptime] size: usize,
    #[comptime] folding: Folding,
    #[comptime] instructions: Instructions,
) -> f32 {
    if comptime!(size <= WARP && instructions != Instructions::Portable) {
        let mut total = value;
        #[unroll]
        for turn in 0..comptime!(size.ilog2()) {
            let other = shuffle_xor(
                u32::reinterpret(total),
                comptime!(1u32 << turn),
                instructions,
            );
            total = combine(total, f32::reinterpret(other), folding);
        }
        total
    } else {
        across(value, UNIT_POS as usize % size, size, 1usize, folding)
    }
}

/// The sum over a run of `size` adjacent threads.
#[cube]
pub fn sum_across(value: f32, size: usize) -> f32 {
    across(value, UNIT_POS as usize % size, size, 1usize, Folding::Sum)
}
