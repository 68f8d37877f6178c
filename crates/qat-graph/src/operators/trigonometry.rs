//! The tangent, the hyperbolic functions, the inverses, and the logarithm and exponential near 1.

use anyhow::Result;

use super::math::{times, unary};
use super::{Backward, Operator, Role};
use crate::graph::Builder;

/// How near to 0 a series takes over from a formula that would cancel.
const SERIES_REACH: f32 = 0.125;
/// The terms of such a series that a float32 can show.
const SERIES_TERMS: i32 = 8;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    unary("Tan").gradient(|g, _| times(g, &g.add(&g.mul(g.y(), g.y()), &g.float(1.0)))),
    unary("Sinh").gradient(|g, _| times(g, &g.op("Cosh", &[g.x(0)]))),
    unary("Cosh").gradient(|g, _| times(g, &g.op("Sinh", &[g.x(0)]))),
    unary("Asin").gradient(|g, _| over_root(g, &quadratic(g, -1.0, 1.0))),
    unary("Acos").gradient(|g, _| Ok(g.op("Neg", &[&over_root(g, &quadratic(g, -1.0, 1.0))?]))),
    unary("Atan").gradient(|g, _| Ok(g.div(&g.dy(), &quadratic(g, 1.0, 1.0)))),
    unary("Asinh").gradient(|g, _| over_root(g, &quadratic(g, 1.0, 1.0))),
    unary("Acosh").gradient(|g, _| over_root(g, &quadratic(g, 1.0, -1.0))),
    unary("Atanh").gradient(|g, _| Ok(over(g, &quadratic(g, -1.0, 1.0)))),
    Operator::composite("Log1p", 1..=1, |ctx, b| {
        let x = ctx.name(0);
        let far = b.op("Log", &[&b.add(x, &b.float(1.0))]);
        Ok(vec![near_zero(b, x, &far, |power| {
            -(-1.0_f32).powi(power) / power as f32
        })])
    })
    .role(Role::Elementwise),
    Operator::composite("Expm1", 1..=1, |ctx, b| {
        let x = ctx.name(0);
        let far = b.sub(&b.op("Exp", &[x]), &b.float(1.0));
        Ok(vec![near_zero(b, x, &far, |power| {
            1.0 / (1..=power).product::<i32>() as f32
        })])
    })
    .role(Role::Elementwise),
];

/// Writes `factor * x² + constant`.
fn quadratic(g: &Backward, factor: f32, constant: f32) -> String {
    g.add(
        &g.scaled(&g.mul(g.x(0), g.x(0)), factor),
        &g.float(constant),
    )
}

/// Divides `dy`. Nothing passes where the divisor is 0: a Clip or a quantizer often leaves an input
/// exactly at the end of the function's domain.
fn over(g: &Backward, divisor: &str) -> String {
    let is_inside = g.op("Greater", &[divisor, &g.float(0.0)]);
    g.only_where(&is_inside, &g.div(&g.dy(), divisor))
}

fn over_root(g: &Backward, square: &str) -> Result<String> {
    Ok(over(g, &g.op("Sqrt", &[square])))
}

/// Writes the power series with these coefficients where `x` is small, and `far` elsewhere.
fn near_zero(b: &Builder, x: &str, far: &str, coefficient: fn(i32) -> f32) -> String {
    let is_near = b.op("Less", &[&b.op("Abs", &[x]), &b.float(SERIES_REACH)]);
    // An overflow in the branch that is not taken would still make the gradient NaN.
    let small = b.only_where(&is_near, x);
    let last = b.scaled(&small, coefficient(SERIES_TERMS));
    let series = (1..SERIES_TERMS).rev().fold(last, |sum, power| {
        b.mul(&b.add(&sum, &b.float(coefficient(power))), &small)
    });
    b.op("Where", &[&is_near, &series, far])
}
