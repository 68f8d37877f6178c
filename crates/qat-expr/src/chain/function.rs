//! The functions that a chain is made of, and the kinds of values that they take.

use crate::dtype::DType;

/// One of the three types that a device computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A float32, which stands in for every float type.
    Float,
    /// An int64, which stands in for every integer type.
    Int,
    /// A boolean.
    Bool,
}

impl Kind {
    /// Returns the kind in which values of `dtype` are computed.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            _ if dtype.is_integer() => Self::Int,
            _ => Self::Float,
        }
    }
}

/// A function that a chain applies to each element.
///
/// All its arguments have one [`Kind`], except for the condition of [`Function::Select`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    // Functions of floats or integers.
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`, which for integers rounds toward zero.
    Div,
    /// The remainder of `a / b`, with the sign of the dividend.
    Remainder,
    /// The remainder of `a / b`, with the sign of the divisor.
    Modulo,
    /// `a` to the power of `b`.
    Pow,
    /// The greater of two values, or NaN if either is NaN.
    Max,
    /// The lesser of two values, or NaN if either is NaN.
    Min,
    /// `-x`.
    Neg,
    /// The absolute value.
    Abs,
    /// The sign, as -1, 0 or 1.
    Sign,

    // Functions of floats.
    /// Rounds down to a whole number.
    Floor,
    /// Rounds up to a whole number.
    Ceil,
    /// Rounds to the nearest whole number, with ties to even.
    Round,
    /// The square root.
    Sqrt,
    /// The exponential.
    Exp,
    /// The natural logarithm.
    Log,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The error function.
    Erf,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `log(1 + exp(x))`.
    Softplus,
    /// Whether the value is NaN.
    IsNaN,
    /// Rounds to the nearest value of the format, with ties to even.
    Narrow(FloatFormat),

    // Reductions over the chain's row axes. Each element gets its row's result.
    /// The sum of the element's row.
    RowSum,
    /// The maximum of the element's row.
    RowMax,

    // FakeQuant, in parts that its gradient shares. The format is `None` for integer levels.
    /// `x / scale`, as exact as rounding it to a level needs.
    Ratio(Option<FloatFormat>),
    /// The clamped level, less the zero point. The arguments are the ratio, the zero point, and the
    /// lowest and highest level.
    Level(Option<FloatFormat>),
    /// Whether clamping left the level as it was. The arguments are those of [`Function::Level`].
    Inside(Option<FloatFormat>),
    /// `level * scale`. The product is rounded even where a sum follows.
    Dequantize,

    // Functions of any kind.
    /// `a == b`.
    Equal,
    /// `a > b`.
    Greater,
    /// `a >= b`.
    AtLeast,
    /// The second argument where the first is true, and the third elsewhere.
    Select,
    /// Converts to another kind.
    To(Kind),

    // Functions of booleans.
    /// `a && b`.
    And,
    /// `a || b`.
    Or,
    /// `!x`.
    Not,

    /// Makes an integer overflow as it would in a narrower type. The arguments are the integer, the
    /// type's least value, and its greatest value less its least.
    Wrap,
}

impl Function {
    /// Returns the kind of the result, given that of the last argument.
    pub(super) fn result(self, last_argument: Kind) -> Kind {
        match self {
            Self::IsNaN | Self::Inside(_) | Self::Equal | Self::Greater | Self::AtLeast => {
                Kind::Bool
            }
            Self::To(kind) => kind,
            _ => last_argument,
        }
    }

    /// Returns whether some arguments of this kind have no result, as in a division by zero.
    pub fn may_fail(self, kind: Kind) -> bool {
        kind == Kind::Int && matches!(self, Self::Div | Self::Remainder | Self::Modulo | Self::Pow)
    }
}

/// A float type that is narrower than float32. Its limits are kept as bits, so that it can be
/// hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatFormat {
    /// The number of stored mantissa bits.
    pub mantissa_bits: u32,
    /// The float32 bits of the least positive normal value.
    pub min_normal: u32,
    /// The float32 bits of the greatest finite value.
    pub max: u32,
    /// Whether greater values become the greatest, instead of infinity.
    pub saturates: bool,
}

impl FloatFormat {
    /// Returns the format of float16, bfloat16 or a float8 type.
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, min_normal, max) = match (dtype, dtype.mini_float()) {
            (_, Some(format)) => (
                format.mantissa_bits as u32,
                format.min_normal(),
                format.max(),
            ),
            (DType::Float16, _) => (10, 2f32.powi(-14), 65504.0),
            (DType::BFloat16, _) => (7, f32::MIN_POSITIVE, f32::from_bits(0x7f7f_0000)),
            _ => return None,
        };
        Some(Self {
            mantissa_bits,
            min_normal: min_normal.to_bits(),
            max: max.to_bits(),
            saturates: dtype.bits() == 8,
        })
    }
}
