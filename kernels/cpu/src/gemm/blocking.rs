//! How a GEMM is cut into blocks that fit the caches and keep every thread busy.

use super::Gemm;
use super::tiles::{TILE_ROWS, WordFormat};
use crate::simd::{LINE_FLOATS, lanes, tile_columns};

/// The words of depth in one chunk. One tile's width of the right operand then stays in L1.
pub const CHUNK_WORDS: usize = 128;
/// The most sums in a block. They stay in L2, beside the block's two packed operands.
const MAX_SUMS: usize = 80 << 10;
const MAX_COLUMNS: usize = 384;
const MAX_ROWS: usize = 768;
/// The fewest rows in a block. With fewer, packing the right operand would cost about as much as
/// using it.
const MIN_ROWS: usize = 8 * TILE_ROWS;
/// How many multiply-adds of words are worth waking another thread for.
const TASK_WORK: usize = 1 << 19;
/// The most sums in all the copies of a result whose depth is split.
const MAX_PARTIAL_SUMS: usize = 1 << 21;

/// What a GEMM's output demands of its blocking.
#[derive(Clone, Copy)]
pub struct Constraints {
    /// Whether a block must span all columns, as for an epilogue that reduces rows.
    pub needs_whole_rows: bool,
    /// Whether several tasks may share the depth of a block.
    pub may_split_depth: bool,
}

/// The size of a GEMM's blocks, and how they are shared between tasks.
#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub rows: usize,
    pub columns: usize,
    /// How many tasks share the depth of each block.
    pub splits: usize,
    /// How many blocks are worth a task.
    pub min_task_blocks: usize,
}

/// Returns the size of at most `max` that cuts `length` most evenly, rounded up to whole `unit`s.
fn even_size(length: usize, max: usize, unit: usize) -> usize {
    length.div_ceil(length.div_ceil(max)).next_multiple_of(unit)
}

/// How many tasks a GEMM should have, and how many threads run them.
#[derive(Clone, Copy)]
struct Parallelism {
    wanted_tasks: usize,
    threads: usize,
}

impl Parallelism {
    /// Returns the parallelism for so many multiply-adds of words, on the current pool.
    fn for_work(work: usize) -> Self {
        let threads = rayon::current_num_threads();
        let wanted_tasks = if threads == 1 {
            1
        } else {
            (2 * threads).min(work / TASK_WORK).max(1)
        };
        Self {
            wanted_tasks,
            threads,
        }
    }

    /// Returns whether so many tasks are enough, and keep the threads busy nine tenths of the time.
    fn is_balanced(self, tasks: usize) -> bool {
        tasks >= self.wanted_tasks
            && (self.wanted_tasks == 1 || 10 * tasks >= 9 * tasks.next_multiple_of(self.threads))
    }
}

impl Blocking {
    /// Starts from the largest blocks that fit the cache. While the threads are out of balance, it
    /// then splits the depth, and after that shrinks the blocks.
    pub fn of(gemm: &Gemm, format: WordFormat, constraints: Constraints) -> Self {
        let words = gemm.depth.div_ceil(format.per_word());
        let work = gemm.batch.len()
            * gemm.rows
            * gemm.columns.max(tile_columns() / 2)
            * words.max(LINE_FLOATS);
        let parallelism = Parallelism::for_work(work);

        let mut blocking = Self::largest(gemm, words, constraints);
        if constraints.may_split_depth && !format.is_integer() {
            blocking.splits = blocking.depth_splits(gemm, words, parallelism);
        }
        blocking.shrink_until_balanced(gemm, constraints, parallelism);
        let blocks = blocking.block_count(gemm);
        blocking.min_task_blocks = (TASK_WORK * blocks)
            .div_ceil(work)
            .min(blocks / parallelism.wanted_tasks)
            .max(1);
        blocking
    }

    /// Returns the largest blocks that fit the cache, for a depth of so many `words`.
    fn largest(gemm: &Gemm, words: usize, constraints: Constraints) -> Self {
        let width = tile_columns();
        // With little depth, more of the right operand fits, and may be packed once for all rows.
        let max_columns = MAX_COLUMNS * (CHUNK_WORDS / words.max(1)).clamp(1, 4);
        let columns = if constraints.needs_whole_rows || gemm.columns <= width {
            gemm.columns
        } else {
            even_size(gemm.columns, max_columns, width).min(gemm.columns)
        };
        // With little depth the epilogue is most of the work, and wants the sums nearer.
        let max_sums = if words < CHUNK_WORDS / 2 {
            MAX_SUMS / 8
        } else {
            MAX_SUMS
        };
        let rows = even_size(
            gemm.rows,
            (max_sums / columns).clamp(MIN_ROWS, MAX_ROWS),
            TILE_ROWS,
        );
        Self {
            rows,
            columns,
            splits: 1,
            min_task_blocks: 1,
        }
    }

    /// Returns into how many shares the depth must be split to balance the threads, or 1 if they
    /// are balanced or no split does it.
    fn depth_splits(&self, gemm: &Gemm, words: usize, parallelism: Parallelism) -> usize {
        let blocks = self.block_count(gemm);
        if parallelism.is_balanced(blocks) {
            return 1;
        }
        let max_splits = (words / (4 * CHUNK_WORDS)).min(MAX_PARTIAL_SUMS / (blocks * self.sums()));
        // Much depth is worth more tasks, which even out the threads.
        let is_deep = words * self.sums() > 256 * TASK_WORK;
        let min_tasks = if is_deep {
            2 * parallelism.wanted_tasks
        } else {
            parallelism.wanted_tasks
        };
        let balanced =
            || (2..=max_splits).filter(|splits| parallelism.is_balanced(blocks * splits));
        balanced()
            .find(|splits| blocks * splits >= min_tasks)
            .or(balanced().next())
            .unwrap_or(1)
    }

    fn shrink_until_balanced(
        &mut self,
        gemm: &Gemm,
        constraints: Constraints,
        parallelism: Parallelism,
    ) {
        let width = tile_columns();
        while !parallelism.is_balanced(self.block_count(gemm) * self.splits) {
            let can_narrow = !constraints.needs_whole_rows && self.columns > width;
            if can_narrow && (self.columns > 2 * self.rows || self.rows <= MIN_ROWS) {
                self.columns = even_size(gemm.columns, (self.columns - 1) / width * width, width);
            } else if self.rows > MIN_ROWS {
                self.rows = even_size(gemm.rows, self.rows - TILE_ROWS, TILE_ROWS);
            } else {
                break;
            }
        }
    }

    /// Returns the number of blocks in the whole batch.
    pub fn block_count(&self, gemm: &Gemm) -> usize {
        gemm.batch.len() * gemm.rows.div_ceil(self.rows) * gemm.columns.div_ceil(self.columns)
    }

    /// Returns the distance between the rows of a block's sums, which is whole vectors.
    pub fn pitch(&self) -> usize {
        self.columns.next_multiple_of(lanes())
    }

    /// Returns the floats that a block's sums take, which is whole cache lines.
    pub fn sums(&self) -> usize {
        (self.rows * self.pitch()).next_multiple_of(LINE_FLOATS)
    }

    /// Returns the length of the chunks that a range of the depth is cut into, in elements.
    pub fn chunk(&self, depth: usize, format: WordFormat) -> usize {
        even_size(
            depth.max(1),
            CHUNK_WORDS * format.per_word(),
            LINE_FLOATS * format.per_word(),
        )
    }
}
