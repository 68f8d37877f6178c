//! The passes from a user's model to training artifacts, and back. Each takes a graph by reference and returns a new
//! one, and none keeps state.
//!
//! Internal to `qat`: this crate has no stable API.

pub mod analysis;
pub mod anatomy;
pub mod backward;
pub mod batch_norm;
mod constants;
pub mod expand;
pub mod export;
pub mod float_model;
pub mod functions;
pub mod loss;
pub mod normalize;
pub mod optimizer;
pub mod ort;
pub mod packed;
pub mod parameters;
pub mod pipeline;
pub mod quantizers;
mod rewrite;
pub mod survey;

#[cfg(test)]
mod testing;
