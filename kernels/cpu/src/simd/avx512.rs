//! Vectors of sixteen lanes, with AVX-512 as every CPU since Skylake has it.
//!
//! `multiversion!` computes with this type only where the processor has these instructions. That is
//! what the comments below mean by "the processor has AVX-512".

use std::arch::x86_64::*;

use super::{MAX_LANES, Vector};

/// A 512-bit register of floats.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Avx512(pub __m512);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn read(source: *const f32, count: usize) -> Self {
        // SAFETY: the processor has AVX-512. The caller vouches for `count` floats, and no others
        // are read.
        unsafe { Self(_mm512_maskz_loadu_ps(first_lanes(count), source)) }
    }

    #[inline(always)]
    unsafe fn write(self, destination: *mut f32, count: usize) {
        // SAFETY: the processor has AVX-512. The caller vouches for `count` floats, and no others
        // are written.
        unsafe { _mm512_mask_storeu_ps(destination, first_lanes(count), self.0) }
    }

    #[inline(always)]
    unsafe fn read_bytes(source: *const u8, count: usize) -> Self {
        // SAFETY: the processor has AVX-512. The caller vouches for `count` bytes, and no others
        // are read.
        unsafe {
            Self(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(
                _mm_maskz_loadu_epi8(first_lanes(count), source.cast()),
            )))
        }
    }

    #[inline(always)]
    unsafe fn copy_bytes(source: *const u8, destination: *mut u8, count: usize) {
        let mut done = 0;
        while done < count {
            let mask = u64::MAX >> 64_usize.saturating_sub(count - done);
            // SAFETY: the processor has AVX-512. The caller vouches for `count` bytes to read,
            // which the mask keeps to, and for 64 more to write.
            unsafe {
                _mm512_storeu_epi8(
                    destination.add(done).cast(),
                    _mm512_maskz_loadu_epi8(mask, source.add(done).cast()),
                )
            };
            done += 64;
        }
    }

    #[inline(always)]
    fn to_bits(self) -> u32 {
        // SAFETY: the processor has AVX-512.
        unsafe { _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(self.0, _mm512_setzero_ps()).into() }
    }

    #[inline(always)]
    fn from_bits(bits: u32) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_maskz_mov_ps(bits as __mmask16, _mm512_set1_ps(1.0))) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    fn integers_to_floats(self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_cvtepi32_ps(_mm512_castps_si512(self.0))) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_add_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn subtract(self, other: Self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_sub_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_mul_ps(self.0, other.0)) }
    }

    #[inline(always)]
    fn multiply_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
    }

    #[inline(always)]
    fn max_magnitude(self, other: Self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe {
            let other = _mm512_castps_si512(_mm512_abs_ps(other.0));
            Self(_mm512_castsi512_ps(_mm512_max_epi32(
                _mm512_castps_si512(self.0),
                other,
            )))
        }
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self::Mask {
        // SAFETY: the processor has AVX-512.
        unsafe { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
    }

    #[inline(always)]
    fn exceeds(self, other: Self) -> Self::Mask {
        // SAFETY: the processor has AVX-512.
        unsafe { _mm512_mask_cmp_ps_mask::<_CMP_NLE_UQ>(other.equals(other), self.0, other.0) }
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_set: Self, if_clear: Self) -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { Self(_mm512_mask_blend_ps(mask, if_clear.0, if_set.0)) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: the processor has AVX-512.
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn transpose(block: &mut [Self; MAX_LANES]) {
        // SAFETY: the processor has AVX-512.
        unsafe {
            // Transpose each 4x4 square within its 128 bits, then move the squares.
            for square in 0..4 {
                let rows = &mut block[square * 4..][..4];
                let low = [
                    _mm512_unpacklo_ps(rows[0].0, rows[1].0),
                    _mm512_unpacklo_ps(rows[2].0, rows[3].0),
                ];
                let high = [
                    _mm512_unpackhi_ps(rows[0].0, rows[1].0),
                    _mm512_unpackhi_ps(rows[2].0, rows[3].0),
                ];
                rows[0].0 = _mm512_shuffle_ps::<0x44>(low[0], low[1]);
                rows[1].0 = _mm512_shuffle_ps::<0xee>(low[0], low[1]);
                rows[2].0 = _mm512_shuffle_ps::<0x44>(high[0], high[1]);
                rows[3].0 = _mm512_shuffle_ps::<0xee>(high[0], high[1]);
            }
            for row in 0..4 {
                let a = block[row].0;
                let b = block[row + 4].0;
                let c = block[row + 8].0;
                let d = block[row + 12].0;
                let even = [
                    _mm512_shuffle_f32x4::<0x88>(a, b),
                    _mm512_shuffle_f32x4::<0x88>(c, d),
                ];
                let odd = [
                    _mm512_shuffle_f32x4::<0xdd>(a, b),
                    _mm512_shuffle_f32x4::<0xdd>(c, d),
                ];
                block[row].0 = _mm512_shuffle_f32x4::<0x88>(even[0], even[1]);
                block[row + 4].0 = _mm512_shuffle_f32x4::<0x88>(odd[0], odd[1]);
                block[row + 8].0 = _mm512_shuffle_f32x4::<0xdd>(even[0], even[1]);
                block[row + 12].0 = _mm512_shuffle_f32x4::<0xdd>(odd[0], odd[1]);
            }
        }
    }
}

/// Returns the mask that has the first `count` lanes on.
#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}
