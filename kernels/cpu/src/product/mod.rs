//! The one matrix product behind MatMul, Gemm and all passes of a convolution, in float32, integers or bfloat16.
//!
//! A task takes a block of the result. For each chunk of the depth it copies both operands into matrices of 32-bit
//! words, each of one float, four bytes or two numbers of 16 bits, and multiplies them tile by tile. A convolution's patches
//! exist only in those copies. The finished block goes to a sink.

mod blocking;
mod finish;
mod halves;
mod pack;
mod source;
mod tiles;
mod upcoming;

use std::ops::Range;

use rayon::prelude::*;

use crate::chain::{Sink, Writer};
use crate::scratch::Scratch;
use crate::simd::features;
use crate::{Levels, Values};
use blocking::Blocking;
pub(crate) use finish::Rows;
use pack::Packer;
pub(crate) use source::{Matrix, PatchAxis, Patches, Side, Source};
pub(crate) use tiles::{Format, TILE_ROWS, Words, multiply};
use upcoming::Upcoming;

/// Beyond it, a sum of products of bytes could overflow 32 bits.
const DEEPEST_INTEGERS: usize = 1 << 15;

#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: Side,
    pub right: Side,
    pub batch: Vec<Starts>,
    pub output: Rows,
    pub allows_bf16: bool,
}

/// Where one product of a batch begins.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Starts {
    pub left: usize,
    pub right: usize,
    pub output: usize,
    /// Among the right operand's scales.
    pub channel: usize,
}

struct Block {
    starts: Starts,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// Where a product's results go.
pub(crate) trait Output {
    /// # Safety
    /// No other call takes any of these elements.
    unsafe fn put(&mut self, start: usize, values: &[f32]);
}

impl Output for Writer<'_> {
    unsafe fn put(&mut self, start: usize, values: &[f32]) {
        unsafe { Writer::put(self, start, values) }
    }
}

impl Product {
    pub fn multiply_adds(&self) -> usize {
        self.batch.len() * self.rows * self.columns * self.depth
    }

    pub fn format(&self, left: &Values, right: &Values) -> Format {
        let is_whole = matches!((left, right), (Values::Levels(_), Values::Levels(Levels { scales, .. }))
            if self.depth <= DEEPEST_INTEGERS && (scales.len() == 1 || self.right.has_free_channels()));
        let of_floats = if self.allows_bf16 && features().has_bf16 { Format::Bf16 } else { Format::Float };
        Format::for_levels().filter(|_| is_whole).unwrap_or(of_floats)
    }

    /// # Safety
    /// Each result has an element of the sink to itself.
    pub unsafe fn run(&self, left: Values, right: Values, sink: &mut Sink) {
        let job = Job::new(self, left, right, sink.row_length() > 1, true);
        let partials = job.partials();
        sink.share(job.blocks(), job.blocking.least_blocks, |blocks, writer| unsafe {
            job.work(blocks, &partials, writer)
        });
    }

    /// Hands the results to an output that `output` makes for each task.
    ///
    /// # Safety
    /// Each result has an element of the output to itself.
    pub unsafe fn run_into<O: Output>(&self, left: Values, right: Values, output: impl Fn() -> O + Sync) {
        let job = Job::new(self, left, right, false, false);
        let task = |block: usize| unsafe { job.work(block..block + 1, &None, &mut output()) };
        (0..job.blocks()).into_par_iter().with_max_len(1).for_each(task);
    }
}

/// A product with its operands.
struct Job<'a> {
    product: &'a Product,
    left: Values<'a>,
    right: Values<'a>,
    format: Format,
    blocking: Blocking,
}

impl<'a> Job<'a> {
    fn new(product: &'a Product, left: Values<'a>, right: Values<'a>, needs_rows: bool, may_split: bool) -> Self {
        assert!(!matches!(left, Values::Levels(Levels { scales: [_, _, ..], .. })), "only weights have channels");
        let format = product.format(&left, &right);
        Self { product, left, right, format, blocking: Blocking::of(product, format, needs_rows, may_split) }
    }

    fn blocks(&self) -> usize {
        let Blocking { rows, columns, .. } = self.blocking;
        self.product.batch.len() * self.product.rows.div_ceil(rows) * self.product.columns.div_ceil(columns)
    }

    fn block(&self, index: usize) -> Block {
        let (product, Blocking { rows, columns, .. }) = (self.product, self.blocking);
        let (across, down) = (product.columns.div_ceil(columns), product.rows.div_ceil(rows));
        let (row, column) = (index / across % down * rows, index % across * columns);
        let starts = product.batch[index / across / down];
        Block {
            starts,
            rows: row..product.rows.min(row + rows),
            columns: column..product.columns.min(column + columns),
        }
    }

    /// Where the depth is split between tasks: the sums of each block, for each share of it.
    fn partials(&self) -> Option<Scratch> {
        let (Blocking { splits, .. }, each) = (self.blocking, self.blocking.sums());
        let mut partials = (splits > 1).then(|| Scratch::new(self.blocks() * splits * each))?;
        let share = self.product.depth.div_ceil(splits);
        partials.par_chunks_mut(each).enumerate().with_max_len(1).for_each(|(index, sums)| {
            let first = (index % splits * share).min(self.product.depth);
            let depth = first..self.product.depth.min(first + share);
            self.accumulate((&self.block(index / splits), None), depth, &mut Packer::new(self), sums, None);
        });
        Some(partials)
    }

    unsafe fn work(&self, blocks: Range<usize>, partials: &Option<Scratch>, output: &mut impl Output) {
        let (each, splits) = (self.blocking.sums(), self.blocking.splits);
        let (mut packer, mut sums) = (Packer::new(self), Scratch::new(each));
        let mut totals = self.format.is_integer().then(|| finish::Totals::new(self));
        for index in blocks {
            let (block, next) = (self.block(index), (index + 1 < self.blocks()).then(|| self.block(index + 1)));
            match partials {
                Some(partials) => finish::add_partials(&partials[index * splits * each..][..splits * each], &mut sums),
                None => self.accumulate((&block, next), 0..self.product.depth, &mut packer, &mut sums, totals.as_mut()),
            }
            unsafe { finish::emit(self, &block, &mut sums, totals.as_mut(), output) };
        }
    }

    fn accumulate(
        &self,
        (block, next): (&Block, Option<Block>),
        depth: Range<usize>,
        packer: &mut Packer,
        sums: &mut [f32],
        mut totals: Option<&mut finish::Totals>,
    ) {
        if depth.is_empty() {
            sums.fill(0.0);
            totals.iter_mut().for_each(|totals| totals.clear());
        }
        let (step, pitch) = (self.blocking.chunk(depth.len(), self.format), self.blocking.pitch());
        for start in depth.clone().step_by(step) {
            let chunk = |start: usize| start..depth.end.min(start + step);
            let upcoming = match start + step < depth.end {
                true => Upcoming::new(self, block, chunk(start + step)),
                false => next.as_ref().map(|next| Upcoming::new(self, next, chunk(0))).unwrap_or_default(),
            };
            let (left, right) = packer.pack(self, block, chunk(start));
            tiles::multiply_fetching(self.format, [&left, &right], sums, pitch, start == depth.start, upcoming);
            totals.iter_mut().for_each(|totals| totals.add(&left, &right, start == depth.start));
        }
    }
}
