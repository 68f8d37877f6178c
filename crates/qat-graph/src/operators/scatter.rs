//! Writing updates into a copy of a tensor. Each form becomes a scatter of the rows of a matrix.

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::{self, Choice, Int};
use super::broadcast::{agree, common_type};
use super::gather::{check_index_type, checked_index};
use super::indexing::{element_coordinates, product_of_sizes, row_positions, tuple_coordinates};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

const REDUCTION: Declared = Choice("reduction", &["none", "add", "mul", "max", "min", "mean"]);

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("ScatterElements", 3..=3, expand_scatter_elements)
        .attributes(&[Int("axis"), REDUCTION]),
    Operator::composite("ScatterND", 3..=3, expand_scatter_nd).attributes(&[REDUCTION]),
    // Inputs: a matrix, a vector of its rows, and a matrix of their updates.
    Operator::new("qat.ScatterRows", 3..=3, infer_rows)
        .attributes(&[Choice("reduction", &["none", "add", "mul", "max", "min"])])
        .evaluate(evaluate_rows)
        .gradient_of(&[0, 2], |g, input| Ok(rows_gradient(g, input)))
        .body(rows_body),
];

/// Returns how a scatter combines an update with the element that is there: `none` replaces it.
pub fn reduction(node: &Node) -> &str {
    node.text("reduction").unwrap_or("none")
}

fn scatter(b: &Builder, reduction: &str, x: &str, rows: &str, updates: &str) -> String {
    b.op_with(
        "qat.ScatterRows",
        &[x, rows, updates],
        &[("reduction", reduction.into())],
    )
}

fn expand_scatter_elements(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let coordinates = element_coordinates(ctx, b)?;
    agree(&ctx.input(1).shape, &ctx.input(2).shape)?;
    let rows = row_positions(b, ctx.name(0), &coordinates);
    scatter_as_rows(ctx, b, &rows, coordinates.len())
}

fn expand_scatter_nd(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let coordinates = tuple_coordinates(ctx, b)?;
    let indices = &ctx.input(1).shape;
    let updates = [
        &indices[..indices.len() - 1],
        &ctx.input(0).shape[coordinates.len()..],
    ]
    .concat();
    agree(&updates, &ctx.input(2).shape)?;
    let rows = row_positions(b, ctx.name(0), &coordinates);
    // Tuples of length 0 all address the one row.
    let rows = b.op("Expand", &[&rows, &b.dims(ctx.name(1), 0, Some(-1))]);
    scatter_as_rows(ctx, b, &rows, coordinates.len())
}

/// Writes the node as a scatter into a matrix whose rows are the first `axes` axes of the input.
/// `rows` holds the row that each update goes to.
fn scatter_as_rows(
    ctx: &InferenceContext,
    b: &Builder,
    rows: &str,
    axes: usize,
) -> Result<Vec<String>> {
    let x = ctx.name(0);
    let dtype = common_type([ctx.input(0), ctx.input(2)])?;
    let height = product_of_sizes(b, x, 0, Some(axes as i64));
    let width = product_of_sizes(b, x, axes as i64, None);
    let count = product_of_sizes(b, rows, 0, None);
    let widened = |x: &str| {
        if dtype.is_float() {
            x.into()
        } else {
            b.cast(x, DType::Int64)
        }
    };
    let matrix = b.reshape_to(&widened(x), &[&height, &width]);
    let rows = b.reshape(rows, &count);
    let updates = b.reshape_to(&widened(ctx.name(2)), &[&count, &width]);

    let mut result = if reduction(ctx.node) == "mean" {
        ensure!(dtype != DType::Bool, "it cannot take the mean of booleans");
        let one = Tensor::scalar(1.0).cast(if dtype.is_float() {
            dtype
        } else {
            DType::Int64
        });
        let ones = |length: &str| b.filled(&b.concat(&[length, &b.ints(&[1])], 0), one.clone());
        let mut sum = scatter(b, "add", &matrix, &rows, &updates);
        let terms = scatter(b, "add", &ones(&height), &rows, &ones(&count));
        if !dtype.is_float() {
            // The mean of integers rounds down, and Div rounds toward zero.
            sum = b.sub(&sum, &b.op("Mod", &[&sum, &terms]));
        }
        b.div(&sum, &terms)
    } else {
        scatter(b, reduction(ctx.node), &matrix, &rows, &updates)
    };
    if !dtype.is_float() {
        result = b.cast(&result, dtype);
    }
    Ok(vec![b.reshape(&result, &b.shape(x))])
}

/// Writes ScatterRows with ScatterElements. onnxruntime's ScatterND applies updates in parallel,
/// which loses some where rows repeat.
fn rows_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [x, rows, updates] = node.first_inputs();
    let indices = b.op("Expand", &[&b.unsqueeze(rows, &[1]), &b.shape(updates)]);
    Ok(vec![b.op_like(
        "ScatterElements",
        &[x, &indices, updates],
        node,
    )])
}

fn infer_rows(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let rows = ctx.input(1);
    let updates = ctx.input(2);
    check_index_type(rows)?;
    common_type([x, updates])?;
    ensure!(
        x.rank() == 2 && rows.rank() == 1,
        "it needs a matrix and a vector of rows"
    );
    agree(&updates.shape, &[rows.shape[0], x.shape[1]])?;
    Ok(vec![x.like()])
}

fn evaluate_rows(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let updates = ctx.value(2)?;
    let rows: Vec<usize> = ctx
        .value(1)?
        .to_i64()
        .iter()
        .map(|&i| checked_index(i, shape[0]))
        .collect::<Result<_>>()?;
    let places = rows
        .iter()
        .flat_map(|row| row * shape[1]..(row + 1) * shape[1]);
    let (reals, integers): (Combine<f64>, Combine<i64>) = match reduction(ctx.node) {
        "add" => (|a, b| a + b, i64::wrapping_add),
        "mul" => (|a, b| a * b, i64::wrapping_mul),
        "max" => (f64::max, i64::max),
        "min" => (f64::min, i64::min),
        _ => (|_, b| b, |_, b| b),
    };
    if dtype.is_float() {
        let values = updated(x.to_f64(), places, &updates.to_f64(), reals);
        Ok(Tensor::from_reals(dtype, shape, values))
    } else {
        let values = updated(x.to_i64().into(), places, &updates.to_i64(), integers);
        Ok(Tensor::from_integers(dtype, shape, values))
    }
}

/// Gives an element's new value from its old value and an update.
type Combine<T> = fn(T, T) -> T;

/// Combines each update with the element of `x` at its place.
fn updated<T: Copy>(
    mut x: Vec<T>,
    places: impl Iterator<Item = usize>,
    updates: &[T],
    combine: Combine<T>,
) -> Vec<T> {
    for (at, &update) in places.zip(updates) {
        x[at] = combine(x[at], update);
    }
    x
}

/// Writes the gradient of the matrix, which is input 0, or of the updates, which are input 2.
fn rows_gradient(g: &Backward, input: usize) -> String {
    let rows = g.x(1);
    let dy = g.dy();
    // Takes from a tensor shaped like the output the element that each one of an input goes to.
    let seen_by = |input: usize, value: &str| {
        if input == 0 {
            value.into()
        } else {
            g.gather(value, rows, 0)
        }
    };
    // Scatters a function of the updates into the same function of the matrix.
    let combined = |reduction: &str, terms: &dyn Fn(usize) -> String| {
        scatter(g, reduction, &terms(0), rows, &terms(2))
    };
    let one_where_equal = |a: &str, b: &str| g.cast(&g.op("Equal", &[a, b]), DType::Float32);
    match reduction(g.ctx.node) {
        "none" if input == 0 => scatter(g, "none", &dy, rows, &g.zeros(&g.shape(g.x(2)))),
        "none" | "add" => seen_by(input, &dy),
        // The slope is the product of the other factors. Zeros are counted apart, since they
        // cannot be divided out.
        "mul" => {
            let zeros = |input| one_where_equal(g.x(input), &g.float(0.0));
            let factors = |input| g.add(g.x(input), &zeros(input));
            let scaled_product = seen_by(input, &g.mul(&dy, &combined("mul", &factors)));
            let gradient = g.div(&scaled_product, &factors(input));
            let zero_count = seen_by(input, &combined("add", &zeros));
            let no_other_zero = g.op("Equal", &[&zero_count, &zeros(input)]);
            g.only_where(&no_other_zero, &gradient)
        }
        // As in PyTorch, equal extremes share the gradient.
        _ => {
            let winners = |input| one_where_equal(g.x(input), &seen_by(input, g.y()));
            let own_winners = winners(input);
            let share = g.div(&dy, &combined("add", &winners));
            g.mul(&own_winners, &seen_by(input, &share))
        }
    }
}
