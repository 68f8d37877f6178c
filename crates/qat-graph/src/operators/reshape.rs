//! Operators that change the shape or the order of the axes.

use anyhow::{Context, Result, ensure};

use super::Declared::{Int, Ints};
use super::broadcast::{strided_positions, strides};
use super::{Operator, Role};
use crate::{Dim, Fact, Site, normalize_axis, show_dims};

/// An operator that keeps the elements in their order.
const fn view(
    kind: &'static str,
    inputs: std::ops::RangeInclusive<usize>,
    infer: super::definition::Infer,
) -> Operator {
    Operator::new(kind, inputs, infer)
        .role(Role::Reshape)
        .evaluate(|site, _, shape| Ok(site.value(0)?.reshaped(shape)))
        .gradient_of(&[0], |g, _| Ok(g.reshape(&g.dy(), &g.shape(g.x(0)))))
}

pub const OPERATORS: &[Operator] = &[
    view("Identity", 1..=1, |site| Ok(vec![site.input(0).clone()])).gradient(|g, _| Ok(g.dy())),
    view("Reshape", 2..=2, infer_reshape).attributes(&[Int("allowzero")]),
    view("Flatten", 1..=1, infer_flatten).attributes(&[Int("axis")]),
    view("Squeeze", 1..=2, infer_squeeze),
    view("Unsqueeze", 2..=2, infer_unsqueeze),
    Operator::new("Transpose", 1..=1, |site| {
        let x = site.input(0);
        Ok(vec![x.with_shape(permutation(site)?.iter().map(|&axis| x.shape[axis]))])
    })
    .attributes(&[Ints("perm")])
    .role(Role::Move)
    .evaluate(|site, _, shape| {
        let (x, order) = (site.value(0)?, permutation(site)?);
        let steps: Vec<isize> = order.iter().map(|&axis| strides(x.shape())[axis]).collect();
        Ok(x.take(shape, strided_positions(shape, &steps, 0)))
    })
    .gradient(|g, _| {
        let order = permutation(&g.site)?;
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        Ok(if inverse.is_empty() { g.dy() } else { g.transpose(&g.dy(), &inverse) })
    }),
];

/// For each axis of a Transpose's output, the axis of its input.
pub fn permutation(site: &Site) -> Result<Vec<usize>> {
    let rank = site.input(0).rank();
    let Some(given) = site.node.ints("perm") else { return Ok((0..rank).rev().collect()) };
    ensure!(given.len() == rank, "perm {given:?} does not fit a tensor of rank {rank}");
    distinct_axes(given, rank)
}

/// Counts negative axes from the end, and refuses repeats.
pub fn distinct_axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes: Vec<usize> = given.iter().map(|&axis| normalize_axis(axis, rank)).collect::<Result<_>>()?;
    ensure!((0..axes.len()).all(|at| !axes[..at].contains(&axes[at])), "the axes {given:?} repeat");
    Ok(axes)
}

fn infer_reshape(site: &Site) -> Result<Vec<Fact>> {
    let (x, target) = (site.input(0), site.input(1).elements()?);
    let mismatch = || {
        let sizes: Vec<String> = target.iter().map(|size| size.map_or("?".into(), |size| size.to_string())).collect();
        format!("cannot reshape {} to [{}]", show_dims(&x.shape), sizes.join(", "))
    };
    let copies = |axis: usize| target.get(axis) == Some(&Some(0)) && !site.node.flag("allowzero");
    let mut shape = Vec::with_capacity(target.len());
    for (axis, &size) in target.iter().enumerate() {
        shape.push(match size {
            _ if copies(axis) => *x.shape.get(axis).with_context(mismatch)?,
            None | Some(-1) => None,
            Some(size) => Some(usize::try_from(size).ok().with_context(mismatch)?),
        });
    }

    // Copied axes are on both sides, so the rest can be counted even where those are unknown.
    let count = |dims: &[Dim], skipped: Option<usize>| -> Dim {
        let cancels = |axis: usize| Some(axis) == skipped || copies(axis) && dims[axis].is_none();
        (0..dims.len()).filter(|&axis| !cancels(axis)).try_fold(1usize, |n, axis| Some(n.saturating_mul(dims[axis]?)))
    };
    let free: Vec<usize> = (0..target.len()).filter(|&axis| target[axis] == Some(-1)).collect();
    ensure!(free.len() <= 1, mismatch());
    match (count(&x.shape, None), count(&shape, free.first().copied()), free.first()) {
        (Some(total), Some(rest), Some(&axis)) => {
            ensure!(rest > 0 && total % rest == 0, mismatch());
            shape[axis] = Some(total / rest);
        }
        (Some(total), Some(rest), None) => ensure!(total == rest, mismatch()),
        _ => {}
    }
    Ok(vec![x.with_shape(shape)])
}

fn infer_flatten(site: &Site) -> Result<Vec<Fact>> {
    let (x, axis) = (site.input(0), site.node.int("axis").unwrap_or(1));
    let (outer, inner) = x.shape.split_at(if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? });
    Ok(vec![x.with_shape([outer.iter().copied().product(), inner.iter().copied().product()])])
}

fn infer_squeeze(site: &Site) -> Result<Vec<Fact>> {
    let x = site.input(0);
    let axes = match site.ints(1)? {
        Some(axes) if !axes.is_empty() => distinct_axes(&axes, x.rank())?,
        _ => (0..x.rank()).filter(|&axis| x.shape[axis] == Some(1)).collect(),
    };
    let all_ones = axes.iter().all(|&axis| x.shape[axis].is_none_or(|size| size == 1));
    ensure!(all_ones, "cannot squeeze the axes {axes:?} of {}", show_dims(&x.shape));
    Ok(vec![x.with_shape((0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.shape[axis]))])
}

fn infer_unsqueeze(site: &Site) -> Result<Vec<Fact>> {
    let (x, given) = (site.input(0), site.value(1)?.to_i64());
    let mut axes = distinct_axes(&given, x.rank() + given.len())?;
    axes.sort_unstable();
    let mut shape = x.shape.clone();
    axes.into_iter().for_each(|axis| shape.insert(axis, Some(1)));
    Ok(vec![x.with_shape(shape)])
}
