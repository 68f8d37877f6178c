//! Putting what windows took from an image back into one.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Unknown;
use qat_expr::{DType, show_dims};

use super::Declared::Ints;
use super::Operator;
use super::broadcast::agree;
use super::window::{Window, sizes_attribute};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("MaxUnpool", 2..=3, expand_max_unpool).attributes(&[
        Ints("kernel_shape"),
        Ints("pads"),
        Ints("strides"),
    ]),
    Operator::composite("Col2Im", 3..=3, expand_columns).attributes(&[
        Ints("dilations"),
        Ints("pads"),
        Ints("strides"),
    ]),
];

/// Returns the padding at both ends of each spatial axis together.
fn total_padding(ctx: &InferenceContext, axes: usize) -> Result<Vec<usize>> {
    let pads = sizes_attribute(ctx.node, "pads", 2 * axes, 0)?;
    Ok((0..axes)
        .map(|axis| pads[axis] + pads[axes + axis])
        .collect())
}

fn expand_max_unpool(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [x, indices] = ctx.node.first_inputs();
    let axes = agree(&ctx.float_input(0)?.shape, &ctx.input(1).shape)?
        .len()
        .saturating_sub(2);
    ctx.node
        .ints("kernel_shape")
        .context("it lacks the attribute 'kernel_shape'")?;
    let kernel = sizes_attribute(ctx.node, "kernel_shape", axes, 1)?;
    let strides = sizes_attribute(ctx.node, "strides", axes, 1)?;
    let shape = match ctx.node.input(2) {
        Some(given) => given.into(),
        None => {
            let steps = b.sub(&b.dims(x, 2, None), &b.int(1));
            let reach = b.add(&b.mul(&steps, &b.indices(strides)), &b.indices(kernel));
            let sizes = b.sub(&reach, &b.indices(total_padding(ctx, axes)?));
            b.concat(&[&b.dims(x, 0, Some(2)), &sizes], 0)
        }
    };
    let [zeros, indices, values] =
        [&b.zeros(&shape), indices, x].map(|part| b.reshape(part, &b.ints(&[-1])));
    Ok(vec![b.reshape(
        &b.op("ScatterElements", &[&zeros, &indices, &values]),
        &shape,
    )])
}

/// Adds each tap of each block to its pixel of the padded image, and cuts the padding off.
fn expand_columns(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [x, image] = ctx.node.first_inputs();
    let block = ctx.ints(2)?.unwrap_or_default();
    let window = Window::parse(&ctx.node.clone().with("kernel_shape", block), None)?;
    let axes = window.rank();
    let taps: usize = window.kernel.iter().product();
    let sizes = [vec![Unknown; 2], ctx.input(1).as_shape()?].concat();
    let blocks = window.output_shape(&sizes, Unknown)?[2..]
        .iter()
        .copied()
        .product();
    let shape = agree(&ctx.float_input(0)?.shape, &[Unknown, Unknown, blocks])?;
    ensure!(
        shape[1].known().is_none_or(|rows| rows % taps == 0),
        "the shape {} does not hold blocks of {taps}",
        show_dims(&shape)
    );

    let image = b.cast(image, DType::Int64);
    let padded = b.add(&image, &b.indices(total_padding(ctx, axes)?));
    let room = b.sub(
        &padded,
        &b.indices((0..axes).map(|axis| window.extent(axis))),
    );
    let counts = b.add(&b.div(&room, &b.indices(window.strides.clone())), &b.int(1));
    let pixels = (0..axes).fold(b.int(0), |position, axis| {
        let size = b.gather(&padded, &b.indices([axis]), 0);
        b.add(
            &b.mul(&position, &size),
            &window.tap_positions(b, &counts, axis),
        )
    });
    let leading = b.concat(&[&b.dim(x, 0), &b.div(&b.dim(x, 1), &b.indices([taps]))], 0);
    let product = |sizes: &str| b.reduce("ReduceProd", sizes, &[], true);
    let planes = product(&leading);
    let reads = b.mul(&b.indices([taps]), &b.dim(x, 2));
    let updates = b.transpose(&b.reshape_to(x, &[&planes, &reads]), &[1, 0]);
    let zeros = b.zeros(&b.concat(&[&product(&padded), &planes], 0));
    let rows = b.reshape_to(&pixels, &[&reads, &b.ints(&[1])]);
    let sums = b.op_with(
        "ScatterND",
        &[&zeros, &rows, &updates],
        &[("reduction", "add".into())],
    );
    let images = b.reshape_to(&b.transpose(&sums, &[1, 0]), &[&leading, &padded]);
    let starts = b.indices(sizes_attribute(ctx.node, "pads", 2 * axes, 0)?[..axes].to_vec());
    let ends = b.add(&starts, &image);
    Ok(vec![b.op(
        "Slice",
        &[&images, &starts, &ends, &b.indices(2..axes + 2)],
    )])
}
