//! Max and average pooling over up to three axes, and their gradients. A thread computes one
//! element of the result.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::WindowAxis;

use crate::divisor::{Divisor, by};
use crate::float_bits::is_nan;
use crate::gpu::{Gpu, MAX_ITERATIONS, THREADS, buffer, launch};
use crate::guard::Guard;

/// The axis that stands in for those that a window lacks.
const UNIT_AXIS: WindowAxis = WindowAxis {
    input: 1,
    output: 1,
    kernel: 1,
    stride: 1,
    dilation: 1,
    pad_before: 0,
    pad_after: 0,
};
/// Stands for the position of a window's maximum until one is found.
const NO_WINNER: u32 = u32::MAX;

/// What a pooling layer takes from each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// The maximum.
    Max,
    /// The average.
    Average {
        /// Whether padded positions count as terms.
        counts_padding: bool,
    },
}

/// A pooling layer that the kernels can compute.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// The number of samples times the number of channels.
    planes: usize,
    axes: [WindowAxis; 3],
    kind: PoolKind,
}

/// What the forward kernel writes for each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum PoolOutput {
    Average,
    Maximum,
    /// The position of the first maximum in the input.
    Winner,
}

impl Pool {
    /// Describes a layer, or gives `None` for more axes or a larger window than the kernels take.
    pub fn new(planes: usize, given: &[WindowAxis], kind: PoolKind) -> Option<Self> {
        let mut axes = [UNIT_AXIS; 3];
        axes[3_usize.checked_sub(given.len())?..].copy_from_slice(given);
        let spans = axes
            .iter()
            .map(|axis| axis.kernel * axis.dilation)
            .try_fold(1, usize::checked_mul)?;
        (spans <= 2 * MAX_ITERATIONS).then_some(Self { planes, axes, kind })
    }

    fn is_max(&self) -> bool {
        self.kind == PoolKind::Max
    }

    /// The number of elements in the input or the output, whichever `size` picks from an axis.
    fn count(&self, size: fn(&WindowAxis) -> usize) -> usize {
        self.planes * self.axes.iter().map(size).product::<usize>()
    }

    fn argument(&self) -> PoolWindowLaunch {
        let [depth, height, width] = self.axes.map(|axis| {
            let WindowAxis {
                input,
                output,
                kernel,
                stride,
                dilation,
                pad_before,
                pad_after,
            } = axis;
            let end = pad_before + input;
            let counts_padding = self.kind
                == PoolKind::Average {
                    counts_padding: true,
                };
            let counted = if counts_padding {
                0..end + pad_after
            } else {
                pad_before..end
            };
            PoolAxisLaunch::new(
                by(input),
                by(output),
                kernel,
                by(stride),
                by(dilation),
                pad_before,
                counted.start,
                counted.end,
            )
        });
        PoolWindowLaunch::new(depth, height, width)
    }
}

impl Gpu {
    /// Pools `x` into `y`.
    pub fn pool(&self, pool: &Pool, x: &Handle, y: &Handle) {
        self.pool_to(
            pool,
            x,
            y,
            if pool.is_max() {
                PoolOutput::Maximum
            } else {
                PoolOutput::Average
            },
        );
    }

    /// Computes the gradient of the layer's input.
    /// Only the gradient of a maximum reads `x`.
    pub fn pool_backward(&self, pool: &Pool, dy: &Handle, x: Option<&Handle>, dx: &Handle) {
        let winners = x.map(|x| {
            let winners = self.client.empty(4 * pool.count(|axis| axis.output));
            self.pool_to(pool, x, &winners, PoolOutput::Winner);
            winners
        });
        let count = pool.count(|axis| axis.input);
        let [dy, winners, dx] =
            [dy, winners.as_ref().unwrap_or(dy), dx].map(|handle| || buffer(handle));
        launch!(
            self,
            backward,
            count.div_ceil(THREADS),
            pool.argument(),
            dy(),
            winners(),
            dx(),
            count,
            pool.is_max()
        );
    }

    /// Launches the forward kernel.
    fn pool_to(&self, pool: &Pool, x: &Handle, y: &Handle, output: PoolOutput) {
        let count = pool.count(|axis| axis.output);
        let start = if pool.is_max() {
            f32::NEG_INFINITY
        } else {
            0.0
        };
        launch!(
            self,
            forward,
            count.div_ceil(THREADS),
            pool.argument(),
            buffer(x),
            buffer(y),
            count,
            start,
            output
        );
    }
}

/// The window as the kernels see it.
#[derive(CubeType, CubeLaunch)]
struct PoolWindow {
    depth: PoolAxis,
    height: PoolAxis,
    width: PoolAxis,
}

/// One axis of the window. A tap is a position within the window, and a padded position counts from
/// the start of the padding.
#[derive(CubeType, CubeLaunch)]
struct PoolAxis {
    input: Divisor,
    output: Divisor,
    kernel: usize,
    stride: Divisor,
    dilation: Divisor,
    padding: usize,
    /// The first padded position that an average counts.
    counted_from: usize,
    /// The padded position after its last.
    counted_to: usize,
}

#[cube]
impl PoolAxis {
    /// The first tap of an output's window that lies at or beyond a padded position.
    fn tap_at(&self, output: usize, position: usize) -> usize {
        let start = output * self.stride.value;
        min(
            self.dilation
                .div(max(position, start) - start + self.dilation.value - 1),
            self.kernel,
        )
    }

    /// The first tap of an output's window that lies inside the input, and the one after the last.
    fn taps(&self, output: usize) -> (usize, usize) {
        (
            self.tap_at(output, self.padding),
            self.tap_at(output, self.padding + self.input.value),
        )
    }

    /// The number of an output's taps that an average counts.
    fn counted(&self, output: usize) -> usize {
        self.tap_at(output, self.counted_to) - self.tap_at(output, self.counted_from)
    }

    /// The flat index of the input that a tap reads, where `outer` is that of the axes before.
    fn source(&self, outer: usize, output: usize, tap: usize) -> usize {
        outer * self.input.value + output * self.stride.value + tap * self.dilation.value
            - self.padding
    }

    /// The first output whose window spans an input position, and the one after the last.
    fn windows(&self, input: usize) -> (usize, usize) {
        let padded = input + self.padding;
        let span = (self.kernel - 1) * self.dilation.value;
        let first = self
            .stride
            .div(max(padded, span) - span + self.stride.value - 1);
        (first, min(self.stride.div(padded) + 1, self.output.value))
    }

    /// Whether a window that spans an input position also has a tap on it, despite its dilation.
    fn has_tap(&self, output: usize, input: usize) -> bool {
        self.dilation
            .div_mod(input + self.padding - output * self.stride.value)
            .1
            == 0
    }
}

/// The kernel for [`Gpu::pool`], with a thread for each output.
#[cube(launch, create_dummy_kernel)]
fn forward(
    window: &PoolWindow,
    x: &[f32],
    y: &mut [u32],
    count: usize,
    start: f32,
    #[comptime] output: PoolOutput,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own >= count {
        terminate!();
    }
    let (rest, w) = window.width.output.div_mod(own);
    let (rest, h) = window.height.output.div_mod(rest);
    let (plane, d) = window.depth.output.div_mod(rest);
    let (first_d, end_d) = window.depth.taps(d);
    let (first_h, end_h) = window.height.taps(h);
    let (first_w, end_w) = window.width.taps(w);
    let mut result = start;
    let mut winner = NO_WINNER.runtime();
    for tap_d in first_d..end_d {
        for tap_h in first_h..end_h {
            let row = window
                .height
                .source(window.depth.source(plane, d, tap_d), h, tap_h);
            for tap_w in first_w..end_w {
                let at = window.width.source(row, w, tap_w);
                let value = x[at];
                if comptime!(output == PoolOutput::Average) {
                    result += value;
                } else if is_nan(value)
                    || winner == NO_WINNER
                    || (value > result && !is_nan(result))
                {
                    result = value;
                    winner = at as u32;
                }
            }
        }
    }
    y[own] = match output {
        PoolOutput::Average => u32::reinterpret(result / divisor(window, d, h, w)),
        PoolOutput::Maximum => u32::reinterpret(result),
        PoolOutput::Winner => winner,
    };
    guard.check_accesses();
}

/// The number of terms in the average at one output.
#[cube]
fn divisor(window: &PoolWindow, d: usize, h: usize, w: usize) -> f32 {
    f32::cast_from(window.depth.counted(d) * window.height.counted(h) * window.width.counted(w))
}

/// The kernel for [`Gpu::pool_backward`]. A thread takes one input, and sums over the windows that
/// hold it.
#[cube(launch, create_dummy_kernel)]
fn backward(
    window: &PoolWindow,
    dy: &[f32],
    winners: &[u32],
    dx: &mut [f32],
    count: usize,
    #[comptime] is_max: bool,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own >= count {
        terminate!();
    }
    let (rest, at_w) = window.width.input.div_mod(own);
    let (rest, at_h) = window.height.input.div_mod(rest);
    let (plane, at_d) = window.depth.input.div_mod(rest);
    let (first_d, end_d) = window.depth.windows(at_d);
    let (first_h, end_h) = window.height.windows(at_h);
    let (first_w, end_w) = window.width.windows(at_w);
    let mut sum = 0f32;
    for d in first_d..end_d {
        for h in first_h..end_h {
            let row = (plane * window.depth.output.value + d) * window.height.output.value + h;
            for w in first_w..end_w {
                let at = row * window.width.output.value + w;
                if is_max {
                    sum += select(winners[at] == own as u32, dy[at], 0f32);
                } else if window.depth.has_tap(d, at_d)
                    && window.height.has_tap(h, at_h)
                    && window.width.has_tap(w, at_w)
                {
                    sum += dy[at] / divisor(window, d, h, w);
                }
            }
        }
    }
    dx[own] = sum;
    guard.check_accesses();
}
