//! Changes of element type.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;

use super::Declared::{self, Int, Text};
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;

/// The attributes of both operators. `round_mode` concerns only float8e8m0, which is not supported.
const ATTRIBUTES: &[Declared] = &[Int("to"), Int("saturate"), Text("round_mode")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Cast", 1..=1, infer_cast)
        .attributes(ATTRIBUTES)
        .role(Role::Elementwise)
        .evaluate(|ctx, dtype, _| Ok(ctx.value(0)?.cast(dtype)))
        // Gradients are float32 whatever the forward types are.
        .gradient(|g, _| Ok(g.dy())),
    Operator::composite("CastLike", 2..=2, |ctx, b| {
        let cast = ctx.node.clone().with("to", ctx.input(1).dtype.to_onnx());
        Ok(vec![b.op_like("Cast", &[ctx.name(0)], &cast)])
    })
    .attributes(ATTRIBUTES)
    .settings(&[1]),
];

fn infer_cast(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let to = DType::from_onnx(ctx.node.int("to").context("it lacks the attribute 'to'")?);
    ensure!(
        !matches!(to, DType::Other(_)),
        "casting to {to} is not supported"
    );
    let saturates = ctx.node.int("saturate") != Some(0);
    ensure!(
        saturates || to.mini_float().is_none(),
        "casting to {to} with saturate = 0 is not supported"
    );
    Ok(vec![ctx.input(0).with_dtype(to)])
}
