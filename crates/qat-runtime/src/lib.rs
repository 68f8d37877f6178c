//! Runs graphs on a device. Every operator is written once over burn's backend trait, in `operators`; a device may
//! replace some with kernels of its own, as `cpu` and `gpu` do.
//!
//! Internal to `qat`: this crate has no stable API.

mod array;
mod buffer;
mod check;
mod cpu;
mod device;
#[cfg(feature = "gpu")]
pub mod gpu;
mod kernel;
mod losses;
mod operators;
mod program;
pub mod selftest;
mod session;

pub use buffer::Buffer;
pub use check::{Check, NotFiniteGradient, NotFiniteLoss, ensure_finite_loss};
pub use cpu::{Profiler, StepTime};
pub use device::{Device, Precision};
pub use losses::{LossLog, StepLoss};
pub use qat_kernels_cpu::Peaks;
pub use qat_plan::OutOfMemory;
pub use session::Session;
