//! How a product is cut into blocks that fit the caches and keep every thread busy.

use super::{Format, Product, TILE_ROWS};
use crate::simd::{LINE_FLOATS, widths};

/// Words of depth in one chunk. One tile's width of the right operand then stays in L1.
pub const CHUNK_WORDS: usize = 128;
/// A block's sums stay in L2, beside its two packed operands.
const MOST_SUMS: usize = 80 << 10;
const MOST_COLUMNS: usize = 384;
const MOST_ROWS: usize = 768;
/// With fewer, packing the right operand would cost about as much as using it.
const LEAST_ROWS: usize = 8 * TILE_ROWS;
/// Multiply-adds of words that are worth waking another thread for.
const TASK_WORK: usize = 1 << 19;
/// Of all the copies of a result whose depth is split.
const MOST_PARTIAL_SUMS: usize = 1 << 21;

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    pub rows: usize,
    pub columns: usize,
    /// How many tasks share the depth of each block.
    pub splits: usize,
    /// How many blocks are worth a task.
    pub least_blocks: usize,
}

/// The size of at most `most` that cuts `length` most evenly, in whole `unit`s.
fn even(length: usize, most: usize, unit: usize) -> usize {
    length.div_ceil(length.div_ceil(most)).next_multiple_of(unit)
}

impl Blocking {
    pub fn of(product: &Product, format: Format, needs_rows: bool, may_split: bool) -> Self {
        let (rows, columns, words) = (product.rows, product.columns, product.depth.div_ceil(format.per_word()));
        let (width, threads) = (widths().0 * widths().1, rayon::current_num_threads());
        let work = product.batch.len() * rows * columns.max(width / 2) * words.max(LINE_FLOATS);
        let wanted = if threads == 1 { 1 } else { (2 * threads).min(work / TASK_WORK).max(1) };

        let block_columns =
            if needs_rows || columns <= width { columns } else { even(columns, MOST_COLUMNS, width).min(columns) };
        // With little depth the epilogue is most of the work, and wants the sums nearer.
        let most_sums = if words < CHUNK_WORDS / 2 { MOST_SUMS / 8 } else { MOST_SUMS };
        let block_rows = even(rows, (most_sums / block_columns).clamp(LEAST_ROWS, MOST_ROWS), TILE_ROWS);
        let mut blocking = Self { rows: block_rows, columns: block_columns, splits: 1, least_blocks: 1 };
        let count =
            |blocking: &Self| product.batch.len() * rows.div_ceil(blocking.rows) * columns.div_ceil(blocking.columns);
        let is_balanced =
            |tasks: usize| tasks >= wanted && (wanted == 1 || 10 * tasks >= 9 * tasks.next_multiple_of(threads));

        let blocks = count(&blocking);
        let most_splits = (words / (4 * CHUNK_WORDS)).min(MOST_PARTIAL_SUMS / (blocks * blocking.sums()));
        if may_split && !format.is_integer() && !is_balanced(blocks) {
            // Much depth is worth more tasks, which even out the threads.
            let least = if words * blocking.sums() > 256 * TASK_WORK { 2 * wanted } else { wanted };
            let splits = (2..=most_splits).find(|splits| blocks * splits >= least && is_balanced(blocks * splits));
            blocking.splits = splits.or((2..=most_splits).find(|splits| is_balanced(blocks * splits))).unwrap_or(1);
        }
        while !is_balanced(count(&blocking) * blocking.splits) {
            let can_narrow = !needs_rows && blocking.columns > width;
            if can_narrow && (blocking.columns > 2 * blocking.rows || blocking.rows <= LEAST_ROWS) {
                blocking.columns = even(columns, (blocking.columns - 1) / width * width, width);
            } else if blocking.rows > LEAST_ROWS {
                blocking.rows = even(rows, blocking.rows - TILE_ROWS, TILE_ROWS);
            } else {
                break;
            }
        }
        Self {
            least_blocks: (TASK_WORK * count(&blocking)).div_ceil(work).min(count(&blocking) / wanted).max(1),
            ..blocking
        }
    }

    /// Between the rows of a block's sums.
    pub fn pitch(&self) -> usize {
        self.columns.next_multiple_of(widths().0)
    }

    pub fn sums(&self) -> usize {
        (self.rows * self.pitch()).next_multiple_of(LINE_FLOATS)
    }

    /// In elements.
    pub fn chunk(&self, depth: usize, format: Format) -> usize {
        even(depth.max(1), CHUNK_WORDS * format.per_word(), LINE_FLOATS * format.per_word())
    }
}
