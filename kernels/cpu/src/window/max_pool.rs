//! Max pooling. NaN wins, and the gradient goes to the first of equal maxima.

use rayon::prelude::*;

use super::{SlidingWindow, TapReducer};
use crate::chain::Sink;
use crate::scratch::Scratch;
use crate::simd::{Vector, multiversion};
use crate::values::{Centred, Values, centred};

/// Stands for the winner of a window that has met no tap yet. No tap has this number.
const NO_WINNER: f32 = 255.0;

/// Finds the maximum of the taps.
#[derive(Clone, Copy)]
struct Maximum<X> {
    x: X,
    /// The factor on the maximum. Without one, the result is the number of the winning tap.
    scale: Option<f32>,
}

impl<V: Vector, X: Centred> TapReducer<V> for Maximum<X> {
    /// The maximum so far, and the number of its tap.
    type State = (V, V);

    #[inline(always)]
    fn start(self) -> (V, V) {
        (V::splat(f32::NEG_INFINITY), V::splat(NO_WINNER))
    }

    #[inline(always)]
    unsafe fn add(
        self,
        (best, winner): (V, V),
        tap: usize,
        _: usize,
        at: usize,
        count: usize,
    ) -> (V, V) {
        // SAFETY: the caller vouches for `count` elements from `at` on.
        let value = unsafe { self.x.read::<V>(at, count) };
        let tap = V::splat(tap as f32);
        let wins = value.exceeds(best);
        // The first tap wins a window in which nothing exceeds minus infinity.
        let first = V::select(winner.equals(V::splat(NO_WINNER)), tap, winner);
        (V::select(wins, value, best), V::select(wins, tap, first))
    }

    #[inline(always)]
    fn finish(self, (best, winner): (V, V)) -> V {
        if let Some(scale) = self.scale {
            best.multiply(V::splat(scale))
        } else {
            winner
        }
    }
}

/// Sums the gradients of the outputs that an input has won.
#[derive(Clone, Copy)]
struct WonGradients<'a> {
    dy: &'a [f32],
    /// The number of the winning tap of each output.
    winners: &'a [u8],
}

impl<V: Vector> TapReducer<V> for WonGradients<'_> {
    type State = V;

    #[inline(always)]
    fn start(self) -> V {
        V::zero()
    }

    #[inline(always)]
    unsafe fn add(self, sum: V, tap: usize, _: usize, at: usize, count: usize) -> V {
        // SAFETY: both slices are as long as the source, in which the caller vouches for `at`.
        unsafe {
            let has_won =
                V::read_bytes(self.winners.as_ptr().add(at), count).equals(V::splat(tap as f32));
            V::select(
                has_won,
                sum.add(V::read(self.dy.as_ptr().add(at), count)),
                sum,
            )
        }
    }

    #[inline(always)]
    fn finish(self, sum: V) -> V {
        sum
    }
}

impl SlidingWindow {
    /// Computes the maximum of each window.
    pub fn max_pool(&self, x: Values, sink: &mut Sink) {
        assert_eq!(x.len(), self.source_length());
        self.emit_rows(sink, |row, results| {
            maximum_row(self, x, Some(x.common_scale()), row, results)
        });
    }

    /// Computes the gradient of `x`. It finds each window's winner again, and then follows the
    /// `backward` window to collect each input's gradients.
    pub fn max_pool_gradient(&self, backward: &Self, dy: &[f32], x: Values, sink: &mut Sink) {
        assert!(
            x.len() == self.source_length()
                && dy.len() == self.length()
                && dy.len() == backward.source_length()
        );
        assert!(self.taps() <= NO_WINNER as usize);
        let mut memory = Scratch::new(dy.len().div_ceil(4));
        let length = self.row_length();
        let winners = &mut bytemuck::cast_slice_mut::<_, u8>(&mut memory)[..dy.len()];
        winners
            .par_chunks_mut(self.min_task_rows() * length)
            .enumerate()
            .for_each(|(piece, winners)| {
                let mut taps = Scratch::new(length);
                for (winners, row) in winners
                    .chunks_mut(length)
                    .zip(piece * self.min_task_rows()..)
                {
                    maximum_row(self, x, None, row, &mut taps);
                    to_bytes(&taps, winners);
                }
            });
        backward.emit_rows(sink, |row, results| {
            gradient_row(backward, WonGradients { dy, winners }, row, results)
        });
    }
}

multiversion! {
    /// Computes one row of maxima, or without a scale of their taps' numbers.
    fn maximum_row<V>(
        window: &SlidingWindow,
        x: Values,
        scale: Option<f32>,
        row: usize,
        results: &mut [f32],
    ) {
        centred!(x, |x| {
            // SAFETY: the callers have checked that `x` is as long as the source.
            unsafe { window.reduce_row::<V>(row, Maximum { x, scale }, results) }
        });
    }
}

multiversion! {
    /// Computes one row of the gradient.
    fn gradient_row<V>(
        window: &SlidingWindow,
        gradients: WonGradients,
        row: usize,
        results: &mut [f32],
    ) {
        // SAFETY: the caller has checked the lengths.
        unsafe { window.reduce_row::<V>(row, gradients, results) };
    }
}

multiversion! {
    fn to_bytes<V>(numbers: &[f32], bytes: &mut [u8]) {
        crate::chain::to_bytes(numbers, bytes);
    }
}
