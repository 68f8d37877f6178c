//! A depthwise convolution, which has a group for each channel. Its weight is `[channels, taps]`.

use rayon::prelude::*;

use super::{SlidingWindow, Tap, TapReducer};
use crate::chain::Sink;
use crate::scratch::Scratch;
use crate::simd::{LINE_FLOATS, Vector, multiversion};
use crate::tasks::max_tasks;
use crate::values::{Centred, Values, centred};

/// Sums the taps' values times their weights.
#[derive(Clone, Copy)]
struct WeightedSum<'a, X> {
    x: X,
    /// The weights, as `[taps, channels]`.
    weights: &'a [f32],
    channels: usize,
}

impl<V: Vector, X: Centred> TapReducer<V> for WeightedSum<'_, X> {
    type State = V;

    #[inline(always)]
    fn start(self) -> V {
        V::zero()
    }

    #[inline(always)]
    unsafe fn add(self, sum: V, tap: usize, channel: usize, at: usize, count: usize) -> V {
        // SAFETY: `convolve` has made a weight for each tap and channel, and the caller vouches for
        // the channels and for `at`.
        unsafe {
            let weight = V::read(
                self.weights.as_ptr().add(tap * self.channels + channel),
                count,
            );
            self.x.read::<V>(at, count).multiply_add(weight, sum)
        }
    }

    #[inline(always)]
    fn finish(self, sum: V) -> V {
        sum
    }
}

impl SlidingWindow {
    /// Computes the forward pass, or with a backward window the gradient of the input.
    pub fn convolve(&self, x: Values, weight: &[f32], sink: &mut Sink) {
        let taps = self.taps();
        let scale = x.common_scale();
        assert!(x.len() == self.source_length() && weight.len() == taps * self.channels);
        let mut weights = Scratch::new(weight.len());
        for (channel, own) in weight.chunks(taps).enumerate() {
            for (tap, weight) in own.iter().enumerate() {
                weights[tap * self.channels + channel] = weight * scale;
            }
        }
        self.emit_rows(sink, |row, results| {
            convolve_row(self, x, &weights, row, results)
        });
    }

    /// Computes the gradient of the weight. The window must be the forward one.
    pub fn weight_gradient(&self, dy: &[f32], x: Values, sink: &mut Sink) {
        let taps = self.taps();
        let length = self.row_length();
        assert!(
            dy.len() == self.length()
                && x.len() == self.source_length()
                && sink.len() == taps * self.channels
        );
        let by_tap = self.stretches();
        let task_floats = sink.len().next_multiple_of(LINE_FLOATS);
        let rows = self.rows();
        let tasks = max_tasks().min(rows / self.min_task_rows()).max(1);
        let mut partials = Scratch::new(tasks * task_floats);
        partials
            .par_chunks_mut(task_floats)
            .enumerate()
            .with_max_len(1)
            .for_each(|(task, sums)| {
                sums.fill(0.0);
                for row in task * rows / tasks..(task + 1) * rows / tasks {
                    add_row(self, &by_tap, &dy[row * length..][..length], x, row, sums);
                }
            });
        let mut gradient = Scratch::new(sink.len());
        let scale = x.common_scale();
        let (total, others) = partials.split_at_mut(task_floats);
        for sums in others.chunks(task_floats) {
            for (total, sum) in total.iter_mut().zip(sums) {
                *total += sum;
            }
        }
        for (channel, own) in gradient.chunks_mut(taps).enumerate() {
            for (tap, slope) in own.iter_mut().enumerate() {
                *slope = total[tap * self.channels + channel] * scale;
            }
        }
        // SAFETY: there is one task.
        sink.share(1, 1, |_, writer| unsafe { writer.put(0, &gradient) });
    }

    /// Returns, for each tap along the last axis, the positions that have it.
    fn stretches(&self) -> Vec<Stretch> {
        let mut by_tap = vec![Stretch::default(); self.axes[2].kernel];
        for (position, taps) in self.axes[2].positions.iter().enumerate() {
            for tap in taps {
                let stretch = &mut by_tap[tap.number];
                match stretch.count {
                    0 => {
                        *stretch = Stretch {
                            first: position,
                            source: tap.source,
                            ..*stretch
                        }
                    }
                    1 => stretch.step = tap.source - stretch.source,
                    _ => {}
                }
                stretch.count += 1;
            }
        }
        by_tap
    }
}

multiversion! {
    /// Computes one row of the convolution.
    fn convolve_row<V>(
        window: &SlidingWindow,
        x: Values,
        weights: &[f32],
        row: usize,
        results: &mut [f32],
    ) {
        centred!(x, |x| {
            let sum = WeightedSum {
                x,
                weights,
                channels: window.channels,
            };
            // SAFETY: `convolve` has checked both lengths.
            unsafe { window.reduce_row::<V>(row, sum, results) }
        });
    }
}

/// The consecutive positions of a row for which one tap does not fall on padding.
#[derive(Clone, Copy, Default)]
struct Stretch {
    /// The first position.
    first: usize,
    /// The number of positions.
    count: usize,
    /// The input position that the first one reads.
    source: usize,
    /// The distance between the input positions that they read.
    step: usize,
}

multiversion! {
    /// Adds one row's share of the weight's gradient to `sums`, which is `[taps, channels]`.
    fn add_row<V>(
        window: &SlidingWindow,
        by_tap: &[Stretch],
        dy: &[f32],
        x: Values,
        row: usize,
        sums: &mut [f32],
    ) {
        let channels = window.channels;
        for Tap {
            number: first_tap,
            source: source_row,
        } in window.row_taps(row)
        {
            for (
                tap,
                &Stretch {
                    first,
                    count,
                    source,
                    step,
                },
            ) in by_tap
                .iter()
                .enumerate()
                .filter(|(_, stretch)| stretch.count > 0)
            {
                let line = StretchPixels {
                    dy: &dy[first * channels..][..count * channels],
                    at: source_row + source * channels,
                    step: step * channels,
                    count,
                };
                let sums = &mut sums[(first_tap + tap) * channels..][..channels];
                centred!(x, |x| line.add_to::<V>(x, sums));
            }
        }
    }
}

/// The pixels of `dy` along a [`Stretch`], and where their partners lie in the input.
struct StretchPixels<'a> {
    dy: &'a [f32],
    /// The element of the input at which the first pixel's partner starts.
    at: usize,
    /// The elements from one partner to the next.
    step: usize,
    /// The number of pixels.
    count: usize,
}

impl StretchPixels<'_> {
    /// Adds each pixel's product with its partner to `sums`, channel by channel.
    #[inline(always)]
    fn add_to<V: Vector>(&self, x: impl Centred, sums: &mut [f32]) {
        let channels = sums.len();
        let mut channel = 0;
        assert!(
            self.at + (self.count - 1) * self.step + channels <= x.len()
                && self.dy.len() == self.count * channels
        );
        // SAFETY: just checked, and each call stays within the channels.
        unsafe {
            while channel + 4 * V::LANES <= channels {
                channel = self.add_block::<V, 4>(x, channel, V::LANES, sums);
            }
            while channel + 2 * V::LANES <= channels {
                channel = self.add_block::<V, 2>(x, channel, V::LANES, sums);
            }
            while channel < channels {
                channel =
                    self.add_block::<V, 1>(x, channel, V::LANES.min(channels - channel), sums);
            }
        }
    }

    /// Does [`StretchPixels::add_to`] for `WIDTH` vectors of channels with `lanes` lanes each, and
    /// returns the next channel.
    ///
    /// # Safety
    /// These channels exist in `sums`, and the line's pixels lie within `dy` and `x`.
    #[inline(always)]
    unsafe fn add_block<V: Vector, const WIDTH: usize>(
        &self,
        x: impl Centred,
        channel: usize,
        lanes: usize,
        sums: &mut [f32],
    ) -> usize {
        let mut totals = [V::zero(); WIDTH];
        // SAFETY: the caller vouches for the pixels and the channels.
        unsafe {
            for position in 0..self.count {
                for (index, total) in totals.iter_mut().enumerate() {
                    let channel = channel + index * V::LANES;
                    let dy = V::read(self.dy.as_ptr().add(position * sums.len() + channel), lanes);
                    *total = x
                        .read::<V>(self.at + position * self.step + channel, lanes)
                        .multiply_add(dy, *total);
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
