//! Moving stretches of an axis: reversing each sequence, writing into a cache, and centring.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;
use qat_expr::Dim::{Known, Unknown};

use super::Declared::{Choice, Int, Ints};
use super::Operator;
use super::broadcast::agree;
use super::reshape::distinct_axes;
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("ReverseSequence", 2..=2, expand_reverse)
        .attributes(&[Int("batch_axis"), Int("time_axis")]),
    Operator::composite("TensorScatter", 2..=3, expand_cache_write)
        .attributes(&[Int("axis"), Choice("mode", &["linear", "circular"])]),
    Operator::composite("CenterCropPad", 2..=2, expand_centring).attributes(&[Ints("axes")]),
];

fn expand_reverse(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let batch_axis = ctx.node.int("batch_axis").unwrap_or(1);
    let time_axis = ctx.node.int("time_axis").unwrap_or(0);
    let shape = &ctx.input(0).shape;
    ensure!(
        matches!((batch_axis, time_axis), (0, 1) | (1, 0)) && shape.len() >= 2,
        "its batch and its time must be the first two axes of its input"
    );
    let batch_axis = batch_axis as usize;
    agree(&ctx.input(1).shape, &[shape[batch_axis]])
        .context("it needs a length for each sequence")?;
    let x = b.swap_axes(ctx.name(0), shape.len(), 0, batch_axis);
    let lengths = b.unsqueeze(ctx.name(1), &[1]);
    let times = b.range(&b.dim(&x, 1));
    let mirrored = b.sub(&b.sub(&lengths, &b.int(1)), &times);
    let sources = b.op(
        "Where",
        &[&b.op("Less", &[&times, &lengths]), &mirrored, &times],
    );
    let inputs = [x.as_str(), &b.unsqueeze(&sources, &[2])];
    let y = b.op_with("GatherND", &inputs, &[("batch_dims", 1.into())]);
    Ok(vec![b.swap_axes(&y, shape.len(), 0, batch_axis)])
}

fn expand_cache_write(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [cache, update] = ctx.node.first_inputs();
    let axis = ctx.axis(-2)?;
    ensure!(axis > 0, "it cannot write along the batch axis");
    let mut shape = ctx.input(0).shape.clone();
    shape[axis] = Unknown;
    agree(&shape, &ctx.input(1).shape).context("its update does not fit its cache")?;
    let trailing = |axis: usize| (1..(shape.len() - axis) as i64).collect::<Vec<_>>();
    let mut positions = b.unsqueeze(&b.range(&b.dim(update, axis as i64)), &trailing(axis));
    if let Some(starts) = ctx.optional(2) {
        agree(&starts.shape, &shape[..1]).context("it needs a position for each sample")?;
        positions = b.add(&positions, &b.unsqueeze(ctx.name(2), &trailing(0)));
    }
    if ctx.node.text("mode") == Some("circular") {
        positions = b.op("Mod", &[&positions, &b.dim(cache, axis as i64)]);
    }
    let indices = b.op("Expand", &[&positions, &b.shape(update)]);
    let inputs = [cache, &indices, update];
    Ok(vec![b.op_with(
        "ScatterElements",
        &inputs,
        &[("axis", axis.into())],
    )])
}

fn expand_centring(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.name(0);
    let rank = ctx.input(0).rank();
    let every_axis: Vec<i64> = (0..rank as i64).collect();
    let given = ctx.node.ints("axes").unwrap_or(&every_axis);
    distinct_axes(given, rank)?;
    agree(&ctx.input(1).shape, &[Known(given.len())]).context("it needs a size for each axis")?;
    let axes = b.ints(given);
    let wanted = b.cast(ctx.name(1), DType::Int64);
    let growth = b.sub(&wanted, &b.gather(&b.shape(x), &axes, 0));
    // Division rounds toward zero, so the end gets any odd position. Negative amounts cut.
    let before = b.div(&growth, &b.int(2));
    let amounts = b.concat(&[&before, &b.sub(&growth, &before)], 0);
    Ok(vec![b.op("Pad", &[x, &amounts, "", &axes])])
}
