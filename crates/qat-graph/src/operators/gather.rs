//! Picking elements by index.

use anyhow::{Result, ensure};

use super::Declared::Int;
use super::broadcast::agree;
use super::{Operator, Role};
use crate::{Builder, DType, Dim, Fact, Node, Site, Tensor, normalize_axis};

pub const OPERATORS: &[Operator] = &[
    Operator::new("Gather", 2..=2, |site| Ok(vec![site.input(0).with_shape(gathered(site, &site.input(0).shape)?)]))
        .attributes(&[Int("axis")])
        .role(Role::Move)
        .parameters(&[0])
        .evaluate(evaluate_gather)
        .gradient_of(&[0], |g, _| {
            Ok(g.op_with("qat.GatherGrad", &[&g.dy(), g.x(1), &g.shape(g.x(0))], &[("axis", g.site.axis(0)?.into())]))
        }),
    Operator::new("qat.GatherGrad", 3..=3, |site| {
        let (dy, shape) = (site.float_input(0)?, site.input(2).as_shape()?);
        agree(&gathered(site, &shape)?, &dy.shape)?;
        Ok(vec![dy.with_shape(shape)])
    })
    .attributes(&[Int("axis")])
    .body(|node, b| Ok(vec![scatter_back(b, node, "Gather")])),
];

/// The shape that the indices in input 1 pick from a tensor of this shape.
fn gathered(site: &Site, shape: &[Dim]) -> Result<Vec<Dim>> {
    let (indices, axis) = (site.input(1), normalize_axis(site.node.int("axis").unwrap_or(0), shape.len())?);
    check_index_type(indices)?;
    Ok([&shape[..axis], &indices.shape, &shape[axis + 1..]].concat())
}

pub fn check_index_type(indices: &Fact) -> Result<()> {
    ensure!(indices.dtype.is_integer(), "its indices are {}, but must be integers", indices.dtype);
    Ok(())
}

/// Counts a negative index from the end.
pub fn checked_index(index: i64, size: usize) -> Result<usize> {
    let size = size as i64;
    ensure!((-size..size).contains(&index), "the index {index} is out of range for an axis of size {size}");
    Ok(index.rem_euclid(size) as usize)
}

fn evaluate_gather(site: &Site, _: DType, shape: &[usize]) -> Result<Tensor> {
    let (x, axis) = (site.value(0)?, site.axis(0)?);
    let (size, inner) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
    let indices: Vec<usize> = site.value(1)?.to_i64().iter().map(|&i| checked_index(i, size)).collect::<Result<_>>()?;
    let rows =
        (0..x.shape()[..axis].iter().product()).flat_map(|outer: usize| indices.iter().map(move |i| outer * size + i));
    Ok(x.take(shape, rows.flat_map(|row| row * inner..(row + 1) * inner)))
}

/// The body of a gradient with the inputs `dy`, `indices` and `shape`: picking from a tensor of positions, as the
/// forward operator does, shows where each element of `dy` goes.
pub fn scatter_back(b: &Builder, node: &Node, forward: &str) -> String {
    let [dy, indices, shape] = [0, 1, 2].map(|index| node.inputs[index].as_str());
    scatter_flat(b, dy, &b.op_like(forward, &[&positions(b, shape), indices], node), shape)
}

/// A tensor of this shape that holds the row-major position of each element.
pub fn positions(b: &Builder, shape: &str) -> String {
    b.reshape(&b.range(&b.reduce("ReduceProd", shape, &[], false)), shape)
}

/// Adds each of `values` into zeros of `shape`, at its row-major position. For function bodies only.
pub fn scatter_flat(b: &Builder, values: &str, positions: &str, shape: &str) -> String {
    let flat = |x: &str| b.reshape(x, &b.ints(&[-1]));
    let (zeros, positions, values) = (flat(&b.zeros(shape)), flat(positions), flat(values));
    b.reshape(&b.op_with("ScatterElements", &[&zeros, &positions, &values], &[("reduction", "add".into())]), shape)
}
