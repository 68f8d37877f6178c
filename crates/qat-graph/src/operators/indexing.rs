//! Picking elements by their coordinates. Coordinates become row-major positions, which Gather
//! takes.

use anyhow::{Context, Result, ensure};
use qat_expr::show_dims;

use super::Declared::Int;
use super::broadcast::agree;
use super::gather::check_index_type;
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("GatherElements", 2..=2, |ctx, b| {
        Ok(vec![pick(ctx, b, &element_coordinates(ctx, b)?)])
    })
    .attributes(&[Int("axis")])
    .role(Role::Move)
    .parameters(&[0]),
    Operator::composite("GatherND", 2..=2, |ctx, b| {
        Ok(vec![pick(ctx, b, &tuple_coordinates(ctx, b)?)])
    })
    .attributes(&[Int("batch_dims")])
    .role(Role::Move)
    .parameters(&[0]),
];

/// Picks the elements or slices of the first input at these coordinates, one for each leading axis.
fn pick(ctx: &InferenceContext, b: &Builder, coordinates: &[String]) -> String {
    let x = ctx.name(0);
    let axes = coordinates.len() as i64;
    let rows = b.reshape_to(
        x,
        &[
            &product_of_sizes(b, x, 0, Some(axes)),
            &b.dims(x, axes, None),
        ],
    );
    b.gather(&rows, &row_positions(b, x, coordinates), 0)
}

/// Writes the product of the sizes that [`Builder::dims`] gives, as a vector of length 1.
pub fn product_of_sizes(b: &Builder, x: &str, start: i64, end: Option<i64>) -> String {
    // The leading 1 keeps the vector from being empty.
    let factors = b.concat(&[&b.ints(&[1]), &b.dims(x, start, end)], 0);
    b.reduce("ReduceProd", &factors, &[0], true)
}

/// Writes the row-major positions among the leading axes of `x`, given a coordinate for each of
/// those axes. The coordinates broadcast.
pub fn row_positions(b: &Builder, x: &str, coordinates: &[String]) -> String {
    let mut position: Option<String> = None;
    for (axis, coordinate) in (0..).zip(coordinates) {
        let stride = product_of_sizes(b, x, axis + 1, Some(coordinates.len() as i64));
        // Looking the offset up counts a negative coordinate from the end, and refuses one that is
        // out of range.
        let offsets = b.mul(&b.range(&b.dim(x, axis)), &stride);
        let offset = b.gather(&offsets, coordinate, 0);
        position = Some(match position {
            Some(earlier) => b.add(&earlier, &offset),
            None => offset,
        });
    }
    position.unwrap_or_else(|| b.int(0))
}

/// Counts along one axis of the indices, shaped to broadcast against a tensor of this rank.
fn own_coordinate(ctx: &InferenceContext, b: &Builder, axis: usize, rank: usize) -> String {
    let trailing_axes: Vec<i64> = (1..(rank - axis) as i64).collect();
    b.unsqueeze(&b.range(&b.dim(ctx.name(1), axis as i64)), &trailing_axes)
}

/// Returns the message for indices whose shape does not fit the input.
fn misfit(ctx: &InferenceContext) -> String {
    let x = show_dims(&ctx.input(0).shape);
    let indices = show_dims(&ctx.input(1).shape);
    format!("indices of shape {indices} do not fit an input of shape {x}")
}

/// Writes the coordinates that GatherElements or ScatterElements addresses. Each index is the
/// coordinate along `axis`, and the others are those of its own place.
pub fn element_coordinates(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let rank = ctx.input(0).rank();
    let indexed = ctx.axis(0)?;
    check_index_type(ctx.input(1))?;
    ensure!(ctx.input(1).rank() == rank, misfit(ctx));
    let coordinate = |axis| {
        if axis == indexed {
            ctx.name(1).into()
        } else {
            own_coordinate(ctx, b, axis, rank)
        }
    };
    Ok((0..rank).map(coordinate).collect())
}

/// Writes the coordinates that GatherND or ScatterND addresses. The first `batch_dims` are those of
/// a tuple's own place, and the last axis of the indices holds the rest.
pub fn tuple_coordinates(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.input(0);
    let indices = ctx.input(1);
    check_index_type(indices)?;
    let batch_dims = usize::try_from(ctx.node.int("batch_dims").unwrap_or(0))
        .ok()
        .filter(|&batch_dims| batch_dims < x.rank().min(indices.rank()))
        .with_context(|| format!("{}, or its batch_dims is out of range", misfit(ctx)))?;
    let length = indices.shape[indices.rank() - 1]
        .known()
        .context("the last axis of its indices must have a fixed size")?;
    let batches_agree = agree(&x.shape[..batch_dims], &indices.shape[..batch_dims]).is_ok();
    ensure!(
        batches_agree && length <= x.rank() - batch_dims,
        misfit(ctx)
    );
    ensure!(length > 0 || ctx.node.is("ScatterND"), misfit(ctx));

    let mut coordinates = Vec::new();
    for axis in 0..batch_dims {
        coordinates.push(own_coordinate(ctx, b, axis, indices.rank() - 1));
    }
    for at in 0..length {
        coordinates.push(b.gather(ctx.name(1), &b.int(at as i64), -1));
    }
    Ok(coordinates)
}
