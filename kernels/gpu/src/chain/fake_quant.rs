//! The arithmetic of FakeQuant, equal bit for bit to the CPU's.

use cubecl::prelude::*;
use qat_expr::chain::FloatFormat;

use crate::float_bits::{INFINITY, MAGNITUDE, is_nan};
use crate::instructions::Instructions;

/// The mantissa's bits in a float32.
const MANTISSA: u32 = 0x007f_ffff;
/// The leading 1 that a normal float32 does not store. These are also the bits of the smallest
/// normal number.
const HIDDEN_BIT: u32 = 0x0080_0000;
/// How close to a tie, relative to its size, a quotient is divided again: eight times the error
/// that a graphics API allows.
const NEAR: f32 = 2.5e-6;

/// Computes `x / scale`, as exactly as rounding it to a level needs.
///
/// For integer levels, a quick quotient serves unless it is near a tie. A graphics API's may be off by a
/// few bits. CUDA's is the product with a reciprocal that a thread's elements share, unless a scale's
/// gradient would add up its errors, which all lean one way.
#[cube]
pub fn ratio(
    x: f32,
    scale: f32,
    #[comptime] is_integer: bool,
    #[comptime] is_only_rounded: bool,
    #[comptime] instructions: Instructions,
) -> f32 {
    let multiplies =
        comptime!(is_integer && is_only_rounded && instructions != Instructions::Portable);
    let mut quotient = if multiplies {
        x * (1.0 / scale)
    } else {
        x / scale
    };
    let divides_exactly = comptime!(instructions == Instructions::Cuda);
    let mut is_safe = divides_exactly.runtime();
    if comptime!(multiplies || is_integer && !divides_exactly) {
        is_safe = (quotient - quotient.round()).abs() < 0.5 - quotient.abs() * NEAR;
    }
    if !is_safe {
        quotient = x / scale;
        if comptime!(!divides_exactly) {
            let is_in_range = is_normal(quotient * 0.25) && is_normal(quotient * 4.0);
            if is_normal(x) && is_normal(scale) && is_in_range {
                quotient = divide_exactly(x, scale);
            }
        }
    }
    quotient
}

/// Whether `x` is neither 0, subnormal, infinite nor NaN.
#[cube]
fn is_normal(x: f32) -> bool {
    (u32::reinterpret(x) & MAGNITUDE) - HIDDEN_BIT < INFINITY - HIDDEN_BIT
}

/// Divides with correct rounding, in integers.
/// Both operands and the result must be normal. Their quotient never lies halfway between two
/// floats.
#[cube]
fn divide_exactly(dividend: f32, divisor: f32) -> f32 {
    let a = u32::reinterpret(dividend);
    let b = u32::reinterpret(divisor);
    let top = (a & MANTISSA) | HIDDEN_BIT;
    let bottom = (b & MANTISSA) | HIDDEN_BIT;
    let borrow = u32::cast_from(top < bottom);
    let doubled = u32::cast_from((i64::cast_from(top << borrow) << 24) / i64::cast_from(bottom));
    // The mantissa's leading bit adds the last 1 to the exponent.
    let exponent = (a & INFINITY) - (b & INFINITY) + ((126 - borrow) << 23);
    f32::reinterpret(((a ^ b) & !MAGNITUDE) | (exponent + ((doubled + 1) >> 1)))
}

/// The level before it is clamped. `format` is `None` for an integer type.
#[cube]
fn unclamped(ratio: f32, zero_point: f32, #[comptime] format: Option<FloatFormat>) -> f32 {
    if comptime!(format.is_none()) {
        ratio.round() + zero_point
    } else {
        ratio + zero_point
    }
}

/// The clamped and rounded level, less the zero point.
#[cube]
pub fn level(
    ratio: f32,
    zero_point: f32,
    min: f32,
    max: f32,
    #[comptime] format: Option<FloatFormat>,
) -> f32 {
    let free = unclamped(ratio, zero_point, format);
    let mut level = select(is_nan(free), free, clamp(free, min, max));
    if comptime!(format.is_some()) {
        level = narrow(level, comptime!(format.unwrap()));
    }
    level - zero_point
}

/// Whether clamping leaves the level as it is, so that the gradient passes.
#[cube]
pub fn is_inside(
    ratio: f32,
    zero_point: f32,
    min: f32,
    max: f32,
    #[comptime] format: Option<FloatFormat>,
) -> bool {
    let level = unclamped(ratio, zero_point, format);
    (level >= min) & (level <= max) & !is_nan(level)
}

/// Rounds to a float format with fewer bits, ties to even. It works on the bits, as a driver may
/// simplify float arithmetic that rounds on purpose.
#[cube]
pub fn narrow(x: f32, #[comptime] format: FloatFormat) -> f32 {
    let bits = u32::reinterpret(x);
    let dropped = comptime!(23 - format.mantissa_bits);
    let magnitude = bits & MAGNITUDE;
    let below_half = comptime!((1u32 << (dropped - 1)) - 1);
    let mut rounded = (magnitude + below_half + ((magnitude >> dropped) & 1)) >> dropped << dropped;
    if comptime!(format.min_normal > HIDDEN_BIT) {
        // Subnormal values lie on a fixed grid.
        let step = comptime!(f32::from_bits(
            format.min_normal - (format.mantissa_bits << 23)
        ));
        let on_grid = (f32::reinterpret(magnitude) * comptime!(step.recip())).round() * step;
        rounded = select(
            magnitude < comptime!(format.min_normal),
            u32::reinterpret(on_grid),
            rounded,
        );
    }
    let beyond = comptime!(if format.saturates {
        format.max
    } else {
        INFINITY
    });
    rounded = select(rounded > comptime!(format.max), beyond, rounded);
    f32::reinterpret(select(is_nan(x), bits, (bits & !MAGNITUDE) | rounded))
}
