//! Picking elements by their coordinates. Coordinates become row-major positions, which Gather takes.

use anyhow::{Context, Result, ensure};

use super::Declared::Int;
use super::broadcast::agree;
use super::gather::check_index_type;
use super::{Operator, Role};
use crate::{Builder, Site, show_dims};

pub const OPERATORS: &[Operator] = &[
    Operator::composite("GatherElements", 2..=2, |site, b| Ok(vec![pick(site, b, &element_coordinates(site, b)?)]))
        .attributes(&[Int("axis")])
        .role(Role::Move)
        .parameters(&[0]),
    Operator::composite("GatherND", 2..=2, |site, b| Ok(vec![pick(site, b, &tuple_coordinates(site, b)?)]))
        .attributes(&[Int("batch_dims")])
        .role(Role::Move)
        .parameters(&[0]),
];

fn pick(site: &Site, b: &Builder, coordinates: &[String]) -> String {
    let (x, axes) = (site.name(0), coordinates.len() as i64);
    let rows = b.reshape_to(x, &[&product_of_sizes(b, x, 0, Some(axes)), &b.dims(x, axes, None)]);
    b.gather(&rows, &row_positions(b, x, coordinates), 0)
}

/// The product of the sizes that [`Builder::dims`] gives, as a vector of length 1.
pub fn product_of_sizes(b: &Builder, x: &str, start: i64, end: Option<i64>) -> String {
    b.reduce("ReduceProd", &b.concat(&[&b.ints(&[1]), &b.dims(x, start, end)], 0), &[0], true)
}

/// The row-major positions among the leading axes of `x`, given a coordinate for each. The coordinates broadcast.
pub fn row_positions(b: &Builder, x: &str, coordinates: &[String]) -> String {
    // Looking a coordinate up counts a negative one from the end, and refuses one that is out of range.
    let offset = |(axis, coordinate): (i64, &String)| {
        let stride = product_of_sizes(b, x, axis + 1, Some(coordinates.len() as i64));
        b.gather(&b.mul(&b.range(&b.dim(x, axis)), &stride), coordinate, 0)
    };
    (0..).zip(coordinates).map(offset).reduce(|sum, offset| b.add(&sum, &offset)).unwrap_or_else(|| b.int(0))
}

/// Counts along one axis of the indices, shaped to broadcast against a tensor of this rank.
fn own_coordinate(site: &Site, b: &Builder, axis: usize, rank: usize) -> String {
    b.unsqueeze(&b.range(&b.dim(site.name(1), axis as i64)), &(1..(rank - axis) as i64).collect::<Vec<_>>())
}

fn misfit(site: &Site) -> String {
    let (x, indices) = (show_dims(&site.input(0).shape), show_dims(&site.input(1).shape));
    format!("indices of shape {indices} do not fit an input of shape {x}")
}

/// Each index stands for one coordinate, along `axis`; the others are those of its own place.
pub fn element_coordinates(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (rank, indexed) = (site.input(0).rank(), site.axis(0)?);
    check_index_type(site.input(1))?;
    ensure!(site.input(1).rank() == rank, misfit(site));
    let coordinate = |axis| if axis == indexed { site.name(1).into() } else { own_coordinate(site, b, axis, rank) };
    Ok((0..rank).map(coordinate).collect())
}

/// The last axis of the indices holds the coordinates that follow the `batch_dims` shared ones.
pub fn tuple_coordinates(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (x, indices, shared) = (site.input(0), site.input(1), site.node.int("batch_dims").unwrap_or(0));
    check_index_type(indices)?;
    let shared = usize::try_from(shared).ok().filter(|&shared| shared < x.rank().min(indices.rank()));
    let shared = shared.with_context(|| format!("{}, or its batch_dims is out of range", misfit(site)))?;
    let length = indices.shape[indices.rank() - 1].context("the last axis of its indices must have a fixed size")?;
    ensure!(length <= x.rank() - shared && agree(&x.shape[..shared], &indices.shape[..shared]).is_ok(), misfit(site));
    ensure!(length > 0 || site.node.is("ScatterND"), misfit(site));
    let given = (0..length).map(|at| b.gather(site.name(1), &b.int(at as i64), -1));
    Ok((0..shared).map(|axis| own_coordinate(site, b, axis, indices.rank() - 1)).chain(given).collect())
}
