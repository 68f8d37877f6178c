//! The tiles' integer and bfloat16 instructions on x86-64.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{MultiplyAdd, Scaled, TileJob, WordFormat, panels};
use crate::simd::avx2::Avx2;
use crate::simd::avx512::Avx512;
use crate::simd::{InstructionSet, features};

/// Runs a multiplication in an integer format or bfloat16.
pub fn multiply(format: WordFormat, call: &TileJob) {
    let features = features();

    match (format, features.set) {
        // SAFETY: with AVX-512, `has_int8` means that the processor has AVX-512 VNNI.
        (WordFormat::Int8, InstructionSet::Avx512) if features.has_int8 => unsafe {
            int8_wide(call)
        },
        // SAFETY: with AVX2, `has_int8` means that the processor has AVX-VNNI.
        (WordFormat::Int8, InstructionSet::Avx2) if features.has_int8 => unsafe {
            int8_narrow(call)
        },
        // SAFETY: the processor has AVX-512, with its instructions for words.
        (WordFormat::Int16, InstructionSet::Avx512) => unsafe { int16_wide(call) },
        // SAFETY: the processor has AVX2.
        (WordFormat::Int16, InstructionSet::Avx2) => unsafe { int16_narrow(call) },
        // SAFETY: with AVX-512, `has_int8` means that the processor has AVX-512 VNNI.
        (WordFormat::Rounded, InstructionSet::Avx512) if features.has_int8 => unsafe {
            rounded_wide_vnni(call)
        },
        // SAFETY: with AVX2, `has_int8` means that the processor has AVX-VNNI.
        (WordFormat::Rounded, InstructionSet::Avx2) if features.has_int8 => unsafe {
            rounded_narrow_vnni(call)
        },
        // SAFETY: the processor has AVX-512, with its instructions for words.
        (WordFormat::Rounded, InstructionSet::Avx512) => unsafe { rounded_wide(call) },
        // SAFETY: the processor has AVX2.
        (WordFormat::Rounded, InstructionSet::Avx2) => unsafe { rounded_narrow(call) },
        // SAFETY: the processor has AVX-512 with bfloat16.
        (WordFormat::Bf16, InstructionSet::Avx512) if features.has_bf16 => unsafe { bf16(call) },
        _ => unreachable!("this processor has no instructions for {format:?}"),
    }
}

/// The dot product of four unsigned and four signed bytes.
struct Int8Dot;
/// The dot product of two pairs of 16-bit integers.
struct Int16Dot;
/// The same in one instruction of VNNI.
struct FusedInt16Dot;
/// The dot product of two pairs of bfloat16.
struct Bf16Dot;

impl MultiplyAdd<Avx512> for Int8Dot {
    #[inline(always)]
    fn apply(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: only `int8_wide` uses this, and it requires AVX-512 VNNI.
        unsafe {
            let sum = _mm512_castps_si512(sum.0);
            let left = _mm512_castps_si512(left.0);
            let right = _mm512_castps_si512(right.0);
            Avx512(_mm512_castsi512_ps(_mm512_dpbusd_epi32(sum, left, right)))
        }
    }
}

impl MultiplyAdd<Avx2> for Int8Dot {
    #[inline(always)]
    fn apply(left: Avx2, right: Avx2, sum: Avx2) -> Avx2 {
        // SAFETY: only `int8_narrow` uses this, and it requires AVX-VNNI.
        unsafe {
            let sum = _mm256_castps_si256(sum.0);
            let left = _mm256_castps_si256(left.0);
            let right = _mm256_castps_si256(right.0);
            Avx2(_mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(
                sum, left, right,
            )))
        }
    }
}

impl MultiplyAdd<Avx512> for Int16Dot {
    #[inline(always)]
    fn apply(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: only `int16_wide` and `rounded_wide` use this, and they require AVX-512.
        unsafe {
            let pairs =
                _mm512_madd_epi16(_mm512_castps_si512(left.0), _mm512_castps_si512(right.0));
            Avx512(_mm512_castsi512_ps(_mm512_add_epi32(
                _mm512_castps_si512(sum.0),
                pairs,
            )))
        }
    }
}

impl MultiplyAdd<Avx2> for Int16Dot {
    #[inline(always)]
    fn apply(left: Avx2, right: Avx2, sum: Avx2) -> Avx2 {
        // SAFETY: only `int16_narrow` and `rounded_narrow` use this, and they require AVX2.
        unsafe {
            let pairs =
                _mm256_madd_epi16(_mm256_castps_si256(left.0), _mm256_castps_si256(right.0));
            Avx2(_mm256_castsi256_ps(_mm256_add_epi32(
                _mm256_castps_si256(sum.0),
                pairs,
            )))
        }
    }
}

impl MultiplyAdd<Avx512> for FusedInt16Dot {
    #[inline(always)]
    fn apply(left: Avx512, right: Avx512, mut sum: Avx512) -> Avx512 {
        // SAFETY: only `rounded_wide_vnni` uses this, and it requires AVX-512 VNNI.
        unsafe {
            let left = _mm512_castps_si512(left.0);
            let right = _mm512_castps_si512(right.0);
            sum.0 =
                _mm512_castsi512_ps(_mm512_dpwssd_epi32(_mm512_castps_si512(sum.0), left, right));
        }
        sum
    }
}

impl MultiplyAdd<Avx2> for FusedInt16Dot {
    #[inline(always)]
    fn apply(left: Avx2, right: Avx2, mut sum: Avx2) -> Avx2 {
        // SAFETY: only `rounded_narrow_vnni` uses this, and it requires AVX-VNNI.
        unsafe {
            let left = _mm256_castps_si256(left.0);
            let right = _mm256_castps_si256(right.0);
            sum.0 = _mm256_castsi256_ps(_mm256_dpwssd_avx_epi32(
                _mm256_castps_si256(sum.0),
                left,
                right,
            ));
        }
        sum
    }
}

impl MultiplyAdd<Avx512> for Bf16Dot {
    #[inline(always)]
    fn apply(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: only `bf16` uses this, and it requires AVX-512 with bfloat16. Both transmutes are
        // between 512 plain bits.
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
fn int8_wide(call: &TileJob) {
    panels::<Avx512, Int8Dot>(call);
}

#[target_feature(enable = "avx2,avxvnni")]
fn int8_narrow(call: &TileJob) {
    panels::<Avx2, Int8Dot>(call);
}

#[target_feature(enable = "avx512f,avx512bw")]
fn int16_wide(call: &TileJob) {
    panels::<Avx512, Int16Dot>(call);
}

#[target_feature(enable = "avx2")]
fn int16_narrow(call: &TileJob) {
    panels::<Avx2, Int16Dot>(call);
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn rounded_wide_vnni(call: &TileJob) {
    panels::<Avx512, Scaled<FusedInt16Dot>>(call);
}

#[target_feature(enable = "avx2,fma,avxvnni")]
fn rounded_narrow_vnni(call: &TileJob) {
    panels::<Avx2, Scaled<FusedInt16Dot>>(call);
}

#[target_feature(enable = "avx512f,avx512bw")]
fn rounded_wide(call: &TileJob) {
    panels::<Avx512, Scaled<Int16Dot>>(call);
}

#[target_feature(enable = "avx2,fma")]
fn rounded_narrow(call: &TileJob) {
    panels::<Avx2, Scaled<Int16Dot>>(call);
}

#[target_feature(enable = "avx512f,avx512bf16")]
fn bf16(call: &TileJob) {
    panels::<Avx512, Bf16Dot>(call);
}
