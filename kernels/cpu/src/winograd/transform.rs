//! The transforms of Winograd's F(4×4, 3×3), on a vector of channels. A tile is 6 × 6 numbers, each
//! in its own plane.

use crate::shared_slice::SharedSlice;
use crate::simd::Vector;

/// The numbers along a tile's side.
pub const TILE: usize = 6;
/// The number of planes, which is one for each number of a tile.
pub const PLANES: usize = TILE * TILE;
/// The outputs along a tile's side, and so the distance from one tile to the next.
pub const STEP: usize = 4;

/// A linear map of `FROM` numbers to `TO`.
pub trait Transform<const FROM: usize, const TO: usize> {
    /// Applies the map to one row or column.
    fn line<V: Vector>(x: [V; FROM]) -> [V; TO];

    /// Applies the map along both axes of a square.
    #[inline(always)]
    #[allow(
        clippy::needless_range_loop,
        reason = "closures would be compiled without the instruction set"
    )]
    fn square<V: Vector>(x: [[V; FROM]; FROM]) -> [[V; TO]; TO] {
        let mut half = [[V::zero(); FROM]; TO];
        let mut result = [[V::zero(); TO]; TO];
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

/// Returns `sum + factor * x`.
#[inline(always)]
fn plus<V: Vector>(sum: V, factor: f32, x: V) -> V {
    x.multiply_add(V::splat(factor), sum)
}

#[inline(always)]
fn times<V: Vector>(factor: f32, x: V) -> V {
    x.multiply(V::splat(factor))
}

/// The transform of the tensor that the kernel slides over. It interpolates at 0, ±1, ±2 and
/// infinity.
pub struct InputTransform;

impl Transform<6, 6> for InputTransform {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 6] {
        let even1 = plus(e, -4.0, c);
        let odd1 = plus(d, -4.0, b);
        let even2 = e.subtract(c);
        let odd2 = d.subtract(b);
        let first = plus(plus(e, -5.0, c), 4.0, a);
        let last = plus(plus(f, -5.0, d), 4.0, b);
        [
            first,
            even1.add(odd1),
            even1.subtract(odd1),
            plus(even2, 2.0, odd2),
            plus(even2, -2.0, odd2),
            last,
        ]
    }
}

/// The transform of a kernel, and the one from the GEMMs' results back to a kernel's gradient.
pub struct KernelTransform;

impl Transform<3, 6> for KernelTransform {
    #[inline(always)]
    fn line<V: Vector>([a, b, c]: [V; 3]) -> [V; 6] {
        let even1 = times(-1.0 / 6.0, a.add(c));
        let even2 = plus(times(1.0 / 24.0, a), 1.0 / 6.0, c);
        let plus1 = plus(even1, -1.0 / 6.0, b);
        let minus1 = plus(even1, 1.0 / 6.0, b);
        [
            times(0.25, a),
            plus1,
            minus1,
            plus(even2, 1.0 / 12.0, b),
            plus(even2, -1.0 / 12.0, b),
            c,
        ]
    }
}

impl Transform<6, 3> for KernelTransform {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 3] {
        let sum1 = times(-1.0 / 6.0, b.add(c));
        let sum2 = d.add(e);
        let middle = plus(times(1.0 / 6.0, c.subtract(b)), 1.0 / 12.0, d.subtract(e));
        [
            plus(plus(sum1, 0.25, a), 1.0 / 24.0, sum2),
            middle,
            plus(sum1.add(f), 1.0 / 6.0, sum2),
        ]
    }
}

/// The transform from the GEMMs' results back to outputs, and that of the outputs' gradients.
pub struct OutputTransform;

impl Transform<6, 4> for OutputTransform {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d, e, f]: [V; 6]) -> [V; 4] {
        let sum1 = b.add(c);
        let odd1 = b.subtract(c);
        let sum2 = d.add(e);
        let odd2 = d.subtract(e);
        [
            a.add(sum1).add(sum2),
            plus(odd1, 2.0, odd2),
            plus(sum1, 4.0, sum2),
            plus(odd1.add(f), 8.0, odd2),
        ]
    }
}

impl Transform<4, 6> for OutputTransform {
    #[inline(always)]
    fn line<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 6] {
        let even1 = a.add(c);
        let odd1 = b.add(d);
        let even2 = plus(a, 4.0, c);
        let odd2 = plus(b, 4.0, d);
        [
            a,
            even1.add(odd1),
            even1.subtract(odd1),
            plus(even2, 2.0, odd2),
            plus(even2, -2.0, odd2),
            d,
        ]
    }
}

/// Writes each vector of a tile to position `at` of its plane. The planes are `plane` floats apart.
///
/// # Safety
/// Nothing else uses these elements of the planes.
#[inline(always)]
pub unsafe fn scatter<V: Vector>(
    tile: [[V; TILE]; TILE],
    planes: SharedSlice<f32>,
    plane: usize,
    at: usize,
) {
    let first = planes.pointer(at, (PLANES - 1) * plane + V::LANES);
    for (index, vector) in tile.as_flattened().iter().enumerate() {
        // SAFETY: `pointer` has checked the range up to the last plane, and the caller owns these
        // elements.
        unsafe { vector.write(first.add(index * plane), V::LANES) };
    }
}

/// Reads a tile from position `at` of each plane. The planes are `plane` floats apart.
#[inline(always)]
pub fn gather<V: Vector>(planes: &[f32], plane: usize, at: usize) -> [[V; TILE]; TILE] {
    let first = planes[at..][..(PLANES - 1) * plane + V::LANES].as_ptr();
    let mut tile = [[V::zero(); TILE]; TILE];
    for (index, vector) in tile.as_flattened_mut().iter_mut().enumerate() {
        // SAFETY: the slice above covers the last plane.
        *vector = unsafe { V::read(first.add(index * plane), V::LANES) };
    }
    tile
}
