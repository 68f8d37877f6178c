//! The types of a layer's weights and activations, and what ONNX itself demands of them.

use qat_graph::DType;

/// How one layer is quantized.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Types {
    /// The type of its weight, or `None` for float.
    pub weights: Option<DType>,
    /// The type of its input, or `None` for float.
    pub activations: Option<DType>,
    /// How many elements of the weight share a scale, or 0 without blocks.
    pub block_size: usize,
}

impl Types {
    /// The types of a layer that is not quantized.
    pub const FLOAT: Self = Self {
        weights: None,
        activations: None,
        block_size: 0,
    };
}

/// Returns the first opset whose QuantizeLinear and DequantizeLinear take such a quantizer.
pub fn min_opset(dtype: DType, is_per_axis: bool, is_blocked: bool) -> i64 {
    if dtype.bits() == 2 {
        25
    } else if is_blocked || matches!(dtype.bits(), 4 | 16) {
        21
    } else if dtype.mini_float().is_some() {
        19
    } else if is_per_axis {
        13
    } else {
        10
    }
}

/// Whether the type is an integer of 8 bits.
pub fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::Int8 | DType::UInt8)
}
