//! Changes of element type.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;

use super::Declared::{self, Int, Text};
use super::{Operator, Role};
use crate::context::Site;
use crate::fact::Fact;

/// The attributes of both operators. `round_mode` concerns only float8e8m0, which is not supported.
const ATTRIBUTES: &[Declared] = &[Int("to"), Int("saturate"), Text("round_mode")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Cast", 1..=1, infer_cast)
        .attributes(ATTRIBUTES)
        .role(Role::Elementwise)
        .evaluate(|site, dtype, _| Ok(site.value(0)?.cast(dtype)))
        // Gradients are float32 whatever the forward types are.
        .gradient(|g, _| Ok(g.dy())),
    Operator::composite("CastLike", 2..=2, |site, b| {
        let cast = site.node.clone().with("to", site.input(1).dtype.to_onnx());
        Ok(vec![b.op_like("Cast", &[site.name(0)], &cast)])
    })
    .attributes(ATTRIBUTES)
    .settings(&[1]),
];

fn infer_cast(site: &Site) -> Result<Vec<Fact>> {
    let to = DType::from_onnx(site.node.int("to").context("it lacks the attribute 'to'")?);
    ensure!(!matches!(to, DType::Other(_)), "casting to {to} is not supported");
    let saturates = site.node.int("saturate") != Some(0);
    ensure!(saturates || to.mini_float().is_none(), "casting to {to} with saturate = 0 is not supported");
    Ok(vec![site.input(0).with_dtype(to)])
}
