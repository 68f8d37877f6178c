//! Pooling, one tap of the window at a time: each tap is a strided slice of the padded input.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::Tensor;
use qat_graph::operators::slice::Span;
use qat_graph::operators::window::{Window, WindowAxis};

use crate::array::Array;
use crate::kernel::{Kernel, Setup, binary, unary};

/// The kernel for max or average pooling or a gradient of either, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(Some(match kind {
        "MaxPool" => max_pool(setup)?,
        "qat.MaxPoolGrad" => {
            let pool = PoolTaps::new(setup, setup.output_shape())?;
            binary(move |dy: Array<B>, x| {
                let (maxima, padded) = pool.maxima(x);
                // The first tap that equals the maximum claims the gradient.
                let mut unclaimed = dy;
                pool.spread(&padded, |tap| {
                    let wins = padded.clone().slice(tap).equal(maxima.clone());
                    let share = unclaimed.clone().only_where(wins.clone());
                    unclaimed = unclaimed.clone().only_where(wins.inverted());
                    share
                })
            })
        }
        "AveragePool" => {
            let pool = PoolTaps::new(setup, setup.input_shape(0))?;
            let divisors = pool.divisors(setup);
            unary(move |x| {
                let padded = input_to_reach(x, &pool.axes, 0.0);
                pool.fold(&padded, |sum, tap| sum + tap) / divisors.clone()
            })
        }
        "qat.AveragePoolGrad" => {
            let pool = PoolTaps::new(setup, setup.output_shape())?;
            let divisors = pool.divisors(setup);
            unary(move |dy: Array<B>| {
                let shares = dy / divisors.clone();
                pool.spread(&shares, |_| shares.clone())
            })
        }
        _ => return Ok(None),
    }))
}

/// Pads or cuts the spatial axes to the positions that the windows span.
pub fn input_to_reach<B: Backend>(x: Array<B>, axes: &[WindowAxis], fill: f32) -> Array<B> {
    let fill = x.scalar_like(fill);
    x.pad(&padding(axes, 1), fill)
}

/// Undoes [`input_to_reach`]: cuts the padding, and adds zeros where no window reaches.
pub fn reach_to_input<B: Backend>(x: Array<B>, axes: &[WindowAxis]) -> Array<B> {
    let zero = x.scalar_like(0.0);
    x.pad(&padding(axes, -1), zero)
}

/// The shape that [`input_to_reach`] gives an input of this shape.
pub fn reach_shape(input: &[usize], axes: &[WindowAxis]) -> Vec<usize> {
    input[..2]
        .iter()
        .copied()
        .chain(axes.iter().map(WindowAxis::reach))
        .collect()
}

/// The amounts to add before and after each axis of the input, times `sign`.
fn padding(axes: &[WindowAxis], sign: i64) -> Vec<(i64, i64)> {
    let amounts = |axis: &WindowAxis| {
        let before = axis.pad_before as i64;
        (
            sign * before,
            sign * (axis.reach() as i64 - before - axis.input as i64),
        )
    };
    [(0, 0); 2]
        .into_iter()
        .chain(axes.iter().map(amounts))
        .collect()
}

/// A pooling window as a list of taps, one for each position in the window.
struct PoolTaps {
    /// The shape of the forward pass's input.
    shape: Vec<usize>,
    axes: Vec<WindowAxis>,
    /// The slice of the padded input that each tap reads, in row-major order.
    taps: Vec<Vec<Span>>,
}

impl PoolTaps {
    fn new<B: Backend>(setup: &Setup<B>, shape: Vec<usize>) -> Result<Self> {
        let axes = Window::parse(setup.node(), None)?.axes(&shape)?;
        let mut taps = vec![vec![Span::whole(shape[0]), Span::whole(shape[1])]];
        for axis in &axes {
            let span = |tap| Span {
                start: tap * axis.dilation,
                count: axis.output,
                step: axis.stride as isize,
            };
            let mut longer = Vec::new();
            for outer in &taps {
                longer.extend((0..axis.kernel).map(|tap| [&outer[..], &[span(tap)]].concat()));
            }
            taps = longer;
        }
        Ok(Self { shape, axes, taps })
    }

    /// Combines the slices of all taps into one.
    fn fold<B: Backend>(
        &self,
        padded: &Array<B>,
        combine: impl Fn(Array<B>, Array<B>) -> Array<B>,
    ) -> Array<B> {
        let tap = |spans: &Vec<Span>| padded.clone().slice(spans);
        self.taps[1..]
            .iter()
            .map(tap)
            .fold(tap(&self.taps[0]), combine)
    }

    /// Returns the maximum of each window, and the padded input.
    fn maxima<B: Backend>(&self, x: Array<B>) -> (Array<B>, Array<B>) {
        let padded = input_to_reach(x, &self.axes, f32::NEG_INFINITY);
        (self.fold(&padded, Array::maximum), padded)
    }

    /// Adds each tap's share into zeros shaped like the input.
    fn spread<B: Backend>(
        &self,
        like: &Array<B>,
        mut share: impl FnMut(&[Span]) -> Array<B>,
    ) -> Array<B> {
        let mut total = like.zeros(&reach_shape(&self.shape, &self.axes));
        for tap in &self.taps {
            let sum = share(tap) + total.clone().slice(tap);
            total = total.assign(tap, sum);
        }
        reach_to_input(total, &self.axes)
    }

    /// How many terms each average has. What `ceil_mode` adds beyond the padding never counts.
    fn divisors<B: Backend>(&self, setup: &Setup<B>) -> Array<B> {
        let counts_padding = setup.node().flag("count_include_pad");
        let mut counts = vec![1.0_f32];
        for axis in &self.axes {
            let end = axis.pad_before + axis.input;
            let counted = if counts_padding {
                0..end + axis.pad_after
            } else {
                axis.pad_before..end
            };
            let count = |at: usize| {
                let positions = (0..axis.kernel).map(|tap| at * axis.stride + tap * axis.dilation);
                positions
                    .filter(|position| counted.contains(position))
                    .count()
            };
            counts = counts
                .iter()
                .flat_map(|outer| (0..axis.output).map(move |at| outer * count(at) as f32))
                .collect();
        }
        let shape: Vec<usize> = self.axes.iter().map(|axis| axis.output).collect();
        setup.upload(Tensor::from_f32(&shape, counts))
    }
}

/// The kernel for MaxPool, with the position of each maximum if that output is read.
fn max_pool<B: Backend>(setup: &Setup<B>) -> Result<Kernel<B>> {
    let pool = PoolTaps::new(setup, setup.input_shape(0))?;
    if !setup.wants(1) {
        return Ok(unary(move |x| pool.maxima(x).0));
    }
    let mut shape = pool.shape.clone();
    let mut order = (0..pool.shape.len()).collect::<Vec<_>>();
    if setup.node().flag("storage_order") {
        shape[2..].reverse();
        order[2..].reverse();
    }
    let positions = Tensor::from_i64(
        &shape,
        (0..shape.iter().product::<usize>() as i64).collect(),
    );
    let positions = input_to_reach(setup.upload(positions).permute(&order), &pool.axes, -1.0);
    Ok(Box::new(move |operands| {
        let (maxima, padded) = pool.maxima(operands.take(0));
        // Going backwards leaves the first maximum.
        let winners = pool
            .taps
            .iter()
            .rev()
            .fold(positions.scalar_like(-1.0), |winners, tap| {
                winners.replaced(
                    padded.clone().slice(tap).equal(maxima.clone()),
                    positions.clone().slice(tap),
                )
            });
        Ok(vec![maxima, winners])
    }))
}
