//! Turns a GEMM's sums into floats, and runs the layer's chain on them.
//!
//! The sums pass through shared memory, so that each thread gets adjacent columns. It can then store
//! whole words of levels, and its loads and stores are as wide as those of any chain.

use cubecl::prelude::*;

use super::geometry::Matrices;
use super::kernel::Assignment;
use super::product::{
    block_column, block_row, column_of_sum, row_of_sum, warp_column, warp_row, within_block,
};
use super::tiling::Tiling;
use crate::axes::Axis;
use crate::chain::{ChainCode, Tensors};
use crate::float_bits::is_finite;
use crate::gpu::THREADS;
use crate::group::combine;
use crate::instructions::matrix::{Format, group, member};
use crate::instructions::memory::{barrier, load_words, store_words};
use crate::instructions::{Instructions, rounded_product};
use crate::status::ask_for_floats;

/// Where a GEMM's results lie among its chain's elements.
#[derive(CubeType, CubeLaunch)]
pub struct Results {
    start: usize,
    batch: Axis,
    rows: Axis,
    /// The distance between the results of two shares of the depth.
    split_stride: usize,
    /// The distance between the first channels of two indices in the batch.
    batch_channels: usize,
    /// Where the chain's fold goes.
    partials: Partials,
}

/// A matrix with a column for each channel, in which each tile of rows leaves its part of a fold.
#[derive(CubeType, CubeLaunch)]
pub struct Partials {
    start: usize,
    /// The distance between the parts of two indices in the batch.
    batch_stride: usize,
    channels: usize,
    /// The value that leaves the fold unchanged.
    neutral: f32,
}

/// What turns the sums of one column into floats.
#[derive(CubeType)]
struct Column {
    scale: f32,
    /// The second operand's zero, by which each row's total counts.
    zero: u32,
    /// The rest of the zero points' share.
    shift: u32,
}

/// Runs the chain on all results of the cube. All its threads must call it.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures")]
pub fn finish(
    a: &Matrices,
    b: &Matrices,
    results: &Results,
    own: &Assignment,
    memory: &mut [u32],
    sums: &Array<u32>,
    totals: &Array<u32>,
    tensors: &mut Tensors,
    #[comptime] tiling: Tiling,
    #[comptime] code: ChainCode,
) {
    let instructions = comptime!(code.expression.instructions);
    let is_integer = comptime!(tiling.a.tile.format == Format::Bytes);
    let width = comptime!(code.width);
    let lanes = comptime!(tiling.b.tile.free / width);
    let slab_rows = comptime!(tiling.slab_rows());
    let pitch = comptime!(tiling.slab_pitch());
    let row_totals = comptime!(slab_rows * pitch);
    let column_totals = comptime!(row_totals + 4 * tiling.a.tile.free);
    barrier(instructions);
    if is_integer {
        stash_totals(memory, row_totals, column_totals, totals, tiling);
    }
    // With one slab, this frees the sums' registers for all that follows.
    stash_sums(memory, 0usize, sums, tiling, instructions);
    barrier(instructions);

    let within = UNIT_POS as usize % lanes * width;
    let column = own.column_tile * comptime!(tiling.b.tile.free) + within;
    let has_column = column < b.free.size;
    let channel = select(
        has_column,
        own.batch * results.batch_channels + column,
        0usize,
    );
    let mut columns = Sequence::<Column>::new();
    #[unroll]
    for lane in 0..width {
        let scale = a.quantizer.scale.get(0usize) * b.quantizer.scale.get(channel + lane);
        if !is_finite(scale) {
            ask_for_floats(&mut tensors.context.status);
        }
        let mut zero = 0u32;
        let mut shift = 0u32;
        if is_integer {
            // The sum of (a - za)(b - zb) is that of ab, less zb Σa, less za (Σb - depth zb).
            let status = &mut tensors.context.status;
            let total = total_at(&*memory, column_totals, within + lane, instructions);
            zero = b.quantizer.zero_byte(channel + lane, status);
            shift = a.quantizer.zero_byte(0usize, status) * (total - own.depth as u32 * zero);
        }
        columns.push(Column { scale, zero, shift });
    }

    let fold = comptime!(code.fold());
    let mut folded = Array::<f32>::new(width);
    #[unroll]
    for lane in 0..width {
        folded[lane] = results.partials.neutral;
    }
    let first = results.start + own.split * results.split_stride + results.batch.offset(own.batch);
    let no_rows = Sequence::<f32>::new();
    let is_whole = comptime!(tiling.slabs == 1);
    #[unroll(is_whole)]
    for slab in 0..comptime!(tiling.slabs) {
        if slab > 0 {
            stash_sums(memory, slab, sums, tiling, instructions);
            barrier(instructions);
        }
        for turn in 0..comptime!(slab_rows * lanes / THREADS) {
            let slab_row = turn * comptime!(THREADS / lanes) + UNIT_POS as usize / lanes;
            let tile_row = slab * slab_rows + slab_row;
            let row = own.row_tile * comptime!(tiling.a.tile.free) + tile_row;
            let words = load_words(&*memory, slab_row * pitch + within, width, instructions);
            let mut row_total = 0u32;
            if is_integer {
                row_total = total_at(&*memory, row_totals, tile_row, instructions);
            }
            let mut raw = Sequence::<f32>::new();
            #[unroll]
            for lane in 0..width {
                let column = &columns[lane];
                let mut sum = f32::reinterpret(words[lane]);
                if is_integer {
                    let exact = words[lane] - column.zero * row_total - column.shift;
                    sum = f32::cast_from(i32::reinterpret(exact));
                }
                raw.push(rounded_product(sum, column.scale, instructions));
            }
            let exists = has_column & (row < a.free.size);
            let element = first + results.rows.offset(row) + column;
            let values = tensors.run(element, exists, &raw, &no_rows, comptime!(code.clone()));
            if comptime!(fold.is_some()) {
                #[unroll]
                for lane in 0..width {
                    let value = values[comptime!(fold.unwrap().1 * width + lane)].float;
                    let value = select(exists, value, results.partials.neutral);
                    folded[lane] = combine(folded[lane], value, comptime!(fold.unwrap().2));
                }
            }
        }
        if comptime!(!is_whole || fold.is_some()) {
            barrier(instructions);
        }
    }
    if comptime!(fold.is_some()) {
        store_partials(
            &results.partials,
            own,
            b.free.size,
            memory,
            &folded,
            tensors,
            tiling,
            code,
        );
    }
}

/// Stores each member's totals, where its warp has taken a block of rows or of columns.
#[cube]
fn stash_totals(
    memory: &mut [u32],
    row_totals: usize,
    column_totals: usize,
    totals: &Array<u32>,
    #[comptime] tiling: Tiling,
) {
    let product = comptime!(tiling.product());
    #[unroll]
    for half in 0..2usize {
        if warp_column(product) < comptime!(product.row_blocks()) {
            let within = within_block(group(), half, comptime!(product.a));
            let row = block_row(warp_column(product), product) + within;
            memory[row_totals + 4 * row + member()] = totals[half];
        }
        if warp_row(product) < comptime!(product.column_blocks()) {
            let within = within_block(group(), half, comptime!(product.b));
            let column = block_column(warp_row(product), product) + within;
            memory[column_totals + 4 * column + member()] = totals[2 + half];
        }
    }
}

/// The sum of the four members' totals for one row or column.
#[cube]
fn total_at(
    memory: &[u32],
    first: usize,
    index: usize,
    #[comptime] instructions: Instructions,
) -> u32 {
    let parts = load_words(memory, first + 4 * index, 4usize, instructions);
    parts[0usize] + parts[1usize] + parts[2usize] + parts[3usize]
}

/// Stores this thread's sums in one slab.
#[cube]
fn stash_sums(
    memory: &mut [u32],
    slab: usize,
    sums: &Array<u32>,
    #[comptime] tiling: Tiling,
    #[comptime] instructions: Instructions,
) {
    let product = comptime!(tiling.product());
    let per_slab = comptime!(product.sums() / tiling.slabs);
    // Two sums are neighbours, unless the columns are interleaved.
    let run = comptime!(if product.b.is_interleaved() {
        1usize
    } else {
        2usize
    });
    // Registers cannot be indexed, so each slab has code of its own.
    #[unroll]
    for known in 0..comptime!(tiling.slabs) {
        if slab == known {
            #[unroll]
            for index in 0..comptime!(per_slab / run) {
                let first = comptime!(known * per_slab + index * run);
                let row = row_of_sum(first, product) - comptime!(known * tiling.slab_rows());
                let at = row * comptime!(tiling.slab_pitch()) + column_of_sum(first, product);
                let mut words = Sequence::<u32>::new();
                #[unroll]
                for next in 0..run {
                    words.push(sums[first + next]);
                }
                store_words(memory, at, &words, instructions);
            }
        }
    }
}

/// Folds what the threads have for each column, in a fixed order, and stores the cube's part.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures")]
fn store_partials(
    partials: &Partials,
    own: &Assignment,
    columns: usize,
    memory: &mut [u32],
    folded: &Array<f32>,
    tensors: &mut Tensors,
    #[comptime] tiling: Tiling,
    #[comptime] code: ChainCode,
) {
    let fold = comptime!(code.fold().expect("the chain has a fold"));
    let width = comptime!(code.width);
    let tile_columns = comptime!(tiling.b.tile.free);
    let thread = UNIT_POS as usize;
    #[unroll]
    for lane in 0..width {
        memory[thread * width + lane] = u32::reinterpret(folded[lane]);
    }
    barrier(comptime!(code.expression.instructions));
    let column = own.column_tile * tile_columns + thread;
    if thread < tile_columns && column < columns {
        let mut total = partials.neutral;
        for at in range_stepped(thread, comptime!(THREADS * width), tile_columns) {
            total = combine(total, f32::reinterpret(memory[at]), comptime!(fold.2));
        }
        let row = own.batch * partials.batch_stride + own.row_tile * partials.channels;
        let output = tensors.outputs.index_mut(comptime!(fold.0));
        output.store_float(partials.start + row + column, total);
    }
}
