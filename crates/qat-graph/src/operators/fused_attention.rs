//! ONNX Runtime's Attention and MultiHeadAttention. Where its documents leave room, its CPU kernels decide.

use anyhow::{Context, Result, bail, ensure};

use super::Declared::{Float, Int, Ints};
use super::Operator;
use super::broadcast::agree;
use super::heads::{
    check_shapes, merge_heads, past, per_sample, positions, remember, scores, split_heads, split_shape,
};
use super::normalization::{check_fits, positive_count, with_bias};
use super::slice::slice_axis;
use crate::operators::layer::{LayerKind, LayerSpec};
use crate::{Attribute, Builder, DType, Dim, Site, show_dims};

/// Both operators have `attention_bias` here. It is no setting, as it may be a learned position bias.
const ATTENTION_BIAS: usize = 5;

pub const OPERATORS: &[Operator] = &[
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
    Operator::composite("com.microsoft.MultiHeadAttention", 1..=10, expand_multi_head)
        .outputs(3)
        .attributes(&[Float("mask_filter_value"), Int("num_heads"), Float("scale"), Int("unidirectional")])
        .parameters(&[3])
        .settings(&[4, 8, 9]),
];

fn expand_with_projection(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (node, heads) = (site.node, positive_count(site.node, "num_heads")?);
    for name in ["do_rotary", "past_present_share_buffer"] {
        ensure!(!node.flag(name), "{name} = 1 is not supported");
    }
    let (x, sizes) = (site.float_input(0)?, projection_sizes(site)?);
    ensure!(x.rank() == 3, "its input has the shape {}, not [batch, positions, hidden]", show_dims(&x.shape));
    let [query_shape, key_shape, value_shape] =
        sizes.map(|size| split_shape(&[x.shape[0], x.shape[1], Some(size)], heads));
    let query_shape = query_shape?;
    check_shapes(&query_shape, &key_shape?, &value_shape?)?;
    check_fits(site, &[2], &site.input(1).shape[1..])?;

    let projected = with_bias(b, &b.op("MatMul", &[site.name(0), site.name(1)]), node.input(2));
    let [query, key, value] = split_three(b, &projected, 2, &b.indices(sizes)).map(|part| split_heads(b, &part, heads));
    if let Some(past) = site.optional(4) {
        agree(&past.shape, &[Some(2), None, None, None, None]).context("its past must hold keys and values")?;
    }
    let past = node.input(4).map(|past| [0, 1].map(|at| b.gather(past, &b.int(at), 0)));
    let ([key, value], past_length) = remember(b, past.as_ref().map(|[key, value]| [&**key, &**value]), [key, value]);
    let mut outputs = vec![attend(site, b, [&query, &key, &value], &query_shape, 3, &past_length)?];
    if node.outputs.len() > 1 {
        outputs.push(b.concat(&[&b.unsqueeze(&key, &[0]), &b.unsqueeze(&value, &[0])], 0));
    }
    Ok(outputs)
}

/// How many columns of the weight make queries, keys and values.
fn projection_sizes(site: &Site) -> Result<[usize; 3]> {
    let &[_, Some(columns)] = site.input(1).shape.as_slice() else {
        bail!("its weight has the shape {}, but must be a matrix of known size", show_dims(&site.input(1).shape));
    };
    let thirds = [columns as i64 / 3; 3];
    let given = site.node.ints("qkv_hidden_sizes").filter(|sizes| !sizes.is_empty()).unwrap_or(&thirds);
    let fits =
        given.iter().all(|&size| size > 0) && given.iter().map(|&size| size as u128).sum::<u128>() == columns as u128;
    let sizes = <[i64; 3]>::try_from(given).ok().filter(|_| fits);
    let sizes = sizes
        .with_context(|| format!("its weight's {columns} columns do not split into qkv_hidden_sizes {given:?}"))?;
    Ok(sizes.map(|size| size as usize))
}

fn split_three(b: &Builder, x: &str, axis: i64, sizes: &str) -> [String; 3] {
    let parts = b.multi("Split", &[x, sizes], &[Attribute::new("axis", axis)], 3);
    [0, 1, 2].map(|at| parts[at].clone())
}

fn expand_multi_head(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (node, heads) = (site.node, positive_count(site.node, "num_heads")?);
    ensure!(node.input(1).and(node.input(2)).is_some(), "packed queries, keys and values are not supported");
    ensure!(node.input(8).or(node.input(9)).is_none(), "past_sequence_length and cache_indirection are not supported");
    // Keys and values that come with heads have had their bias.
    let has_heads = |index: usize| index > 0 && site.input(index).rank() == 4;
    let shape = |index: usize| match site.float_input(index)? {
        fact if has_heads(index) => agree(&fact.shape, &[None, Some(heads), None, None]),
        fact => split_shape(&fact.shape, heads),
    };
    let query_shape = shape(0)?;
    check_shapes(&query_shape, &shape(1)?, &shape(2)?)?;

    let width =
        |index: usize| b.mul(&b.dim(site.name(index), -1), &b.indices([if has_heads(index) { heads } else { 1 }]));
    let biases = node.input(3).map(|bias| split_three(b, bias, 0, &b.concat(&[&width(0), &width(1), &width(2)], 0)));
    let [query, key, value] = [0, 1, 2].map(|index| match has_heads(index) {
        true => site.name(index).into(),
        false => split_heads(b, &with_bias(b, site.name(index), biases.as_ref().map(|all| &*all[index])), heads),
    });
    let ([key, value], past_length) = remember(b, past(site, 6)?, [key, value]);
    Ok(vec![attend(site, b, [&query, &key, &value], &query_shape, 4, &past_length)?, key, value])
}

/// The first output. `mask` is the position of the padding mask among the inputs.
fn attend(
    site: &Site,
    b: &Builder,
    [query, key, value]: [&str; 3],
    query_shape: &[Dim],
    mask: usize,
    past_length: &str,
) -> Result<String> {
    let node = site.node;
    check_fits(site, &[ATTENTION_BIAS], &[query_shape[0], query_shape[1], query_shape[2], None])?;
    let filter = b.float(node.float("mask_filter_value").unwrap_or(-10000.0));
    let kept = site.optional(mask).map(|_| kept_keys(site, b, mask, query, key)).transpose()?;
    let mut bias = kept.map(|kept| b.op("Where", &[&kept, &b.float(0.0), &filter]));
    if node.flag("unidirectional") {
        // The last query sees every key, also where there are more keys than queries.
        let queries = b.unsqueeze(&positions(b, query), &[1]);
        let is_last = b.op("Equal", &[&b.add(&queries, &b.int(1)), &b.dim(query, 2)]);
        let seen = b.op("Or", &[&b.op("LessOrEqual", &[&positions(b, key), &b.add(&queries, past_length)]), &is_last]);
        bias = Some(b.op("Where", &[&seen, &bias.unwrap_or_else(|| b.float(0.0)), &b.float(f32::MIN)]));
    }
    if let Some(given) = node.input(ATTENTION_BIAS) {
        bias = Some(with_bias(b, given, bias.as_deref()));
    }
    let scores = scores(b, query, key, node.float("scale").filter(|&scale| scale != 0.0));
    let weights = b.op("Softmax", &[&with_bias(b, &scores, bias.as_deref())]);
    Ok(merge_heads(b, &b.op("MatMul", &[&weights, value])))
}

/// Which keys are not padding, shaped to broadcast over the scores.
fn kept_keys(site: &Site, b: &Builder, index: usize, query: &str, key: &str) -> Result<String> {
    let (name, fact) = (site.name(index), site.input(index));
    ensure!(!fact.dtype.is_float(), "its mask '{name}' is {}, but must hold integers", fact.dtype);
    let mask = b.cast(name, DType::Int64);
    let flags = |axes: &[i64]| b.op("Greater", &[&b.unsqueeze(&mask, axes), &b.int(0)]);
    Ok(match fact.rank() {
        // Each sample's end comes first. Starts follow only if the vector is twice as long as the batch.
        1 => {
            let (batch, length, keys) = (b.dim(query, 0), b.dim(name, 0), positions(b, key));
            let part = |start: &str| per_sample(b, &slice_axis(b, &mask, 0, start, &b.add(start, &batch)), query);
            let has_starts = b.cast(&b.op("Equal", &[&length, &b.add(&batch, &batch)]), DType::Int64);
            let (ends, starts) = (part(&b.ints(&[0])), b.mul(&part(&b.mul(&batch, &has_starts)), &has_starts));
            b.op("And", &[&b.op("GreaterOrEqual", &[&keys, &starts]), &b.op("Less", &[&keys, &ends])])
        }
        2 => flags(&[1, 2]),
        3 => flags(&[1]),
        rank => bail!("its mask '{name}' has rank {rank}, and only 1 to 3 are supported"),
    })
}
