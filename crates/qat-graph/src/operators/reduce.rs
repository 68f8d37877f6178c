//! Reductions over axes.

use anyhow::{Result, ensure};

use super::Declared::{self, Int};
use super::broadcast::{strided_positions, strides};
use super::definition::Expand;
use super::reshape::distinct_axes;
use super::{Backward, Operator};
use crate::{Builder, DType, Fact, Node, Site, Tensor};

pub const ATTRIBUTES: &[Declared] = &[Int("keepdims"), Int("noop_with_empty_axes")];

const fn reduction(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=2, |site| Ok(vec![reduced(site, &axes(site)?)])).attributes(ATTRIBUTES)
}

const fn composite(kind: &'static str, expand: Expand) -> Operator {
    Operator::composite(kind, 1..=2, expand).attributes(ATTRIBUTES)
}

const fn arg_extremum(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, |site| {
        let axis = site.axis(0)?;
        ensure!(site.input(0).shape[axis] != Some(0), "its axis {axis} is empty");
        Ok(vec![reduced(site, &[axis]).with_dtype(DType::Int64)])
    })
    .attributes(&[Int("axis"), Int("keepdims"), Int("select_last_index")])
    .zero_gradient()
}

pub const OPERATORS: &[Operator] = &[
    reduction("ReduceSum")
        .evaluate(|site, _, shape| evaluate(site, shape, 0.0, |a, b| a + b))
        .gradient_of(&[0], |g, _| spread(g, &g.dy())),
    reduction("ReduceMean")
        .gradient_of(&[0], |g, _| spread(g, &g.div(&g.dy(), &g.div(&g.count(g.x(0)), &g.count(g.y()))))),
    reduction("ReduceMax")
        .evaluate(|site, _, shape| evaluate(site, shape, f64::NEG_INFINITY, f64::max))
        .gradient_of(&[0], extremum_gradient),
    reduction("ReduceMin")
        .evaluate(|site, _, shape| evaluate(site, shape, f64::INFINITY, f64::min))
        .gradient_of(&[0], extremum_gradient),
    reduction("ReduceProd")
        .evaluate(|site, _, shape| evaluate(site, shape, 1.0, |a, b| a * b))
        .gradient_of(&[0], product_gradient),
    composite("ReduceL1", |site, b| Ok(vec![total(site, b, &b.op("Abs", &[site.name(0)]))])),
    composite("ReduceSumSquare", |site, b| Ok(vec![total(site, b, &b.mul(site.name(0), site.name(0)))])),
    composite("ReduceL2", |site, b| in_floats(site, b, |x| root_of_squares(b, &total(site, b, &b.mul(x, x))))),
    composite("ReduceLogSum", |site, b| in_floats(site, b, |x| b.op("Log", &[&total(site, b, x)]))),
    composite("ReduceLogSumExp", |site, b| in_floats(site, b, |x| log_sum_exp(site, b, x))),
    arg_extremum("ArgMax"),
    arg_extremum("ArgMin"),
];

/// The axes that a Reduce node removes, in increasing order.
pub fn axes(site: &Site) -> Result<Vec<usize>> {
    let rank = site.input(0).rank();
    let mut axes = distinct_axes(&site.ints(1)?.unwrap_or_default(), rank)?;
    if axes.is_empty() && !site.node.flag("noop_with_empty_axes") {
        axes.extend(0..rank);
    }
    axes.sort_unstable();
    Ok(axes)
}

pub fn keeps_dims(site: &Site) -> bool {
    site.node.int("keepdims") != Some(0)
}

fn reduced(site: &Site, axes: &[usize]) -> Fact {
    let (x, kept) = (site.input(0), keeps_dims(site).then_some(Some(1)));
    x.with_shape((0..x.rank()).filter_map(|axis| if axes.contains(&axis) { kept } else { Some(x.shape[axis]) }))
}

fn evaluate(site: &Site, shape: &[usize], start: f64, combine: fn(f64, f64) -> f64) -> Result<Tensor> {
    let (x, axes) = (site.value(0)?, axes(site)?);
    let kept: Vec<usize> = (0..x.shape().len()).map(|a| if axes.contains(&a) { 1 } else { x.shape()[a] }).collect();
    let mut steps = strides(&kept);
    axes.iter().for_each(|&axis| steps[axis] = 0);
    let mut totals = vec![start; shape.iter().product()];
    for (value, at) in x.to_f64().into_iter().zip(strided_positions(x.shape(), &steps, 0)) {
        totals[at] = combine(totals[at], value);
    }
    let limits = x.dtype().integer_range().or((x.dtype() == DType::Bool).then_some((0, 1)));
    let limited = |total: f64| match limits {
        Some((min, max)) if total.is_infinite() => total.clamp(min as f64, max as f64),
        _ => total,
    };
    Ok(Tensor::from_reals(x.dtype(), shape, totals.into_iter().map(limited)))
}

fn signed_axes(g: &Backward) -> Result<Vec<i64>> {
    Ok(axes(&g.site)?.into_iter().map(|axis| axis as i64).collect())
}

/// Gives a tensor shaped like the output the rank of the input.
fn restore_axes(g: &Backward, value: &str) -> Result<String> {
    Ok(if keeps_dims(&g.site) { value.into() } else { g.unsqueeze(value, &signed_axes(g)?) })
}

fn spread(g: &Backward, value: &str) -> Result<String> {
    Ok(g.op("Expand", &[&restore_axes(g, value)?, &g.shape(g.x(0))]))
}

/// Reduces another tensor over the node's axes, and keeps its rank.
fn reduce_alike(g: &Backward, kind: &str, value: &str) -> Result<String> {
    let axes = signed_axes(g)?;
    Ok(if axes.is_empty() { value.into() } else { g.reduce(kind, value, &axes, true) })
}

/// As with PyTorch's `amax`, equal extremes share the gradient.
fn extremum_gradient(g: &Backward, _: usize) -> Result<String> {
    let winners = g.cast(&g.op("Equal", &[g.x(0), &restore_axes(g, g.y())?]), DType::Float32);
    Ok(g.mul(&winners, &g.div(&restore_axes(g, &g.dy())?, &reduce_alike(g, "ReduceSum", &winners)?)))
}

/// The product of the other elements. Zeros are counted apart, since they cannot be divided out.
fn product_gradient(g: &Backward, _: usize) -> Result<String> {
    let zeros = g.cast(&g.op("Equal", &[g.x(0), &g.float(0.0)]), DType::Float32);
    let factors = g.add(g.x(0), &zeros);
    let others = g.div(&reduce_alike(g, "ReduceProd", &factors)?, &factors);
    let no_other_zero = g.op("Equal", &[&reduce_alike(g, "ReduceSum", &zeros)?, &zeros]);
    Ok(g.mul(&restore_axes(g, &g.dy())?, &g.only_where(&no_other_zero, &others)))
}

/// Another reduction over the axes of `node`.
fn reduce_as(node: &Node, b: &Builder, kind: &str, x: &str) -> String {
    b.op_like(kind, &[x].into_iter().chain(node.input(1)).collect::<Vec<_>>(), node)
}

fn total(site: &Site, b: &Builder, terms: &str) -> String {
    reduce_as(site.node, b, "ReduceSum", terms)
}

/// Applies a function of floats to the first input, which may hold integers.
fn in_floats(site: &Site, b: &Builder, function: impl Fn(&str) -> String) -> Result<Vec<String>> {
    let (x, dtype) = (site.name(0), site.input(0).dtype);
    Ok(vec![if dtype.is_float() { function(x) } else { b.cast(&function(&b.cast(x, DType::Float32)), dtype) }])
}

/// The square root of a sum of squares. As in PyTorch, a zero vector passes nothing, where Sqrt would pass NaN.
pub fn root_of_squares(b: &Builder, sum: &str) -> String {
    let (zero, one) = (b.float(0.0), b.float(1.0));
    let is_zero = b.op("Equal", &[sum, &zero]);
    b.op("Where", &[&is_zero, &zero, &b.op("Sqrt", &[&b.op("Where", &[&is_zero, &one, sum])])])
}

/// Any shift near the maximum keeps Exp in range. Rounding it spares the gradient a path that would cancel.
fn log_sum_exp(site: &Site, b: &Builder, x: &str) -> String {
    let peak = b.op("Floor", &[&reduce_as(&site.node.clone().with("keepdims", 1), b, "ReduceMax", x)]);
    let shift = b.only_where(&b.op("Less", &[&b.op("Abs", &[&peak]), &b.float(f32::INFINITY)]), &peak);
    let logarithm = b.op("Log", &[&total(site, b, &b.op("Exp", &[&b.sub(x, &shift)]))]);
    b.add(&logarithm, &b.reshape(&shift, &b.shape(&logarithm)))
}

/// The axes of `shape` that a sum down to `target` removes.
pub fn summed_axes(shape: &[usize], target: &[usize]) -> Vec<usize> {
    let added = shape.len() - target.len();
    (0..shape.len()).filter(|&axis| axis < added || target[axis - added] == 1).collect()
}
