//! Changes of element type.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;

use super::Declared::{self, Int, Text};
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// The attributes of both operators. `round_mode` concerns only float8e8m0, which is not supported.
const ATTRIBUTES: &[Declared] = &[Int("to"), Int("saturate"), Text("round_mode")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Cast", 1..=1, infer_cast)
        .attributes(ATTRIBUTES)
        .role(Role::Elementwise)
        .expand_when(|node| overflow_limit(node).is_some(), expand_overflowing)
        .evaluate(|ctx, dtype, _| {
            let x = ctx.value(0)?;
            let Some(limit) = overflow_limit(ctx.node) else {
                return Ok(x.cast(dtype));
            };
            let checked = |x: f64| if x.abs() > limit.into() { f64::NAN } else { x };
            Ok(Tensor::from_reals(
                dtype,
                x.shape(),
                x.to_f64().into_iter().map(checked),
            ))
        })
        // Gradients are float32 whatever the forward types are.
        .gradient(|g, _| Ok(g.dy())),
    Operator::composite("CastLike", 2..=2, |ctx, b| {
        let cast = ctx.node.clone().with("to", ctx.input(1).dtype.to_onnx());
        Ok(vec![b.op_like("Cast", &[ctx.name(0)], &cast)])
    })
    .attributes(ATTRIBUTES)
    .settings(&[1]),
];

/// Returns the greatest magnitude that does not become NaN, for a cast to float8 that does not
/// saturate.
fn overflow_limit(node: &Node) -> Option<f32> {
    let to = DType::from_onnx(node.int("to")?);
    let format = to
        .mini_float()
        .filter(|_| node.int("saturate") == Some(0))?;
    let step = 2f32.powi(format.max().log2() as i32 - format.mantissa_bits);
    let tie = format.max() + step / 2.0;
    // A tie goes to the even neighbour.
    Some(if (format.max() / step) % 2.0 == 0.0 {
        tie
    } else {
        tie.next_down()
    })
}

fn expand_overflowing(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let to = infer_cast(ctx)?[0].dtype;
    let x = b.cast(ctx.name(0), DType::Float32);
    let limit = b.float(overflow_limit(ctx.node).unwrap_or(f32::INFINITY));
    let overflows = b.op("Greater", &[&b.op("Abs", &[&x]), &limit]);
    Ok(vec![b.cast(
        &b.op("Where", &[&overflows, &b.float(f32::NAN), &x]),
        to,
    )])
}

fn infer_cast(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let to = DType::from_onnx(ctx.node.int("to").context("it lacks the attribute 'to'")?);
    ensure!(
        !matches!(to, DType::Other(_)),
        "casting to {to} is not supported"
    );
    let saturates = ctx.node.int("saturate") != Some(0);
    ensure!(
        saturates || to != DType::Float8E5M2,
        "casting to {to} with saturate = 0 is not supported"
    );
    Ok(vec![ctx.input(0).with_dtype(to)])
}
