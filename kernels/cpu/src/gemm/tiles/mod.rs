//! The innermost loops: a tile of sums in registers, with one word of the left broadcast against
//! vectors of the right.

#[cfg(target_arch = "x86_64")]
mod x86;

use super::prefetcher::Prefetcher;
use crate::simd::{Vector, features, has_int16, lanes, multiversion, tile_columns};

/// The rows of a tile. Its columns depend on the instruction set.
pub const TILE_ROWS: usize = 6;

/// What a 32-bit word of a packed operand holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordFormat {
    /// One float32.
    Float,
    /// Four levels, which are unsigned on the left and signed on the right. The sums are 32-bit
    /// integers.
    Int8,
    /// Two levels less their zero points. The sums are 32-bit integers.
    Int16,
    /// Two levels less their zero points on one side, and two [rounded](super::rounding) floats on
    /// the other. The sums are float32.
    Rounded,
    /// Two bfloat16 numbers. The sums are float32.
    Bf16,
}

impl WordFormat {
    /// Returns the fastest format for a GEMM of levels, if any beats floats.
    pub fn for_levels() -> Option<Self> {
        if features().has_int8 {
            Some(Self::Int8)
        } else {
            has_int16().then_some(Self::Int16)
        }
    }

    /// Returns whether the sums are integers.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int16)
    }

    /// Returns how many elements a word holds.
    pub fn per_word(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Int16 | Self::Rounded | Self::Bf16 => 2,
            Self::Int8 => 4,
        }
    }
}

/// What a multiplication does with the sums that are already there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SumMode {
    /// Adds to them.
    Add,
    /// Replaces them, as for the first chunk of the depth.
    Overwrite,
}

/// An operand as a matrix of words. The right one has its columns adjacent, and room for whole
/// vectors.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub data: &'a [u8],
    /// The rows of the left operand, or the columns of the right.
    pub free: usize,
    /// The depth, in words.
    pub depth: usize,
    /// The bytes from one row or column to the next.
    pub free_stride: usize,
    /// The bytes from one word of depth to the next.
    pub depth_stride: usize,
    /// For [`WordFormat::Rounded`], the scale of each row or column, up to a whole vector.
    pub scales: &'a [f32],
}

impl Words<'_> {
    /// Returns whether the operand is not empty, and its data holds so many rows or columns.
    fn reaches(&self, free: usize) -> bool {
        self.free > 0
            && self.depth > 0
            && (free - 1) * self.free_stride + (self.depth - 1) * self.depth_stride + 4
                <= self.data.len()
    }
}

/// The arguments of one multiplication. Only [`multiply_prefetching`] makes one, after checking
/// their sizes.
struct TileJob<'a> {
    left: &'a Words<'a>,
    right: &'a Words<'a>,
    sums: *mut f32,
    /// The distance between the rows of the sums.
    pitch: usize,
    /// Whether the sums start from zero.
    overwrites: bool,
    prefetcher: Prefetcher,
}

/// Multiplies two operands into `sums`, whose rows are `pitch` apart and which has room for whole
/// tiles.
pub fn multiply(
    format: WordFormat,
    left: &Words,
    right: &Words,
    sums: &mut [f32],
    pitch: usize,
    mode: SumMode,
) {
    multiply_prefetching(
        format,
        left,
        right,
        sums,
        pitch,
        mode,
        Prefetcher::default(),
    );
}

/// Does [`multiply`], and runs the prefetcher along with it.
pub fn multiply_prefetching(
    format: WordFormat,
    left: &Words,
    right: &Words,
    sums: &mut [f32],
    pitch: usize,
    mode: SumMode,
    prefetcher: Prefetcher,
) {
    let columns = right.free.next_multiple_of(lanes());
    assert!(left.depth == right.depth && right.free_stride == 4);
    assert!(
        left.reaches(left.free) && right.reaches(columns),
        "a GEMM's operand reaches past its data"
    );
    assert!(columns <= pitch && left.free.next_multiple_of(TILE_ROWS) * pitch <= sums.len());
    assert!(
        format != WordFormat::Rounded
            || left.free <= left.scales.len() && columns <= right.scales.len()
    );
    let prefetcher =
        prefetcher.spread_over(left.free.div_ceil(TILE_ROWS) * columns.div_ceil(tile_columns()));
    let overwrites = mode == SumMode::Overwrite;
    let call = TileJob {
        left,
        right,
        sums: sums.as_mut_ptr(),
        pitch,
        overwrites,
        prefetcher,
    };
    match format {
        WordFormat::Float => multiply_floats(&call),
        #[cfg(target_arch = "x86_64")]
        _ => x86::multiply(format, &call),
        #[cfg(not(target_arch = "x86_64"))]
        _ => unreachable!("this processor has no instructions for {format:?}"),
    }
}

/// The instruction at the heart of a tile, for one format.
trait MultiplyAdd<V> {
    /// Whether the integer sums of each call are scaled, and added up as floats.
    const IS_SCALED: bool = false;

    /// Adds to each lane of `sum` the dot product of the two words in that lane.
    fn apply(left: V, right: V, sum: V) -> V;
}

/// An integer multiply-add whose sums are scaled.
#[cfg(target_arch = "x86_64")]
struct Scaled<M>(M);

#[cfg(target_arch = "x86_64")]
impl<V: Vector, M: MultiplyAdd<V>> MultiplyAdd<V> for Scaled<M> {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn apply(left: V, right: V, sum: V) -> V {
        M::apply(left, right, sum)
    }
}

/// The multiply-add of float32.
struct FloatDot;

impl<V: Vector> MultiplyAdd<V> for FloatDot {
    #[inline(always)]
    fn apply(left: V, right: V, sum: V) -> V {
        left.multiply_add(right, sum)
    }
}

multiversion! {
    fn multiply_floats<V>(call: &TileJob) {
        panels::<V, FloatDot>(call);
    }
}

/// Runs a multiplication panel by panel. A panel is a column of tiles, up to four vectors wide.
#[inline(always)]
fn panels<V: Vector, M: MultiplyAdd<V>>(call: &TileJob) {
    let mut column = 0;
    let mut prefetcher = call.prefetcher;
    while column < call.right.free {
        let remaining = (call.right.free - column).div_ceil(V::LANES);
        // A panel of one vector waits for its loads, so five are three and two.
        let vectors = if remaining == V::TILE_VECTORS + 1 && remaining > 3 {
            remaining - 2
        } else {
            remaining.min(V::TILE_VECTORS)
        };
        match vectors {
            1 => panel::<V, M, 1>(call, column, &mut prefetcher),
            2 => panel::<V, M, 2>(call, column, &mut prefetcher),
            3 => panel::<V, M, 3>(call, column, &mut prefetcher),
            _ => panel::<V, M, 4>(call, column, &mut prefetcher),
        }
        column += vectors * V::LANES;
    }
}

/// Computes the tiles of `WIDTH` vectors that start at `column`, from the top down.
#[inline(always)]
fn panel<V: Vector, M: MultiplyAdd<V>, const WIDTH: usize>(
    call: &TileJob,
    column: usize,
    prefetcher: &mut Prefetcher,
) {
    let TileJob {
        left,
        right,
        pitch,
        overwrites,
        ..
    } = *call;
    // SAFETY: `multiply_prefetching` has checked the last word and scale of each operand, and the
    // last tile of the sums.
    unsafe {
        for first in (0..left.free).step_by(TILE_ROWS) {
            let sums = call.sums.add(first * pitch + column);
            let mut tile = [[V::zero(); WIDTH]; TILE_ROWS];
            let mut rows = [left.data.as_ptr(); TILE_ROWS];
            for row in 0..TILE_ROWS {
                // A short last tile repeats its last row.
                rows[row] = rows[row].add((first + row).min(left.free - 1) * left.free_stride);
                if !overwrites && !M::IS_SCALED {
                    for (index, vector) in tile[row].iter_mut().enumerate() {
                        *vector = V::read(sums.add(row * pitch + index * V::LANES), V::LANES);
                    }
                }
            }
            prefetcher.fetch_share();
            let mut offset = 0;
            let mut line = right.data.as_ptr().add(4 * column);
            for _ in 0..left.depth {
                let mut vectors = [V::zero(); WIDTH];
                for (index, vector) in vectors.iter_mut().enumerate() {
                    *vector = V::read(line.cast::<f32>().add(index * V::LANES), V::LANES);
                }
                for row in 0..TILE_ROWS {
                    let word = V::splat(rows[row].add(offset).cast::<f32>().read_unaligned());
                    for vector in 0..WIDTH {
                        tile[row][vector] = M::apply(word, vectors[vector], tile[row][vector]);
                    }
                }
                offset += left.depth_stride;
                line = line.wrapping_add(right.depth_stride);
            }
            for (row, vectors) in tile.into_iter().enumerate() {
                for (index, mut vector) in vectors.into_iter().enumerate() {
                    let sum = sums.add(row * pitch + index * V::LANES);
                    if M::IS_SCALED {
                        let of_row = left.scales.as_ptr().add((first + row).min(left.free - 1));
                        let of_columns = right.scales.as_ptr().add(column + index * V::LANES);
                        let earlier = if overwrites {
                            V::zero()
                        } else {
                            V::read(sum, V::LANES)
                        };
                        vector = (vector.integers_to_floats().multiply(V::splat(*of_row)))
                            .multiply_add(V::read(of_columns, V::LANES), earlier);
                    }
                    vector.write(sum, V::LANES);
                }
            }
        }
    }
}
