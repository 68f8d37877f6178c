//! Depthwise convolution and max pooling on channels-last tensors, a vector of channels at a time.

mod depthwise;
mod max_pool;

use qat_expr::WindowAxis;

use crate::GRAIN;
use crate::chain::Sink;
use crate::scratch::Scratch;
use crate::simd::Vector;

/// For each position of one axis, its taps that are no padding, each with the position that it reads.
#[derive(Clone, Debug)]
struct Taps {
    positions: Vec<Vec<(usize, usize)>>,
    kernel: usize,
    sources: usize,
}

impl Taps {
    /// Backward, a position is an input, and it reads the outputs that it went into.
    fn new(axis: &WindowAxis, is_backward: bool) -> Self {
        let (count, sources) = if is_backward { (axis.input, axis.output) } else { (axis.output, axis.input) };
        let mut positions = vec![Vec::new(); count];
        for (output, tap) in (0..axis.output).flat_map(|output| (0..axis.kernel).map(move |tap| (output, tap))) {
            let input = (output * axis.stride + tap * axis.dilation).checked_sub(axis.pad_before);
            if let Some(input) = input.filter(|&input| input < axis.input) {
                let (position, source) = if is_backward { (input, output) } else { (output, input) };
                positions[position].push((tap, source));
            }
        }
        Self { positions, kernel: axis.kernel, sources }
    }
}

/// A window over a batch of images, in one direction.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    batch: usize,
    channels: usize,
    axes: [Taps; 3],
}

/// What is computed from the taps of one position, for `WIDTH` vectors of channels.
trait Gather<V: Vector>: Copy {
    type State: Copy;
    fn start(self) -> Self::State;
    /// # Safety
    /// `count` channels from `channel` on exist, and `at` is the first of them in a pixel of the source.
    unsafe fn add(self, state: Self::State, tap: usize, channel: usize, at: usize, count: usize) -> Self::State;
    fn finish(self, state: Self::State) -> V;
}

impl Window {
    pub fn new(batch: usize, channels: usize, axes: &[WindowAxis; 3], is_backward: bool) -> Self {
        Self { batch, channels, axes: axes.each_ref().map(|axis| Taps::new(axis, is_backward)) }
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// Lines of pixels along the last axis.
    fn rows(&self) -> usize {
        self.batch * self.axes[0].positions.len() * self.axes[1].positions.len()
    }

    fn row_length(&self) -> usize {
        self.axes[2].positions.len() * self.channels
    }

    pub fn length(&self) -> usize {
        self.rows() * self.row_length()
    }

    fn source_length(&self) -> usize {
        self.batch * self.channels * self.axes.iter().map(|axis| axis.sources).product::<usize>()
    }

    /// How many rows are worth a task.
    fn least_rows(&self) -> usize {
        GRAIN.div_ceil(self.row_length())
    }

    /// The taps of a row along the first two axes: the number of the first one along the last, and the source's row.
    #[inline(always)]
    fn row_taps(&self, row: usize) -> impl Iterator<Item = (usize, usize)> {
        let [depth, height, width] = &self.axes;
        let (plane, h) = (row / height.positions.len(), row % height.positions.len());
        let (image, d) = (plane / depth.positions.len(), plane % depth.positions.len());
        depth.positions[d].iter().flat_map(move |&(d_tap, d)| {
            height.positions[h].iter().map(move |&(h_tap, h)| {
                let source = (image * depth.sources + d) * height.sources + h;
                ((d_tap * height.kernel + h_tap) * width.kernel, source * width.sources * self.channels)
            })
        })
    }

    /// Hands each row that `fill` computes to the sink.
    fn emit_rows(&self, sink: &mut Sink, fill: impl Fn(usize, &mut [f32]) + Sync) {
        let length = self.row_length();
        assert_eq!(sink.len(), self.length());
        // Short rows go together, as a chain has a cost for each call.
        let together = (1024 / length).max(1);
        sink.share(self.rows(), self.least_rows(), |rows, writer| {
            let mut values = Scratch::new(together * length);
            for first in rows.clone().step_by(together) {
                let values = &mut values[..together.min(rows.end - first) * length];
                values.chunks_mut(length).zip(first..).for_each(|(values, row)| fill(row, values));
                // SAFETY: each row belongs to one task.
                unsafe { writer.put(first * length, values) };
            }
        });
    }

    /// # Safety
    /// The source that `gather` reads has [`Window::source_length`] elements.
    #[inline(always)]
    unsafe fn gather_row<V: Vector>(&self, row: usize, gather: impl Gather<V>, results: &mut [f32]) {
        const MOST_KEPT: usize = 16;
        let (mut kept, mut many, mut count) = ([(0, 0); MOST_KEPT], Vec::new(), 0);
        for tap in self.row_taps(row) {
            kept[count % MOST_KEPT] = tap;
            count += 1;
        }
        if count > MOST_KEPT {
            many.extend(self.row_taps(row));
        }
        let row_taps = kept.get(..count).unwrap_or(&many);
        for (taps, results) in self.axes[2].positions.iter().zip(results.chunks_exact_mut(self.channels)) {
            let mut channel = 0;
            // SAFETY: each call stays within the channels.
            unsafe {
                while channel + 4 * V::LANES <= self.channels {
                    channel = self.gather_block::<V, _, 4>(gather, [row_taps, taps], channel, V::LANES, results);
                }
                while channel + 2 * V::LANES <= self.channels {
                    channel = self.gather_block::<V, _, 2>(gather, [row_taps, taps], channel, V::LANES, results);
                }
                while channel < self.channels {
                    let count = V::LANES.min(self.channels - channel);
                    channel = self.gather_block::<V, _, 1>(gather, [row_taps, taps], channel, count, results);
                }
            }
        }
    }

    /// Returns the next channel.
    #[inline(always)]
    unsafe fn gather_block<V: Vector, G: Gather<V>, const WIDTH: usize>(
        &self,
        gather: G,
        [row_taps, taps]: [&[(usize, usize)]; 2],
        channel: usize,
        count: usize,
        results: &mut [f32],
    ) -> usize {
        let mut states = [gather.start(); WIDTH];
        for &(first_tap, row) in row_taps {
            for &(tap, source) in taps {
                for (index, state) in states.iter_mut().enumerate() {
                    let channel = channel + index * V::LANES;
                    *state = unsafe {
                        gather.add(*state, first_tap + tap, channel, row + source * self.channels + channel, count)
                    };
                }
            }
        }
        for (index, state) in states.into_iter().enumerate() {
            unsafe { gather.finish(state).write(results.as_mut_ptr().add(channel + index * V::LANES), count) };
        }
        channel + WIDTH * V::LANES
    }
}
