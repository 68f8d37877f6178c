//! Reads the quantizers of a QDQ graph, and turns them into FakeQuant nodes that can train.
//!
//! The *source* is the user's model, and *levels* are the values of the quantized type. [`reader`]
//! is the one place that reads QuantizeLinear (Q) and DequantizeLinear (DQ) nodes. The passes run
//! in this order:
//!
//! 1. [`resolve_zero_points`] gives each Q and DQ a zero-point initializer.
//! 2. [`fuse`] replaces them with FakeQuant nodes.
//! 3. [`keep_reduced_range`] holds int8 weights that were quantized within ±64 to that range.
//! 4. [`tie_scales`] merges the scales that must stay equal, and decides which are learned.
//! 5. [`free_zero_points`] lists the zero points that may change.
//! 6. [`learn_zero_points`] turns those into floats that can train.

mod float_levels;
mod free_zero_points;
mod fuse;
mod integer_output;
mod operators;
pub mod reader;
mod reduced_range;
mod ties;
mod zero_points;

use qat_graph::QuantSpec;

pub use free_zero_points::{free_zero_points, learn_zero_points};
pub use fuse::{Fused, fuse};
pub use integer_output::dequantize_output;
pub use operators::{
    has_integer_kernel, is_barrier, is_dequantize, is_linear, is_quantize, is_standard_layer,
};
pub use reduced_range::{REDUCED_LIMIT, has_reduced_range, is_only_quantized, keep_reduced_range};
pub use ties::{BiasTie, FreeZeroPoint, Limits, Tied, Ties, tie_scales};
pub use zero_points::{WithZeroPoints, resolve_zero_points, scale_names};

/// One FakeQuant, and where it came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantizer {
    /// What is quantized: an activation, or a weight by the name that it has in the checkpoint.
    pub tensor: String,
    /// Whether that tensor is an activation or a weight, and how the source stores a weight.
    pub origin: Origin,
    /// The name of the FakeQuant's output: that of the DQ's, if no node lay between Q and DQ.
    pub output: String,
    /// The type and range of the levels, and which elements share a scale.
    pub spec: QuantSpec,
    /// The name of the scale.
    pub scale: String,
    /// Other tensors of the source that hold this scale, such as a DQ's own copy.
    pub scale_copies: Vec<String>,
    /// The name of the zero point.
    pub zero_point: String,
    /// Whether a zero point had to be created, as the source leaves it out at the Q or at a DQ.
    pub zero_point_created: bool,
}

/// The kind of tensor that a quantizer applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A value that the model computes or takes as an input.
    Activation,
    /// A float constant that passes through Q and DQ.
    FloatWeight,
    /// An integer constant that feeds a DQ, with no Q.
    IntegerWeight,
}
