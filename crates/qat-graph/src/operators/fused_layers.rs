//! The layers that ONNX Runtime's optimizer fuses around a normalization or a matrix product.

use anyhow::{Result, ensure};

use super::Declared::{Float, Int};
use super::Operator;
use super::broadcast::agree;
use super::normalization::{Layer, check_fits, with_bias};
use crate::operators::layer::{LayerKind, LayerSpec};
use crate::{Builder, DType, Site, Tensor, show_dims};

pub const OPERATORS: &[Operator] = &[
    Operator::composite("com.microsoft.SkipLayerNormalization", 3..=5, |site, b| expand_skip(site, b, true))
        .outputs(4)
        .attributes(&[Float("epsilon")])
        .parameters(&[2, 3, 4]),
    Operator::composite("com.microsoft.SkipSimplifiedLayerNormalization", 3..=4, |site, b| expand_skip(site, b, false))
        .outputs(4)
        .attributes(&[Float("epsilon")])
        .parameters(&[2, 3]),
    // Its second input is optional, so the expansion looks for the later ones.
    Operator::composite("com.microsoft.EmbedLayerNormalization", 1..=9, expand_embedding)
        .outputs(3)
        .attributes(&[Float("epsilon"), Int("mask_index_type")])
        .parameters(&[2, 3, 4, 5, 6]),
    Operator::composite("com.microsoft.FusedMatMul", 2..=2, expand_matmul)
        .attributes(&[Float("alpha"), Int("transA"), Int("transB"), Int("transBatchA"), Int("transBatchB")])
        .layer(LayerSpec::new(LayerKind::MatrixProduct))
        .parameters(&[0, 1]),
];

/// A normalization over the last axis. Its gain is at this position, and its bias next if it centers.
fn last_axis<'a>(site: &Site<'a>, gain: usize, center: bool) -> Layer<'a> {
    let (epsilon, bias) = (site.node.float("epsilon").unwrap_or(1e-12), site.node.input(gain + 1).filter(|_| center));
    Layer { axes: 1, center, epsilon, gain: site.name(gain), bias }
}

fn expand_skip(site: &Site, b: &Builder, center: bool) -> Result<Vec<String>> {
    check_fits(site, &[1, 2, 3, 4], &site.float_input(0)?.shape)?;
    let sum = with_bias(b, &b.add(site.name(0), site.name(1)), site.node.input(if center { 4 } else { 3 }));
    let [y, mean, inverse_deviation] = last_axis(site, 2, center).apply(b, &sum);
    Ok(vec![y, if center { mean } else { b.zeros(&b.shape(&mean)) }, inverse_deviation, sum])
}

fn expand_embedding(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (node, ids, shape) = (site.node, site.name(0), &site.input(0).shape);
    for index in [2, 3, 5, 6] {
        ensure!(node.input(index).is_some(), "it lacks input {index}");
    }
    ensure!(shape.len() == 2, "its ids have the shape {}, not [batch, positions]", show_dims(shape));
    ensure!(node.input(1).is_some() == node.input(4).is_some(), "segment_ids and segment_embedding go together");
    check_fits(site, &[1, 7, 8], shape)?;
    let hidden = site.input(2).shape.last().copied().flatten();
    for table in [2, 3, 4].into_iter().filter_map(|index| site.optional(index)) {
        agree(&table.shape, &[None, hidden])?;
    }
    check_fits(site, &[5, 6], &[hidden])?;

    let positions = node.input(8).map_or_else(|| b.range(&b.dim(ids, 1)), str::to_owned);
    let sum = b.add(&b.gather(site.name(2), ids, 0), &b.gather(site.name(3), &positions, 0));
    let sum = with_bias(b, &sum, node.input(1).map(|segments| b.gather(site.name(4), segments, 0)).as_deref());
    let [y, ..] = last_axis(site, 5, true).apply(b, &sum);
    // Attention reads the number of ones as where each sample's padding starts.
    let mask_index = match node.input(7) {
        Some(mask) => {
            let is_one = b.op("Equal", &[&b.cast(mask, DType::Int64), &b.int(1)]);
            b.reduce("ReduceSum", &b.cast(&is_one, DType::Int32), &[1], false)
        }
        None => b.filled(&b.dim(ids, 0), Tensor::zeros(DType::Int32, &[1])),
    };
    Ok(vec![y, mask_index, sum])
}

fn expand_matmul(site: &Site, b: &Builder) -> Result<Vec<String>> {
    // ONNX Runtime reshapes the matrix instead of transposing it there, so no answer would match both it and its schema.
    let by_vector = site.input(0).rank() > 1 && site.input(1).rank() == 1;
    ensure!(!(by_vector && site.node.flag("transA")), "transA is not supported when B is a vector");
    let operand = |index: usize, letter: &str| -> Result<String> {
        let (x, rank) = (site.name(index), site.input(index).rank());
        let mut order: Vec<usize> = (0..rank).collect();
        // With transBatch, the matrix's first axis comes before the batch axes.
        if site.node.flag(&format!("transBatch{letter}")) {
            ensure!(rank > 2, "transBatch{letter} needs a batch axis, and '{x}' has rank {rank}");
            order[..rank - 1].rotate_left(1);
        }
        if site.node.flag(&format!("trans{letter}")) && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        Ok(if order.is_sorted() { x.into() } else { b.transpose(x, &order) })
    };
    let product = b.op("MatMul", &[&operand(0, "A")?, &operand(1, "B")?]);
    Ok(vec![b.scaled(&product, site.node.float("alpha").unwrap_or(1.0))])
}
