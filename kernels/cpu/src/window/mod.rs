//! Depthwise convolution and max pooling on channels-last tensors, a vector of channels at a time.

mod depthwise;
mod max_pool;

use qat_expr::WindowAxis;

use crate::chain::Sink;
use crate::scratch::Scratch;
use crate::simd::Vector;
use crate::tasks::GRAIN;

/// Which way a window is followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Each position is an output, and reads the inputs under its window.
    Forward,
    /// Each position is an input, and reads the outputs that it went into.
    Backward,
}

/// One tap of one position.
#[derive(Clone, Copy, Debug, Default)]
struct Tap {
    /// Its number in the kernel.
    number: usize,
    /// Where it reads the source.
    source: usize,
}

/// The taps along one axis of a window.
#[derive(Clone, Debug)]
struct AxisTaps {
    /// For each position, its taps that do not fall on padding.
    positions: Vec<Vec<Tap>>,
    /// The length of the kernel.
    kernel: usize,
    /// The length of the source.
    sources: usize,
}

impl AxisTaps {
    fn new(axis: &WindowAxis, direction: Direction) -> Self {
        let (count, sources) = match direction {
            Direction::Forward => (axis.output, axis.input),
            Direction::Backward => (axis.input, axis.output),
        };
        let mut positions = vec![Vec::new(); count];
        for output in 0..axis.output {
            for number in 0..axis.kernel {
                let input =
                    (output * axis.stride + number * axis.dilation).checked_sub(axis.pad_before);
                let Some(input) = input.filter(|&input| input < axis.input) else {
                    continue;
                };
                match direction {
                    Direction::Forward => positions[output].push(Tap {
                        number,
                        source: input,
                    }),
                    Direction::Backward => positions[input].push(Tap {
                        number,
                        source: output,
                    }),
                }
            }
        }
        Self {
            positions,
            kernel: axis.kernel,
            sources,
        }
    }
}

/// A window that slides over a batch of images, in one [`Direction`]. The tensor that it reads is
/// called its source.
#[derive(Clone, Debug)]
pub(crate) struct SlidingWindow {
    batch: usize,
    channels: usize,
    axes: [AxisTaps; 3],
}

/// Reduces the taps of one position to its result, for a vector of channels.
trait TapReducer<V: Vector>: Copy {
    /// What is carried from tap to tap.
    type State: Copy;
    /// Returns the state before any tap.
    fn start(self) -> Self::State;
    /// Takes in one tap.
    ///
    /// # Safety
    /// `count` channels from `channel` on exist, and `at` is the first of them in a pixel of the
    /// source.
    unsafe fn add(
        self,
        state: Self::State,
        tap: usize,
        channel: usize,
        at: usize,
        count: usize,
    ) -> Self::State;
    /// Returns the result after the last tap.
    fn finish(self, state: Self::State) -> V;
}

impl SlidingWindow {
    /// Lists the taps of every position.
    pub fn new(
        batch: usize,
        channels: usize,
        axes: &[WindowAxis; 3],
        direction: Direction,
    ) -> Self {
        Self {
            batch,
            channels,
            axes: axes.each_ref().map(|axis| AxisTaps::new(axis, direction)),
        }
    }

    /// Returns the number of taps in the kernel.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// Returns the number of rows of results in the batch. A row is the pixels along the last axis.
    fn rows(&self) -> usize {
        self.batch * self.axes[0].positions.len() * self.axes[1].positions.len()
    }

    fn row_length(&self) -> usize {
        self.axes[2].positions.len() * self.channels
    }

    /// Returns the number of results.
    pub fn length(&self) -> usize {
        self.rows() * self.row_length()
    }

    fn source_length(&self) -> usize {
        self.batch * self.channels * self.axes.iter().map(|axis| axis.sources).product::<usize>()
    }

    /// Returns how many rows are worth a task.
    fn min_task_rows(&self) -> usize {
        GRAIN.div_ceil(self.row_length())
    }

    /// Yields a row's taps along the first two axes. Each has the number of its first tap along the
    /// last axis, and the element at which its row of the source starts.
    #[inline(always)]
    fn row_taps(&self, row: usize) -> impl Iterator<Item = Tap> {
        let [depth, height, width] = &self.axes;
        let plane = row / height.positions.len();
        let h = row % height.positions.len();
        let image = plane / depth.positions.len();
        let d = plane % depth.positions.len();
        depth.positions[d].iter().flat_map(
            move |&Tap {
                      number: d_tap,
                      source: d,
                  }| {
                height.positions[h].iter().map(
                    move |&Tap {
                              number: h_tap,
                              source: h,
                          }| {
                        let source = (image * depth.sources + d) * height.sources + h;
                        Tap {
                            number: (d_tap * height.kernel + h_tap) * width.kernel,
                            source: source * width.sources * self.channels,
                        }
                    },
                )
            },
        )
    }

    /// Hands each row that `fill` computes to the sink.
    fn emit_rows(&self, sink: &mut Sink, fill: impl Fn(usize, &mut [f32]) + Sync) {
        let length = self.row_length();
        assert_eq!(sink.len(), self.length());
        // Short rows go together, as a chain has a cost for each call.
        let together = (1024 / length).max(1);
        sink.share(self.rows(), self.min_task_rows(), |rows, writer| {
            let mut values = Scratch::new(together * length);
            for first in rows.clone().step_by(together) {
                let values = &mut values[..together.min(rows.end - first) * length];
                for (values, row) in values.chunks_mut(length).zip(first..) {
                    fill(row, values);
                }
                // SAFETY: each row belongs to one task.
                unsafe { writer.put(first * length, values) };
            }
        });
    }

    /// Computes one row of results.
    ///
    /// # Safety
    /// The source that `reducer` reads has [`SlidingWindow::source_length`] elements.
    #[inline(always)]
    unsafe fn reduce_row<V: Vector>(
        &self,
        row: usize,
        reducer: impl TapReducer<V>,
        results: &mut [f32],
    ) {
        // A row's taps are listed on the stack, unless there are more than this.
        const MAX_KEPT: usize = 16;
        let mut kept = [Tap::default(); MAX_KEPT];
        let mut many = Vec::new();
        let mut count = 0;
        for tap in self.row_taps(row) {
            kept[count % MAX_KEPT] = tap;
            count += 1;
        }
        if count > MAX_KEPT {
            many.extend(self.row_taps(row));
        }
        let row_taps = kept.get(..count).unwrap_or(&many);
        for (taps, results) in self.axes[2]
            .positions
            .iter()
            .zip(results.chunks_exact_mut(self.channels))
        {
            let mut channel = 0;
            // SAFETY: each call stays within the channels.
            unsafe {
                while channel + 4 * V::LANES <= self.channels {
                    channel = self.reduce_block::<V, _, 4>(
                        reducer,
                        row_taps,
                        taps,
                        channel,
                        V::LANES,
                        results,
                    );
                }
                while channel + 2 * V::LANES <= self.channels {
                    channel = self.reduce_block::<V, _, 2>(
                        reducer,
                        row_taps,
                        taps,
                        channel,
                        V::LANES,
                        results,
                    );
                }
                while channel < self.channels {
                    let count = V::LANES.min(self.channels - channel);
                    channel = self
                        .reduce_block::<V, _, 1>(reducer, row_taps, taps, channel, count, results);
                }
            }
        }
    }

    /// Computes `WIDTH` vectors of one pixel's channels, with `count` lanes each, and returns the
    /// next channel.
    ///
    /// # Safety
    /// As for [`SlidingWindow::reduce_row`]. Also, these channels exist, and `results` is a whole
    /// pixel.
    #[inline(always)]
    unsafe fn reduce_block<V: Vector, G: TapReducer<V>, const WIDTH: usize>(
        &self,
        reducer: G,
        row_taps: &[Tap],
        taps: &[Tap],
        channel: usize,
        count: usize,
        results: &mut [f32],
    ) -> usize {
        let mut states = [reducer.start(); WIDTH];
        for &Tap {
            number: first_tap,
            source: row,
        } in row_taps
        {
            for &Tap {
                number: tap,
                source,
            } in taps
            {
                for (index, state) in states.iter_mut().enumerate() {
                    let channel = channel + index * V::LANES;
                    // SAFETY: taps lie within the source, and the caller vouches for the channels.
                    *state = unsafe {
                        reducer.add(
                            *state,
                            first_tap + tap,
                            channel,
                            row + source * self.channels + channel,
                            count,
                        )
                    };
                }
            }
        }
        for (index, state) in states.into_iter().enumerate() {
            // SAFETY: `results` is a whole pixel, which has these channels.
            unsafe {
                reducer
                    .finish(state)
                    .write(results.as_mut_ptr().add(channel + index * V::LANES), count)
            };
        }
        channel + WIDTH * V::LANES
    }
}
