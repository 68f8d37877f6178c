//! A convolution with a group for each channel. Its weight is `[channels, taps]`.

use rayon::prelude::*;

use super::{Gather, Window};
use crate::chain::Sink;
use crate::scratch::Scratch;
use crate::simd::{LINE_FLOATS, Vector, multiversion};
use crate::values::{Centred, centred};
use crate::{Values, most_tasks};

#[derive(Clone, Copy)]
struct Weighted<'a, X> {
    x: X,
    /// `[taps, channels]`.
    weights: &'a [f32],
    channels: usize,
}

impl<V: Vector, X: Centred> Gather<V> for Weighted<'_, X> {
    type State = V;

    #[inline(always)]
    fn start(self) -> V {
        V::zero()
    }

    #[inline(always)]
    unsafe fn add(self, sum: V, tap: usize, channel: usize, at: usize, count: usize) -> V {
        unsafe {
            let weight = V::read(self.weights.as_ptr().add(tap * self.channels + channel), count);
            self.x.read::<V>(at, count).multiply_add(weight, sum)
        }
    }

    #[inline(always)]
    fn finish(self, sum: V) -> V {
        sum
    }
}

impl Window {
    /// The forward pass, or with a backward window the gradient of the input.
    pub fn convolve(&self, x: Values, weight: &[f32], sink: &mut Sink) {
        let (taps, scale) = (self.taps(), x.common_scale());
        assert!(x.len() == self.source_length() && weight.len() == taps * self.channels);
        let mut weights = Scratch::new(weight.len());
        for (channel, own) in weight.chunks(taps).enumerate() {
            own.iter().enumerate().for_each(|(tap, weight)| weights[tap * self.channels + channel] = weight * scale);
        }
        self.emit_rows(sink, |row, results| convolve_row(self, x, &weights, row, results));
    }

    /// The window is the forward one.
    pub fn weight_gradient(&self, dy: &[f32], x: Values, sink: &mut Sink) {
        let (taps, length) = (self.taps(), self.row_length());
        assert!(dy.len() == self.length() && x.len() == self.source_length() && sink.len() == taps * self.channels);
        // For each tap along the last axis, the positions that have it, with what they read.
        let mut by_tap = vec![(0, 0, 0, 0); self.axes[2].kernel];
        for (position, taps) in self.axes[2].positions.iter().enumerate() {
            for &(tap, source) in taps {
                let (first, count, first_source, step) = &mut by_tap[tap];
                (*first, *first_source) = if *count == 0 { (position, source) } else { (*first, *first_source) };
                *step = if *count == 1 { source - *first_source } else { *step };
                *count += 1;
            }
        }
        let (each, rows) = (sink.len().next_multiple_of(LINE_FLOATS), self.rows());
        let tasks = most_tasks().min(rows / self.least_rows()).max(1);
        let mut partials = Scratch::new(tasks * each);
        partials.par_chunks_mut(each).enumerate().with_max_len(1).for_each(|(task, sums)| {
            sums.fill(0.0);
            for row in task * rows / tasks..(task + 1) * rows / tasks {
                add_row(self, &by_tap, &dy[row * length..][..length], x, row, sums);
            }
        });
        let (mut gradient, scale) = (Scratch::new(sink.len()), x.common_scale());
        let (total, others) = partials.split_at_mut(each);
        others.chunks(each).for_each(|sums| total.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum));
        for (channel, own) in gradient.chunks_mut(taps).enumerate() {
            own.iter_mut().enumerate().for_each(|(tap, slope)| *slope = total[tap * self.channels + channel] * scale);
        }
        // SAFETY: there is one task.
        sink.share(1, 1, |_, writer| unsafe { writer.put(0, &gradient) });
    }
}

multiversion! {
    fn convolve_row<V>(window: &Window, x: Values, weights: &[f32], row: usize, results: &mut [f32]) {
        // SAFETY: `convolve` has checked both lengths.
        centred!(x, |x| unsafe { window.gather_row::<V>(row, Weighted { x, weights, channels: window.channels }, results) });
    }
}

/// The first position, how many there are, the first one's source, and the step between sources.
type Stretch = (usize, usize, usize, usize);

multiversion! {
    fn add_row<V>(window: &Window, by_tap: &[Stretch], dy: &[f32], x: Values, row: usize, sums: &mut [f32]) {
        let channels = window.channels;
        for (first_tap, source_row) in window.row_taps(row) {
            for (tap, &(first, count, source, step)) in by_tap.iter().enumerate().filter(|(_, stretch)| stretch.1 > 0) {
                let line = Line { dy: &dy[first * channels..][..count * channels], at: source_row + source * channels, step: step * channels, count };
                let sums = &mut sums[(first_tap + tap) * channels..][..channels];
                centred!(x, |x| line.add_to::<V>(x, sums));
            }
        }
    }
}

struct Line<'a> {
    dy: &'a [f32],
    /// In the input.
    at: usize,
    step: usize,
    count: usize,
}

impl Line<'_> {
    #[inline(always)]
    fn add_to<V: Vector>(&self, x: impl Centred, sums: &mut [f32]) {
        let (channels, mut channel) = (sums.len(), 0);
        assert!(self.at + (self.count - 1) * self.step + channels <= x.len() && self.dy.len() == self.count * channels);
        // SAFETY: just checked, and each call stays within the channels.
        unsafe {
            while channel + 4 * V::LANES <= channels {
                channel = self.add_block::<V, 4>(x, channel, V::LANES, sums);
            }
            while channel + 2 * V::LANES <= channels {
                channel = self.add_block::<V, 2>(x, channel, V::LANES, sums);
            }
            while channel < channels {
                channel = self.add_block::<V, 1>(x, channel, V::LANES.min(channels - channel), sums);
            }
        }
    }

    #[inline(always)]
    unsafe fn add_block<V: Vector, const WIDTH: usize>(
        &self,
        x: impl Centred,
        channel: usize,
        lanes: usize,
        sums: &mut [f32],
    ) -> usize {
        let mut totals = [V::zero(); WIDTH];
        unsafe {
            for position in 0..self.count {
                for (index, total) in totals.iter_mut().enumerate() {
                    let channel = channel + index * V::LANES;
                    let dy = V::read(self.dy.as_ptr().add(position * sums.len() + channel), lanes);
                    *total = x.read::<V>(self.at + position * self.step + channel, lanes).multiply_add(dy, *total);
                }
            }
            for (index, total) in totals.into_iter().enumerate() {
                let sum = sums.as_mut_ptr().add(channel + index * V::LANES);
                V::read(sum, lanes).add(total).write(sum, lanes);
            }
        }
        channel + WIDTH * V::LANES
    }
}
