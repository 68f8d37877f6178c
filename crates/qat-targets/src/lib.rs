//! What each engine loads, fuses and computes.
//!
//! A [`Target`] names an engine. Each engine has one module (`ort`, `tensorrt` and `qnn`) that
//! implements the trait `Engine`, partly from the checks in `rules` that engines have in common. A
//! new engine is one more such module, and one more variant of [`Target`].
//!
//! Quantizing asks a target which [`Types`] it takes. [`findings()`] lists what it would refuse in
//! a finished model, and [`Reader::hazards`] what it would mishandle, each with a remedy.
//!
//! Internal to `qat`, which makes the targets and the findings public. The rest has no stable API.

mod check;
mod engine;
mod finding;
mod hazard;
pub mod layers;
mod ort;
mod qnn;
mod reader;
mod rules;
mod target;
mod tensorrt;
mod types;

pub use check::{dynamic_shapes, findings, missing_kernels};
pub use engine::{FixedQuantizer, PlacementStyle};
pub use finding::{Cause, Finding, Verdict};
pub use hazard::{Hazard, Remedy};
pub use ort::saturating_weights;
pub use qat_passes::quantizers::reader::LinearQuantizer;
pub use reader::Reader;
pub use target::Target;
pub use types::{Types, is_byte, min_opset};
