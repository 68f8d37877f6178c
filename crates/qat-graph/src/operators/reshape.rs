//! Operators that change the shape or the order of the axes.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{Dim, show_dims};

use super::Declared::{Int, Ints};
use super::broadcast::{strided_positions, strides};
use super::definition::Infer;
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::{Fact, normalize_axis};

/// Defines an operator that keeps the elements in their order.
const fn view(kind: &'static str, inputs: RangeInclusive<usize>, infer: Infer) -> Operator {
    Operator::new(kind, inputs, infer)
        .sized_by(&[1])
        .role(Role::Reshape)
        .evaluate(|ctx, _, shape| Ok(ctx.value(0)?.reshaped(shape)))
        .gradient_of(&[0], |g, _| Ok(g.reshape(&g.dy(), &g.shape(g.x(0)))))
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    view("Identity", 1..=1, |ctx| Ok(vec![ctx.input(0).clone()])).gradient(|g, _| Ok(g.dy())),
    view("Reshape", 2..=2, infer_reshape).attributes(&[Int("allowzero")]),
    view("Flatten", 1..=1, infer_flatten).attributes(&[Int("axis")]),
    view("Squeeze", 1..=2, infer_squeeze),
    view("Unsqueeze", 2..=2, infer_unsqueeze),
    Operator::new("Transpose", 1..=1, |ctx| {
        let x = ctx.input(0);
        Ok(vec![x.with_shape(
            permutation(ctx)?.iter().map(|&axis| x.shape[axis]),
        )])
    })
    .attributes(&[Ints("perm")])
    .role(Role::Move)
    .evaluate(|ctx, _, shape| {
        let x = ctx.value(0)?;
        let order = permutation(ctx)?;
        let steps: Vec<isize> = order.iter().map(|&axis| strides(x.shape())[axis]).collect();
        Ok(x.take(shape, strided_positions(shape, &steps, 0)))
    })
    .gradient(|g, _| {
        let order = permutation(&g.ctx)?;
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        Ok(if inverse.is_empty() {
            g.dy()
        } else {
            g.transpose(&g.dy(), &inverse)
        })
    }),
];

/// Returns, for each axis of a Transpose's output, the axis of its input.
pub fn permutation(ctx: &InferenceContext) -> Result<Vec<usize>> {
    let rank = ctx.input(0).rank();
    let Some(given) = ctx.node.ints("perm") else {
        return Ok((0..rank).rev().collect());
    };
    ensure!(
        given.len() == rank,
        "perm {given:?} does not fit a tensor of rank {rank}"
    );
    distinct_axes(given, rank)
}

/// Counts negative axes from the end, and refuses repeats.
pub fn distinct_axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes: Vec<usize> = given
        .iter()
        .map(|&axis| normalize_axis(axis, rank))
        .collect::<Result<_>>()?;
    ensure!(
        (0..axes.len()).all(|at| !axes[..at].contains(&axes[at])),
        "the axes {given:?} repeat"
    );
    Ok(axes)
}

fn infer_reshape(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let terms = ctx.input(1).terms()?;
    let target = Vec::from_iter(terms.iter().map(|&term| term?.known()));
    let mismatch = || {
        let sizes: Vec<String> = target
            .iter()
            .map(|size| size.map_or("?".into(), |size| size.to_string()))
            .collect();
        format!(
            "cannot reshape {} to [{}]",
            show_dims(&x.shape),
            sizes.join(", ")
        )
    };
    // Without `allowzero`, a 0 in the target copies the input's size.
    let is_copied = |axis: usize| target.get(axis) == Some(&Some(0)) && !ctx.node.flag("allowzero");
    let mut shape = Vec::with_capacity(target.len());
    for (axis, &size) in target.iter().enumerate() {
        shape.push(match size {
            _ if is_copied(axis) => *x.shape.get(axis).with_context(mismatch)?,
            None => terms[axis].into(),
            Some(-1) => Unknown,
            Some(size) => Known(usize::try_from(size).ok().with_context(mismatch)?),
        });
    }

    // A -1 in the target takes whatever size the others leave.
    let free_axes: Vec<usize> = (0..target.len())
        .filter(|&axis| target[axis] == Some(-1))
        .collect();
    ensure!(free_axes.len() <= 1, mismatch());
    let free_axis = free_axes.first().copied();

    // Copied axes are on both sides, so the rest can be counted even where those are unknown.
    let count = |dims: &[Dim], skipped: Option<usize>| -> Dim {
        let cancels = |axis: usize| is_copied(axis) && !dims[axis].is_known();
        let counted = (0..dims.len()).filter(|&axis| !cancels(axis) && Some(axis) != skipped);
        counted.map(|axis| dims[axis]).product()
    };
    let total = count(&x.shape, None);
    let rest = count(&shape, free_axis);
    match (free_axis, total, rest) {
        (Some(axis), Known(total), Known(rest)) => {
            ensure!(rest > 0 && total % rest == 0, mismatch());
            shape[axis] = Known(total / rest);
        }
        (Some(axis), ..) => shape[axis] = total.divided_by(rest),
        (None, ..) => ensure!(total.may_equal(rest), mismatch()),
    }
    Ok(vec![x.with_shape(shape)])
}

fn infer_flatten(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let axis = ctx.node.int("axis").unwrap_or(1);
    // Unlike other axes, this one may lie just past the last.
    let axis = if axis == x.rank() as i64 {
        x.rank()
    } else {
        x.axis(axis)?
    };
    let (outer, inner) = x.shape.split_at(axis);
    Ok(vec![x.with_shape([
        outer.iter().copied().product(),
        inner.iter().copied().product(),
    ])])
}

fn infer_squeeze(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let axes = match ctx.ints(1)? {
        Some(axes) if !axes.is_empty() => distinct_axes(&axes, x.rank())?,
        _ => (0..x.rank())
            .filter(|&axis| x.shape[axis] == Known(1))
            .collect(),
    };
    let all_ones = axes.iter().all(|&axis| x.shape[axis].may_equal(Known(1)));
    ensure!(
        all_ones,
        "cannot squeeze the axes {axes:?} of {}",
        show_dims(&x.shape)
    );
    Ok(vec![
        x.with_shape(
            (0..x.rank())
                .filter(|axis| !axes.contains(axis))
                .map(|axis| x.shape[axis]),
        ),
    ])
}

fn infer_unsqueeze(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let given = ctx.value(1)?.to_i64();
    let mut axes = distinct_axes(&given, x.rank() + given.len())?;
    axes.sort_unstable();
    let mut shape = x.shape.clone();
    for axis in axes {
        shape.insert(axis, Known(1));
    }
    Ok(vec![x.with_shape(shape)])
}
