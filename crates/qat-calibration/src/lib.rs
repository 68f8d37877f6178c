//! Measures a model's values on data, and derives the ranges and errors of quantizers from them.
//!
//! [`probe`] runs a graph to see its inner values, and [`range`] turns values into scales and zero
//! points. Quantizing builds on those two. Training and the report use [`CalibrationContext`], to
//! re-fit the quantizers of a model in training and to tell what each of them loses.
//!
//! Internal to `qat`: this crate has no stable API.

mod batch_norm;
mod context;
mod errors;
pub mod layers;
pub mod probe;
pub mod range;
mod refit;

pub use batch_norm::estimate_batch_norm;
pub use context::{CalibrationContext, Updates};
pub use errors::{LayerCost, QuantizerError};
pub use layers::layers_of;
pub use refit::Refit;
