//! Functions of one number.

use anyhow::Result;

use super::broadcast::{map_reals, same_float, same_numbers};
use super::{Backward, Operator, Role};

/// Defines an elementwise operator on one float tensor.
pub const fn unary(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, same_float).role(Role::Elementwise)
}

/// Defines an elementwise operator on one tensor of floats or integers.
const fn signed(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, same_numbers).role(Role::Elementwise)
}

/// Multiplies `dy` by this slope, which is the chain rule for an elementwise function.
pub fn times(g: &Backward, slope: &str) -> Result<String> {
    Ok(g.mul(&g.dy(), slope))
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    signed("Neg")
        .evaluate(|ctx, _, _| map_reals(ctx, |x| -x))
        .gradient(|g, _| Ok(g.op("Neg", &[&g.dy()]))),
    signed("Abs")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::abs))
        .gradient(|g, _| times(g, &g.op("Sign", &[g.x(0)]))),
    signed("Sign")
        .evaluate(|ctx, _, _| map_reals(ctx, |x| if x == 0.0 { 0.0 } else { x.signum() }))
        .zero_gradient(),
    unary("Floor")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::floor))
        .zero_gradient(),
    unary("Ceil")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::ceil))
        .zero_gradient(),
    unary("Round")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::round_ties_even))
        .zero_gradient(),
    unary("Sqrt")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::sqrt))
        .gradient(|g, _| Ok(g.zero_at_pole(&g.div(&g.dy(), &g.scaled(g.y(), 2.0)), 0))),
    unary("Reciprocal")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::recip))
        .gradient(|g, _| times(g, &g.zero_at_pole(&g.op("Neg", &[&g.mul(g.y(), g.y())]), 0))),
    unary("Exp")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::exp))
        .gradient(|g, _| times(g, g.y())),
    unary("Log")
        .evaluate(|ctx, _, _| map_reals(ctx, f64::ln))
        .gradient(|g, _| Ok(g.zero_at_pole(&g.div(&g.dy(), g.x(0)), 0))),
    unary("Sin").gradient(|g, _| times(g, &g.op("Cos", &[g.x(0)]))),
    unary("Cos").gradient(|g, _| times(g, &g.op("Neg", &[&g.op("Sin", &[g.x(0)])]))),
    unary("Erf").gradient(|g, _| {
        let bell = g.op("Exp", &[&g.op("Neg", &[&g.mul(g.x(0), g.x(0))])]);
        times(g, &g.scaled(&bell, std::f32::consts::FRAC_2_SQRT_PI))
    }),
];
