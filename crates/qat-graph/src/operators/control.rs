//! If, which a pass replaces by one of its branches, and the guard that this can leave behind.

use anyhow::{bail, ensure};

use super::Declared::{Int, Subgraph};
use super::{MANY, Operator, Role};

pub const OPERATORS: &[Operator] = &[
    Operator::new("If", 1..=1, |_| bail!("its condition must follow from constants and shapes"))
        .outputs(MANY)
        .attributes(&[Subgraph("then_branch"), Subgraph("else_branch")]),
    // Inputs: the result of a branch, and the condition, which must equal `value`.
    Operator::new("qat.Assume", 2..=2, |site| {
        let holds = site
            .value(1)
            .ok()
            .is_none_or(|value| value.to_i64().iter().all(|&on| (on != 0) == site.node.flag("value")));
        ensure!(holds, "at this input shape the model takes another branch of an If than at others; avoid that shape");
        Ok(vec![site.input(0).like()])
    })
    .attributes(&[Int("value")])
    .role(Role::Reshape)
    .evaluate(|site, _, _| site.value(0).cloned())
    .gradient_of(&[0], |g, _| Ok(g.dy()))
    // Indexing a one-element tensor with 1 fails in any engine.
    .body(|node, b| {
        let actual = b.reshape(&b.cast(&node.inputs[1], crate::DType::Int64), &b.ints(&[]));
        let mismatch = b.op("Abs", &[&b.sub(&actual, &b.int(node.flag("value").into()))]);
        Ok(vec![b.gather(&b.unsqueeze(&node.inputs[0], &[0]), &mismatch, 0)])
    }),
];
