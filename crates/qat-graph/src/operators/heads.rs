//! The steps that all attention operators share. Tensors with heads are `[batch, heads, positions, head size]`.

use anyhow::{Context, Result, bail, ensure};

use super::broadcast::agree;
use crate::{Builder, DType, Dim, Site, show_dims};

const HEADS_FIRST: &[usize] = &[0, 2, 1, 3];

/// The shape that an input of `[batch, positions, hidden]` has once it is split into heads.
pub fn split_shape(shape: &[Dim], heads: usize) -> Result<Vec<Dim>> {
    let &[batch, positions, hidden] = shape else {
        bail!("it needs a shape of [batch, positions, hidden], not {}", show_dims(shape));
    };
    ensure!(
        hidden.is_none_or(|size| size.is_multiple_of(heads)),
        "{} does not split into {heads} heads",
        show_dims(shape)
    );
    Ok(vec![batch, Some(heads), positions, hidden.map(|size| size / heads)])
}

pub fn split_heads(b: &Builder, x: &str, heads: usize) -> String {
    let heads = b.indices([heads]);
    b.transpose(&b.reshape_to(x, &[&b.dims(x, 0, Some(2)), &heads, &b.div(&b.dim(x, 2), &heads)]), HEADS_FIRST)
}

pub fn merge_heads(b: &Builder, x: &str) -> String {
    let hidden = b.mul(&b.dim(x, 1), &b.dim(x, 3));
    b.reshape_to(&b.transpose(x, HEADS_FIRST), &[&b.dim(x, 0), &b.dim(x, 2), &hidden])
}

/// Checks the shapes of queries, keys and values with heads, where MatMul would broadcast them.
pub fn check_shapes(query: &[Dim], key: &[Dim], value: &[Dim]) -> Result<()> {
    let mismatch = || {
        let [query, key, value] = [query, key, value].map(show_dims);
        format!("queries of shape {query}, keys of shape {key} and values of shape {value} do not fit together")
    };
    ensure!([query, key, value].iter().all(|shape| shape.len() == 4), mismatch());
    agree(&[query[0], None, None, query[3]], key).and(agree(&key[..3], &value[..3])).with_context(mismatch)?;
    let shared_evenly = query[1].zip(key[1]).is_none_or(|(heads, shared)| shared > 0 && heads.is_multiple_of(shared));
    ensure!(shared_evenly, mismatch());
    Ok(())
}

/// The inputs at `first` and after it, which hold the keys and values of earlier positions.
pub fn past<'a>(site: &Site<'a>, first: usize) -> Result<Option<[&'a str; 2]>> {
    let (key, value) = (site.node.input(first), site.node.input(first + 1));
    ensure!(key.is_some() == value.is_some(), "past_key and past_value must be given together");
    Ok(key.zip(value).map(Into::into))
}

/// The keys and values of all positions so far, and how many of those are past.
pub fn remember(b: &Builder, past: Option<[&str; 2]>, new: [String; 2]) -> ([String; 2], String) {
    let Some(past) = past else { return (new, b.ints(&[0])) };
    ([0, 1].map(|at| b.concat(&[past[at], &new[at]], 2)), b.dim(past[0], 2))
}

/// Each query times each key. The scale goes on the queries, which are usually fewer numbers than the scores.
pub fn scores(b: &Builder, query: &str, key: &str, scale: Option<f32>) -> String {
    let by_head_size = || b.op("Reciprocal", &[&b.op("Sqrt", &[&b.cast(&b.dim(query, 3), DType::Float32)])]);
    let scaled = b.mul(query, &scale.map_or_else(by_head_size, |scale| b.float(scale)));
    b.op("MatMul", &[&scaled, &b.swap_axes(key, 4, 2, 3)])
}

/// The positions of a tensor with heads.
pub fn positions(b: &Builder, x: &str) -> String {
    b.range(&b.dim(x, 2))
}

/// Shapes one value per sample so that it broadcasts over the scores.
pub fn per_sample(b: &Builder, values: &str, query: &str) -> String {
    b.reshape_to(&b.cast(values, DType::Int64), &[&b.dim(query, 0), &b.ints(&[1, 1, 1])])
}
