//! A GEMM by square tiles, staged through shared memory.
//!
//! A tile is a grid of 16 × 16 blocks, and each thread has the same element of every block. Tensor
//! cores compute whole blocks, so they share all loading and storing with the float32 form.

use cubecl::prelude::*;
use half::bf16;

use super::TensorCores;
use super::axes::{Axes, GemmOperands, GemmOperandsLaunch, Geometry, Place};
use crate::gpu::{Gpu, THREADS, launch};

/// The side of a block.
const BLOCK: usize = 16;
/// The depth of a stage: the part of both operands that lies in shared memory at one time.
pub const STAGE_DEPTH: usize = BLOCK;
/// The number of threads that use a tensor core together.
const WARP: usize = 32;
/// The rows of the grid that the warps of a cube form over the tile.
const WARP_ROWS: usize = 2;
/// The columns of that grid.
const WARP_COLUMNS: usize = THREADS / WARP / WARP_ROWS;
const SMALL_TILE: usize = 64;
const LARGE_TILE: usize = 128;

/// The sizes that the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tiling {
    /// The number of blocks along one side of a tile.
    blocks: usize,
    /// The distance between a stage's rows. Its padding spreads them over the memory banks.
    pitch: usize,
    /// The depth that tensor cores take at once, or 0 without them.
    core_depth: usize,
}

impl Gpu {
    /// Chooses the side of a tile.
    /// Large tiles load half as much, but only pay where they are full and keep the device busy.
    pub(super) fn tile_size(&self, batch: usize, rows: usize, columns: usize) -> usize {
        let tiles = batch * (rows / LARGE_TILE) * (columns / LARGE_TILE);
        if 8 * tiles * THREADS >= self.traits.threads {
            LARGE_TILE
        } else {
            SMALL_TILE
        }
    }

    /// Launches the GEMM in tiles of this side, on tensor cores if `cores` asks for them and the
    /// device has some.
    pub(super) fn tiled_gemm(
        &self,
        geometry: &Geometry,
        operands: impl Fn() -> GemmOperandsLaunch,
        cubes: usize,
        tile: usize,
        cores: Option<TensorCores>,
    ) {
        let [a_along_depth, b_along_depth] =
            [0, 1].map(|operand| u32::from(geometry.runs_along_depth(operand)));
        let axes = || geometry.argument();
        let tiling = |padding, core_depth| Tiling {
            blocks: tile / BLOCK,
            pitch: tile + padding,
            core_depth,
        };
        let cores = if self.traits.has_tensor_cores {
            cores
        } else {
            None
        };
        match cores {
            None => launch!(
                self,
                tiled::<f32>,
                cubes,
                axes(),
                operands(),
                a_along_depth,
                b_along_depth,
                tiling(2, 0)
            ),
            Some(TensorCores::Tf32) => {
                launch!(
                    self,
                    tiled::<tf32>,
                    cubes,
                    axes(),
                    operands(),
                    a_along_depth,
                    b_along_depth,
                    tiling(8, 8)
                );
            }
            Some(TensorCores::Bf16) => {
                launch!(
                    self,
                    tiled::<bf16>,
                    cubes,
                    axes(),
                    operands(),
                    a_along_depth,
                    b_along_depth,
                    tiling(8, 16)
                );
            }
        }
    }
}

/// A thread's depth in a stage, and its first row or column. Neighbours take elements that are
/// adjacent in memory.
#[cube]
fn loading_role(runs_along_depth: u32) -> (usize, usize) {
    let fast = UNIT_POS as usize % BLOCK;
    let slow = UNIT_POS as usize / BLOCK;
    (
        select(runs_along_depth != 0, fast, slow),
        select(runs_along_depth != 0, slow, fast),
    )
}

/// The kernel, in which a cube computes one tile for its share of the depth. `E` is the type that
/// the operands are staged in.
#[cube(launch, create_dummy_kernel)]
fn tiled<E: Float>(
    axes: &Axes,
    operands: &mut GemmOperands,
    a_along_depth: u32,
    b_along_depth: u32,
    #[comptime] tiling: Tiling,
) {
    let blocks = comptime!(tiling.blocks);
    let pitch = comptime!(tiling.pitch);
    let tile = comptime!(blocks * BLOCK);
    // Tiles that are launched together share their columns, which hold the larger operand of a
    // convolution.
    let index = CUBE_POS / operands.splits;
    let row_tiles = axes.rows.size.div_ceil(tile);
    let rest = index / row_tiles;
    let column_tiles = axes.columns.size.div_ceil(tile);
    let first_row = index % row_tiles * tile;
    let first_column = rest % column_tiles * tile;
    let batch = axes.batch.locate(rest / column_tiles);

    let (a_depth, a_row) = loading_role(a_along_depth);
    let (b_depth, b_column) = loading_role(b_along_depth);
    let mut rows = Sequence::<Place>::new();
    let mut columns = Sequence::<Place>::new();
    #[unroll]
    for block in 0..blocks {
        rows.push(axes.rows.locate(first_row + block * BLOCK + a_row));
        columns.push(axes.columns.locate(first_column + block * BLOCK + b_column));
    }

    let mut a_stage = Shared::<[E]>::new_aligned_slice(comptime!(STAGE_DEPTH * pitch), 32usize);
    let mut b_stage = Shared::<[E]>::new_aligned_slice(comptime!(STAGE_DEPTH * pitch), 32usize);
    let mut next = Array::<f32>::new(comptime!(2 * blocks));
    let mut sums = Array::<f32>::new(comptime!(blocks * blocks));
    #[unroll]
    for at in 0..comptime!(blocks * blocks) {
        sums[at] = 0f32;
    }
    let fragments = new_fragments(tiling);

    let start = CUBE_POS % operands.splits * operands.share;
    let end = min(start + operands.share, axes.depth.size);
    fetch(
        axes,
        &*operands,
        &batch,
        &rows,
        &columns,
        start + a_depth,
        start + b_depth,
        &mut next,
    );
    for depth in range_stepped(start, end, STAGE_DEPTH) {
        #[unroll]
        for block in 0..blocks {
            a_stage[a_depth * pitch + block * BLOCK + a_row] = E::cast_from(next[block]);
            b_stage[b_depth * pitch + block * BLOCK + b_column] =
                E::cast_from(next[blocks + block]);
        }
        sync_cube();
        // The next stage loads while this one is multiplied.
        fetch(
            axes,
            &*operands,
            &batch,
            &rows,
            &columns,
            depth + STAGE_DEPTH + a_depth,
            depth + STAGE_DEPTH + b_depth,
            &mut next,
        );
        if comptime!(tiling.core_depth == 0) {
            multiply::<E>(&a_stage, &b_stage, &mut sums, tiling);
        } else {
            multiply_on_cores::<E>(&a_stage, &b_stage, &fragments, tiling);
        }
        sync_cube();
    }
    if comptime!(tiling.core_depth != 0) {
        distribute(&fragments, &mut sums, tiling);
    }

    #[unroll]
    for i in 0..blocks {
        let row = axes
            .rows
            .locate(first_row + i * BLOCK + UNIT_POS as usize / BLOCK);
        #[unroll]
        for j in 0..blocks {
            let column = axes
                .columns
                .locate(first_column + j * BLOCK + UNIT_POS as usize % BLOCK);
            operands.store(axes, &batch, &row, &column, sums[i * blocks + j]);
        }
    }
}

/// Loads this thread's elements of a stage into `next`: those of the first operand, then those of
/// the second.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures")]
fn fetch(
    axes: &Axes,
    operands: &GemmOperands,
    batch: &Place,
    rows: &Sequence<Place>,
    columns: &Sequence<Place>,
    a_depth: usize,
    b_depth: usize,
    next: &mut Array<f32>,
) {
    let a_depth = axes.depth.locate(a_depth);
    let b_depth = axes.depth.locate(b_depth);
    let blocks = rows.len();
    #[unroll]
    for block in 0..blocks {
        next[block] = operands.load_a(axes, batch, &rows[block], &a_depth);
        next[blocks + block] = operands.load_b(axes, batch, &columns[block], &b_depth);
    }
}

/// Adds a stage's terms to this thread's element of every block, in float32.
#[cube]
fn multiply<E: Float>(
    a_stage: &[E],
    b_stage: &[E],
    sums: &mut Array<f32>,
    #[comptime] tiling: Tiling,
) {
    let blocks = comptime!(tiling.blocks);
    let pitch = comptime!(tiling.pitch);
    let row = UNIT_POS as usize / BLOCK;
    let column = UNIT_POS as usize % BLOCK;
    for depth in 0..STAGE_DEPTH {
        let mut from_b = Sequence::<f32>::new();
        #[unroll]
        for j in 0..blocks {
            from_b.push(f32::cast_from(b_stage[depth * pitch + j * BLOCK + column]));
        }
        #[unroll]
        for i in 0..blocks {
            let from_a = f32::cast_from(a_stage[depth * pitch + i * BLOCK + row]);
            #[unroll]
            for j in 0..blocks {
                sums[i * blocks + j] += from_a * from_b[j];
            }
        }
    }
}

/// Makes zeroed sums for the blocks of one warp, row by row. The warp at `(r, c)` of the grid has
/// every second row of blocks from `r` on, and every fourth column from `c` on.
#[cube]
fn new_fragments(#[comptime] tiling: Tiling) -> Sequence<cmma::Matrix<f32>> {
    let mut fragments = Sequence::<cmma::Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime!(if tiling.core_depth == 0 {
        0
    } else {
        tiling.blocks.pow(2) * WARP / THREADS
    }) {
        let sum = comptime!(cmma::MatrixIdent::Accumulator);
        let layout = comptime!(cmma::MatrixLayout::Undefined);
        fragments.push(cmma::Matrix::<f32>::from_value(
            sum,
            BLOCK,
            BLOCK,
            comptime!(tiling.core_depth),
            layout,
            0f32,
        ));
    }
    fragments
}

/// Adds a stage's terms to this warp's blocks, on tensor cores.
#[cube]
fn multiply_on_cores<E: Float>(
    a_stage: &[E],
    b_stage: &[E],
    fragments: &Sequence<cmma::Matrix<f32>>,
    #[comptime] tiling: Tiling,
) {
    let pitch = comptime!(tiling.pitch);
    let depth = comptime!(tiling.core_depth);
    let rows = comptime!(tiling.blocks / WARP_ROWS);
    let columns = comptime!(tiling.blocks / WARP_COLUMNS);
    let warp = UNIT_POS as usize / WARP;
    let end = comptime!(STAGE_DEPTH * pitch);
    #[unroll]
    for part in 0..comptime!(STAGE_DEPTH / depth) {
        let mut from_b = Sequence::<cmma::Matrix<E>>::new();
        #[unroll]
        for j in 0..columns {
            let stage = &b_stage
                [part * depth * pitch + (j * WARP_COLUMNS + warp % WARP_COLUMNS) * BLOCK..end];
            let ident = comptime!(cmma::MatrixIdent::B);
            let layout = comptime!(cmma::MatrixLayout::RowMajor);
            from_b.push(cmma::Matrix::<E>::from_slice(
                ident,
                BLOCK,
                BLOCK,
                depth,
                layout,
                stage,
                pitch as u32,
            ));
        }
        #[unroll]
        for i in 0..rows {
            let stage =
                &a_stage[part * depth * pitch + (i * WARP_ROWS + warp / WARP_COLUMNS) * BLOCK..end];
            let ident = comptime!(cmma::MatrixIdent::A);
            let layout = comptime!(cmma::MatrixLayout::ColMajor);
            let from_a = cmma::Matrix::<E>::from_slice(
                ident,
                BLOCK,
                BLOCK,
                depth,
                layout,
                stage,
                pitch as u32,
            );
            #[unroll]
            for j in 0..columns {
                let sum = &fragments[comptime!(i * columns + j)];
                cmma::execute(&from_a, &from_b[j], sum, sum);
            }
        }
    }
}

/// Hands each thread its element of every warp's blocks.
#[cube]
fn distribute(
    fragments: &Sequence<cmma::Matrix<f32>>,
    sums: &mut Array<f32>,
    #[comptime] tiling: Tiling,
) {
    let blocks = comptime!(tiling.blocks);
    let warps = comptime!(THREADS / WARP);
    let mut exchange = Shared::<[f32]>::new_aligned_slice(comptime!(warps * THREADS), 32usize);
    let own = UNIT_POS as usize / WARP * THREADS;
    #[unroll]
    for fragment in 0..fragments.len() {
        cmma::store(
            &mut exchange[own..own + THREADS],
            &fragments[fragment],
            BLOCK as u32,
            cmma::MatrixLayout::RowMajor,
        );
        sync_cube();
        #[unroll]
        for warp in 0..warps {
            let i = comptime!(fragment / (blocks / WARP_COLUMNS) * WARP_ROWS + warp / WARP_COLUMNS);
            let j =
                comptime!(fragment % (blocks / WARP_COLUMNS) * WARP_COLUMNS + warp % WARP_COLUMNS);
            sums[i * blocks + j] = exchange[warp * THREADS + UNIT_POS as usize];
        }
        sync_cube();
    }
}
