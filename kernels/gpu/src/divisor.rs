//! Division of positions by a size that the host knows.

use cubecl::prelude::*;
use cubecl::std::FastDivmod;

/// A number that kernels divide by. It wraps CubeCL's division by multiplying, which does not give
/// its divisor back.
#[derive(CubeType, CubeLaunch)]
pub struct Divisor {
    /// The number itself.
    pub value: usize,
    fast: FastDivmod<usize>,
}

/// A [`Divisor`] as a kernel's argument.
pub fn by(value: usize) -> DivisorLaunch {
    DivisorLaunch::new(value, value)
}

#[cube]
impl Divisor {
    /// The quotient, rounded down.
    pub fn div(&self, dividend: usize) -> usize {
        self.fast.div(dividend)
    }

    /// The quotient and the remainder.
    pub fn div_mod(&self, dividend: usize) -> (usize, usize) {
        self.fast.div_mod(dividend)
    }
}
