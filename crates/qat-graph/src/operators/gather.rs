//! Picking elements by index.

use anyhow::{Result, ensure};
use qat_expr::{DType, Dim};

use super::Declared::Int;
use super::broadcast::agree;
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::{Fact, normalize_axis};
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Gather", 2..=2, |ctx| {
        Ok(vec![
            ctx.input(0).with_shape(gathered(ctx, &ctx.input(0).shape)?),
        ])
    })
    .attributes(&[Int("axis")])
    .role(Role::Move)
    .parameters(&[0])
    .evaluate(evaluate_gather)
    .gradient_of(&[0], |g, _| {
        Ok(g.op_with(
            "qat.GatherGrad",
            &[&g.dy(), g.x(1), &g.shape(g.x(0))],
            &[("axis", g.ctx.axis(0)?.into())],
        ))
    }),
    // Inputs: dy, the indices, and the shape of x.
    Operator::new("qat.GatherGrad", 3..=3, |ctx| {
        let dy = ctx.float_input(0)?;
        let shape = ctx.input(2).as_shape()?;
        agree(&gathered(ctx, &shape)?, &dy.shape)?;
        Ok(vec![dy.with_shape(shape)])
    })
    .sized_by(&[2])
    .attributes(&[Int("axis")])
    .body(gather_gradient_body),
];

/// Returns the shape that the indices in input 1 pick from a tensor of this shape.
fn gathered(ctx: &InferenceContext, shape: &[Dim]) -> Result<Vec<Dim>> {
    let indices = ctx.input(1);
    let axis = normalize_axis(ctx.node.int("axis").unwrap_or(0), shape.len())?;
    check_index_type(indices)?;
    Ok([&shape[..axis], &indices.shape, &shape[axis + 1..]].concat())
}

/// Refuses indices that are not integers.
pub fn check_index_type(indices: &Fact) -> Result<()> {
    ensure!(
        indices.dtype.is_integer(),
        "its indices are {}, but must be integers",
        indices.dtype
    );
    Ok(())
}

/// Returns an index into an axis of this size as a position. A negative one counts from the end,
/// and one that is out of range is refused.
pub fn checked_index(index: i64, size: usize) -> Result<usize> {
    let size = size as i64;
    ensure!(
        (-size..size).contains(&index),
        "the index {index} is out of range for an axis of size {size}"
    );
    Ok(index.rem_euclid(size) as usize)
}

fn evaluate_gather(ctx: &InferenceContext, _: DType, shape: &[usize]) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let axis = ctx.axis(0)?;
    let size = x.shape()[axis];
    let inner = x.shape()[axis + 1..].iter().product::<usize>();
    let indices: Vec<usize> = ctx
        .value(1)?
        .to_i64()
        .iter()
        .map(|&i| checked_index(i, size))
        .collect::<Result<_>>()?;
    let outer: usize = x.shape()[..axis].iter().product();
    let rows = (0..outer).flat_map(|block| indices.iter().map(move |index| block * size + index));
    Ok(x.take(shape, rows.flat_map(|row| row * inner..(row + 1) * inner)))
}

/// Writes GatherGrad in standard operators. Gathering from a tensor of positions shows where each
/// element of `dy` goes.
fn gather_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [dy, indices, shape] = node.first_inputs();
    let destinations = b.op_like("Gather", &[&positions(b, shape), indices], node);
    Ok(vec![scatter_flat(b, dy, &destinations, shape)])
}

/// Writes a tensor of this shape that holds the row-major position of each element.
pub fn positions(b: &Builder, shape: &str) -> String {
    b.reshape(&b.range(&b.reduce("ReduceProd", shape, &[], false)), shape)
}

/// Adds each of `values` into zeros of `shape`, at its row-major position. It is meant for function
/// bodies only.
pub fn scatter_flat(b: &Builder, values: &str, positions: &str, shape: &str) -> String {
    let flat = |x: &str| b.reshape(x, &b.ints(&[-1]));
    let zeros = flat(&b.zeros(shape));
    let positions = flat(positions);
    let values = flat(values);
    let sums = b.op_with(
        "ScatterElements",
        &[&zeros, &positions, &values],
        &[("reduction", "add".into())],
    );
    b.reshape(&sums, shape)
}
