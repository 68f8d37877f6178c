//! The quantizer that goes with a value that is stored as levels.

use qat_expr::chain::Slot;

/// The quantizer of a value that is stored as levels. A byte `b` stands for
/// `(b - offset - zero_point) * scale`, and a bfloat16 `h` for `h * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Levels {
    /// The value that holds the scale.
    pub scale: Slot,
    /// The value that holds the zero point.
    pub zero_point: Slot,
    /// What is added to a level to make it a byte: 128 where levels can be negative, and otherwise
    /// 0.
    pub offset: u8,
    /// The axis along which the scale varies, or `None` for one scale.
    pub axis: Option<usize>,
}
