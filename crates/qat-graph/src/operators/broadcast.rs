//! Broadcasting: its shape rule, its evaluation, Expand, and the sum that undoes it.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::Known;
use qat_expr::{DType, Dim, show_dims};

use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Expand", 2..=2, |ctx| {
        let x = ctx.input(0);
        Ok(vec![x.with_shape(broadcast(
            &x.shape,
            &ctx.input(1).as_shape()?,
        )?)])
    })
    .sized_by(&[1])
    .role(Role::Move)
    .evaluate(|ctx, _, shape| Ok(stretched(ctx.value(0)?, shape)))
    .gradient_of(&[0], |g, _| Ok(g.unbroadcast(&g.dy(), 0))),
    // Inputs: a tensor, and the shape that it was broadcast from.
    Operator::new("qat.SumToShape", 2..=2, |ctx| {
        let x = ctx.float_input(0)?;
        let shape = ctx.input(1).as_shape()?;
        ensure!(
            shape.len() <= x.rank(),
            "cannot sum {} to {}",
            show_dims(&x.shape),
            show_dims(&shape)
        );
        agree(&broadcast(&x.shape, &shape)?, &x.shape)?;
        Ok(vec![x.with_shape(shape)])
    })
    .sized_by(&[1])
    .body(|node, b| Ok(vec![sum_to_shape(b, &node.inputs[0], &node.inputs[1])])),
];

/// Writes SumToShape in standard operators.
pub fn sum_to_shape(b: &Builder, x: &str, shape: &str) -> String {
    let missing_axes = b.sub(&b.shape(&b.shape(x)), &b.shape(shape));
    let leading_ones = b.filled(&missing_axes, Tensor::vector(&[1]));
    let aligned = b.concat(&[&leading_ones, shape], 0);
    let is_summed = b.op("Equal", &[&aligned, &b.int(1)]);
    let axes = b.reshape(&b.op("NonZero", &[&is_summed]), &b.ints(&[-1]));
    let sums = b.op_with(
        "ReduceSum",
        &[x, &axes],
        &[("noop_with_empty_axes", 1.into())],
    );
    b.reshape(&sums, shape)
}

/// Returns the shape that two shapes broadcast to, as in NumPy.
pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    // The shorter shape counts as having ones in front.
    let size_at = |shape: &[Dim], axis: usize| match (axis + shape.len()).checked_sub(rank) {
        Some(own_axis) => shape[own_axis],
        None => Known(1),
    };
    let common_size = |axis| match (size_at(a, axis), size_at(b, axis)) {
        (Known(1), other) | (other, Known(1)) => Ok(other),
        (Known(x), Known(y)) if x != y => bail!(
            "the shapes {} and {} do not broadcast",
            show_dims(a),
            show_dims(b)
        ),
        (x, y) => Ok(x.or(y)),
    };
    (0..rank).map(common_size).collect()
}

/// Checks that the inputs at these positions broadcast to `shape`, and do not enlarge it. Those
/// that were left out pass.
pub fn check_fits(ctx: &InferenceContext, inputs: &[usize], shape: &[Dim]) -> Result<()> {
    for &index in inputs {
        let Some(fact) = ctx.optional(index) else {
            continue;
        };
        let fits = broadcast(shape, &fact.shape)
            .and_then(|common| agree(&common, shape))
            .is_ok();
        let name = ctx.name(index);
        let given = show_dims(&fact.shape);
        ensure!(
            fits,
            "its input '{name}' of shape {given} does not fit {}",
            show_dims(shape)
        );
    }
    Ok(())
}

/// Checks that two shapes can be the same, and returns the shape with every size that either knows.
pub fn agree(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let fits = a.len() == b.len() && a.iter().zip(b).all(|(x, y)| x.may_equal(*y));
    ensure!(
        fits,
        "the shapes {} and {} must be equal",
        show_dims(a),
        show_dims(b)
    );
    Ok(a.iter().zip(b).map(|(x, y)| x.or(*y)).collect())
}

/// Returns the shape that all inputs broadcast to.
pub fn broadcast_inputs(ctx: &InferenceContext) -> Result<Vec<Dim>> {
    ctx.present()
        .try_fold(Vec::new(), |shape, fact| broadcast(&shape, &fact.shape))
}

/// Returns the one type that these facts have, and refuses a mixture.
pub fn common_type<'a>(facts: impl IntoIterator<Item = &'a Fact>) -> Result<DType> {
    let types: Vec<DType> = facts.into_iter().map(|fact| fact.dtype).collect();
    match types.iter().find(|&&dtype| dtype != types[0]) {
        Some(other) => bail!("its inputs mix {} and {other}", types[0]),
        None => Ok(types[0]),
    }
}

/// The shape rule of an operator on one float tensor that keeps its shape.
pub fn same_float(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    Ok(vec![ctx.float_input(0)?.like()])
}

/// The shape rule of an elementwise operator on numbers of one type.
pub fn same_numbers(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let dtype = common_type(ctx.present())?;
    ensure!(
        dtype.is_float() || dtype.is_integer(),
        "it cannot compute with {dtype}"
    );
    Ok(vec![Fact::new(dtype, broadcast_inputs(ctx)?)])
}

/// Returns the position in memory of each element of a view, in the view's row-major order.
pub fn strided_positions(shape: &[usize], strides: &[isize], offset: usize) -> Vec<usize> {
    let mut positions = vec![offset];
    for (&size, &stride) in shape.iter().zip(strides) {
        let along_axis = |start: usize| {
            (0..size).map(move |step| start.wrapping_add_signed(step as isize * stride))
        };
        positions = positions.into_iter().flat_map(along_axis).collect();
    }
    positions
}

/// Returns the strides of a row-major tensor of this shape.
pub fn strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len())
        .map(|axis| shape[axis + 1..].iter().product::<usize>() as isize)
        .collect()
}

/// Broadcasts a tensor to this shape.
pub fn stretched(tensor: &Tensor, shape: &[usize]) -> Tensor {
    // A stride of 0 repeats an element along an axis.
    let mut steps = vec![0; shape.len() - tensor.shape().len()];
    for (stride, &size) in strides(tensor.shape()).into_iter().zip(tensor.shape()) {
        steps.push(if size > 1 { stride } else { 0 });
    }
    tensor.take(shape, strided_positions(shape, &steps, 0))
}

/// Applies a function of one float to each element of the first input.
pub fn map_reals(ctx: &InferenceContext, f: fn(f64) -> f64) -> Result<Tensor> {
    let x = ctx.value(0)?;
    Ok(Tensor::from_reals(
        x.dtype(),
        x.shape(),
        x.to_f64().into_iter().map(f),
    ))
}

/// Applies a function of two numbers to the broadcast inputs: `reals` if either holds floats, and
/// otherwise `integers`, which gives `None` where it is undefined.
pub fn zip_numbers(
    ctx: &InferenceContext,
    dtype: DType,
    shape: &[usize],
    reals: fn(f64, f64) -> f64,
    integers: fn(i64, i64) -> Option<i64>,
) -> Result<Tensor> {
    let a = stretched(ctx.value(0)?, shape);
    let b = stretched(ctx.value(1)?, shape);
    if a.dtype().is_float() || b.dtype().is_float() {
        let values = a
            .to_f64()
            .into_iter()
            .zip(b.to_f64())
            .map(|(a, b)| reals(a, b));
        return Ok(Tensor::from_reals(dtype, shape, values));
    }
    let combine =
        |(&a, &b)| integers(a, b).with_context(|| format!("it is undefined for {a} and {b}"));
    let values = a
        .to_i64()
        .iter()
        .zip(b.to_i64().iter())
        .map(combine)
        .collect::<Result<_>>()?;
    Ok(Tensor::from_integers(dtype, shape, values))
}
