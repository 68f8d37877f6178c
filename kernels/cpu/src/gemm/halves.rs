//! Narrows floats to bfloat16 or to 16-bit integers, two to a word.

use super::tiles::WordFormat;
use crate::simd::{MAX_LANES, has_bf16, multiversion};

/// The layout of the lines that are narrowed, and of the words that they become.
#[derive(Clone, Copy)]
pub struct Pairing {
    /// The number of lines.
    pub count: usize,
    /// The elements in each line.
    pub length: usize,
    /// The distance between lines, in floats.
    pub line_pitch: usize,
    /// The distance between lines of words.
    pub pitch: usize,
    /// Whether the lines run along the depth. A word then holds neighbours within a line, and
    /// otherwise one element of each of two lines.
    pub is_along_depth: bool,
}

/// Narrows lines of floats to words of the format. An element that has no partner gets a 0.
///
/// Both buffers have room for a vector more than the length, and `lines` for a line more.
pub fn pair_up(format: WordFormat, pairing: Pairing, lines: &mut [f32], words: &mut [f32]) {
    let Pairing {
        count,
        length,
        line_pitch,
        ..
    } = pairing;
    if pairing.is_along_depth {
        for line in lines.chunks_exact_mut(line_pitch).take(count) {
            line[length] = 0.0;
        }
    } else {
        lines[count * line_pitch..count.next_multiple_of(2) * line_pitch].fill(0.0);
    }
    if format != WordFormat::Bf16 {
        return pair_integers(pairing, lines, bytemuck::cast_slice_mut(words));
    }
    assert!(has_bf16());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the processor has AVX-512 with bfloat16, as the assertion shows.
    unsafe {
        x86::pair_bf16(pairing, lines, words);
    }
}

multiversion! {
    /// Rounds numbers within ±32,767 to pairs of 16-bit integers.
    fn pair_integers<V>(pairing: Pairing, lines: &[f32], words: &mut [u32]) {
        /// Adding it rounds a small number, and leaves that in the low bits as its two's complement.
        const TO_LOW_BITS: f32 = 12_582_912.0;
        let Pairing {
            count,
            length,
            line_pitch,
            pitch,
            is_along_depth,
        } = pairing;
        if is_along_depth {
            for (line, words) in lines
                .chunks_exact(line_pitch)
                .zip(words.chunks_exact_mut(pitch))
                .take(count)
            {
                let halves: &mut [u16] = bytemuck::cast_slice_mut(words);
                for (half, number) in halves[..length.next_multiple_of(2)].iter_mut().zip(line) {
                    *half = (number + TO_LOW_BITS).to_bits() as u16;
                }
            }
            return;
        }
        for (two, words) in lines
            .chunks_exact(2 * line_pitch)
            .zip(words.chunks_exact_mut(pitch))
            .take(count.div_ceil(2))
        {
            for ((word, low), high) in words[..length.next_multiple_of(MAX_LANES)]
                .iter_mut()
                .zip(two)
                .zip(&two[line_pitch..])
            {
                *word =
                    (low + TO_LOW_BITS).to_bits() & 0xffff | (high + TO_LOW_BITS).to_bits() << 16;
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Pairing;
    use crate::simd::Vector;
    use crate::simd::avx512::Avx512;

    /// Rounds floats to pairs of bfloat16.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub fn pair_bf16(pairing: Pairing, lines: &[f32], words: &mut [f32]) {
        let Pairing {
            count,
            length,
            line_pitch,
            pitch,
            is_along_depth,
        } = pairing;
        let round = |low: &[f32], high: &[f32]| {
            let halves =
                _mm512_cvtne2ps_pbh(Avx512::load(&high[..16]).0, Avx512::load(&low[..16]).0);
            // SAFETY: both are 512 plain bits.
            unsafe { std::mem::transmute::<__m512bh, __m512i>(halves) }
        };
        let store =
            |bits, words: &mut [f32]| Avx512(_mm512_castsi512_ps(bits)).store(&mut words[..16]);
        if is_along_depth {
            for (line, words) in lines
                .chunks_exact(line_pitch)
                .zip(words.chunks_exact_mut(pitch))
                .take(count)
            {
                for at in (0..length).step_by(32) {
                    store(round(&line[at..], &line[at + 16..]), &mut words[at / 2..]);
                }
            }
            return;
        }
        // This permutation interleaves the 16 numbers of one line with those of the other.
        let order: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * 16) as u16);
        // SAFETY: both are 512 plain bits.
        let order = unsafe { std::mem::transmute::<[u16; 32], __m512i>(order) };
        for (two, words) in lines
            .chunks_exact(2 * line_pitch)
            .zip(words.chunks_exact_mut(pitch))
            .take(count.div_ceil(2))
        {
            for at in (0..length).step_by(16) {
                store(
                    _mm512_permutexvar_epi16(order, round(&two[at..], &two[line_pitch + at..])),
                    &mut words[at..],
                );
            }
        }
    }
}
