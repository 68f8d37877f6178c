//! Matrix products.

use anyhow::{Result, ensure};
use qat_expr::{Dim, show_dims};

use super::Declared::{Float, Int};
use super::broadcast::{agree, broadcast, common_type};
use super::layer::{LayerKind, LayerSpec};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("MatMul", 2..=2, infer_matmul)
        .layer(LayerSpec::new(LayerKind::MatrixProduct))
        .parameters(&[0, 1])
        .gradient(|g, input| Ok(matmul_gradient(g, input))),
    Operator::new("Gemm", 2..=3, infer_gemm)
        .attributes(&[Float("alpha"), Float("beta"), Int("transA"), Int("transB")])
        .layer(LayerSpec::new(LayerKind::MatrixProduct).with_bias(2))
        .parameters(&[0, 1, 2])
        .expand_for(
            |ctx| ctx.input(0).rank() != 2,
            |ctx, b| Ok(vec![gemm_as_matmul(ctx, b)]),
        )
        .gradient(|g, input| Ok(gemm_gradient(g, input))),
];

/// Checks that the two operands agree on the size of the axis that the product sums over.
fn check_depth(ctx: &InferenceContext, left: Dim, right: Dim) -> Result<()> {
    let a = show_dims(&ctx.input(0).shape);
    let b = show_dims(&ctx.input(1).shape);
    ensure!(left.may_equal(right), "cannot multiply {a} by {b}");
    Ok(())
}

fn infer_matmul(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let a = ctx.float_input(0)?;
    let b = ctx.input(1);
    ensure!(a.rank() > 0 && b.rank() > 0, "it cannot multiply scalars");
    // A vector has no rows on the left, and no columns on the right.
    let (a_batch, a_matrix) = a.shape.split_at(a.rank().saturating_sub(2));
    let (b_batch, b_matrix) = b.shape.split_at(b.rank().saturating_sub(2));
    let (rows, depth) = a_matrix.split_at(a_matrix.len() - 1);
    check_depth(ctx, depth[0], b_matrix[0])?;
    let dtype = common_type(ctx.present())?;
    let batch = broadcast(a_batch, b_batch)?;
    let columns = &b_matrix[1..];
    Ok(vec![Fact::new(dtype, [&batch, rows, columns].concat())])
}

fn matmul_gradient(g: &Backward, input: usize) -> String {
    let mut a = g.x(0).to_owned();
    let mut b = g.x(1).to_owned();
    let mut dy = g.dy();
    // A vector is a matrix of one column on the right, or of one row on the left.
    if g.rank(1) == 1 {
        b = g.unsqueeze(&b, &[-1]);
        dy = g.unsqueeze(&dy, &[-1]);
    }
    if g.rank(0) == 1 {
        a = g.unsqueeze(&a, &[-2]);
        dy = g.unsqueeze(&dy, &[-2]);
    }
    let transposed = |x: &str, given_rank: usize| {
        let rank = given_rank.max(2);
        g.swap_axes(x, rank, rank - 2, rank - 1)
    };
    let gradient = if input == 0 {
        let product = g.op("MatMul", &[&dy, &transposed(&b, g.rank(1))]);
        g.sum_like(&product, &a)
    } else if g.rank(1) <= 2 {
        // One product over all rows, instead of one per batch and then a sum.
        let rows = |x: &str| g.op_with("Flatten", &[x], &[("axis", (-1).into())]);
        g.op_with("Gemm", &[&rows(&a), &rows(&dy)], &[("transA", 1.into())])
    } else {
        let product = g.op("MatMul", &[&transposed(&a, g.rank(0)), &dy]);
        g.sum_like(&product, &b)
    };
    if g.rank(input) == 1 {
        g.reshape(&gradient, &g.shape(g.x(input)))
    } else {
        gradient
    }
}

fn infer_gemm(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let a = ctx.float_input(0)?;
    let b = ctx.input(1);
    ensure!(
        a.rank() > 0 && b.rank() == 2,
        "cannot multiply {} by {}",
        show_dims(&a.shape),
        show_dims(&b.shape)
    );
    let mut shape = a.shape.clone();
    let last = a.rank() - 1;
    let trans_b = usize::from(ctx.node.flag("transB"));
    if ctx.node.flag("transA") {
        shape.swap(last.saturating_sub(1), last);
    }
    check_depth(ctx, shape[last], b.shape[trans_b])?;
    shape[last] = b.shape[1 - trans_b];
    if let Some(bias) = ctx.optional(2) {
        agree(&broadcast(&shape, &bias.shape)?, &shape)?;
    }
    Ok(vec![Fact::new(common_type(ctx.present())?, shape)])
}

/// Writes a Gemm with MatMul. From opset 29, its left operand need not be a matrix.
fn gemm_as_matmul(ctx: &InferenceContext, b: &Builder) -> String {
    let operand = |index: usize, transpose: &str| match ctx.input(index).rank() {
        rank @ 2.. if ctx.node.flag(transpose) => {
            b.swap_axes(ctx.name(index), rank, rank - 2, rank - 1)
        }
        _ => ctx.name(index).into(),
    };
    let alpha = ctx.node.float("alpha").unwrap_or(1.0);
    let beta = ctx.node.float("beta").unwrap_or(1.0);
    let product = b.scaled(
        &b.op("MatMul", &[&operand(0, "transA"), &operand(1, "transB")]),
        alpha,
    );
    match ctx.node.input(2) {
        Some(bias) if beta != 0.0 => b.add(&product, &b.scaled(bias, beta)),
        _ => product,
    }
}

/// A matrix that a Gemm multiplies, as it is or transposed.
#[derive(Clone, Copy)]
struct Operand<'a> {
    name: &'a str,
    is_transposed: bool,
}

impl Operand<'_> {
    fn transposed(self) -> Self {
        Self {
            is_transposed: !self.is_transposed,
            ..self
        }
    }
}

fn gemm_gradient(g: &Backward, input: usize) -> String {
    let node = g.ctx.node;
    let a = Operand {
        name: g.x(0),
        is_transposed: node.flag("transA"),
    };
    let b = Operand {
        name: g.x(1),
        is_transposed: node.flag("transB"),
    };
    let dy = Operand {
        name: &g.dy(),
        is_transposed: false,
    };
    let gemm = |left: Operand, right: Operand| {
        let attributes = [
            ("alpha", node.float("alpha").unwrap_or(1.0).into()),
            ("transA", left.is_transposed.into()),
            ("transB", right.is_transposed.into()),
        ];
        g.op_with("Gemm", &[left.name, right.name], &attributes)
    };
    // The gradient of an input that is stored transposed is transposed too.
    match input {
        0 if a.is_transposed => gemm(b, dy.transposed()),
        0 => gemm(dy, b.transposed()),
        1 if b.is_transposed => gemm(dy.transposed(), a),
        1 => gemm(a.transposed(), dy),
        _ => g.scaled(
            &g.unbroadcast(dy.name, 2),
            node.float("beta").unwrap_or(1.0),
        ),
    }
}
