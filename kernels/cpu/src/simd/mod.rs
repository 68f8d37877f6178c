//! One vector interface, so that each kernel is written once, and the choice of instruction set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod dispatch;
pub(crate) mod portable;
pub(crate) mod transpose;

pub use dispatch::instruction_set;
pub(crate) use dispatch::{InstructionSet, multiversion, selected};

/// The widest vector, for arrays that a generic `LANES` cannot size.
pub(crate) const MAX_LANES: usize = 16;

/// Floats in a cache line.
pub(crate) const LINE_FLOATS: usize = 16;

/// A register of `LANES` floats, and nothing else in memory.
///
/// The methods are safe because only [`multiversion!`] names an implementation, after checking the processor. Code that
/// is generic over this trait must be `#[inline(always)]` and keep vector operations out of closures, or it is compiled
/// without the instruction set and runs slowly.
pub(crate) trait Vector: Copy {
    const LANES: usize;
    /// How many vectors wide a matrix product's tile can be without spilling registers.
    const TILE_VECTORS: usize;
    type Mask: Copy;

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

    fn add(self, other: Self) -> Self;
    fn subtract(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn divide(self, other: Self) -> Self;
    /// `self * factor + addend`, fused where the hardware can.
    fn multiply_add(self, factor: Self, addend: Self) -> Self;
    fn round_ties_even(self) -> Self;
    /// NaN stays NaN.
    fn clamp(self, min: Self, max: Self) -> Self;
    fn equals(self, other: Self) -> Self::Mask;
    /// `self > other`, where NaN is greater than every number and equal to itself.
    fn exceeds(self, other: Self) -> Self::Mask;
    /// Keeps every bit, so lanes may carry integers.
    fn select(mask: Self::Mask, if_set: Self, if_clear: Self) -> Self;
    /// Adds the lanes in a fixed order.
    fn sum(self) -> f32;
    /// Transposes the first `LANES` vectors.
    fn transpose(block: &mut [Self; MAX_LANES]);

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

    /// Loads `count` floats that lie `stride` apart; the other lanes are zero.
    #[inline(always)]
    fn gather(source: &[f32], stride: usize, count: usize) -> Self {
        assert!(count > 0 && (count - 1).saturating_mul(stride) < source.len());
        let mut lanes = [0.0; MAX_LANES];
        for (lane, value) in lanes[..Self::LANES].iter_mut().enumerate() {
            if lane < count {
                // SAFETY: the assertion covers the last lane.
                *value = unsafe { *source.get_unchecked(lane * stride) };
            }
        }
        Self::load(&lanes)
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

    /// Views aligned scratch memory as vectors.
    #[inline(always)]
    fn view(floats: &mut [f32]) -> &mut [Self] {
        // SAFETY: a vector is plain floats, and every bit pattern is valid for both.
        let (before, vectors, _) = unsafe { floats.align_to_mut() };
        assert!(before.is_empty(), "scratch memory is not aligned");
        vectors
    }
}

/// Asks for a cache line that will be needed soon. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

multiversion! {
    /// The number of lanes in the selected instruction set.
    pub(crate) fn lanes<V>() -> usize {
        V::LANES
    }
}
