//! TfIdfVectorizer, which counts the n-grams of a sequence of tokens.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::{DType, show_dims};

use super::Declared::{Choice, Floats, Int, Ints};
use super::Operator;
use super::attributes::positive_count;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Node;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::new("TfIdfVectorizer", 1..=1, infer)
    .attributes(&[
        Int("max_gram_length"),
        Int("max_skip_count"),
        Int("min_gram_length"),
        Choice("mode", &["TF", "IDF", "TFIDF"]),
        Ints("ngram_counts"),
        Ints("ngram_indexes"),
        Ints("pool_int64s"),
        Floats("weights"),
    ])
    .evaluate(evaluate)
    .zero_gradient()];

/// Returns the column of the output that counts each n-gram.
fn columns(node: &Node) -> Result<HashMap<&[i64], usize>> {
    let list = |name| {
        node.ints(name)
            .with_context(|| format!("it lacks the attribute '{name}'"))
    };
    let pool = list("pool_int64s")?;
    let starts = list("ngram_counts")?;
    let mut grams = Vec::new();
    for (index, &start) in starts.iter().enumerate() {
        let end = starts
            .get(index + 1)
            .map_or(pool.len(), |&end| end as usize);
        let same_length = pool
            .get(start as usize..end)
            .context("ngram_counts does not fit its pool")?;
        grams.extend(same_length.chunks_exact(index + 1));
    }
    let indexes = list("ngram_indexes")?;
    ensure!(
        indexes.len() == grams.len() && indexes.iter().all(|&index| index >= 0),
        "ngram_indexes does not fit its {} n-grams",
        grams.len()
    );
    Ok(grams
        .into_iter()
        .zip(indexes.iter().map(|&index| index as usize))
        .collect())
}

fn infer(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    ensure!(
        x.dtype.is_integer() && (1..=2).contains(&x.rank()),
        "it cannot count in {} of shape {}",
        x.dtype,
        show_dims(&x.shape)
    );
    let width = columns(ctx.node)?
        .into_values()
        .max()
        .map_or(0, |last| last + 1);
    let rows = x.shape[..x.rank() - 1].iter().copied();
    Ok(vec![Fact::new(DType::Float32, rows.chain([Known(width)]))])
}

fn evaluate(ctx: &InferenceContext, _: DType, shape: &[usize]) -> Result<Tensor> {
    let node = ctx.node;
    let columns = columns(node)?;
    let x = ctx.value(0)?;
    let length = x.shape()[shape.len() - 1];
    let width = shape[shape.len() - 1];
    let sizes = positive_count(node, "min_gram_length")?
        ..=positive_count(node, "max_gram_length")?.min(length);
    let max_step = (node.int("max_skip_count").unwrap_or(0).max(0) as usize).min(length) + 1;
    let weights = node
        .floats("weights")
        .filter(|_| node.text("mode") != Some("TF"));
    let mut scores = vec![0.0; shape.iter().product()];
    let tokens = x.to_i64();
    let mut gram = Vec::new();
    for (tokens, scores) in tokens
        .chunks(length.max(1))
        .zip(scores.chunks_mut(width.max(1)))
    {
        for size in sizes.clone() {
            // Skipping makes no difference to a single token.
            for step in 1..=if size == 1 { 1 } else { max_step } {
                for start in 0..length.saturating_sub((size - 1) * step) {
                    gram.clear();
                    gram.extend(tokens[start..].iter().step_by(step).take(size));
                    let Some(&column) = columns.get(gram.as_slice()) else {
                        continue;
                    };
                    let weight = weights
                        .and_then(|all| all.get(column))
                        .copied()
                        .unwrap_or(1.0);
                    let is_counted = node.text("mode") != Some("IDF");
                    scores[column] = weight + if is_counted { scores[column] } else { 0.0 };
                }
            }
        }
    }
    Ok(Tensor::from_f32(shape, scores))
}
