//! A chain that ends in a reduction, such as the gradient of a scale or a bias, in one launch.

use cubecl::prelude::*;
use qat_expr::chain::{Fold, Folding};

use super::PER_THREAD;
use super::program::{self, ChainCode, StoreMode, Tensors, TensorsLaunch};
use crate::divisor::{self, Divisor};
use crate::float_bits::is_nan;
use crate::gpu::{Gpu, MAX_ITERATIONS, SCRATCH_WORDS, THREADS, buffer, launch};
use crate::group::{across, combine, group_size, neutral};

/// How many adjacent results a cube should take, which keeps a warp's loads together.
const ADJACENT_LANES: usize = 32;
/// The bits of a NaN that are not all ones, so that its inverse is not 0.
const QUIET_NAN: u32 = 0x7fc0_0000;

impl Gpu {
    /// Launches a chain that ends in this fold.
    pub(super) fn fold(
        &self,
        fold: Fold,
        tensors: impl Fn() -> TensorsLaunch,
        program: &ChainCode,
    ) {
        let results = fold.results();
        let terms = fold.terms();
        let lanes =
            (THREADS / group_size(terms)).max(fold.inner.next_power_of_two().min(ADJACENT_LANES));
        let tiles = results.div_ceil(lanes);
        let turns = terms.div_ceil(THREADS / lanes * PER_THREAD);
        // With few results, several cubes split the terms of each tile: enough to keep the device
        // busy and the loops short, as far as the scratch buffer allows.
        let wished = (self.traits.threads / THREADS / tiles)
            .min(turns / 2)
            .max(turns.div_ceil(MAX_ITERATIONS));
        let splits = wished.min(SCRATCH_WORDS / tiles / (lanes + 1)).max(1);
        let share = turns.div_ceil(splits) * THREADS / lanes * PER_THREAD;
        let write = program
            .writes
            .iter()
            .position(|write| write.1 == StoreMode::Fold(fold.folding))
            .unwrap_or(0);
        let shape = || {
            let [block, blocks, inner] =
                [fold.block, fold.length.div_ceil(fold.block), fold.inner].map(divisor::by);
            FoldShapeLaunch::new(results, terms, fold.kept, fold.length, block, blocks, inner)
        };
        launch!(
            self,
            folded,
            tiles * splits,
            tensors(),
            buffer(&self.scratch),
            shape(),
            SharingLaunch::new(lanes, splits, share),
            neutral(fold.folding),
            fold.divisor,
            program.clone(),
            write,
            fold.folding,
            splits > 1,
        );
    }
}

/// The sizes of a fold. Its input is `[outer, kept, length, inner]`, and its result
/// `[kept, blocks, inner]`.
#[derive(CubeType, CubeLaunch)]
struct FoldShape {
    /// The number of results.
    results: usize,
    /// The number of elements that each result folds.
    terms: usize,
    kept: usize,
    length: usize,
    /// The number of positions along `length` that one result takes.
    block: Divisor,
    blocks: Divisor,
    inner: Divisor,
}

/// How the cubes share a fold.
#[derive(CubeType, CubeLaunch)]
struct Sharing {
    /// The number of results that a cube works on: its tile.
    lanes: usize,
    /// The number of cubes that have the same tile.
    splits: usize,
    /// The number of each result's terms that one cube takes.
    share: usize,
}

/// The kernel for a chain with a fold. The threads of a cube fold their share, and the last cube of
/// a tile to finish folds the partial results, always in the same order.
#[cube(launch, create_dummy_kernel)]
fn folded(
    tensors: &mut Tensors,
    scratch: &mut [Atomic<u32>],
    shape: &FoldShape,
    sharing: &Sharing,
    neutral: f32,
    divisor: f32,
    #[comptime] program: ChainCode,
    #[comptime] write: usize,
    #[comptime] folding: Folding,
    #[comptime] is_split: bool,
) {
    let lanes = sharing.lanes;
    let members = THREADS / sharing.lanes;
    let member = UNIT_POS as usize / lanes;
    let result = CUBE_POS / sharing.splits * lanes + UNIT_POS as usize % lanes;
    let (rest, inner) = shape.inner.div_mod(result);
    let (kept, block) = shape.blocks.div_mod(rest);

    let start = CUBE_POS % sharing.splits * sharing.share;
    let end = select(
        result < shape.results,
        min(start + sharing.share, shape.terms),
        0usize,
    );
    let mut total = neutral;
    let mut first = start + member;
    while first < end {
        let mut elements = Sequence::<usize>::new();
        let mut exist = Sequence::<bool>::new();
        #[unroll]
        for turn in 0..PER_THREAD {
            let term = first + turn * members;
            let (outer, within) = shape.block.div_mod(term);
            let along = block * shape.block.value + within;
            elements.push(
                ((outer * shape.kept + kept) * shape.length + along) * shape.inner.value + inner,
            );
            exist.push((term < end) & (along < shape.length));
        }
        let values = program::run(tensors, &elements, &exist, comptime!(program.clone()));
        #[unroll]
        for turn in 0..PER_THREAD {
            let value = values[comptime!(program.position(turn, write))].float;
            total = combine(total, select(exist[turn], value, neutral), folding);
        }
        first += PER_THREAD * members;
    }

    total = across(total, member, members, lanes, folding);
    let mut is_last = true;
    if is_split {
        is_last = hand_over(scratch, sharing, total);
        total = across(
            collect(scratch, sharing, is_last, neutral, folding),
            member,
            members,
            lanes,
            folding,
        );
    }
    if is_last && member == 0 && result < shape.results {
        tensors.outputs.index_mut(write)[result] = u32::reinterpret(total / divisor);
    }
}

/// Where a tile's count of finished cubes is. Their partial results follow it.
#[cube]
fn tile_start(sharing: &Sharing) -> usize {
    CUBE_POS / sharing.splits * (1 + sharing.splits * sharing.lanes)
}

/// Stores the cube's partial results, inverted so that none is 0, and tells whether it is the last
/// of its tile.
#[cube]
fn hand_over(scratch: &mut [Atomic<u32>], sharing: &Sharing, partial: f32) -> bool {
    let mut finished = Shared::<[u32]>::new_slice(1usize);
    let start = tile_start(sharing);
    let own = UNIT_POS as usize;
    if own < sharing.lanes {
        let bits = select(is_nan(partial), QUIET_NAN, u32::reinterpret(partial));
        scratch[start + 1 + CUBE_POS % sharing.splits * sharing.lanes + own].exchange(!bits);
    }
    sync_cube();
    if own == 0 {
        let count = scratch[start].fetch_add(1) + 1;
        if count as usize == sharing.splits {
            scratch[start].exchange(0);
        }
        finished[0] = count;
    }
    sync_cube();
    finished[0] as usize == sharing.splits
}

/// Has the last cube of a tile fold all partial results, and leave zeros. Each was stored before,
/// but relaxed atomics may show it late, so a 0 is asked for again.
#[cube]
fn collect(
    scratch: &mut [Atomic<u32>],
    sharing: &Sharing,
    is_last: bool,
    neutral: f32,
    #[comptime] folding: Folding,
) -> f32 {
    let mut total = neutral;
    let mut at = UNIT_POS as usize;
    let end = select(is_last, sharing.splits * sharing.lanes, 0usize);
    while at < end {
        let stored = scratch[tile_start(sharing) + 1 + at].exchange(0);
        if stored != 0 {
            total = combine(total, f32::reinterpret(!stored), folding);
            at += THREADS;
        }
    }
    total
}
