//! Gelu, exact and with tanh, and ONNX Runtime's fused forms of it.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::Result;

use super::Declared::{self, Choice};
use super::broadcast::{agree, check_fits, common_type};
use super::math::unary;
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::graph::{Builder, Node};

/// The linear coefficient of Gelu's approximation.
///
/// That is `x * sigmoid(x * (LINEAR + CUBIC * x * x))`, which equals the usual form with tanh.
pub const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
/// The cubic coefficient of Gelu's approximation: see [`LINEAR`].
pub const CUBIC: f32 = 0.044715 * LINEAR;

const ATTRIBUTES: &[Declared] = &[Choice("approximate", &["none", "tanh"])];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    unary("Gelu")
        .attributes(ATTRIBUTES)
        .gradient(|g, _| Ok(g.op_like("qat.GeluGrad", &[&g.dy(), g.x(0)], g.ctx.node))),
    // Inputs: dy and x.
    Operator::new("qat.GeluGrad", 2..=2, |ctx| {
        common_type(ctx.present())?;
        Ok(vec![ctx.float_input(0)?.with_shape(agree(
            &ctx.input(0).shape,
            &ctx.input(1).shape,
        )?)])
    })
    .attributes(ATTRIBUTES)
    .role(Role::Elementwise)
    .body(|node, b| {
        let slope = if is_approximate(node) {
            approximate_slope
        } else {
            exact_slope
        };
        Ok(vec![b.mul(&node.inputs[0], &slope(b, &node.inputs[1]))])
    }),
    Operator::composite("com.microsoft.Gelu", 1..=1, |ctx, b| biased(ctx, b, "none"))
        .role(Role::Elementwise),
    Operator::composite("com.microsoft.BiasGelu", 2..=2, |ctx, b| {
        biased(ctx, b, "none")
    })
    .role(Role::Elementwise)
    .parameters(&[1]),
    Operator::composite("com.microsoft.FastGelu", 1..=2, |ctx, b| {
        biased(ctx, b, "tanh")
    })
    .role(Role::Elementwise)
    .parameters(&[1]),
];

/// Whether a Gelu or GeluGrad node uses the approximation with tanh.
pub fn is_approximate(node: &Node) -> bool {
    node.text("approximate") == Some("tanh")
}

/// Writes Gelu of the first input, plus the second if there is one.
fn biased(ctx: &InferenceContext, b: &Builder, approximate: &str) -> Result<Vec<String>> {
    check_fits(ctx, &[1], &ctx.input(0).shape)?;
    let x = b.add_bias(ctx.name(0), ctx.node.input(1));
    Ok(vec![b.op_with(
        "Gelu",
        &[&x],
        &[("approximate", approximate.into())],
    )])
}

/// Writes `Φ(x) + x φ(x)`, with the distribution and the density of the standard normal.
fn exact_slope(b: &Builder, x: &str) -> String {
    let erf = b.op("Erf", &[&b.scaled(x, FRAC_1_SQRT_2)]);
    let distribution = b.scaled(&b.add(&erf, &b.float(1.0)), 0.5);
    let bell = b.op("Exp", &[&b.scaled(&b.mul(x, x), -0.5)]);
    let density = b.scaled(&bell, 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    b.add(&distribution, &b.mul(x, &density))
}

/// Writes the derivative of the approximation that [`LINEAR`] describes.
fn approximate_slope(b: &Builder, x: &str) -> String {
    let polynomial = |cubic| b.mul(x, &b.add(&b.scaled(&b.mul(x, x), cubic), &b.float(LINEAR)));
    let gate = b.op("Sigmoid", &[&polynomial(CUBIC)]);
    let gate_slope = b.mul(&gate, &b.sub(&b.float(1.0), &gate));
    b.add(&gate, &b.mul(&gate_slope, &polynomial(3.0 * CUBIC)))
}
