//! The parts of recent decoders: gated activations, experts, and a convolution with a state.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};

use super::Declared::{self, Choice, Float, Int};
use super::Operator;
use super::attributes::count_or;
use super::broadcast::agree;
use super::slice::{resized_axis, slice_axis};
use crate::context::InferenceContext;
use crate::graph::Builder;

const ACTIVATION: Declared = Choice("activation", &["none", "silu", "swish"]);

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("SwiGLU", 2..=2, |ctx, b| gated(ctx, b, "Swish"))
        .attributes(&[Float("alpha")]),
    Operator::composite("GeGLU", 2..=2, |ctx, b| gated(ctx, b, "Gelu"))
        .attributes(&[Choice("approximate", &["none", "tanh"])]),
    Operator::composite("GroupedMatMul", 3..=4, expand_experts)
        .attributes(&[Int("transB")])
        .parameters(&[1, 3]),
    Operator::composite("CausalConvWithState", 2..=4, expand_causal_conv)
        .outputs(2)
        .attributes(&[ACTIVATION, Int("dilation")])
        .parameters(&[1, 2]),
    Operator::composite(
        "com.microsoft.CausalConvWithState",
        2..=4,
        expand_causal_conv,
    )
    .outputs(2)
    .attributes(&[ACTIVATION, Int("dilation"), Int("ndim")])
    .parameters(&[1, 2]),
];

fn gated(ctx: &InferenceContext, b: &Builder, activation: &str) -> Result<Vec<String>> {
    agree(&ctx.float_input(0)?.shape, &ctx.input(1).shape)?;
    let gate = b.op_like(activation, &[ctx.name(0)], ctx.node);
    Ok(vec![b.mul(&gate, ctx.name(1))])
}

/// Applies every expert to every token, and picks among the results. Picking among the weights
/// would copy a matrix for each token.
fn expand_experts(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [x, weights, chosen] = ctx.node.first_inputs();
    let tokens = agree(&ctx.float_input(0)?.shape, &[Unknown; 2])?[0];
    agree(&ctx.input(1).shape, &[Unknown; 3]).context("its weights must be a stack of matrices")?;
    agree(&ctx.input(2).shape, &[tokens, Unknown]).context("it needs groups for each row")?;
    let weights = b.swap_axes(weights, 3, 1, 1 + usize::from(ctx.node.flag("transB")));
    let products = b.transpose(&b.op("MatMul", &[x, &weights]), &[1, 0, 2]);
    let all = b.add_bias(&products, ctx.node.input(3));
    let inputs = [all.as_str(), &b.unsqueeze(chosen, &[2])];
    Ok(vec![b.op_with(
        "GatherND",
        &inputs,
        &[("batch_dims", 1.into())],
    )])
}

fn expand_causal_conv(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [x, weight] = ctx.node.first_inputs();
    let shape = agree(&ctx.float_input(0)?.shape, &[Unknown; 3])?;
    let [Known(channels), _, Known(taps @ 1..)] =
        agree(&ctx.input(1).shape, &[shape[1], Known(1), Unknown])?[..]
    else {
        bail!("its weight must have a fixed shape, with at least one tap");
    };
    let dilation = count_or(ctx.node, "dilation", 1)?;
    ensure!(dilation < 1 << 24, "dilation = {dilation} is out of range");
    let history = (taps - 1).saturating_mul(dilation);
    let past = match ctx.optional(3) {
        Some(past) => {
            agree(&past.shape, &[shape[0], shape[1], Known(history)])
                .context("its state does not fit its weight")?;
            ctx.name(3).into()
        }
        None => b.zeros(&b.concat(&[&b.dims(x, 0, Some(2)), &b.indices([history])], 0)),
    };
    let joined = b.concat(&[&past, x], 2);
    let present = slice_axis(b, &joined, 2, &b.dim(x, 2), &b.dim(&joined, 2));
    // One more position gives the window room even where the input is empty.
    let padded = resized_axis(b, &joined, 2, &b.add(&b.dim(&joined, 2), &b.int(1)));
    let inputs: Vec<&str> = [padded.as_str(), weight]
        .into_iter()
        .chain(ctx.node.input(2))
        .collect();
    let attributes = [
        ("group", channels.into()),
        ("dilations", vec![dilation as i64].into()),
    ];
    let y = resized_axis(b, &b.op_with("Conv", &inputs, &attributes), 2, &b.dim(x, 2));
    Ok(match ctx.node.text("activation") {
        None | Some("none") => vec![y, present],
        _ => vec![b.op("Swish", &[&y]), present],
    })
}
