//! Running sums.

use anyhow::{Result, ensure};

use super::Declared::Int;
use super::Operator;
use crate::{DType, Fact, Site, Tensor};

pub const OPERATORS: &[Operator] = &[Operator::new("CumSum", 2..=2, infer_running_sum)
    .attributes(&[Int("exclusive"), Int("reverse")])
    .evaluate(evaluate_running_sum)
    .gradient_of(&[0], |g, _| {
        let reversed = g.site.node.clone().with("reverse", !g.site.node.flag("reverse"));
        Ok(g.redo(&reversed, &g.dy()))
    })];

pub fn summed_axis(site: &Site) -> Result<usize> {
    let axis = site.value(1)?;
    ensure!(axis.len() == 1 && axis.dtype().is_integer(), "its axis must be a single integer");
    site.input(0).axis(axis.to_i64()[0])
}

fn infer_running_sum(site: &Site) -> Result<Vec<Fact>> {
    let x = site.input(0);
    ensure!(x.dtype.is_float() || x.dtype.is_integer(), "it cannot compute with {}", x.dtype);
    summed_axis(site)?;
    Ok(vec![x.like()])
}

fn evaluate_running_sum(site: &Site, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let x = site.value(0)?;
    Ok(match dtype.is_float() {
        true => Tensor::from_reals(dtype, shape, running_sums(site, shape, &x.to_f64(), |a, b| a + b)?),
        false => Tensor::from_integers(dtype, shape, running_sums(site, shape, &x.to_i64(), i64::wrapping_add)?),
    })
}

fn running_sums<T: Copy + Default>(site: &Site, shape: &[usize], x: &[T], add: fn(T, T) -> T) -> Result<Vec<T>> {
    let (axis, reverse, exclusive) = (summed_axis(site)?, site.node.flag("reverse"), site.node.flag("exclusive"));
    let (size, stride) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    let mut sums = vec![T::default(); x.len()];
    for start in (0..x.len()).filter(|at| at / stride % size == 0) {
        let mut total = T::default();
        for at in (0..size).map(|step| start + stride * if reverse { size - 1 - step } else { step }) {
            let next = add(total, x[at]);
            sums[at] = if exclusive { total } else { next };
            total = next;
        }
    }
    Ok(sums)
}
