//! Narrows floats to bfloat16 or to 16-bit integers, two to a word.

use super::Format;
use crate::simd::{MAX_LANES, multiversion};

/// A word holds neighbours within a line if the lines run along the depth, and else one element of each of two lines.
/// A missing partner is 0. Both sides have room for a vector more than `length`, and `lines` for a line more.
pub fn pair_up(
    format: Format,
    lines: &mut [f32],
    line_pitch: usize,
    [count, length]: [usize; 2],
    is_along_depth: bool,
    words: &mut [f32],
    pitch: usize,
) {
    match is_along_depth {
        true => lines.chunks_exact_mut(line_pitch).take(count).for_each(|line| line[length] = 0.0),
        false => lines[count * line_pitch..count.next_multiple_of(2) * line_pitch].fill(0.0),
    }
    if format == Format::Int16 {
        return pair_integers(
            lines,
            line_pitch,
            [count, length],
            is_along_depth,
            bytemuck::cast_slice_mut(words),
            pitch,
        );
    }
    assert!(crate::has_bf16());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: just checked.
    unsafe {
        x86::pair_up(lines, line_pitch, [count, length], is_along_depth, words, pitch);
    }
}

multiversion! {
    fn pair_integers<V>(lines: &[f32], line_pitch: usize, sizes: [usize; 2], is_along_depth: bool, words: &mut [u32], pitch: usize) {
        /// Adding it leaves a small whole number in the low bits, as its two's complement.
        const TO_LOW_BITS: f32 = 12_582_912.0;
        let (count, length) = (sizes[0], sizes[1]);
        if is_along_depth {
            for (line, words) in lines.chunks_exact(line_pitch).zip(words.chunks_exact_mut(pitch)).take(count) {
                let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
                for (half, number) in halves[..length.next_multiple_of(2)].iter_mut().zip(line) {
                    *half = (number + TO_LOW_BITS).to_bits() as u16;
                }
            }
            return;
        }
        for (two, words) in lines.chunks_exact(2 * line_pitch).zip(words.chunks_exact_mut(pitch)).take(count.div_ceil(2)) {
            for ((word, low), high) in words[..length.next_multiple_of(MAX_LANES)].iter_mut().zip(two).zip(&two[line_pitch..]) {
                *word = (low + TO_LOW_BITS).to_bits() & 0xffff | (high + TO_LOW_BITS).to_bits() << 16;
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use crate::simd::Vector;
    use crate::simd::avx512::Avx512;

    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn pair_up(
        lines: &[f32],
        line_pitch: usize,
        [count, length]: [usize; 2],
        is_along_depth: bool,
        words: &mut [f32],
        pitch: usize,
    ) {
        let round = |low: &[f32], high: &[f32]| {
            let halves = _mm512_cvtne2ps_pbh(Avx512::load(&high[..16]).0, Avx512::load(&low[..16]).0);
            // SAFETY: both are 512 plain bits.
            unsafe { std::mem::transmute::<__m512bh, __m512i>(halves) }
        };
        let store = |bits, words: &mut [f32]| Avx512(_mm512_castsi512_ps(bits)).store(&mut words[..16]);
        if is_along_depth {
            for (line, words) in lines.chunks_exact(line_pitch).zip(words.chunks_exact_mut(pitch)).take(count) {
                for at in (0..length).step_by(32) {
                    store(round(&line[at..], &line[at + 16..]), &mut words[at / 2..]);
                }
            }
            return;
        }
        let order: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * 16) as u16);
        // SAFETY: as above.
        let order = unsafe { std::mem::transmute::<[u16; 32], __m512i>(order) };
        for (two, words) in
            lines.chunks_exact(2 * line_pitch).zip(words.chunks_exact_mut(pitch)).take(count.div_ceil(2))
        {
            for at in (0..length).step_by(16) {
                store(_mm512_permutexvar_epi16(order, round(&two[at..], &two[line_pitch + at..])), &mut words[at..]);
            }
        }
    }
}
