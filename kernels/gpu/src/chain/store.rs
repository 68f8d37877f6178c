//! How a chain stores its results.
//!
//! A thread with less than a word to store shares that word with others. CUDA stores single bytes.
//! WGSL has none, so there a thread clears and sets its own bits atomically.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::functions::Value;
use crate::gpu::buffer;
use crate::instructions::memory::store_words;
use crate::instructions::{
    Instructions, WHOLE_NUMBER_BASE, WHOLE_NUMBER_BITS, pack_bf16, shuffle_xor,
};
use crate::status::ask_for_floats;
use crate::view::Storage;

/// The buffer of one write. Exactly one of the lists holds it, as the type that its stores need.
#[derive(CubeType, CubeLaunch)]
pub struct Output {
    words: Sequence<Box<[u32]>>,
    bytes: Sequence<Box<[u8]>>,
    shared_words: Sequence<Box<[Atomic<u32>]>>,
}

/// A buffer as a kernel's argument, for threads that store so many bits at a time.
pub fn output(handle: &Handle, bits: usize, instructions: Instructions) -> OutputLaunch {
    let list = |holds_it: bool| holds_it.then(|| buffer(handle)).into_iter();
    let takes_bytes = (8..32).contains(&bits) && instructions == Instructions::Cuda;
    OutputLaunch::new(
        list(bits >= 32).collect(),
        list(takes_bytes).collect(),
        list(bits < 32 && !takes_bytes).collect(),
    )
}

#[cube]
impl Output {
    /// Stores one float.
    pub fn store_float(&mut self, at: usize, value: f32) {
        self.words.index_mut(0usize)[at] = u32::reinterpret(value);
    }

    /// Stores the values of adjacent elements from `at` on, if they exist.
    pub fn store(
        &mut self,
        at: usize,
        exists: bool,
        values: &Sequence<Value>,
        status: &mut [Atomic<u32>],
        #[comptime] storage: Storage,
        #[comptime] instructions: Instructions,
    ) {
        let width = comptime!(values.len());
        if exists {
            if comptime!(storage == Storage::Int) {
                #[unroll]
                for lane in 0..width {
                    store_at(
                        self.words.index_mut(0usize),
                        at + lane,
                        values[lane],
                        storage,
                    );
                }
            } else {
                let words = encode(values, status, storage, instructions);
                let bits = comptime!(storage.bits());
                if comptime!(width * bits >= 32) {
                    let first = at / comptime!(32 / bits);
                    store_words(self.words.index_mut(0usize), first, &words, instructions);
                } else {
                    self.store_part(at, words[0usize], bits, comptime!(width * bits));
                }
            }
        }
    }

    /// Stores four bits of a mask, which two neighbouring threads join into a byte. All threads of
    /// the cube must call it.
    pub fn store_in_pairs(
        &mut self,
        at: usize,
        exists: bool,
        values: &Sequence<Value>,
        #[comptime] instructions: Instructions,
    ) {
        let own = bits_of(values);
        let next = shuffle_xor(own, 1u32, instructions);
        if exists && UNIT_POS & 1 == 0 {
            self.store_part(at, own | next << 4, 1usize, 8usize);
        }
    }

    /// Stores `count` bits, from the element at `at` on. Each element has `bits` of them.
    fn store_part(
        &mut self,
        at: usize,
        part: u32,
        #[comptime] bits: usize,
        #[comptime] count: usize,
    ) {
        if comptime!(self.bytes.len() == 1) {
            let first = at / comptime!(count / bits) * comptime!(count / 8);
            #[unroll]
            for byte in 0..comptime!(count / 8) {
                self.bytes.index_mut(0usize)[first + byte] =
                    u8::cast_from(part >> comptime!(8 * byte as u32));
            }
        } else {
            let per_word = comptime!(32 / bits);
            let shift = (at % per_word * bits) as u32;
            let mask = comptime!((1u32 << count) - 1).runtime();
            let word = &self.shared_words[0usize][at / per_word];
            word.fetch_and(!(mask << shift));
            word.fetch_or((part & mask) << shift);
        }
    }
}

/// The words that hold these values. A level that no byte holds, such as NaN, asks for floats.
#[cube]
fn encode(
    values: &Sequence<Value>,
    status: &mut [Atomic<u32>],
    #[comptime] storage: Storage,
    #[comptime] instructions: Instructions,
) -> Sequence<u32> {
    let width = comptime!(values.len());
    let mut words = Sequence::<u32>::new();
    if comptime!(storage == Storage::Bit) {
        words.push(bits_of(values));
    } else if comptime!(storage == Storage::Level) {
        let mut word = 0u32;
        let mut all = 0u32;
        #[unroll]
        for lane in 0..width {
            let byte = u32::reinterpret(values[lane].float + WHOLE_NUMBER_BASE) ^ WHOLE_NUMBER_BITS;
            word |= byte << comptime!(8 * lane as u32);
            all |= byte;
        }
        if all > 255 {
            ask_for_floats(status);
        }
        words.push(word);
    } else if comptime!(storage == Storage::Bf16) {
        #[unroll]
        for pair in 0..comptime!(width.div_ceil(2)) {
            let low = values[comptime!(2 * pair)].float;
            let high = values[comptime!((2 * pair + 1) % width)].float;
            words.push(pack_bf16(low, high, instructions));
        }
    } else {
        #[unroll]
        for lane in 0..width {
            words.push(word_of(values[lane], storage));
        }
    }
    words
}

/// One bit for each boolean, from the lowest on.
#[cube]
fn bits_of(values: &Sequence<Value>) -> u32 {
    let mut bits = 0u32;
    #[unroll]
    for lane in 0..values.len() {
        bits |= u32::cast_from(values[lane].float != 0.0) << comptime!(lane as u32);
    }
    bits
}

/// The word for a float or a flag.
#[cube]
fn word_of(value: Value, #[comptime] storage: Storage) -> u32 {
    if comptime!(storage == Storage::Flag) {
        u32::cast_from(value.float != 0.0)
    } else {
        u32::reinterpret(value.float)
    }
}

/// Stores an element that fills whole words at a position of a buffer.
#[cube]
pub fn store_at(words: &mut [u32], at: usize, value: Value, #[comptime] storage: Storage) {
    if comptime!(storage == Storage::Int) {
        words[2 * at] = u32::cast_from(value.int);
        words[2 * at + 1] = u32::cast_from(value.int >> 32);
    } else {
        words[at] = word_of(value, storage);
    }
}
