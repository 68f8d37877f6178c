//! Turns a float model into a QDQ model for one engine.
//!
//! [`quantize`] calls these stages in order:
//!
//! | Module | Does |
//! |---|---|
//! | `prepare` | Rewrites that keep the float function, such as folding BatchNormalization |
//! | `placement` | Decides which values get a quantizer, and of what type |
//! | `calibrate` | Measures the range of each activation |
//! | `sensitivity` | Widens or drops the few quantizers that ruin the outputs |
//! | `write` | Puts the quantizers into the graph |
//! | [`adapt`] | Mends what the engine would mishandle, also in models quantized elsewhere |
//!
//! Internal to `qat`, which makes the options public. The rest has no stable API.

pub mod adapt;
mod calibrate;
mod float_graph;
mod inlined;
mod options;
mod pipeline;
mod placement;
mod prepare;
mod rules;
mod sensitivity;
mod weight_fits;
mod write;

pub use options::{Granularity, LayerTypes, QuantType, QuantizeOptions};
pub use pipeline::{Quantized, is_quantized, quantize};
pub use qat_calibration::range::Calibration;
pub use qat_targets::{Finding, Target, Verdict, findings, missing_kernels};
