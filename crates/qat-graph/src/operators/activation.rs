//! Activation functions. Quantized values land exactly on kinks, so each rule says what happens
//! there.

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::{Float, Int};
use super::broadcast::{common_type, same_numbers};
use super::math::{times, unary};
use super::{Backward, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// Defines an activation of one input as a composition of other operators.
const fn composite(kind: &'static str, expand: super::definition::Expand) -> Operator {
    Operator::composite(kind, 1..=1, expand).role(Role::Elementwise)
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    // Reading the output lets the input be overwritten. Nothing passes at 0.
    Operator::new("Relu", 1..=1, same_numbers)
        .role(Role::Elementwise)
        .gradient(|g, _| Ok(g.only_where(&is_positive(g, g.y()), &g.dy()))),
    Operator::new("Clip", 1..=3, infer_clip)
        .role(Role::Elementwise)
        .evaluate(evaluate_clip)
        .gradient_of(&[0], |g, _| Ok(clip_gradient(g))),
    unary("Sigmoid").gradient(|g, _| times(g, &g.mul(g.y(), &g.sub(&g.float(1.0), g.y())))),
    unary("Tanh").gradient(|g, _| times(g, &g.sub(&g.float(1.0), &g.mul(g.y(), g.y())))),
    unary("Softplus").gradient(|g, _| times(g, &g.op("Sigmoid", &[g.x(0)]))),
    composite("LeakyRelu", |ctx, b| {
        Ok(vec![leaky(ctx, b, &b.float(alpha(ctx, 0.01)))])
    })
    .attributes(&[Float("alpha")]),
    Operator::composite("PRelu", 2..=2, |ctx, b| {
        Ok(vec![leaky(ctx, b, ctx.name(1))])
    })
    .role(Role::Elementwise)
    .parameters(&[1]),
    composite("HardSigmoid", expand_hard_sigmoid).attributes(&[Float("alpha"), Float("beta")]),
    // Not a composite: PyTorch takes the outer slopes at ±3, where Clip would take the inner one.
    unary("HardSwish").gradient(|g, _| times(g, &hard_swish_slope(g, g.x(0)))),
    composite("Elu", |ctx, b| {
        Ok(vec![exponential(ctx, b, alpha(ctx, 1.0), 1.0)])
    })
    .attributes(&[Float("alpha")]),
    composite("Selu", |ctx, b| {
        let gamma = ctx.node.float("gamma").unwrap_or(1.050_701);
        let elu = exponential(ctx, b, alpha(ctx, 1.673_263_2), 1.0);
        Ok(vec![b.scaled(&elu, gamma)])
    })
    .attributes(&[Float("alpha"), Float("gamma")]),
    composite("Celu", |ctx, b| {
        let alpha = alpha(ctx, 1.0);
        ensure!(alpha != 0.0, "alpha = 0 is not valid");
        Ok(vec![exponential(ctx, b, alpha, alpha.recip())])
    })
    .attributes(&[Float("alpha")]),
    composite("Mish", |ctx, b| {
        let x = ctx.name(0);
        let gate = b.op("Tanh", &[&b.op("Softplus", &[x])]);
        Ok(vec![b.mul(x, &gate)])
    }),
    composite("Softsign", |ctx, b| Ok(vec![softsign(b, ctx.name(0))])),
    composite("Swish", |ctx, b| Ok(vec![swish(ctx, b, alpha(ctx, 1.0))]))
        .attributes(&[Float("alpha")]),
    composite("com.microsoft.QuickGelu", |ctx, b| {
        Ok(vec![swish(ctx, b, alpha(ctx, 1.702))])
    })
    .attributes(&[Float("alpha")]),
    // Nothing passes at the threshold.
    composite("ThresholdedRelu", |ctx, b| {
        let x = ctx.name(0);
        let is_above = b.op("Greater", &[x, &b.float(alpha(ctx, 1.0))]);
        Ok(vec![b.only_where(&is_above, x)])
    })
    .attributes(&[Float("alpha")]),
    composite("Shrink", expand_shrink).attributes(&[Float("bias"), Float("lambd")]),
    Operator::composite("Dropout", 1..=3, expand_dropout)
        .outputs(2)
        .attributes(&[Int("seed")])
        .role(Role::Reshape)
        .settings(&[1, 2]),
];

/// Reads the attribute `alpha`.
fn alpha(ctx: &InferenceContext, default: f32) -> f32 {
    ctx.node.float("alpha").unwrap_or(default)
}

fn is_positive(b: &Builder, x: &str) -> String {
    b.op("Greater", &[x, &b.float(0.0)])
}

/// Writes `x` above 0, and `slope * x` elsewhere. At 0, the gradient is `slope`.
fn leaky(ctx: &InferenceContext, b: &Builder, slope: &str) -> String {
    let x = ctx.name(0);
    b.op("Where", &[&is_positive(b, x), x, &b.mul(x, slope)])
}

/// Writes `x` above 0, and `alpha * (exp(rate * x) - 1)` elsewhere. At 0, the gradient is that of
/// the curve.
fn exponential(ctx: &InferenceContext, b: &Builder, alpha: f32, rate: f32) -> String {
    let x = ctx.name(0);
    let above = is_positive(b, x);
    // An overflow in the branch that is not taken would still make the gradient NaN.
    let below = b.op("Where", &[&above, &b.float(0.0), x]);
    let curve = b.sub(&b.op("Exp", &[&b.scaled(&below, rate)]), &b.float(1.0));
    b.op("Where", &[&above, x, &b.scaled(&curve, alpha)])
}

/// Writes `x * sigmoid(alpha * x)`.
fn swish(ctx: &InferenceContext, b: &Builder, alpha: f32) -> String {
    b.mul(
        ctx.name(0),
        &b.op("Sigmoid", &[&b.scaled(ctx.name(0), alpha)]),
    )
}

/// Writes `x / (|x| + 1)`.
pub fn softsign(b: &Builder, x: &str) -> String {
    b.div(x, &b.add(&b.op("Abs", &[x]), &b.float(1.0)))
}

fn expand_hard_sigmoid(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let alpha = alpha(ctx, 0.2);
    let beta = ctx.node.float("beta").unwrap_or(0.5);
    let line = b.add(&b.scaled(ctx.name(0), alpha), &b.float(beta));
    Ok(vec![b.op("Clip", &[&line, &b.float(0.0), &b.float(1.0)])])
}

/// Writes 0 between `-lambd` and `lambd`, and moves the rest toward it by `bias`.
fn expand_shrink(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = b.cast(ctx.name(0), DType::Float32);
    let limit = ctx.node.float("lambd").unwrap_or(0.5);
    let bias = b.float(ctx.node.float("bias").unwrap_or(0.0));
    let upper = b.only_where(&b.op("Greater", &[&x, &b.float(limit)]), &b.sub(&x, &bias));
    let is_below = b.op("Less", &[&x, &b.float(-limit)]);
    let y = b.op("Where", &[&is_below, &b.add(&x, &bias), &upper]);
    Ok(vec![b.cast(&y, ctx.input(0).dtype)])
}

/// Writes 0 up to -3, then `x / 3 + 0.5`, and 1 from 3 on.
fn hard_swish_slope(b: &Builder, x: &str) -> String {
    let inner_slope = b.add(&b.div(x, &b.float(3.0)), &b.float(0.5));
    let is_above_low = b.op("Greater", &[x, &b.float(-3.0)]);
    let slope_below_high = b.only_where(&is_above_low, &inner_slope);
    let is_below_high = b.op("Less", &[x, &b.float(3.0)]);
    b.op("Where", &[&is_below_high, &slope_below_high, &b.float(1.0)])
}

/// Passes the input on, with a mask that keeps everything: the model trains as it is deployed.
fn expand_dropout(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let is_training = ctx
        .ints(2)?
        .is_some_and(|mode| mode.iter().any(|&on| on != 0));
    let drops_nothing = ctx.value(1).is_ok_and(|ratio| *ratio.to_f32() == [0.0]);
    ensure!(
        !is_training || drops_nothing,
        "training_mode is on; export the model for inference"
    );
    let x = ctx.name(0);
    let mask = b.filled(
        &b.shape(x),
        Tensor::from_integers(DType::Bool, &[1], vec![1]),
    );
    Ok(vec![x.into(), mask])
}

fn infer_clip(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    common_type(ctx.present())?;
    ensure!(
        ctx.present().skip(1).all(|bound| bound.count() == Some(1)),
        "its bounds must be single numbers"
    );
    Ok(vec![ctx.input(0).like()])
}

fn evaluate_clip(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let bound = |index, default| ctx.value(index).map_or(default, |value| value.to_f64()[0]);
    let min = bound(1, f64::NEG_INFINITY);
    let max = bound(2, f64::INFINITY);
    let clip = |x: f64| if x.is_nan() { x } else { x.max(min).min(max) };
    Ok(Tensor::from_reals(
        dtype,
        shape,
        ctx.value(0)?.to_f64().into_iter().map(clip),
    ))
}

/// Passes the gradient wherever the value passed, the bounds included.
fn clip_gradient(g: &Backward) -> String {
    g.only_where(&g.op("Equal", &[g.x(0), g.y()]), &g.dy())
}
