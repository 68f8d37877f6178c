//! The vocabulary that graphs, plans and kernels share: element types, quantizer specifications,
//! sliding windows, and the elementwise expressions ([`chain`]) that kernels execute.
//!
//! Nothing here knows a graph, a plan or a device, so the kernel crates need no other crate of
//! ours.
//!
//! Internal to `qat`: this crate has no stable API.

mod attention;
pub mod chain;
mod dtype;
mod layout;
mod mini_float;
mod optimizer;
mod packing;
mod quant_spec;
mod region;
mod shape;
mod term;
mod window;

pub use attention::{AttentionSpec, RotationSpec};
pub use dtype::DType;
pub use layout::{Element, dense_strides, strides_as};
pub use mini_float::MiniFloat;
pub use optimizer::{Hyperparameters, Parameter, Update};
pub use packing::Packing;
pub use quant_spec::QuantSpec;
pub use region::RegionSpec;
pub use shape::{Dim, show_dims};
pub use term::Term;
pub use window::WindowAxis;

/// The label of the loss terms that count for nothing, as in PyTorch.
pub const IGNORED_LABEL: i64 = -100;
