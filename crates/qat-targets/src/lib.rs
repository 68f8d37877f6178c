//! What each engine loads, fuses and computes.
//!
//! Internal to `qat`, which makes the targets and the findings public. The rest has no stable API.

mod findings;
pub mod layers;
mod target;

pub use findings::{
    Cause, Finding, Hazard, Quantizer, Reader, Remedy, Verdict, dynamic_shapes, findings, missing_kernels,
};
pub use target::{FixedQuantizer, PlacementStyle, Target, Types, is_byte, least_opset};
