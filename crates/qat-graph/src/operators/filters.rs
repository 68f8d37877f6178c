//! The tables of a signal's front end: windows, and the mel filter bank.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::{DType, Dim};

use super::Declared::{self, Float, Int};
use super::Operator;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::tensor::Tensor;

const WINDOW_ATTRIBUTES: &[Declared] = &[Int("output_datatype"), Int("periodic")];

/// Defines a window, which is a sum of cosines.
const fn window(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, |ctx| Ok(vec![table(ctx, [size(ctx, 0)?])?]))
        .sized_by(&[0])
        .attributes(WINDOW_ATTRIBUTES)
        .evaluate(evaluate_window)
        .zero_gradient()
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    window("HannWindow"),
    window("BlackmanWindow"),
    window("HammingWindow").attributes(&[
        Float("alpha"),
        Float("beta"),
        Int("output_datatype"),
        Int("periodic"),
    ]),
    Operator::new("MelWeightMatrix", 5..=5, |ctx| {
        let frequencies = size(ctx, 1)?.divided_by(Known(2)) + Known(1);
        Ok(vec![table(ctx, [frequencies, size(ctx, 0)?])?])
    })
    // Only the host computes it, so a plan must know all inputs.
    .sized_by(&[0, 1, 2, 3, 4])
    .attributes(&[Int("output_datatype")])
    .evaluate(evaluate_mel)
    .zero_gradient(),
];

fn size(ctx: &InferenceContext, index: usize) -> Result<Dim> {
    ensure!(
        ctx.present().all(|fact| fact.count() == Some(1)),
        "its inputs must be single numbers"
    );
    Ok(ctx.input(index).as_shape()?[0])
}

fn table(ctx: &InferenceContext, shape: impl IntoIterator<Item = Dim>) -> Result<Fact> {
    let dtype = (ctx.node.int("output_datatype")).map_or(DType::Float32, DType::from_onnx);
    ensure!(
        dtype.is_float() || dtype.is_integer(),
        "it cannot give {dtype}"
    );
    Ok(Fact::new(dtype, shape))
}

fn evaluate_window(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let stated = |name, default| ctx.node.float(name).map_or(default, f64::from);
    let [level, first, second] = match ctx.node.op_type.as_str() {
        "HannWindow" => [0.5, 0.5, 0.0],
        "BlackmanWindow" => [0.42, 0.5, 0.08],
        _ => [
            stated("alpha", 25.0 / 46.0),
            stated("beta", 21.0 / 46.0),
            0.0,
        ],
    };
    let is_symmetric = ctx.node.int("periodic") == Some(0);
    let period = shape[0] as f64 - f64::from(u8::from(is_symmetric));
    let values = (0..shape[0]).map(|at| {
        let angle = TAU * at as f64 / period;
        level - first * angle.cos() + second * (2.0 * angle).cos()
    });
    Ok(Tensor::from_reals(dtype, shape, values))
}

/// Computes triangles whose corners lie on whole frequencies of the transform.
fn evaluate_mel(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let number = |index| Ok::<_, anyhow::Error>(ctx.value(index)?.to_f64()[0]);
    let (length, rate, low, high) = (number(1)?, number(2)?, number(3)?, number(4)?);
    let bands = shape[1];
    let frequency = |hertz: f64| ((length + 1.0) * hertz / rate).floor();
    ensure!(
        [low, high]
            .iter()
            .all(|&edge| (0.0..shape[0] as f64).contains(&frequency(edge))),
        "the band from {low} to {high} Hz does not fit a sample rate of {rate}"
    );
    let [low, high] = [low, high].map(|hertz| (hertz / 700.0).ln_1p());
    let corner = |index: usize| {
        let mel = low + (high - low) * index as f64 / (bands + 2) as f64;
        frequency(700.0 * mel.exp_m1())
    };
    let corners: Vec<f64> = (0..bands + 2).map(corner).collect();
    let weight = |at: f64, triangle: &[f64]| {
        let [left, peak, right] = [triangle[0], triangle[1], triangle[2]];
        if at == peak {
            1.0
        } else if at < peak {
            ((at - left) / (peak - left)).max(0.0)
        } else {
            ((right - at) / (right - peak)).max(0.0)
        }
    };
    let rows = (0..shape[0]).flat_map(|at| {
        corners
            .windows(3)
            .map(move |triangle| weight(at as f64, triangle))
    });
    Ok(Tensor::from_reals(dtype, shape, rows))
}
