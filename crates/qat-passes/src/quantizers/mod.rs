//! Reads the quantizers of a QDQ graph, and turns them into FakeQuant nodes that can train.
//!
//! [`reader`] is the one place that reads QuantizeLinear (Q) and DequantizeLinear (DQ) nodes. The
//! passes run in this order: [`resolve_zero_points`], [`fuse`], [`keep_reduced_range`],
//! [`tie_scales`], [`free_zero_points`] and [`learn_zero_points`].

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
    /// The FakeQuant's output. Where nothing lay between Q and DQ, that is the name of the DQ's.
    pub output: String,
    /// The type and range of the levels, and which elements share a scale.
    pub spec: QuantSpec,
    /// The name of the scale.
    pub scale: String,
    /// Other tensors of the source that hold this scale, such as a DQ's own copy.
    pub scale_copies: Vec<String>,
    /// The name of the zero point.
    pub zero_point: String,
    /// Whether the source leaves the zero point out, at the Q or at a DQ.
    pub zero_point_created: bool,
}

/// The kind of tensor that a quantizer applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A value that the model computes or takes as an input.
    Activation,
    /// A float constant behind Q and DQ.
    FloatWeight,
    /// An integer constant behind a lone DQ.
    IntegerWeight,
}
