//! Running products, and running logarithms of sums of exponentials.

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::{Choice, Int};
use super::broadcast::same_numbers;
use super::cumulative::{running, summed_axis};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// Applies a `reduction` to each prefix along an `axis`, which counts from the end.
const ACCUMULATE: &str = "qat.Accumulate";
const PRODUCT: &str = "ReduceProd";
const LOG_SUM_EXP: &str = "ReduceLogSumExp";

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("CumProd", 2..=2, |ctx, b| {
        Ok(vec![accumulate(ctx, b, PRODUCT, summed_axis(ctx)?)])
    })
    .attributes(&[Int("exclusive"), Int("reverse")]),
    Operator::composite("LogCumSumExp", 1..=1, |ctx, b| {
        ctx.float_input(0)?;
        Ok(vec![accumulate(ctx, b, LOG_SUM_EXP, ctx.axis(0)?)])
    })
    .attributes(&[Int("axis")]),
    Operator::new(ACCUMULATE, 1..=1, |ctx| {
        ensure!(ctx.node.int("axis") < Some(0), "its axis must be negative");
        ctx.axis(-1)?;
        same_numbers(ctx)
    })
    .attributes(&[
        Int("axis"),
        Int("exclusive"),
        Choice("reduction", &[PRODUCT, LOG_SUM_EXP]),
        Int("reverse"),
    ])
    .evaluate(evaluate)
    .gradient(|g, _| {
        Ok(if is_product(g.ctx.node) {
            product_gradient(g)
        } else {
            log_gradient(g)
        })
    })
    .body(body),
];

fn is_product(node: &Node) -> bool {
    node.text("reduction") != Some(LOG_SUM_EXP)
}

fn accumulate(ctx: &InferenceContext, b: &Builder, reduction: &str, axis: usize) -> String {
    let from_end = axis as i64 - ctx.input(0).rank() as i64;
    let like = ctx
        .node
        .clone()
        .with("axis", from_end)
        .with("reduction", reduction);
    b.op_like(ACCUMULATE, &[ctx.name(0)], &like)
}

fn evaluate(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let axis = ctx.axis(-1)?;
    if !dtype.is_float() {
        let products = running(ctx.node, shape, axis, &x.to_i64(), 1, i64::wrapping_mul);
        return Ok(Tensor::from_integers(dtype, shape, products));
    }
    let values = if is_product(ctx.node) {
        running(ctx.node, shape, axis, &x.to_f64(), 1.0, |a, b| a * b)
    } else {
        running(
            ctx.node,
            shape,
            axis,
            &x.to_f64(),
            f64::NEG_INFINITY,
            |a, b| {
                // Two equal infinities have no difference.
                let gap = if a == b { 0.0 } else { (a - b).abs() };
                a.max(b) + (-gap).exp().ln_1p()
            },
        )
    };
    Ok(Tensor::from_reals(dtype, shape, values))
}

/// Divides each product by the factor. A zero cannot be divided out, so the first is replaced by 1.
/// Later ones have no slope.
fn product_gradient(g: &Backward) -> String {
    let node = g.ctx.node;
    let axis = g.int(node.int("axis").unwrap_or(-1));
    let sums = |x: &str, reverse: bool, exclusive: bool| {
        let attributes = [("reverse", reverse.into()), ("exclusive", exclusive.into())];
        g.op_with("CumSum", &[x, &axis], &attributes)
    };
    let reverse = node.flag("reverse");
    let back = |products: &str| sums(&g.mul(&g.dy(), products), !reverse, node.flag("exclusive"));
    let one = g.float(1.0);
    let is_zero = g.op("Equal", &[g.x(0), &g.float(0.0)]);
    let zeros_so_far = sums(&g.cast(&is_zero, DType::Float32), reverse, false);
    let is_first = g.op("And", &[&is_zero, &g.op("Equal", &[&zeros_so_far, &one])]);
    let without_first = g.redo(node, &g.op("Where", &[&is_first, &one, g.x(0)]));
    let divided = g.div(&back(g.y()), &g.op("Where", &[&is_zero, &one, g.x(0)]));
    g.op("Where", &[&is_first, &back(&without_first), &divided])
}

/// Sums `dy * exp(x - y)` over the later positions. It does so in logarithms, for each sign of `dy`.
fn log_gradient(g: &Backward) -> String {
    let reversed = g
        .ctx
        .node
        .clone()
        .with("reverse", !g.ctx.node.flag("reverse"));
    let part = |dy: &str| {
        let logarithms = g.sub(&g.op("Log", &[&g.op("Relu", &[dy])]), g.y());
        g.op("Exp", &[&g.add(g.x(0), &g.redo(&reversed, &logarithms))])
    };
    g.sub(&part(&g.dy()), &part(&g.op("Neg", &[&g.dy()])))
}

/// Repeats the axis for each of its positions, masks what lies outside each prefix, and reduces.
fn body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let x = &node.inputs[0];
    let axis = node.int("axis").unwrap_or(-1).clamp(-64, -1);
    let positions = b.range(&b.dim(x, axis));
    let own = b.unsqueeze(&positions, &(1..-axis).collect::<Vec<_>>());
    let comparison = match (node.flag("reverse"), node.flag("exclusive")) {
        (false, false) => "LessOrEqual",
        (false, true) => "Less",
        (true, false) => "GreaterOrEqual",
        (true, true) => "Greater",
    };
    let counts = b.op(comparison, &[&own, &b.unsqueeze(&own, &[1])]);
    let masked = |neutral: f32| {
        let neutral = b.op("CastLike", &[&b.float(neutral), x]);
        b.op("Where", &[&counts, &b.unsqueeze(x, &[axis - 1]), &neutral])
    };
    if is_product(node) {
        return Ok(vec![b.reduce(PRODUCT, &masked(1.0), &[axis], false)]);
    }
    // onnxruntime's own ReduceLogSumExp underflows beside an infinity.
    let terms = masked(f32::NEG_INFINITY);
    let peak = b.reduce("ReduceMax", &terms, &[axis], false);
    let shift = b.op("Clip", &[&peak, &b.float(f32::MIN), &b.float(f32::MAX)]);
    let exponentials = b.op("Exp", &[&b.sub(&terms, &b.unsqueeze(&shift, &[axis]))]);
    let sums = b.reduce("ReduceSum", &exponentials, &[axis], false);
    Ok(vec![b.add(&b.op("Log", &[&sums]), &shift)])
}
