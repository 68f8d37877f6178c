//! Comparisons, boolean operators and Where.

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::Int;
use super::broadcast::{broadcast_inputs, common_type, stretched, zip_numbers};
use super::slice::joined;
use super::{Backward, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// Defines an elementwise operator that takes this many inputs of one type, and gives booleans.
const fn predicate(kind: &'static str, inputs: usize) -> Operator {
    Operator::new(kind, inputs..=inputs, |ctx| {
        common_type(ctx.present())?;
        Ok(vec![Fact::new(DType::Bool, broadcast_inputs(ctx)?)])
    })
    .role(Role::Elementwise)
    .zero_gradient()
}

/// Defines the operator that compares two inputs as this Rust operator does.
macro_rules! comparison {
    ($kind:literal, $operator:tt) => {
        predicate($kind, 2).evaluate(|ctx, dtype, shape| {
            zip_numbers(ctx, dtype, shape, |a, b| u8::from(a $operator b).into(), |a, b| Some((a $operator b).into()))
        })
    };
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    comparison!("Equal", ==),
    comparison!("Less", <),
    comparison!("LessOrEqual", <=),
    comparison!("Greater", >),
    comparison!("GreaterOrEqual", >=),
    comparison!("Xor", !=),
    predicate("And", 2)
        .evaluate(|ctx, dtype, shape| zip_numbers(ctx, dtype, shape, f64::min, |a, b| Some(a & b))),
    predicate("Or", 2)
        .evaluate(|ctx, dtype, shape| zip_numbers(ctx, dtype, shape, f64::max, |a, b| Some(a | b))),
    predicate("Not", 1).evaluate(|ctx, dtype, shape| {
        Ok(Tensor::from_integers(
            dtype,
            shape,
            ctx.value(0)?
                .to_i64()
                .iter()
                .map(|&x| (x == 0).into())
                .collect(),
        ))
    }),
    predicate("IsNaN", 1),
    Operator::composite("IsInf", 1..=1, expand_is_inf)
        .attributes(&[Int("detect_negative"), Int("detect_positive")])
        .role(Role::Elementwise)
        .zero_gradient(),
    Operator::new("Where", 3..=3, infer_where)
        .role(Role::Elementwise)
        .evaluate(evaluate_where)
        .gradient_of(&[1, 2], where_gradient),
];

fn expand_is_inf(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = b.cast(ctx.name(0), DType::Float32);
    // Nothing equals NaN, so it stands for a sign that is not looked for.
    let detect = |name, infinity| {
        let wanted = if ctx.node.int(name) == Some(0) {
            f32::NAN
        } else {
            infinity
        };
        b.op("Equal", &[&x, &b.float(wanted)])
    };
    Ok(vec![b.op(
        "Or",
        &[
            &detect("detect_negative", f32::NEG_INFINITY),
            &detect("detect_positive", f32::INFINITY),
        ],
    )])
}

fn infer_where(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    ensure!(
        ctx.input(0).dtype == DType::Bool,
        "its condition is {}, but must be bool",
        ctx.input(0).dtype
    );
    Ok(vec![Fact::new(
        common_type(ctx.present().skip(1))?,
        broadcast_inputs(ctx)?,
    )])
}

fn evaluate_where(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let condition = stretched(ctx.value(0)?, shape);
    // Picking by position from both choices, one after the other, works for any type.
    let both = joined(
        dtype,
        &[
            stretched(ctx.value(1)?, shape),
            stretched(ctx.value(2)?, shape),
        ],
    );
    let count = condition.len();
    let chosen = |(at, &holds): (usize, &i64)| if holds != 0 { at } else { count + at };
    Ok(both.take(shape, condition.to_i64().iter().enumerate().map(chosen)))
}

fn where_gradient(g: &Backward, input: usize) -> Result<String> {
    let condition = g.x(0);
    let dy = g.dy();
    let zero = g.float(0.0);
    let inputs: [&str; 3] = if input == 1 {
        [condition, &dy, &zero]
    } else {
        [condition, &zero, &dy]
    };
    Ok(g.unbroadcast(&g.op("Where", &inputs), input))
}
