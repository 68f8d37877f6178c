//! The arithmetic of fake quantization, on one thread's piece of a tensor, which begins at element `start`.

use std::ops::Range;

use super::Quantizer;
use super::segments::Segments;
use crate::Source;
use crate::simd::{Vector, multiversion};

/// The quantizer of one vector of elements.
#[derive(Clone, Copy)]
struct Lanes<V> {
    scale: V,
    zero_point: V,
    min: V,
    max: V,
}

impl<V: Vector> Lanes<V> {
    #[inline(always)]
    fn splat(quantizer: &Quantizer, index: usize) -> Self {
        Self {
            scale: V::splat(quantizer.scale[index]),
            zero_point: V::splat(quantizer.zero_point[index]),
            min: V::splat(quantizer.min),
            max: V::splat(quantizer.max),
        }
    }

    #[inline(always)]
    fn load(&mut self, quantizer: &Quantizer, indices: Range<usize>) {
        self.scale = V::load(&quantizer.scale[indices.clone()]);
        self.zero_point = V::load(&quantizer.zero_point[indices]);
    }

    #[inline(always)]
    fn forward(&self, x: V) -> V {
        let level = x.divide(self.scale).round_ties_even().add(self.zero_point);
        level.clamp(self.min, self.max).subtract(self.zero_point).multiply(self.scale)
    }

    /// Returns `dx`, and each element's term of `dscale`.
    #[inline(always)]
    fn backward(&self, dy: V, x: V) -> (V, V) {
        let quotient = x.divide(self.scale);
        let rounded = quotient.round_ties_even();
        let level = rounded.add(self.zero_point);
        let clamped = level.clamp(self.min, self.max);
        let in_range = clamped.equals(level);
        let slope = V::select(in_range, rounded.subtract(quotient), clamped.subtract(self.zero_point));
        (V::select(in_range, dy, V::zero()), dy.multiply(slope))
    }
}

multiversion! {
    pub(super) fn forward<V>(x: Source, quantizer: &Quantizer, start: usize, y: &mut [f32]) {
        let segments = Segments::new(&quantizer.layout, start, y.len());
        let varying = segments.varying;
        for (range, first_scale) in segments {
            let (x, y) = (x.part(range.clone()), &mut y[range]);
            let mut lanes = Lanes::<V>::splat(quantizer, first_scale);
            let mut at = 0;
            while at < y.len() {
                if varying {
                    lanes.load(quantizer, first_scale + at..first_scale + y.len());
                }
                lanes.forward(V::load(&x.or(y)[at..])).store(&mut y[at..]);
                at += V::LANES;
            }
        }
    }
}

multiversion! {
    /// Adds to `dscale`.
    pub(super) fn backward<V>(
        dy: Source,
        x: &[f32],
        quantizer: &Quantizer,
        start: usize,
        dx: &mut [f32],
        dscale: Option<&mut [f32]>,
    ) {
        match dscale {
            Some(dscale) => backward_segments::<V, true>(dy, x, quantizer, start, dx, dscale),
            None => backward_segments::<V, false>(dy, x, quantizer, start, dx, &mut []),
        }
    }
}

#[inline(always)]
fn backward_segments<V: Vector, const LEARNED: bool>(
    dy: Source,
    x: &[f32],
    quantizer: &Quantizer,
    start: usize,
    dx: &mut [f32],
    dscale: &mut [f32],
) {
    let segments = Segments::new(&quantizer.layout, start, dx.len());
    let varying = segments.varying;
    for (range, first_scale) in segments {
        let (dy, x, dx) = (dy.part(range.clone()), &x[range.clone()], &mut dx[range]);
        let mut lanes = Lanes::<V>::splat(quantizer, first_scale);
        let mut total = V::zero();
        let mut at = 0;
        while at < x.len() {
            let scales = first_scale + at..first_scale + x.len();
            if varying {
                lanes.load(quantizer, scales.clone());
            }
            let (passed, terms) = lanes.backward(V::load(&dy.or(dx)[at..]), V::load(&x[at..]));
            passed.store(&mut dx[at..]);
            if LEARNED && varying {
                let sums = &mut dscale[scales];
                V::load(sums).add(terms).store(sums);
            }
            total = total.add(terms);
            at += V::LANES;
        }
        if LEARNED && !varying {
            dscale[first_scale] += total.sum();
        }
    }
}
