//! Softmax and LogSoftmax.

use anyhow::Result;

use super::Declared::Int;
use super::{Backward, Operator};

/// Defines an operator that works along one axis of a float tensor, and keeps its shape.
const fn along_axis(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, |ctx| {
        ctx.axis(-1)?;
        Ok(vec![ctx.float_input(0)?.like()])
    })
    .attributes(&[Int("axis")])
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    along_axis("Softmax").gradient(softmax_gradient),
    along_axis("LogSoftmax").gradient(log_softmax_gradient),
];

/// Writes `y * (dy - sum(dy * y))`.
fn softmax_gradient(g: &Backward, _: usize) -> Result<String> {
    let dy = g.dy();
    let weighted_sum = total(g, &g.mul(&dy, g.y()))?;
    Ok(g.mul(g.y(), &g.sub(&dy, &weighted_sum)))
}

/// Writes `dy - exp(y) * sum(dy)`.
fn log_softmax_gradient(g: &Backward, _: usize) -> Result<String> {
    let dy = g.dy();
    let probabilities = g.op("Exp", &[g.y()]);
    Ok(g.sub(&dy, &g.mul(&probabilities, &total(g, &dy)?)))
}

/// Sums `value` along the node's axis, and keeps its rank.
fn total(g: &Backward, value: &str) -> Result<String> {
    Ok(g.reduce("ReduceSum", value, &[g.ctx.axis(-1)? as i64], true))
}
