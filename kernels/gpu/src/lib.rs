//! Fused GPU kernels, written once in CubeCL for CUDA and wgpu. The operators of `qat-runtime`, over burn, are their
//! plain references.
//!
//! Tensors hold float32, int64, or booleans as 32-bit words, and fewer than 2³¹ words. Every sum has a fixed order,
//! so a run repeats bit for bit. No kernel reads back or uploads, so all can be captured; one that meets bad data
//! raises a [`Fault`].
//!
//! Internal to `qat`: this crate has no stable API.

#![cfg(any(feature = "cuda", feature = "wgpu"))]

mod chain;
mod divisor;
mod gpu;
mod group;
mod indexing;
mod lines;
#[cfg(feature = "cuda")]
pub mod offline;
mod optimizer;
mod pool;
mod product;
mod sort;
mod status;

pub use gpu::{Gpu, MOST_WORDS, Traits, View};
pub use indexing::Scatter;
pub use lines::Lines;
pub use optimizer::{Pieces, Span};
pub use pool::Pool;
pub use product::{Convolution, ConvolutionPass, MatrixProduct, TensorCores};
pub use status::{CheckId, Fault, LOG_CAPACITY, Status};
