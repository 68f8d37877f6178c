//! The discrete Fourier transform, of a whole signal or of its frames. A last axis of size 2 holds
//! the real and the imaginary part.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, show_dims};

use super::Declared::Int;
use super::Operator;
use super::broadcast::agree;
use super::mask::single_integer;
use super::slice::{resized_axis, slice_axis};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The transform of `[signals, length, 2]` along its length. `inverse` only turns the phase the
/// other way, and does not divide by the length.
pub const FOURIER: &str = "qat.Fourier";

/// The logarithm of the power in each band of each frame, as `[signals, bands, frames]`, of real
/// signals along the last axis.
pub const LOG_SPECTRUM: &str = "qat.LogSpectrum";
/// The samples in a frame of that spectrum. Frames overlap by three quarters.
pub const SPECTRUM_FRAME: usize = 1024;
/// The frequencies in one of its bands. The power at a single one varies too much with the phases.
const BAND_WIDTH: usize = 8;
/// The power that is added to each band. It is that of noise 90 dB below full scale.
const POWER_FLOOR: f32 = 4e-7;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("DFT", 1..=3, expand_dft).attributes(&[Int("inverse"), Int("onesided")]),
    Operator::composite("STFT", 2..=4, expand_stft)
        .attributes(&[Int("onesided")])
        .settings(&[2]),
    Operator::composite(LOG_SPECTRUM, 1..=1, expand_log_spectrum),
    Operator::new(FOURIER, 1..=1, |ctx| {
        let x = ctx.float_input(0)?;
        ensure!(
            x.rank() == 3 && x.shape[2].may_equal(Known(2)),
            "it cannot transform the shape {}",
            show_dims(&x.shape)
        );
        Ok(vec![x.like()])
    })
    .attributes(&[Int("inverse")])
    .gradient(|g, _| Ok(fourier(g, &g.dy(), !g.ctx.node.flag("inverse"))))
    .body(|node, b| {
        let x = &node.inputs[0];
        let y = b.op_like("DFT", &[x], node);
        Ok(vec![if node.flag("inverse") {
            b.mul(&y, &b.cast(&b.dim(x, 1), DType::Float32))
        } else {
            y
        }])
    }),
];

fn fourier(b: &Builder, x: &str, inverse: bool) -> String {
    b.op_with(FOURIER, &[x], &[("inverse", inverse.into())])
}

/// Returns a length that an input gives, as a vector. Fails if it is known to be less than 1.
fn length_input(ctx: &InferenceContext, b: &Builder, index: usize) -> Result<String> {
    let length = single_integer(ctx, b, index)?;
    if let Ok(value) = ctx.value(index) {
        let value = value.to_i64()[0];
        ensure!(
            value > 0,
            "its input '{}' is {value}, but must be positive",
            ctx.name(index)
        );
    }
    Ok(b.unsqueeze(&length, &[0]))
}

fn expand_dft(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let signal = ctx.float_input(0)?;
    let rank = signal.rank();
    let axis = match ctx.ints(2)?.as_deref() {
        None => signal.axis(-2)?,
        Some(&[axis]) => signal.axis(axis)?,
        Some(_) => bail!("its axis must be a single integer"),
    };
    ensure!(
        axis + 1 < rank && matches!(signal.shape[rank - 1].known(), Some(1 | 2) | None),
        "it cannot transform axis {axis} of the shape {}, whose last must hold 1 or 2 parts",
        show_dims(&signal.shape)
    );
    let [inverse, is_onesided] = ["inverse", "onesided"].map(|name| ctx.node.flag(name));
    let [zero, one, two] = [0, 1, 2].map(|number| b.ints(&[number]));
    let x = b.swap_axes(ctx.name(0), rank, axis, rank - 2);
    let length = match ctx.optional(1) {
        Some(_) => length_input(ctx, b, 1)?,
        None if inverse && is_onesided => b.mul(&b.sub(&b.dim(&x, -2), &one), &two),
        None => b.dim(&x, -2),
    };
    let half = b.add(&b.div(&length, &two), &one);

    let outer = b.dims(&x, 0, Some(-2));
    let count = b.reduce("ReduceProd", &b.concat(&[&one, &outer], 0), &[], true);
    let mut rows = b.reshape_to(&x, &[&count, &b.dims(&x, -2, None)]);
    if inverse && is_onesided {
        // Each frequency stands for its mirror image too, unless it is its own.
        let doubled = b.mul(&b.range(&half), &two);
        let is_own = b.op("Equal", &[&b.op("Mod", &[&doubled, &length]), &zero]);
        let counts = b.op("Where", &[&is_own, &b.float(1.0), &b.float(2.0)]);
        rows = b.mul(
            &resized_axis(b, &rows, 1, &half),
            &b.unsqueeze(&counts, &[1]),
        );
    }
    let complex = resized_axis(b, &resized_axis(b, &rows, 1, &length), 2, &two);
    let mut y = fourier(b, &complex, inverse);
    if inverse {
        y = b.div(&y, &b.cast(&length, DType::Float32));
    }
    if is_onesided {
        y = match inverse {
            true => slice_axis(b, &y, 2, &zero, &one),
            false => slice_axis(b, &y, 1, &zero, &half),
        };
    }
    let y = b.reshape_to(&y, &[&outer, &b.dims(&y, 1, None)]);
    Ok(vec![b.swap_axes(&y, rank, axis, rank - 2)])
}

fn expand_log_spectrum(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let frame = SPECTRUM_FRAME as i64;
    let samples = b.cast(ctx.name(0), DType::Float32);
    let signals = b.op_with("Flatten", &[&samples], &[("axis", (-1).into())]);
    // Even an empty signal then has a frame.
    let padded = b.op("Pad", &[&signals, &b.ints(&[0, frame / 2, 0, frame / 2])]);
    let window = b.op("HannWindow", &[&b.int(frame)]);
    let parts = b.op("STFT", &[&padded, &b.int(frame / 4), &window]);
    let below_nyquist = slice_axis(b, &parts, 2, &b.ints(&[0]), &b.ints(&[frame / 2]));
    let band_shape = b.indices([SPECTRUM_FRAME / 2 / BAND_WIDTH, 2 * BAND_WIDTH]);
    let bands = b.reshape_to(&below_nyquist, &[&b.dims(&parts, 0, Some(2)), &band_shape]);
    let sums = b.reduce("ReduceSum", &b.mul(&bands, &bands), &[3], false);
    let power = b.scaled(&sums, 1.0 / BAND_WIDTH as f32);
    let logarithm = b.op("Log", &[&b.add(&power, &b.float(POWER_FLOOR))]);
    Ok(vec![b.transpose(&logarithm, &[0, 2, 1])])
}

fn expand_stft(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let shape = &ctx.float_input(0)?.shape;
    // onnxruntime also takes a real signal without its last axis, as PyTorch exports it.
    let signal = match shape.len() {
        2 => b.unsqueeze(ctx.name(0), &[2]),
        3 => ctx.name(0).into(),
        _ => bail!(
            "its signal has shape {}, but must have three axes",
            show_dims(shape)
        ),
    };
    let step = length_input(ctx, b, 1)?;
    let window = ctx.node.input(2);
    let (length, known_length) = match (ctx.optional(3), ctx.optional(2)) {
        (Some(fact), _) => (
            length_input(ctx, b, 3)?,
            fact.as_shape()?.pop().unwrap_or(Unknown),
        ),
        (None, Some(fact)) => (b.dim(ctx.name(2), 0), fact.count().into()),
        (None, None) => (b.dim(&signal, 1), shape[1]),
    };
    if let Some(window) = ctx.optional(2) {
        agree(&window.shape, &[known_length]).context("its window does not fit its frames")?;
    }
    if let (Known(frame), Known(size)) = (known_length, shape[1]) {
        ensure!(
            frame <= size,
            "a frame of {frame} does not fit a signal of {size}"
        );
    }

    let count = b.add(
        &b.div(&b.sub(&b.dim(&signal, 1), &length), &step),
        &b.int(1),
    );
    let starts = b.unsqueeze(&b.mul(&b.range(&count), &step), &[1]);
    let mut frames = b.gather(&signal, &b.add(&starts, &b.range(&length)), 1);
    if let Some(window) = window {
        frames = b.mul(&frames, &b.unsqueeze(window, &[1]));
    }
    let is_onesided = ctx.node.int("onesided") != Some(0);
    Ok(vec![b.op_with(
        "DFT",
        &[&frames],
        &[("onesided", is_onesided.into())],
    )])
}
