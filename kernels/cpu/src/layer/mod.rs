//! GEMMs, convolutions and max pooling, each with the algorithm that suits its shapes.

mod convolution;
mod matrices;
mod scattered;

use qat_expr::WindowAxis;

use crate::chain::Sink;
use crate::convolution::{Pass, three_axes};
use crate::gemm::{Gemm, WordFormat};
use crate::values::Values;
use crate::window::{Direction, SlidingWindow};
use crate::winograd::Winograd;
pub use matrices::Matrices;
use scattered::Scattered;

/// What a layer may do for speed. Integer arithmetic is exact, and always allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Only plain sums of float32 products are allowed.
    Direct,
    /// Any algorithm in float32 is allowed, Winograd's among them.
    Float32,
    /// Floats that are multiplied by levels may also be rounded to 16-bit integers, with a scale for
    /// each short piece of a row or column.
    Int16,
    /// Operands may also be rounded to bfloat16.
    Bf16,
}

/// A GEMM, a pass of a convolution or a max pooling, prepared for its shapes.
#[derive(Clone, Debug)]
pub struct Layer {
    algorithm: Algorithm,
    /// The multiply-adds that the plain algorithm would take.
    multiply_adds: usize,
    /// The number of results.
    length: usize,
}

/// How a layer computes its results.
#[derive(Clone, Debug)]
enum Algorithm {
    /// GEMMs that together give each result once.
    Gemms(Vec<Gemm>),
    Scattered(Scattered),
    Winograd(Box<Winograd>, Pass),
    Depthwise(SlidingWindow, Pass),
    MaxPool(SlidingWindow),
    MaxPoolGradient {
        forward: Box<SlidingWindow>,
        backward: Box<SlidingWindow>,
    },
}

impl Layer {
    /// Prepares max pooling of a channels-last tensor. Its one operand is `x`, and [`Layer::run`]
    /// ignores the second.
    pub fn max_pool(batch: usize, channels: usize, axes: &[WindowAxis]) -> Self {
        let window = SlidingWindow::new(batch, channels, &three_axes(axes), Direction::Forward);
        Self {
            length: window.length(),
            algorithm: Algorithm::MaxPool(window),
            multiply_adds: 0,
        }
    }

    /// Prepares the gradient of [`Layer::max_pool`]. Its operands are `dy` and `x`.
    pub fn max_pool_gradient(batch: usize, channels: usize, axes: &[WindowAxis]) -> Self {
        let window = |direction| {
            Box::new(SlidingWindow::new(
                batch,
                channels,
                &three_axes(axes),
                direction,
            ))
        };
        let forward = window(Direction::Forward);
        let backward = window(Direction::Backward);
        Self {
            length: backward.length(),
            algorithm: Algorithm::MaxPoolGradient { forward, backward },
            multiply_adds: 0,
        }
    }

    /// Computes the layer on two operands, and hands its results to the sink. Returns false if the
    /// sink met a level that is NaN.
    ///
    /// A depthwise weight, and the `dy` of a depthwise weight gradient or of pooling, must be
    /// floats. Only a weight may have more than one scale.
    pub fn run(&self, a: Values, b: Values, mut sink: Sink) -> bool {
        assert_eq!(sink.len(), self.length, "the sink does not fit the layer");
        let floats = |values| match values {
            Values::Floats(floats) => floats,
            Values::Levels(_) => panic!("this operand takes floats"),
        };
        match &self.algorithm {
            Algorithm::Gemms(gemms) => {
                for gemm in gemms {
                    // SAFETY: the constructors give each result a place of its own.
                    unsafe { gemm.run(a, b, &mut sink) };
                }
            }
            Algorithm::Scattered(scattered) => scattered.run(a, b, &mut sink),
            Algorithm::Winograd(winograd, Pass::WeightGradient) => {
                winograd.weight_gradient(a, b, &mut sink)
            }
            Algorithm::Winograd(winograd, _) => winograd.slide(a, b, &mut sink),
            Algorithm::Depthwise(window, Pass::WeightGradient) => {
                window.weight_gradient(floats(a), b, &mut sink)
            }
            Algorithm::Depthwise(window, _) => window.convolve(a, floats(b), &mut sink),
            Algorithm::MaxPool(window) => window.max_pool(a, &mut sink),
            Algorithm::MaxPoolGradient { forward, backward } => {
                forward.max_pool_gradient(backward, floats(a), b, &mut sink)
            }
        }
        sink.finish()
    }

    /// Returns the multiply-adds that the plain algorithm would take, whichever one runs.
    pub fn multiply_adds(&self) -> usize {
        self.multiply_adds
    }

    /// Names the method that it uses on these operands: `int8`, `int16`, `rounded`, `bf16`, `f32`, `winograd`
    /// or `direct`.
    pub fn method(&self, a: Values, b: Values) -> &'static str {
        match &self.algorithm {
            Algorithm::Gemms(gemms) | Algorithm::Scattered(Scattered { gemms, .. }) => {
                // The phases of a stride differ in size, and only the larger ones may be rounded.
                let largest = gemms.iter().max_by_key(|gemm| gemm.rows.min(gemm.depth));
                match largest.map(|gemm| gemm.format(&a, &b)) {
                    Some(WordFormat::Int8) => "int8",
                    Some(WordFormat::Int16) => "int16",
                    Some(WordFormat::Rounded) => "rounded",
                    Some(WordFormat::Bf16) => "bf16",
                    Some(WordFormat::Float) | None => "f32",
                }
            }
            Algorithm::Winograd(..) => "winograd",
            _ => "direct",
        }
    }
}
