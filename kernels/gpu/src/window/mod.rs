//! Depthwise convolution and max pooling, on dense tensors that have their channels last.
//!
//! Each result depends on one channel of a few positions, so a chain computes it where it would load
//! it. The layer then costs no launch of its own, and its epilogue can be any chain.

mod weight_gradient;

use cubecl::prelude::*;
use qat_expr::WindowAxis;
use qat_expr::chain::{Chain, Kind, Store};

use crate::chain::{BoundChain, load_adjacent};
use crate::divisor::{Divisor, by};
use crate::float_bits::is_nan;
use crate::gemm::{Convolution, ConvolutionPass};
use crate::gpu::{Gpu, buffer};
use crate::instructions::{Instructions, rounded_product};
use crate::quantizer::{Operand, Quantizer};
use crate::view::{Storage, View};

/// The most taps along the last axis whose loop is unrolled.
const MAX_UNROLLED_TAPS: usize = 7;
/// Stands for the tap of a window's maximum until one is found. No window has so many.
const NO_WINNER: f32 = 255.0;

/// What a window computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// The weighted sum of an output's inputs.
    Convolve,
    /// The weighted sum of the outputs that an input goes into: its gradient, or a ConvTranspose.
    ConvolveBack,
    /// The greatest of an output's inputs.
    Maximum,
    /// The tap at which that first occurs.
    Winner,
    /// The sum of the gradients of the outputs whose winner an input is.
    RouteBack,
}

impl Operation {
    /// Whether it reads the layer's outputs, and gives a result for each input.
    fn is_backward(self) -> bool {
        matches!(self, Self::ConvolveBack | Self::RouteBack)
    }
}

/// A window over an image.
pub struct Window<'a> {
    operation: Operation,
    axes: &'a [WindowAxis],
    image: &'a Operand<'a>,
    /// The weight, which has its channels last too, or the winners.
    second: Option<&'a View<'a>>,
}

impl Gpu {
    /// Computes one pass of a depthwise convolution, and runs a chain on the result.
    pub fn depthwise(
        &self,
        conv: &Convolution,
        pass: ConvolutionPass,
        [a, b]: [&Operand; 2],
        bound: &BoundChain,
    ) {
        let operation = match pass {
            ConvolutionPass::Forward => Operation::Convolve,
            ConvolutionPass::InputGradient => Operation::ConvolveBack,
            ConvolutionPass::WeightGradient => {
                return self.depthwise_weight_gradient(&conv.axes, &a.view, b, bound);
            }
        };
        let window = Window {
            operation,
            axes: &conv.axes,
            image: a,
            second: Some(&b.view),
        };
        self.chain_over(bound, &window);
    }

    /// Takes the maximum of each window, which has fewer than 256 taps, and runs a chain on it.
    pub fn max_pool(&self, axes: &[WindowAxis], x: &Operand, bound: &BoundChain) {
        let window = Window {
            operation: Operation::Maximum,
            axes,
            image: x,
            second: None,
        };
        self.chain_over(bound, &window);
    }

    /// Computes the gradient of [`Gpu::max_pool`]'s input, and runs a chain on it.
    pub fn max_pool_gradient(
        &self,
        axes: &[WindowAxis],
        [dy, x]: [&Operand; 2],
        bound: &BoundChain,
    ) {
        let shape = &dy.view.shape;
        let handle = self.temporary(Storage::Level.bytes(shape.iter().product()));
        let mut as_bytes = Chain::copy(shape, shape, Kind::Float);
        as_bytes.writes[0].store = Store::Level;
        let find = Window {
            operation: Operation::Winner,
            axes,
            image: x,
            second: None,
        };
        self.chain_over(
            &BoundChain::unary(&as_bytes, bound.order, None, &handle),
            &find,
        );
        let winners = View::dense(&handle, Storage::Level, shape, bound.order);
        let route = Window {
            operation: Operation::RouteBack,
            axes,
            image: dy,
            second: Some(&winners),
        };
        self.chain_over(bound, &route);
    }
}

impl Window<'_> {
    /// The number of taps that a thread takes in one turn: all those along the last axis, or else one.
    fn row_taps(&self) -> usize {
        let last = self.axes.last().map(|axis| axis.kernel);
        last.filter(|&taps| taps <= MAX_UNROLLED_TAPS).unwrap_or(1)
    }

    /// The number of such turns.
    pub fn rows(&self) -> usize {
        let taps: usize = self.axes.iter().map(|axis| axis.kernel).product();
        taps / self.row_taps()
    }

    /// The window as a kernel's argument.
    pub fn argument(&self) -> WindowInputLaunch {
        let is_backward = self.operation.is_backward();
        let image = &self.image.view;
        let axes = self.axes.iter().map(|axis| {
            let [results, sources] = if is_backward {
                [axis.input, axis.output]
            } else {
                [axis.output, axis.input]
            };
            let [results, taps, stride] = [results, axis.kernel, axis.stride].map(by);
            SlidingAxisLaunch::new(
                results,
                sources,
                taps,
                stride,
                axis.dilation,
                axis.pad_before,
            )
        });
        WindowInputLaunch::new(
            buffer(image.handle),
            self.image.quantizer(),
            self.second.iter().map(|view| buffer(view.handle)).collect(),
            by(image.shape[1]),
            axes.collect(),
            self.rows(),
            f32::NEG_INFINITY,
            self.row_taps(),
            image.storage,
            self.operation,
        )
    }
}

/// A [`Window`] as the kernels see it.
#[derive(CubeType, CubeLaunch)]
pub struct WindowInput {
    image: Box<[u32]>,
    quantizer: Quantizer,
    second: Sequence<Box<[u32]>>,
    channels: Divisor,
    axes: Sequence<SlidingAxis>,
    /// The number of rows of taps.
    rows: usize,
    lowest: f32,
    /// The number of taps in a row.
    #[cube(comptime)]
    row_taps: usize,
    #[cube(comptime)]
    storage: Storage,
    #[cube(comptime)]
    operation: Operation,
}

/// One spatial axis of a window as the kernels see it.
#[derive(CubeType, CubeLaunch)]
pub struct SlidingAxis {
    /// The number of positions that have a result.
    results: Divisor,
    /// The number of positions in the image.
    sources: usize,
    taps: Divisor,
    stride: Divisor,
    dilation: usize,
    padding: usize,
}

/// A position of the result.
#[derive(CubeType)]
struct Position {
    sample: usize,
    /// The index along each spatial axis, from the last on.
    indices: Sequence<usize>,
}

#[cube]
impl WindowInput {
    /// Splits the index of a position.
    fn position(&self, index: usize) -> Position {
        let mut sample = index;
        let mut indices = Sequence::<usize>::new();
        #[unroll]
        for turn in 0..self.axes.len() {
            let axis = &self.axes[comptime!(self.axes.len() - 1 - turn)];
            let (rest, own) = axis.results.div_mod(sample);
            indices.push(own);
            sample = rest;
        }
        Position { sample, indices }
    }

    /// The position in the image that one tap of a result reads, and whether it has one.
    fn source(&self, position: &Position, row: usize, #[comptime] tap: usize) -> (usize, bool) {
        let count = comptime!(self.axes.len());
        let mut rest = row;
        let mut at = 0usize;
        let mut below = 1usize;
        let mut exists = true;
        #[unroll]
        for turn in 0..count {
            let axis = &self.axes[comptime!(count - 1 - turn)];
            let mut own = rest;
            if comptime!(turn == 0 && self.row_taps > 1) {
                own = tap.runtime();
            } else if comptime!(turn + 1 < count) {
                let (quotient, remainder) = axis.taps.div_mod(rest);
                own = remainder;
                rest = quotient;
            }
            let reach = own * axis.dilation;
            // What lies before the image wraps around, and so lies after it.
            let mut index = position.indices[turn] * axis.stride.value + reach - axis.padding;
            if comptime!(self.operation.is_backward()) {
                let padded = position.indices[turn] + axis.padding;
                let (quotient, remainder) = axis.stride.div_mod(padded - min(reach, padded));
                exists &= (reach <= padded) & (remainder == 0);
                index = quotient;
            }
            exists &= index < axis.sources;
            at += index * below;
            below *= axis.sources;
        }
        (position.sample * below + at, exists)
    }

    /// Loads adjacent channels of the image, less its zero point.
    fn load(
        &self,
        at: usize,
        #[comptime] width: usize,
        #[comptime] instructions: Instructions,
    ) -> Sequence<f32> {
        let values = load_adjacent(&self.image, at, width, self.storage, instructions);
        let mut loaded = Sequence::<f32>::new();
        #[unroll]
        for lane in 0..width {
            let mut value = values[lane].float;
            if comptime!(self.storage == Storage::Level) {
                value -= self.quantizer.zero.get(0usize);
            }
            loaded.push(value);
        }
        loaded
    }

    /// Computes the results for `width` adjacent channels, from the chain's `element` on.
    pub fn compute(
        &self,
        element: usize,
        status: &mut [Atomic<u32>],
        #[comptime] width: usize,
        #[comptime] instructions: Instructions,
    ) -> Sequence<f32> {
        let operation = comptime!(self.operation);
        let is_maximum = comptime!(matches!(operation, Operation::Maximum | Operation::Winner));
        let (index, channel) = self.channels.div_mod(element);
        let position = self.position(index);
        let scale = self.quantizer.scale.get(0usize);
        // The bytes mean nothing unless the zero point is one too.
        self.quantizer.zero_byte(0usize, status);
        let mut results = Array::<f32>::new(width);
        let mut winners = Array::<f32>::new(width);
        #[unroll]
        for lane in 0..width {
            results[lane] = select(is_maximum, self.lowest, 0f32);
            winners[lane] = NO_WINNER.runtime();
        }
        for row in 0..self.rows {
            #[unroll]
            for within in 0..comptime!(self.row_taps) {
                let (source, exists) = self.source(&position, row, within);
                let tap = row * comptime!(self.row_taps) + within;
                let at = select(exists, source * self.channels.value + channel, 0usize);
                let values = self.load(at, width, instructions);
                if is_maximum {
                    #[unroll]
                    for lane in 0..width {
                        let value = rounded_product(values[lane], scale, instructions);
                        let is_greater = (value > results[lane]) & !is_nan(results[lane]);
                        let wins = is_nan(value) | (winners[lane] == NO_WINNER) | is_greater;
                        results[lane] = select(exists & wins, value, results[lane]);
                        winners[lane] = select(exists & wins, f32::cast_from(tap), winners[lane]);
                    }
                } else if comptime!(operation == Operation::RouteBack) {
                    let second = &self.second[0usize];
                    let chosen = load_adjacent(second, at, width, Storage::Level, instructions);
                    #[unroll]
                    for lane in 0..width {
                        let wins = chosen[lane].float == f32::cast_from(tap);
                        results[lane] += select(exists & wins, values[lane], 0f32);
                    }
                } else {
                    let at = tap * self.channels.value + channel;
                    let second = &self.second[0usize];
                    let weights = load_adjacent(second, at, width, Storage::Float, instructions);
                    if exists {
                        #[unroll]
                        for lane in 0..width {
                            results[lane] += values[lane] * weights[lane].float;
                        }
                    }
                }
            }
        }
        let mut finished = Sequence::<f32>::new();
        #[unroll]
        for lane in 0..width {
            finished.push(match operation {
                Operation::Convolve | Operation::ConvolveBack => results[lane] * scale,
                Operation::Winner => winners[lane],
                _ => results[lane],
            });
        }
        finished
    }
}
