//! The one matrix product behind `gemm` and all three passes of convolution.
//!
//! Operands are addressed through tables of offsets. The left one is read where it lies, a scalar at a time, so a
//! convolution's patches need no im2col buffer: an element of a patch is at "position's offset + tap's offset". The
//! right one is packed, a cache-sized panel at a time, by the task that uses it. Each output is summed by one task in
//! order of depth, so the bits do not depend on how the work is split.

mod block;
mod gemm;
mod pack;

use std::ops::Range;

use rayon::prelude::*;

use crate::simd::multiversion;
pub use gemm::{Matrix, gemm};

/// Rows of the register tile.
const TILE_ROWS: usize = 6;
/// Rows of one task: enough to pay for packing, and few enough for their sums to stay in L2.
pub(crate) const BLOCK_ROWS: usize = 810;
/// Multiply-adds that are worth waking another thread for.
pub(crate) const TASK_WORK: usize = 1 << 20;

/// Element `(row, k)` of a group is `data[group * group_stride + rows[row] + depth[k]]`.
pub(crate) struct Left<'a> {
    pub data: &'a [f32],
    pub group_stride: usize,
    pub rows: &'a [usize],
    pub depth: &'a [usize],
}

/// Element `(line, column)` of a group is at `group * group_stride + lines[line] + column * column_stride`.
pub(crate) struct Layout<'a> {
    pub group_stride: usize,
    pub lines: &'a [usize],
    pub column_stride: usize,
}

impl Layout<'_> {
    /// The offset of a block's first column.
    fn start(&self, block: &Block) -> usize {
        block.group * self.group_stride + block.columns.start * self.column_stride
    }
}

/// `output = left * right + bias`, for each of several groups.
pub(crate) struct Product<'a> {
    pub groups: usize,
    pub columns: usize,
    pub left: Left<'a>,
    pub right: &'a [f32],
    pub right_layout: Layout<'a>,
    /// Shaped `[groups, columns]`.
    pub bias: Option<&'a [f32]>,
    pub output_layout: Layout<'a>,
}

/// One task's share of the output.
struct Block {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// The output, of which each task writes its own elements.
struct SharedOutput(*mut f32);

// SAFETY: blocks are disjoint, and the caller of `Product::run` vouches that their elements are too.
unsafe impl Sync for SharedOutput {}

impl Product<'_> {
    /// Splits the work for `threads` threads.
    ///
    /// # Safety
    /// The output layout gives each group, row and column an element of its own. Bounds are checked here.
    pub unsafe fn run(&self, threads: usize, output: &mut [f32]) {
        let rows = self.left.rows.len();
        if self.groups == 0 || rows == 0 || self.columns == 0 {
            return;
        }
        self.check_bounds(output.len());

        let width = panel_width();
        let panels = self.columns.div_ceil(width);
        let work = self.groups * rows * self.columns.max(width / 2) * self.left.depth.len();
        let threads = threads.min(work / TASK_WORK).max(1);
        let row_blocks = row_blocks(rows, self.groups * panels, threads);
        let height = rows.div_ceil(row_blocks).next_multiple_of(TILE_ROWS);
        let row_blocks = rows.div_ceil(height);

        let output = SharedOutput(output.as_mut_ptr());
        let task = |index: usize| {
            let (row, column) = (index / panels % row_blocks * height, index % panels * width);
            let block = Block {
                group: index / panels / row_blocks,
                rows: row..rows.min(row + height),
                columns: column..self.columns.min(column + width),
            };
            block::compute(self, &block, &output);
        };
        let tasks = 0..self.groups * row_blocks * panels;
        if work < 2 * TASK_WORK { tasks.for_each(task) } else { tasks.into_par_iter().for_each(task) }
    }

    /// Everything that the blocks' unchecked accesses rely on.
    fn check_bounds(&self, output_length: usize) {
        let last = |offsets: &[usize]| offsets.iter().copied().max().unwrap_or(0) as u128;
        let reach = |count: usize, stride: usize| (count - 1) as u128 * stride as u128;
        let fits = |layout: &Layout, length: usize| {
            let corner = reach(self.groups, layout.group_stride) + reach(self.columns, layout.column_stride);
            corner + last(layout.lines) < length as u128
        };
        let left = &self.left;
        assert!(left.rows.len() == self.output_layout.lines.len() && left.depth.len() == self.right_layout.lines.len());
        assert!(fits(&self.output_layout, output_length), "a product's output is too short");
        if !left.depth.is_empty() {
            let corner = reach(self.groups, left.group_stride) + last(left.rows) + last(left.depth);
            assert!(corner < left.data.len() as u128, "a product's left operand is too short");
            assert!(fits(&self.right_layout, self.right.len()), "a product's right operand is too short");
        }
    }
}

/// The fewest row blocks that fit the cache and load the threads evenly. Each further one packs the panels again.
fn row_blocks(rows: usize, panels: usize, threads: usize) -> usize {
    let fewest = rows.div_ceil(BLOCK_ROWS);
    let most = fewest.max(rows / (2 * TILE_ROWS));
    let balanced = |blocks: &usize| {
        let tasks = blocks * panels;
        8 * tasks >= 7 * tasks.next_multiple_of(threads)
    };
    (fewest..most).find(balanced).unwrap_or(most)
}

multiversion! {
    fn panel_width<V>() -> usize {
        V::LANES * V::TILE_VECTORS
    }
}

/// The offsets of a grid in row-major order, given each axis as `(count, stride)`.
pub(crate) fn grid(axes: &[(usize, usize)]) -> Vec<usize> {
    let mut offsets = vec![0];
    for &(count, stride) in axes.iter().filter(|(count, _)| *count != 1) {
        let mut finer = Vec::with_capacity(offsets.len() * count);
        for offset in offsets {
            finer.extend((0..count).map(|index| offset + index * stride));
        }
        offsets = finer;
    }
    offsets
}

/// How many offsets at the start are adjacent in memory.
#[inline(always)]
fn adjacent(offsets: &[usize]) -> usize {
    offsets.iter().zip(offsets[0]..).take_while(|&(&offset, expected)| offset == expected).count()
}
