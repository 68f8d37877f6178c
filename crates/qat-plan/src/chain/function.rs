//! The functions that a chain is made of.

use qat_graph::DType;

use super::Kind;

/// All arguments of a function have one kind, except for the condition of `Select`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    // Of floats or integers.
    Add,
    Sub,
    Mul,
    Div,
    /// With the sign of the dividend.
    Remainder,
    /// With the sign of the divisor.
    Modulo,
    Pow,
    /// NaN wins, here and in `Min`.
    Max,
    Min,
    Neg,
    Abs,
    Sign,

    // Of floats.
    Floor,
    Ceil,
    Round,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Erf,
    Sigmoid,
    Tanh,
    Softplus,
    IsNaN,
    /// To the nearest value of the format, ties to even.
    Narrow(FloatFormat),

    /// Over [`Chain::row_axes`](super::Chain::row_axes). Each element gets its row's result.
    RowSum,
    RowMax,

    // FakeQuant, in parts that its gradient shares. The format is `None` for integer levels.
    /// `x / scale`, as exact as rounding it to a level needs.
    Ratio(Option<FloatFormat>),
    /// Of the ratio, zero point, lowest and highest level: the clamped level, less the zero point.
    Level(Option<FloatFormat>),
    /// Of the same: whether clamping changed nothing.
    Inside(Option<FloatFormat>),
    /// `level * scale`, rounded even where a sum follows.
    Dequantize,

    // Of any kind.
    Equal,
    Greater,
    AtLeast,
    Select,
    To(Kind),

    // Of booleans.
    And,
    Or,
    Not,

    /// Of an integer, the least value of a type, and its greatest less its least: overflows as that type would.
    Wrap,
}

impl Function {
    pub(super) fn result(self, last_argument: Kind) -> Kind {
        match self {
            Self::IsNaN | Self::Inside(_) | Self::Equal | Self::Greater | Self::AtLeast => Kind::Bool,
            Self::To(kind) => kind,
            _ => last_argument,
        }
    }

    /// Whether some arguments have no result, as in a division by zero.
    pub fn may_fail(self, kind: Kind) -> bool {
        kind == Kind::Int && matches!(self, Self::Div | Self::Remainder | Self::Modulo | Self::Pow)
    }
}

/// A float type narrower than float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatFormat {
    pub mantissa_bits: u32,
    /// The float32 bits of the least normal value, and of the greatest finite one.
    pub min_normal: u32,
    pub max: u32,
    /// Whether greater values become the greatest, instead of infinity.
    pub saturates: bool,
}

impl FloatFormat {
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, min_normal, max) = match (dtype, dtype.mini_float()) {
            (_, Some(format)) => (format.mantissa_bits as u32, format.min_normal(), format.max()),
            (DType::Float16, _) => (10, 2f32.powi(-14), 65504.0),
            (DType::BFloat16, _) => (7, f32::MIN_POSITIVE, f32::from_bits(0x7f7f_0000)),
            _ => return None,
        };
        Some(Self { mantissa_bits, min_normal: min_normal.to_bits(), max: max.to_bits(), saturates: dtype.bits() == 8 })
    }
}
