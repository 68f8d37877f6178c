//! The kernel of a GEMM: a pipeline of tiles along the depth, and then the epilogue.

use cubecl::prelude::*;

use super::epilogue::{Results, finish};
use super::geometry::Matrices;
use super::product::{TOTALS, multiply, zeros};
use super::tile::{Corner, commit, fetch};
use super::tiling::Tiling;
use crate::chain::{ChainCode, Tensors};
use crate::divisor::Divisor;
use crate::guard::Guard;
use crate::instructions::memory::{Workspace, await_copies, barrier, close_copies};

/// How the cubes share a GEMM.
#[derive(CubeType, CubeLaunch)]
pub struct Grid {
    cubes: usize,
    /// The number of cubes that share each result.
    splits: Divisor,
    /// The number of stages of the depth that each of those takes.
    share: usize,
    column_tiles: Divisor,
    row_tiles: Divisor,
}

/// The part of a GEMM that one cube computes.
#[derive(CubeType)]
pub struct Assignment {
    /// The index in the batch.
    pub batch: usize,
    /// The index of its tile along the rows.
    pub row_tile: usize,
    /// The index of its tile along the columns.
    pub column_tile: usize,
    /// Which share of the depth it takes.
    pub split: usize,
    /// The depth that it has multiplied, with the padding of its last stage.
    pub depth: usize,
}

/// The kernel, in which a cube computes one tile for its share of the depth.
#[cube(launch, create_dummy_kernel)]
pub fn gemm(
    a: &Matrices,
    b: &Matrices,
    grid: &Grid,
    results: &Results,
    tensors: &mut Tensors,
    workspace: &mut Workspace,
    #[comptime] tiling: Tiling,
    #[comptime] code: ChainCode,
    guard: &mut Guard,
) {
    if CUBE_POS < grid.cubes {
        let instructions = comptime!(code.expression.instructions);
        let product = comptime!(tiling.product());
        let stages = comptime!(tiling.stages);
        let stage_words = comptime!(tiling.stage_words());
        let stage_depth = comptime!(product.a.depth);
        let a_words = comptime!(product.a.words());
        let mut memory = workspace.claim(comptime!(tiling.words()));

        // Cubes that run together share their rows, which hold the larger operand of most layers.
        let (rest, split) = grid.splits.div_mod(CUBE_POS);
        let (rest, column_tile) = grid.column_tiles.div_mod(rest);
        let (batch, row_tile) = grid.row_tiles.div_mod(rest);
        let first = split * grid.share;
        let turns = min(grid.share, a.depth.size.div_ceil(stage_depth) - first);
        let a_zero = a.quantizer.zero_byte(0usize, &mut tensors.context.status);
        let b_zero = b.quantizer.zero_byte(0usize, &mut tensors.context.status);

        let mut sums = zeros(comptime!(product.sums()));
        let mut totals = zeros(TOTALS);
        let mut a_waiting = zeros(comptime!(tiling.a.registers()));
        let mut b_waiting = zeros(comptime!(tiling.b.registers()));
        let is_async = comptime!(tiling.a.is_async || tiling.b.is_async);
        // Each turn loads one stage, and multiplies the oldest of those that are there.
        for turn in 0..turns + comptime!(stages - 1) {
            if is_async {
                await_copies(comptime!(stages - 2), instructions);
            }
            barrier(instructions);
            let newest = turn % stages * stage_words;
            if turn < turns {
                let depth = (first + turn) * stage_depth;
                let corner = Corner {
                    batch,
                    free: row_tile * comptime!(product.a.free),
                    depth,
                    zero: a_zero,
                };
                fetch(
                    a,
                    &corner,
                    &mut memory,
                    newest,
                    &mut a_waiting,
                    comptime!(tiling.a),
                    instructions,
                );
                let corner = Corner {
                    batch,
                    free: column_tile * comptime!(product.b.free),
                    depth,
                    zero: b_zero,
                };
                let at = newest + a_words;
                fetch(
                    b,
                    &corner,
                    &mut memory,
                    at,
                    &mut b_waiting,
                    comptime!(tiling.b),
                    instructions,
                );
            }
            if is_async {
                close_copies(instructions);
            }
            if turn + 1 >= stages {
                let oldest = (turn + 1) % stages * stage_words;
                let at = oldest + a_words;
                multiply(
                    &mut memory,
                    oldest,
                    at,
                    &mut sums,
                    &mut totals,
                    product,
                    instructions,
                );
            }
            if turn < turns {
                commit(
                    a_zero,
                    &mut memory,
                    newest,
                    &a_waiting,
                    comptime!(tiling.a),
                    instructions,
                );
                let at = newest + a_words;
                commit(
                    b_zero,
                    &mut memory,
                    at,
                    &b_waiting,
                    comptime!(tiling.b),
                    instructions,
                );
            }
        }

        let assignment = Assignment {
            batch,
            row_tile,
            column_tile,
            split,
            depth: turns * stage_depth,
        };
        finish(
            a,
            b,
            results,
            &assignment,
            &mut memory,
            &sums,
            &totals,
            tensors,
            tiling,
            code,
        );
    }
    guard.check_accesses();
}
