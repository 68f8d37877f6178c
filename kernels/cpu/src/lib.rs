//! Threaded SIMD kernels on slices. Internal to `qat`, with no stable API.
//!
//! - A [`Layer`] computes a GEMM or a sliding window, and hands each piece of its result to a
//!   [`Sink`], which runs a chain of elementwise work on it while it is in the cache. A chain can
//!   also run alone.
//! - Both are prepared once for their shapes. A slice of the wrong length panics.
//! - Threads come from the current rayon pool. The same thread count and instruction set give the
//!   same bits.
//! - The instruction set is chosen at run time, and `QAT_CPU_ISA` caps it.
#![allow(unsafe_code)]

mod attention;
mod chain;
mod convolution;
mod divergence;
mod gemm;
mod layer;
mod loss;
mod optimizer;
mod packed;
mod peaks;
mod regions;
mod scratch;
mod shared_slice;
mod simd;
mod tasks;
mod values;
mod window;
mod winograd;

pub use attention::{Attention, rotate};
pub use chain::{Expression, Operand, Sink};
pub use convolution::{Convolution, Pass};
pub use divergence::LogitPair;
pub use layer::{Layer, Matrices, Precision};
pub use loss::{cross_entropy, cross_entropy_gradient};
pub use optimizer::{AdamW, Sgd, adamw, first_not_finite, sgd, sum_of_squares};
pub use packed::PackedLevels;
pub use peaks::Peaks;
pub use regions::Regions;
pub use scratch::{Scratch, trim_heap, with_huge_pages};
pub use simd::{has_bf16, has_int16, instruction_set};
pub use values::{Levels, Values};
