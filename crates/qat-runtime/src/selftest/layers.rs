//! Self-tests of layers between quantizers, which multiply levels and run the next quantizer in their
//! epilogue, and of attention.
//!
//! Every scale is a power of two. The reference's float sums are then exact too, so a forward pass must
//! equal it bit for bit.

use anyhow::Result;
use qat_graph::{DType, QuantSpec, QuantSpecExt, Tensor};

use super::SelfTest;
use super::case::{Case, check};

/// The limit for attention with a quantizer after its softmax. One probability that rounds to its
/// neighbouring level moves a result by less.
const LEVELS_APART: f64 = 5e-3;

/// What takes a gradient.
#[derive(Clone, Copy, PartialEq)]
enum Training {
    Nothing,
    /// The inputs, weights and biases.
    Values,
    /// Those, and the scales.
    Scales,
}

/// A builder of quantized layers.
struct Layers<'a> {
    c: &'a Case,
    training: Training,
    /// The rows of the largest layers.
    large_rows: usize,
}

/// The self-tests of this module. `gemm_limit` is the limit for gradients.
pub fn checks(gemm_limit: f64, large_rows: usize) -> Result<Vec<SelfTest>> {
    type Build = fn(&Layers) -> Vec<String>;
    let layers: [(&str, Build); 4] = [
        ("MatMul and Gemm", matrix_products),
        ("Conv", convolutions),
        ("depthwise Conv and MaxPool", windows),
        ("layers in large tiles", large_tiles),
    ];
    let test = |name: String, limit, build: Build, training| {
        check(&name, limit, |c| {
            build(&Layers {
                c,
                training,
                large_rows,
            })
        })
    };
    let mut checks = Vec::new();
    for (name, build) in layers {
        checks.push(test(
            format!("Quantized {name}"),
            0.0,
            build,
            Training::Nothing,
        )?);
        checks.push(test(
            format!("Gradients of quantized {name}"),
            gemm_limit,
            build,
            Training::Values,
        )?);
    }
    let limit = gemm_limit.max(LEVELS_APART);
    checks.extend([
        test(
            "NaN through a quantizer".into(),
            0.0,
            not_a_number,
            Training::Nothing,
        )?,
        test(
            "Scale gradients between layers".into(),
            gemm_limit,
            short_network,
            Training::Scales,
        )?,
        test(
            "Quantized attention".into(),
            limit,
            quantized_attention,
            Training::Values,
        )?,
        test(
            "Scale gradients in attention".into(),
            limit,
            wide_attention,
            Training::Scales,
        )?,
        test(
            "Float attention".into(),
            gemm_limit,
            float_attention,
            Training::Values,
        )?,
    ]);
    Ok(checks)
}

impl Layers<'_> {
    fn input(&self, value: Tensor) -> String {
        match self.training {
            Training::Nothing => self.c.given(value),
            Training::Values | Training::Scales => self.c.varying(value),
        }
    }

    /// Adds an input of multiples of 1/64, between -2 and 2.
    fn x(&self, shape: &[usize]) -> String {
        let whole = self.c.random_integers(shape, -128, 128);
        let values = whole.to_i64().iter().map(|&x| x as f32 / 64.0).collect();
        self.input(Tensor::from_f32(shape, values))
    }

    fn fake_quant(
        &self,
        x: &str,
        spec: Result<QuantSpec>,
        scale: Tensor,
        zero_point: Tensor,
    ) -> String {
        let spec = spec.expect("the type is a quantizer's");
        let scale = match self.training {
            Training::Scales => self.c.varying(scale),
            Training::Nothing | Training::Values => self.c.constant(scale),
        };
        let zero_point = self.c.constant(zero_point.cast(spec.dtype.widened()));
        let inputs = [x, &scale, &zero_point];
        self.c
            .multi("qat.FakeQuant", &inputs, &spec.to_attributes(), 1)
            .remove(0)
    }

    /// Quantizes to unsigned bytes, with the scale `2^exponent`.
    fn unsigned(&self, x: &str, exponent: i32, zero_point: i64) -> String {
        let scale = Tensor::scalar(2_f32.powi(exponent));
        let zero_point = Tensor::from_i64(&[], vec![zero_point]);
        self.fake_quant(x, QuantSpec::per_tensor(DType::UInt8), scale, zero_point)
    }

    /// Adds a quantized input.
    fn activation(&self, shape: &[usize]) -> String {
        self.unsigned(&self.x(shape), -6, 117)
    }

    /// Adds a signed weight that has a scale and a zero point for each position along `axis`.
    fn weight(&self, shape: &[usize], axis: usize) -> String {
        let exponents = self.c.random_integers(&[shape[axis]], -6, -3);
        let scales = exponents
            .to_i64()
            .iter()
            .map(|&own| 2_f32.powi(own as i32))
            .collect();
        let spec = QuantSpec::per_tensor(DType::Int8).map(|spec| QuantSpec {
            axis: Some(axis),
            ..spec
        });
        let zero_points = self.c.random_integers(&[shape[axis]], -9, 9);
        let scales = Tensor::from_f32(&[shape[axis]], scales);
        self.fake_quant(&self.x(shape), spec, scales, zero_points)
    }

    /// Adds a Relu and a quantizer, which clamps the largest results of a layer.
    fn finished(&self, y: &str) -> String {
        self.unsigned(&self.c.op("Relu", &[y]), -4, 3)
    }

    /// Adds a convolution of a quantized weight and a bias.
    fn conv(&self, x: &str, weight: &[usize], groups: usize, stride: usize) -> String {
        let pads = [weight[2] / 2, weight[3] / 2].repeat(2);
        let inputs = [x, &self.weight(weight, 0), &self.x(&weight[..1])];
        let lists: [(&str, &[usize]); 2] = [("pads", &pads), ("strides", &[stride; 2])];
        self.c
            .windowed("Conv", &inputs, &lists, &[("group", groups as i64)])
    }

    /// Adds a MatMul of a quantized weight, and a bias.
    fn dense(&self, x: &str, depth: usize, columns: usize) -> String {
        let product = self
            .c
            .op("MatMul", &[x, &self.weight(&[depth, columns], 1)]);
        self.c.add(&product, &self.x(&[columns]))
    }

    /// Adds attention with a mask. The shape is the samples, heads, queries, keys and features, and
    /// `finish` is applied to the heads and to the probabilities.
    fn attention(&self, shape: [usize; 5], finish: impl Fn(&str, i32, i64) -> String) -> String {
        let c = self.c;
        let [samples, heads, queries, keys, features] = shape;
        let split = |tokens: usize, order: &[usize]| {
            finish(
                &c.transpose(&self.x(&[samples, tokens, heads, features]), order),
                -6,
                131,
            )
        };
        let scores = c.op(
            "MatMul",
            &[&split(queries, &[0, 2, 1, 3]), &split(keys, &[0, 2, 3, 1])],
        );
        let mask = c.given(c.random(&[samples, 1, 1, keys], -3.0, 0.0));
        let softmax = c.op("Softmax", &[&c.add(&c.scaled(&scores, 0.0625), &mask)]);
        let mixed = c.op(
            "MatMul",
            &[&finish(&softmax, -11, 0), &split(keys, &[0, 2, 1, 3])],
        );
        c.transpose(&mixed, &[0, 2, 1, 3])
    }
}

fn matrix_products(l: &Layers) -> Vec<String> {
    let c = l.c;
    let gemm_inputs = [l.activation(&[33, 20]), l.weight(&[18, 20], 0), l.x(&[18])];
    let turned = c.transpose(&l.activation(&[2, 48, 32]), &[0, 2, 1]);
    vec![
        l.finished(&l.dense(&l.activation(&[2, 35, 144]), 144, 80)),
        l.finished(&l.dense(&l.activation(&[70, 45]), 45, 27)),
        c.op_with(
            "Gemm",
            &gemm_inputs.each_ref().map(String::as_str),
            &[("transB", 1.into())],
        ),
        c.op("MatMul", &[&turned, &l.activation(&[2, 48, 20])]),
    ]
}

/// A layer with one NaN in its input, which no byte holds. Only that row of its result is NaN.
fn not_a_number(l: &Layers) -> Vec<String> {
    let mut values = vec![0.5; 3 * 16];
    values[20] = f32::NAN;
    let x = l.unsigned(&l.input(Tensor::from_f32(&[3, 16], values)), -6, 117);
    vec![l.dense(&x, 16, 8)]
}

fn convolutions(l: &Layers) -> Vec<String> {
    let stem = l.finished(&l.conv(&l.activation(&[2, 3, 13, 11]), &[16, 3, 3, 3], 1, 1));
    let grouped = l.conv(&l.activation(&[1, 16, 7, 6]), &[10, 8, 3, 1], 2, 1);
    let inputs = [l.activation(&[1, 16, 3, 5]), l.weight(&[16, 8, 2, 1], 1)];
    let upsampled =
        l.c.op("ConvTranspose", &inputs.each_ref().map(String::as_str));
    vec![
        upsampled,
        l.conv(&stem, &[24, 16, 3, 3], 1, 2),
        l.finished(&grouped),
    ]
}

fn windows(l: &Layers) -> Vec<String> {
    let pooled = |x: &str| {
        let lists: [(&str, &[usize]); 3] = [
            ("kernel_shape", &[3, 3]),
            ("strides", &[2, 2]),
            ("pads", &[1; 4]),
        ];
        l.c.windowed("MaxPool", &[x], &lists, &[])
    };
    let wide = l.finished(&l.conv(&l.activation(&[2, 8, 11, 9]), &[8, 1, 3, 3], 8, 2));
    let long = l.conv(&l.activation(&[1, 3, 4, 20]), &[3, 1, 1, 9], 3, 1);
    let inputs = [l.activation(&[1, 4, 3, 5]), l.weight(&[4, 1, 2, 2], 0)];
    let inputs = inputs.each_ref().map(String::as_str);
    let upsampled = l.c.windowed(
        "ConvTranspose",
        &inputs,
        &[("strides", &[2, 2])],
        &[("group", 4)],
    );
    vec![pooled(&wide), long, upsampled]
}

/// Layers that fill the largest tiles, and the tall ones.
fn large_tiles(l: &Layers) -> Vec<String> {
    let rows = l.large_rows;
    let matmul = l.dense(&l.activation(&[rows, 128]), 128, 128);
    let conv = l.conv(&l.activation(&[1, 16, rows / 8, 8]), &[64, 16, 3, 1], 1, 1);
    vec![l.finished(&matmul), conv]
}

/// Layers whose gradients' epilogues sum the gradients of scales and biases.
fn short_network(l: &Layers) -> Vec<String> {
    let first = l.finished(&l.conv(&l.activation(&[2, 8, 9, 9]), &[8, 8, 1, 1], 1, 1));
    let second = l.finished(&l.conv(&first, &[8, 1, 3, 3], 8, 1));
    vec![l.conv(&second, &[8, 8, 3, 3], 1, 2)]
}

fn quantized_attention(l: &Layers) -> Vec<String> {
    vec![l.attention([2, 2, 70, 45, 24], |x, exponent, zero| {
        l.unsigned(x, exponent, zero)
    })]
}

fn wide_attention(l: &Layers) -> Vec<String> {
    vec![l.attention([1, 2, 33, 70, 100], |x, exponent, zero| {
        l.unsigned(x, exponent, zero)
    })]
}

fn float_attention(l: &Layers) -> Vec<String> {
    vec![l.attention([1, 2, 40, 67, 64], |x, _, _| x.into())]
}
