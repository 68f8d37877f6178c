//! `qat.KlDivergence`, the distance between two models' logits over a vocabulary.
//!
//! As one operator it keeps only the logits, where a composition would keep several more tensors of
//! their size.

use anyhow::{Result, ensure};

use super::Declared::{self, Float};
use super::Operator;
use super::broadcast::agree;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// The operator. Its inputs are the student's logits and the teacher's, with their classes last.
/// It gives the student's divergence from the teacher in each row. The teacher takes no gradient.
pub const KL_DIVERGENCE: &str = "qat.KlDivergence";
/// The gradient of the student's logits. It also takes the gradient of each row's divergence.
pub const KL_DIVERGENCE_GRAD: &str = "qat.KlDivergenceGrad";

const ATTRIBUTES: &[Declared] = &[Float("temperature")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(KL_DIVERGENCE, 2..=2, |ctx| Ok(vec![terms(ctx)?]))
        .attributes(ATTRIBUTES)
        .gradient_of(&[0], |g, _| {
            Ok(g.op_like(KL_DIVERGENCE_GRAD, &[g.x(0), g.x(1), &g.dy()], g.ctx.node))
        })
        .body(|node, b| {
            let [student, teacher] = softened(node, b, "LogSoftmax");
            let terms = b.mul(&b.op("Exp", &[&teacher]), &b.sub(&teacher, &student));
            Ok(vec![b.reduce("ReduceSum", &terms, &[-1], false)])
        })
        .optional_kernel(),
    Operator::new(KL_DIVERGENCE_GRAD, 3..=3, |ctx| {
        agree(&terms(ctx)?.shape, &ctx.float_input(2)?.shape)?;
        Ok(vec![ctx.input(0).like()])
    })
    .attributes(ATTRIBUTES)
    .body(|node, b| {
        let [student, teacher] = softened(node, b, "Softmax");
        let dy = b.scaled(&b.unsqueeze(&node.inputs[2], &[-1]), sharpness(node));
        Ok(vec![b.mul(&b.sub(&student, &teacher), &dy)])
    })
    .optional_kernel(),
];

/// Returns what both models' logits are multiplied by: one over the temperature.
pub fn sharpness(node: &Node) -> f32 {
    node.float("temperature").unwrap_or(1.0).recip()
}

fn terms(ctx: &InferenceContext) -> Result<Fact> {
    let student = ctx.float_input(0)?;
    let mut shape = agree(&student.shape, &ctx.float_input(1)?.shape)?;
    ensure!(shape.pop().is_some(), "its logits have no classes");
    Ok(student.with_shape(shape))
}

/// Applies Softmax or LogSoftmax to both models' logits, at the node's temperature.
fn softened(node: &Node, b: &Builder, kind: &str) -> [String; 2] {
    [0, 1].map(|input| b.op(kind, &[&b.scaled(&node.inputs[input], sharpness(node))]))
}
