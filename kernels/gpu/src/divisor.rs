//! Division of positions by a size that the host knows.

use cubecl::prelude::*;
use cubecl::std::FastDivmod;

/// CubeCL's division by multiplying, which does not give its divisor back.
#[derive(CubeType, CubeLaunch)]
pub struct Divisor {
    pub value: usize,
    fast: FastDivmod<usize>,
}

pub fn by(value: usize) -> DivisorLaunch {
    DivisorLaunch::new(value, value)
}

#[cube]
impl Divisor {
    pub fn div(&self, dividend: usize) -> usize {
        self.fast.div(dividend)
    }

    pub fn div_mod(&self, dividend: usize) -> (usize, usize) {
        self.fast.div_mod(dividend)
    }
}
