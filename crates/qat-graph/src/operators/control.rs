//! If, which a pass replaces by one of its branches, and the guard that this can leave behind.

use anyhow::{Result, bail, ensure};
use qat_expr::DType;

use super::Declared::{Int, Subgraph};
use super::{MANY, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("If", 1..=1, |_| {
        bail!("its condition must follow from constants and shapes")
    })
    .outputs(MANY)
    .attributes(&[Subgraph("then_branch"), Subgraph("else_branch")]),
    // Inputs: the result of a branch, and the condition, which must equal `value`.
    Operator::new("qat.Assume", 2..=2, infer_assume)
        .attributes(&[Int("value")])
        .role(Role::Reshape)
        .evaluate(|ctx, _, _| ctx.value(0).cloned())
        .gradient_of(&[0], |g, _| Ok(g.dy()))
        .body(assume_body),
];

fn infer_assume(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    if let Ok(condition) = ctx.value(1) {
        let assumed = ctx.node.flag("value");
        ensure!(
            condition.to_i64().iter().all(|&on| (on != 0) == assumed),
            "at this input shape the model takes another branch of an If than at others; \
             avoid that shape"
        );
    }
    Ok(vec![ctx.input(0).like()])
}

/// Indexes an axis of size 1 with 0 if the assumption holds, and otherwise with 1, which fails in
/// any engine.
fn assume_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [result, condition] = node.first_inputs();
    let actual = b.reshape(&b.cast(condition, DType::Int64), &b.ints(&[]));
    let assumed = b.int(node.flag("value").into());
    let mismatch = b.op("Abs", &[&b.sub(&actual, &assumed)]);
    Ok(vec![b.gather(&b.unsqueeze(result, &[0]), &mismatch, 0)])
}
