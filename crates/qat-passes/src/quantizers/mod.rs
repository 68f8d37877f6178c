//! From QuantizeLinear and DequantizeLinear to FakeQuant: zero points, fusion, and the ties between scales.

mod float_levels;
mod free_zero_points;
mod fuse;
mod integer_output;
mod reduced_range;
mod ties;
mod trace;
mod zero_points;

use qat_graph::QuantSpec;
use serde::{Deserialize, Serialize};

pub use free_zero_points::{FreeZeroPoint, free_zero_points, learn_zero_points};
pub use fuse::{Fused, fuse};
pub use integer_output::dequantize_output;
pub use reduced_range::{REDUCED_LIMIT, has_reduced_range, is_only_quantized, keep_reduced_range};
pub use ties::{BiasTie, Limits, Tied, Ties, is_barrier, tie_scales};
pub use zero_points::{WithZeroPoints, resolve_zero_points, scale_names};

/// One FakeQuant, and where it came from. Part of the artifact format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantizer {
    /// What is quantized: an activation, or a weight by the name that it has in the checkpoint.
    pub tensor: String,
    pub origin: Origin,
    /// The FakeQuant's output. Where nothing lay between Q and DQ, that is the name of the DQ's.
    pub output: String,
    pub spec: QuantSpec,
    pub scale: String,
    /// Other tensors of the source that hold this scale, such as a DQ's own copy.
    pub scale_copies: Vec<String>,
    pub zero_point: String,
    pub zero_point_created: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Activation,
    /// A float constant behind Q and DQ.
    FloatWeight,
    /// An integer constant behind a lone DQ.
    IntegerWeight,
}

const LINEAR: [&str; 2] = ["QuantizeLinear", "DequantizeLinear"];
