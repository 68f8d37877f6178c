//! Arithmetic on two or more broadcast tensors.

use anyhow::Result;
use qat_expr::DType;

use super::Declared::Int;
use super::broadcast::{broadcast_inputs, same_numbers, zip_numbers};
use super::{Backward, MANY, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// Defines an elementwise operator on two tensors of one numeric type.
const fn binary(kind: &'static str) -> Operator {
    Operator::new(kind, 2..=2, same_numbers).role(Role::Elementwise)
}

/// Defines Max or Min. The kernels take two inputs, so other counts become a chain.
const fn extremum(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=MANY, same_numbers)
        .role(Role::Elementwise)
        .expand_when(
            |node| node.inputs.len() != 2,
            |ctx, b| Ok(vec![chain(b, &ctx.node.op_type, ctx.node)]),
        )
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    binary("Add")
        .evaluate(|ctx, dtype, shape| {
            zip_numbers(
                ctx,
                dtype,
                shape,
                |a, b| a + b,
                |a, b| Some(a.wrapping_add(b)),
            )
        })
        .gradient(|g, input| Ok(g.unbroadcast(&g.dy(), input))),
    binary("Sub")
        .evaluate(|ctx, dtype, shape| {
            zip_numbers(
                ctx,
                dtype,
                shape,
                |a, b| a - b,
                |a, b| Some(a.wrapping_sub(b)),
            )
        })
        .gradient(|g, input| {
            let summed = g.unbroadcast(&g.dy(), input);
            Ok(if input == 0 {
                summed
            } else {
                g.op("Neg", &[&summed])
            })
        }),
    binary("Mul")
        .evaluate(|ctx, dtype, shape| {
            zip_numbers(
                ctx,
                dtype,
                shape,
                |a, b| a * b,
                |a, b| Some(a.wrapping_mul(b)),
            )
        })
        .gradient(|g, input| Ok(g.unbroadcast(&g.mul(&g.dy(), g.x(1 - input)), input))),
    binary("Div")
        .evaluate(|ctx, dtype, shape| {
            zip_numbers(ctx, dtype, shape, |a, b| a / b, i64::checked_div)
        })
        .gradient(div_gradient),
    Operator::new("Pow", 2..=2, |ctx| {
        Ok(vec![ctx.input(0).with_shape(broadcast_inputs(ctx)?)])
    })
    .role(Role::Elementwise)
    .evaluate(|ctx, dtype, shape| {
        zip_numbers(ctx, dtype, shape, f64::powf, |a, b| {
            Some(a.wrapping_pow(b.try_into().ok()?))
        })
    })
    .gradient(pow_gradient),
    binary("Mod")
        .attributes(&[Int("fmod")])
        .evaluate(evaluate_mod)
        .gradient(mod_gradient),
    extremum("Max")
        .evaluate(|ctx, dtype, shape| {
            evaluate_extremum(ctx, dtype, shape, f64::max, |a, b| Some(a.max(b)))
        })
        .gradient(|g, input| Ok(extremum_gradient(g, input, "Greater"))),
    extremum("Min")
        .evaluate(|ctx, dtype, shape| {
            evaluate_extremum(ctx, dtype, shape, f64::min, |a, b| Some(a.min(b)))
        })
        .gradient(|g, input| Ok(extremum_gradient(g, input, "Less"))),
    Operator::composite("Sum", 1..=MANY, |ctx, b| {
        Ok(vec![chain(b, "Add", ctx.node)])
    })
    .role(Role::Elementwise),
    Operator::composite("Mean", 1..=MANY, |ctx, b| {
        let sum = chain(b, "Add", ctx.node);
        Ok(vec![b.div(&sum, &b.float(ctx.inputs.len() as f32))])
    })
    .role(Role::Elementwise),
];

/// Combines all the node's inputs from left to right, with a binary operator of this kind.
fn chain(b: &Builder, kind: &str, node: &Node) -> String {
    node.inputs[1..]
        .iter()
        .fold(node.inputs[0].clone(), |total, input| {
            b.op(kind, &[&total, input])
        })
}

fn div_gradient(g: &Backward, input: usize) -> Result<String> {
    let quotient = g.div(&g.dy(), g.x(1));
    if input == 0 {
        return Ok(g.unbroadcast(&g.zero_at_pole(&quotient, 1), 0));
    }
    // The slope of `a / b` in `b` is `-y / b`.
    let negated = g.zero_at_pole(&g.mul(&quotient, g.y()), 1);
    Ok(g.op("Neg", &[&g.unbroadcast(&negated, 1)]))
}

/// Computes the remainder. It has the dividend's sign with `fmod`, and the divisor's without.
fn evaluate_mod(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    if ctx.node.flag("fmod") {
        zip_numbers(ctx, dtype, shape, |a, b| a % b, i64::checked_rem)
    } else {
        zip_numbers(
            ctx,
            dtype,
            shape,
            floored_remainder,
            floored_integer_remainder,
        )
    }
}

fn floored_remainder(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) {
        rest + b
    } else {
        rest
    }
}

fn floored_integer_remainder(a: i64, b: i64) -> Option<i64> {
    let rest = a.checked_rem(b)?;
    Some(if rest != 0 && (rest < 0) != (b < 0) {
        rest + b
    } else {
        rest
    })
}

fn mod_gradient(g: &Backward, input: usize) -> Result<String> {
    let dy = g.dy();
    if input == 0 {
        return Ok(g.unbroadcast(&dy, 0));
    }
    // The remainder is `a + n * b` for a whole number `n`, which is its slope in `b`.
    let slope = g.op("Round", &[&g.div(&g.sub(g.y(), g.x(0)), g.x(1))]);
    Ok(g.unbroadcast(&g.mul(&dy, &slope), input))
}

/// Computes Max or Min of any number of inputs, with these functions of two numbers.
fn evaluate_extremum(
    ctx: &InferenceContext,
    dtype: DType,
    shape: &[usize],
    reals: fn(f64, f64) -> f64,
    integers: fn(i64, i64) -> Option<i64>,
) -> Result<Tensor> {
    let mut best = ctx.value(0)?.clone();
    for next in ctx.present().skip(1) {
        let so_far = Fact::constant(best);
        let pair = InferenceContext {
            node: ctx.node,
            inputs: vec![Some(&so_far), Some(next)],
        };
        best = zip_numbers(&pair, dtype, shape, reals, integers)?;
    }
    Ok(best)
}

/// Passes the gradient to an input where it wins this comparison with the other. As in PyTorch,
/// equal inputs share it.
fn extremum_gradient(g: &Backward, input: usize, comparison: &str) -> String {
    let own = g.x(input);
    let other = g.x(1 - input);
    let dy = g.dy();
    let is_tied = g.op("Equal", &[own, other]);
    let share = g.only_where(&is_tied, &g.scaled(&dy, 0.5));
    let wins = g.op(comparison, &[own, other]);
    g.unbroadcast(&g.op("Where", &[&wins, &dy, &share]), input)
}

fn pow_gradient(g: &Backward, input: usize) -> Result<String> {
    let base = g.x(0);
    let exponent = g.cast(g.x(1), DType::Float32);
    // Both formulas meet 0 × ∞ where the true slope is 0, so those places get a harmless base.
    let base_unless_zero = |x: &str| {
        let is_zero = g.op("Equal", &[x, &g.float(0.0)]);
        g.op("Where", &[&is_zero, &g.float(1.0), base])
    };
    let slope = if input == 0 {
        let safe_base = base_unless_zero(&exponent);
        let lower_power = g.op("Pow", &[&safe_base, &g.sub(&exponent, &g.float(1.0))]);
        let slope = g.mul(&exponent, &lower_power);
        let has_pole = g
            .ctx
            .value(1)
            .is_ok_and(|powers| powers.to_f32().iter().all(|&power| power < 1.0));
        if has_pole {
            g.zero_at_pole(&slope, 0)
        } else {
            slope
        }
    } else {
        g.mul(g.y(), &g.op("Log", &[&base_unless_zero(base)]))
    };
    Ok(g.unbroadcast(&g.mul(&g.dy(), &slope), input))
}
