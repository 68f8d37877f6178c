//! Surrounds planes with zeros, so that every tap of every window can be read.

use rayon::prelude::*;

use crate::items_per_task;
use crate::scratch::Scratch;
use crate::simd::multiversion;

pub(super) struct Padding {
    pub original: [usize; 3],
    pub before: [usize; 3],
    pub padded: [usize; 3],
}

impl Padding {
    /// Elements in a padded plane.
    pub fn plane(&self) -> usize {
        self.padded.iter().product()
    }

    pub fn strides(&self) -> [usize; 3] {
        strides(self.padded)
    }

    /// Runs `body` on a padded copy of `planes`, or on `planes` where there is nothing to add.
    pub fn with_padded(&self, planes: &[f32], body: impl FnOnce(&[f32])) {
        if self.padded == self.original {
            return body(planes);
        }
        let original: usize = self.original.iter().product();
        let mut padded = Scratch::new(planes.len() / original * self.plane());
        let count = items_per_task(original);
        planes
            .par_chunks(count * original)
            .zip(padded.par_chunks_mut(count * self.plane()))
            .for_each(|(planes, padded)| pad(self, planes, padded));
        body(&padded);
    }
}

/// The strides of a row-major plane.
pub(super) fn strides([_, height, width]: [usize; 3]) -> [usize; 3] {
    [height * width, width, 1]
}

multiversion! {
    fn pad<V>(padding: &Padding, planes: &[f32], padded: &mut [f32]) {
        let ([depth, height, width], [front, top, left]) = (padding.original, padding.before);
        let [slice_stride, row_stride, _] = padding.strides();
        for (plane, padded) in planes.chunks(depth * height * width).zip(padded.chunks_mut(padding.plane())) {
            padded.fill(0.0);
            for (z, slice) in plane.chunks(height * width).enumerate() {
                for (y, row) in slice.chunks(width).enumerate() {
                    let target = &mut padded[(front + z) * slice_stride + (top + y) * row_stride + left..][..width];
                    // Rows are often too short to pay for a call to `memcpy`.
                    for (values, target) in row.chunks(V::LANES).zip(target.chunks_mut(V::LANES)) {
                        V::load(values).store(target);
                    }
                }
            }
        }
    }
}
