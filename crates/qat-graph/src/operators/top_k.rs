//! The largest or smallest elements along an axis.

use anyhow::{Result, ensure};
use qat_expr::DType;
use qat_expr::Dim::Known;

use super::Declared::{self, Int};
use super::Operator;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::tensor::Tensor;

const ATTRIBUTES: &[Declared] = &[Int("axis"), Int("largest"), Int("sorted")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    // `sorted = 0` allows any order, so the results are always sorted.
    Operator::composite("TopK", 2..=2, |ctx, b| {
        let x = ctx.name(0);
        let like = ctx.node.clone().with("sorted", 1);
        let indices = b.op_like("qat.TopKIndices", &[x, ctx.name(1)], &like);
        Ok(vec![
            b.op_with(
                "GatherElements",
                &[x, &indices],
                &[("axis", ctx.axis(-1)?.into())],
            ),
            indices,
        ])
    })
    .outputs(2)
    .attributes(ATTRIBUTES),
    // A CPU evaluates it, as burn's sort does not keep equal elements in their order.
    Operator::new("qat.TopKIndices", 2..=2, infer_indices)
        .sized_by(&[1])
        .attributes(ATTRIBUTES)
        .evaluate(evaluate_indices)
        .zero_gradient()
        .body(|node, b| {
            Ok(vec![
                b.multi(
                    "TopK",
                    &[&node.inputs[0], &node.inputs[1]],
                    &node.attributes,
                    2,
                )
                .remove(1),
            ])
        }),
];

fn infer_indices(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let mut indices = ctx.input(0).with_dtype(DType::Int64);
    let axis = ctx.axis(-1)?;
    ensure!(
        ctx.input(1).shape == [Known(1)],
        "its K must be a vector of one number"
    );
    let count = ctx.input(1).as_shape()?[0];
    if let (Known(count), Known(size)) = (count, indices.shape[axis]) {
        ensure!(
            count <= size,
            "it cannot take {count} elements from an axis of size {size}"
        );
    }
    indices.shape[axis] = count;
    Ok(vec![indices])
}

fn evaluate_indices(ctx: &InferenceContext, _: DType, shape: &[usize]) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let axis = ctx.axis(-1)?;
    let largest = ctx.node.int("largest") != Some(0);
    let keys = sort_keys(x);
    let size = x.shape()[axis];
    let count = shape[axis];
    let stride: usize = shape[axis + 1..].iter().product();
    let mut indices = vec![0; shape.iter().product()];
    for line in 0..indices.len() / count.max(1) {
        // Gives the position of an element of this line, in a tensor whose axis has this length.
        let place =
            |length: usize, at: usize| (line / stride * length + at) * stride + line % stride;
        // Inverting the bits reverses the order. Of equal elements, the lower index comes first.
        let ranked = |at| {
            let key = keys[place(size, at)];
            (if largest { !key } else { key }, at)
        };
        let mut order: Vec<(i64, usize)> = (0..size).map(ranked).collect();
        order.select_nth_unstable(count - 1);
        order[..count].sort_unstable();
        for (at, &(_, index)) in order[..count].iter().enumerate() {
            indices[place(count, at)] = index as i64;
        }
    }
    Ok(Tensor::from_i64(shape, indices))
}

/// Returns integers that order as the elements of a tensor do.
pub(super) fn sort_keys(x: &Tensor) -> Vec<i64> {
    if x.dtype().is_float() {
        x.to_f64().into_iter().map(sort_key).collect()
    } else {
        x.to_i64().into_owned()
    }
}

/// Returns an integer that orders as the float does. Both zeros are equal, and NaN is the largest.
fn sort_key(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}
