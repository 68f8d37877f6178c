//! Fetches the next chunk of the operands into the cache while this one is multiplied.

use std::ops::Range;

use super::source::Source;
use super::{Block, Job, Side};
use crate::Values;
use crate::simd::prefetch;

/// Lines of bytes. Nothing is read from them, so they may lie anywhere.
#[derive(Clone, Copy, Default)]
struct Lines {
    address: usize,
    count: usize,
    length: usize,
    stride: usize,
}

impl Lines {
    /// Patches overlap, so the hardware has mostly fetched them already.
    fn of(side: &Side, values: Values, start: usize, free: &Range<usize>, depth: &Range<usize>) -> Self {
        let (Source::Matrix(matrix), (lines, span)) =
            (&side.source, if side.is_along_depth { (free, depth) } else { (depth, free) })
        else {
            return Self::default();
        };
        let (address, size) = match values {
            Values::Floats(floats) => (floats.as_ptr().addr(), 4),
            Values::Levels(levels) => (levels.bytes.as_ptr().addr(), 1),
        };
        let (block, within) = (lines.start / matrix.lines, lines.start % matrix.lines);
        let first = start + matrix.starts.get(block).unwrap_or(&0) + within * matrix.stride + span.start;
        let count = lines.len().min(matrix.lines - within);
        Self { address: address + size * first, count, length: size * span.len(), stride: size * matrix.stride }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Upcoming {
    sides: [Lines; 2],
    /// Of each side's lines, how many go with one tile.
    shares: [usize; 2],
}

impl Upcoming {
    pub(super) fn new(job: &Job, block: &Block, depth: Range<usize>) -> Self {
        let (product, starts) = (job.product, block.starts);
        let left = Lines::of(&product.left, job.left, starts.left, &block.rows, &depth);
        Self {
            sides: [left, Lines::of(&product.right, job.right, starts.right, &block.columns, &depth)],
            shares: [0; 2],
        }
    }

    pub fn spread_over(self, tiles: usize) -> Self {
        Self { shares: self.sides.map(|lines| lines.count.div_ceil(tiles)), ..self }
    }

    #[inline(always)]
    pub fn fetch_share(&mut self) {
        for (lines, share) in self.sides.iter_mut().zip(self.shares) {
            for _ in 0..share.min(lines.count) {
                prefetch(lines.address, lines.length);
                (lines.address, lines.count) = (lines.address + lines.stride, lines.count - 1);
            }
        }
    }
}
