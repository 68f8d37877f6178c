//! The layers that ONNX Runtime's optimizer fuses around a normalization or a matrix product.

use anyhow::{Result, ensure};
use qat_expr::Dim::Unknown;
use qat_expr::{DType, show_dims};

use super::Declared::{Float, Int};
use super::Operator;
use super::broadcast::{agree, check_fits};
use super::layer::{LayerKind, LayerSpec};
use super::normalization::Normalization;
use super::standardize::Statistic;
use crate::context::InferenceContext;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("com.microsoft.SkipLayerNormalization", 3..=5, |ctx, b| {
        expand_skip(ctx, b, Statistic::StandardDeviation)
    })
    .outputs(4)
    .attributes(&[Float("epsilon")])
    .parameters(&[2, 3, 4]),
    Operator::composite(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        3..=4,
        |ctx, b| expand_skip(ctx, b, Statistic::RootMeanSquare),
    )
    .outputs(4)
    .attributes(&[Float("epsilon")])
    .parameters(&[2, 3]),
    // Its second input is optional, so the expansion looks for the later ones.
    Operator::composite(
        "com.microsoft.EmbedLayerNormalization",
        1..=9,
        expand_embedding,
    )
    .outputs(3)
    .attributes(&[Float("epsilon"), Int("mask_index_type")])
    .parameters(&[2, 3, 4, 5, 6]),
    Operator::composite("com.microsoft.FusedMatMul", 2..=2, expand_matmul)
        .attributes(&[
            Float("alpha"),
            Int("transA"),
            Int("transB"),
            Int("transBatchA"),
            Int("transBatchB"),
        ])
        .layer(LayerSpec::new(LayerKind::MatrixProduct))
        .parameters(&[0, 1]),
    // The older name of FusedMatMul.
    Operator::composite("com.microsoft.TransposeMatMul", 2..=2, expand_matmul)
        .attributes(&[Float("alpha"), Int("transA"), Int("transB")])
        .layer(LayerSpec::new(LayerKind::MatrixProduct))
        .parameters(&[0, 1]),
];

/// Returns a normalization over the last axis, whose gain is the input at this position. Unless it
/// is an RMS normalization, which has none, its bias is the next input.
fn last_axis<'a>(
    ctx: &InferenceContext<'a>,
    gain_input: usize,
    statistic: Statistic,
) -> Normalization<'a> {
    let bias = match statistic {
        Statistic::StandardDeviation => ctx.node.input(gain_input + 1),
        Statistic::RootMeanSquare => None,
    };
    let epsilon = ctx.node.float("epsilon").unwrap_or(1e-12);
    Normalization {
        axes: 1,
        statistic,
        epsilon,
        gain: ctx.name(gain_input),
        bias,
    }
}

/// Expands a normalization of the sum of an input, a skip connection and an optional bias.
fn expand_skip(ctx: &InferenceContext, b: &Builder, statistic: Statistic) -> Result<Vec<String>> {
    check_fits(ctx, &[1, 2, 3, 4], &ctx.float_input(0)?.shape)?;
    let centers = statistic == Statistic::StandardDeviation;
    // The sum's bias follows the normalization's own inputs.
    let bias = ctx.node.input(if centers { 4 } else { 3 });
    let sum = b.add_bias(&b.add(ctx.name(0), ctx.name(1)), bias);
    let normalized = last_axis(ctx, 2, statistic).apply(b, &sum);
    let mean = if centers {
        normalized.mean
    } else {
        b.zeros(&b.shape(&normalized.mean))
    };
    Ok(vec![normalized.y, mean, normalized.inverse_deviation, sum])
}

/// Expands BERT's first layer, which sums three embeddings and normalizes the sum.
fn expand_embedding(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    const SEGMENT_IDS: usize = 1;
    const WORD_TABLE: usize = 2;
    const POSITION_TABLE: usize = 3;
    const SEGMENT_TABLE: usize = 4;
    const GAIN: usize = 5;
    const BIAS: usize = 6;
    const MASK: usize = 7;
    const POSITION_IDS: usize = 8;

    let node = ctx.node;
    let ids = ctx.name(0);
    let shape = &ctx.input(0).shape;
    for index in [WORD_TABLE, POSITION_TABLE, GAIN, BIAS] {
        ensure!(node.input(index).is_some(), "it lacks input {index}");
    }
    ensure!(
        shape.len() == 2,
        "its ids have the shape {}, not [batch, positions]",
        show_dims(shape)
    );
    ensure!(
        node.input(SEGMENT_IDS).is_some() == node.input(SEGMENT_TABLE).is_some(),
        "segment_ids and segment_embedding go together"
    );
    check_fits(ctx, &[SEGMENT_IDS, MASK, POSITION_IDS], shape)?;
    let hidden_size = ctx
        .input(WORD_TABLE)
        .shape
        .last()
        .copied()
        .unwrap_or(Unknown);
    for index in [WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE] {
        if let Some(table) = ctx.optional(index) {
            agree(&table.shape, &[Unknown, hidden_size])?;
        }
    }
    check_fits(ctx, &[GAIN, BIAS], &[hidden_size])?;

    let positions = match node.input(POSITION_IDS) {
        Some(positions) => positions.into(),
        None => b.range(&b.dim(ids, 1)),
    };
    let look_up = |table: usize, ids: &str| b.gather(ctx.name(table), ids, 0);
    let mut sum = b.add(
        &look_up(WORD_TABLE, ids),
        &look_up(POSITION_TABLE, &positions),
    );
    if let Some(segments) = node.input(SEGMENT_IDS) {
        sum = b.add(&sum, &look_up(SEGMENT_TABLE, segments));
    }
    let y = last_axis(ctx, GAIN, Statistic::StandardDeviation)
        .apply(b, &sum)
        .y;
    // Attention reads the number of ones as where each sample's padding starts.
    let mask_index = match node.input(MASK) {
        Some(mask) => {
            let is_one = b.op("Equal", &[&b.cast(mask, DType::Int64), &b.int(1)]);
            b.reduce("ReduceSum", &b.cast(&is_one, DType::Int32), &[1], false)
        }
        None => b.filled(&b.dim(ids, 0), Tensor::zeros(DType::Int32, &[1])),
    };
    Ok(vec![y, mask_index, sum])
}

fn expand_matmul(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    // Before a vector, ONNX Runtime reshapes the matrix instead of transposing it, so no answer
    // would match both it and its schema.
    let by_vector = ctx.input(0).rank() > 1 && ctx.input(1).rank() == 1;
    ensure!(
        !(by_vector && ctx.node.flag("transA")),
        "transA is not supported when B is a vector"
    );
    let operand = |index: usize, letter: &str| -> Result<String> {
        let x = ctx.name(index);
        let rank = ctx.input(index).rank();
        let mut order: Vec<usize> = (0..rank).collect();
        // With transBatch, the matrix's first axis comes before the batch axes.
        if ctx.node.flag(&format!("transBatch{letter}")) {
            ensure!(
                rank > 2,
                "transBatch{letter} needs a batch axis, and '{x}' has rank {rank}"
            );
            order[..rank - 1].rotate_left(1);
        }
        if ctx.node.flag(&format!("trans{letter}")) && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        Ok(if order.is_sorted() {
            x.into()
        } else {
            b.transpose(x, &order)
        })
    };
    let product = b.op("MatMul", &[&operand(0, "A")?, &operand(1, "B")?]);
    Ok(vec![
        b.scaled(&product, ctx.node.float("alpha").unwrap_or(1.0)),
    ])
}
