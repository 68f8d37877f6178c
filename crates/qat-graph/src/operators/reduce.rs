//! Reductions over axes.

use anyhow::{Result, ensure};
use qat_expr::DType;
use qat_expr::Dim::Known;

use super::Declared::{self, Int};
use super::broadcast::{strided_positions, strides};
use super::definition::Expand;
use super::reshape::distinct_axes;
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// The attributes of every Reduce operator.
pub const ATTRIBUTES: &[Declared] = &[Int("keepdims"), Int("noop_with_empty_axes")];

/// Defines a Reduce operator that the runtime has a kernel for.
const fn reduction(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=2, |ctx| Ok(vec![reduced(ctx, &axes(ctx)?)]))
        .sized_by(&[1])
        .attributes(ATTRIBUTES)
}

/// Defines a Reduce operator as a composition of others.
const fn composite(kind: &'static str, expand: Expand) -> Operator {
    Operator::composite(kind, 1..=2, expand).attributes(ATTRIBUTES)
}

/// Defines ArgMax or ArgMin.
const fn arg_extremum(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, |ctx| {
        let axis = ctx.axis(0)?;
        ensure!(
            ctx.input(0).shape[axis] != Known(0),
            "its axis {axis} is empty"
        );
        Ok(vec![reduced(ctx, &[axis]).with_dtype(DType::Int64)])
    })
    .attributes(&[Int("axis"), Int("keepdims"), Int("select_last_index")])
    .zero_gradient()
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    reduction("ReduceSum")
        .evaluate(|ctx, _, shape| evaluate(ctx, shape, 0.0, |a, b| a + b))
        .gradient_of(&[0], |g, _| spread(g, &g.dy())),
    reduction("ReduceMean").gradient_of(&[0], mean_gradient),
    reduction("ReduceMax")
        .evaluate(|ctx, _, shape| evaluate(ctx, shape, f64::NEG_INFINITY, f64::max))
        .gradient_of(&[0], extremum_gradient),
    reduction("ReduceMin")
        .evaluate(|ctx, _, shape| evaluate(ctx, shape, f64::INFINITY, f64::min))
        .gradient_of(&[0], extremum_gradient),
    reduction("ReduceProd")
        .evaluate(|ctx, _, shape| evaluate(ctx, shape, 1.0, |a, b| a * b))
        .gradient_of(&[0], product_gradient),
    composite("ReduceL1", |ctx, b| {
        Ok(vec![total(ctx, b, &b.op("Abs", &[ctx.name(0)]))])
    }),
    composite("ReduceSumSquare", |ctx, b| {
        Ok(vec![total(ctx, b, &b.mul(ctx.name(0), ctx.name(0)))])
    }),
    composite("ReduceL2", |ctx, b| {
        in_floats(ctx, b, |x| root_of_squares(b, &total(ctx, b, &b.mul(x, x))))
    }),
    composite("ReduceLogSum", |ctx, b| {
        in_floats(ctx, b, |x| b.op("Log", &[&total(ctx, b, x)]))
    }),
    composite("ReduceLogSumExp", |ctx, b| {
        in_floats(ctx, b, |x| log_sum_exp(ctx, b, x))
    }),
    arg_extremum("ArgMax"),
    arg_extremum("ArgMin"),
];

/// Returns the axes that a Reduce node removes, in increasing order.
pub fn axes(ctx: &InferenceContext) -> Result<Vec<usize>> {
    let rank = ctx.input(0).rank();
    let mut axes = distinct_axes(&ctx.ints(1)?.unwrap_or_default(), rank)?;
    if axes.is_empty() && !ctx.node.flag("noop_with_empty_axes") {
        axes.extend(0..rank);
    }
    axes.sort_unstable();
    Ok(axes)
}

/// Whether the reduced axes stay in the output, with size 1.
pub fn keeps_dims(ctx: &InferenceContext) -> bool {
    ctx.node.int("keepdims") != Some(0)
}

/// Returns the fact of the first input once these axes are reduced.
fn reduced(ctx: &InferenceContext, axes: &[usize]) -> Fact {
    let x = ctx.input(0);
    let mut shape = Vec::new();
    for (axis, &size) in x.shape.iter().enumerate() {
        if !axes.contains(&axis) {
            shape.push(size);
        } else if keeps_dims(ctx) {
            shape.push(Known(1));
        }
    }
    x.with_shape(shape)
}

/// Computes a reduction whose totals begin at `start`, and take in each element with `combine`.
fn evaluate(
    ctx: &InferenceContext,
    shape: &[usize],
    start: f64,
    combine: fn(f64, f64) -> f64,
) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let axes = axes(ctx)?;
    let mut kept_shape = x.shape().to_vec();
    for &axis in &axes {
        kept_shape[axis] = 1;
    }
    // With a stride of 0, all elements along a reduced axis meet in one total.
    let mut steps = strides(&kept_shape);
    for &axis in &axes {
        steps[axis] = 0;
    }
    let mut totals = vec![start; shape.iter().product()];
    for (value, at) in x
        .to_f64()
        .into_iter()
        .zip(strided_positions(x.shape(), &steps, 0))
    {
        totals[at] = combine(totals[at], value);
    }

    // The extreme of no elements is infinite, which for integers means the limit of their type.
    let limits = if x.dtype() == DType::Bool {
        Some((0, 1))
    } else {
        x.dtype().integer_range()
    };
    let limited = |total: f64| match limits {
        Some((min, max)) if total.is_infinite() => total.clamp(min as f64, max as f64),
        _ => total,
    };
    Ok(Tensor::from_reals(
        x.dtype(),
        shape,
        totals.into_iter().map(limited),
    ))
}

/// Returns the node's [`axes`] in the form that the builder takes.
fn signed_axes(g: &Backward) -> Result<Vec<i64>> {
    Ok(axes(&g.ctx)?.into_iter().map(|axis| axis as i64).collect())
}

/// Gives a tensor shaped like the output the rank of the input.
fn restore_axes(g: &Backward, value: &str) -> Result<String> {
    Ok(if keeps_dims(&g.ctx) {
        value.into()
    } else {
        g.unsqueeze(value, &signed_axes(g)?)
    })
}

/// Broadcasts a tensor shaped like the output to the shape of the input.
fn spread(g: &Backward, value: &str) -> Result<String> {
    Ok(g.op("Expand", &[&restore_axes(g, value)?, &g.shape(g.x(0))]))
}

/// Reduces another tensor over the node's axes, and keeps its rank.
fn reduce_alike(g: &Backward, kind: &str, value: &str) -> Result<String> {
    let axes = signed_axes(g)?;
    Ok(if axes.is_empty() {
        value.into()
    } else {
        g.reduce(kind, value, &axes, true)
    })
}

fn mean_gradient(g: &Backward, _: usize) -> Result<String> {
    let dy = g.dy();
    let terms_per_mean = g.div(&g.count(g.x(0)), &g.count(g.y()));
    spread(g, &g.div(&dy, &terms_per_mean))
}

/// Passes the gradient to the extreme elements. As with PyTorch's `amax`, equal ones share it.
fn extremum_gradient(g: &Backward, _: usize) -> Result<String> {
    let is_extreme = g.op("Equal", &[g.x(0), &restore_axes(g, g.y())?]);
    let winners = g.cast(&is_extreme, DType::Float32);
    let dy = restore_axes(g, &g.dy())?;
    let winner_count = reduce_alike(g, "ReduceSum", &winners)?;
    Ok(g.mul(&winners, &g.div(&dy, &winner_count)))
}

/// Multiplies `dy` by the product of the other elements. Zeros are counted apart, since they cannot
/// be divided out.
fn product_gradient(g: &Backward, _: usize) -> Result<String> {
    let zeros = g.cast(&g.op("Equal", &[g.x(0), &g.float(0.0)]), DType::Float32);
    let factors = g.add(g.x(0), &zeros);
    let others = g.div(&reduce_alike(g, "ReduceProd", &factors)?, &factors);
    let no_other_zero = g.op("Equal", &[&reduce_alike(g, "ReduceSum", &zeros)?, &zeros]);
    Ok(g.mul(
        &restore_axes(g, &g.dy())?,
        &g.only_where(&no_other_zero, &others),
    ))
}

/// Writes a reduction of this kind over `x`, with the axes and attributes of `node`.
fn reduce_as(node: &Node, b: &Builder, kind: &str, x: &str) -> String {
    match node.input(1) {
        Some(axes) => b.op_like(kind, &[x, axes], node),
        None => b.op_like(kind, &[x], node),
    }
}

/// Sums `terms` over the node's axes.
fn total(ctx: &InferenceContext, b: &Builder, terms: &str) -> String {
    reduce_as(ctx.node, b, "ReduceSum", terms)
}

/// Applies a function of floats to the first input, which may hold integers.
fn in_floats(
    ctx: &InferenceContext,
    b: &Builder,
    function: impl Fn(&str) -> String,
) -> Result<Vec<String>> {
    let x = ctx.name(0);
    let dtype = ctx.input(0).dtype;
    if dtype.is_float() {
        return Ok(vec![function(x)]);
    }
    let result = function(&b.cast(x, DType::Float32));
    Ok(vec![b.cast(&result, dtype)])
}

/// Writes the square root of a sum of squares. As in PyTorch, a zero vector passes no gradient,
/// where Sqrt would pass NaN.
pub fn root_of_squares(b: &Builder, sum: &str) -> String {
    let zero = b.float(0.0);
    let one = b.float(1.0);
    let is_zero = b.op("Equal", &[sum, &zero]);
    let nonzero_sum = b.op("Where", &[&is_zero, &one, sum]);
    b.op("Where", &[&is_zero, &zero, &b.op("Sqrt", &[&nonzero_sum])])
}

/// Writes `log(sum(exp(x - shift))) + shift`.
fn log_sum_exp(ctx: &InferenceContext, b: &Builder, x: &str) -> String {
    // Any shift near the maximum keeps Exp in range. Rounding it spares the gradient a path that
    // would cancel.
    let maximum = reduce_as(&ctx.node.clone().with("keepdims", 1), b, "ReduceMax", x);
    let peak = b.op("Floor", &[&maximum]);
    let is_finite = b.op("Less", &[&b.op("Abs", &[&peak]), &b.float(f32::INFINITY)]);
    let shift = b.only_where(&is_finite, &peak);
    let exponentials = b.op("Exp", &[&b.sub(x, &shift)]);
    let logarithm = b.op("Log", &[&total(ctx, b, &exponentials)]);
    b.add(&logarithm, &b.reshape(&shift, &b.shape(&logarithm)))
}

/// Returns the axes of `shape` that a sum down to `target` removes.
pub fn summed_axes(shape: &[usize], target: &[usize]) -> Vec<usize> {
    let added = shape.len() - target.len();
    (0..shape.len())
        .filter(|&axis| axis < added || target[axis - added] == 1)
        .collect()
}
