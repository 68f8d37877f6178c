//! The random operators. Their numbers are a hash of a *key* and of each element's position, so a
//! run holds no state, and every device and engine draws the same.
//!
//! The key is an input after those that ONNX defines, which normalizing adds. It follows from the
//! node's name and seed, and from the model's inputs. So each batch gets other numbers, and a
//! model shares them with its quantized form.

use std::f32::consts::TAU;

use anyhow::{Context, Result, ensure};
use qat_expr::{DType, show_dims};

use super::Declared::{Float, Int, Ints};
use super::attributes::count_or;
use super::{MANY, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// Gives floats between 0 and 1, but neither of those. Its inputs are their shape, and a key.
pub const UNIFORM: &str = "qat.Uniform";
/// Gives a key that changes with any element of its inputs, and with its attribute `salt`.
pub const FINGERPRINT: &str = "qat.Fingerprint";

/// The prime modulo which hashes are computed. A product of two residues fits an int64.
pub const MODULUS: i64 = (1 << 31) - 1;
/// What each round of the hash adds. They are arbitrary.
const ROUND_CONSTANTS: [i64; 4] = [0x243f_6a88, 0x05a3_08d3, 0x1319_8a2e, 0x0370_7344];
/// An arbitrary factor that spreads neighbouring numbers over all residues.
const SPREAD: i64 = 1_327_217_885;
/// How many different floats are drawn. Each, and the half that is added, is exact in a float32.
const LEVELS: i64 = 1 << 23;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("RandomUniform", 0..=1, expand_uniform).attributes(&[
        Int("dtype"),
        Float("high"),
        Float("low"),
        Float("seed"),
        Ints("shape"),
    ]),
    Operator::composite("RandomUniformLike", 1..=2, expand_uniform)
        .attributes(&[Int("dtype"), Float("high"), Float("low"), Float("seed")])
        .zero_gradient(),
    Operator::composite("RandomNormal", 0..=1, expand_normal).attributes(&[
        Int("dtype"),
        Float("mean"),
        Float("scale"),
        Float("seed"),
        Ints("shape"),
    ]),
    Operator::composite("RandomNormalLike", 1..=2, expand_normal)
        .attributes(&[Int("dtype"), Float("mean"), Float("scale"), Float("seed")])
        .zero_gradient(),
    Operator::composite("Bernoulli", 1..=2, |ctx, b| {
        let chances = ctx.float_input(0)?;
        let draws = uniform(ctx.node, b, &shape(ctx, b)?, 0);
        let hits = b.op("Less", &[&draws, &b.cast(ctx.name(0), DType::Float32)]);
        Ok(vec![b.cast(&hits, asked_type(ctx.node, chances.dtype))])
    })
    .attributes(&[Int("dtype"), Float("seed")])
    .zero_gradient(),
    Operator::composite("Multinomial", 1..=2, expand_multinomial)
        .attributes(&[Int("dtype"), Int("sample_size"), Float("seed")])
        .zero_gradient(),
    Operator::composite(FINGERPRINT, 0..=MANY, expand_fingerprint)
        .attributes(&[Int("salt")])
        .zero_gradient(),
    // With no rule to evaluate it, no pass takes its numbers for constants.
    Operator::new(UNIFORM, 2..=2, |ctx| {
        let key = ctx.input(1);
        ensure!(
            key.dtype == DType::Int64 && key.rank() == 0,
            "its key must be an int64 scalar"
        );
        Ok(vec![Fact::new(DType::Float32, ctx.input(0).as_shape()?)])
    })
    .sized_by(&[0])
    .zero_gradient()
    .body(uniform_body)
    .optional_kernel(),
];

/// Returns the position at which a node takes its key, if it draws random numbers.
pub fn key_input(node: &Node) -> Option<usize> {
    let operator = OPERATORS.iter().find(|operator| node.is(operator.kind))?;
    node.domain.is_empty().then_some(*operator.inputs.start())
}

fn asked_type(node: &Node, default: DType) -> DType {
    node.int("dtype").map_or(default, DType::from_onnx)
}

/// Writes the shape of the node's input, or else that of its attribute.
fn shape(ctx: &InferenceContext, b: &Builder) -> Result<String> {
    if key_input(ctx.node) != Some(0) {
        return Ok(b.shape(ctx.name(0)));
    }
    let sizes = ctx.node.ints("shape");
    Ok(b.ints(sizes.context("it lacks the attribute 'shape'")?))
}

/// Draws uniform numbers for a node. Each `stream` is independent of the others.
fn uniform(node: &Node, b: &Builder, shape: &str, stream: i64) -> String {
    let offset = b.int(stream * SPREAD);
    let key = match key_input(node).and_then(|position| node.input(position)) {
        Some(key) => b.add(key, &offset),
        None => offset,
    };
    b.op(UNIFORM, &[shape, &key])
}

/// Writes `start + factor * draws`, in the type that the node asks for.
fn stretched(ctx: &InferenceContext, b: &Builder, draws: &str, start: f32, factor: f32) -> String {
    let like = ctx.optional(0).map(|fact| fact.dtype);
    let default = like.filter(|dtype| dtype.is_float());
    let numbers = b.add(&b.scaled(draws, factor), &b.float(start));
    b.cast(
        &numbers,
        asked_type(ctx.node, default.unwrap_or(DType::Float32)),
    )
}

fn expand_uniform(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let low = ctx.node.float("low").unwrap_or(0.0);
    let high = ctx.node.float("high").unwrap_or(1.0);
    let draws = uniform(ctx.node, b, &shape(ctx, b)?, 0);
    Ok(vec![stretched(ctx, b, &draws, low, high - low)])
}

/// Writes the Box-Muller transform.
fn expand_normal(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let shape = shape(ctx, b)?;
    let [first, second] = [0, 1].map(|stream| uniform(ctx.node, b, &shape, stream));
    let radius = b.op("Sqrt", &[&b.scaled(&b.op("Log", &[&first]), -2.0)]);
    let draws = b.mul(&radius, &b.op("Cos", &[&b.scaled(&second, TAU)]));
    let mean = ctx.node.float("mean").unwrap_or(0.0);
    let scale = ctx.node.float("scale").unwrap_or(1.0);
    Ok(vec![stretched(ctx, b, &draws, mean, scale)])
}

/// Counts, for each draw, the classes whose running sum of chances lies below it.
fn expand_multinomial(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let logits = ctx.float_input(0)?;
    ensure!(
        logits.rank() == 2,
        "its input has shape {}, but must be a matrix",
        show_dims(&logits.shape)
    );
    let x = b.cast(ctx.name(0), DType::Float32);
    let sums = b.op("CumSum", &[&b.op("Softmax", &[&x]), &b.int(1)]);
    let sums = b.unsqueeze(&sums, &[1]);
    let each_row = b.indices([count_or(ctx.node, "sample_size", 1)?, 1]);
    let draws = uniform(ctx.node, b, &b.concat(&[&b.dim(&x, 0), &each_row], 0), 0);
    // The last sum is 1 only up to rounding.
    let draws = b.mul(&draws, &b.gather(&sums, &b.ints(&[-1]), 2));
    let passed = b.cast(&b.op("Less", &[&sums, &draws]), DType::Int64);
    let classes = b.reduce("ReduceSum", &passed, &[2], false);
    Ok(vec![b.cast(&classes, asked_type(ctx.node, DType::Int32))])
}

fn residue(b: &Builder, x: &str) -> String {
    b.op("Mod", &[x, &b.int(MODULUS)])
}

/// Sums the inputs' elements, each times its position. It does so in integers, where the order of
/// a sum does not matter.
fn expand_fingerprint(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let mut key = residue(b, &b.int(ctx.node.int("salt").unwrap_or(0)));
    for (name, fact) in ctx.node.inputs.iter().zip(ctx.present()) {
        let size = b.op("Size", &[name]);
        let mut elements = b.reshape(name, &b.unsqueeze(&size, &[0]));
        if fact.dtype.is_float() {
            let fine = b.scaled(&b.cast(&elements, DType::Float32), 65536.0);
            elements = b.op("Clip", &[&fine, &b.float(-1e15), &b.float(1e15)]);
        }
        let elements = residue(b, &b.cast(&elements, DType::Int64));
        let terms = b.mul(&elements, &b.add(&b.range(&size), &b.int(1)));
        // onnxruntime sums integers as doubles, so the terms stay small.
        let sum = b.sum_all(&b.op("Mod", &[&terms, &b.int(1_048_573)]));
        key = residue(b, &b.add(&b.mul(&key, &b.int(SPREAD)), &b.add(&sum, &size)));
    }
    Ok(vec![key])
}

/// Hashes each position by rounds of squaring, as ONNX's arithmetic is what every device can fuse.
fn uniform_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [shape, key] = node.first_inputs();
    let key = residue(b, key);
    let count = b.reduce(
        "ReduceProd",
        &b.concat(&[&b.ints(&[1]), shape], 0),
        &[],
        false,
    );
    let mut hash = residue(b, &b.add(&b.mul(&b.range(&count), &b.int(SPREAD)), &key));
    for constant in ROUND_CONSTANTS {
        let square = b.mul(&hash, &b.add(&hash, &b.int(constant)));
        hash = residue(b, &b.add(&square, &key));
    }
    let level = b.cast(&b.op("Mod", &[&hash, &b.int(LEVELS)]), DType::Float32);
    let draws = b.scaled(&b.add(&level, &b.float(0.5)), 1.0 / LEVELS as f32);
    Ok(vec![b.reshape(&draws, shape)])
}
