//! Tests of models in QOperator form and with dynamic quantization.

use qat::Batch;
use qat_graph::{DType, Model, Node, Tensor};

use crate::support::{Scratch, assert_close, batch, bytes, integers, model, node, run, uniform};

const WEIGHT: [i64; 4] = [100, -20, 40, 127];

fn dynamic_quantizer() -> Node {
    Node::new("DynamicQuantizeLinear", &["x"], &["q", "step", "zero"])
}

fn cast_to_float(text: &str) -> Node {
    node(text).with("to", DType::Float32.to_onnx())
}

/// Builds one layer as `quantize_dynamic` writes it.
fn dynamic_model() -> Model {
    let constants = [
        ("w", integers(DType::Int8, &[2, 2], &WEIGHT)),
        ("w_scale", Tensor::from_f32(&[2], vec![0.01, 0.02])),
    ];
    let nodes = [
        dynamic_quantizer(),
        node("sums = MatMulInteger q w zero"),
        cast_to_float("floats = Cast sums"),
        node("scale = Mul step w_scale"),
        node("y = Mul floats scale"),
    ];
    model(&[2], &constants, nodes)
}

/// Builds two QGemm nodes that add the same integers, each under its own scale.
fn qoperator_model() -> Model {
    let constants = [
        ("x_scale", Tensor::scalar(0.01)),
        ("h_scale", Tensor::scalar(0.02)),
        ("zero", integers(DType::UInt8, &[], &[128])),
        ("w", integers(DType::Int8, &[2, 2], &WEIGHT)),
        ("w_scale", Tensor::scalar(0.01)),
        ("w_zero", integers(DType::Int8, &[], &[0])),
        ("b", integers(DType::Int32, &[2], &[1000, -2000])),
    ];
    let nodes = [
        "q = QuantizeLinear x x_scale zero",
        "h = com.microsoft.QGemm q x_scale zero w w_scale w_zero b h_scale zero",
        "y = com.microsoft.QGemm h h_scale zero w w_scale w_zero b",
    ];
    model(&[2], &constants, nodes.map(node))
}

fn samples(values: &[f32]) -> Batch {
    let shape = [values.len() / 2, 2];
    batch(&[("x", Tensor::from_f32(&shape, values.to_vec()))])
}

/// Returns a folder with a model, and with data that it has yet to learn.
fn scratch_with(model: &Model) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m.onnx", bytes(model));
    let x = uniform(&[64, 2], 1.0, 1);
    let data = batch(&[("x", x.clone()), ("target", x)]);
    data.save_npz(scratch.path("d.npz")).unwrap();
    scratch
}

fn read(scratch: &Scratch, name: &str) -> Model {
    qat_onnx::from_bytes(&scratch.read(name)).unwrap()
}

#[test]
fn a_dynamic_range_is_that_of_the_whole_batch() {
    // The range gives a step of 0.01, so 0.504 counts as 0.5.
    let y = run(&dynamic_model(), &samples(&[-0.55, 2.0, 0.504, 0.0]));
    assert_close("y", &y, &[0.25, 5.3, 0.5, -0.2], 1e-5, 0.0);
    assert_eq!(run(&dynamic_model(), &samples(&[0.0, 0.0])), [0.0, 0.0]);
}

#[test]
fn an_untrained_export_keeps_every_node_and_number() {
    for source in [dynamic_model(), qoperator_model()] {
        let scratch = scratch_with(&source);
        scratch.succeeds("qat-gen m.onnx --out a --loss mse --learn-scales");
        scratch.succeeds("qat train a --data d.npz --steps 1 --lr 0");
        scratch.succeeds("qat export a --out t.onnx");
        let exported = read(&scratch, "t.onnx").graph;
        assert_eq!(exported.nodes, source.graph.nodes);
        assert_eq!(exported.initializers, source.graph.initializers);
    }
}

#[test]
fn the_export_has_the_loss_that_training_reached() {
    for source in [dynamic_model(), qoperator_model()] {
        let scratch = scratch_with(&source);
        scratch.succeeds("qat-gen m.onnx --out a --loss mse --learn-scales");
        scratch.succeeds("qat train a --data d.npz --steps 40 --lr 0.02");
        scratch.succeeds("qat export a --out t.onnx");
        let [given, trained, exported] =
            ["m.onnx --loss mse", "a", "t.onnx --loss mse"].map(|subject| {
                let scores = scratch.json(&format!("qat eval {subject} --data d.npz --json"));
                scores["loss"].as_f64().unwrap() as f32
            });
        assert!(trained < 0.5 * given, "from {given} to {trained}");
        assert_close("the loss", &[exported], &[trained], 1e-4, 0.0);
    }
}

#[test]
fn wide_weights_are_reported_and_are_narrowed_only_on_request() {
    let scratch = scratch_with(&dynamic_model());
    let verdict = |file: &str, target: &str| {
        let line = format!("qat inspect {file} --target {target} --json");
        let printed: serde_json::Value =
            serde_json::from_slice(&scratch.call(&line).stdout).unwrap();
        let mut findings = printed["findings"].as_array().unwrap().iter();
        let of_product = findings.find(|own| own["node"].to_string().contains("MatMulInteger"));
        of_product.map(|own| own["verdict"].as_str().unwrap().to_owned())
    };
    assert_eq!(verdict("m.onnx", "ort").as_deref(), Some("inexact"));
    assert_eq!(verdict("m.onnx", "tensorrt").as_deref(), Some("refused"));

    let line = "qat finetune m.onnx --data d.npz --steps 1 --lr 0 --refit=false --no-engine-check";
    scratch.succeeds(&format!("{line} --out kept.onnx"));
    let kept = read(&scratch, "kept.onnx").graph;
    assert_eq!(*kept.constant("w").unwrap().to_i64(), WEIGHT);
    scratch.succeeds(&format!("{line} --out narrow.onnx --reduce-range"));
    assert_eq!(verdict("narrow.onnx", "ort"), None);
}

#[test]
fn a_product_that_stays_in_integers_is_exact_and_gets_a_note() {
    const DEPTH: usize = 1001;
    // Their sum is odd and above 2²⁴, so no float holds it.
    let sum = 255 * 255 * DEPTH as i64;
    let constants = [
        ("w", integers(DType::UInt8, &[DEPTH, 1], &[255; DEPTH])),
        ("offset", integers(DType::Int32, &[], &[3 - sum])),
    ];
    let nodes = [
        dynamic_quantizer(),
        node("sums = MatMulInteger q w zero"),
        node("rest = Add sums offset"),
        cast_to_float("y = Cast rest"),
    ];
    let source = model(&[DEPTH], &constants, nodes);
    let ones = batch(&[("x", Tensor::from_f32(&[1, DEPTH], vec![1.0; DEPTH]))]);
    assert_eq!(run(&source, &ones), [3.0]);
    let notices = &scratch_with(&source).json("qat inspect m.onnx --json")["notices"];
    assert!(
        notices
            .to_string()
            .contains("no gradient crosses the MatMulInteger")
    );
}

#[test]
fn quantizing_again_is_refused() {
    let constants = [
        ("w", integers(DType::Int8, &[2, 2], &WEIGHT)),
        ("w_scale", Tensor::scalar(0.01)),
    ];
    let layer = node("y = com.microsoft.DynamicQuantizeMatMul x w w_scale");
    scratch_with(&model(&[2], &constants, [layer])).fails(
        "qat quantize m.onnx --data d.npz --out q.onnx",
        &["quantized already", "DynamicQuantizeMatMul"],
    );
}

#[test]
fn operators_that_onnxruntime_cannot_run_follow_their_float_forms() {
    let constants = [
        ("scale", Tensor::scalar(0.5)),
        ("zero", integers(DType::Int8, &[], &[0])),
        ("w", integers(DType::Int8, &[1, 2, 2], &[2, 4, -1, 3])),
        ("w_scale", Tensor::from_f32(&[2], vec![0.5, 1.0])),
        ("b", integers(DType::Int32, &[2], &[4, 2])),
    ];
    let nodes = [
        node("q = QuantizeLinear x scale zero"),
        node("t = com.microsoft.QLinearConvTranspose q scale zero w w_scale zero scale zero b"),
        // With no zero points, the result keeps the type of the input.
        node("m = com.microsoft.QLinearReduceMean t scale _ scale").with("axes", vec![2_i64]),
        node("y = DequantizeLinear m scale"),
    ];
    let x = batch(&[("x", Tensor::from_f32(&[1, 1, 2], vec![-1.0, -2.0]))]);
    // The channels are [0, -3, -3] and [2, 0, -5].
    assert_eq!(run(&model(&[1, 2], &constants, nodes), &x), [-2.0, -1.0]);
}
