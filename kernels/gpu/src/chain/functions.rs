//! Each function of a chain, on one element.

use cubecl::prelude::*;
use qat_expr::chain::{Function, Kind};

use super::fake_quant;
use crate::float_bits::{MAGNITUDE, is_nan, maximum, minimum};
use crate::instructions::{Instructions, rounded_product};

/// The bound that tanh's argument is clamped to. Beyond it, tanh rounds to 1, and some drivers
/// overflow on the way.
const TANH_LIMIT: f32 = 10.0;

/// One element of any kind. Only one of the two fields is used, and the compiler drops the other.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Value {
    /// A float, or a boolean as 0 or 1.
    pub float: f32,
    /// An integer.
    pub int: i64,
}

/// Lets a kernel copy one out of a sequence.
impl DerefExpand for ValueExpand {
    type Target = Self;

    fn __expand_deref_method(&self, _: &Scope) -> Self {
        *self
    }
}

/// A float as a value.
#[cube]
pub fn float(float: f32) -> Value {
    Value { float, int: 0i64 }
}

/// An integer as a value.
#[cube]
fn int(int: i64) -> Value {
    Value { float: 0f32, int }
}

/// A boolean as a value.
#[cube]
pub fn flag(is_set: bool) -> Value {
    float(select(is_set, 1f32, 0f32))
}

/// The value with these bits. Only an integer has a high word.
#[cube]
pub fn from_words(low: u32, high: u32, #[comptime] kind: Kind) -> Value {
    match kind {
        Kind::Float => float(f32::reinterpret(low)),
        Kind::Int => int(widen(low) | (i64::cast_from(high) << 32)),
        Kind::Bool => flag(low != 0),
    }
}

/// Extends a word with zeros.
/// wgpu's SPIR-V writer extends the top bit of an unsigned word as if it were a sign.
#[cube]
pub fn widen(word: u32) -> i64 {
    i64::cast_from(word) & 0xffff_ffffi64
}

/// Applies a function to its arguments. `kind` is that of the last argument, and
/// `is_only_rounded` says whether the result is only ever rounded to a level.
#[cube]
pub fn apply(
    given: &Sequence<Value>,
    #[comptime] function: Function,
    #[comptime] kind: Kind,
    #[comptime] is_only_rounded: bool,
    #[comptime] instructions: Instructions,
) -> Value {
    let a = given[0usize];
    match function {
        Function::To(to) => convert(a, kind, to),
        Function::Select => {
            let is_set = a.float != 0.0;
            let b = given[1usize];
            let c = given[2usize];
            Value {
                float: select(is_set, b.float, c.float),
                int: select(is_set, b.int, c.int),
            }
        }
        Function::Wrap => {
            int(((a.int - given[1usize].int) & given[2usize].int) + given[1usize].int)
        }
        Function::Dequantize => float(rounded_product(a.float, given[1usize].float, instructions)),
        Function::Ratio(format) => float(fake_quant::ratio(
            a.float,
            given[1usize].float,
            comptime!(format.is_none()),
            is_only_rounded,
            instructions,
        )),
        Function::Level(format) => float(fake_quant::level(
            a.float,
            given[1usize].float,
            given[2usize].float,
            given[3usize].float,
            format,
        )),
        Function::Inside(format) => flag(fake_quant::is_inside(
            a.float,
            given[1usize].float,
            given[2usize].float,
            given[3usize].float,
            format,
        )),
        _ => {
            if comptime!(given.len() == 2) {
                apply_pair(a, given[1usize], function, kind)
            } else if comptime!(kind == Kind::Int) {
                int(of_int(a.int, function))
            } else {
                float(of_float(a.float, function))
            }
        }
    }
}

/// Applies a function to two arguments of one kind.
#[cube]
pub fn apply_pair(
    a: Value,
    b: Value,
    #[comptime] function: Function,
    #[comptime] kind: Kind,
) -> Value {
    if comptime!(kind == Kind::Int) {
        of_ints(a.int, b.int, function)
    } else {
        of_floats(a.float, b.float, function)
    }
}

/// Casts a value to another kind.
#[cube]
fn convert(x: Value, #[comptime] from: Kind, #[comptime] to: Kind) -> Value {
    match to {
        Kind::Int => int(i64::cast_from(x.float)),
        Kind::Float => float(if comptime!(from == Kind::Int) {
            f32::cast_from(x.int)
        } else {
            x.float
        }),
        Kind::Bool => flag(if comptime!(from == Kind::Int) {
            x.int != 0
        } else {
            (x.float != 0.0) | is_nan(x.float)
        }),
    }
}

/// Applies a function of one float.
#[cube]
fn of_float(x: f32, #[comptime] function: Function) -> f32 {
    match function {
        Function::Neg => -x,
        Function::Abs => x.abs(),
        Function::Sign => select(
            is_nan(x),
            x,
            f32::cast_from(x > 0.0) - f32::cast_from(x < 0.0),
        ),
        Function::Floor => x.floor(),
        Function::Ceil => x.ceil(),
        Function::Round => x.round(),
        Function::Sqrt => x.sqrt(),
        Function::Exp => x.exp(),
        Function::Log => x.ln(),
        Function::Sin => x.sin(),
        Function::Cos => x.cos(),
        Function::Erf => Erf::erf(x),
        Function::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Function::Tanh => minimum(maximum(x, -TANH_LIMIT), TANH_LIMIT).tanh(),
        Function::Softplus => maximum(x, 0f32) + (-x.abs()).exp().log1p(),
        Function::IsNaN => flag(is_nan(x)).float,
        Function::Not => 1.0 - x,
        Function::Narrow(format) => fake_quant::narrow(x, format),
        _ => panic!("not a function of one float"),
    }
}

/// Applies a function of two floats.
#[cube]
fn of_floats(a: f32, b: f32, #[comptime] function: Function) -> Value {
    match function {
        Function::Add => float(a + b),
        Function::Sub => float(a - b),
        Function::Mul => float(a * b),
        Function::Div => float(a / b),
        Function::Remainder => float(remainder(a, b)),
        Function::Modulo => {
            let rest = remainder(a, b);
            let signs_differ = u32::reinterpret(rest) ^ u32::reinterpret(b) > MAGNITUDE;
            float(select((rest != 0.0) & signs_differ, rest + b, rest))
        }
        Function::Pow => float(power(a, b)),
        Function::Max => float(maximum(a, b)),
        Function::Min => float(minimum(a, b)),
        Function::Equal => flag((a == b) & !is_nan(a) & !is_nan(b)),
        Function::Greater => flag((a > b) & !is_nan(a) & !is_nan(b)),
        Function::AtLeast => flag((a >= b) & !is_nan(a) & !is_nan(b)),
        Function::And => flag((a != 0.0) & (b != 0.0)),
        Function::Or => flag((a != 0.0) | (b != 0.0)),
        _ => panic!("not a function of two floats"),
    }
}

/// The remainder with the sign of `a`.
#[cube]
fn remainder(a: f32, b: f32) -> f32 {
    select(a.abs() < b.abs(), a, a % b)
}

/// Raises any base to a power. Graphics APIs define that for positive bases only.
#[cube]
fn power(base: f32, exponent: f32) -> f32 {
    let mut power = base.abs().powf(exponent);
    if base == 0.0 {
        power = select(exponent > 0.0, 0f32, 1.0 / base.abs());
    }
    if base < 0.0 {
        let signed = select((exponent * 0.5).floor() == exponent * 0.5, power, -power);
        power = select(
            exponent.floor() == exponent,
            signed,
            f32::reinterpret(u32::reinterpret(base) | MAGNITUDE),
        );
    }
    select(exponent == 0.0, 1f32, power)
}

/// Applies a function of one integer.
#[cube]
fn of_int(x: i64, #[comptime] function: Function) -> i64 {
    match function {
        Function::Neg => -x,
        Function::Abs => x.abs(),
        Function::Sign => i64::cast_from(x > 0) - i64::cast_from(x < 0),
        _ => panic!("not a function of one integer"),
    }
}

/// Applies a function of two integers.
#[cube]
fn of_ints(a: i64, b: i64, #[comptime] function: Function) -> Value {
    match function {
        Function::Add => int(a + b),
        Function::Sub => int(a - b),
        Function::Mul => int(a * b),
        Function::Div => int(quotient(a, b)),
        Function::Remainder => int(a - quotient(a, b) * b),
        Function::Modulo => {
            let rest = a - quotient(a, b) * b;
            int(select((rest != 0) & (rest ^ b < 0i64), rest + b, rest))
        }
        Function::Pow => int(integer_power(a, b)),
        Function::Max => int(max(a, b)),
        Function::Min => int(min(a, b)),
        Function::Equal => flag(a == b),
        Function::Greater => flag(a > b),
        Function::AtLeast => flag(a >= b),
        _ => panic!("not a function of two integers"),
    }
}

/// Whether an integer power or division has no result: for an exponent that is negative or beyond
/// 32 bits, a divisor of 0, or a quotient that overflows.
#[cube]
pub fn is_undefined(a: i64, b: i64, #[comptime] function: Function) -> bool {
    if comptime!(function == Function::Pow) {
        b >> 32 != 0
    } else {
        // Only the least integer is negative with nothing but its sign bit.
        (b == 0) | ((b == -1i64) & (a < 0) & (a << 1i64 == 0i64))
    }
}

/// Divides, by 1 where the division is undefined.
#[cube]
fn quotient(a: i64, b: i64) -> i64 {
    a / select(is_undefined(a, b, Function::Div), 1i64, b)
}

/// Raises an integer to a power, by repeated squaring.
#[cube]
fn integer_power(base: i64, exponent: i64) -> i64 {
    let mut power = 1i64;
    let mut square = base;
    let mut rest = u32::cast_from(exponent);
    while rest != 0 {
        power *= select(rest & 1 != 0, square, 1i64);
        square *= square;
        rest >>= 1;
    }
    power
}
