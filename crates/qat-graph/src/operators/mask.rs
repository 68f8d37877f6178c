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
fn single_integer(ctx: &InferenceContext, b: &Builder, index: usize) -> Result<String> {
    let name = ctx.name(index);
    ensure!(
        ctx.input(index).count().is_none_or(|count| count == 1),
        "its input '{name}' must be a single number"
    );
    Ok(b.reshape(&b.cast(name, DType::Int64), &b.ints(&[])))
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
    let columns = b.range(&b.dim(x, -1));
    let rows = b.unsqueeze(&b.range(&b.dim(x, -2)), &[1]);
    let diagonals = b.sub(&columns, &rows);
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
