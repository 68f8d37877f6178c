//! The innermost loops: a tile of sums in registers, with one word of the left broadcast against vectors of the right.

use super::Upcoming;
use crate::simd::{Features, InstructionSet, Vector, features, multiversion, widths};

pub const TILE_ROWS: usize = 6;

/// What a word holds. Sums are floats or 32-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Float,
    /// Unsigned on the left, and signed on the right.
    Int8,
    /// Levels less their zeros.
    Int16,
    Bf16,
}

impl Format {
    /// The fastest for a product of levels, if any beats floats.
    pub fn for_levels() -> Option<Self> {
        match features() {
            Features { has_int8: true, .. } => Some(Self::Int8),
            Features { set, .. } => (set != InstructionSet::Portable).then_some(Self::Int16),
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int16)
    }

    pub fn per_word(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Int16 | Self::Bf16 => 2,
            Self::Int8 => 4,
        }
    }
}

/// An operand as words. The right one has a `free_stride` of 1, and room for whole vectors.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    pub data: &'a [u8],
    /// Rows of the left operand, or columns of the right.
    pub free: usize,
    pub depth: usize,
    /// In bytes.
    pub free_stride: usize,
    pub depth_stride: usize,
}

impl Words<'_> {
    fn reaches(&self, free: usize) -> bool {
        self.free > 0
            && self.depth > 0
            && (free - 1) * self.free_stride + (self.depth - 1) * self.depth_stride + 4 <= self.data.len()
    }
}

struct Call<'a> {
    left: &'a Words<'a>,
    right: &'a Words<'a>,
    sums: *mut f32,
    pitch: usize,
    is_first: bool,
    upcoming: Upcoming,
}

/// Adds the product to the sums, or overwrites them if it `is_first`. They have room for whole tiles.
pub fn multiply(format: Format, left: &Words, right: &Words, sums: &mut [f32], pitch: usize, is_first: bool) {
    multiply_fetching(format, [left, right], sums, pitch, is_first, Upcoming::default());
}

pub fn multiply_fetching(
    format: Format,
    [left, right]: [&Words; 2],
    sums: &mut [f32],
    pitch: usize,
    is_first: bool,
    upcoming: Upcoming,
) {
    let (lanes, vectors) = widths();
    let columns = right.free.next_multiple_of(lanes);
    assert!(left.depth == right.depth && left.reaches(left.free) && right.reaches(columns) && right.free_stride == 4);
    assert!(columns <= pitch && left.free.next_multiple_of(TILE_ROWS) * pitch <= sums.len());
    let upcoming = upcoming.spread_over(left.free.div_ceil(TILE_ROWS) * columns.div_ceil(lanes * vectors));
    let call = Call { left, right, sums: sums.as_mut_ptr(), pitch, is_first, upcoming };
    match format {
        Format::Float => multiply_floats(&call),
        #[cfg(target_arch = "x86_64")]
        _ => x86::multiply(format, &call),
        #[cfg(not(target_arch = "x86_64"))]
        _ => unreachable!("this processor has no instructions for {format:?}"),
    }
}

trait MultiplyAdd<V> {
    fn apply(left: V, right: V, sum: V) -> V;
}

struct Floats;

impl<V: Vector> MultiplyAdd<V> for Floats {
    #[inline(always)]
    fn apply(left: V, right: V, sum: V) -> V {
        left.multiply_add(right, sum)
    }
}

multiversion! {
    fn multiply_floats<V>(call: &Call) {
        panels::<V, Floats>(call);
    }
}

#[inline(always)]
fn panels<V: Vector, M: MultiplyAdd<V>>(call: &Call) {
    let (mut column, upcoming) = (0, &mut { call.upcoming });
    while column < call.right.free {
        let left = (call.right.free - column).div_ceil(V::LANES);
        // A panel of one vector waits for its loads, so five are three and two.
        let vectors = if left == V::TILE_VECTORS + 1 && left > 3 { left - 2 } else { left.min(V::TILE_VECTORS) };
        match vectors {
            1 => panel::<V, M, 1>(call, column, upcoming),
            2 => panel::<V, M, 2>(call, column, upcoming),
            3 => panel::<V, M, 3>(call, column, upcoming),
            _ => panel::<V, M, 4>(call, column, upcoming),
        }
        column += vectors * V::LANES;
    }
}

#[inline(always)]
fn panel<V: Vector, M: MultiplyAdd<V>, const WIDTH: usize>(call: &Call, column: usize, upcoming: &mut Upcoming) {
    let Call { left, right, pitch, is_first, .. } = *call;
    // SAFETY: `multiply` has checked the last word of each operand, and the last tile of the sums.
    unsafe {
        for first in (0..left.free).step_by(TILE_ROWS) {
            let (sums, mut tile) = (call.sums.add(first * pitch + column), [[V::zero(); WIDTH]; TILE_ROWS]);
            let mut rows = [left.data.as_ptr(); TILE_ROWS];
            for row in 0..TILE_ROWS {
                // A short last tile repeats its last row.
                rows[row] = rows[row].add((first + row).min(left.free - 1) * left.free_stride);
                for (index, vector) in tile[row].iter_mut().enumerate().filter(|_| !is_first) {
                    *vector = V::read(sums.add(row * pitch + index * V::LANES), V::LANES);
                }
            }
            upcoming.fetch_share();
            let (mut offset, mut line) = (0, right.data.as_ptr().add(4 * column));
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
                (offset, line) = (offset + left.depth_stride, line.wrapping_add(right.depth_stride));
            }
            for (row, vectors) in tile.into_iter().enumerate() {
                for (index, vector) in vectors.into_iter().enumerate() {
                    vector.write(sums.add(row * pitch + index * V::LANES), V::LANES);
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Call, Format, MultiplyAdd, panels};
    use crate::simd::avx2::Avx2;
    use crate::simd::avx512::Avx512;
    use crate::simd::{InstructionSet, features};

    pub fn multiply(format: Format, call: &Call) {
        let features = features();
        // SAFETY: each arm checks for its instructions.
        match (format, features.set) {
            (Format::Int8, InstructionSet::Avx512) if features.has_int8 => unsafe { int8_wide(call) },
            (Format::Int8, InstructionSet::Avx2) if features.has_int8 => unsafe { int8_narrow(call) },
            (Format::Int16, InstructionSet::Avx512) => unsafe { int16_wide(call) },
            (Format::Int16, InstructionSet::Avx2) => unsafe { int16_narrow(call) },
            (Format::Bf16, InstructionSet::Avx512) if features.has_bf16 => unsafe { bf16(call) },
            _ => unreachable!("this processor has no instructions for {format:?}"),
        }
    }

    struct Bytes;
    struct Shorts;
    struct Halves;

    // SAFETY, for all of these: only the functions below name them.
    impl MultiplyAdd<Avx512> for Bytes {
        #[inline(always)]
        fn apply(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
            unsafe {
                let (sum, left, right) =
                    (_mm512_castps_si512(sum.0), _mm512_castps_si512(left.0), _mm512_castps_si512(right.0));
                Avx512(_mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, left, right)))
            }
        }
    }

    impl MultiplyAdd<Avx2> for Bytes {
        #[inline(always)]
        fn apply(left: Avx2, right: Avx2, sum: Avx2) -> Avx2 {
            unsafe {
                let (sum, left, right) =
                    (_mm256_castps_si256(sum.0), _mm256_castps_si256(left.0), _mm256_castps_si256(right.0));
                Avx2(_mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(sum, left, right)))
            }
        }
    }

    impl MultiplyAdd<Avx512> for Shorts {
        #[inline(always)]
        fn apply(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
            unsafe {
                let pairs = _mm512_madd_epi16(_mm512_castps_si512(left.0), _mm512_castps_si512(right.0));
                Avx512(_mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sum.0), pairs)))
            }
        }
    }

    impl MultiplyAdd<Avx2> for Shorts {
        #[inline(always)]
        fn apply(left: Avx2, right: Avx2, sum: Avx2) -> Avx2 {
            unsafe {
                let pairs = _mm256_madd_epi16(_mm256_castps_si256(left.0), _mm256_castps_si256(right.0));
                Avx2(_mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum.0), pairs)))
            }
        }
    }

    impl MultiplyAdd<Avx512> for Halves {
        #[inline(always)]
        fn apply(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
            unsafe {
                Avx512(_mm512_dpbf16_ps(
                    sum.0,
                    transmute::<__m512, __m512bh>(left.0),
                    transmute::<__m512, __m512bh>(right.0),
                ))
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512vnni")]
    fn int8_wide(call: &Call) {
        panels::<Avx512, Bytes>(call);
    }

    #[target_feature(enable = "avx2,avxvnni")]
    fn int8_narrow(call: &Call) {
        panels::<Avx2, Bytes>(call);
    }

    #[target_feature(enable = "avx512f,avx512bw")]
    fn int16_wide(call: &Call) {
        panels::<Avx512, Shorts>(call);
    }

    #[target_feature(enable = "avx2")]
    fn int16_narrow(call: &Call) {
        panels::<Avx2, Shorts>(call);
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    fn bf16(call: &Call) {
        panels::<Avx512, Halves>(call);
    }
}
