//! Pad. The kernel fills with a constant; the other modes become a Gather on each padded axis.

use anyhow::{Context, Result, ensure};

use super::Declared::Choice;
use super::Operator;
use super::broadcast::common_type;
use super::reshape::distinct_axes;
use super::slice::slice_axis;
use crate::{Builder, Fact, Site};

pub const OPERATORS: &[Operator] = &[Operator::new("Pad", 2..=4, infer_pad)
    .attributes(&[Choice("mode", &["constant", "reflect", "edge", "wrap"])])
    .expand_when(|node| node.text("mode").is_some_and(|mode| mode != "constant"), expand_copying_pad)
    .gradient_of(&[0], |g, _| {
        let (dy, negated) = (g.dy(), g.op("Neg", &[g.x(1)]));
        Ok(match g.site.node.input(3) {
            Some(axes) => g.op("Pad", &[&dy, &negated, "", axes]),
            None => g.op("Pad", &[&dy, &negated]),
        })
    })];

fn padded_axes(site: &Site) -> Result<Vec<usize>> {
    let rank = site.input(0).rank();
    site.ints(3)?.map_or_else(|| Ok((0..rank).collect()), |axes| distinct_axes(&axes, rank))
}

/// What is added before and after each axis, as far as it is known. Negative amounts cut.
fn known_amounts(site: &Site) -> Result<Vec<Option<(i64, i64)>>> {
    let (pads, axes) = (site.input(1).elements()?, padded_axes(site)?);
    ensure!(pads.len() == 2 * axes.len(), "it has {} pads for {} axes", pads.len(), axes.len());
    let mut amounts = vec![Some((0, 0)); site.input(0).rank()];
    for (at, &axis) in axes.iter().enumerate() {
        amounts[axis] = pads[at].zip(pads[axes.len() + at]);
    }
    Ok(amounts)
}

pub fn amounts(site: &Site) -> Result<Vec<(i64, i64)>> {
    let amounts: Option<_> = known_amounts(site)?.into_iter().collect();
    amounts.context("its pads must follow from constants and shapes")
}

fn infer_pad(site: &Site) -> Result<Vec<Fact>> {
    let x = site.input(0);
    common_type([x].into_iter().chain(site.optional(2)))?;
    ensure!(site.optional(2).is_none_or(|value| value.count() <= Some(1)), "its value must be a single number");
    let padded = |(size, amount): (&Option<usize>, Option<(i64, i64)>)| {
        let (Some(size), Some((before, after))) = (*size, amount) else { return Ok(None) };
        let total = usize::try_from(size as i128 + i128::from(before) + i128::from(after)).ok();
        total.map(Some).with_context(|| format!("the pads {before} and {after} do not fit an axis of size {size}"))
    };
    Ok(vec![x.with_shape(x.shape.iter().zip(known_amounts(site)?).map(padded).collect::<Result<Vec<_>>>()?)])
}

fn expand_copying_pad(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (axes, amounts) = (padded_axes(site)?, known_amounts(site)?);
    let pad = |at: usize| b.gather(site.name(1), &b.indices([at]), 0);
    let (zero, one) = (b.ints(&[0]), b.ints(&[1]));
    let mut x = site.name(0).to_owned();
    for (at, &axis) in axes.iter().enumerate().filter(|&(_, &axis)| amounts[axis] != Some((0, 0))) {
        let (axis, before, after) = (axis as i64, pad(at), pad(axes.len() + at));
        // Negative pads cut first, and the copies come from what is left.
        let cut = |amount: &str| b.op("Min", &[amount, &zero]);
        x = slice_axis(b, &x, axis, &b.op("Neg", &[&cut(&before)]), &b.add(&b.dim(&x, axis), &cut(&after)));
        let (size, before, after) = (b.dim(&x, axis), b.op("Max", &[&before, &zero]), b.op("Max", &[&after, &zero]));
        let (offsets, last) = (b.sub(&b.range(&b.add(&b.add(&size, &before), &after)), &before), b.sub(&size, &one));
        let sources = match site.node.text("mode") {
            Some("edge") => b.op("Min", &[&b.op("Max", &[&offsets, &zero]), &last]),
            Some("wrap") => b.op("Mod", &[&offsets, &size]),
            _ => {
                let period = b.op("Max", &[&b.add(&last, &last), &one]);
                b.sub(&last, &b.op("Abs", &[&b.sub(&b.op("Mod", &[&offsets, &period]), &last)]))
            }
        };
        x = b.gather(&x, &sources, axis);
    }
    Ok(vec![x])
}
