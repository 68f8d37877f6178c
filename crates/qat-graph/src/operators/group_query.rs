//! ONNX Runtime's GroupQueryAttention. Where its documents leave room, its CPU kernel decides.
//!
//! Each sample says how many tokens it has in all. The new ones are the last of those, and the
//! others lie at the start of the cache. A sample with fewer tokens than the input has positions is
//! a prompt that is padded on the right.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{AttentionSpec, DType, Dim, RotationSpec, show_dims};

use super::Declared::{self, Choice, Float, Int};
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::{agree, check_fits};
use super::causal_attention::{self, CAUSAL_ATTENTION, Operands, unpack_heads};
use super::heads::{KeysAndValues, check_shapes, join_with_past, past, positions, split_shape};
use super::rotary::table_pairs;
use super::rotate::rotate;
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::graph::{Builder, Node};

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

/// The queries and the new keys and values, side by side as `[batch, positions, hidden]`.
struct Packed {
    value: String,
    /// The shape that the queries have with heads.
    query_shape: Vec<Dim>,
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
    let node = ctx.node;
    let spec = spec(node)?;
    let mut packed = pack(ctx, b, &spec)?;
    let places = places(ctx, b, &packed)?;
    if node.flag("do_rotary") {
        packed.value = rotated(ctx, b, &spec, &packed, &places)?;
    }

    let past = past(ctx, PAST)?;
    if past.is_some() {
        let shape = &packed.query_shape;
        let expected = [shape[0], Known(spec.shared_heads), Unknown, shape[3]];
        agree(&ctx.input(PAST).shape, &expected).context("its past does not fit its keys")?;
        agree(&ctx.input(PAST).shape, &ctx.input(PAST + 1).shape)?;
    }
    let key_positions = key_positions(b, past.as_ref(), &places);
    let (query, new) = unpack_heads(b, &spec, &packed.value);
    let (joined, past_length) = join_with_past(b, past, new);
    let present = KeysAndValues {
        key: without_gap(b, &joined.key, &places, &past_length),
        value: without_gap(b, &joined.value, &places, &past_length),
    };

    // Padding sees what the last token does, so that no query is left without keys.
    let query_positions = b.op("Min", &[&places.new, &places.last]);
    let y = if node.input(BIAS).is_some() || has_sink(node) {
        let shape = &packed.query_shape;
        check_fits(ctx, &[BIAS], &[shape[0], shape[1], shape[2], Unknown])?;
        // A bias is laid out like the present, whose keys lie at their positions.
        let in_order = b.unsqueeze(&positions(b, &present.key), &[0]);
        let operands = Operands::new(b, spec, &query, &present, [&query_positions, &in_order]);
        let scores = operands.visible_scores(b, node.input(BIAS));
        operands.mix(b, &softmax(ctx, b, &spec, &scores)?)
    } else {
        let mut inputs = vec![packed.value.as_str(), &query_positions, &key_positions];
        inputs.extend([PAST, PAST + 1].iter().filter_map(|&at| node.input(at)));
        let attributes = causal_attention::attributes(&spec);
        b.multi(CAUSAL_ATTENTION, &inputs, &attributes, 1).remove(0)
    };
    Ok(vec![y, present.key, present.value])
}

fn spec(node: &Node) -> Result<AttentionSpec> {
    let window = node.int("local_window_size").filter(|&size| size != -1);
    if let Some(size) = window {
        ensure!(size > 0, "local_window_size = {size} is not valid");
    }
    let heads = positive_count(node, "num_heads")?;
    let shared_heads = positive_count(node, "kv_num_heads")?;
    causal_attention::check_heads(heads, shared_heads)?;
    Ok(AttentionSpec {
        heads,
        shared_heads,
        window,
        // A scale of 0 asks for the default, and a cap of 0 for none.
        scale: node.float("scale").filter(|&scale| scale != 0.0),
        softcap: node.float("softcap").filter(|&cap| cap > 0.0),
    })
}

fn check_supported(ctx: &InferenceContext) -> Result<()> {
    let node = ctx.node;
    for (index, name) in UNSUPPORTED_INPUTS {
        ensure!(
            node.input(index).is_none(),
            "its input {name} is not supported"
        );
    }
    for (name, only) in [("causal", 1), ("qk_output", 0)] {
        let value = node.int(name).unwrap_or(only);
        ensure!(value == only, "{name} = {value} is not supported");
    }
    // An empty cache has no layout, and that is all that quantizing and training feed.
    let past_length = ctx
        .optional(PAST)
        .and_then(|past| past.shape.get(2)?.known());
    ensure!(
        !node.flag("sliding_window_cache") || past_length.is_none_or(|length| length == 0),
        "sliding_window_cache = 1 is supported only with an empty past"
    );
    Ok(())
}

/// Joins the first three inputs, unless the first packs all three.
fn pack(ctx: &InferenceContext, b: &Builder, spec: &AttentionSpec) -> Result<Packed> {
    let shape = |input: usize, heads: usize| split_shape(&ctx.float_input(input)?.shape, heads);
    ensure!(
        ctx.optional(1).is_some() == ctx.optional(2).is_some(),
        "key and value must be given together"
    );
    if ctx.optional(1).is_none() {
        let mut query_shape = shape(0, spec.all_heads())?;
        query_shape[1] = Known(spec.heads);
        return Ok(Packed {
            value: ctx.name(0).into(),
            query_shape,
        });
    }
    let query_shape = shape(0, spec.heads)?;
    let value_shape = shape(2, spec.shared_heads)?;
    check_shapes(&query_shape, &shape(1, spec.shared_heads)?, &value_shape)?;
    agree(&query_shape[2..], &value_shape[2..])
        .context("its queries and values need the same positions and head size")?;
    Ok(Packed {
        value: b.concat(&[0, 1, 2].map(|input| ctx.name(input)), 2),
        query_shape,
    })
}

fn places(ctx: &InferenceContext, b: &Builder, packed: &Packed) -> Result<Places> {
    let given = ctx.optional(LAST_TOKENS).context("it lacks seqlens_k")?;
    let samples = packed.query_shape[0];
    ensure!(
        given.dtype.is_integer() && agree(&[given.count().into()], &[samples]).is_ok(),
        "its seqlens_k '{}' is {} of shape {}, but must hold an integer for each sample",
        ctx.name(LAST_TOKENS),
        given.dtype,
        show_dims(&given.shape)
    );
    let length = b.dim(&packed.value, 1);
    let zero = b.int(0);
    let column = b.reshape_to(
        &b.cast(ctx.name(LAST_TOKENS), DType::Int64),
        &[&b.dim(&packed.value, 0), &b.ints(&[1])],
    );
    let last = b.op("Max", &[&column, &zero]);
    let earlier = b.sub(&b.add(&last, &b.int(1)), &length);
    let cached = b.op("Max", &[&earlier, &zero]);
    Ok(Places {
        new: b.add(&cached, &b.range(&length)),
        cached,
        last,
    })
}

/// Turns the queries and the new keys by the angles of their positions.
fn rotated(
    ctx: &InferenceContext,
    b: &Builder,
    spec: &AttentionSpec,
    packed: &Packed,
    places: &Places,
) -> Result<String> {
    let shape = &packed.query_shape;
    table_pairs(ctx, COSINES)?;
    check_fits(ctx, &[POSITION_IDS], &[shape[0], shape[2]])?;
    let ids = match ctx.optional(POSITION_IDS) {
        Some(_) => given_positions(ctx, b, &packed.value)?,
        None => places.new.clone(),
    };
    let rotation = RotationSpec {
        heads: spec.all_heads(),
        turned_heads: spec.heads + spec.shared_heads,
        interleaved: ctx.node.flag("rotary_interleaved"),
    };
    let [cosines, sines] = [COSINES, SINES].map(|table| b.gather(ctx.name(table), &ids, 0));
    Ok(rotate(b, rotation, [&packed.value, &cosines, &sines]))
}

/// Writes the positions that `position_ids` stands for. In the first prompt, all samples count on
/// from its first element.
fn given_positions(ctx: &InferenceContext, b: &Builder, packed: &str) -> Result<String> {
    agree(&ctx.input(POSITION_IDS).shape, &[Unknown, Unknown])
        .context("its position_ids must be [batch, positions]")?;
    let total = ctx.node.input(TOTAL_LENGTH);
    let total = total.context("it lacks total_sequence_length")?;
    let ids = b.cast(ctx.name(POSITION_IDS), DType::Int64);
    let first = b.gather(&b.reshape(&ids, &b.ints(&[-1])), &b.int(0), 0);
    let length = b.dim(packed, 1);
    let counted = b.add(&first, &b.range(&length));
    let is_first_prompt = b.op("Equal", &[&b.cast(total, DType::Int64), &length]);
    let chosen = b.op("Where", &[&is_first_prompt, &counted, &ids]);
    Ok(b.op("Expand", &[&chosen, &b.dims(packed, 0, Some(2))]))
}

/// Writes the position of each key of the cache and each new one.
fn key_positions(b: &Builder, past: Option<&KeysAndValues>, places: &Places) -> String {
    let Some(past) = past else {
        return places.new.clone();
    };
    let past_keys = &positions(b, &past.key);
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

/// Whether each row of scores has one more, which has no value.
fn has_sink(node: &Node) -> bool {
    node.input(HEAD_SINK).is_some() || node.int("smooth_softmax") == Some(1)
}

/// Writes the softmax of the scores, with any sink.
fn softmax(
    ctx: &InferenceContext,
    b: &Builder,
    spec: &AttentionSpec,
    scores: &str,
) -> Result<String> {
    let sink = match ctx.node.input(HEAD_SINK) {
        Some(sink) => {
            agree(&ctx.input(HEAD_SINK).shape, &[Known(spec.heads)])
                .context("its head_sink must have a number for each head")?;
            b.unsqueeze(sink, &[1, 2])
        }
        None if has_sink(ctx.node) => b.float(0.0),
        None => return Ok(b.op("Softmax", &[scores])),
    };
    let one_column = b.concat(&[&b.dims(scores, 0, Some(3)), &b.ints(&[1])], 0);
    let column = b.op("Expand", &[&sink, &one_column]);
    let weights = b.op("Softmax", &[&b.concat(&[scores, &column], 3)]);
    Ok(slice_axis(b, &weights, 3, &b.ints(&[0]), &b.dim(scores, 3)))
}
