//! The standardization of features that starts a scikit-learn pipeline.

use anyhow::{Context, Result, ensure};
use qat_expr::{DType, show_dims};

use super::Declared::Floats;
use super::Operator;
use crate::context::InferenceContext;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] =
    &[Operator::composite("ai.onnx.ml.Scaler", 1..=1, expand)
        .attributes(&[Floats("offset"), Floats("scale")])];

fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let shape = &ctx.input(0).shape;
    let constant = |name: &str| {
        let values = ctx
            .node
            .floats(name)
            .with_context(|| format!("it lacks the attribute '{name}'"))?;
        let count = values.len();
        // Beyond two axes, runtimes disagree on which holds the features.
        let fits = matches!(shape[..], [features] | [_, features] if features.is_none_or(|features| features == count));
        ensure!(
            count == 1 || fits,
            "'{name}' has {count} numbers, which do not fit the shape {}",
            show_dims(shape)
        );
        let sizes = if count == 1 { Vec::new() } else { vec![count] };
        Ok(b.constant(Tensor::from_f32(&sizes, values.to_vec())))
    };
    let centered = b.sub(&b.cast(ctx.name(0), DType::Float32), &constant("offset")?);
    Ok(vec![b.mul(&centered, &constant("scale")?)])
}
