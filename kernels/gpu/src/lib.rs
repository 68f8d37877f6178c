//! Fused GPU kernels, written once in CubeCL for CUDA and wgpu. The operators of `qat-runtime`,
//! over burn, are their plain references.
//!
//! Each module adds methods to [`Gpu`] that launch its kernels, and then defines those kernels. In
//! CubeCL's words, a *cube* is a block of threads, `CUBE_POS` is its index, and `UNIT_POS` is a
//! thread's index within it. A kernel is compiled anew for each value of its `#[comptime]`
//! arguments.
//!
//! Tensors hold float32, int64, or booleans as 32-bit words, and fewer than 2³¹ words. Every sum
//! has a fixed order, so a run repeats bit for bit. No kernel reads back or uploads, so all can be
//! captured; one that meets bad data raises a [`Fault`].
//!
//! Internal to `qat`: this crate has no stable API.

#![cfg(any(feature = "cuda", feature = "wgpu"))]

mod chain;
mod divisor;
mod float_bits;
mod gemm;
mod gpu;
mod group;
mod indexing;
mod lines;
mod loss_log;
#[cfg(feature = "cuda")]
pub mod offline;
mod optimizer;
mod pool;
mod sort;
mod status;
mod summaries;

pub use gemm::{Convolution, ConvolutionPass, MatMul, TensorCores};
pub use gpu::{Gpu, MAX_WORDS, Traits, View};
pub use indexing::Scatter;
pub use lines::Lines;
pub use optimizer::{Pieces, Span};
pub use pool::{Pool, PoolKind};
pub use status::{CheckId, Fault, LOG_CAPACITY, Status};
pub use summaries::extremes_of;
