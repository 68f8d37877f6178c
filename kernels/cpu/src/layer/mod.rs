//! Products, convolutions and max pooling, each with the algorithm that suits its shapes.

mod convolution;
mod matrices;

use qat_expr::WindowAxis;

use crate::Values;
use crate::chain::Sink;
use crate::product::{Format, Product};
use crate::window::Window;
use crate::winograd::Winograd;
pub use convolution::Convolution;
pub use matrices::Matrices;

/// The operands are `x` and the weight, `dy` and the weight, and `dy` and `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// What a layer may do for speed. Integer arithmetic is exact, and always allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Plain sums of float32 products.
    Direct,
    /// Any algorithm in float32.
    Float32,
    /// Operands may also be rounded to bfloat16.
    Bf16,
}

#[derive(Clone, Debug)]
pub struct Layer {
    algorithm: Algorithm,
    /// Of the plain algorithm.
    multiply_adds: usize,
    length: usize,
}

#[derive(Clone, Debug)]
enum Algorithm {
    /// Together they give each result once.
    Products(Vec<Product>),
    Winograd(Box<Winograd>, Pass),
    Depthwise(Window, Pass),
    MaxPool(Window),
    MaxPoolGradient(Box<[Window; 2]>),
}

impl Layer {
    /// On channels-last tensors. The operand is `x`; those of the gradient are `dy` and `x`.
    pub fn max_pool(batch: usize, channels: usize, axes: &[WindowAxis], is_gradient: bool) -> Self {
        let window = |is_backward| Window::new(batch, channels, &three_axes(axes), is_backward);
        let (length, algorithm) = match (window(false), is_gradient.then(|| window(true))) {
            (forward, None) => (forward.length(), Algorithm::MaxPool(forward)),
            (forward, Some(backward)) => (backward.length(), Algorithm::MaxPoolGradient(Box::new([forward, backward]))),
        };
        Self { algorithm, multiply_adds: 0, length }
    }

    /// Returns false if the sink met a level that is NaN. A depthwise weight and a window's `dy` must be floats, and
    /// only a weight may have more than one scale.
    pub fn run(&self, a: Values, b: Values, mut sink: Sink) -> bool {
        assert_eq!(sink.len(), self.length, "the sink does not fit the layer");
        let floats =
            |values| if let Values::Floats(floats) = values { floats } else { panic!("this operand takes floats") };
        match &self.algorithm {
            // SAFETY: the constructors give each result a place of its own.
            Algorithm::Products(products) => {
                products.iter().for_each(|product| unsafe { product.run(a, b, &mut sink) })
            }
            Algorithm::Winograd(winograd, Pass::WeightGradient) => winograd.weight_gradient(a, b, &mut sink),
            Algorithm::Winograd(winograd, _) => winograd.input_gradient(a, b, &mut sink),
            Algorithm::Depthwise(window, Pass::WeightGradient) => window.weight_gradient(floats(a), b, &mut sink),
            Algorithm::Depthwise(window, _) => window.convolve(a, floats(b), &mut sink),
            Algorithm::MaxPool(window) => window.max_pool(a, &mut sink),
            Algorithm::MaxPoolGradient(windows) => windows[0].max_pool_gradient(&windows[1], floats(a), b, &mut sink),
        }
        sink.finish()
    }

    pub fn multiply_adds(&self) -> usize {
        self.multiply_adds
    }

    /// How it runs on these operands: `int8`, `int16`, `bf16`, `f32`, `winograd` or `direct`.
    pub fn method(&self, a: Values, b: Values) -> &'static str {
        match &self.algorithm {
            Algorithm::Products(products) => match products[0].format(&a, &b) {
                Format::Int8 => "int8",
                Format::Int16 => "int16",
                Format::Bf16 => "bf16",
                Format::Float => "f32",
            },
            Algorithm::Winograd(..) => "winograd",
            _ => "direct",
        }
    }

    fn of_products(products: Vec<Product>, length: usize) -> Self {
        let multiply_adds = products.iter().map(Product::multiply_adds).sum();
        Self { algorithm: Algorithm::Products(products), multiply_adds, length }
    }
}

/// With leading axes of size 1.
fn three_axes(axes: &[WindowAxis]) -> [WindowAxis; 3] {
    let mut all =
        [WindowAxis { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 }; 3];
    all[3 - axes.len()..].copy_from_slice(axes);
    all
}
