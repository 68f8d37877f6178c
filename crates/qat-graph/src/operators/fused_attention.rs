//! ONNX Runtime's Attention and MultiHeadAttention. Where its documents leave room, its CPU kernels
//! decide.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, Dim, show_dims};

use super::Declared::{Float, Int, Ints};
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::{agree, check_fits};
use super::heads::{
    KeysAndValues, check_shapes, join_with_past, merge_heads, past, per_sample, positions, scores,
    split_heads, split_shape,
};
use super::layer::{LayerKind, LayerSpec};
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::graph::{Attribute, Builder};

/// The position of the input `attention_bias` in both operators. It is not declared a setting, as
/// it may be a learned position bias.
const ATTENTION_BIAS: usize = 5;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("com.microsoft.Attention", 2..=7, expand_with_projection)
        .outputs(2)
        .attributes(&[
            Int("do_rotary"),
            Float("mask_filter_value"),
            Int("num_heads"),
            Int("past_present_share_buffer"),
            Ints("qkv_hidden_sizes"),
            Int("rotary_embedding_dim"),
            Float("scale"),
            Int("unidirectional"),
        ])
        .layer(LayerSpec::new(LayerKind::Attention).with_bias(2))
        .parameters(&[1, 2])
        .settings(&[3, 6]),
    Operator::composite(
        "com.microsoft.MultiHeadAttention",
        1..=10,
        expand_multi_head,
    )
    .outputs(3)
    .attributes(&[
        Float("mask_filter_value"),
        Int("num_heads"),
        Float("scale"),
        Int("unidirectional"),
    ])
    .parameters(&[3])
    .settings(&[4, 8, 9]),
];

/// Expands Attention, which projects its one input to queries, keys and values.
fn expand_with_projection(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    const BIAS: usize = 2;
    const PADDING_MASK: usize = 3;
    const PAST: usize = 4;

    let node = ctx.node;
    let heads = positive_count(node, "num_heads")?;
    for name in ["do_rotary", "past_present_share_buffer"] {
        ensure!(!node.flag(name), "{name} = 1 is not supported");
    }
    let x = ctx.float_input(0)?;
    let sizes = projection_sizes(ctx)?;
    ensure!(
        x.rank() == 3,
        "its input has the shape {}, not [batch, positions, hidden]",
        show_dims(&x.shape)
    );
    let shape = |part: usize| split_shape(&[x.shape[0], x.shape[1], Known(sizes[part])], heads);
    let query_shape = shape(0)?;
    check_shapes(&query_shape, &shape(1)?, &shape(2)?)?;
    check_fits(ctx, &[BIAS], &ctx.input(1).shape[1..])?;

    let product = b.op("MatMul", &[ctx.name(0), ctx.name(1)]);
    let projected = b.add_bias(&product, node.input(BIAS));
    let [query, key, value] =
        split_three(b, &projected, 2, &b.indices(sizes)).map(|part| split_heads(b, &part, heads));

    // This operator stacks the keys and the values in one tensor, for its past and its present.
    if let Some(past) = ctx.optional(PAST) {
        agree(&past.shape, &[Known(2), Unknown, Unknown, Unknown, Unknown])
            .context("its past must hold keys and values")?;
    }
    let past = node.input(PAST).map(|past| KeysAndValues {
        key: b.gather(past, &b.int(0), 0),
        value: b.gather(past, &b.int(1), 0),
    });
    let (present, past_length) = join_with_past(b, past, KeysAndValues { key, value });
    let mut outputs = vec![attend(
        ctx,
        b,
        &query,
        &query_shape,
        &present,
        PADDING_MASK,
        &past_length,
    )?];
    if node.outputs.len() > 1 {
        outputs.push(b.concat(
            &[
                &b.unsqueeze(&present.key, &[0]),
                &b.unsqueeze(&present.value, &[0]),
            ],
            0,
        ));
    }
    Ok(outputs)
}

/// Returns how many columns of the weight make the queries, the keys and the values.
fn projection_sizes(ctx: &InferenceContext) -> Result<[usize; 3]> {
    let &[_, Known(columns)] = ctx.input(1).shape.as_slice() else {
        bail!(
            "its weight has the shape {}, but must be a matrix of known size",
            show_dims(&ctx.input(1).shape)
        );
    };
    let thirds = [columns as i64 / 3; 3];
    let given = ctx
        .node
        .ints("qkv_hidden_sizes")
        .filter(|sizes| !sizes.is_empty())
        .unwrap_or(&thirds);
    let fits = given.len() == 3
        && given.iter().all(|&size| size > 0)
        && given.iter().map(|&size| size as u128).sum::<u128>() == columns as u128;
    ensure!(
        fits,
        "its weight's {columns} columns do not split into qkv_hidden_sizes {given:?}"
    );
    Ok(std::array::from_fn(|part| given[part] as usize))
}

/// Splits `x` along an axis into three parts of these sizes.
fn split_three(b: &Builder, x: &str, axis: i64, sizes: &str) -> [String; 3] {
    let parts = b.multi("Split", &[x, sizes], &[Attribute::new("axis", axis)], 3);
    [0, 1, 2].map(|at| parts[at].clone())
}

/// Expands MultiHeadAttention, whose first three inputs are the queries, keys and values.
fn expand_multi_head(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    const BIAS: usize = 3;
    const PADDING_MASK: usize = 4;
    const PAST: usize = 6;

    let node = ctx.node;
    let heads = positive_count(node, "num_heads")?;
    ensure!(
        node.input(1).is_some() && node.input(2).is_some(),
        "packed queries, keys and values are not supported"
    );
    ensure!(
        node.input(8).is_none() && node.input(9).is_none(),
        "past_sequence_length and cache_indirection are not supported"
    );
    let has_heads = |index: usize| index > 0 && ctx.input(index).rank() == 4;
    let shape = |index: usize| {
        let given = &ctx.float_input(index)?.shape;
        if has_heads(index) {
            agree(given, &[Unknown, Known(heads), Unknown, Unknown])
        } else {
            split_shape(given, heads)
        }
    };
    let query_shape = shape(0)?;
    check_shapes(&query_shape, &shape(1)?, &shape(2)?)?;

    let hidden_size = |index: usize| {
        let factor = if has_heads(index) { heads } else { 1 };
        b.mul(&b.dim(ctx.name(index), -1), &b.indices([factor]))
    };
    let biases = node.input(BIAS).map(|bias| {
        let sizes = b.concat(&[&hidden_size(0), &hidden_size(1), &hidden_size(2)], 0);
        split_three(b, bias, 0, &sizes)
    });
    let [query, key, value] = [0, 1, 2].map(|index| {
        // Keys and values that come with heads have had their bias.
        if has_heads(index) {
            return ctx.name(index).into();
        }
        let bias = biases.as_ref().map(|biases| biases[index].as_str());
        split_heads(b, &b.add_bias(ctx.name(index), bias), heads)
    });
    let (present, past_length) = join_with_past(b, past(ctx, PAST)?, KeysAndValues { key, value });
    let y = attend(
        ctx,
        b,
        &query,
        &query_shape,
        &present,
        PADDING_MASK,
        &past_length,
    )?;
    Ok(vec![y, present.key, present.value])
}

/// Writes the attention itself, which is the first output of both operators. `mask_input` is the
/// position of the padding mask among the node's inputs.
fn attend(
    ctx: &InferenceContext,
    b: &Builder,
    query: &str,
    query_shape: &[Dim],
    present: &KeysAndValues,
    mask_input: usize,
    past_length: &str,
) -> Result<String> {
    let node = ctx.node;
    check_fits(
        ctx,
        &[ATTENTION_BIAS],
        &[query_shape[0], query_shape[1], query_shape[2], Unknown],
    )?;
    let padding_bias = b.float(node.float("mask_filter_value").unwrap_or(-10000.0));
    let mut bias = None;
    if ctx.optional(mask_input).is_some() {
        let kept = kept_keys(ctx, b, mask_input, query, &present.key)?;
        bias = Some(b.op("Where", &[&kept, &b.float(0.0), &padding_bias]));
    }
    if node.flag("unidirectional") {
        let seen = causal_keys(b, query, &present.key, past_length);
        let where_seen = bias.unwrap_or_else(|| b.float(0.0));
        bias = Some(b.op("Where", &[&seen, &where_seen, &b.float(f32::MIN)]));
    }
    if let Some(given) = node.input(ATTENTION_BIAS) {
        bias = Some(b.add_bias(given, bias.as_deref()));
    }
    // A scale of 0 asks for the default.
    let scale = node.float("scale").filter(|&scale| scale != 0.0);
    let scores = scores(b, query, &present.key, scale);
    let weights = b.op("Softmax", &[&b.add_bias(&scores, bias.as_deref())]);
    Ok(merge_heads(b, &b.op("MatMul", &[&weights, &present.value])))
}

/// Writes which keys each query sees under `unidirectional`.
fn causal_keys(b: &Builder, query: &str, key: &str, past_length: &str) -> String {
    let queries = b.unsqueeze(&positions(b, query), &[1]);
    // The last query sees every key, also where there are more keys than queries.
    let is_last = b.op("Equal", &[&b.add(&queries, &b.int(1)), &b.dim(query, 2)]);
    let is_not_ahead = b.op(
        "LessOrEqual",
        &[&positions(b, key), &b.add(&queries, past_length)],
    );
    b.op("Or", &[&is_not_ahead, &is_last])
}

/// Writes which keys are not padding, shaped to broadcast over the scores.
fn kept_keys(
    ctx: &InferenceContext,
    b: &Builder,
    mask_input: usize,
    query: &str,
    key: &str,
) -> Result<String> {
    let name = ctx.name(mask_input);
    let fact = ctx.input(mask_input);
    ensure!(
        !fact.dtype.is_float(),
        "its mask '{name}' is {}, but must hold integers",
        fact.dtype
    );
    let mask = b.cast(name, DType::Int64);
    let is_set = |new_axes: &[i64]| b.op("Greater", &[&b.unsqueeze(&mask, new_axes), &b.int(0)]);
    Ok(match fact.rank() {
        // Each sample's end comes first. Starts follow only if the vector is twice as long as the
        // batch.
        1 => {
            let batch_size = b.dim(query, 0);
            let length = b.dim(name, 0);
            let keys = positions(b, key);
            let bounds_from = |start: &str| {
                let bounds = slice_axis(b, &mask, 0, start, &b.add(start, &batch_size));
                per_sample(b, &bounds, query)
            };
            let is_double = b.op("Equal", &[&length, &b.add(&batch_size, &batch_size)]);
            let has_starts = b.cast(&is_double, DType::Int64);
            let ends = bounds_from(&b.ints(&[0]));
            // Without starts, this reads the ends again and multiplies them by 0.
            let starts = b.mul(&bounds_from(&b.mul(&batch_size, &has_starts)), &has_starts);
            b.op(
                "And",
                &[
                    &b.op("GreaterOrEqual", &[&keys, &starts]),
                    &b.op("Less", &[&keys, &ends]),
                ],
            )
        }
        2 => is_set(&[1, 2]),
        3 => is_set(&[1]),
        rank => bail!("its mask '{name}' has rank {rank}, and only 1 to 3 are supported"),
    })
}
