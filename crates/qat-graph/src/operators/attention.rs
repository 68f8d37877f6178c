//! ONNX's Attention.

use anyhow::{Result, bail, ensure};
use qat_expr::Dim::Unknown;
use qat_expr::{DType, Dim};

use super::Declared::{self, Float, Int};
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::check_fits;
use super::heads::{
    KeysAndValues, check_shapes, join_with_past, merge_heads, past, per_sample, positions,
    repeat_heads, scores, split_heads, split_shape,
};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The position of the input `attn_mask`.
const MASK: usize = 3;
/// The position of the input `past_key`, which `past_value` follows.
const PAST: usize = 4;
/// The position of the input `nonpad_kv_seqlen`.
const LENGTHS: usize = 6;

/// The operators of this family.
///
/// The mask is not declared a setting, as a float one may be a learned position bias. Its values
/// tell which it is, as they do for a mask before an Add.
pub(super) const OPERATORS: &[Operator] = &[Operator::composite("Attention", 3..=7, expand)
    .outputs(4)
    .attributes(ATTRIBUTES)];

const ATTRIBUTES: &[Declared] = &[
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
];

fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let node = ctx.node;
    let (query, query_shape) = with_heads(ctx, b, 0, "q_num_heads")?;
    let (key, key_shape) = with_heads(ctx, b, 1, "kv_num_heads")?;
    let (value, value_shape) = with_heads(ctx, b, 2, "kv_num_heads")?;
    check_shapes(&query_shape, &key_shape, &value_shape)?;
    check_fits(
        ctx,
        &[MASK],
        &[query_shape[0], query_shape[1], query_shape[2], Unknown],
    )?;
    let (present, past_length) = join_with_past(b, past(ctx, PAST)?, KeysAndValues { key, value });
    let is_grouped = !query_shape[1].is_known() || query_shape[1] != key_shape[1];
    let for_each_head = |x: &str| {
        if is_grouped {
            repeat_heads(b, x, &query)
        } else {
            x.into()
        }
    };

    let raw = scores(b, &query, &for_each_head(&present.key), node.float("scale"));
    let capped = match node.float("softcap") {
        Some(cap) if cap > 0.0 => b.scaled(&b.op("Tanh", &[&b.div(&raw, &b.float(cap))]), cap),
        _ => raw.clone(),
    };
    let bias = score_bias(ctx, b, &query, &present.key, &past_length)?;

    // A query that sees no key gives zeros. Its bias is cleared first, so that neither the forward
    // nor the backward pass meets a NaN.
    let sees_no_key = queries_without_keys(ctx, b, bias.as_deref())?;
    let cleared = |x: &str| match &sees_no_key {
        Some(sees_no_key) => b.op("Where", &[sees_no_key, &b.float(0.0), x]),
        None => x.into(),
    };
    let cleared_bias = bias.as_deref().map(cleared);
    let weights = b.op("Softmax", &[&b.add_bias(&capped, cleared_bias.as_deref())]);
    let y = cleared(&b.op("MatMul", &[&weights, &for_each_head(&present.value)]));

    let qk_output = match node.int("qk_matmul_output_mode").unwrap_or(0) {
        0 => raw,
        1 => capped,
        2 => b.add_bias(&capped, bias.as_deref()),
        3 => cleared(&weights),
        mode => bail!("qk_matmul_output_mode = {mode} is not valid"),
    };
    let y = if is_flat(ctx) { merge_heads(b, &y) } else { y };
    Ok(vec![y, present.key, present.value, qk_output])
}

/// Whether the inputs are `[batch, positions, hidden]`, and not yet split into heads.
fn is_flat(ctx: &InferenceContext) -> bool {
    ctx.input(0).rank() == 3
}

/// Returns an input with heads, and its shape. The attribute says how many heads a flat one has.
fn with_heads(
    ctx: &InferenceContext,
    b: &Builder,
    index: usize,
    attribute: &str,
) -> Result<(String, Vec<Dim>)> {
    let name = ctx.name(index);
    let shape = &ctx.float_input(index)?.shape;
    if !is_flat(ctx) {
        return Ok((name.into(), shape.clone()));
    }
    let heads = positive_count(ctx.node, attribute)?;
    Ok((split_heads(b, name, heads), split_shape(shape, heads)?))
}

/// Writes which queries have all their keys hidden by the bias, if the node allows that at all.
fn queries_without_keys(
    ctx: &InferenceContext,
    b: &Builder,
    bias: Option<&str>,
) -> Result<Option<String>> {
    let Some(bias) = bias else { return Ok(None) };
    let node = ctx.node;
    let may_hide_all = node.input(MASK).is_some()
        || node.input(LENGTHS).is_some()
        || window_size(ctx, "left")?.is_some();
    if !may_hide_all {
        return Ok(None);
    }
    let largest = b.reduce("ReduceMax", bias, &[-1], true);
    Ok(Some(
        b.op("Equal", &[&largest, &b.float(f32::NEG_INFINITY)]),
    ))
}

/// Returns how far a query sees to this side, if that is limited.
fn window_size(ctx: &InferenceContext, side: &str) -> Result<Option<i64>> {
    let size = ctx.node.int(&format!("{side}_window_size")).unwrap_or(-1);
    ensure!(size >= -1, "{side}_window_size = {size} is not valid");
    Ok((size >= 0).then_some(size))
}

/// Writes what is added to the scores: the mask, and minus infinity for each key that a query does
/// not see.
fn score_bias(
    ctx: &InferenceContext,
    b: &Builder,
    query: &str,
    key: &str,
    past_length: &str,
) -> Result<Option<String>> {
    let visible = visible_keys(ctx, b, query, key, past_length)?;
    let mask = match ctx.optional(MASK) {
        Some(_) => Some(additive_mask(ctx, b, key)?),
        None => None,
    };
    let Some(visible) = visible else {
        return Ok(mask);
    };
    let mask = mask.unwrap_or_else(|| b.float(0.0));
    Ok(Some(hide_unless(b, &visible, &mask)))
}

/// Writes which keys each query sees, if causality, a window or padding limits that.
fn visible_keys(
    ctx: &InferenceContext,
    b: &Builder,
    query: &str,
    key: &str,
    past_length: &str,
) -> Result<Option<String>> {
    let lengths = ctx
        .node
        .input(LENGTHS)
        .map(|lengths| per_sample(b, lengths, query));
    ensure!(
        lengths.is_none() || ctx.optional(PAST).is_none(),
        "nonpad_kv_seqlen cannot be used with past_key"
    );
    // The position of the first query among the keys.
    let first_query = match &lengths {
        Some(lengths) => b.sub(lengths, &b.dim(query, 2)),
        None => past_length.into(),
    };
    let keys = positions(b, key);
    let queries = b.add(&b.unsqueeze(&positions(b, query), &[1]), &first_query);
    let ahead = b.sub(&keys, &queries);

    let mut right = window_size(ctx, "right")?;
    if ctx.node.flag("is_causal") {
        right = Some(0);
    }
    let mut conditions = Vec::new();
    if let Some(size) = right {
        conditions.push(b.op("LessOrEqual", &[&ahead, &b.int(size)]));
    }
    if let Some(size) = window_size(ctx, "left")? {
        conditions.push(b.op("GreaterOrEqual", &[&ahead, &b.int(-size)]));
    }
    if let Some(lengths) = lengths {
        conditions.push(b.op("Less", &[&keys, &lengths]));
    }
    Ok(conditions
        .into_iter()
        .reduce(|first, second| b.op("And", &[&first, &second])))
}

/// Keeps `bias` where a key is seen, and gives minus infinity elsewhere.
fn hide_unless(b: &Builder, seen: &str, bias: &str) -> String {
    b.op("Where", &[seen, bias, &b.float(f32::NEG_INFINITY)])
}

/// Writes the mask as floats to add to the scores. Keys beyond its end are hidden.
fn additive_mask(ctx: &InferenceContext, b: &Builder, key: &str) -> Result<String> {
    let name = ctx.name(MASK);
    let fact = ctx.input(MASK);
    let zero = b.ints(&[0]);
    ensure!(
        fact.rank() > 0,
        "its mask '{name}' has no axis for the keys"
    );
    let mask = match fact.dtype {
        DType::Bool => hide_unless(b, name, &b.float(0.0)),
        DType::Float32 => name.into(),
        _ => b.cast(name, DType::Float32),
    };
    let missing = b.op("Max", &[&b.sub(&b.dim(key, 2), &b.dim(name, -1)), &zero]);
    let pads = b.concat(&[&zero, &missing], 0);
    Ok(b.op(
        "Pad",
        &[&mask, &pads, &b.float(f32::NEG_INFINITY), &b.ints(&[-1])],
    ))
}
