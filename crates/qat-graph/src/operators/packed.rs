//! `qat.DequantizePacked`, which turns the packed levels of a weight into floats.
//!
//! It is the way to train with frozen levels: only the scales take a gradient, and the floats need
//! not outlive the product that reads them. [`Packing`] describes the words.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::{DType, Dim, Packing, show_dims};

use super::Declared::{self, Int};
use super::Operator;
use super::broadcast::agree;
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// The operator that dequantizes. Its inputs are the words, the scales and any zero points, which
/// are floats too. All but their last axes are those of the result.
pub const DEQUANTIZE_PACKED: &str = "qat.DequantizePacked";
/// The gradient of its scales. It takes the result's gradient in the place of the scales.
pub const DEQUANTIZE_PACKED_GRAD: &str = "qat.DequantizePackedGrad";

const ZERO_POINTS: usize = 2;
const ATTRIBUTES: &[Declared] = &[Int("bits"), Int("block_size"), Int("depth")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(DEQUANTIZE_PACKED, 2..=3, |ctx| {
        let packing = packing(ctx.node)?;
        infer(ctx, packing.blocks(), packing.depth)
    })
    .attributes(ATTRIBUTES)
    .parameters(&[1])
    .settings(&[ZERO_POINTS])
    .gradient_of(&[1], |g, _| {
        let mut inputs = g.ctx.node.inputs.clone();
        inputs[1] = g.dy();
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        Ok(g.op_like(DEQUANTIZE_PACKED_GRAD, &inputs, g.ctx.node))
    })
    .body(body)
    .optional_kernel(),
    Operator::new(DEQUANTIZE_PACKED_GRAD, 2..=3, |ctx| {
        let packing = packing(ctx.node)?;
        infer(ctx, packing.depth, packing.blocks())
    })
    .attributes(ATTRIBUTES)
    .body(gradient_body)
    .optional_kernel(),
];

/// Reads the attributes of either operator.
pub fn packing(node: &Node) -> Result<Packing> {
    let size = |name: &str| {
        let value = node.int(name).filter(|value| (1..1 << 30).contains(value));
        let value = value.with_context(|| format!("it lacks a valid '{name}'"))?;
        anyhow::Ok(value as usize)
    };
    let packing = Packing {
        bits: size("bits")?,
        block_size: size("block_size")?,
        depth: size("depth")?,
    };
    ensure!(
        packing.is_valid(),
        "{} bits in blocks of {} are not supported",
        packing.bits,
        packing.block_size
    );
    Ok(packing)
}

/// Returns the node that dequantizes these inputs.
pub fn dequantize_node(inputs: &[&str], output: &str, packing: Packing) -> Node {
    Node::new(DEQUANTIZE_PACKED, inputs, &[output])
        .with("bits", packing.bits)
        .with("block_size", packing.block_size)
        .with("depth", packing.depth)
}

/// Checks the inputs, of which the second has rows of `given` floats. The result's have `made`.
fn infer(ctx: &InferenceContext, given: usize, made: usize) -> Result<Vec<Fact>> {
    let packing = packing(ctx.node)?;
    let words = ctx.input(0);
    ensure!(
        words.dtype == DType::Int64 && words.rank() > 0,
        "its words are {} of shape {}, but must be rows of int64",
        words.dtype,
        show_dims(&words.shape)
    );
    let with_rows_of = |length: usize| -> Vec<Dim> {
        [&words.shape[..words.rank() - 1], &[Known(length)]].concat()
    };
    agree(&words.shape, &with_rows_of(packing.words()))?;
    let floats = ctx.float_input(1)?;
    agree(&floats.shape, &with_rows_of(given))?;
    if ctx.optional(ZERO_POINTS).is_some() {
        let zero_points = ctx.float_input(ZERO_POINTS)?;
        agree(&zero_points.shape, &with_rows_of(packing.blocks()))?;
    }
    Ok(vec![floats.with_shape(with_rows_of(made))])
}

fn body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let packing = packing(node)?;
    let levels = centered_levels(node, b, packing);
    let blocks = b.mul(&levels, &b.unsqueeze(&node.inputs[1], &[-1]));
    let padded = reshape_rows(node, b, &blocks, &[packing.blocks() * packing.block_size]);
    Ok(vec![first_columns(b, &padded, packing.depth)])
}

fn gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let packing = packing(node)?;
    let pads = b.indices([0, packing.blocks() * packing.block_size - packing.depth]);
    let padded = b.op(
        "Pad",
        &[&node.inputs[1], &pads, &b.float(0.0), &b.ints(&[-1])],
    );
    let dy = reshape_rows(node, b, &padded, &[packing.blocks(), packing.block_size]);
    let products = b.mul(&dy, &centered_levels(node, b, packing));
    Ok(vec![b.reduce("ReduceSum", &products, &[-1], false)])
}

/// Writes the levels less their zero points, with an axis for the blocks and one within them.
fn centered_levels(node: &Node, b: &Builder, packing: Packing) -> String {
    let per_word = 64 / packing.bits;
    let powers: Vec<i64> = (0..per_word).map(|at| 1 << (at * packing.bits)).collect();
    let powers = b.ints(&powers);
    // BitShift takes no signed integers. Taking the remainder off first makes Div round down.
    let words = b.unsqueeze(&node.inputs[0], &[-1]);
    let shifted = b.div(&b.sub(&words, &b.op("Mod", &[&words, &powers])), &powers);
    let levels = b.op("Mod", &[&shifted, &b.int(1 << packing.bits)]);
    let levels = b.cast(&levels, DType::Float32);

    let rows = reshape_rows(node, b, &levels, &[packing.words() * per_word]);
    let used = first_columns(b, &rows, packing.blocks() * packing.block_size);
    let blocks = reshape_rows(node, b, &used, &[packing.blocks(), packing.block_size]);
    let zero_points = match node.input(ZERO_POINTS) {
        Some(given) => b.unsqueeze(given, &[-1]),
        None => b.float(packing.middle_level().into()),
    };
    b.sub(&blocks, &zero_points)
}

/// Gives what `x` holds for each row of the node's words this shape.
fn reshape_rows(node: &Node, b: &Builder, x: &str, shape: &[usize]) -> String {
    let rows = b.dims(&node.inputs[0], 0, Some(-1));
    b.reshape_to(x, &[&rows, &b.indices(shape.iter().copied())])
}

fn first_columns(b: &Builder, x: &str, count: usize) -> String {
    slice_axis(b, x, -1, &b.ints(&[0]), &b.indices([count]))
}
