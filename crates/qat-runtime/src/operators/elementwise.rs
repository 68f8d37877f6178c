//! Arithmetic, activations, comparisons and casts.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::DType;
use qat_graph::operators::gelu;

use super::quantize::round_to_mini_float;
use crate::array::Array;
use crate::kernel::{Kernel, Setup, binary, single, unary};

/// The kernel for an elementwise operator, or `None` for another operator or for a form that the
/// host evaluates.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let dtype = setup.output_dtype();
    let float = |function: fn(_) -> _| unary(move |x: Array<B>| x.map(function));
    let bitwise = |function: fn(_, _) -> _| {
        binary(move |a: Array<B>, b| {
            let (a, b) = a.broadcast_with(b);
            Array::Int(function(a.int(), b.int()))
        })
    };
    Ok(Some(match kind {
        "Add" => binary(move |a, b| wrap(a + b, dtype)),
        "Sub" => binary(move |a, b| wrap(a - b, dtype)),
        "Mul" => binary(move |a, b| wrap(a * b, dtype)),
        "Div" if dtype.is_float() => binary(|a, b| a / b),
        "Pow" if dtype.is_float() => pow(setup),
        "Max" => binary(Array::maximum),
        "Min" => binary(Array::minimum),
        "Neg" => unary(move |x: Array<B>| wrap(-x, dtype)),
        "Abs" => unary(|x| x.map_number(B::float_abs, B::int_abs)),
        "Sign" => unary(|x| x.map_number(B::float_sign, B::int_sign)),
        "Floor" => float(B::float_floor),
        "Ceil" => float(B::float_ceil),
        "Round" => float(B::float_round),
        "Sqrt" => float(B::float_sqrt),
        "Reciprocal" => float(B::float_recip),
        "Exp" => float(B::float_exp),
        "Log" => float(B::float_log),
        "Sin" => float(B::float_sin),
        "Cos" => float(B::float_cos),
        "Tan" => float(B::float_tan),
        // A graphics driver's own inverse sine and cosine can be wrong in the fourth digit.
        "Asin" => unary(|x: Array<B>| angle(other_leg(&x), x)),
        "Acos" => unary(|x: Array<B>| angle(x.clone(), other_leg(&x))),
        "Atan" => float(B::float_atan),
        "Sinh" => float(B::float_sinh),
        "Cosh" => float(B::float_cosh),
        "Asinh" => float(B::float_asinh),
        "Acosh" => float(B::float_acosh),
        "Atanh" => float(B::float_atanh),
        "Erf" => float(B::float_erf),

        "Relu" => unary(|x| x.map_number(B::relu, |x| B::int_clamp_min(x, 0.into()))),
        "Clip" => clip(setup),
        "Sigmoid" => float(B::sigmoid),
        "Tanh" => float(B::float_tanh),
        // max(x, 0) + log(1 + exp(-|x|)) cannot overflow.
        "Softplus" => unary(|x: Array<B>| {
            x.clone().map(B::relu) + (-x.map(B::float_abs)).map(B::float_exp).map(B::float_log1p)
        }),
        "HardSwish" => unary(|x: Array<B>| (x.clone() * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0) * x),
        "Gelu" if gelu::is_approximate(setup.node()) => {
            unary(|x: Array<B>| gelu_cubic(&x, gelu::CUBIC).map(B::sigmoid) * x)
        }
        "Gelu" => float(B::gelu),
        "qat.GeluGrad" if gelu::is_approximate(setup.node()) => binary(|dy, x: Array<B>| {
            let gate = gelu_cubic(&x, gelu::CUBIC).map(B::sigmoid);
            (((-gate.clone() + 1.0) * gelu_cubic(&x, 3.0 * gelu::CUBIC) + 1.0) * gate) * dy
        }),
        // On most backends, burn's `gelu_backward` is the slope of the approximation.
        "qat.GeluGrad" => binary(|dy, x: Array<B>| {
            let scaled = x * FRAC_1_SQRT_2;
            let bell = (-(scaled.clone() * scaled.clone())).map(B::float_exp) * FRAC_2_SQRT_PI;
            (bell * scaled.clone() + scaled.map(B::float_erf) + 1.0) * 0.5 * dy
        }),

        "Equal" => binary(Array::equal),
        "Greater" => binary(Array::greater),
        "GreaterOrEqual" => binary(Array::at_least),
        "Less" => binary(|a, b| b.greater(a)),
        "LessOrEqual" => binary(|a, b| b.at_least(a)),
        "And" => binary(Array::and),
        "Or" => binary(Array::or),
        "Xor" => binary(|a: Array<B>, b| a.equal(b).inverted()),
        "Not" => unary(Array::inverted),
        "BitwiseAnd" => bitwise(B::bitwise_and),
        "BitwiseOr" => bitwise(B::bitwise_or),
        "BitwiseXor" => bitwise(B::bitwise_xor),
        "IsNaN" => unary(|x: Array<B>| x.is_nan()),
        "Where" => single(|operands| {
            operands
                .take(2)
                .replaced(operands.take(0), operands.take(1))
        }),

        "Cast" => return Ok(cast(dtype)),
        _ => return Ok(None),
    }))
}

/// Computes `LINEAR * x + factor * x³`. Gelu's tanh approximation is `x` times a sigmoid of that.
fn gelu_cubic<B: Backend>(x: &Array<B>, factor: f32) -> Array<B> {
    (x.clone() * x.clone() * factor + gelu::LINEAR) * x.clone()
}

/// Makes an int64 result overflow as its narrower type would.
fn wrap<B: Backend>(x: Array<B>, dtype: DType) -> Array<B> {
    if dtype.bits() >= 64 {
        return x;
    }
    let Some((min, max)) = dtype.integer_range() else {
        return x;
    };
    let offset = B::bitwise_and_scalar(B::int_sub_scalar(x.int(), min.into()), (max - min).into());
    Array::Int(B::int_add_scalar(offset, min.into()))
}

/// The kernel for a Cast, or `None` for the 16-bit floats, which the host rounds.
fn cast<B: Backend>(to: DType) -> Option<Kernel<B>> {
    Some(match (to, to.mini_float()) {
        (DType::Float32 | DType::Float64, _) => unary(|x: Array<B>| x.to_float()),
        (DType::Bool, _) => unary(|x: Array<B>| Array::Bool(x.bool())),
        (_, Some(format)) => unary(move |x: Array<B>| round_to_mini_float(x.to_float(), format)),
        _ if to.is_integer() => unary(move |x: Array<B>| wrap(Array::Int(x.int()), to)),
        _ => return None,
    })
}

/// An input's value, if it is one number that the plan knows.
fn known_number<B: Backend>(setup: &Setup<B>, index: usize) -> Option<f32> {
    setup
        .ctx
        .value(index)
        .ok()
        .filter(|value| value.len() == 1)
        .map(|value| value.to_f32()[0])
}

/// The kernel for a float Pow, which multiplies where the exponent is a known 1, 2 or 3.
fn pow<B: Backend>(setup: &Setup<B>) -> Kernel<B> {
    match known_number(setup, 1) {
        Some(1.0) => unary(|x| x),
        Some(2.0) => unary(|x: Array<B>| x.clone() * x),
        Some(3.0) => unary(|x: Array<B>| x.clone() * x.clone() * x),
        _ => binary(|base: Array<B>, exponent: Array<B>| {
            let (base, exponent) = base.broadcast_with(exponent.to_float());
            base.map(|base| B::float_powf(base, exponent.float()))
        }),
    }
}

/// The kernel for Clip, which is one clamp where both bounds are known.
fn clip<B: Backend>(setup: &Setup<B>) -> Kernel<B> {
    let bound = |index, open| {
        if setup.ctx.optional(index).is_some() {
            known_number(setup, index)
        } else {
            Some(open)
        }
    };
    match (bound(1, f32::NEG_INFINITY), bound(2, f32::INFINITY)) {
        (Some(min), Some(max)) if min <= max && setup.output_dtype().is_float() => {
            unary(move |x: Array<B>| x.clamp(min, max))
        }
        _ => single(|operands| {
            let mut x = operands.take(0);
            if let Some(min) = operands.optional(1) {
                x = x.maximum(min);
            }
            if let Some(max) = operands.optional(2) {
                x = x.minimum(max);
            }
            x
        }),
    }
}

/// Computes `sqrt(1 - x²)`, without losing digits near 1.
fn other_leg<B: Backend>(x: &Array<B>) -> Array<B> {
    ((x.clone() + 1.0) * (-x.clone() + 1.0)).map(B::float_sqrt)
}

/// The angle of the point `(x, y)`.
fn angle<B: Backend>(x: Array<B>, y: Array<B>) -> Array<B> {
    Array::Float(B::float_atan2(y.float(), x.float()))
}
