//! Fused GPU kernels, written once in CubeCL for CUDA and wgpu. The operators of `qat-runtime`,
//! over burn, are their plain references.
//!
//! Each module adds methods to [`Gpu`] that launch its kernels, and then defines those kernels. In
//! CubeCL's words, a *cube* is a block of threads, `CUBE_POS` is its index, and `UNIT_POS` is a
//! thread's index within it. A kernel is compiled anew for each value of its `#[comptime]`
//! arguments.
//!
//! A tensor has one of the types of [`Storage`], and fewer than 2³¹ words and elements. Every sum has
//! a fixed order, so a run repeats bit for bit. No kernel reads back or uploads, so all can be
//! captured; one that meets bad data raises a [`Fault`].
//!
//! `instructions` holds all that differs between CUDA and other devices. Its stand-ins let wgpu run
//! the kernels for tensor cores, and `guard` catches their overruns there.
//!
//! Internal to `qat`: this crate has no stable API.

#![cfg(any(feature = "cuda", feature = "wgpu"))]

mod attention;
mod axes;
mod chain;
mod cross_entropy;
mod divisor;
mod float_bits;
mod gemm;
mod gpu;
mod group;
mod guard;
mod indexing;
mod instructions;
mod lines;
mod loss_log;
#[cfg(feature = "cuda")]
pub mod offline;
mod optimizer;
mod pool;
mod quantizer;
mod rearrange;
mod sort;
mod status;
mod summaries;
mod view;
mod window;
mod work;

pub use attention::{ScorePass, ScoreSink, ScoreSource};
pub use chain::BoundChain;
pub use gemm::{Convolution, ConvolutionPass, MAX_INTEGER_DEPTH};
pub use gpu::{Gpu, MAX_WORDS, MIN_SHARED_BYTES, Traits};
pub use indexing::Scatter;
pub use instructions::Instructions;
pub use instructions::matrix::Format;
pub use lines::Lines;
pub use optimizer::{Pieces, Span};
pub use pool::{Pool, PoolKind};
pub use quantizer::{Operand, Parameter};
pub use rearrange::Taps;
pub use status::{CheckId, Fault, LOG_CAPACITY, Status};
pub use summaries::extremes_of;
pub use view::{Storage, View};
pub use work::Work;
