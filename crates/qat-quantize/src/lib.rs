//! Turns a float model into a QDQ model for one engine.
//!
//! [`quantize`] calls these stages in order:
//!
//! | Module | Does |
//! |---|---|
//! | `prepare` | Rewrites that keep the float function, such as folding BatchNormalization |
//! | `placement` | Decides which values get a quantizer, and of what type |
//! | `equalize` | Rescales channels so that they share a range evenly, again keeping the function |
//! | `calibrate` | Measures the range of each activation |
//! | `refine` | Fits those ranges (`clipping`) and the weights' levels (`round`) to the results |
//! | `choose` | Widens the quantizers that harm the results most, and meets any budget |
//! | `write` | Puts the quantizers into the graph |
//! | [`adapt`] | Mends what the engine would mishandle, also in models quantized elsewhere |
//!
//! From `calibrate` to `choose`, the model is a `draft`. Methods are fitted on one part of the
//! samples (`data`, `observe`), and the other part decides which are kept (`judge`).
//!
//! A language model whose weights are to be packed takes a way of its own, block by block
//! (`language`).
//!
//! [`Requantizer`] fits the ranges and the levels of a model that was quantized elsewhere.
//!
//! Internal to `qat`, which makes the options public. The rest has no stable API.

pub mod adapt;
mod calibrate;
mod choose;
mod clipping;
mod data;
mod draft;
mod equalize;
mod float_graph;
mod inlined;
mod judge;
mod language;
mod linear;
mod meter;
mod observe;
mod options;
mod pipeline;
mod placement;
mod prepare;
mod refine;
mod regions;
mod requantize;
mod round;
mod rules;
mod tapped;
#[cfg(test)]
mod testing;
mod tied;
mod weights;
mod write;

pub use data::unfitted_samples;
pub use language::round_again;
pub use meter::{Input, Meter};
pub use options::{Granularity, LayerTypes, QuantType, QuantizeOptions, SizeLimit};
pub use pipeline::{Quantized, is_quantized, quantize};
pub use qat_calibration::range::Calibration;
pub use qat_targets::{Finding, Target, Verdict, findings, missing_kernels};
pub use requantize::{Method, Requantizer};
pub use write::move_weights_inside;
