//! Fetches the next chunk of the operands into the cache while this one is multiplied.

use std::ops::Range;

use super::lines::{LineSource, OperandLayout};
use super::{Block, GemmJob};
use crate::simd::prefetch;
use crate::values::Values;

/// Evenly spaced lines of bytes. Nothing is read from them, so they may lie anywhere.
#[derive(Clone, Copy, Default)]
struct ByteLines {
    address: usize,
    count: usize,
    length: usize,
    stride: usize,
}

impl ByteLines {
    /// Returns the lines of an operand's chunk, up to the end of the first of its matrices that the
    /// chunk touches.
    fn of(
        side: &OperandLayout,
        values: Values,
        start: usize,
        free: &Range<usize>,
        depth: &Range<usize>,
    ) -> Self {
        // Patches overlap, so the hardware has mostly fetched them already.
        let LineSource::Matrix(matrix) = &side.source else {
            return Self::default();
        };
        let (lines, span) = if side.is_along_depth {
            (free, depth)
        } else {
            (depth, free)
        };
        let (address, size) = match values {
            Values::Floats(floats) => (floats.as_ptr().addr(), 4),
            Values::Levels(levels) => (levels.bytes.as_ptr().addr(), 1),
        };
        let block = lines.start / matrix.lines;
        let within = lines.start % matrix.lines;
        let first =
            start + matrix.starts.get(block).unwrap_or(&0) + within * matrix.stride + span.start;
        let count = lines.len().min(matrix.lines - within);
        Self {
            address: address + size * first,
            count,
            length: size * span.len(),
            stride: size * matrix.stride,
        }
    }
}

/// Prefetches a chunk of both operands, a few lines for each tile that is multiplied. The default
/// one fetches nothing.
#[derive(Clone, Copy, Default)]
pub struct Prefetcher {
    /// The lines of each operand that are still to be fetched.
    sides: [ByteLines; 2],
    /// How many lines of each operand go with one tile.
    shares: [usize; 2],
}

impl Prefetcher {
    /// Returns a prefetcher for this chunk of the block's depth.
    pub(super) fn new(job: &GemmJob, block: &Block, depth: Range<usize>) -> Self {
        let gemm = job.gemm;
        let starts = block.starts;
        let left = ByteLines::of(&gemm.left, job.left, starts.left, &block.rows, &depth);
        let right = ByteLines::of(&gemm.right, job.right, starts.right, &block.columns, &depth);
        Self {
            sides: [left, right],
            shares: [0; 2],
        }
    }

    /// Divides the lines evenly between so many tiles.
    pub fn spread_over(self, tiles: usize) -> Self {
        Self {
            shares: self.sides.map(|lines| lines.count.div_ceil(tiles)),
            ..self
        }
    }

    /// Prefetches one tile's share of the lines.
    #[inline(always)]
    pub fn fetch_share(&mut self) {
        for (lines, share) in self.sides.iter_mut().zip(self.shares) {
            for _ in 0..share.min(lines.count) {
                prefetch(lines.address, lines.length);
                lines.address += lines.stride;
                lines.count -= 1;
            }
        }
    }
}
