//! Operators that choose between two values by comparing positions.

use anyhow::{Result, ensure};

use super::Declared::Int;
use super::Operator;
use crate::{Builder, DType, Site, Tensor, normalize_axis};

pub const OPERATORS: &[Operator] = &[
    Operator::composite("Trilu", 1..=2, expand_triangle).attributes(&[Int("upper")]).settings(&[1]),
    Operator::composite("OneHot", 3..=3, expand_one_hot).attributes(&[Int("axis")]).settings(&[0, 1, 2]),
];

/// Where, for any type: onnxruntime has none for booleans and most integers.
fn choose(b: &Builder, dtype: DType, condition: &str, if_true: &str, if_false: &str) -> String {
    if dtype.is_float() {
        return b.op("Where", &[condition, if_true, if_false]);
    }
    b.cast(&b.op("Where", &[condition, &b.cast(if_true, DType::Int64), &b.cast(if_false, DType::Int64)]), dtype)
}

/// An input of one element, as an int64 scalar.
fn single_integer(site: &Site, b: &Builder, index: usize) -> Result<String> {
    let name = site.name(index);
    ensure!(site.input(index).count().is_none_or(|count| count == 1), "its input '{name}' must be a single number");
    Ok(b.reshape(&b.cast(name, DType::Int64), &b.ints(&[])))
}

fn expand_triangle(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (x, dtype, rank) = (site.name(0), site.input(0).dtype, site.input(0).rank());
    ensure!(rank >= 2, "its input has rank {rank}, and is no matrix");
    let edge = if site.optional(1).is_some() { single_integer(site, b, 1)? } else { b.int(0) };
    let diagonals = b.sub(&b.range(&b.dim(x, -1)), &b.unsqueeze(&b.range(&b.dim(x, -2)), &[1]));
    let side = if site.node.int("upper") == Some(0) { "LessOrEqual" } else { "GreaterOrEqual" };
    Ok(vec![choose(b, dtype, &b.op(side, &[&diagonals, &edge]), x, &b.constant(Tensor::zeros(dtype, &[])))])
}

/// An index that is out of range matches no class.
fn expand_one_hot(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (rank, values) = (site.input(0).rank() + 1, site.input(2));
    ensure!(values.rank() == 1 && values.count().is_none_or(|count| count == 2), "it needs two values, off and on");
    let axis = normalize_axis(site.node.int("axis").unwrap_or(-1), rank)?;
    let (given, depth) = (b.cast(site.name(0), DType::Int64), single_integer(site, b, 1)?);
    let indices = b.op("Where", &[&b.op("Less", &[&given, &b.int(0)]), &b.add(&given, &depth), &given]);
    let classes = b.unsqueeze(&b.range(&depth), &(1..(rank - axis) as i64).collect::<Vec<_>>());
    let is_on = b.op("Equal", &[&b.unsqueeze(&indices, &[axis as i64]), &classes]);
    let [off, on] = [0, 1].map(|at| b.gather(site.name(2), &b.int(at), 0));
    Ok(vec![choose(b, values.dtype, &is_on, &on, &off)])
}
