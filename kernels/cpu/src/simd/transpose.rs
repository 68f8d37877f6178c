//! Moves between planes and vectors that hold one plane in each lane.

use super::{MAX_LANES, Vector};

/// Sets lane `p` of `vectors[i * vector_stride]` to `planes[p * plane_stride + i]`, for `i < length` and `p < count`.
/// The other lanes become zero.
#[inline(always)]
pub(crate) fn interleave<V: Vector>(
    planes: &[f32],
    plane_stride: usize,
    count: usize,
    length: usize,
    vectors: &mut [V],
    vector_stride: usize,
) {
    if length == 0 {
        return;
    }
    assert!((1..=V::LANES).contains(&count) && (count - 1) * plane_stride + length <= planes.len());
    assert!((length - 1) * vector_stride < vectors.len());
    for start in (0..length).step_by(V::LANES) {
        let width = V::LANES.min(length - start);
        // SAFETY: the assertions cover the last element on each side.
        unsafe {
            let (source, destination) = (planes.as_ptr().add(start), vectors.as_mut_ptr().add(start * vector_stride));
            // Constant sizes let the common case compile without masks or branches.
            if count == V::LANES && width == V::LANES {
                transpose::<V>(source, plane_stride, [V::LANES; 3], destination.cast(), vector_stride * V::LANES);
            } else {
                transpose::<V>(
                    source,
                    plane_stride,
                    [count, width, V::LANES],
                    destination.cast(),
                    vector_stride * V::LANES,
                );
            }
        }
    }
}

/// The inverse of [`interleave`], for adjacent vectors.
#[inline(always)]
pub(crate) fn deinterleave<V: Vector>(vectors: &[V], planes: &mut [f32], plane_stride: usize, count: usize) {
    assert!((1..=V::LANES).contains(&count) && (count - 1) * plane_stride + vectors.len() <= planes.len());
    // SAFETY: the assertion covers the last element.
    unsafe { deinterleave_raw(vectors.as_ptr(), 1, vectors.len(), planes.as_mut_ptr(), plane_stride, count) }
}

/// The inverse of [`interleave`], for planes that several tasks share.
///
/// # Safety
/// `count <= LANES`, and the `length` vectors and the `length` floats of each plane are valid.
#[inline(always)]
pub(crate) unsafe fn deinterleave_raw<V: Vector>(
    vectors: *const V,
    vector_stride: usize,
    length: usize,
    planes: *mut f32,
    plane_stride: usize,
    count: usize,
) {
    for start in (0..length).step_by(V::LANES) {
        let width = V::LANES.min(length - start);
        // SAFETY: the block lies within what the caller vouches for.
        unsafe {
            let (source, destination) = (vectors.add(start * vector_stride).cast(), planes.add(start));
            if count == V::LANES && width == V::LANES {
                transpose::<V>(source, vector_stride * V::LANES, [V::LANES; 3], destination, plane_stride);
            } else {
                transpose::<V>(source, vector_stride * V::LANES, [width, count, width], destination, plane_stride);
            }
        }
    }
}

/// Reads `rows` by `columns` floats, and writes each column as `written` floats, filled up with zeros.
///
/// # Safety
/// No size exceeds `LANES`, and both blocks are valid.
#[inline(always)]
unsafe fn transpose<V: Vector>(
    source: *const f32,
    source_stride: usize,
    [rows, columns, written]: [usize; 3],
    destination: *mut f32,
    destination_stride: usize,
) {
    let mut block = [V::zero(); MAX_LANES];
    // Both loops have a constant length, so that the block stays in registers.
    for (row, vector) in block[..V::LANES].iter_mut().enumerate() {
        if row < rows {
            // SAFETY: the row is in the source block.
            *vector = unsafe { V::read(source.add(row * source_stride), columns) };
        }
    }
    V::transpose(&mut block);
    for (column, vector) in block[..V::LANES].iter().enumerate() {
        if column < columns {
            // SAFETY: the column is in the destination block.
            unsafe { vector.write(destination.add(column * destination_stride), written) };
        }
    }
}
