//! Pad. The kernel fills with a constant; the other modes become a Gather on each padded axis.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::Term;

use super::Declared::Choice;
use super::Operator;
use super::broadcast::common_type;
use super::reshape::distinct_axes;
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::new("Pad", 2..=4, infer_pad)
    .sized_by(&[1, 3])
    .attributes(&[Choice("mode", &["constant", "reflect", "edge", "wrap"])])
    .expand_when(
        |node| node.text("mode").is_some_and(|mode| mode != "constant"),
        expand_copying_pad,
    )
    .gradient_of(&[0], |g, _| {
        let dy = g.dy();
        let negated = g.op("Neg", &[g.x(1)]);
        Ok(match g.ctx.node.input(3) {
            Some(axes) => g.op("Pad", &[&dy, &negated, "", axes]),
            None => g.op("Pad", &[&dy, &negated]),
        })
    })];

/// Returns the axes that the pads stand for, which are all unless the node lists some.
fn padded_axes(ctx: &InferenceContext) -> Result<Vec<usize>> {
    let rank = ctx.input(0).rank();
    match ctx.ints(3)? {
        Some(axes) => distinct_axes(&axes, rank),
        None => Ok((0..rank).collect()),
    }
}

/// Returns what is added before and after each axis, as far as it is known. Negative amounts cut.
fn known_amounts(ctx: &InferenceContext) -> Result<Vec<Option<(i64, i64)>>> {
    let pads = ctx.input(1).elements()?;
    let axes = padded_axes(ctx)?;
    ensure!(
        pads.len() == 2 * axes.len(),
        "it has {} pads for {} axes",
        pads.len(),
        axes.len()
    );
    let mut amounts = vec![Some((0, 0)); ctx.input(0).rank()];
    for (at, &axis) in axes.iter().enumerate() {
        amounts[axis] = pads[at].zip(pads[axes.len() + at]);
    }
    Ok(amounts)
}

/// Returns what a Pad node adds before and after each axis, all of which must be known. Negative
/// amounts cut.
pub fn amounts(ctx: &InferenceContext) -> Result<Vec<(i64, i64)>> {
    let amounts: Option<_> = known_amounts(ctx)?.into_iter().collect();
    amounts.context("its pads must follow from constants and shapes")
}

fn infer_pad(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    if let Some(value) = ctx.optional(2) {
        common_type([x, value])?;
        ensure!(
            value.count().is_none_or(|count| count <= 1),
            "its value must be a single number"
        );
    }
    let mut shape = Vec::new();
    for (&size, amount) in x.shape.iter().zip(known_amounts(ctx)?) {
        let (Known(size), Some((before, after))) = (size, amount) else {
            let padded = |(size, (before, after))| size + Term::from(before) + Term::from(after);
            shape.push(size.term().zip(amount).map(padded).into());
            continue;
        };
        let total = usize::try_from(size as i128 + i128::from(before) + i128::from(after))
            .ok()
            .with_context(|| {
                format!("the pads {before} and {after} do not fit an axis of size {size}")
            })?;
        shape.push(Known(total));
    }
    Ok(vec![x.with_shape(shape)])
}

/// Expands the modes that pad with copies of the input's own elements.
fn expand_copying_pad(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let axes = padded_axes(ctx)?;
    let amounts = known_amounts(ctx)?;
    let pad = |at: usize| b.gather(ctx.name(1), &b.indices([at]), 0);
    let zero = b.ints(&[0]);
    let one = b.ints(&[1]);
    let mut x = ctx.name(0).to_owned();
    for (at, &axis) in axes.iter().enumerate() {
        if amounts[axis] == Some((0, 0)) {
            continue;
        }
        let axis = axis as i64;
        let before = pad(at);
        let after = pad(axes.len() + at);

        // Negative pads cut first, and the copies come from what is left.
        let start = b.op("Neg", &[&b.op("Min", &[&before, &zero])]);
        let end = b.add(&b.dim(&x, axis), &b.op("Min", &[&after, &zero]));
        x = slice_axis(b, &x, axis, &start, &end);

        let size = b.dim(&x, axis);
        let before = b.op("Max", &[&before, &zero]);
        let after = b.op("Max", &[&after, &zero]);
        let padded_size = b.add(&b.add(&size, &before), &after);
        // Each output position, counted from the input's first element.
        let offsets = b.sub(&b.range(&padded_size), &before);
        let last = b.sub(&size, &one);
        let sources = match ctx.node.text("mode") {
            Some("edge") => b.op("Min", &[&b.op("Max", &[&offsets, &zero]), &last]),
            Some("wrap") => b.op("Mod", &[&offsets, &size]),
            // Reflection is a triangle wave between the first and the last position.
            _ => {
                let period = b.op("Max", &[&b.add(&last, &last), &one]);
                let phase = b.op("Mod", &[&offsets, &period]);
                b.sub(&last, &b.op("Abs", &[&b.sub(&phase, &last)]))
            }
        };
        x = b.gather(&x, &sources, axis);
    }
    Ok(vec![x])
}
