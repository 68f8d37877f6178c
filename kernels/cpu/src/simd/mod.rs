//! One vector interface, so that each kernel is written once, and the choice of instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod dispatch;
pub(crate) mod portable;

pub(crate) use dispatch::{InstructionSet, features, multiversion};
pub use dispatch::{has_bf16, has_int16, instruction_set};

/// The lanes of the widest vector. It sizes arrays, which a generic `LANES` cannot.
pub(crate) const MAX_LANES: usize = 16;

/// The number of floats in a cache line.
pub(crate) const LINE_FLOATS: usize = 16;

/// A SIMD register of `LANES` floats. In memory it is those floats and nothing else.
///
/// The methods are safe because only [`multiversion!`] names an implementation, after checking the
/// processor. Code that is generic over this trait must be `#[inline(always)]` and keep vector
/// operations out of closures, or it is compiled without the instruction set and runs slowly.
pub(crate) trait Vector: Copy {
    /// The number of floats in a vector.
    const LANES: usize;
    /// How many vectors wide a GEMM's tile can be without spilling registers.
    const TILE_VECTORS: usize;
    /// Whether `f32::mul_add` is one instruction.
    const HAS_FMA: bool = true;
    /// The result of a comparison, lane by lane.
    type Mask: Copy;

    /// Returns the value in every lane.
    fn splat(value: f32) -> Self;
    /// Reads `count` floats; the other lanes are zero.
    ///
    /// # Safety
    /// `count <= LANES`, and that many floats are readable.
    unsafe fn read(source: *const f32, count: usize) -> Self;
    /// Writes the first `count` lanes.
    ///
    /// # Safety
    /// `count <= LANES`, and that many floats are writable.
    unsafe fn write(self, destination: *mut f32, count: usize);

    /// Reads `count` bytes as numbers; the other lanes are zero.
    ///
    /// # Safety
    /// `count <= LANES`, and that many bytes are readable.
    unsafe fn read_bytes(source: *const u8, count: usize) -> Self;
    /// Copies bytes, and may overwrite up to 64 more after them.
    ///
    /// # Safety
    /// `count` bytes are readable, and 64 more than that are writable elsewhere.
    #[inline(always)]
    unsafe fn copy_bytes(source: *const u8, destination: *mut u8, count: usize) {
        // SAFETY: the caller vouches for both ranges, and that they lie apart.
        unsafe { std::ptr::copy_nonoverlapping(source, destination, count) }
    }
    /// Returns a set bit for each lane that is not 0.
    fn to_bits(self) -> u32;
    /// Returns 1 in the lanes whose bit is set, and 0 in the others.
    fn from_bits(bits: u32) -> Self;

    /// Returns the floats nearest to the 32-bit integers whose bits the lanes hold.
    fn integers_to_floats(self) -> Self;

    /// Adds lane by lane.
    fn add(self, other: Self) -> Self;
    /// Subtracts lane by lane.
    fn subtract(self, other: Self) -> Self;
    /// Multiplies lane by lane.
    fn multiply(self, other: Self) -> Self;
    /// Returns `self * factor + addend`, fused where the hardware can.
    fn multiply_add(self, factor: Self, addend: Self) -> Self;
    /// Returns the greater of `self`, which is a magnitude, and the magnitude of `other`. NaN is
    /// greater than every number.
    fn max_magnitude(self, other: Self) -> Self;
    /// Compares for `self == other`.
    fn equals(self, other: Self) -> Self::Mask;
    /// Compares for `self > other`, where NaN is greater than every number and equal to itself.
    fn exceeds(self, other: Self) -> Self::Mask;
    /// Takes each lane from one of two vectors. It keeps every bit, so lanes may carry integers.
    fn select(mask: Self::Mask, if_set: Self, if_clear: Self) -> Self;
    /// Adds the lanes in a fixed order.
    fn sum(self) -> f32;
    /// Transposes the first `LANES` vectors.
    fn transpose(block: &mut [Self; MAX_LANES]);

    /// Returns 0 in every lane.
    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// Loads the start of a slice; lanes past its end are zero.
    #[inline(always)]
    fn load(source: &[f32]) -> Self {
        // SAFETY: the count is within both the slice and the vector.
        unsafe {
            if source.len() >= Self::LANES {
                Self::read(source.as_ptr(), Self::LANES)
            } else {
                Self::read(source.as_ptr(), source.len())
            }
        }
    }

    /// Loads the start of a slice of bytes as numbers; lanes past its end are zero.
    #[inline(always)]
    fn load_bytes(source: &[u8]) -> Self {
        // SAFETY: the count is within both the slice and the vector.
        unsafe {
            if source.len() >= Self::LANES {
                Self::read_bytes(source.as_ptr(), Self::LANES)
            } else {
                Self::read_bytes(source.as_ptr(), source.len())
            }
        }
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store(self, destination: &mut [f32]) {
        // SAFETY: the count is within both the slice and the vector.
        unsafe {
            if destination.len() >= Self::LANES {
                self.write(destination.as_mut_ptr(), Self::LANES)
            } else {
                self.write(destination.as_mut_ptr(), destination.len())
            }
        }
    }
}

/// Asks for bytes that will be needed soon. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch(address: usize, length: usize) {
    const LINE: usize = 4 * LINE_FLOATS;
    for line in address / LINE..(address + length).div_ceil(LINE) {
        // SAFETY: SSE is part of x86-64, and a prefetch never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(line * LINE));
        }
        // Other architectures have no use for it.
        let _ = line;
    }
}

multiversion! {
    /// Returns [`Vector::LANES`] of the selected instruction set.
    pub(crate) fn lanes<V>() -> usize {
        V::LANES
    }
}

multiversion! {
    /// Returns how many columns wide a GEMM's tile is with the selected instruction set.
    pub(crate) fn tile_columns<V>() -> usize {
        V::LANES * V::TILE_VECTORS
    }
}
