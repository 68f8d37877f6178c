//! Operators that choose between two values by comparing positions.

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::Int;
use super::Operator;
use crate::context::InferenceContext;
use crate::fact::normalize_axis;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("Trilu", 1..=2, expand_triangle)
        .attributes(&[Int("upper")])
        .settings(&[1]),
    Operator::composite("OneHot", 3..=3, expand_one_hot)
        .attributes(&[Int("axis")])
        .settings(&[0, 1, 2]),
    Operator::composite("EyeLike", 1..=1, expand_eye)
        .attributes(&[Int("dtype"), Int("k")])
        .zero_gradient(),
    Operator::composite("Hardmax", 1..=1, expand_hardmax)
        .attributes(&[Int("axis")])
        .zero_gradient(),
];

/// Writes a Where for any type. onnxruntime has none for booleans and most integers.
fn choose(b: &Builder, dtype: DType, condition: &str, if_true: &str, if_false: &str) -> String {
    if dtype.is_float() {
        return b.op("Where", &[condition, if_true, if_false]);
    }
    let if_true = b.cast(if_true, DType::Int64);
    let if_false = b.cast(if_false, DType::Int64);
    b.cast(&b.op("Where", &[condition, &if_true, &if_false]), dtype)
}

/// Turns an input of one element into an int64 scalar.
pub fn single_integer(ctx: &InferenceContext, b: &Builder, index: usize) -> Result<String> {
    let name = ctx.name(index);
    ensure!(
        ctx.input(index).count().is_none_or(|count| count == 1),
        "its input '{name}' must be a single number"
    );
    Ok(b.reshape(&b.cast(name, DType::Int64), &b.ints(&[])))
}

/// Numbers the diagonals of the matrices in `x`, with 0 for the main one.
fn diagonals(b: &Builder, x: &str) -> String {
    let columns = b.range(&b.dim(x, -1));
    let rows = b.unsqueeze(&b.range(&b.dim(x, -2)), &[1]);
    b.sub(&columns, &rows)
}

fn expand_eye(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.input(0);
    ensure!(
        x.rank() == 2,
        "its input has rank {}, and is no matrix",
        x.rank()
    );
    let wanted = b.int(ctx.node.int("k").unwrap_or(0));
    let is_on = b.op("Equal", &[&diagonals(b, ctx.name(0)), &wanted]);
    let dtype = ctx.node.int("dtype").map_or(x.dtype, DType::from_onnx);
    Ok(vec![b.cast(&is_on, dtype)])
}

/// Marks the first maximum along the axis.
fn expand_hardmax(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.float_input(0)?;
    let axis = ctx.axis(-1)?;
    let best = b.op_with("ArgMax", &[ctx.name(0)], &[("axis", axis.into())]);
    let trailing_axes: Vec<i64> = (1..(x.rank() - axis) as i64).collect();
    let positions = b.unsqueeze(&b.range(&b.dim(ctx.name(0), axis as i64)), &trailing_axes);
    Ok(vec![b.cast(&b.op("Equal", &[&positions, &best]), x.dtype)])
}

/// Expands Trilu, which keeps the elements on one side of a diagonal.
fn expand_triangle(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.name(0);
    let dtype = ctx.input(0).dtype;
    let rank = ctx.input(0).rank();
    ensure!(rank >= 2, "its input has rank {rank}, and is no matrix");
    let edge = if ctx.optional(1).is_some() {
        single_integer(ctx, b, 1)?
    } else {
        b.int(0)
    };
    let diagonals = diagonals(b, x);
    let side = if ctx.node.int("upper") == Some(0) {
        "LessOrEqual"
    } else {
        "GreaterOrEqual"
    };
    let is_kept = b.op(side, &[&diagonals, &edge]);
    let zero = b.constant(Tensor::zeros(dtype, &[]));
    Ok(vec![choose(b, dtype, &is_kept, x, &zero)])
}

/// Expands OneHot. An index that is out of range matches no class.
fn expand_one_hot(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let rank = ctx.input(0).rank() + 1;
    let values = ctx.input(2);
    ensure!(
        values.rank() == 1 && values.count().is_none_or(|count| count == 2),
        "it needs two values, off and on"
    );
    let axis = normalize_axis(ctx.node.int("axis").unwrap_or(-1), rank)?;
    let given = b.cast(ctx.name(0), DType::Int64);
    let depth = single_integer(ctx, b, 1)?;
    let is_negative = b.op("Less", &[&given, &b.int(0)]);
    let indices = b.op("Where", &[&is_negative, &b.add(&given, &depth), &given]);
    let trailing_axes: Vec<i64> = (1..(rank - axis) as i64).collect();
    let classes = b.unsqueeze(&b.range(&depth), &trailing_axes);
    let is_on = b.op("Equal", &[&b.unsqueeze(&indices, &[axis as i64]), &classes]);
    let [off, on] = [0, 1].map(|at| b.gather(ctx.name(2), &b.int(at), 0));
    Ok(vec![choose(b, values.dtype, &is_on, &on, &off)])
}
