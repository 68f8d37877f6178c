//! Max and average pooling over up to three axes, and their gradients. A thread computes one element of the result.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::WindowAxis;

use crate::Gpu;
use crate::chain::is_nan;
use crate::divisor::{Divisor, by};
use crate::gpu::{MOST_TURNS, THREADS, buffer, launch};

const UNIT_AXIS: WindowAxis =
    WindowAxis { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };
const NO_WINNER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// Samples times channels.
    planes: usize,
    axes: [WindowAxis; 3],
    is_max: bool,
    counts_padding: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Output {
    Average,
    Maximum,
    /// The position of the first maximum in the input.
    Winner,
}

impl Pool {
    /// `None` for more axes or a larger window than the kernels take.
    pub fn new(planes: usize, given: &[WindowAxis], is_max: bool, counts_padding: bool) -> Option<Self> {
        let mut axes = [UNIT_AXIS; 3];
        axes[3_usize.checked_sub(given.len())?..].copy_from_slice(given);
        let spans = axes.iter().map(|axis| axis.kernel * axis.dilation).try_fold(1, usize::checked_mul)?;
        (spans <= 2 * MOST_TURNS).then_some(Self { planes, axes, is_max, counts_padding })
    }

    fn count(&self, size: fn(&WindowAxis) -> usize) -> usize {
        self.planes * self.axes.iter().map(size).product::<usize>()
    }

    fn argument(&self) -> WindowLaunch {
        let [depth, height, width] = self.axes.map(|axis| {
            let WindowAxis { input, output, kernel, stride, dilation, pad_before, pad_after } = axis;
            let end = pad_before + input;
            let (from, to) = if self.counts_padding { (0, end + pad_after) } else { (pad_before, end) };
            AxisLaunch::new(by(input), by(output), kernel, by(stride), by(dilation), pad_before, from, to)
        });
        WindowLaunch::new(depth, height, width)
    }
}

impl Gpu {
    pub fn pool(&self, pool: &Pool, x: &Handle, y: &Handle) {
        self.pool_to(pool, x, y, if pool.is_max { Output::Maximum } else { Output::Average });
    }

    /// Only the gradient of a maximum reads `x`.
    pub fn pool_backward(&self, pool: &Pool, dy: &Handle, x: Option<&Handle>, dx: &Handle) {
        let winners = x.map(|x| {
            let winners = self.client.empty(4 * pool.count(|axis| axis.output));
            self.pool_to(pool, x, &winners, Output::Winner);
            winners
        });
        let count = pool.count(|axis| axis.input);
        let [dy, winners, dx] = [dy, winners.as_ref().unwrap_or(dy), dx].map(|handle| || buffer(handle));
        launch!(self, backward, count.div_ceil(THREADS), pool.argument(), dy(), winners(), dx(), count, pool.is_max);
    }

    fn pool_to(&self, pool: &Pool, x: &Handle, y: &Handle, output: Output) {
        let (count, start) = (pool.count(|axis| axis.output), if pool.is_max { f32::NEG_INFINITY } else { 0.0 });
        launch!(self, forward, count.div_ceil(THREADS), pool.argument(), buffer(x), buffer(y), count, start, output);
    }
}

#[derive(CubeType, CubeLaunch)]
struct Window {
    depth: Axis,
    height: Axis,
    width: Axis,
}

#[derive(CubeType, CubeLaunch)]
struct Axis {
    input: Divisor,
    output: Divisor,
    kernel: usize,
    stride: Divisor,
    dilation: Divisor,
    padding: usize,
    /// The padded positions that an average counts.
    counted_from: usize,
    counted_to: usize,
}

#[cube]
impl Axis {
    /// The first tap of an output's window that lies at or beyond a padded position.
    fn tap_at(&self, output: usize, position: usize) -> usize {
        let start = output * self.stride.value;
        min(self.dilation.div(max(position, start) - start + self.dilation.value - 1), self.kernel)
    }

    fn taps(&self, output: usize) -> (usize, usize) {
        (self.tap_at(output, self.padding), self.tap_at(output, self.padding + self.input.value))
    }

    fn counted(&self, output: usize) -> usize {
        self.tap_at(output, self.counted_to) - self.tap_at(output, self.counted_from)
    }

    fn source(&self, outer: usize, output: usize, tap: usize) -> usize {
        outer * self.input.value + output * self.stride.value + tap * self.dilation.value - self.padding
    }

    /// The outputs whose windows span an input position.
    fn windows(&self, input: usize) -> (usize, usize) {
        let (padded, span) = (input + self.padding, (self.kernel - 1) * self.dilation.value);
        let first = self.stride.div(max(padded, span) - span + self.stride.value - 1);
        (first, min(self.stride.div(padded) + 1, self.output.value))
    }

    fn has_tap(&self, output: usize, input: usize) -> bool {
        self.dilation.div_mod(input + self.padding - output * self.stride.value).1 == 0
    }
}

#[cube(launch, create_dummy_kernel)]
fn forward(window: &Window, x: &[f32], y: &mut [u32], count: usize, start: f32, #[comptime] output: Output) {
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
            let row = window.height.source(window.depth.source(plane, d, tap_d), h, tap_h);
            for tap_w in first_w..end_w {
                let at = window.width.source(row, w, tap_w);
                let value = x[at];
                if comptime!(output == Output::Average) {
                    result += value;
                } else if is_nan(value) || winner == NO_WINNER || (value > result && !is_nan(result)) {
                    result = value;
                    winner = at as u32;
                }
            }
        }
    }
    y[own] = match output {
        Output::Average => u32::reinterpret(result / divisor(window, d, h, w)),
        Output::Maximum => u32::reinterpret(result),
        Output::Winner => winner,
    };
}

#[cube]
fn divisor(window: &Window, d: usize, h: usize, w: usize) -> f32 {
    f32::cast_from(window.depth.counted(d) * window.height.counted(h) * window.width.counted(w))
}

#[cube(launch, create_dummy_kernel)]
fn backward(window: &Window, dy: &[f32], winners: &[u32], dx: &mut [f32], count: usize, #[comptime] is_max: bool) {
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
}
