//! Running sums.

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::Int;
use super::Operator;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Node;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::new("CumSum", 2..=2, infer_running_sum)
    .sized_by(&[1])
    .attributes(&[Int("exclusive"), Int("reverse")])
    .evaluate(evaluate_running_sum)
    .gradient_of(&[0], |g, _| {
        let reversed = g
            .ctx
            .node
            .clone()
            .with("reverse", !g.ctx.node.flag("reverse"));
        Ok(g.redo(&reversed, &g.dy()))
    })];

/// Returns the axis along which a CumSum node sums.
pub fn summed_axis(ctx: &InferenceContext) -> Result<usize> {
    let axis = ctx.value(1)?;
    ensure!(
        axis.len() == 1 && axis.dtype().is_integer(),
        "its axis must be a single integer"
    );
    ctx.input(0).axis(axis.to_i64()[0])
}

fn infer_running_sum(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    ensure!(
        x.dtype.is_float() || x.dtype.is_integer(),
        "it cannot compute with {}",
        x.dtype
    );
    summed_axis(ctx)?;
    Ok(vec![x.like()])
}

fn evaluate_running_sum(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let axis = summed_axis(ctx)?;
    if dtype.is_float() {
        let sums = running(ctx.node, shape, axis, &x.to_f64(), 0.0, |a, b| a + b);
        Ok(Tensor::from_reals(dtype, shape, sums))
    } else {
        let sums = running(ctx.node, shape, axis, &x.to_i64(), 0, i64::wrapping_add);
        Ok(Tensor::from_integers(dtype, shape, sums))
    }
}

/// Accumulates the elements `x`, which have this shape, along an axis and from `first` on. The
/// node says whether that is in `reverse`, and `exclusive`.
pub(super) fn running<T: Copy + Default>(
    node: &Node,
    shape: &[usize],
    axis: usize,
    x: &[T],
    first: T,
    add: fn(T, T) -> T,
) -> Vec<T> {
    let reverse = node.flag("reverse");
    let exclusive = node.flag("exclusive");
    let size = shape[axis];
    let stride = shape[axis + 1..].iter().product::<usize>();
    let mut sums = vec![T::default(); x.len()];
    // Each line along the axis starts where the index on that axis is 0.
    for start in (0..x.len()).filter(|at| at / stride % size == 0) {
        let mut total = first;
        for step in 0..size {
            let index = if reverse { size - 1 - step } else { step };
            let at = start + stride * index;
            let next = add(total, x[at]);
            sums[at] = if exclusive { total } else { next };
            total = next;
        }
    }
    sums
}
