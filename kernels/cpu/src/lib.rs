//! Threaded SIMD kernels on contiguous row-major `f32` slices. Internal to `qat`, with no stable API.
//!
//! - Outputs may hold anything on entry, and are fully overwritten. A slice of the wrong length panics.
//! - Threads come from the current rayon pool. The same thread count and instruction set give the same bits.
//! - The instruction set is chosen at run time, and `QAT_CPU_ISA=avx512|avx2|portable` caps it.
#![allow(unsafe_code)]

mod convolution;
mod elementwise;
mod optimizer;
mod pooling;
mod product;
mod quantize;
mod reduce;
mod scratch;
mod simd;
mod window;

pub use convolution::{ConvShape, conv, conv_input_gradient, conv_weight_gradient};
pub use elementwise::{Source, add};
pub use optimizer::{AdamW, Sgd, adamw, sgd};
pub use pooling::{max_pool, max_pool_gradient};
pub use product::{Matrix, gemm};
pub use quantize::{QuantLayout, Quantizer, fake_quant, fake_quant_backward};
pub use reduce::sum_channels;
pub use simd::instruction_set;
pub use window::WindowAxis;

/// How many elements of a memory-bound pass are worth a task. Anything smaller stays on the calling thread.
const GRAIN: usize = 1 << 15;

/// How many items of `elements` each are worth a task.
fn items_per_task(elements: usize) -> usize {
    GRAIN.div_ceil(elements.max(1))
}
