//! Writing updates into a copy of a tensor. Each form becomes a scatter of the rows of a matrix.

use anyhow::{Result, ensure};

use super::Declared::{self, Choice, Int};
use super::broadcast::{agree, common_type};
use super::gather::{check_index_type, checked_index};
use super::indexing::{element_coordinates, product_of_sizes, row_positions, tuple_coordinates};
use super::{Backward, Operator};
use crate::{Builder, DType, Fact, Node, Site, Tensor};

const REDUCTION: Declared = Choice("reduction", &["none", "add", "mul", "max", "min", "mean"]);

pub const OPERATORS: &[Operator] = &[
    Operator::composite("ScatterElements", 3..=3, |site, b| {
        let coordinates = element_coordinates(site, b)?;
        agree(&site.input(1).shape, &site.input(2).shape)?;
        expand(site, b, &row_positions(b, site.name(0), &coordinates), coordinates.len())
    })
    .attributes(&[Int("axis"), REDUCTION]),
    Operator::composite("ScatterND", 3..=3, |site, b| {
        let (coordinates, indices) = (tuple_coordinates(site, b)?, &site.input(1).shape);
        let updates = [&indices[..indices.len() - 1], &site.input(0).shape[coordinates.len()..]].concat();
        agree(&updates, &site.input(2).shape)?;
        // Tuples of length 0 all address the one row.
        let rows = b.op("Expand", &[&row_positions(b, site.name(0), &coordinates), &b.dims(site.name(1), 0, Some(-1))]);
        expand(site, b, &rows, coordinates.len())
    })
    .attributes(&[REDUCTION]),
    // Inputs: a matrix, a vector of its rows, and a matrix of their updates.
    Operator::new("qat.ScatterRows", 3..=3, infer_rows)
        .attributes(&[Choice("reduction", &["none", "add", "mul", "max", "min"])])
        .evaluate(evaluate_rows)
        .gradient_of(&[0, 2], |g, input| Ok(rows_gradient(g, input)))
        // onnxruntime's ScatterND applies updates in parallel, which loses some where rows repeat.
        .body(|node, b| {
            let [x, rows, updates] = [0, 1, 2].map(|index| node.inputs[index].as_str());
            let indices = b.op("Expand", &[&b.unsqueeze(rows, &[1]), &b.shape(updates)]);
            Ok(vec![b.op_like("ScatterElements", &[x, &indices, updates], node)])
        }),
];

pub fn reduction(node: &Node) -> &str {
    node.text("reduction").unwrap_or("none")
}

fn scatter(b: &Builder, reduction: &str, x: &str, rows: &str, updates: &str) -> String {
    b.op_with("qat.ScatterRows", &[x, rows, updates], &[("reduction", reduction.into())])
}

/// `rows` holds positions among the first `axes` axes of the input.
fn expand(site: &Site, b: &Builder, rows: &str, axes: usize) -> Result<Vec<String>> {
    let (x, dtype) = (site.name(0), common_type([site.input(0), site.input(2)])?);
    let [height, width] =
        [(0, Some(axes as i64)), (axes as i64, None)].map(|(from, to)| product_of_sizes(b, x, from, to));
    let count = product_of_sizes(b, rows, 0, None);
    let wide = |x: &str| if dtype.is_float() { x.into() } else { b.cast(x, DType::Int64) };
    let (matrix, rows) = (b.reshape_to(&wide(x), &[&height, &width]), b.reshape(rows, &count));
    let updates = b.reshape_to(&wide(site.name(2)), &[&count, &width]);
    let result = if reduction(site.node) == "mean" {
        ensure!(dtype != DType::Bool, "it cannot take the mean of booleans");
        let one = Tensor::scalar(1.0).cast(if dtype.is_float() { dtype } else { DType::Int64 });
        let ones = |length: &str| b.filled(&b.concat(&[length, &b.ints(&[1])], 0), one.clone());
        let (sum, terms) =
            (scatter(b, "add", &matrix, &rows, &updates), scatter(b, "add", &ones(&height), &rows, &ones(&count)));
        // The mean of integers rounds down, and Div rounds toward zero.
        b.div(&if dtype.is_float() { sum } else { b.sub(&sum, &b.op("Mod", &[&sum, &terms])) }, &terms)
    } else {
        scatter(b, reduction(site.node), &matrix, &rows, &updates)
    };
    Ok(vec![b.reshape(&if dtype.is_float() { result } else { b.cast(&result, dtype) }, &b.shape(x))])
}

fn infer_rows(site: &Site) -> Result<Vec<Fact>> {
    let (x, rows, updates) = (site.input(0), site.input(1), site.input(2));
    check_index_type(rows)?;
    common_type([x, updates])?;
    ensure!(x.rank() == 2 && rows.rank() == 1, "it needs a matrix and a vector of rows");
    agree(&updates.shape, &[rows.shape[0], x.shape[1]])?;
    Ok(vec![x.like()])
}

fn evaluate_rows(site: &Site, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let (x, updates) = (site.value(0)?, site.value(2)?);
    let rows: Vec<usize> =
        site.value(1)?.to_i64().iter().map(|&i| checked_index(i, shape[0])).collect::<Result<_>>()?;
    let places = rows.iter().flat_map(|row| row * shape[1]..(row + 1) * shape[1]);
    let (reals, integers): (Combine<f64>, Combine<i64>) = match reduction(site.node) {
        "add" => (|a, b| a + b, i64::wrapping_add),
        "mul" => (|a, b| a * b, i64::wrapping_mul),
        "max" => (f64::max, i64::max),
        "min" => (f64::min, i64::min),
        _ => (|_, b| b, |_, b| b),
    };
    Ok(match dtype.is_float() {
        true => Tensor::from_reals(dtype, shape, updated(x.to_f64(), places, &updates.to_f64(), reals)),
        false => Tensor::from_integers(dtype, shape, updated(x.to_i64().into(), places, &updates.to_i64(), integers)),
    })
}

type Combine<T> = fn(T, T) -> T;

fn updated<T: Copy>(mut x: Vec<T>, places: impl Iterator<Item = usize>, updates: &[T], combine: Combine<T>) -> Vec<T> {
    for (at, &update) in places.zip(updates) {
        x[at] = combine(x[at], update);
    }
    x
}

fn rows_gradient(g: &Backward, input: usize) -> String {
    let (rows, dy) = (g.x(1), g.dy());
    // A tensor shaped like the output, at the elements of an input.
    let seen_by = |input: usize, value: &str| if input == 0 { value.into() } else { g.gather(value, rows, 0) };
    let is_equal = |a: &str, b: &str| g.cast(&g.op("Equal", &[a, b]), DType::Float32);
    let combined = |reduction: &str, terms: &dyn Fn(usize) -> String| scatter(g, reduction, &terms(0), rows, &terms(2));
    match reduction(g.site.node) {
        "none" if input == 0 => scatter(g, "none", &dy, rows, &g.zeros(&g.shape(g.x(2)))),
        "none" | "add" => seen_by(input, &dy),
        // The product of the other factors. Zeros are counted apart, since they cannot be divided out.
        "mul" => {
            let zeros = |input| is_equal(g.x(input), &g.float(0.0));
            let factors = |input| g.add(g.x(input), &zeros(input));
            let others = g.div(&seen_by(input, &g.mul(&dy, &combined("mul", &factors))), &factors(input));
            g.only_where(&g.op("Equal", &[&seen_by(input, &combined("add", &zeros)), &zeros(input)]), &others)
        }
        // As in PyTorch, equal extremes share the gradient.
        _ => {
            let winners = |input| is_equal(g.x(input), &seen_by(input, g.y()));
            g.mul(&winners(input), &seen_by(input, &g.div(&dy, &combined("add", &winners))))
        }
    }
}
