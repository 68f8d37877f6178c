//! Runs graphs on a device.
//!
//! A [`Session`] plans a graph for the shapes of its inputs, and runs that plan on a [`Device`].
//! Values go in and come out as [`Buffer`]s.
//!
//! Every operator is written once over burn's backend trait, in `operators`. A device is an
//! `Engine`: a burn backend, with kernels of its own that replace some of those operators. `plain`
//! replaces none, and is the reference for `cpu` and `gpu`.
//!
//! Internal to `qat`: this crate has no stable API.

pub mod accelerator;
mod array;
mod buffer;
mod check;
mod cpu;
mod device;
mod engine;
mod executor;
#[cfg(feature = "gpu")]
pub mod gpu;
mod kernel;
mod losses;
mod memo;
pub mod memory;
mod operators;
mod plain;
mod plans;
mod program;
mod runnable;
pub mod selftest;
mod session;
mod split;

pub use buffer::Buffer;
pub use check::{Check, NotFiniteGradient, NotFiniteLoss, ensure_finite_loss};
pub use cpu::{Profiler, StepTime};
pub use device::{Device, Precision};
pub use losses::{LossLog, StepLoss};
pub use memo::{Memo, Remembered};
pub use qat_kernels_cpu::Peaks;
pub use qat_plan::OutOfMemory;
pub use session::Session;
