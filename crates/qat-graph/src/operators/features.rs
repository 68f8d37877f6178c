//! The preparation of features that starts a scikit-learn pipeline.

use anyhow::{Context, Result, ensure};
use qat_expr::{DType, Dim, show_dims};

use super::Declared::{Choice, Float, Floats};
use super::Operator;
use crate::context::InferenceContext;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("ai.onnx.ml.Scaler", 1..=1, |ctx, b| {
        let centered = b.sub(&floats(ctx, b), &per_feature(ctx, b, "offset")?);
        Ok(vec![b.mul(&centered, &per_feature(ctx, b, "scale")?)])
    })
    .attributes(&[Floats("offset"), Floats("scale")]),
    Operator::composite("ai.onnx.ml.Binarizer", 1..=1, |ctx, b| {
        let threshold = b.float(ctx.node.float("threshold").unwrap_or(0.0));
        let is_above = b.op("Greater", &[&floats(ctx, b), &threshold]);
        Ok(vec![b.cast(&is_above, ctx.input(0).dtype)])
    })
    .attributes(&[Float("threshold")])
    .zero_gradient(),
    Operator::composite("ai.onnx.ml.Imputer", 1..=1, expand_imputer).attributes(&[
        Floats("imputed_value_floats"),
        Float("replaced_value_float"),
    ]),
    Operator::composite("ai.onnx.ml.Normalizer", 1..=1, expand_normalizer)
        .attributes(&[Choice("norm", &["MAX", "L1", "L2"])]),
];

fn floats(ctx: &InferenceContext, b: &Builder) -> String {
    b.cast(ctx.name(0), DType::Float32)
}

fn expand_imputer(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    ctx.float_input(0)?;
    let x = ctx.name(0);
    let is_missing = match ctx.node.float("replaced_value_float").unwrap_or(0.0) {
        missing if missing.is_nan() => b.op("IsNaN", &[x]),
        missing => b.op("Equal", &[x, &b.float(missing)]),
    };
    let imputed = per_feature(ctx, b, "imputed_value_floats")?;
    Ok(vec![b.op("Where", &[&is_missing, &imputed, x])])
}

/// Divides each row by its norm, unless that is 0.
fn expand_normalizer(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let kind = match ctx.node.text("norm") {
        Some("L1") => "ReduceL1",
        Some("L2") => "ReduceL2",
        _ => "ReduceMax",
    };
    let x = floats(ctx, b);
    let norm = b.reduce(kind, &x, &[-1], true);
    let is_zero = b.op("Equal", &[&norm, &b.float(0.0)]);
    Ok(vec![b.div(
        &x,
        &b.op("Where", &[&is_zero, &b.float(1.0), &norm]),
    )])
}

/// Writes an attribute that has one number, or one for each feature.
fn per_feature(ctx: &InferenceContext, b: &Builder, name: &str) -> Result<String> {
    let shape = &ctx.input(0).shape;
    let values = ctx
        .node
        .floats(name)
        .with_context(|| format!("it lacks the attribute '{name}'"))?;
    let count = values.len();
    // Beyond two axes, runtimes disagree on which holds the features.
    let fits =
        matches!(shape[..], [features] | [_, features] if features.may_equal(Dim::Known(count)));
    ensure!(
        count == 1 || fits,
        "'{name}' has {count} numbers, which do not fit the shape {}",
        show_dims(shape)
    );
    let sizes = if count == 1 { Vec::new() } else { vec![count] };
    Ok(b.constant(Tensor::from_f32(&sizes, values.to_vec())))
}
