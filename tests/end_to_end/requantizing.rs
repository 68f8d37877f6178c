//! Tests of what `finetune` fits, before it trains, in a model that was quantized elsewhere.

use qat_graph::{DType, Model, Tensor};

use crate::support::{Scratch, batch, bytes, integers, model, node, uniform};

const WIDTH: usize = 32;
const SCALE: f32 = 1.0 / 7.0;
/// A run that changes nothing by training.
const FLAGS: &str = "--data d.npz --eval-data e.npz --steps 1 --lr 0 --out out.onnx --json";

fn weights() -> [(&'static str, Tensor); 2] {
    [
        ("w1", uniform(&[WIDTH, WIDTH], 1.0, 1)),
        ("w2", uniform(&[WIDTH, 8], 1.0, 2)),
    ]
}

/// Builds two layers with 4-bit weights at their nearest levels, which are stored as floats or as
/// integers. The input's 8-bit range is thirty times too wide.
fn qdq_model(stores_floats: bool) -> Model {
    let mut constants = vec![
        ("x_scale", Tensor::scalar(0.25)),
        ("x_zero", integers(DType::UInt8, &[], &[128])),
        ("w_zero", integers(DType::Int4, &[], &[0])),
        ("w1_scale", Tensor::scalar(SCALE)),
        ("w2_scale", Tensor::scalar(SCALE)),
    ];
    let mut nodes = vec![
        node("xq = QuantizeLinear x x_scale x_zero"),
        node("xd = DequantizeLinear xq x_scale x_zero"),
    ];
    for (name, weight) in weights() {
        let mut stored = name.to_owned();
        if stores_floats {
            nodes.push(node(&format!(
                "{name}q = QuantizeLinear {name} {name}_scale w_zero"
            )));
            stored += "q";
            constants.push((name, weight));
        } else {
            let levels =
                Vec::from_iter(weight.to_f32().iter().map(|it| (it / SCALE).round() as i64));
            constants.push((name, integers(DType::Int4, weight.shape(), &levels)));
        }
        nodes.push(node(&format!(
            "{name}d = DequantizeLinear {stored} {name}_scale w_zero"
        )));
    }
    nodes.extend(["h = MatMul xd w1d", "r = Relu h", "y = MatMul r w2d"].map(node));
    model(&[WIDTH], &constants, nodes)
}

/// Returns a folder with that model, its float model, and data whose features are correlated.
fn scratch(stores_floats: bool) -> Scratch {
    let scratch = Scratch::new();
    let layers = ["h = MatMul x w1", "r = Relu h", "y = MatMul r w2"].map(node);
    scratch.write("float.onnx", bytes(&model(&[WIDTH], &weights(), layers)));
    scratch.write("qdq.onnx", bytes(&qdq_model(stores_floats)));
    for (name, seed) in [("d.npz", 3), ("e.npz", 4)] {
        let causes = uniform(&[300, 4], 1.0, seed).into_f32();
        let features = (0..300 * WIDTH).map(|at| causes[at / 8]).collect();
        let samples = batch(&[("x", Tensor::from_f32(&[300, WIDTH], features))]);
        samples.save_npz(scratch.path(name)).unwrap();
    }
    scratch
}

fn error(scratch: &Scratch, model: &str) -> f64 {
    let line = format!("qat eval {model} --float-model float.onnx --data e.npz --json");
    scratch.json(&line)["error"].as_f64().unwrap()
}

fn constant(scratch: &Scratch, model: &str, name: &str) -> Tensor {
    let model = qat_onnx::read(&scratch.path(model)).unwrap();
    model.graph.constant(name).unwrap().clone()
}

#[test]
fn ranges_and_levels_are_fitted_and_the_graph_stays() {
    for stores_floats in [false, true] {
        let scratch = scratch(stores_floats);
        let line = format!("qat finetune qdq.onnx --float-model float.onnx {FLAGS}");
        let outcome = scratch.json(&line);
        let [before, after] = ["qdq.onnx", "out.onnx"].map(|model| error(&scratch, model));
        assert!(after < 0.4 * before, "{before} to {after}");
        let reported = |name: &str| outcome[name]["evaluation"]["error"].as_f64().unwrap();
        assert!(
            (reported("quantized") / before - 1.0).abs() < 1e-4,
            "{outcome}"
        );
        assert!((reported("trained") / after - 1.0).abs() < 1e-4 && outcome["improved"] == true);
        let written = qat_onnx::read(&scratch.path("out.onnx")).unwrap();
        assert_eq!(written.graph.nodes, qdq_model(stores_floats).graph.nodes);
    }
}

#[test]
fn what_must_not_train_is_not_fitted() {
    let scratch = scratch(false);
    let is_kept =
        |name| constant(&scratch, "out.onnx", name) == constant(&scratch, "qdq.onnx", name);
    let line = format!("qat finetune qdq.onnx --float-model float.onnx {FLAGS}");
    scratch.succeeds(&format!("{line} --freeze w1*"));
    assert!(is_kept("w1") && is_kept("w1_scale") && !is_kept("w2"));
    scratch.succeeds(&format!("{line} --refit=false"));
    assert!(["w1", "w2", "x_scale"].into_iter().all(is_kept));
}

#[test]
fn under_narrow_activations_training_starts_from_the_float_weights() {
    let scratch = scratch(true);
    let mut narrow = qdq_model(true);
    narrow
        .graph
        .set_constant("x_zero", integers(DType::UInt4, &[], &[8]));
    scratch.write("qdq.onnx", bytes(&narrow));
    scratch.succeeds(&format!(
        "qat finetune qdq.onnx --float-model float.onnx {FLAGS}"
    ));
    assert!(constant(&scratch, "out.onnx", "w1") == weights()[0].1);
}

#[test]
fn a_method_that_loses_on_the_held_back_data_is_left_out() {
    // As after training: the floats behind the quantizers are not what the model should compute.
    let scratch = scratch(true);
    scratch.write("float.onnx", scratch.read("qdq.onnx"));
    let output = scratch.call(&format!(
        "qat finetune qdq.onnx --float-model float.onnx {FLAGS}"
    ));
    let notes = String::from_utf8_lossy(&output.stderr);
    assert!(
        notes.contains("compensated rounding gains nothing"),
        "{notes}"
    );
    assert_eq!(error(&scratch, "out.onnx"), 0.0);
}
