//! Tests of labels beyond one class a sample: void pixels, time-major sequences, and a loss for each
//! output.

use std::io::Cursor;

use qat_graph::{DType, Extent, Tensor, ValueInfo};

use crate::support::{Scratch, assert_close, bytes, integers, model, node, with_inputs};

fn save(scratch: &Scratch, arrays: &[(&str, Tensor)]) {
    let named = |(name, tensor): &(&str, Tensor)| (name.to_string(), tensor.clone());
    let mut file = Cursor::new(Vec::new());
    qat_data::write_npz(&mut file, &Vec::from_iter(arrays.iter().map(named))).unwrap();
    scratch.write("d.npz", file.into_inner());
}

#[track_caller]
fn assert_loss(scratch: &Scratch, arguments: &str, expected: f32) {
    let scores = scratch.json(&format!("qat eval {arguments} --data d.npz --json"));
    let loss = scores["loss"].as_f64().unwrap() as f32;
    assert_close(arguments, &[loss], &[expected], 1e-5, 0.0);
}

/// Returns a folder whose model takes `x` of this shape and a last axis of 1. Its logits are 0
/// and `x`.
fn with_tagger(shape: [&str; 2]) -> Scratch {
    let weight = [("w", Tensor::from_f32(&[1, 2], vec![0.0, 1.0]))];
    let axes = shape.map(|name| Extent::Named(name.into()));
    let extents = |last| axes.iter().cloned().chain([Extent::Fixed(last)]);
    let x = ValueInfo::new("x", DType::Float32, extents(1));
    let mut tagger = with_inputs(model(&[], &weight, [node("y = MatMul x w")]), [x]);
    tagger.graph.outputs = vec![ValueInfo::new("y", DType::Float32, extents(2))];
    let scratch = Scratch::new();
    scratch.write("m.onnx", bytes(&tagger));
    scratch
}

/// Returns the cross-entropy of the label 0 for the logits 0 and `x`.
fn softplus(x: f32) -> f32 {
    x.exp().ln_1p()
}

#[test]
fn a_void_label_is_refused_until_it_is_named() {
    let scratch = with_tagger(["batch", "pixels"]);
    for (dtype, void) in [(DType::UInt8, 255), (DType::Int32, -1)] {
        let x = Tensor::from_f32(&[2, 2, 1], vec![1.0, 2.0, 3.0, 4.0]);
        save(
            &scratch,
            &[
                ("x", x),
                ("labels", integers(dtype, &[2, 2], &[0, void, void, 1])),
            ],
        );
        let flag = format!("--ignore-label {void}");
        scratch.fails("qat eval m.onnx --data d.npz", &["sample 0", &flag]);
        assert_loss(
            &scratch,
            &format!("m.onnx {flag}"),
            (softplus(1.0) + softplus(-4.0)) / 2.0,
        );
    }
}

#[test]
fn sample_weights_follow_the_batch_axis_of_a_time_major_model() {
    let scratch = with_tagger(["time", "batch"]);
    let arrays = [
        ("x", Tensor::from_f32(&[2, 2, 1], vec![1.0, 2.0, 3.0, 4.0])),
        ("labels", Tensor::zeros(DType::Int64, &[2, 2])),
        ("sample_weight", Tensor::from_f32(&[2], vec![1.0, 0.0])),
    ];
    save(&scratch, &arrays);
    assert_loss(&scratch, "m.onnx", (softplus(1.0) + softplus(3.0)) / 2.0);
}

#[test]
fn each_output_has_its_own_loss_and_their_means_add_up() {
    let weights = [
        ("u", Tensor::from_f32(&[1, 2], vec![1.0, 2.0])),
        ("v", Tensor::from_f32(&[1, 1], vec![1.0])),
        ("w", Tensor::from_f32(&[1, 2], vec![0.0, 1.0])),
    ];
    let nodes = [
        "box = MatMul x u",
        "h = MatMul x v",
        "found = Sigmoid h",
        "kind = MatMul x w",
    ];
    let mut heads = model(&[1], &weights, nodes.map(node));
    let output = |name: &str| ValueInfo {
        name: name.into(),
        ..heads.graph.outputs[0].clone()
    };
    heads.graph.outputs = ["box", "found", "kind"].map(output).into();
    let scratch = Scratch::new();
    scratch.write("m.onnx", bytes(&heads));
    let absolute = (1.0 + 2.0 + 2.0 + 4.0) / 4.0;
    let squared = (1.0 + 4.0 + 4.0 + 16.0) / 4.0;
    let others = (softplus(-1.0) + softplus(2.0)) / 2.0 + softplus(2.0) / 2.0;

    for found in ["found_target", "found_labels"] {
        let arrays = [
            ("x", Tensor::from_f32(&[2, 1], vec![1.0, 2.0])),
            ("box_target", Tensor::zeros(DType::Float32, &[2, 2])),
            (found, Tensor::vector(&[1, 0])),
            ("kind_labels", Tensor::vector(&[-100, 0])),
        ];
        save(&scratch, &arrays);
        let all = "m.onnx --loss-on box --loss-on found --loss-on kind";
        assert_loss(&scratch, all, squared + others);
        assert_loss(&scratch, &format!("{all} --batch-size 1"), squared + others);
        assert_loss(
            &scratch,
            &format!("{all} --loss-for box=l1"),
            absolute + others,
        );
    }

    let named = "--loss-for box=l1 --loss-for found=bce-with-logits --loss-on kind";
    scratch.succeeds(&format!("qat-gen m.onnx --out a {named}"));
    assert_loss(&scratch, "a", absolute + others);
    assert!(scratch.succeeds("qat inspect a").contains("l1 for 'box'"));
    scratch.succeeds("qat train a --data d.npz --steps 5 --lr 0.1");
    let trained = scratch.json("qat eval a --data d.npz --json");
    assert!(trained["loss"].as_f64().unwrap() < f64::from(absolute + others));
    scratch.fails(
        "qat eval a --data d.npz --class-weights 1,2",
        &["--class-weights", "same loss"],
    );
}
