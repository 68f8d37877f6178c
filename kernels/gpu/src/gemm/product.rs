//! The product of two tiles in shared memory, summed in the threads' registers.
//!
//! The result is a grid of *blocks* of 16 × 16, which the warps of a cube take in turn, like the
//! fields of a chessboard. A thread has eight sums of each of its warp's blocks, as two fragments of a
//! tensor core. Float32 keeps the same sums without one.

use cubecl::prelude::*;

use super::tile::Tile;
use crate::gpu::THREADS;
use crate::instructions::matrix::{
    Format, FourMatrices, group, load_matrices, member, multiply_fragments, round_to_tf32,
};
use crate::instructions::{Instructions, WARP, add_bytes, permute};

/// The side of a block.
pub const BLOCK: usize = 16;
/// The number of each thread's sums in a block.
pub const BLOCK_SUMS: usize = BLOCK * BLOCK / WARP;
/// The number of each thread's totals of bytes: one for each half of a block of rows, and then of a
/// block of columns. Warps that see the same blocks take one each, by their place in the grid.
pub const TOTALS: usize = 4;
/// The words along the depth that a tensor core takes at once.
const STEP_WORDS: usize = 8;

/// Two tiles of one format and depth, and how the warps share their product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The tile whose free axis gives the rows.
    pub a: Tile,
    /// The tile whose free axis gives the columns.
    pub b: Tile,
    /// The number of rows in the grid of warps.
    pub warp_rows: usize,
}

impl Product {
    /// The number of columns in the grid of warps.
    pub fn warp_columns(self) -> usize {
        THREADS / WARP / self.warp_rows
    }

    /// The number of each warp's blocks along the rows.
    pub fn row_blocks(self) -> usize {
        self.a.free / BLOCK / self.warp_rows
    }

    /// The number of each warp's blocks along the columns.
    pub fn column_blocks(self) -> usize {
        self.b.free / BLOCK / self.warp_columns()
    }

    /// The number of each thread's sums.
    pub fn sums(self) -> usize {
        self.row_blocks() * self.column_blocks() * BLOCK_SUMS
    }
}

/// Registers that are all 0, which is also the float 0.
#[cube]
pub fn zeros(#[comptime] count: usize) -> Array<u32> {
    let mut registers = Array::<u32>::new(count);
    #[unroll]
    for register in 0..count {
        registers[register] = 0u32;
    }
    registers
}

/// This warp's row in the grid of warps.
#[cube]
pub fn warp_row(#[comptime] product: Product) -> usize {
    UNIT_POS as usize / WARP / comptime!(product.warp_columns())
}

/// This warp's column in the grid of warps.
#[cube]
pub fn warp_column(#[comptime] product: Product) -> usize {
    UNIT_POS as usize / WARP % comptime!(product.warp_columns())
}

/// The first row of one of this warp's blocks.
#[cube]
pub fn block_row(block: usize, #[comptime] product: Product) -> usize {
    (block * comptime!(product.warp_rows) + warp_row(product)) * BLOCK
}

/// The first column of one of this warp's blocks.
#[cube]
pub fn block_column(block: usize, #[comptime] product: Product) -> usize {
    (block * comptime!(product.warp_columns()) + warp_column(product)) * BLOCK
}

/// Where one of the eight positions in a half of a block lies, along a tile's free axis.
#[cube]
pub fn within_block(position: usize, #[comptime] half: usize, #[comptime] tile: Tile) -> usize {
    if comptime!(tile.is_interleaved()) {
        2 * position + half
    } else {
        position + comptime!(8 * half)
    }
}

/// The row of one of this thread's sums.
#[cube]
pub fn row_of_sum(#[comptime] sum: usize, #[comptime] product: Product) -> usize {
    let fragment = comptime!(sum / 4);
    let block = comptime!(fragment / (2 * product.column_blocks()));
    block_row(block.runtime(), product)
        + within_block(group(), comptime!(sum % 4 / 2), comptime!(product.a))
}

/// The column of one of this thread's sums.
#[cube]
pub fn column_of_sum(#[comptime] sum: usize, #[comptime] product: Product) -> usize {
    let fragment = comptime!(sum / 4);
    let block = comptime!(fragment / 2 % product.column_blocks());
    let position = 2 * member() + comptime!(sum % 2);
    let within = within_block(position, comptime!(fragment % 2), comptime!(product.b));
    block_column(block.runtime(), product) + within
}

/// Adds the product of the tiles at the words `a` and `b` to `sums`. For bytes it also adds rows and
/// columns to its [`TOTALS`], from which the zero points' share follows.
///
/// All threads of the cube must call it.
#[cube]
pub fn multiply(
    memory: &mut [u32],
    a: usize,
    b: usize,
    sums: &mut Array<u32>,
    totals: &mut Array<u32>,
    #[comptime] product: Product,
    #[comptime] instructions: Instructions,
) {
    let format = comptime!(product.a.format);
    if comptime!(format == Format::Float32) {
        multiply_floats(&*memory, a, b, sums, product);
    } else {
        let rows = comptime!(product.row_blocks());
        let steps = comptime!(product.a.depth / format.per_word() / STEP_WORDS);
        // The stand-in takes long to compile.
        let is_unrolled = comptime!(instructions == Instructions::Cuda);
        #[unroll(is_unrolled)]
        for step in 0..steps {
            let mut left = Sequence::<u32>::new();
            let mut right = Sequence::<u32>::new();
            #[unroll]
            for block in 0..rows {
                let first = block_row(block, product);
                load_block(
                    &*memory,
                    a,
                    first,
                    step,
                    &mut left,
                    comptime!(product.a),
                    true,
                    instructions,
                );
            }
            #[unroll]
            for block in 0..comptime!(product.column_blocks()) {
                let first = block_column(block, product);
                load_block(
                    &*memory,
                    b,
                    first,
                    step,
                    &mut right,
                    comptime!(product.b),
                    false,
                    instructions,
                );
            }
            multiply_fragments(memory, &left, &right, sums, format, instructions);
            if comptime!(format == Format::Bytes) {
                #[unroll]
                for register in 0..4usize {
                    let of_rows = register_of(&left, warp_column(product), register);
                    let half = comptime!(register % 2);
                    totals[half] = add_bytes(totals[half], of_rows, instructions);
                    let of_columns = register_of(&right, warp_row(product), register);
                    let half = comptime!(2 + register / 2);
                    totals[half] = add_bytes(totals[half], of_columns, instructions);
                }
            }
        }
    }
}

/// One of the four registers of a block, or of the first block if there is no such one.
#[cube]
fn register_of(registers: &Sequence<u32>, block: usize, #[comptime] register: usize) -> u32 {
    let mut word = registers[register];
    #[unroll]
    for other in 1..comptime!(registers.len() / 4) {
        word = select(
            block == other,
            registers[comptime!(4 * other + register)],
            word,
        );
    }
    word
}

/// Appends the four registers of a block, which starts at the position `free` of the tile at the word
/// `first`, for one step of the depth. They are an A fragment, or else two B fragments.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures")]
fn load_block(
    memory: &[u32],
    first: usize,
    free: usize,
    step: usize,
    registers: &mut Sequence<u32>,
    #[comptime] tile: Tile,
    #[comptime] is_a: bool,
    #[comptime] instructions: Instructions,
) {
    let pitch = comptime!(tile.pitch());
    let per_word = comptime!(tile.format.per_word());
    // The words from one half of the block to the other, along the free axis and along the depth.
    let halves = comptime!(match tile.format {
        _ if tile.is_depth_major => [8 * pitch, 4],
        Format::Bytes => [8 * pitch, 16 * pitch],
        _ => [8 / per_word, 4 * per_word * pitch],
    });
    let matrices = comptime!(FourMatrices {
        pitch,
        to_second: halves[usize::from(!is_a)],
        to_third: halves[usize::from(is_a)],
        is_transposed: !tile.is_depth_major,
    });
    let mut start = first + step * comptime!(2 * halves[1]);
    if comptime!(tile.is_depth_major) {
        start += free * pitch;
    } else {
        start += free / per_word;
    }

    let loaded = if comptime!(tile.is_depth_major || per_word > 1) {
        load_matrices(memory, start, matrices, instructions)
    } else {
        // `ldmatrix` cannot transpose whole words.
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for matrix in 0..4usize {
            let to = comptime!(matrix % 2 * matrices.to_second + matrix / 2 * matrices.to_third);
            words.push(memory[start + to + member() * pitch + group()]);
        }
        words
    };
    #[unroll]
    for register in 0..4usize {
        let mut word = loaded[register];
        if comptime!(tile.is_interleaved()) {
            // Each of two matrices has two depths of an even position, and of the next odd one.
            let free_bit = comptime!(if is_a { 1usize } else { 2usize });
            let selector = comptime!(if register & free_bit == 0 {
                0x6420u32
            } else {
                0x7531u32
            });
            let low = loaded[comptime!(register & !free_bit)];
            word = permute(
                low,
                loaded[comptime!(register | free_bit)],
                selector,
                instructions,
            );
        }
        if comptime!(tile.format == Format::Tf32) {
            word = round_to_tf32(word, instructions);
        }
        registers.push(word);
    }
}

/// Does [`multiply`] in float32.
#[cube]
fn multiply_floats(
    memory: &[u32],
    a: usize,
    b: usize,
    sums: &mut Array<u32>,
    #[comptime] product: Product,
) {
    let columns = comptime!(4 * product.column_blocks());
    for depth in 0..comptime!(product.a.depth) {
        let mut right = Sequence::<f32>::new();
        #[unroll]
        for column in 0..columns {
            let free = column_of_sum(comptime!(column / 2 * 4 + column % 2), product);
            right.push(float_at(memory, b, free, depth, comptime!(product.b)));
        }
        #[unroll]
        for row in 0..comptime!(2 * product.row_blocks()) {
            let first = comptime!(row / 2 * 2 * columns + row % 2 * 2);
            let left = float_at(
                memory,
                a,
                row_of_sum(first, product),
                depth,
                comptime!(product.a),
            );
            #[unroll]
            for column in 0..columns {
                let sum = comptime!(first + column / 2 * 4 + column % 2);
                sums[sum] = u32::reinterpret(f32::reinterpret(sums[sum]) + left * right[column]);
            }
        }
    }
}

/// An element of the float32 tile at the word `first`.
#[cube]
fn float_at(
    memory: &[u32],
    first: usize,
    free: usize,
    depth: usize,
    #[comptime] tile: Tile,
) -> f32 {
    let pitch = comptime!(tile.pitch());
    let at = if comptime!(tile.is_depth_major) {
        free * pitch + depth
    } else {
        depth * pitch + free
    };
    f32::reinterpret(memory[first + at])
}
