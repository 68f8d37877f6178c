//! GridSample, which reads images at the places that a grid gives, and AffineGrid, which makes one.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, show_dims};

use super::Declared::{self, Choice, Int};
use super::Operator;
use super::broadcast::agree;
use super::indexing::product_of_sizes;
use super::interpolate::{Kernel, Outside, interpolate};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// Before opset 20, and in ONNX Runtime's domain, the modes start with `bi`.
const ATTRIBUTES: &[Declared] = &[
    Int("align_corners"),
    Choice(
        "mode",
        &["linear", "nearest", "cubic", "bilinear", "bicubic"],
    ),
    Choice("padding_mode", &["zeros", "border", "reflection"]),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("GridSample", 2..=2, expand_grid_sample).attributes(ATTRIBUTES),
    Operator::composite("com.microsoft.GridSample", 2..=2, expand_grid_sample)
        .attributes(ATTRIBUTES),
    Operator::composite("AffineGrid", 2..=2, expand_affine_grid)
        .attributes(&[Int("align_corners")]),
];

/// Writes the distance in pixels from the coordinate 0 to 1, along an axis of this size, and the
/// pixel at 0.
fn radius_and_centre(ctx: &InferenceContext, b: &Builder, size: &str) -> [String; 2] {
    let size = b.cast(size, DType::Float32);
    let centre = b.scaled(&b.sub(&size, &b.float(1.0)), 0.5);
    if ctx.node.flag("align_corners") {
        [centre.clone(), centre]
    } else {
        [b.scaled(&size, 0.5), centre]
    }
}

fn expand_grid_sample(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [x, grid] = ctx.node.first_inputs();
    let shape = &ctx.float_input(0)?.shape;
    let rank = shape.len();
    // The terms of the sum double with each axis.
    ensure!(
        (3..=5).contains(&rank),
        "its input has shape {}, but must have 1 to 3 spatial axes",
        show_dims(shape)
    );
    let expected = [&shape[..1], &vec![Unknown; rank - 2], &[Known(rank - 2)]].concat();
    agree(&ctx.float_input(1)?.shape, &expected).context("its grid does not fit its input")?;
    let kernel = match ctx.node.text("mode") {
        Some("nearest") => Kernel::Nearest,
        Some("cubic" | "bicubic") => Kernel::Cubic,
        _ => Kernel::Linear,
    };
    let at_centre = ctx.node.flag("align_corners");
    let outside = match ctx.node.text("padding_mode") {
        Some("border") => Outside::Border,
        Some("reflection") => Outside::Reflection { at_centre },
        _ => Outside::Zeros,
    };

    let count = product_of_sizes(b, grid, 1, Some(-1));
    let places = b.reshape_to(grid, &[&b.dim(grid, 0), &count, &b.indices([rank - 2])]);
    let coordinate = |axis: i64| {
        // The grid lists the last axis first.
        let given = b.gather(&places, &b.int(rank as i64 - 1 - axis), 2);
        let [radius, _] = radius_and_centre(ctx, b, &b.dim(x, axis));
        // The operations keep ONNX's order, so that ties round to the same pixel.
        let pixels = b.mul(&b.add(&given, &b.float(1.0)), &radius);
        b.sub(&pixels, &b.float(if at_centre { 0.0 } else { 0.5 }))
    };
    let coordinates: Vec<String> = (2..rank as i64).map(coordinate).collect();
    let samples = interpolate(b, x, &coordinates, kernel, outside);
    Ok(vec![b.reshape_to(
        &b.transpose(&samples, &[0, 2, 1]),
        &[&b.dims(x, 0, Some(2)), &b.dims(grid, 1, Some(-1))],
    )])
}

fn expand_affine_grid(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [matrices, size] = ctx.node.first_inputs();
    let sizes = ctx.input(1).as_shape()?;
    ensure!(
        (4..=5).contains(&sizes.len()),
        "its size has {} numbers, but must have 4 or 5",
        sizes.len()
    );
    let axes = sizes.len() - 2;
    agree(
        &ctx.float_input(0)?.shape,
        &[Unknown, Known(axes), Known(axes + 1)],
    )
    .context("its matrices do not fit its size")?;
    // A column of the matrices, shaped to broadcast along the spatial axes.
    let column = |index: usize| {
        let spatial: Vec<i64> = (1..=axes as i64).collect();
        b.unsqueeze(&b.gather(matrices, &b.int(index as i64), 2), &spatial)
    };
    let mut grid = column(axes);
    for index in 0..axes {
        let length = b.gather(size, &b.indices([axes + 1 - index]), 0);
        let [radius, centre] = radius_and_centre(ctx, b, &length);
        let pixels = b.sub(&b.cast(&b.range(&length), DType::Float32), &centre);
        // An axis of one pixel has it at 0.
        let places = b.div(&pixels, &b.op("Max", &[&radius, &b.float(0.5)]));
        let later: Vec<i64> = (1..=index as i64 + 1).collect();
        grid = b.add(&grid, &b.mul(&b.unsqueeze(&places, &later), &column(index)));
    }
    Ok(vec![grid])
}
