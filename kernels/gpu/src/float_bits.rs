//! Tests of floats by their bits, as a driver may assume that there is no NaN and no infinity.

use cubecl::prelude::*;

/// The bits of a float32 without its sign.
pub const MAGNITUDE: u32 = 0x7fff_ffff;
/// The bits of infinity, which are also the mask of the exponent.
pub const INFINITY: u32 = 0x7f80_0000;
/// The bits of a NaN. They are not all ones, so their inverse is not 0.
pub const QUIET_NAN: u32 = 0x7fc0_0000;

/// Whether `x` is NaN.
#[cube]
pub fn is_nan(x: f32) -> bool {
    u32::reinterpret(x) & MAGNITUDE > INFINITY
}

/// Whether `x` is neither NaN nor infinite.
#[cube]
pub fn is_finite(x: f32) -> bool {
    u32::reinterpret(x) & MAGNITUDE < INFINITY
}

/// The larger of two floats, or NaN if either is.
#[cube]
pub fn maximum(a: f32, b: f32) -> f32 {
    select(is_nan(a), a, select(is_nan(b), b, max(a, b)))
}

/// The smaller of two floats, or NaN if either is.
#[cube]
pub fn minimum(a: f32, b: f32) -> f32 {
    select(is_nan(a), a, select(is_nan(b), b, min(a, b)))
}
