//! A tile of one operand in shared memory, and how the threads of a cube bring it there.
//!
//! A tile keeps the order that its operand has in memory, and moves in *chunks* of 16 bytes. A chunk
//! that needs no conversion is copied asynchronously. Any other waits in registers between
//! [`fetch`] and [`commit`], so its load overlaps the multiplying too.

use cubecl::prelude::*;

use super::geometry::{Layout, Matrices};
use crate::gpu::THREADS;
use crate::instructions::matrix::Format;
use crate::instructions::memory::{load_words, start_copy, store_words};
use crate::instructions::{Instructions, byte_less, permute};
use crate::view::Storage;

/// The words in a chunk.
const CHUNK: usize = 4;

/// The shape of a tile, and where its elements lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// The type of its elements.
    pub format: Format,
    /// Its size along the operand's free axis: a power of two, of at least 32.
    pub free: usize,
    /// Its size along the depth: a power of two, of at least 32 bytes.
    pub depth: usize,
    /// Whether its rows run along the depth.
    pub is_depth_major: bool,
}

impl Tile {
    /// The number of its rows, and of the elements in each.
    fn rows_and_length(self) -> (usize, usize) {
        if self.is_depth_major {
            (self.free, self.depth)
        } else {
            (self.depth, self.free)
        }
    }

    fn chunks_per_row(self) -> usize {
        self.rows_and_length().1 / self.format.per_word() / CHUNK
    }

    fn chunks(self) -> usize {
        self.rows_and_length().0 * self.chunks_per_row()
    }

    /// The distance between its rows, in words. The padding puts the rows that a warp reads at once
    /// into different banks.
    pub fn pitch(self) -> usize {
        let is_read_by_words = !self.is_depth_major && self.format.per_word() == 1;
        (self.chunks_per_row() + 1 + usize::from(is_read_by_words)) * CHUNK
    }

    /// Its size in words.
    pub fn words(self) -> usize {
        self.rows_and_length().0 * self.pitch()
    }

    /// Whether it holds bytes with the free axis as their rows. `ldmatrix` transposes those in pairs,
    /// so a block's two halves are its even and its odd positions.
    pub fn is_interleaved(self) -> bool {
        self.format == Format::Bytes && !self.is_depth_major
    }
}

/// How a tile is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Loading {
    /// The tile.
    pub tile: Tile,
    /// How the operand is stored: as the tile holds it, or as levels.
    storage: Storage,
    /// The number of elements that one load takes.
    run: usize,
    /// Whether it is copied without registers.
    pub is_async: bool,
}

impl Loading {
    /// The loading of an operand into a tile of `[free, depth]` elements.
    pub fn new(
        layout: &Layout,
        storage: Storage,
        format: Format,
        [free, depth]: [usize; 2],
        may_be_async: bool,
    ) -> Self {
        let is_converted = storage.bits() * format.per_word() != 32;
        assert!(
            !is_converted || storage == Storage::Level,
            "a plan gave {storage:?} to a GEMM in {format:?}"
        );
        let run = layout.run(CHUNK * format.per_word());
        Self {
            tile: Tile {
                format,
                free,
                depth,
                is_depth_major: layout.is_depth_major(),
            },
            storage,
            run,
            is_async: may_be_async && !is_converted && run >= format.per_word(),
        }
    }

    /// Whether its elements are loaded one by one, or nearly so.
    pub fn is_gathered(self) -> bool {
        self.run * 2 < CHUNK * self.tile.format.per_word()
    }

    /// The number of chunks that each thread moves.
    fn turns(self) -> usize {
        self.tile.chunks().div_ceil(THREADS)
    }

    /// The words that a chunk has in the operand.
    fn source_words(self) -> usize {
        CHUNK * self.tile.format.per_word() * self.storage.bits() / 32
    }

    /// The registers in which each thread's chunks wait. An array cannot be empty.
    pub fn registers(self) -> usize {
        if self.is_async {
            1
        } else {
            self.turns() * self.source_words()
        }
    }
}

/// One chunk of a tile.
#[derive(CubeType)]
struct Chunk {
    /// Whether the tile has it. A small tile leaves some threads idle.
    exists: bool,
    row: usize,
    /// Its first element in the row.
    first: usize,
    /// Its first word in the tile.
    at: usize,
}

/// The chunk that this thread moves in one of its turns.
#[cube]
fn chunk(#[comptime] turn: usize, #[comptime] tile: Tile) -> Chunk {
    let per_row = comptime!(tile.chunks_per_row());
    let index = turn * THREADS + UNIT_POS as usize;
    let mut row = index / per_row;
    if comptime!(per_row == 4) {
        // Eight threads store at once, and only rows that are four apart share no bank.
        row = row / 8 * 8 + row % 2 * 4 + row % 8 / 2;
    }
    let mut place = row;
    if comptime!(tile.is_interleaved()) {
        // A member of a warp needs four adjacent depths, and gets two from each of two matrices.
        place = row / 16 * 16 + row / 2 % 2 * 8 + row % 16 / 4 * 2 + row % 2;
    }
    let mut exists = true;
    if comptime!((turn + 1) * THREADS > tile.chunks()) {
        exists = index < comptime!(tile.chunks());
    }
    Chunk {
        exists,
        row,
        first: index % per_row * comptime!(CHUNK * tile.format.per_word()),
        at: place * comptime!(tile.pitch()) + index % per_row * CHUNK,
    }
}

/// The part of an operand that a tile holds.
#[derive(CubeType)]
pub struct Corner {
    /// The index in the batch.
    pub batch: usize,
    /// The first index along the free axis.
    pub free: usize,
    /// The first index along the depth.
    pub depth: usize,
    /// The byte that stands for 0, if the operand holds levels. Otherwise it is 0.
    pub zero: u32,
}

/// Starts to load this thread's chunks of the tile at the word `first` of `memory`. What lies beyond
/// the operand or its window becomes 0.
#[cube]
pub fn fetch(
    operand: &Matrices,
    corner: &Corner,
    memory: &mut [u32],
    first: usize,
    waiting: &mut Array<u32>,
    #[comptime] loading: Loading,
    #[comptime] instructions: Instructions,
) {
    let tile = comptime!(loading.tile);
    let run = comptime!(loading.run);
    let bits = comptime!(run * loading.storage.bits());
    let per_word = comptime!(32 / loading.storage.bits());
    let count = comptime!(bits.div_ceil(32));
    let coordinates = comptime!(operand.window.len());
    let start = operand.start + operand.batch.offset(corner.batch);
    let filler = corner.zero * 0x0101_0101;
    #[unroll]
    for turn in 0..comptime!(loading.turns()) {
        let chunk = chunk(turn, tile);
        #[unroll]
        for piece in 0..comptime!(CHUNK * tile.format.per_word() / run) {
            let along_row = chunk.first + piece * run;
            let (free, depth) = if comptime!(tile.is_depth_major) {
                (chunk.row, along_row)
            } else {
                (along_row, chunk.row)
            };
            let free = operand.free.locate(corner.free + free, coordinates);
            let depth = operand.depth.locate(corner.depth + depth, coordinates);
            let mut exists = chunk.exists & free.exists & depth.exists;
            #[unroll]
            for axis in 0..coordinates {
                let bounds = &operand.window[axis];
                let moved = free.coordinates[axis] + depth.coordinates[axis];
                exists &= bounds.origin + moved < bounds.size;
            }
            let at = start + free.offset + depth.offset;
            if comptime!(loading.is_async) {
                let to = first + chunk.at + piece * count;
                // A copy can fill with zeros, but not with the byte that stands for 0.
                let mut is_copied = chunk.exists;
                if comptime!(loading.storage == Storage::Level) {
                    is_copied = exists;
                }
                if is_copied {
                    start_copy(
                        &operand.words,
                        at / per_word,
                        exists,
                        memory,
                        to,
                        count,
                        instructions,
                    );
                } else if chunk.exists {
                    let mut fillers = Sequence::<u32>::new();
                    #[unroll]
                    for _ in 0..count {
                        fillers.push(filler);
                    }
                    store_words(memory, to, &fillers, instructions);
                }
            } else {
                // The first word stands in for a missing one, so that no load waits behind a branch.
                let from = select(exists, at / per_word, 0usize);
                let words = load_words(&operand.words, from, count, instructions);
                let to = comptime!(turn * loading.source_words() + piece * bits / 32);
                if comptime!(bits >= 32) {
                    #[unroll]
                    for word in 0..count {
                        waiting[to + word] = select(exists, words[word], filler);
                    }
                } else {
                    let shift = (at % per_word * comptime!(32 / per_word)) as u32;
                    let part = select(exists, words[0usize] >> shift, filler);
                    let part = part & comptime!((1u32 << bits) - 1);
                    let place = comptime!((piece * bits % 32) as u32);
                    if comptime!(place == 0) {
                        waiting[to] = part;
                    } else {
                        waiting[to] |= part << place;
                    }
                }
            }
        }
    }
}

/// Stores the chunks that [`fetch`] has left in registers. Levels that become floats lose their zero
/// point, so they are whole numbers, which bfloat16 holds exactly.
#[cube]
pub fn commit(
    zero: u32,
    memory: &mut [u32],
    first: usize,
    waiting: &Array<u32>,
    #[comptime] loading: Loading,
    #[comptime] instructions: Instructions,
) {
    let source_words = comptime!(loading.source_words());
    let zero = f32::cast_from(zero);
    #[unroll]
    for turn in 0..comptime!(if loading.is_async { 0 } else { loading.turns() }) {
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for word in 0..CHUNK {
            let source = waiting[comptime!(turn * source_words + word * source_words / CHUNK)];
            if comptime!(source_words == CHUNK) {
                words.push(source);
            } else if comptime!(loading.tile.format == Format::Bf16) {
                let low = byte_less(source, comptime!(word % 2 * 2), zero, instructions);
                let high = byte_less(source, comptime!(word % 2 * 2 + 1), zero, instructions);
                let low = u32::reinterpret(low);
                words.push(permute(
                    low,
                    u32::reinterpret(high),
                    0x7632u32,
                    instructions,
                ));
            } else {
                words.push(u32::reinterpret(byte_less(
                    source,
                    word,
                    zero,
                    instructions,
                )));
            }
        }
        let chunk = chunk(turn, comptime!(loading.tile));
        if chunk.exists {
            store_words(memory, first + chunk.at, &words, instructions);
        }
    }
}
