//! `qat.Rotate`, the rotary embedding of packed heads in one pass. Its gradient is the opposite
//! rotation, so it keeps nothing but the angles.

use anyhow::{Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::RotationSpec;

use super::Declared::Int;
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::agree;
use super::heads::{merge_heads, split_heads, split_shape};
use super::rotary::{Rotation, check_width};
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// The operator. Its inputs are the heads as `[batch, positions, hidden]`, and the cosines and the
/// sines as `[batch, positions, pairs]`. Those pairs are the first features of each head.
pub const ROTATE: &str = "qat.Rotate";

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::new(ROTATE, 3..=3, infer)
    .attributes(&[Int("heads"), Int("turned_heads"), Int("interleaved")])
    .settings(&[1, 2])
    .gradient_of(&[0], |g, _| {
        let opposite = g.op("Neg", &[g.x(2)]);
        Ok(g.op_like(ROTATE, &[&g.dy(), g.x(1), &opposite], g.ctx.node))
    })
    .body(body)
    .optional_kernel()];

/// Reads the operator's attributes.
pub fn spec(node: &Node) -> Result<RotationSpec> {
    let heads = positive_count(node, "heads")?;
    let turned_heads = positive_count(node, "turned_heads")?;
    ensure!(
        turned_heads <= heads,
        "it cannot turn {turned_heads} of {heads} heads"
    );
    Ok(RotationSpec {
        heads,
        turned_heads,
        interleaved: node.flag("interleaved"),
    })
}

/// Writes the operator.
pub(super) fn rotate(b: &Builder, spec: RotationSpec, inputs: [&str; 3]) -> String {
    let attributes = [
        ("heads", spec.heads.into()),
        ("turned_heads", spec.turned_heads.into()),
        ("interleaved", spec.interleaved.into()),
    ];
    b.op_with(ROTATE, &inputs, &attributes)
}

fn infer(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.float_input(0)?;
    let shape = split_shape(&x.shape, spec(ctx.node)?.heads)?;
    let angles = agree(&ctx.float_input(1)?.shape, &ctx.float_input(2)?.shape)?;
    if let Known(pairs) = agree(&angles, &[shape[0], shape[2], Unknown])?[2] {
        check_width(2 * pairs, shape[3])?;
    }
    Ok(vec![x.like()])
}

fn body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let spec = spec(node)?;
    let [x, cosines, sines] = node.first_inputs();
    let heads = split_heads(b, x, spec.heads);
    let [start, middle, end] = [0, spec.turned_heads, spec.heads].map(|at| b.indices([at]));
    let rotation = Rotation {
        cosines: b.unsqueeze(cosines, &[1]),
        sines: b.unsqueeze(sines, &[1]),
        interleaved: spec.interleaved,
        width: None,
    };
    let width = b.mul(&b.dim(cosines, 2), &b.int(2));
    let turned = rotation.apply_to_first(b, &slice_axis(b, &heads, 1, &start, &middle), &width);
    let others = slice_axis(b, &heads, 1, &middle, &end);
    Ok(vec![merge_heads(b, &b.concat(&[&turned, &others], 1))])
}
