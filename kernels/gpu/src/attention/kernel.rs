//! The kernel for a pass over attention's scores.

use cubecl::prelude::*;
use qat_expr::chain::{Folding, TermId};

use super::{KEPT, STREAMED, SinkCode, SourceCode, WARP_ROWS};
use crate::axes::Axis;
use crate::chain::{Context, Expression, Value, evaluate, float, load_at};
use crate::gemm::geometry::Matrices;
use crate::gemm::product::{BLOCK, BLOCK_SUMS, column_of_sum, multiply, row_of_sum, zeros};
use crate::gemm::tile::{Corner, commit, fetch};
use crate::gpu::THREADS;
use crate::group::combine;
use crate::guard::Guard;
use crate::instructions::matrix::{Format, group, member};
use crate::instructions::memory::{Workspace, barrier};
use crate::instructions::{Instructions, WARP, pack_bf16, rounded_product};
use crate::quantizer::Numbers;
use crate::view::Storage;

/// The number of threads that have scores in the same row.
const ROW_THREADS: usize = 2 * THREADS / KEPT;

/// The sizes of the scores, and how the cubes share them.
#[derive(CubeType, CubeLaunch)]
pub struct ScoreShape {
    cubes: usize,
    /// The number of cubes for each index in the batch.
    tiles: usize,
    kept: usize,
    streamed: usize,
}

/// The two operands of a source.
#[derive(CubeType, CubeLaunch)]
pub struct Source {
    kept: Matrices,
    streamed: Matrices,
    #[cube(comptime)]
    code: SourceCode,
}

/// A batch of matrices in a buffer.
#[derive(CubeType, CubeLaunch)]
pub struct Strided {
    words: Box<[u32]>,
    start: usize,
    batch: Axis,
    /// The distance between rows, unless all are the same.
    row_stride: Sequence<usize>,
    /// The distance between columns, unless all are the same.
    column_stride: Sequence<usize>,
    #[cube(comptime)]
    storage: Storage,
}

#[cube]
impl Strided {
    /// The position of an element in the buffer.
    fn position(&self, batch: usize, row: usize, column: usize) -> usize {
        let mut at = self.start + self.batch.offset(batch);
        #[unroll]
        for stride in 0..self.row_stride.len() {
            at += row * self.row_stride[stride];
        }
        #[unroll]
        for stride in 0..self.column_stride.len() {
            at += column * self.column_stride[stride];
        }
        at
    }
}

/// One of the chain's reads.
#[derive(CubeType, CubeLaunch)]
pub struct ScoreRead {
    /// Its tensor, unless it is the next source's result.
    stored: Sequence<Strided>,
}

/// A sink that folds each row.
#[derive(CubeType, CubeLaunch)]
pub struct FoldSink {
    results: Box<[f32]>,
    neutral: f32,
    #[cube(comptime)]
    term: TermId,
    #[cube(comptime)]
    folding: Folding,
}

/// A sink that multiplies the scores by an operand.
#[derive(CubeType, CubeLaunch)]
pub struct MatMulSink {
    operand: Matrices,
    scale: Numbers,
    result: Strided,
    #[cube(comptime)]
    code: SinkCode,
}

/// The row of one of this thread's scores in the cube's tile, as the sources' products have it.
#[cube]
fn score_row(#[comptime] score: usize) -> usize {
    let warp = UNIT_POS as usize / WARP;
    warp / comptime!(THREADS / WARP / WARP_ROWS) * BLOCK + group() + comptime!(score % 4 / 2 * 8)
}

/// The column of one of this thread's scores in the cube's tile.
#[cube]
fn score_column(#[comptime] score: usize) -> usize {
    let warp = UNIT_POS as usize / WARP;
    warp % comptime!(THREADS / WARP / WARP_ROWS) * BLOCK
        + 2 * member()
        + comptime!(score / 4 * 8 + score % 2)
}

/// The kernel, in which a cube takes one tile of kept positions.
#[cube(launch, create_dummy_kernel)]
pub fn over_scores(
    shape: &ScoreShape,
    sources: &Sequence<Source>,
    reads: &Sequence<ScoreRead>,
    folds: &mut Sequence<FoldSink>,
    sinks: &mut Sequence<MatMulSink>,
    context: &mut Context,
    workspace: &mut Workspace,
    #[comptime] words: usize,
    #[comptime] expression: Expression,
    guard: &mut Guard,
) {
    if CUBE_POS < shape.cubes {
        let instructions = comptime!(expression.instructions);
        let mut memory = workspace.claim(words);
        let batch = CUBE_POS / shape.tiles;
        let first_kept = CUBE_POS % shape.tiles * KEPT;
        load_kept(
            sources,
            batch,
            first_kept,
            &mut memory,
            context,
            instructions,
        );

        // The streamed tiles wait in registers: those of the sources, and then those of the sinks.
        let mut waiting = Sequence::<Array<u32>>::new();
        let mut sums = Sequence::<Array<u32>>::new();
        #[unroll]
        for source in 0..sources.len() {
            let source = &sources[source];
            waiting.push(zeros(comptime!(source.code.streamed.registers())));
        }
        #[unroll]
        for sink in 0..sinks.len() {
            let sink = &sinks[sink];
            waiting.push(zeros(comptime!(sink.code.operand.registers())));
            sums.push(zeros(comptime!(sink.code.product().sums())));
        }
        let mut folded = Array::<f32>::new(comptime!(2 * folds.len() + 1));
        #[unroll]
        for total in 0..comptime!(2 * folds.len()) {
            let fold = &folds[comptime!(total / 2)];
            folded[total] = fold.neutral;
        }

        // Each turn loads one tile, and works on the one before.
        let tiles = shape.streamed.div_ceil(STREAMED);
        for turn in 0..tiles + 1 {
            if turn < tiles {
                let first = turn * STREAMED;
                fetch_streamed(
                    sources,
                    &*sinks,
                    batch,
                    first,
                    &mut memory,
                    &mut waiting,
                    context,
                    instructions,
                );
            }
            if turn > 0 {
                let first = (turn - 1) * STREAMED;
                let scores = multiply_sources(sources, &mut memory, instructions);
                let given = gather_reads(shape, reads, &scores, batch, first_kept, first);
                let no_rows = Sequence::<f32>::new();
                let values = evaluate(
                    context,
                    &given,
                    &no_rows,
                    BLOCK_SUMS,
                    comptime!(expression.clone()),
                );
                let left = shape.streamed - first;
                fold_scores(&*folds, &values, left, &mut folded);
                multiply_sinks(&*sinks, &values, left, &mut memory, &mut sums, instructions);
            }
            barrier(instructions);
            if turn < tiles {
                commit_streamed(
                    sources,
                    &*sinks,
                    &mut memory,
                    &waiting,
                    context,
                    instructions,
                );
                barrier(instructions);
            }
        }
        store_folds(
            shape,
            folds,
            &folded,
            batch,
            first_kept,
            &mut memory,
            instructions,
        );
        store_products(shape, sinks, &sums, batch, first_kept);
    }
    guard.check_accesses();
}

/// Loads each source's kept tile, which stays for the whole pass.
#[cube]
fn load_kept(
    sources: &Sequence<Source>,
    batch: usize,
    first_kept: usize,
    memory: &mut [u32],
    context: &mut Context,
    #[comptime] instructions: Instructions,
) {
    #[unroll]
    for index in 0..sources.len() {
        let source = &sources[index];
        let loading = comptime!(source.code.kept);
        let at = comptime!(source.code.first).runtime();
        let corner = Corner {
            batch,
            free: first_kept,
            depth: 0usize,
            zero: source.kept.quantizer.zero_byte(0usize, &mut context.status),
        };
        let mut waiting = zeros(comptime!(loading.registers()));
        fetch(
            &source.kept,
            &corner,
            memory,
            at,
            &mut waiting,
            loading,
            instructions,
        );
        commit(corner.zero, memory, at, &waiting, loading, instructions);
    }
}

/// Starts to load all streamed tiles, from the position `first` on.
#[cube]
#[allow(clippy::too_many_arguments, reason = "CubeCL has no closures")]
fn fetch_streamed(
    sources: &Sequence<Source>,
    sinks: &Sequence<MatMulSink>,
    batch: usize,
    first: usize,
    memory: &mut [u32],
    waiting: &mut Sequence<Array<u32>>,
    context: &mut Context,
    #[comptime] instructions: Instructions,
) {
    #[unroll]
    for index in 0..sources.len() {
        let source = &sources[index];
        let corner = Corner {
            batch,
            free: first,
            depth: 0usize,
            zero: source
                .streamed
                .quantizer
                .zero_byte(0usize, &mut context.status),
        };
        let own = waiting.index_mut(index);
        fetch(
            &source.streamed,
            &corner,
            memory,
            0usize,
            own,
            comptime!(source.code.streamed),
            instructions,
        );
    }
    #[unroll]
    for index in 0..sinks.len() {
        let sink = &sinks[index];
        let corner = Corner {
            batch,
            free: 0usize,
            depth: first,
            zero: sink
                .operand
                .quantizer
                .zero_byte(0usize, &mut context.status),
        };
        let own = waiting.index_mut(comptime!(sources.len() + index));
        fetch(
            &sink.operand,
            &corner,
            memory,
            0usize,
            own,
            comptime!(sink.code.operand),
            instructions,
        );
    }
}

/// Stores the streamed tiles that wait in registers.
#[cube]
fn commit_streamed(
    sources: &Sequence<Source>,
    sinks: &Sequence<MatMulSink>,
    memory: &mut [u32],
    waiting: &Sequence<Array<u32>>,
    context: &mut Context,
    #[comptime] instructions: Instructions,
) {
    #[unroll]
    for index in 0..sources.len() {
        let source = &sources[index];
        let zero = source
            .streamed
            .quantizer
            .zero_byte(0usize, &mut context.status);
        let at = comptime!(source.code.first + source.code.kept.tile.words()).runtime();
        commit(
            zero,
            memory,
            at,
            &waiting[index],
            comptime!(source.code.streamed),
            instructions,
        );
    }
    #[unroll]
    for index in 0..sinks.len() {
        let sink = &sinks[index];
        let zero = sink
            .operand
            .quantizer
            .zero_byte(0usize, &mut context.status);
        let at = comptime!(sink.code.first + sink.code.product().a.words()).runtime();
        let own = &waiting[comptime!(sources.len() + index)];
        commit(
            zero,
            memory,
            at,
            own,
            comptime!(sink.code.operand),
            instructions,
        );
    }
}

/// This thread's scores from each source in turn.
#[cube]
fn multiply_sources(
    sources: &Sequence<Source>,
    memory: &mut [u32],
    #[comptime] instructions: Instructions,
) -> Sequence<f32> {
    let mut scores = Sequence::<f32>::new();
    #[unroll]
    for index in 0..sources.len() {
        let source = &sources[index];
        let product = comptime!(source.code.product());
        let a = comptime!(source.code.first).runtime();
        let mut sums = zeros(BLOCK_SUMS);
        let mut no_totals = zeros(1usize);
        let b = a + comptime!(product.a.words());
        multiply(
            memory,
            a,
            b,
            &mut sums,
            &mut no_totals,
            product,
            instructions,
        );
        let scale =
            source.kept.quantizer.scale.get(0usize) * source.streamed.quantizer.scale.get(0usize);
        #[unroll]
        for score in 0..BLOCK_SUMS {
            scores.push(rounded_product(
                f32::reinterpret(sums[score]),
                scale,
                instructions,
            ));
        }
    }
    scores
}

/// The value of each of the chain's reads for each of this thread's scores. A score beyond the end
/// reads the last one's.
#[cube]
fn gather_reads(
    shape: &ScoreShape,
    reads: &Sequence<ScoreRead>,
    scores: &Sequence<f32>,
    batch: usize,
    first_kept: usize,
    first_streamed: usize,
) -> Sequence<Value> {
    let mut values = Sequence::<Value>::new();
    let mut sources = comptime!(0usize);
    #[unroll]
    for index in 0..reads.len() {
        let read = &reads[index];
        #[unroll]
        for score in 0..BLOCK_SUMS {
            if comptime!(read.stored.len() == 1) {
                let stored = &read.stored[0usize];
                let row = min(first_kept + score_row(score), shape.kept - 1);
                let column = min(first_streamed + score_column(score), shape.streamed - 1);
                let at = stored.position(batch, row, column);
                values.push(load_at(&stored.words, at, stored.storage));
            } else {
                values.push(float(scores[comptime!(sources * BLOCK_SUMS + score)]));
            }
        }
        comptime![sources += 1 - read.stored.len()];
    }
    values
}

/// Folds this thread's scores into its two rows of each fold. So many streamed positions are `left`.
#[cube]
fn fold_scores(
    folds: &Sequence<FoldSink>,
    values: &Sequence<Value>,
    left: usize,
    folded: &mut Array<f32>,
) {
    #[unroll]
    for index in 0..folds.len() {
        let fold = &folds[index];
        #[unroll]
        for score in 0..BLOCK_SUMS {
            let value = values[comptime!(fold.term * BLOCK_SUMS + score)].float;
            let value = select(score_column(score) < left, value, fold.neutral);
            let own = comptime!(2 * index + score % 4 / 2);
            folded[own] = combine(folded[own], value, fold.folding);
        }
    }
}

/// Passes this thread's scores through shared memory, and adds each sink's product to its sums.
#[cube]
fn multiply_sinks(
    sinks: &Sequence<MatMulSink>,
    values: &Sequence<Value>,
    left: usize,
    memory: &mut [u32],
    sums: &mut Sequence<Array<u32>>,
    #[comptime] instructions: Instructions,
) {
    #[unroll]
    for index in 0..sinks.len() {
        let sink = &sinks[index];
        let tile = comptime!(sink.code.product().a);
        #[unroll]
        for pair in 0..comptime!(BLOCK_SUMS / 2) {
            let first = comptime!(sink.code.term * BLOCK_SUMS + 2 * pair);
            let column = score_column(comptime!(2 * pair));
            let low = select(column < left, values[first].float, 0f32);
            let high = select(column + 1 < left, values[comptime!(first + 1)].float, 0f32);
            let row = score_row(comptime!(2 * pair)) * comptime!(tile.pitch());
            let at = row + comptime!(sink.code.first) + column / comptime!(tile.format.per_word());
            if comptime!(tile.format == Format::Bf16) {
                memory[at] = pack_bf16(low, high, instructions);
            } else {
                memory[at] = u32::reinterpret(low);
                memory[at + 1] = u32::reinterpret(high);
            }
        }
    }
    #[unroll]
    for index in 0..sinks.len() {
        if comptime!(index == 0) {
            barrier(instructions);
        }
        let sink = &sinks[index];
        let product = comptime!(sink.code.product());
        let a = comptime!(sink.code.first).runtime();
        let b = a + comptime!(product.a.words());
        let mut no_totals = zeros(1usize);
        multiply(
            memory,
            a,
            b,
            sums.index_mut(index),
            &mut no_totals,
            product,
            instructions,
        );
    }
}

/// Folds what the threads have for each row, in a fixed order, and stores the results.
#[cube]
fn store_folds(
    shape: &ScoreShape,
    folds: &mut Sequence<FoldSink>,
    folded: &Array<f32>,
    batch: usize,
    first_kept: usize,
    memory: &mut [u32],
    #[comptime] instructions: Instructions,
) {
    let thread = UNIT_POS as usize;
    #[unroll]
    for index in 0..folds.len() {
        let fold = folds.index_mut(index);
        #[unroll]
        for half in 0..2usize {
            let part = score_column(0usize) / BLOCK * 4 + member();
            let at = part * KEPT + score_row(comptime!(2 * half));
            memory[at] = u32::reinterpret(folded[2 * index + half]);
        }
        barrier(instructions);
        if thread < KEPT && first_kept + thread < shape.kept {
            let mut total = fold.neutral;
            #[unroll]
            for part in 0..ROW_THREADS {
                total = combine(
                    total,
                    f32::reinterpret(memory[part * KEPT + thread]),
                    fold.folding,
                );
            }
            fold.results[batch * shape.kept + first_kept + thread] = total;
        }
        barrier(instructions);
    }
}

/// Scales each sink's sums, and stores them.
#[cube]
fn store_products(
    shape: &ScoreShape,
    sinks: &mut Sequence<MatMulSink>,
    sums: &Sequence<Array<u32>>,
    batch: usize,
    first_kept: usize,
) {
    #[unroll]
    for index in 0..sinks.len() {
        let sink = sinks.index_mut(index);
        let product = comptime!(sink.code.product());
        let scale = sink.scale.get(0usize) * sink.operand.quantizer.scale.get(0usize);
        #[unroll]
        for sum in 0..comptime!(product.sums()) {
            let row = first_kept + row_of_sum(sum, product);
            let column = column_of_sum(sum, product);
            if row < shape.kept && column < sink.operand.free.size {
                let at = sink.result.position(batch, row, column);
                sink.result.words[at] =
                    u32::reinterpret(f32::reinterpret(sums[index][sum]) * scale);
            }
        }
    }
}
