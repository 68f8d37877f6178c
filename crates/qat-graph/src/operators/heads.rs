//! The steps that all attention operators share.
//!
//! A tensor "with heads" has the shape `[batch, heads, positions, head size]`.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, Dim, show_dims};

use super::broadcast::agree;
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The permutation that exchanges the axes of positions and heads.
const HEADS_FIRST: &[usize] = &[0, 2, 1, 3];

/// Returns the shape that an input of `[batch, positions, hidden]` has once it is split into heads.
pub fn split_shape(shape: &[Dim], heads: usize) -> Result<Vec<Dim>> {
    let &[batch, positions, hidden] = shape else {
        bail!(
            "it needs a shape of [batch, positions, hidden], not {}",
            show_dims(shape)
        );
    };
    ensure!(
        hidden.known().is_none_or(|size| size.is_multiple_of(heads)),
        "{} does not split into {heads} heads",
        show_dims(shape)
    );
    Ok(vec![
        batch,
        Known(heads),
        positions,
        hidden.divided_by(Known(heads)),
    ])
}

/// Turns `[batch, positions, hidden]` into a tensor with heads.
pub fn split_heads(b: &Builder, x: &str, heads: usize) -> String {
    let heads = b.indices([heads]);
    let leading_sizes = b.dims(x, 0, Some(2));
    let head_size = b.div(&b.dim(x, 2), &heads);
    b.transpose(
        &b.reshape_to(x, &[&leading_sizes, &heads, &head_size]),
        HEADS_FIRST,
    )
}

/// Turns a tensor with heads back into `[batch, positions, hidden]`.
pub fn merge_heads(b: &Builder, x: &str) -> String {
    let hidden = b.mul(&b.dim(x, 1), &b.dim(x, 3));
    b.reshape_to(
        &b.transpose(x, HEADS_FIRST),
        &[&b.dim(x, 0), &b.dim(x, 2), &hidden],
    )
}

/// Checks the shapes of queries, keys and values with heads, where MatMul would broadcast them.
pub fn check_shapes(query: &[Dim], key: &[Dim], value: &[Dim]) -> Result<()> {
    let mismatch = || {
        let [query, key, value] = [query, key, value].map(show_dims);
        format!(
            "queries of shape {query}, keys of shape {key} and values of shape {value} \
             do not fit together"
        )
    };
    ensure!(
        [query, key, value].iter().all(|shape| shape.len() == 4),
        mismatch()
    );
    agree(&[query[0], Unknown, Unknown, query[3]], key).with_context(mismatch)?;
    agree(&key[..3], &value[..3]).with_context(mismatch)?;
    let shared_evenly = query[1]
        .known()
        .zip(key[1].known())
        .is_none_or(|(heads, shared)| shared > 0 && heads.is_multiple_of(shared));
    ensure!(shared_evenly, mismatch());
    Ok(())
}

/// The names of the keys and the values of some positions, with heads.
pub struct KeysAndValues {
    /// The keys.
    pub key: String,
    /// The values.
    pub value: String,
}

/// Returns the inputs at `first` and after it, which hold the keys and values of earlier positions.
pub fn past(ctx: &InferenceContext, first: usize) -> Result<Option<KeysAndValues>> {
    match (ctx.node.input(first), ctx.node.input(first + 1)) {
        (Some(key), Some(value)) => Ok(Some(KeysAndValues {
            key: key.into(),
            value: value.into(),
        })),
        (None, None) => Ok(None),
        _ => bail!("past_key and past_value must be given together"),
    }
}

/// Puts the past keys and values before the new ones. Also returns the number of past positions.
pub fn join_with_past(
    b: &Builder,
    past: Option<KeysAndValues>,
    new: KeysAndValues,
) -> (KeysAndValues, String) {
    let Some(past) = past else {
        return (new, b.ints(&[0]));
    };
    let key = b.concat(&[&past.key, &new.key], 2);
    let value = b.concat(&[&past.value, &new.value], 2);
    (KeysAndValues { key, value }, b.dim(&past.key, 2))
}

/// Copies each head of keys or values for the neighbouring query heads that share it.
pub fn repeat_heads(b: &Builder, x: &str, query: &str) -> String {
    let copies = b.concat(
        &[&b.div(&b.dim(query, 1), &b.dim(x, 1)), &b.ints(&[1, 1])],
        0,
    );
    let repeated = b.op("Expand", &[&b.unsqueeze(x, &[2]), &copies]);
    b.reshape_to(
        &repeated,
        &[&b.dims(query, 0, Some(2)), &b.dims(x, 2, None)],
    )
}

/// Writes the factor of the scores. The default is one over the root of the head size.
pub fn scale_of(b: &Builder, query: &str, scale: Option<f32>) -> String {
    match scale {
        Some(scale) => b.float(scale),
        None => {
            let head_size = b.cast(&b.dim(query, 3), DType::Float32);
            b.op("Reciprocal", &[&b.op("Sqrt", &[&head_size])])
        }
    }
}

/// Writes the product of each query with each key, times the [scale](scale_of).
pub fn scores(b: &Builder, query: &str, key: &str, scale: Option<f32>) -> String {
    // The queries are usually fewer numbers than the scores, so the scale goes on them.
    let scaled = b.mul(query, &scale_of(b, query, scale));
    b.op("MatMul", &[&scaled, &b.swap_axes(key, 4, 2, 3)])
}

/// Writes the index of each position of a tensor with heads.
pub fn positions(b: &Builder, x: &str) -> String {
    b.range(&b.dim(x, 2))
}

/// Shapes one value per sample so that it broadcasts over the scores.
pub fn per_sample(b: &Builder, values: &str, query: &str) -> String {
    b.reshape_to(
        &b.cast(values, DType::Int64),
        &[&b.dim(query, 0), &b.ints(&[1, 1, 1])],
    )
}
