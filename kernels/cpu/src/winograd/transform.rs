//! The transforms of Winograd's F(4×4, 3×3), on a vector of channels. A tile is 6 × 6 numbers, each in its own plane.

use crate::scratch::Parts;
use crate::simd::Vector;

pub const TILE: usize = 6;
pub const PLANES: usize = TILE * TILE;
/// The outputs along a tile's side.
pub const STEP: usize = 4;

/// A linear map of `FROM` numbers to `TO`.
pub trait Transform<const FROM: usize, const TO: usize> {
    fn line<V: Vector>(x: [V; FROM]) -> [V; TO];

    /// Along both axes.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "closures would be compiled without the instruction set")]
    fn square<V: Vector>(x: [[V; FROM]; FROM]) -> [[V; TO]; TO] {
        let (mut half, mut result) = ([[V::zero(); FROM]; TO], [[V::zero(); TO]; TO]);
        for column in 0..FROM {
            let mut line = [V::zero(); FROM];
            for row in 0..FROM {
                line[row] = x[row][column];
            }
            let line = Self::line(line);
            for row in 0..TO {
                half[row][column] = line[row];
            }
        }
        for row in 0..TO {
            result[row] = Self::line(half[row]);
        }
        result
    }
}

/// `sum + factor * x`.
#[inline(always)]
fn plus<V: Vector>(sum: V, factor: f32, x: V) -> V {
    x.multiply_add(V::splat(factor), sum)
}

#[inline(always)]
fn times<V: Vector>(factor: f32, x: V) -> V {
    x.multiply(V::splat(factor))
}

/// Of the tensor that the kernel slides over. The points are 0, ±1, ±2 and infinity.
pub struct Data;

impl Transform<6, 6> for Data {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 6] {
        let (even1, odd1) = (plus(e, -4.0, c), plus(d, -4.0, b));
        let (even2, odd2) = (e.subtract(c), d.subtract(b));
        let ends = (plus(plus(e, -5.0, c), 4.0, a), plus(plus(f, -5.0, d), 4.0, b));
        [ends.0, even1.add(odd1), even1.subtract(odd1), plus(even2, 2.0, odd2), plus(even2, -2.0, odd2), ends.1]
    }
}

/// Of a kernel, and back from the products to a kernel's gradient.
pub struct Kernel;

impl Transform<3, 6> for Kernel {
    #[inline(always)]
    fn line<V: Vector>([a, b, c]: [V; 3]) -> [V; 6] {
        let (even1, even2) = (times(-1.0 / 6.0, a.add(c)), plus(times(1.0 / 24.0, a), 1.0 / 6.0, c));
        let [plus1, minus1] = [plus(even1, -1.0 / 6.0, b), plus(even1, 1.0 / 6.0, b)];
        [times(0.25, a), plus1, minus1, plus(even2, 1.0 / 12.0, b), plus(even2, -1.0 / 12.0, b), c]
    }
}

impl Transform<6, 3> for Kernel {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 3] {
        let (sum1, sum2) = (times(-1.0 / 6.0, b.add(c)), d.add(e));
        let middle = plus(times(1.0 / 6.0, c.subtract(b)), 1.0 / 12.0, d.subtract(e));
        [plus(plus(sum1, 0.25, a), 1.0 / 24.0, sum2), middle, plus(sum1.add(f), 1.0 / 6.0, sum2)]
    }
}

/// Back from the products to outputs, and of the outputs' gradients.
pub struct Outputs;

impl Transform<6, 4> for Outputs {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 4] {
        let (sum1, odd1, sum2, odd2) = (b.add(c), b.subtract(c), d.add(e), d.subtract(e));
        [a.add(sum1).add(sum2), plus(odd1, 2.0, odd2), plus(sum1, 4.0, sum2), plus(odd1.add(f), 8.0, odd2)]
    }
}

impl Transform<4, 6> for Outputs {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 6] {
        let (even1, odd1, even2, odd2) = (a.add(c), b.add(d), plus(a, 4.0, c), plus(b, 4.0, d));
        [a, even1.add(odd1), even1.subtract(odd1), plus(even2, 2.0, odd2), plus(even2, -2.0, odd2), d]
    }
}

/// # Safety
/// Nothing else uses these elements of the planes.
#[inline(always)]
pub unsafe fn scatter<V: Vector>(tile: [[V; TILE]; TILE], planes: Parts<f32>, plane: usize, at: usize) {
    let first = planes.pointer(at, (PLANES - 1) * plane + V::LANES);
    for (index, vector) in tile.as_flattened().iter().enumerate() {
        unsafe { vector.write(first.add(index * plane), V::LANES) };
    }
}

#[inline(always)]
pub fn gather<V: Vector>(planes: &[f32], plane: usize, at: usize) -> [[V; TILE]; TILE] {
    let (first, mut tile) = (planes[at..][..(PLANES - 1) * plane + V::LANES].as_ptr(), [[V::zero(); TILE]; TILE]);
    for (index, vector) in tile.as_flattened_mut().iter_mut().enumerate() {
        // SAFETY: the slice above covers the last plane.
        *vector = unsafe { V::read(first.add(index * plane), V::LANES) };
    }
    tile
}
