//! Max pooling. NaN wins, and the gradient goes to the first of equal maxima.

use rayon::prelude::*;

use super::{Gather, Window};
use crate::Values;
use crate::chain::Sink;
use crate::scratch::Scratch;
use crate::simd::{Vector, multiversion};
use crate::values::{Centred, centred};

/// No tap has this number.
const NO_WINNER: f32 = 255.0;

/// Gives the scaled maximum, or without a scale the number of its tap.
#[derive(Clone, Copy)]
struct Greatest<X> {
    x: X,
    scale: Option<f32>,
}

impl<V: Vector, X: Centred> Gather<V> for Greatest<X> {
    type State = (V, V);

    #[inline(always)]
    fn start(self) -> (V, V) {
        (V::splat(f32::NEG_INFINITY), V::splat(NO_WINNER))
    }

    #[inline(always)]
    unsafe fn add(self, (best, winner): (V, V), tap: usize, _: usize, at: usize, count: usize) -> (V, V) {
        let (value, tap) = (unsafe { self.x.read::<V>(at, count) }, V::splat(tap as f32));
        let (wins, first) = (value.exceeds(best), V::select(winner.equals(V::splat(NO_WINNER)), tap, winner));
        (V::select(wins, value, best), V::select(wins, tap, first))
    }

    #[inline(always)]
    fn finish(self, (best, winner): (V, V)) -> V {
        if let Some(scale) = self.scale { best.multiply(V::splat(scale)) } else { winner }
    }
}

#[derive(Clone, Copy)]
struct Won<'a> {
    dy: &'a [f32],
    winners: &'a [u8],
}

impl<V: Vector> Gather<V> for Won<'_> {
    type State = V;

    #[inline(always)]
    fn start(self) -> V {
        V::zero()
    }

    #[inline(always)]
    unsafe fn add(self, sum: V, tap: usize, _: usize, at: usize, count: usize) -> V {
        unsafe {
            let has_won = V::read_bytes(self.winners.as_ptr().add(at), count).equals(V::splat(tap as f32));
            V::select(has_won, sum.add(V::read(self.dy.as_ptr().add(at), count)), sum)
        }
    }

    #[inline(always)]
    fn finish(self, sum: V) -> V {
        sum
    }
}

impl Window {
    pub fn max_pool(&self, x: Values, sink: &mut Sink) {
        assert_eq!(x.len(), self.source_length());
        self.emit_rows(sink, |row, results| greatest_row(self, x, Some(x.common_scale()), row, results));
    }

    pub fn max_pool_gradient(&self, backward: &Self, dy: &[f32], x: Values, sink: &mut Sink) {
        assert!(x.len() == self.source_length() && dy.len() == self.length() && dy.len() == backward.source_length());
        assert!(self.taps() <= NO_WINNER as usize);
        let (mut memory, length) = (Scratch::new(dy.len().div_ceil(4)), self.row_length());
        let winners = &mut bytemuck::cast_slice_mut::<_, u8>(&mut memory)[..dy.len()];
        winners.par_chunks_mut(self.least_rows() * length).enumerate().for_each(|(piece, winners)| {
            let mut taps = Scratch::new(length);
            for (winners, row) in winners.chunks_mut(length).zip(piece * self.least_rows()..) {
                greatest_row(self, x, None, row, &mut taps);
                to_bytes(&taps, winners);
            }
        });
        backward.emit_rows(sink, |row, results| won_row(backward, Won { dy, winners }, row, results));
    }
}

multiversion! {
    fn greatest_row<V>(window: &Window, x: Values, scale: Option<f32>, row: usize, results: &mut [f32]) {
        // SAFETY: the callers have checked the length.
        centred!(x, |x| unsafe { window.gather_row::<V>(row, Greatest { x, scale }, results) });
    }
}

multiversion! {
    fn won_row<V>(window: &Window, won: Won, row: usize, results: &mut [f32]) {
        // SAFETY: the caller has checked the lengths.
        unsafe { window.gather_row::<V>(row, won, results) };
    }
}

multiversion! {
    fn to_bytes<V>(numbers: &[f32], bytes: &mut [u8]) {
        crate::chain::to_bytes(numbers, bytes);
    }
}
