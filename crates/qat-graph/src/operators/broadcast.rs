//! Broadcasting: its shape rule, its evaluation, Expand, and the sum that undoes it.

use anyhow::{Result, bail, ensure};

use super::{Operator, Role};
use crate::{Builder, DType, Dim, Fact, Site, Tensor, show_dims};

pub const OPERATORS: &[Operator] = &[
    Operator::new("Expand", 2..=2, |site| {
        let x = site.input(0);
        Ok(vec![x.with_shape(broadcast(&x.shape, &site.input(1).as_shape()?)?)])
    })
    .role(Role::Move)
    .evaluate(|site, _, shape| Ok(stretched(site.value(0)?, shape)))
    .gradient_of(&[0], |g, _| Ok(g.unbroadcast(&g.dy(), 0))),
    Operator::new("qat.SumToShape", 2..=2, |site| {
        let (x, shape) = (site.float_input(0)?, site.input(1).as_shape()?);
        ensure!(shape.len() <= x.rank(), "cannot sum {} to {}", show_dims(&x.shape), show_dims(&shape));
        agree(&broadcast(&x.shape, &shape)?, &x.shape)?;
        Ok(vec![x.with_shape(shape)])
    })
    .body(|node, b| Ok(vec![sum_to_shape(b, &node.inputs[0], &node.inputs[1])])),
];

/// SumToShape in standard operators.
pub fn sum_to_shape(b: &Builder, x: &str, shape: &str) -> String {
    let missing_axes = b.sub(&b.shape(&b.shape(x)), &b.shape(shape));
    let aligned = b.concat(&[&b.filled(&missing_axes, Tensor::vector(&[1])), shape], 0);
    let axes = b.reshape(&b.op("NonZero", &[&b.op("Equal", &[&aligned, &b.int(1)])]), &b.ints(&[-1]));
    b.reshape(&b.op_with("ReduceSum", &[x, &axes], &[("noop_with_empty_axes", 1.into())]), shape)
}

pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let rank = a.len().max(b.len());
    let at = |shape: &[Dim], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(Some(1), |axis| shape[axis]);
    let size = |axis| match (at(a, axis), at(b, axis)) {
        (Some(1), other) | (other, Some(1)) => Ok(other),
        (Some(x), Some(y)) if x != y => bail!("the shapes {} and {} do not broadcast", show_dims(a), show_dims(b)),
        (x, y) => Ok(x.or(y)),
    };
    (0..rank).map(size).collect()
}

/// Checks that two shapes can be the same, and returns all that they tell.
pub fn agree(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let fits = a.len() == b.len() && a.iter().zip(b).all(|(x, y)| x.is_none() || y.is_none() || x == y);
    ensure!(fits, "the shapes {} and {} must be equal", show_dims(a), show_dims(b));
    Ok(a.iter().zip(b).map(|(x, y)| x.or(*y)).collect())
}

/// The broadcast shape of all inputs.
pub fn broadcast_inputs(site: &Site) -> Result<Vec<Dim>> {
    site.present().try_fold(Vec::new(), |shape, fact| broadcast(&shape, &fact.shape))
}

/// The one type that these facts have.
pub fn common_type<'a>(facts: impl IntoIterator<Item = &'a Fact>) -> Result<DType> {
    let types: Vec<DType> = facts.into_iter().map(|fact| fact.dtype).collect();
    match types.iter().find(|&&dtype| dtype != types[0]) {
        Some(other) => bail!("its inputs mix {} and {other}", types[0]),
        None => Ok(types[0]),
    }
}

/// The shape rule of an operator on one float tensor that keeps its shape.
pub fn same_float(site: &Site) -> Result<Vec<Fact>> {
    Ok(vec![site.float_input(0)?.like()])
}

/// The shape rule of an elementwise operator on numbers of one type.
pub fn same_numbers(site: &Site) -> Result<Vec<Fact>> {
    let dtype = common_type(site.present())?;
    ensure!(dtype.is_float() || dtype.is_integer(), "it cannot compute with {dtype}");
    Ok(vec![Fact::new(dtype, broadcast_inputs(site)?)])
}

/// The row-major positions that a view with these strides reads.
pub fn strided_positions(shape: &[usize], strides: &[isize], offset: usize) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![offset], |starts, (&size, &stride)| {
        starts.iter().flat_map(|start| (0..size).map(move |i| start.wrapping_add_signed(i as isize * stride))).collect()
    })
}

pub fn strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

pub fn stretched(tensor: &Tensor, shape: &[usize]) -> Tensor {
    let mut steps = vec![0; shape.len() - tensor.shape().len()];
    steps.extend(strides(tensor.shape()).iter().zip(tensor.shape()).map(|(&step, &size)| step * isize::from(size > 1)));
    tensor.take(shape, strided_positions(shape, &steps, 0))
}

/// Evaluates a function of one float.
pub fn map_reals(site: &Site, f: fn(f64) -> f64) -> Result<Tensor> {
    let x = site.value(0)?;
    Ok(Tensor::from_reals(x.dtype(), x.shape(), x.to_f64().into_iter().map(f)))
}

/// Evaluates a function of two broadcast inputs. `integers` gives `None` where it is undefined.
pub fn zip_numbers(
    site: &Site,
    dtype: DType,
    shape: &[usize],
    reals: fn(f64, f64) -> f64,
    integers: fn(i64, i64) -> Option<i64>,
) -> Result<Tensor> {
    let (a, b) = (stretched(site.value(0)?, shape), stretched(site.value(1)?, shape));
    if a.dtype().is_float() || b.dtype().is_float() {
        return Ok(Tensor::from_reals(dtype, shape, a.to_f64().into_iter().zip(b.to_f64()).map(|(a, b)| reals(a, b))));
    }
    let combine = |(&a, &b)| integers(a, b).ok_or_else(|| anyhow::anyhow!("it is undefined for {a} and {b}"));
    let values = a.to_i64().iter().zip(b.to_i64().iter()).map(combine).collect::<Result<_>>()?;
    Ok(Tensor::from_integers(dtype, shape, values))
}
