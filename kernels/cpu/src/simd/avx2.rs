//! Vectors of eight lanes, with AVX2 and FMA.
//!
//! `multiversion!` computes with this type only where the processor has these instructions. That is
//! what the comments below mean by "the processor has AVX2".

use std::arch::x86_64::*;

use super::{MAX_LANES, Vector};

/// A 256-bit register of floats.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Avx2(pub __m256);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    type Mask = __m256;

    #[inline(always)]
    unsafe fn read(source: *const f32, count: usize) -> Self {
        // SAFETY: the processor has AVX2. The caller vouches for `count` floats, and no others are
        // read.
        unsafe {
            Self(if count == Self::LANES {
                _mm256_loadu_ps(source)
            } else {
                _mm256_maskload_ps(source, first_lanes(count))
            })
        }
    }

    #[inline(always)]
    unsafe fn write(self, destination: *mut f32, count: usize) {
        // SAFETY: the processor has AVX2. The caller vouches for `count` floats, and no others are
        // written.
        unsafe {
            if count == Self::LANES {
                _mm256_storeu_ps(destination, self.0)
            } else {
                _mm256_maskstore_ps(destination, first_lanes(count), self.0)
            }
        }
    }

    #[inline(always)]
    unsafe fn read_bytes(source: *const u8, count: usize) -> Self {
        // SAFETY: the processor has AVX2. The caller vouches for `count` bytes, and no others are
        // read.
        unsafe {
            let bytes = match count {
                Self::LANES => source.cast::<i64>().read_unaligned(),
                _ => (0..count).fold(0, |bytes, at| {
                    bytes | i64::from(*source.add(at)) << (8 * at)
                }),
            };
            Self(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(
                bytes,
            ))))
        }
    }

    #[inline(always)]
    fn to_bits(self) -> u32 {
        // SAFETY: the processor has AVX2.
        unsafe {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(self.0, _mm256_setzero_ps())) as u32
        }
    }

    #[inline(always)]
    fn from_bits(bits: u32) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe {
            let shifted = _mm256_srlv_epi32(
                _mm256_set1_epi32(bits as i32),
                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
            );
            Self(_mm256_cvtepi32_ps(_mm256_and_si256(
                shifted,
                _mm256_set1_epi32(1),
            )))
        }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_set1_ps(value)) }
    }

    #[inline(always)]
    fn integers_to_floats(self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_cvtepi32_ps(_mm256_castps_si256(self.0))) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_add_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn subtract(self, other: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_sub_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_mul_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn multiply_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
    }

    #[inline(always)]
    fn max_magnitude(self, other: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe {
            let other = _mm256_and_si256(_mm256_castps_si256(other.0), _mm256_set1_epi32(i32::MAX));
            Self(_mm256_castsi256_ps(_mm256_max_epi32(
                _mm256_castps_si256(self.0),
                other,
            )))
        }
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self::Mask {
        // SAFETY: the processor has AVX2.
        unsafe { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
    }

    #[inline(always)]
    fn exceeds(self, other: Self) -> Self::Mask {
        // SAFETY: the processor has AVX2.
        unsafe {
            _mm256_and_ps(
                other.equals(other),
                _mm256_cmp_ps::<_CMP_NLE_UQ>(self.0, other.0),
            )
        }
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_set: Self, if_clear: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { Self(_mm256_blendv_ps(if_clear.0, if_set.0, mask)) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: the processor has AVX2.
        unsafe {
            let four = _mm_add_ps(
                _mm256_castps256_ps128(self.0),
                _mm256_extractf128_ps::<1>(self.0),
            );
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn transpose(block: &mut [Self; MAX_LANES]) {
        // SAFETY: the processor has AVX2.
        unsafe {
            // Transpose each 4x4 square within its 128 bits, then move the squares.
            for square in 0..2 {
                let rows = &mut block[square * 4..][..4];
                let low = [
                    _mm256_unpacklo_ps(rows[0].0, rows[1].0),
                    _mm256_unpacklo_ps(rows[2].0, rows[3].0),
                ];
                let high = [
                    _mm256_unpackhi_ps(rows[0].0, rows[1].0),
                    _mm256_unpackhi_ps(rows[2].0, rows[3].0),
                ];
                rows[0].0 = _mm256_shuffle_ps::<0x44>(low[0], low[1]);
                rows[1].0 = _mm256_shuffle_ps::<0xee>(low[0], low[1]);
                rows[2].0 = _mm256_shuffle_ps::<0x44>(high[0], high[1]);
                rows[3].0 = _mm256_shuffle_ps::<0xee>(high[0], high[1]);
            }
            for row in 0..4 {
                let top = block[row].0;
                let bottom = block[row + 4].0;
                block[row].0 = _mm256_permute2f128_ps::<0x20>(top, bottom);
                block[row + 4].0 = _mm256_permute2f128_ps::<0x31>(top, bottom);
            }
        }
    }
}

/// Returns the mask that has the first `count` lanes on.
#[inline]
#[target_feature(enable = "avx2")]
fn first_lanes(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(
        _mm256_set1_epi32(count as i32),
        _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
    )
}
