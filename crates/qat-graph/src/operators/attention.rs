//! ONNX's Attention.

use anyhow::{Result, bail, ensure};

use super::Declared::{Float, Int};
use super::Operator;
use super::heads::{
    check_shapes, merge_heads, past, per_sample, positions, remember, scores, split_heads, split_shape,
};
use super::normalization::{check_fits, positive_count, with_bias};
use crate::{Builder, DType, Dim, Site};

const MASK: usize = 3;
const PAST: usize = 4;
const LENGTHS: usize = 6;

/// The mask is no setting, as a float one may be a learned position bias. Its values tell, as they do before an Add.
pub const OPERATORS: &[Operator] = &[Operator::composite("Attention", 3..=7, expand).outputs(4).attributes(&[
    Int("is_causal"),
    Int("kv_num_heads"),
    Int("left_window_size"),
    Int("q_num_heads"),
    Int("qk_matmul_output_mode"),
    Int("right_window_size"),
    Float("scale"),
    Float("softcap"),
    // Softmax runs in float32, like everything else.
    Int("softmax_precision"),
])];

fn expand(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (node, is_flat) = (site.node, site.input(0).rank() == 3);
    let with_heads = |index: usize, attribute: &str| -> Result<(String, Vec<Dim>)> {
        let (name, shape) = (site.name(index), &site.float_input(index)?.shape);
        if !is_flat {
            return Ok((name.into(), shape.clone()));
        }
        let heads = positive_count(node, attribute)?;
        Ok((split_heads(b, name, heads), split_shape(shape, heads)?))
    };
    let (query, query_shape) = with_heads(0, "q_num_heads")?;
    let ((key, key_shape), (value, value_shape)) = (with_heads(1, "kv_num_heads")?, with_heads(2, "kv_num_heads")?);
    check_shapes(&query_shape, &key_shape, &value_shape)?;
    check_fits(site, &[MASK], &[query_shape[0], query_shape[1], query_shape[2], None])?;
    let ([key, value], past_length) = remember(b, past(site, PAST)?, [key, value]);
    let is_grouped = query_shape[1].is_none() || query_shape[1] != key_shape[1];
    let for_each_head = |x: &str| if is_grouped { repeat_heads(b, x, &query) } else { x.into() };

    let raw = scores(b, &query, &for_each_head(&key), node.float("scale"));
    let capped = match node.float("softcap").filter(|&cap| cap > 0.0) {
        Some(cap) => b.scaled(&b.op("Tanh", &[&b.div(&raw, &b.float(cap))]), cap),
        None => raw.clone(),
    };
    let bias = bias(site, b, &query, &key, &past_length)?;
    // A query that sees no key gives zeros. Its bias is cleared first, so that neither pass meets a NaN.
    let may_be_blind = [MASK, LENGTHS].iter().any(|&at| node.input(at).is_some()) || window(site, "left")?.is_some();
    let blind = (bias.as_deref().filter(|_| may_be_blind))
        .map(|bias| b.op("Equal", &[&b.reduce("ReduceMax", bias, &[-1], true), &b.float(f32::NEG_INFINITY)]));
    let cleared = |x: &str| blind.as_ref().map_or_else(|| x.into(), |blind| b.op("Where", &[blind, &b.float(0.0), x]));
    let weights = b.op("Softmax", &[&with_bias(b, &capped, bias.as_deref().map(cleared).as_deref())]);
    let y = cleared(&b.op("MatMul", &[&weights, &for_each_head(&value)]));

    let shown = match node.int("qk_matmul_output_mode").unwrap_or(0) {
        0 => raw,
        1 => capped,
        2 => with_bias(b, &capped, bias.as_deref()),
        3 => cleared(&weights),
        mode => bail!("qk_matmul_output_mode = {mode} is not valid"),
    };
    Ok(vec![if is_flat { merge_heads(b, &y) } else { y }, key, value, shown])
}

/// Copies each head of keys or values for the neighbouring query heads that share it.
fn repeat_heads(b: &Builder, x: &str, query: &str) -> String {
    let copies = b.concat(&[&b.div(&b.dim(query, 1), &b.dim(x, 1)), &b.ints(&[1, 1])], 0);
    let repeated = b.op("Expand", &[&b.unsqueeze(x, &[2]), &copies]);
    b.reshape_to(&repeated, &[&b.dims(query, 0, Some(2)), &b.dims(x, 2, None)])
}

/// How far a query sees to this side, if that is limited.
fn window(site: &Site, side: &str) -> Result<Option<i64>> {
    let size = site.node.int(&format!("{side}_window_size")).unwrap_or(-1);
    ensure!(size >= -1, "{side}_window_size = {size} is not valid");
    Ok((size >= 0).then_some(size))
}

/// What is added to the scores: the mask, and minus infinity for each key that a query does not see.
fn bias(site: &Site, b: &Builder, query: &str, key: &str, past_length: &str) -> Result<Option<String>> {
    let lengths = site.node.input(LENGTHS).map(|lengths| per_sample(b, lengths, query));
    ensure!(lengths.is_none() || site.optional(PAST).is_none(), "nonpad_kv_seqlen cannot be used with past_key");
    let first_query = lengths.as_ref().map_or_else(|| past_length.into(), |lengths| b.sub(lengths, &b.dim(query, 2)));
    let keys = positions(b, key);
    let ahead = b.sub(&keys, &b.add(&b.unsqueeze(&positions(b, query), &[1]), &first_query));
    let right = window(site, "right")?;
    let right = if site.node.flag("is_causal") { Some(0) } else { right };
    let limits = [
        right.map(|size| b.op("LessOrEqual", &[&ahead, &b.int(size)])),
        window(site, "left")?.map(|size| b.op("GreaterOrEqual", &[&ahead, &b.int(-size)])),
        lengths.map(|lengths| b.op("Less", &[&keys, &lengths])),
    ];
    let seen = limits.into_iter().flatten().reduce(|first, second| b.op("And", &[&first, &second]));
    let mask = site.optional(MASK).map(|_| additive_mask(site, b, key)).transpose()?;
    Ok(match seen {
        Some(seen) => Some(hide_unless(b, &seen, &mask.unwrap_or_else(|| b.float(0.0)))),
        None => mask,
    })
}

fn hide_unless(b: &Builder, seen: &str, bias: &str) -> String {
    b.op("Where", &[seen, bias, &b.float(f32::NEG_INFINITY)])
}

/// Keys beyond the end of the mask are hidden.
fn additive_mask(site: &Site, b: &Builder, key: &str) -> Result<String> {
    let (name, fact, zero) = (site.name(MASK), site.input(MASK), b.ints(&[0]));
    ensure!(fact.rank() > 0, "its mask '{name}' has no axis for the keys");
    let mask = match fact.dtype {
        DType::Bool => hide_unless(b, name, &b.float(0.0)),
        DType::Float32 => name.into(),
        _ => b.cast(name, DType::Float32),
    };
    let missing = b.op("Max", &[&b.sub(&b.dim(key, 2), &b.dim(name, -1)), &zero]);
    Ok(b.op("Pad", &[&mask, &b.concat(&[&zero, &missing], 0), &b.float(f32::NEG_INFINITY), &b.ints(&[-1])]))
}
