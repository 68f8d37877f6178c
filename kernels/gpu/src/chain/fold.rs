//! A chain that ends in a reduction, such as the gradient of a scale or a bias, in one launch.

use cubecl::prelude::*;
use qat_expr::chain::{Fold, Folding};
use qat_expr::dense_strides;

use super::{BoundChain, ChainCode, Raw, Tensors, WIDE};
use crate::axes::{Axis, Dimension, Dimensions, dimension};
use crate::float_bits::{QUIET_NAN, is_nan};
use crate::gpu::{Gpu, MAX_ITERATIONS, SCRATCH_WORDS, THREADS, buffer, launch};
use crate::group::{across, combine, group_size, neutral};
use crate::guard::Guard;
use crate::view::row_major;

/// How many threads should load side by side, where adjacent elements go into different results.
const ADJACENT_LANES: usize = 16;
/// The fewest loads of each thread that are worth a cube of their own.
const MIN_TURNS: usize = 8;

/// A fold's axes, in the order in which the chain visits its elements.
struct FoldAxes {
    /// The first element of each result.
    kept: Dimensions,
    /// The place of each result.
    results: Dimensions,
    /// The elements of one result, from its first.
    reduced: Dimensions,
    /// The size of the axis that is reduced in blocks, if the last block is short. Both sorts of
    /// dimensions then move a coordinate along it.
    ragged: Option<usize>,
}

impl FoldAxes {
    fn new(bound: &BoundChain, fold: Fold) -> Self {
        let shape = &bound.chain.shape;
        let strides = dense_strides(shape, bound.order);
        let span = |axis: usize| match fold.blocked_axis {
            Some(blocked) if blocked == axis => fold.block,
            _ if fold.reduces(axis) => shape[axis],
            _ => 1,
        };
        let counts = (0..shape.len()).map(|axis| shape[axis].div_ceil(span(axis)));
        let counts: Vec<usize> = counts.collect();
        let result_strides = dense_strides(&counts, &row_major(shape.len()));
        let is_ragged = |axis: usize| !shape[axis].is_multiple_of(span(axis));
        let along = |axis: usize, size: usize, step: usize| Dimension {
            moves: is_ragged(axis).then_some((0, step as isize)),
            ..dimension(size, step * strides[axis])
        };
        let axes = || bound.order.iter().copied();
        let result = |axis: usize| dimension(counts[axis], result_strides[axis]);
        Self {
            kept: axes()
                .map(|axis| along(axis, counts[axis], span(axis)))
                .collect(),
            results: axes().map(result).collect(),
            reduced: axes().map(|axis| along(axis, span(axis), 1)).collect(),
            ragged: axes().find(|&axis| is_ragged(axis)).map(|axis| shape[axis]),
        }
    }
}

impl Gpu {
    /// Launches a chain that ends in this fold.
    pub(super) fn fold(&self, bound: &BoundChain, raw: Raw, fold: Fold) {
        let axes = FoldAxes::new(bound, fold);
        let may_be_wide = matches!(raw, Raw::None) || bound.innermost().is_multiple_of(WIDE);
        let is_wide = |along: &Dimensions, other: &Dimensions| {
            may_be_wide && along.has_runs_of(WIDE) && other.is_aligned(WIDE)
        };
        // A thread's adjacent elements go into one result, or each into its own.
        let totals = if is_wide(&axes.kept, &axes.reduced) {
            WIDE
        } else {
            1
        };
        let terms = if is_wide(&axes.reduced, &axes.kept) {
            WIDE
        } else {
            1
        };
        let code = ChainCode::new(bound, totals * terms, self.traits.instructions);

        let columns = axes.kept.size() / totals;
        let loads = axes.reduced.size() / terms;
        let inner = axes.kept.last().filter(|last| last.stride == 1);
        let adjacent = inner.map_or(1, |last| (last.size / totals).next_power_of_two());
        let lanes = (THREADS / group_size(loads)).max(adjacent.min(ADJACENT_LANES));
        let tiles = columns.div_ceil(lanes);
        let turns = loads.div_ceil(THREADS / lanes);
        // With few results, several cubes split the terms of each tile: enough to keep the device
        // busy and the loops short, as far as the scratch buffer allows.
        let wished = (self.traits.threads / THREADS / tiles)
            .min(turns / MIN_TURNS)
            .max((turns * raw.iterations()).div_ceil(MAX_ITERATIONS));
        let splits = wished
            .min(SCRATCH_WORDS / tiles / (totals * lanes + 1))
            .max(1);
        let share = turns.div_ceil(splits) * THREADS / lanes * terms;
        let shape = || {
            FoldShapeLaunch::new(
                axes.kept.argument(),
                axes.results.argument(),
                axes.reduced.argument(),
                axes.ragged.into_iter().collect(),
            )
        };
        launch!(
            self,
            folded,
            tiles * splits,
            self.tensors(bound, raw, &code),
            buffer(&self.scratch),
            shape(),
            SharingLaunch::new(lanes, splits, share, totals, splits > 1),
            neutral(fold.folding),
            fold.divisor,
            code.clone(),
        );
    }
}

/// The [`FoldAxes`] as the kernel sees them.
#[derive(CubeType, CubeLaunch)]
struct FoldShape {
    kept: Axis,
    results: Axis,
    reduced: Axis,
    ragged: Sequence<usize>,
}

/// How the threads share a fold.
#[derive(CubeType, CubeLaunch)]
struct Sharing {
    /// The number of a cube's threads that work on different results, which are its tile.
    lanes: usize,
    /// The number of cubes that have the same tile.
    splits: usize,
    /// The number of each result's terms that one cube takes.
    share: usize,
    /// The number of results that a thread works on.
    #[cube(comptime)]
    totals: usize,
    #[cube(comptime)]
    is_split: bool,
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
    #[comptime] code: ChainCode,
    guard: &mut Guard,
) {
    let fold = comptime!(code.fold().expect("the chain has a fold"));
    let folding = comptime!(fold.2);
    let count = comptime!(sharing.totals);
    let width = comptime!(code.width);
    let terms = comptime!(width / count);
    let coordinates = comptime!(shape.ragged.len());
    let lanes = sharing.lanes;
    let members = THREADS / lanes;
    let member = UNIT_POS as usize / lanes;
    let result = (CUBE_POS / sharing.splits * lanes + UNIT_POS as usize % lanes) * count;
    let kept = shape.kept.locate(result, coordinates);

    let start = CUBE_POS % sharing.splits * sharing.share;
    let end = select(
        kept.exists,
        min(start + sharing.share, shape.reduced.size),
        0usize,
    );
    let mut totals = Array::<f32>::new(count);
    #[unroll]
    for own in 0..count {
        totals[own] = neutral;
    }
    let given = Sequence::<f32>::new();
    for term in range_stepped(start + member * terms, end, members * terms) {
        let reduced = shape.reduced.locate(term, coordinates);
        let mut exists = true;
        #[unroll]
        for axis in 0..coordinates {
            exists = kept.coordinates[axis] + reduced.coordinates[axis] < shape.ragged[axis];
        }
        let element = kept.offset + reduced.offset;
        let values = tensors.run(element, exists, &given, &given, comptime!(code.clone()));
        #[unroll]
        for lane in 0..width {
            let value = select(
                exists,
                values[comptime!(fold.1 * width + lane)].float,
                neutral,
            );
            let own = comptime!(lane % count);
            totals[own] = combine(totals[own], value, folding);
        }
    }

    #[unroll]
    for own in 0..count {
        totals[own] = across(totals[own], member, members, lanes, folding);
    }
    let mut is_last = true;
    if comptime!(sharing.is_split) {
        is_last = hand_over(scratch, sharing, &totals);
        #[unroll]
        for own in 0..count {
            let collected = collect(scratch, sharing, is_last, own, neutral, folding);
            totals[own] = across(collected, member, members, lanes, folding);
        }
    }
    if is_last && member == 0 && kept.exists {
        let output = tensors.outputs.index_mut(comptime!(fold.0));
        #[unroll]
        for own in 0..count {
            output.store_float(shape.results.offset(result + own), totals[own] / divisor);
        }
    }
    guard.check_accesses();
}

/// Where a tile's count of finished cubes is. Their partial results follow it.
#[cube]
fn tile_start(sharing: &Sharing) -> usize {
    CUBE_POS / sharing.splits * (1 + comptime!(sharing.totals) * sharing.splits * sharing.lanes)
}

/// Where the tile's partial results for one of each thread's totals start.
#[cube]
fn partials_start(sharing: &Sharing, #[comptime] total: usize) -> usize {
    tile_start(sharing) + 1 + total * sharing.splits * sharing.lanes
}

/// Stores the cube's partial results, inverted so that none is 0, and tells whether it is the last
/// of its tile.
#[cube]
fn hand_over(scratch: &mut [Atomic<u32>], sharing: &Sharing, partials: &Array<f32>) -> bool {
    let mut finished = Shared::<[u32]>::new_slice(1usize);
    let own = UNIT_POS as usize;
    if own < sharing.lanes {
        #[unroll]
        for total in 0..comptime!(sharing.totals) {
            let partial = partials[total];
            let bits = select(is_nan(partial), QUIET_NAN, u32::reinterpret(partial));
            let first = partials_start(sharing, total) + CUBE_POS % sharing.splits * sharing.lanes;
            scratch[first + own].exchange(!bits);
        }
    }
    sync_cube();
    if own == 0 {
        let count = scratch[tile_start(sharing)].fetch_add(1) + 1;
        if count as usize == sharing.splits {
            scratch[tile_start(sharing)].exchange(0);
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
    #[comptime] total: usize,
    neutral: f32,
    #[comptime] folding: Folding,
) -> f32 {
    let mut result = neutral;
    let mut at = UNIT_POS as usize;
    let end = select(is_last, sharing.splits * sharing.lanes, 0usize);
    while at < end {
        let stored = scratch[partials_start(sharing, total) + at].exchange(0);
        if stored != 0 {
            result = combine(result, f32::reinterpret(!stored), folding);
            at += THREADS;
        }
    }
    result
}
