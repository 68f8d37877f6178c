//! Operators that make a tensor from attributes and shapes.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;
use qat_expr::Dim;
use qat_expr::Term;

use super::Declared::{Float, Floats, Int, Ints, Value};
use super::Operator;
use super::broadcast::{common_type, stretched};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Constant", 0..=0, |ctx| {
        Ok(vec![Fact::constant(
            ctx.node
                .constant_value()
                .context("it must have exactly one numeric value")?,
        )])
    })
    .attributes(&[
        Value("value"),
        Float("value_float"),
        Floats("value_floats"),
        Int("value_int"),
        Ints("value_ints"),
    ])
    .zero_gradient(),
    Operator::new("Shape", 1..=1, infer_shape)
        .attributes(&[Int("start"), Int("end")])
        .zero_gradient(),
    Operator::new("Size", 1..=1, |ctx| {
        Ok(vec![Fact::integers(
            &[],
            vec![ctx.input(0).shape.iter().copied().product::<Dim>().term()],
        )])
    })
    .zero_gradient(),
    Operator::new("ConstantOfShape", 1..=1, |ctx| {
        Ok(vec![Fact::new(
            filler(ctx)?.dtype(),
            ctx.input(0).as_shape()?,
        )])
    })
    .sized_by(&[0])
    .attributes(&[Value("value")])
    .evaluate(|ctx, _, shape| Ok(stretched(&filler(ctx)?, shape)))
    .zero_gradient(),
    Operator::new("Range", 3..=3, infer_range)
        .sized_by(&[0, 1, 2])
        .attributes(&[Int("stash_type")])
        .evaluate(evaluate_range)
        .zero_gradient(),
];

fn infer_shape(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let shape = &ctx.input(0).shape;
    let rank = shape.len() as i64;
    let bound = |name, default| {
        let axis = ctx.node.int(name).unwrap_or(default);
        let from_start = if axis < 0 { axis + rank } else { axis };
        from_start.clamp(0, rank) as usize
    };
    let sizes = shape
        .get(bound("start", 0)..bound("end", rank))
        .unwrap_or_default();
    Ok(vec![Fact::integers(
        &[sizes.len()],
        sizes.iter().map(|size| size.term()).collect(),
    )])
}

/// Returns the scalar with which a ConstantOfShape fills its output.
fn filler(ctx: &InferenceContext) -> Result<Tensor> {
    let value = ctx
        .node
        .tensor("value")
        .cloned()
        .unwrap_or_else(|| Tensor::scalar(0.0));
    ensure!(
        value.len() == 1,
        "its value has {} elements, but must have one",
        value.len()
    );
    Ok(value.reshaped(&[]))
}

fn infer_range(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let dtype = common_type(ctx.present())?;
    ensure!(
        ctx.present().all(|fact| fact.count() == Some(1)),
        "its inputs must be single numbers"
    );
    let known = |index| ctx.value(index).ok().map(|value| value.to_f64()[0]);
    let (Some(start), Some(limit), Some(step)) = (known(0), known(1), known(2)) else {
        return Ok(vec![Fact::new(dtype, [symbolic_length(ctx).into()])]);
    };
    ensure!(step != 0.0, "its step is 0");
    Ok(vec![Fact::fixed(
        dtype,
        &[((limit - start) / step).ceil() as usize],
    )])
}

/// Returns the length of a Range of integers that rises, and whose bounds are symbolic.
fn symbolic_length(ctx: &InferenceContext) -> Option<Term> {
    let term = |index| ctx.input(index).terms().ok()?[0];
    let step = term(2)?;
    (term(1)? - term(0)? + step - Term::from(1)).divided_by(step)
}

fn evaluate_range(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let start = ctx.value(0)?.to_f64()[0];
    let step = ctx.value(2)?.to_f64()[0];
    Ok(Tensor::from_reals(
        dtype,
        shape,
        (0..shape[0]).map(|index| start + index as f64 * step),
    ))
}
