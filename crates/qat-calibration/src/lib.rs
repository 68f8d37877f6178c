//! Measures a model's values on data, and derives the ranges and errors of quantizers from them.
//!
//! [`probe`] runs a graph to see its inner values, and [`range`] turns values into scales and zero
//! points. [`reference`](mod@reference) compares a changed model's results with the unchanged
//! one's. [`gradients`] tells how much each inner value matters to those results, and [`effects`]
//! how much each quantizer does. [`widths`] weighs such effects against bytes. For a language
//! model, [`segments`] and [`sweep`] find gradients one block at a time. On a GPU, [`pairs`] and
//! [`formula`] let a statistic use values where they lie.
//!
//! Quantizing builds on those. Training and the report also use [`CalibrationContext`], to re-fit
//! the quantizers of a model in training and to tell what each of them loses.
//!
//! Internal to `qat`: this crate has no stable API.

mod batch_norm;
mod context;
mod costs;
pub mod effects;
mod errors;
pub mod formula;
pub mod gradients;
pub mod layers;
pub mod pairs;
pub mod probe;
pub mod range;
pub mod reference;
mod refit;
pub mod segments;
pub mod sweep;
pub mod widths;

pub use batch_norm::estimate_batch_norm;
pub use context::{CalibrationContext, Updates};
pub use costs::{LayerCosts, layers_of};
pub use errors::QuantizerError;
pub use refit::{ActivationRange, Refit};
