//! Tests of bad models, data and paths. Each case must exit with 1, name its cause, and leave every
//! file as it was.

use qat_graph::Tensor;

use crate::support::{Scratch, batch, bytes, model, node, noise};

#[test]
fn bad_models() {
    let scratch = Scratch::generated();
    let whole = scratch.read("model.onnx");
    scratch.write("short.onnx", &whole[..whole.len() - 100]);
    scratch.write(
        "odd.onnx",
        bytes(&model(
            &[2],
            &[],
            [
                node("a = StringSplit x"),
                node("y = Relu a").with("slope", 1),
            ],
        )),
    );
    scratch.write(
        "integer.onnx",
        bytes(&model(&[2], &[], [node("y = QLinearMatMul x")])),
    );
    scratch.fails("qat-gen absent.onnx --out a", &["absent.onnx"]);
    scratch.fails("qat-gen short.onnx --out a", &["short.onnx", "cut short"]);
    scratch.fails(
        "qat-gen batch.npz --out a",
        &["batch.npz", "not an ONNX model"],
    );
    scratch.fails(
        "qat-gen odd.onnx --out a",
        &["StringSplit", "'slope' is unknown"],
    );
    scratch.fails(
        "qat-gen integer.onnx --out a",
        &["QLinearMatMul", "lacks input 1"],
    );
    for scale in [0.0, -0.25] {
        let mut model = qat_onnx::from_bytes(&whole).unwrap();
        model
            .graph
            .set_constant("input_scale", Tensor::scalar(scale));
        scratch.write("scale.onnx", bytes(&model));
        scratch.fails(
            "qat-gen scale.onnx --out a",
            &["scale.onnx", &format!("'input_scale' holds {scale}")],
        );
    }
    scratch.fails(
        "qat-gen model.onnx --out a --freeze *",
        &["nothing would train"],
    );
    scratch.fails(
        "qat-gen model.onnx --out a --loss-on nothing",
        &["'nothing'", "logits"],
    );
}

#[test]
fn bad_data() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat train a --data batch.npz --metrics log");
    let features = ("input", noise(&[2, 32]));
    let labels = ("labels", Tensor::vector(&[0, 1]));
    let cases: [(&[_], &[&str]); 5] = [
        (
            &[("pixels", noise(&[2, 32])), labels.clone()],
            &["'input'", "pixels"],
        ),
        (
            &[("input", noise(&[2, 31])), labels.clone()],
            &["[2, 31]", "32"],
        ),
        (
            &[features.clone(), ("labels", Tensor::vector(&[0, 1, 2]))],
            &["labels"],
        ),
        (
            &[features, ("labels", Tensor::vector(&[0, 10]))],
            &["the label 10 is out of range", "0 to 9"],
        ),
        (
            &[
                ("input", Tensor::from_f32(&[2, 32], vec![f32::NAN; 64])),
                labels,
            ],
            &["the loss is NaN"],
        ),
    ];
    for (arrays, parts) in cases {
        batch(arrays).save_npz(scratch.path("bad.npz")).unwrap();
        let parts = [parts, &["bad.npz"]].concat();
        scratch.fails(
            "qat train a --data bad.npz --overwrite --metrics log",
            &parts,
        );
        scratch.fails(
            "qat train a --data batch.npz --eval-data bad.npz --overwrite",
            &parts,
        );
        scratch.fails("qat eval model.onnx --data bad.npz", &parts);
    }
    scratch.fails("qat eval a --data absent.npz", &["absent.npz"]);
}

#[test]
fn a_run_that_diverges_saves_nothing() {
    let scratch = Scratch::new();
    scratch.write(
        "float.onnx",
        bytes(&model(
            &[4],
            &[("w", noise(&[4, 2]))],
            [node("y = MatMul x w")],
        )),
    );
    batch(&[
        ("x", noise(&[3, 4])),
        ("target", Tensor::from_f32(&[3, 2], vec![1e4; 6])),
    ])
    .save_npz(scratch.path("d.npz"))
    .unwrap();
    scratch.succeeds("qat-gen float.onnx --out a --loss mse --optimizer sgd");
    scratch.fails(
        "qat train a --data d.npz --steps 50 --lr 1e6",
        &["step", "lower the learning rate"],
    );
    scratch.fails(
        "qat train a --data d.npz --steps 1 --lr 1e38",
        &["'w' became", "nothing was saved"],
    );
}

#[test]
fn checkpoints_are_not_replaced_by_accident_or_used_with_other_artifacts() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat train a --data batch.npz");
    scratch.fails(
        "qat train a --data batch.npz",
        &["trained.safetensors", "--overwrite"],
    );
    scratch.succeeds("qat-gen model.onnx --out b --learn-scales");
    scratch.write(
        "b/trained.safetensors",
        scratch.read("a/trained.safetensors"),
    );
    scratch.fails("qat eval b --data batch.npz", &["other artifacts"]);
    scratch.fails("qat export b --out model.onnx", &["other artifacts"]);
    scratch.succeeds("qat-gen model.onnx --out a");
    scratch.succeeds("qat export a --out trained.onnx");
    scratch.write(
        "a/trained.safetensors",
        &scratch.read("a/trained.safetensors")[..500],
    );
    scratch.fails(
        "qat export a --out trained.onnx",
        &["trained.safetensors", "cut short"],
    );
}

#[test]
fn no_command_overwrites_its_input_or_falls_back_to_another_device() {
    let scratch = Scratch::generated();
    for line in [
        "qat-gen a/eval_model.onnx --out a",
        "qat export a --out a/source_model.onnx",
        "qat run model.onnx --data batch.npz --out ./batch.npz",
        "qat train a --data batch.npz --metrics batch.npz",
    ] {
        scratch.fails(line, &["an input of this command"]);
    }
    scratch.fails("qat train . --data batch.npz", &["not an artifact folder"]);
}
