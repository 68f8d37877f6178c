//! Pooling, one tap of the window at a time: each tap is a strided slice of the padded input.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::Tensor;
use qat_graph::operators::slice::Span;
use qat_graph::operators::window::{Window, WindowAxis};

use crate::array::Array;
use crate::kernel::{Kernel, Setup, binary, unary};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(Some(match kind {
        "MaxPool" => max_pool(setup)?,
        "qat.MaxPoolGrad" => {
            let pool = Pool::new(setup, setup.output_shape())?;
            binary(move |dy: Array<B>, x| {
                let (maxima, padded) = pool.maxima(x);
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
            let pool = Pool::new(setup, setup.input_shape(0))?;
            let divisors = pool.divisors(setup);
            unary(move |x| {
                let padded = input_to_reach(x, &pool.axes, 0.0);
                pool.fold(&padded, |sum, tap| sum + tap) / divisors.clone()
            })
        }
        "qat.AveragePoolGrad" => {
            let pool = Pool::new(setup, setup.output_shape())?;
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

/// The reverse of [`input_to_reach`].
pub fn reach_to_input<B: Backend>(x: Array<B>, axes: &[WindowAxis]) -> Array<B> {
    let zero = x.scalar_like(0.0);
    x.pad(&padding(axes, -1), zero)
}

fn padding(axes: &[WindowAxis], sign: i64) -> Vec<(i64, i64)> {
    let amounts = |axis: &WindowAxis| {
        let before = axis.pad_before as i64;
        (sign * before, sign * (axis.reach() as i64 - before - axis.input as i64))
    };
    [(0, 0); 2].into_iter().chain(axes.iter().map(amounts)).collect()
}

struct Pool {
    shape: Vec<usize>,
    axes: Vec<WindowAxis>,
    /// In row-major order.
    taps: Vec<Vec<Span>>,
}

impl Pool {
    fn new<B: Backend>(setup: &Setup<B>, shape: Vec<usize>) -> Result<Self> {
        let axes = Window::parse(setup.node(), None)?.axes(&shape)?;
        let taps = axes.iter().fold(vec![vec![Span::whole(shape[0]), Span::whole(shape[1])]], |taps, axis| {
            let span = |tap| Span { start: tap * axis.dilation, count: axis.output, step: axis.stride as isize };
            taps.iter().flat_map(|outer| (0..axis.kernel).map(move |tap| [&outer[..], &[span(tap)]].concat())).collect()
        });
        Ok(Self { shape, axes, taps })
    }

    fn fold<B: Backend>(&self, padded: &Array<B>, combine: impl Fn(Array<B>, Array<B>) -> Array<B>) -> Array<B> {
        let tap = |spans: &Vec<Span>| padded.clone().slice(spans);
        self.taps[1..].iter().map(tap).fold(tap(&self.taps[0]), combine)
    }

    /// The maxima, and the padded input.
    fn maxima<B: Backend>(&self, x: Array<B>) -> (Array<B>, Array<B>) {
        let padded = input_to_reach(x, &self.axes, f32::NEG_INFINITY);
        (self.fold(&padded, Array::maximum), padded)
    }

    /// Adds each tap's share into zeros shaped like the input.
    fn spread<B: Backend>(&self, like: &Array<B>, mut share: impl FnMut(&[Span]) -> Array<B>) -> Array<B> {
        let reach: Vec<usize> =
            self.shape[..2].iter().copied().chain(self.axes.iter().map(WindowAxis::reach)).collect();
        let total = self.taps.iter().fold(like.zeros(&reach), |total, tap| {
            let sum = share(tap) + total.clone().slice(tap);
            total.assign(tap, sum)
        });
        reach_to_input(total, &self.axes)
    }

    /// How many terms each average has. What `ceil_mode` adds beyond the padding never counts.
    fn divisors<B: Backend>(&self, setup: &Setup<B>) -> Array<B> {
        let counts = self.axes.iter().fold(vec![1.0], |outer: Vec<f32>, axis| {
            let end = axis.pad_before + axis.input;
            let counted =
                if setup.node().flag("count_include_pad") { 0..end + axis.pad_after } else { axis.pad_before..end };
            let count =
                |at| (0..axis.kernel).filter(|tap| counted.contains(&(at * axis.stride + tap * axis.dilation))).count();
            outer.iter().flat_map(|outer| (0..axis.output).map(move |at| outer * count(at) as f32)).collect()
        });
        setup.upload(Tensor::from_f32(&self.axes.iter().map(|axis| axis.output).collect::<Vec<_>>(), counts))
    }
}

fn max_pool<B: Backend>(setup: &Setup<B>) -> Result<Kernel<B>> {
    let pool = Pool::new(setup, setup.input_shape(0))?;
    if !setup.wants(1) {
        return Ok(unary(move |x| pool.maxima(x).0));
    }
    let (mut shape, mut order) = (pool.shape.clone(), (0..pool.shape.len()).collect::<Vec<_>>());
    if setup.node().flag("storage_order") {
        shape[2..].reverse();
        order[2..].reverse();
    }
    let positions = Tensor::from_i64(&shape, (0..shape.iter().product::<usize>() as i64).collect());
    let positions = input_to_reach(setup.upload(positions).permute(&order), &pool.axes, -1.0);
    Ok(Box::new(move |operands| {
        let (maxima, padded) = pool.maxima(operands.take(0));
        // Going backwards leaves the first maximum.
        let winners = pool.taps.iter().rev().fold(positions.scalar_like(-1.0), |winners, tap| {
            winners.replaced(padded.clone().slice(tap).equal(maxima.clone()), positions.clone().slice(tap))
        });
        Ok(vec![maxima, winners])
    }))
}
