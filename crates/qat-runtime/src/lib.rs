//! Runs graphs on a device. Every operator is written once over burn's backend trait, in `operators`; a device may
//! replace some with kernels of its own, as `cpu` does.
//!
//! Internal to `qat`: this crate has no stable API.

mod array;
mod buffer;
mod cpu;
mod device;
mod kernel;
mod operators;
mod program;
mod session;

pub use buffer::Buffer;
pub use device::Device;
pub use session::Session;
