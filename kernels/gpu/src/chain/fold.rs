//! A chain that ends in a reduction, such as the gradient of a scale or a bias, in one launch.

use cubecl::prelude::*;
use qat_expr::chain::{Fold, Folding};

use super::BATCH;
use super::functions::is_nan;
use super::program::{self, Program, Target, Tensors, TensorsLaunch};
use crate::Gpu;
use crate::divisor::{self, Divisor};
use crate::gpu::{MOST_TURNS, SCRATCH_WORDS, THREADS, buffer, launch};
use crate::group::{across, combine, group_size, neutral};

/// So many adjacent results keep a warp's loads together.
const ADJACENT_LANES: usize = 32;
const QUIET_NAN: u32 = 0x7fc0_0000;

impl Gpu {
    pub(super) fn fold(&self, fold: Fold, tensors: impl Fn() -> TensorsLaunch, program: &Program) {
        let (results, terms) = (fold.results(), fold.terms());
        let lanes = (THREADS / group_size(terms)).max(fold.inner.next_power_of_two().min(ADJACENT_LANES));
        let (tiles, turns) = (results.div_ceil(lanes), terms.div_ceil(THREADS / lanes * BATCH));
        let wished = (self.traits.threads / THREADS / tiles).min(turns / 2).max(turns.div_ceil(MOST_TURNS));
        let splits = wished.min(SCRATCH_WORDS / tiles / (lanes + 1)).max(1);
        let share = turns.div_ceil(splits) * THREADS / lanes * BATCH;
        let write = program.writes.iter().position(|write| write.1 == Target::Fold(fold.folding)).unwrap_or(0);
        let geometry = || {
            let [block, blocks, inner] = [fold.block, fold.length.div_ceil(fold.block), fold.inner].map(divisor::by);
            GeometryLaunch::new(results, terms, fold.kept, fold.length, block, blocks, inner)
        };
        launch!(
            self,
            folded,
            tiles * splits,
            tensors(),
            buffer(&self.scratch),
            geometry(),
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

#[derive(CubeType, CubeLaunch)]
struct Geometry {
    results: usize,
    terms: usize,
    kept: usize,
    length: usize,
    block: Divisor,
    blocks: Divisor,
    inner: Divisor,
}

/// A cube works on a tile of `lanes` results, and on a `share` of their terms. `splits` cubes have the same tile.
#[derive(CubeType, CubeLaunch)]
struct Sharing {
    lanes: usize,
    splits: usize,
    share: usize,
}

#[cube(launch, create_dummy_kernel)]
fn folded(
    tensors: &mut Tensors,
    scratch: &mut [Atomic<u32>],
    geometry: &Geometry,
    sharing: &Sharing,
    neutral: f32,
    divisor: f32,
    #[comptime] program: Program,
    #[comptime] write: usize,
    #[comptime] folding: Folding,
    #[comptime] is_split: bool,
) {
    let (lanes, members) = (sharing.lanes, THREADS / sharing.lanes);
    let member = UNIT_POS as usize / lanes;
    let result = CUBE_POS / sharing.splits * lanes + UNIT_POS as usize % lanes;
    let (rest, inner) = geometry.inner.div_mod(result);
    let (kept, block) = geometry.blocks.div_mod(rest);

    let start = CUBE_POS % sharing.splits * sharing.share;
    let end = select(result < geometry.results, min(start + sharing.share, geometry.terms), 0usize);
    let mut total = neutral;
    let mut first = start + member;
    while first < end {
        let mut elements = Sequence::<usize>::new();
        let mut exist = Sequence::<bool>::new();
        #[unroll]
        for turn in 0..BATCH {
            let term = first + turn * members;
            let (outer, within) = geometry.block.div_mod(term);
            let along = block * geometry.block.value + within;
            elements.push(((outer * geometry.kept + kept) * geometry.length + along) * geometry.inner.value + inner);
            exist.push((term < end) & (along < geometry.length));
        }
        let values = program::run(tensors, &elements, &exist, comptime!(program.clone()));
        #[unroll]
        for turn in 0..BATCH {
            let value = values[comptime!(program.position(turn, write))].float;
            total = combine(total, select(exist[turn], value, neutral), folding);
        }
        first += BATCH * members;
    }

    total = across(total, member, members, lanes, folding);
    let mut is_last = true;
    if is_split {
        is_last = hand_over(scratch, sharing, total);
        total = across(collect(scratch, sharing, is_last, neutral, folding), member, members, lanes, folding);
    }
    if is_last && member == 0 && result < geometry.results {
        tensors.outputs.index_mut(write)[result] = u32::reinterpret(total / divisor);
    }
}

/// Where a tile's count of finished cubes is. Their partial results follow it.
#[cube]
fn tile_start(sharing: &Sharing) -> usize {
    CUBE_POS / sharing.splits * (1 + sharing.splits * sharing.lanes)
}

/// Stores the cube's partial results, inverted so that none is 0, and tells whether it is the last of its tile.
#[cube]
fn hand_over(scratch: &mut [Atomic<u32>], sharing: &Sharing, partial: f32) -> bool {
    let mut finished = Shared::<[u32]>::new_slice(1usize);
    let (start, own) = (tile_start(sharing), UNIT_POS as usize);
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

/// The last cube takes all partial results and leaves zeros. Each was stored before, but relaxed atomics may show it
/// late, so a 0 is asked for again.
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
