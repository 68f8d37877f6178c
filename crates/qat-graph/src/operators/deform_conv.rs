//! DeformConv, a convolution whose taps move by offsets that the data decides.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;
use qat_expr::Dim::Known;

use super::Declared::{Int, Ints};
use super::Operator;
use super::attributes::count_or;
use super::broadcast::agree;
use super::conv::{groups, output_shape, window};
use super::indexing::product_of_sizes;
use super::interpolate::{Kernel, Outside, interpolate};
use super::layer::{LayerKind, LayerSpec};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::composite("DeformConv", 3..=5, expand)
    .attributes(&[
        Ints("dilations"),
        Int("group"),
        Ints("kernel_shape"),
        Int("offset_group"),
        Ints("pads"),
        Ints("strides"),
    ])
    .layer(LayerSpec::new(LayerKind::DeformableConvolution).with_bias(3))
    .parameters(&[1, 3])];

/// Reads every tap of every window into a channel of its own, and mixes those by a pointwise Conv.
fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [x, weight, offsets] = ctx.node.first_inputs();
    let window = window(ctx.node, &ctx.float_input(1)?.shape)?;
    let axes = window.rank();
    let tap_count: usize = window.kernel.iter().product();
    let offset_groups = count_or(ctx.node, "offset_group", 1)?;
    check_shapes(ctx, offset_groups, tap_count)?;

    // Each group of channels that shares its offsets becomes an image of its own.
    let batch = b.dim(x, 0);
    let image_count = b.mul(&batch, &b.indices([offset_groups]));
    let depth = b.div(&b.dim(x, 1), &b.indices([offset_groups]));
    let images = b.reshape_to(x, &[&image_count, &depth, &b.dims(x, 2, None)]);
    let taps = b.indices([tap_count]);
    let places = product_of_sizes(b, offsets, 2, None);
    let reads = b.mul(&taps, &places);
    let moves = b.reshape_to(offsets, &[&image_count, &taps, &b.indices([axes]), &places]);
    let geometry = window.write_geometry(b, &b.shape(x), offsets);
    let coordinate = |axis: usize| {
        let resting = window.tap_positions(b, &b.dims(offsets, 2, None), axis);
        let resting = b.sub(&resting, &b.gather(&geometry.before, &b.indices([axis]), 0));
        let moved = b.gather(&moves, &b.int(axis as i64), 2);
        let sum = b.add(&b.cast(&resting, DType::Float32), &moved);
        b.reshape_to(&sum, &[&image_count, &reads])
    };
    let coordinates: Vec<String> = (0..axes).map(coordinate).collect();
    let mut samples = interpolate(b, &images, &coordinates, Kernel::Linear, Outside::Zeros);
    if let Some(mask) = ctx.node.input(4) {
        let gains = b.reshape_to(mask, &[&image_count, &reads, &b.ints(&[1])]);
        samples = b.mul(&samples, &gains);
    }

    let columns = b.reshape_to(
        &b.transpose(&samples, &[0, 2, 1]),
        &[
            &batch,
            &b.mul(&b.dim(x, 1), &taps),
            &b.dims(offsets, 2, None),
        ],
    );
    let filters = b.reshape_to(
        weight,
        &[
            &b.dim(weight, 0),
            &b.mul(&b.dim(weight, 1), &taps),
            &b.ints(&vec![1; axes]),
        ],
    );
    let inputs: Vec<&str> = [columns.as_str(), &filters]
        .into_iter()
        .chain(ctx.node.input(3))
        .collect();
    let attributes = [
        ("group", groups(ctx.node)?.into()),
        ("kernel_shape", vec![1; axes].into()),
    ];
    Ok(vec![b.op_with("Conv", &inputs, &attributes)])
}

fn check_shapes(ctx: &InferenceContext, offset_groups: usize, taps: usize) -> Result<()> {
    let x = &ctx.float_input(0)?.shape;
    let mut shape = output_shape(ctx.node, x, &ctx.input(1).shape)?;
    ensure!(
        x[1].known()
            .is_none_or(|channels| channels % offset_groups == 0),
        "offset_group = {offset_groups} does not divide its channels"
    );
    let reads = offset_groups.saturating_mul(taps);
    shape[1] = Known(reads.saturating_mul(x.len() - 2));
    agree(&ctx.float_input(2)?.shape, &shape).context("its offsets do not fit its output")?;
    if let Some(mask) = ctx.optional(4) {
        shape[1] = Known(reads);
        agree(&mask.shape, &shape).context("its mask does not fit its output")?;
    }
    Ok(())
}
