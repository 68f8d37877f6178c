//! The fallback SIMD vector: four float lanes, as NEON, SSE2 or plain Rust.
//!
//! It wraps the `wide` crate, because the compiler leaves these kernels scalar on `[f32; 4]`.

use wide::f32x4;

use super::{MAX_LANES, Vector};

/// A vector that every processor can compute with.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Portable(f32x4);

impl Vector for Portable {
    const LANES: usize = 4;
    /// NEON's 32 registers hold a GEMM tile twice as wide as SSE2's 16 do.
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };
    const HAS_FMA: bool = cfg!(target_arch = "aarch64");
    type Mask = f32x4;

    #[inline(always)]
    unsafe fn read(source: *const f32, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` floats.
        Self(f32x4::from_array(unsafe {
            match count {
                0 => [0.0; 4],
                1 => [*source, 0.0, 0.0, 0.0],
                2 => [*source, *source.add(1), 0.0, 0.0],
                3 => [*source, *source.add(1), *source.add(2), 0.0],
                _ => *source.cast(),
            }
        }))
    }

    #[inline(always)]
    unsafe fn write(self, destination: *mut f32, count: usize) {
        let lanes = self.0.to_array();
        // SAFETY: the caller vouches for `count` floats.
        unsafe {
            match count {
                0 => {}
                1 => *destination = lanes[0],
                2 => *destination.cast() = [lanes[0], lanes[1]],
                3 => *destination.cast() = [lanes[0], lanes[1], lanes[2]],
                _ => *destination.cast() = lanes,
            }
        }
    }

    #[inline(always)]
    unsafe fn read_bytes(source: *const u8, count: usize) -> Self {
        let lane = |at: usize| {
            if at < count {
                // SAFETY: the caller vouches for `count` bytes.
                f32::from(unsafe { *source.add(at) })
            } else {
                0.0
            }
        };
        Self(f32x4::from_array([lane(0), lane(1), lane(2), lane(3)]))
    }

    #[inline(always)]
    fn to_bits(self) -> u32 {
        !self.0.simd_eq(f32x4::ZERO).to_bitmask() & 0xf
    }

    #[inline(always)]
    fn from_bits(bits: u32) -> Self {
        Self(f32x4::from_array(
            [0, 1, 2, 3].map(|lane| ((bits >> lane) & 1) as f32),
        ))
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(f32x4::splat(value))
    }

    #[inline(always)]
    fn integers_to_floats(self) -> Self {
        Self(f32x4::from_i32x4(bytemuck::cast(self.0)))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    fn subtract(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }

    #[inline(always)]
    fn multiply(self, other: Self) -> Self {
        Self(self.0 * other.0)
    }

    #[inline(always)]
    fn multiply_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }

    #[inline(always)]
    fn max_magnitude(self, other: Self) -> Self {
        let [own, other]: [wide::i32x4; 2] = bytemuck::cast([self.0, other.0.abs()]);
        Self(bytemuck::cast(own.max(other)))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> Self::Mask {
        self.0.simd_eq(other.0)
    }

    #[inline(always)]
    fn exceeds(self, other: Self) -> Self::Mask {
        // NaN counts as the greatest value. `!(self <= other)` holds if either is NaN, and
        // `other == other` clears the lanes where `other` is.
        other.equals(other) & !self.0.simd_le(other.0)
    }

    #[inline(always)]
    fn select(mask: Self::Mask, if_set: Self, if_clear: Self) -> Self {
        Self(mask.select(if_set.0, if_clear.0))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.reduce_add()
    }

    #[inline(always)]
    fn transpose(block: &mut [Self; MAX_LANES]) {
        [block[0].0, block[1].0, block[2].0, block[3].0] =
            f32x4::transpose([block[0].0, block[1].0, block[2].0, block[3].0]);
    }
}
