//! The CUDA instructions that our kernels need for their speed, each beside a plain form that any
//! device runs.

pub mod matrix;
pub mod memory;

use cubecl::intrinsic;
use cubecl::prelude::*;

use crate::float_bits::is_nan;
use crate::gpu::THREADS;

/// The number of threads that run in step, and use a tensor core together.
pub const WARP: usize = 32;
/// The bits of 2²³. A float of that size holds a whole number in its lowest bits.
pub const WHOLE_NUMBER_BITS: u32 = 0x4b00_0000;
/// That float.
pub const WHOLE_NUMBER_BASE: f32 = 8_388_608.0;

/// The instructions that kernels are built from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instructions {
    /// Only what every graphics API has.
    Portable,
    /// NVIDIA's.
    Cuda,
    /// The kernels are those for CUDA, but each of its instructions is imitated as PTX's manual
    /// defines it. That is very slow, and only for tests.
    StandIn,
}

/// A value as an operand of inline PTX, which would take a variable by its address.
#[cube]
#[allow(unused_variables, reason = "only the expansion has a body")]
pub fn in_register<T: CubePrimitive>(value: T) -> T {
    intrinsic!(|scope| value.read_value(scope).into())
}

/// Computes `a * b`, rounded by itself.
///
/// A compiler would merge a bare product with a following sum, and skip its rounding. That flips ties
/// in the next quantizer.
#[cube]
pub fn rounded_product(a: f32, b: f32, #[comptime] instructions: Instructions) -> f32 {
    if comptime!(instructions == Instructions::Cuda) {
        let product: f32;
        gpu_asm!(
            "mul.rn.f32 {product}, {a}, {b};",
            product = out(_) product, a = in(_) in_register::<f32>(a),
            b = in(_) in_register::<f32>(b), options(pure, nomem)
        );
        product
    } else {
        // Changing a NaN's bits hides the product from the compiler.
        f32::reinterpret(u32::reinterpret(a * b) | u32::cast_from(is_nan(a)))
    }
}

/// Picks four of the eight bytes of two words. Each hexadecimal digit of `selector` names one.
#[cube]
pub fn permute(
    low: u32,
    high: u32,
    #[comptime] selector: u32,
    #[comptime] instructions: Instructions,
) -> u32 {
    if comptime!(instructions == Instructions::Cuda) {
        let word: u32;
        gpu_asm!(
            "prmt.b32 {word}, {low}, {high}, {selector};",
            word = out(_) word, low = in(_) in_register::<u32>(low), high = in(_) in_register::<u32>(high), selector = const selector,
            options(pure, nomem)
        );
        word
    } else {
        let mut word = 0u32;
        #[unroll]
        for byte in 0..4u32 {
            let from = comptime!(selector >> (4 * byte) & 7);
            let source = if comptime!(from < 4) { low } else { high };
            word |= (source >> comptime!(8 * (from % 4)) & 0xff) << comptime!(8 * byte);
        }
        word
    }
}

/// One byte of a word, less `zero`, which is a whole number.
#[cube]
pub fn byte_less(
    word: u32,
    #[comptime] byte: usize,
    zero: f32,
    #[comptime] instructions: Instructions,
) -> f32 {
    if comptime!(instructions == Instructions::Portable) {
        f32::cast_from(word >> comptime!(8 * byte as u32) & 0xff) - zero
    } else {
        // NVIDIA's conversion from integers has an eighth of the rate of its additions.
        let selector = comptime!(0x7440 + byte as u32);
        let shifted = permute(word, WHOLE_NUMBER_BITS.runtime(), selector, instructions);
        f32::reinterpret(shifted) - (zero + WHOLE_NUMBER_BASE)
    }
}

/// Adds the four bytes of a word to `total`.
#[cube]
pub fn add_bytes(total: u32, word: u32, #[comptime] instructions: Instructions) -> u32 {
    if comptime!(instructions == Instructions::Cuda) {
        let sum: u32;
        gpu_asm!(
            "dp4a.u32.u32 {sum}, {word}, 0x01010101, {total};",
            sum = out(_) sum, word = in(_) in_register::<u32>(word), total = in(_) in_register::<u32>(total), options(pure, nomem)
        );
        sum
    } else {
        let pairs = (word & 0x00ff_00ff) + (word >> 8 & 0x00ff_00ff);
        total + (pairs & 0xffff) + (pairs >> 16)
    }
}

/// Rounds two floats to bfloat16, with ties to even, and packs them into a word.
#[cube]
pub fn pack_bf16(low: f32, high: f32, #[comptime] instructions: Instructions) -> u32 {
    if comptime!(instructions == Instructions::Cuda) {
        let word: u32;
        gpu_asm!(
            "cvt.rn.bf16x2.f32 {word}, {high}, {low};",
            word = out(_) word, high = in(_) in_register::<f32>(high), low = in(_) in_register::<f32>(low), options(pure, nomem)
        );
        word
    } else {
        bf16_bits(low) | bf16_bits(high) << 16
    }
}

#[cube]
fn bf16_bits(x: f32) -> u32 {
    let bits = u32::reinterpret(x);
    select(
        is_nan(x),
        0x7fffu32,
        (bits + 0x7fff + (bits >> 16 & 1)) >> 16,
    )
}

/// One of the two bfloat16 values in a word, the low one being 0.
#[cube]
pub fn unpack_bf16(word: u32, #[comptime] half: usize) -> f32 {
    if comptime!(half == 0) {
        f32::reinterpret(word << 16)
    } else {
        f32::reinterpret(word & 0xffff_0000u32)
    }
}

/// The value of the thread in this warp whose number differs from ours in the bits of `mask`. All
/// threads of the cube must call it.
#[cube]
pub fn shuffle_xor(
    value: u32,
    #[comptime] mask: u32,
    #[comptime] instructions: Instructions,
) -> u32 {
    if comptime!(instructions == Instructions::Cuda) {
        let other: u32;
        gpu_asm!(
            "shfl.sync.bfly.b32 {other}, {value}, {mask}, 31, 0xffffffff;",
            other = out(_) other, value = in(_) in_register::<u32>(value), mask = const mask, options(nomem)
        );
        other
    } else {
        let mut values = Shared::<[u32]>::new_slice(THREADS);
        sync_cube();
        values[UNIT_POS as usize] = value;
        sync_cube();
        values[(UNIT_POS ^ mask) as usize]
    }
}
