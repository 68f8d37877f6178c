//! The one GEMM behind MatMul, Gemm and all passes of a convolution, in float32, integers or
//! bfloat16.
//!
//! A task takes a block of the result. For each chunk of the depth (the axis that is summed over)
//! it packs both operands into matrices of 32-bit words, and multiplies them tile by tile. A word
//! holds one float, four bytes or two 16-bit numbers. A convolution's patches exist only in those
//! packed copies. The finished block goes to a sink.

mod blocking;
mod finish;
mod halves;
mod lines;
mod pack;
mod prefetcher;
mod rounding;
mod tiles;

use std::ops::Range;

use rayon::prelude::*;

use crate::chain::{Sink, SinkWriter};
use crate::layer::Precision;
use crate::scratch::Scratch;
use crate::simd::{has_bf16, has_int16};
use crate::values::{Levels, Values};
use blocking::{Blocking, Constraints};
use finish::IntegerTotals;
pub(crate) use finish::{GridAxis, OutputRows};
pub(crate) use lines::{LineSource, Matrix, OperandLayout, PatchAxis, Patches};
use pack::Packer;
use prefetcher::Prefetcher;
pub(crate) use tiles::{SumMode, TILE_ROWS, WordFormat, Words, multiply};

/// The greatest depth of an integer GEMM. Beyond it, a sum of products of bytes could overflow 32
/// bits.
const MAX_INTEGER_DEPTH: usize = 1 << 15;

/// With fewer rows, columns or steps of depth, rounding an operand costs more than it saves.
const MIN_ROUNDED_SIZE: usize = 32;

/// A batch of GEMMs of one shape, `[rows, depth]` by `[depth, columns]`, without their data.
#[derive(Clone, Debug)]
pub(crate) struct Gemm {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// How the left operand lies in memory.
    pub left: OperandLayout,
    /// How the right operand lies in memory.
    pub right: OperandLayout,
    /// Where each GEMM of the batch begins.
    pub batch: Vec<BatchOffsets>,
    /// Where the result's rows lie.
    pub output: OutputRows,
    /// What float operands may be rounded to.
    pub precision: Precision,
}

/// Where one GEMM of a batch begins in each tensor, in elements.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BatchOffsets {
    pub left: usize,
    pub right: usize,
    pub output: usize,
    /// Its first channel among the right operand's scales.
    pub channel: usize,
}

/// A rectangle of one GEMM's result, whose sums stay in the cache until they are complete.
struct Block {
    starts: BatchOffsets,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// Where a GEMM's results go.
pub(crate) trait GemmOutput {
    /// Takes the results from element `start` on.
    ///
    /// # Safety
    /// No other call takes any of these elements.
    unsafe fn put(&mut self, start: usize, values: &[f32]);
}

impl GemmOutput for SinkWriter<'_> {
    unsafe fn put(&mut self, start: usize, values: &[f32]) {
        // SAFETY: both functions ask the same of their caller.
        unsafe { SinkWriter::put(self, start, values) }
    }
}

impl Gemm {
    /// Returns the number of multiply-adds in the whole batch.
    pub fn multiply_adds(&self) -> usize {
        self.batch.len() * self.rows * self.columns * self.depth
    }

    /// Chooses the fastest arithmetic that is allowed for these operands.
    pub fn format(&self, left: &Values, right: &Values) -> WordFormat {
        if let (Values::Levels(_), Values::Levels(Levels { scales, .. })) = (left, right)
            && self.depth <= MAX_INTEGER_DEPTH
            && (scales.len() == 1 || self.right.has_free_channels())
            && let Some(format) = WordFormat::for_levels()
        {
            return format;
        }
        let is_mixed = matches!(left, Values::Floats(_)) != matches!(right, Values::Floats(_));
        let is_large = self.rows.min(self.columns).min(self.depth) >= MIN_ROUNDED_SIZE;
        match self.precision {
            Precision::Int16 if is_mixed && is_large && has_int16() => WordFormat::Rounded,
            Precision::Bf16 if has_bf16() => WordFormat::Bf16,
            _ => WordFormat::Float,
        }
    }

    /// Multiplies the operands, and hands the results to the sink.
    ///
    /// # Safety
    /// `batch` and `output` give each result an element of the sink to itself.
    pub unsafe fn run(&self, left: Values, right: Values, sink: &mut Sink) {
        let constraints = Constraints {
            needs_whole_rows: sink.row_length() > 1,
            may_split_depth: true,
        };
        let job = GemmJob::new(self, left, right, constraints);
        let partials = job.partials();
        sink.share(
            job.block_count(),
            job.blocking.min_task_blocks,
            |blocks, writer| {
                // SAFETY: the tasks get different blocks, and the caller keeps the blocks' results
                // apart.
                unsafe { job.run_blocks(blocks, &partials, writer) }
            },
        );
    }

    /// Multiplies the operands, and hands the results to an output that `output` makes for each
    /// task.
    ///
    /// # Safety
    /// `batch` and `output` give each result an element of the output to itself.
    pub unsafe fn run_into<O: GemmOutput>(
        &self,
        left: Values,
        right: Values,
        output: impl Fn() -> O + Sync,
    ) {
        let constraints = Constraints {
            needs_whole_rows: false,
            may_split_depth: false,
        };
        let job = GemmJob::new(self, left, right, constraints);
        (0..job.block_count())
            .into_par_iter()
            .with_max_len(1)
            .for_each(|block| {
                // SAFETY: the tasks get different blocks, and the caller keeps the blocks' results
                // apart.
                unsafe { job.run_blocks(block..block + 1, &None, &mut output()) }
            });
    }
}

/// A [`Gemm`] with its operands, and the arithmetic and blocking chosen for them.
struct GemmJob<'a> {
    gemm: &'a Gemm,
    left: Values<'a>,
    right: Values<'a>,
    format: WordFormat,
    blocking: Blocking,
}

impl<'a> GemmJob<'a> {
    fn new(gemm: &'a Gemm, left: Values<'a>, right: Values<'a>, constraints: Constraints) -> Self {
        assert!(
            !matches!(
                left,
                Values::Levels(Levels {
                    scales: [_, _, ..],
                    ..
                })
            ),
            "only weights have channels"
        );
        let format = gemm.format(&left, &right);
        Self {
            gemm,
            left,
            right,
            format,
            blocking: Blocking::of(gemm, format, constraints),
        }
    }

    fn block_count(&self) -> usize {
        self.blocking.block_count(self.gemm)
    }

    /// Returns a block by its number. Blocks are numbered across, then down, then through the
    /// batch.
    fn block(&self, index: usize) -> Block {
        let gemm = self.gemm;
        let Blocking { rows, columns, .. } = self.blocking;
        let across = gemm.columns.div_ceil(columns);
        let down = gemm.rows.div_ceil(rows);
        let row = index / across % down * rows;
        let column = index % across * columns;
        Block {
            starts: gemm.batch[index / across / down],
            rows: row..gemm.rows.min(row + rows),
            columns: column..gemm.columns.min(column + columns),
        }
    }

    /// If the depth is split between tasks, computes each block's sums over each share of it.
    fn partials(&self) -> Option<Scratch> {
        let splits = self.blocking.splits;
        if splits <= 1 {
            return None;
        }
        let block_sums = self.blocking.sums();
        let mut partials = Scratch::new(self.block_count() * splits * block_sums);
        let share = self.gemm.depth.div_ceil(splits);
        partials
            .par_chunks_mut(block_sums)
            .enumerate()
            .with_max_len(1)
            .for_each(|(index, sums)| {
                let first = (index % splits * share).min(self.gemm.depth);
                let depth = first..self.gemm.depth.min(first + share);
                self.accumulate(
                    &self.block(index / splits),
                    None,
                    depth,
                    &mut Packer::new(self),
                    sums,
                    None,
                );
            });
        Some(partials)
    }

    /// Computes these blocks, or adds up their `partials`, and hands the results to the output.
    ///
    /// # Safety
    /// Nothing else takes these blocks' elements of the output.
    unsafe fn run_blocks(
        &self,
        blocks: Range<usize>,
        partials: &Option<Scratch>,
        output: &mut impl GemmOutput,
    ) {
        let block_sums = self.blocking.sums();
        let block_partials = self.blocking.splits * block_sums;
        let mut packer = Packer::new(self);
        let mut sums = Scratch::new(block_sums);
        let mut totals = self.format.is_integer().then(|| IntegerTotals::new(self));
        for index in blocks {
            let block = self.block(index);
            let next = (index + 1 < self.block_count()).then(|| self.block(index + 1));
            match partials {
                Some(partials) => finish::add_partials(
                    &partials[index * block_partials..][..block_partials],
                    &mut sums,
                ),
                None => self.accumulate(
                    &block,
                    next,
                    0..self.gemm.depth,
                    &mut packer,
                    &mut sums,
                    totals.as_mut(),
                ),
            }
            // SAFETY: this is one of the caller's blocks.
            unsafe { finish::emit(self, &block, &mut sums, totals.as_mut(), output) };
        }
    }

    /// Computes a block's sums over a range of the depth, chunk by chunk. During the last chunk it
    /// prefetches the start of the `next` block.
    fn accumulate(
        &self,
        block: &Block,
        next: Option<Block>,
        depth: Range<usize>,
        packer: &mut Packer,
        sums: &mut [f32],
        mut totals: Option<&mut IntegerTotals>,
    ) {
        if depth.is_empty() {
            sums.fill(0.0);
            if let Some(totals) = &mut totals {
                totals.clear();
            }
        }
        let step = self.blocking.chunk(depth.len(), self.format);
        let pitch = self.blocking.pitch();
        let chunk = |start: usize| start..depth.end.min(start + step);
        for start in depth.clone().step_by(step) {
            let prefetcher = if start + step < depth.end {
                Prefetcher::new(self, block, chunk(start + step))
            } else if let Some(next) = &next {
                Prefetcher::new(self, next, chunk(0))
            } else {
                Prefetcher::default()
            };
            let mode = if start == depth.start {
                SumMode::Overwrite
            } else {
                SumMode::Add
            };
            let (left, right) = packer.pack(self, block, chunk(start));
            tiles::multiply_prefetching(self.format, &left, &right, sums, pitch, mode, prefetcher);
            if let Some(totals) = &mut totals {
                totals.add(&left, &right, mode);
            }
        }
    }
}
