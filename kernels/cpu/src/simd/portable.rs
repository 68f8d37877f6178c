//! Four lanes in plain Rust, which the compiler maps to NEON or SSE2.

use std::array::from_fn;

use super::{MAX_LANES, Vector};

/// NEON always has a fused multiply-add and 32 registers. Elsewhere `mul_add` may be a library call.
const NEON: bool = cfg!(target_arch = "aarch64");

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct Portable([f32; 4]);

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = if NEON { 4 } else { 2 };
    type Mask = [bool; 4];

    #[inline(always)]
    unsafe fn read(source: *const f32, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` floats.
        Self(from_fn(|lane| if lane < count { unsafe { *source.add(lane) } } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn write(self, destination: *mut f32, count: usize) {
        for (lane, value) in self.0.into_iter().enumerate() {
            if lane < count {
                // SAFETY: the caller vouches for `count` floats.
                unsafe { *destination.add(lane) = value };
            }
        }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + other.0[lane]))
    }

    #[inline(always)]
    fn subtract(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] - other.0[lane]))
    }

    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    #[inline(always)]
    fn divide(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] / other.0[lane]))
    }

    #[inline(always)]
    fn multiply_add(self, factor: Self, addend: Self) -> Self {
        if NEON {
            Self(from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
        } else {
            self.multiply(factor).add(addend)
        }
    }

    #[inline(always)]
    fn round_ties_even(self) -> Self {
        Self(self.0.map(f32::round_ties_even))
    }

    #[inline(always)]
    fn clamp(self, min: Self, max: Self) -> Self {
        let raised = Self::select(from_fn(|lane| self.0[lane] < min.0[lane]), min, self);
        Self::select(from_fn(|lane| raised.0[lane] > max.0[lane]), max, raised)
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self::Mask {
        from_fn(|lane| self.0[lane] == other.0[lane])
    }

    #[inline(always)]
    fn exceeds(self, other: Self) -> Self::Mask {
        from_fn(|lane| (self.0[lane] > other.0[lane]) | (self.0[lane].is_nan() & !other.0[lane].is_nan()))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_set: Self, if_clear: Self) -> Self {
        Self(from_fn(|lane| if mask[lane] { if_set.0[lane] } else { if_clear.0[lane] }))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn transpose(block: &mut [Self; MAX_LANES]) {
        let columns: [Self; 4] = from_fn(|column| Self(from_fn(|row| block[row].0[column])));
        block[..4].copy_from_slice(&columns);
    }
}
