//! ONNX Runtime's GroupQueryAttention. Where its documents leave room, its CPU kernel decides.
//!
//! Each sample says how many tokens it has in all. The new ones are the last of those, and the
//! others lie at the start of the cache. A sample with fewer tokens than the input has positions is
//! a prompt that is padded on the right.

use anyhow::{Context, Result, ensure};
use qat_expr::{DType, Dim, show_dims};

use super::Declared::{self, Choice, Float, Int};
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::{agree, check_fits};
use super::heads::{
    KeysAndValues, check_shapes, join_with_past, merge_heads, past, positions, repeat_heads,
    scores, split_heads, split_shape,
};
use super::rotary::Rotation;
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::graph::{Attribute, Builder};

/// The operator's name, with its domain.
pub const GROUP_QUERY_ATTENTION: &str = "com.microsoft.GroupQueryAttention";

/// The position of the input `past_key`, which `past_value` follows.
pub const PAST: usize = 3;
/// The position of `seqlens_k`, the index of each sample's last token.
const LAST_TOKENS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const COSINES: usize = 7;
const SINES: usize = 8;
const POSITION_IDS: usize = 9;
const BIAS: usize = 10;
const HEAD_SINK: usize = 11;

/// The inputs that are refused, with their names.
const UNSUPPORTED_INPUTS: [(usize, &str); 5] = [
    (12, "k_scale"),
    (13, "v_scale"),
    (14, "q_norm_weight"),
    (15, "k_norm_weight"),
    (16, "query_seqlens"),
];

/// The position of a key that no query sees.
const NEVER: i64 = i32::MAX as i64;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] =
    &[Operator::composite(GROUP_QUERY_ATTENTION, 1..=17, expand)
        .outputs(3)
        .attributes(ATTRIBUTES)
        .parameters(&[HEAD_SINK])
        .settings(&[LAST_TOKENS, TOTAL_LENGTH, COSINES, SINES, POSITION_IDS])];

const ATTRIBUTES: &[Declared] = &[
    Int("causal"),
    Int("do_rotary"),
    Choice("k_quant_type", &["NONE"]),
    Int("kv_num_heads"),
    Int("local_window_size"),
    Int("num_heads"),
    Int("qk_output"),
    Int("rotary_interleaved"),
    Float("scale"),
    Int("sliding_window_cache"),
    Int("smooth_softmax"),
    Float("softcap"),
    Choice("v_quant_type", &["NONE"]),
];

/// The queries and the new keys and values, with heads.
struct Projections {
    query: String,
    new: KeysAndValues,
    query_shape: Vec<Dim>,
    key_shape: Vec<Dim>,
}

/// Where each sample's tokens lie.
struct Places {
    /// How many tokens each sample has in the cache, as `[batch, 1]`.
    cached: String,
    /// The position of each new token, as `[batch, positions]`.
    new: String,
    /// The position of each sample's last token that is no padding, as `[batch, 1]`.
    last: String,
}

fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    check_supported(ctx)?;
    let mut projections = project(ctx, b)?;
    let places = places(ctx, b, &projections)?;
    if ctx.node.flag("do_rotary") {
        rotate(ctx, b, &mut projections, &places)?;
    }

    let past = past(ctx, PAST)?;
    let past_keys = past.as_ref().map(|past| positions(b, &past.key));
    if past.is_some() {
        let expected = [
            projections.key_shape[0],
            projections.key_shape[1],
            None,
            projections.key_shape[3],
        ];
        agree(&ctx.input(PAST).shape, &expected).context("its past does not fit its keys")?;
        agree(&ctx.input(PAST).shape, &ctx.input(PAST + 1).shape)?;
    }
    let (joined, past_length) = join_with_past(b, past, projections.new);
    let present = KeysAndValues {
        key: without_gap(b, &joined.key, &places, &past_length),
        value: without_gap(b, &joined.value, &places, &past_length),
    };

    // A bias is laid out like the present. Without one, the keys need not move.
    let (attended, key_positions) = if ctx.optional(BIAS).is_some() {
        let shape = &projections.query_shape;
        check_fits(ctx, &[BIAS], &[shape[0], shape[1], shape[2], None])?;
        let sizes = b.concat(&[&b.dim(&joined.key, 0), &b.dim(&joined.key, 2)], 0);
        let in_order = b.op("Expand", &[&positions(b, &joined.key), &sizes]);
        (&present, in_order)
    } else {
        (&joined, key_positions(b, past_keys.as_deref(), &places))
    };
    // Padding sees what the last token does, so that no query is left without keys.
    let query_positions = b.op("Min", &[&places.new, &places.last]);
    let y = attend(
        ctx,
        b,
        &projections.query,
        attended,
        &query_positions,
        &key_positions,
    )?;
    Ok(vec![merge_heads(b, &y), present.key, present.value])
}

fn check_supported(ctx: &InferenceContext) -> Result<()> {
    let node = ctx.node;
    for (index, name) in UNSUPPORTED_INPUTS {
        ensure!(
            node.input(index).is_none(),
            "its input {name} is not supported"
        );
    }
    for (name, only) in [("causal", 1), ("qk_output", 0), ("sliding_window_cache", 0)] {
        let value = node.int(name).unwrap_or(only);
        ensure!(value == only, "{name} = {value} is not supported");
    }
    Ok(())
}

/// Splits the first three inputs into heads, or the first alone if it packs all three.
fn project(ctx: &InferenceContext, b: &Builder) -> Result<Projections> {
    let heads = positive_count(ctx.node, "num_heads")?;
    let shared_heads = positive_count(ctx.node, "kv_num_heads")?;
    let counts = [heads, shared_heads, shared_heads];
    let is_packed = ctx.optional(1).is_none();
    ensure!(
        is_packed == ctx.optional(2).is_none(),
        "key and value must be given together"
    );
    let mut parts = Vec::new();
    let mut shapes = Vec::new();
    if is_packed {
        let all_heads = shared_heads.saturating_mul(2).saturating_add(heads);
        let shape = split_shape(&ctx.float_input(0)?.shape, all_heads)?;
        shapes.extend(counts.map(|count| vec![shape[0], Some(count), shape[2], shape[3]]));
        let packed = split_heads(b, ctx.name(0), all_heads);
        let axis = [Attribute::new("axis", 1)];
        parts = b.multi("Split", &[&packed, &b.indices(counts)], &axis, 3);
    } else {
        for (index, count) in counts.into_iter().enumerate() {
            shapes.push(split_shape(&ctx.float_input(index)?.shape, count)?);
            parts.push(split_heads(b, ctx.name(index), count));
        }
    }
    check_shapes(&shapes[0], &shapes[1], &shapes[2])?;
    agree(&shapes[0][2..], &shapes[2][2..])
        .context("its queries and values need the same positions and head size")?;
    Ok(Projections {
        query: parts[0].clone(),
        new: KeysAndValues {
            key: parts[1].clone(),
            value: parts[2].clone(),
        },
        query_shape: shapes[0].clone(),
        key_shape: shapes[1].clone(),
    })
}

fn places(ctx: &InferenceContext, b: &Builder, projections: &Projections) -> Result<Places> {
    let given = ctx.optional(LAST_TOKENS).context("it lacks seqlens_k")?;
    let samples = projections.query_shape[0];
    ensure!(
        given.dtype.is_integer() && agree(&[given.count()], &[samples]).is_ok(),
        "its seqlens_k '{}' is {} of shape {}, but must hold an integer for each sample",
        ctx.name(LAST_TOKENS),
        given.dtype,
        show_dims(&given.shape)
    );
    let query = &projections.query;
    let zero = b.int(0);
    let column = b.reshape_to(
        &b.cast(ctx.name(LAST_TOKENS), DType::Int64),
        &[&b.dim(query, 0), &b.ints(&[1])],
    );
    let last = b.op("Max", &[&column, &zero]);
    let earlier = b.sub(&b.add(&last, &b.int(1)), &b.dim(query, 2));
    let cached = b.op("Max", &[&earlier, &zero]);
    Ok(Places {
        new: b.add(&cached, &positions(b, query)),
        cached,
        last,
    })
}

/// Turns the queries and the new keys by the angles of their positions.
fn rotate(
    ctx: &InferenceContext,
    b: &Builder,
    projections: &mut Projections,
    places: &Places,
) -> Result<()> {
    let shape = &projections.query_shape;
    check_fits(ctx, &[POSITION_IDS], &[shape[0], shape[2]])?;
    let ids = match ctx.optional(POSITION_IDS) {
        Some(_) => given_positions(ctx, b, &projections.query)?,
        None => places.new.clone(),
    };
    let interleaved = ctx.node.flag("rotary_interleaved");
    let rotation = Rotation::from_tables(ctx, b, COSINES, &ids, interleaved, shape[3])?;
    projections.query = rotation.apply(b, &projections.query);
    projections.new.key = rotation.apply(b, &projections.new.key);
    Ok(())
}

/// Writes the positions that `position_ids` stands for. In the first prompt, all samples count on
/// from its first element.
fn given_positions(ctx: &InferenceContext, b: &Builder, query: &str) -> Result<String> {
    agree(&ctx.input(POSITION_IDS).shape, &[None, None])
        .context("its position_ids must be [batch, positions]")?;
    let total = ctx.node.input(TOTAL_LENGTH);
    let total = total.context("it lacks total_sequence_length")?;
    let ids = b.cast(ctx.name(POSITION_IDS), DType::Int64);
    let first = b.gather(&b.reshape(&ids, &b.ints(&[-1])), &b.int(0), 0);
    let counted = b.add(&first, &positions(b, query));
    let is_first_prompt = b.op("Equal", &[&b.cast(total, DType::Int64), &b.dim(query, 2)]);
    Ok(b.op("Where", &[&is_first_prompt, &counted, &ids]))
}

/// Writes the position of each key of the cache and each new one. `past_keys` counts the former.
fn key_positions(b: &Builder, past_keys: Option<&str>, places: &Places) -> String {
    let Some(past_keys) = past_keys else {
        return places.new.clone();
    };
    let is_filled = b.op("Less", &[past_keys, &places.cached]);
    let cached = b.op("Where", &[&is_filled, past_keys, &b.int(NEVER)]);
    b.concat(&[&cached, &places.new], 1)
}

/// Moves each sample's new keys or values up to those that it has in the cache. Zeros follow them.
fn without_gap(b: &Builder, joined: &str, places: &Places, past_length: &str) -> String {
    let rows = positions(b, joined);
    let is_cached = b.op("Less", &[&rows, &places.cached]);
    let shifted = b.add(&rows, &b.sub(past_length, &places.cached));
    let sources = b.op("Where", &[&is_cached, &rows, &shifted]);
    let is_filled = b.op("Less", &[&sources, &b.dim(joined, 2)]);
    let sources = b.op("Where", &[&is_filled, &sources, &b.int(0)]);
    let indices = b.op(
        "Expand",
        &[&b.unsqueeze(&sources, &[1, 3]), &b.shape(joined)],
    );
    let moved = b.op_with("GatherElements", &[joined, &indices], &[("axis", 2.into())]);
    b.only_where(&b.unsqueeze(&is_filled, &[1, 3]), &moved)
}

/// Writes the attention itself, with heads. A query sees the keys up to its own position.
fn attend(
    ctx: &InferenceContext,
    b: &Builder,
    query: &str,
    attended: &KeysAndValues,
    query_positions: &str,
    key_positions: &str,
) -> Result<String> {
    let node = ctx.node;
    // A scale of 0 asks for the default.
    let scale = node.float("scale").filter(|&scale| scale != 0.0);
    let mut scores = scores(b, query, &repeat_heads(b, &attended.key, query), scale);
    if let Some(cap) = node.float("softcap").filter(|&cap| cap > 0.0) {
        scores = b.scaled(&b.op("Tanh", &[&b.div(&scores, &b.float(cap))]), cap);
    }
    let behind = b.sub(
        &b.unsqueeze(query_positions, &[1, 3]),
        &b.unsqueeze(key_positions, &[1, 2]),
    );
    let mut seen = b.op("GreaterOrEqual", &[&behind, &b.int(0)]);
    let window = node.int("local_window_size").unwrap_or(-1);
    ensure!(
        window == -1 || window > 0,
        "local_window_size = {window} is not valid"
    );
    if window > 0 {
        seen = b.op("And", &[&seen, &b.op("Less", &[&behind, &b.int(window)])]);
    }
    let bias = node.input(BIAS).map_or_else(|| b.float(0.0), String::from);
    let hidden = b.op("Where", &[&seen, &bias, &b.float(f32::NEG_INFINITY)]);
    let weights = softmax(ctx, b, &b.add(&scores, &hidden))?;
    Ok(b.op(
        "MatMul",
        &[&weights, &repeat_heads(b, &attended.value, query)],
    ))
}

/// Writes the softmax of the scores. A sink is one more score in each row, which has no value.
fn softmax(ctx: &InferenceContext, b: &Builder, scores: &str) -> Result<String> {
    let sink = match ctx.node.input(HEAD_SINK) {
        Some(sink) => {
            let heads = positive_count(ctx.node, "num_heads")?;
            agree(&ctx.input(HEAD_SINK).shape, &[Some(heads)])
                .context("its head_sink must have a number for each head")?;
            b.unsqueeze(sink, &[1, 2])
        }
        None if ctx.node.int("smooth_softmax") == Some(1) => b.float(0.0),
        None => return Ok(b.op("Softmax", &[scores])),
    };
    let one_column = b.concat(&[&b.dims(scores, 0, Some(3)), &b.ints(&[1])], 0);
    let column = b.op("Expand", &[&sink, &one_column]);
    let weights = b.op("Softmax", &[&b.concat(&[scores, &column], 3)]);
    Ok(slice_axis(b, &weights, 3, &b.ints(&[0]), &b.dim(scores, 3)))
}
