//! Threaded SIMD kernels on slices. Internal to `qat`, with no stable API.
//!
//! - A [`Layer`] computes a product or a sliding window, and hands each piece of its result to a [`Sink`], which runs
//!   a chain of elementwise work on it while it is in the cache. A chain can also run alone.
//! - Both are prepared once for their shapes. A slice of the wrong length panics.
//! - Threads come from the current rayon pool. The same thread count and instruction set give the same bits.
//! - The instruction set is chosen at run time, and `QAT_CPU_ISA` caps it.
#![allow(unsafe_code)]

mod chain;
mod layer;
mod loss;
mod optimizer;
mod peaks;
mod product;
mod scratch;
mod simd;
mod values;
mod window;
mod winograd;

pub use chain::{Expression, Operand, Sink};
pub use layer::{Convolution, Layer, Matrices, Pass, Precision};
pub use loss::{cross_entropy, cross_entropy_gradient};
pub use optimizer::{AdamW, Sgd, adamw, first_not_finite, sgd, sum_of_squares};
pub use peaks::Peaks;
pub use scratch::{Scratch, with_huge_pages};
pub use simd::{has_bf16, instruction_set};
pub use values::{Levels, Values};

/// How many elements of a memory-bound pass are worth a task. Anything smaller stays on the calling thread.
const GRAIN: usize = 1 << 15;

/// The most tasks of one pass. Several for each thread even out a core that is slowed down.
fn most_tasks() -> usize {
    match rayon::current_num_threads() {
        1 => 1,
        threads => 8 * threads,
    }
}
