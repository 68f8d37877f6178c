//! Matrix products.

use anyhow::{Result, ensure};

use super::Declared::{Float, Int};
use super::broadcast::{agree, broadcast, common_type};
use super::{Backward, Operator};
use crate::operators::layer::{LayerKind, LayerSpec};
use crate::{Builder, Dim, Fact, Site, show_dims};

pub const OPERATORS: &[Operator] = &[
    Operator::new("MatMul", 2..=2, infer_matmul)
        .layer(LayerSpec::new(LayerKind::MatrixProduct))
        .parameters(&[0, 1])
        .gradient(|g, input| Ok(matmul_gradient(g, input))),
    Operator::new("Gemm", 2..=3, infer_gemm)
        .attributes(&[Float("alpha"), Float("beta"), Int("transA"), Int("transB")])
        .layer(LayerSpec::new(LayerKind::MatrixProduct).with_bias(2))
        .parameters(&[0, 1, 2])
        .expand_for(|site| site.input(0).rank() != 2, |site, b| Ok(vec![gemm_as_matmul(site, b)]))
        .gradient(|g, input| Ok(gemm_gradient(g, input))),
];

fn check_depth(site: &Site, left: Dim, right: Dim) -> Result<()> {
    let (a, b) = (show_dims(&site.input(0).shape), show_dims(&site.input(1).shape));
    ensure!(left.is_none() || right.is_none() || left == right, "cannot multiply {a} by {b}");
    Ok(())
}

fn infer_matmul(site: &Site) -> Result<Vec<Fact>> {
    let (a, b) = (site.float_input(0)?, site.input(1));
    ensure!(a.rank() > 0 && b.rank() > 0, "it cannot multiply scalars");
    let (a_batch, a_matrix) = a.shape.split_at(a.rank().saturating_sub(2));
    let (b_batch, b_matrix) = b.shape.split_at(b.rank().saturating_sub(2));
    let (rows, depth) = a_matrix.split_at(a_matrix.len() - 1);
    check_depth(site, depth[0], b_matrix[0])?;
    Ok(vec![Fact::new(common_type(site.present())?, [&broadcast(a_batch, b_batch)?, rows, &b_matrix[1..]].concat())])
}

fn matmul_gradient(g: &Backward, input: usize) -> String {
    // A vector is a matrix of one row on the left, or of one column on the right.
    let (mut a, mut b, mut dy) = (g.x(0).to_owned(), g.x(1).to_owned(), g.dy());
    if g.rank(1) == 1 {
        (b, dy) = (g.unsqueeze(&b, &[-1]), g.unsqueeze(&dy, &[-1]));
    }
    if g.rank(0) == 1 {
        (a, dy) = (g.unsqueeze(&a, &[-2]), g.unsqueeze(&dy, &[-2]));
    }
    let transposed = |x: &str, rank: usize| g.swap_axes(x, rank.max(2), rank.max(2) - 2, rank.max(2) - 1);
    let gradient = match input {
        0 => g.sum_like(&g.op("MatMul", &[&dy, &transposed(&b, g.rank(1))]), &a),
        // One product over all rows, instead of one per batch and then a sum.
        _ if g.rank(1) <= 2 => {
            let rows = |x: &str| g.op_with("Flatten", &[x], &[("axis", (-1).into())]);
            g.op_with("Gemm", &[&rows(&a), &rows(&dy)], &[("transA", 1.into())])
        }
        _ => g.sum_like(&g.op("MatMul", &[&transposed(&a, g.rank(0)), &dy]), &b),
    };
    if g.rank(input) == 1 { g.reshape(&gradient, &g.shape(g.x(input))) } else { gradient }
}

fn infer_gemm(site: &Site) -> Result<Vec<Fact>> {
    let (a, b) = (site.float_input(0)?, site.input(1));
    ensure!(a.rank() > 0 && b.rank() == 2, "cannot multiply {} by {}", show_dims(&a.shape), show_dims(&b.shape));
    let (mut shape, last, trans_b) = (a.shape.clone(), a.rank() - 1, usize::from(site.node.flag("transB")));
    if site.node.flag("transA") {
        shape.swap(last.saturating_sub(1), last);
    }
    check_depth(site, shape[last], b.shape[trans_b])?;
    shape[last] = b.shape[1 - trans_b];
    if let Some(bias) = site.optional(2) {
        agree(&broadcast(&shape, &bias.shape)?, &shape)?;
    }
    Ok(vec![Fact::new(common_type(site.present())?, shape)])
}

/// From opset 29, the left operand need not be a matrix.
fn gemm_as_matmul(site: &Site, b: &Builder) -> String {
    let operand = |index: usize, transpose: &str| match site.input(index).rank() {
        rank @ 2.. if site.node.flag(transpose) => b.swap_axes(site.name(index), rank, rank - 2, rank - 1),
        _ => site.name(index).into(),
    };
    let [alpha, beta] = ["alpha", "beta"].map(|name| site.node.float(name).unwrap_or(1.0));
    let product = b.scaled(&b.op("MatMul", &[&operand(0, "transA"), &operand(1, "transB")]), alpha);
    match site.node.input(2) {
        Some(bias) if beta != 0.0 => b.add(&product, &b.scaled(bias, beta)),
        _ => product,
    }
}

fn gemm_gradient(g: &Backward, input: usize) -> String {
    let node = g.site.node;
    let (a, b, dy, trans_a, trans_b) = (g.x(0), g.x(1), g.dy(), node.flag("transA"), node.flag("transB"));
    let product = |left: &str, trans_left: bool, right: &str, trans_right: bool| {
        let alpha = node.float("alpha").unwrap_or(1.0);
        let attributes = [("alpha", alpha.into()), ("transA", trans_left.into()), ("transB", trans_right.into())];
        g.op_with("Gemm", &[left, right], &attributes)
    };
    match input {
        0 if trans_a => product(b, trans_b, &dy, true),
        0 => product(&dy, false, b, !trans_b),
        1 if trans_b => product(&dy, true, a, trans_a),
        1 => product(a, !trans_a, &dy, false),
        _ => g.scaled(&g.unbroadcast(&dy, 2), node.float("beta").unwrap_or(1.0)),
    }
}
