//! Tests of files that others wrote: ONNX Runtime's artifacts, and those of our earlier releases.
//! `tests/fixtures` has both.

use std::fs;

use qat::{CheckpointState, Property};
use serde_json::Value;

use crate::support::{Scratch, assert_close, files, read_array, repository};

/// Returns a folder with a copy of a fixture in `f`, with `prefix` before each file's name, and the
/// fixture's `expected.json`.
fn fixture(path: &str, prefix: &str) -> (Scratch, Value) {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("f")).unwrap();
    for (name, bytes) in files(&repository("tests/fixtures").join(path)) {
        scratch.write(&format!("f/{prefix}{name}"), bytes);
    }
    let expected =
        serde_json::from_slice(&scratch.read(&format!("f/{prefix}expected.json"))).unwrap();
    (scratch, expected)
}

/// Converts JSON numbers to floats.
fn numbers<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<f32> {
    values
        .into_iter()
        .map(|value| value.as_f64().unwrap() as f32)
        .collect()
}

/// Trains `a` as ONNX Runtime did, and compares each step's loss.
#[track_caller]
fn assert_follows(scratch: &Scratch, data: &str, losses: &Value) {
    let expected = numbers(losses.as_array().unwrap());
    scratch.succeeds(&format!(
        "qat train a --data {data} --steps {} --lr 0.01 \
         --schedule constant --metrics m.jsonl",
        expected.len()
    ));
    let lines: Vec<Value> = serde_json::Deserializer::from_slice(&scratch.read("m.jsonl"))
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_close(
        "the losses",
        &numbers(lines.iter().map(|line| &line["loss"])),
        &expected,
        1e-5,
        0.0,
    );
}

#[test]
fn imported_artifacts_train_as_they_did_in_onnx_runtime() {
    for case in ["mlp_float", "mlp_qdq", "cnn_qdq", "mlp_resume"] {
        let (scratch, expected) = fixture(&format!("ort/{case}"), "");
        scratch.succeeds("qat import f --out a");
        assert_follows(&scratch, "f/batch.npz", &expected["losses"]);
        let state = CheckpointState::load(scratch.path("a/trained.safetensors")).unwrap();
        for name in expected["requires_grad"]
            .as_array()
            .unwrap()
            .iter()
            .map(|name| name.as_str().unwrap())
        {
            let theirs = read_array(
                &scratch.path("f/expected_tensors.npz"),
                &format!("param_after5/{name}"),
            );
            assert_close(
                name,
                &state.parameter(name).unwrap().to_f32(),
                &theirs.to_f32(),
                1e-4,
                0.0,
            );
        }
        scratch.succeeds("qat export a --out out.onnx");
        let scores = scratch.json("qat eval out.onnx --data f/batch.npz --json");
        assert_close(
            case,
            &numbers([&scores["loss"]]),
            &numbers([&expected["eval_loss_after"]]),
            1e-5,
            0.0,
        );
    }
}

#[test]
fn a_later_checkpoint_brings_its_moments_step_and_properties_also_through_our_own_export() {
    let (scratch, expected) = fixture("ort/mlp_resume", "my_");
    scratch.succeeds("qat import f --prefix my_ --checkpoint f/my_checkpoint_step3 --out first");
    scratch.succeeds("qat export first --ort-checkpoint again");
    scratch.succeeds("qat import f --prefix my_ --checkpoint again --out a");
    assert!(files(&scratch.path("a")) == files(&scratch.path("first")));
    assert_follows(&scratch, "f/my_batch.npz", &expected["resume"]["losses"]);

    let state = CheckpointState::load(scratch.path("a/trained.safetensors")).unwrap();
    let properties = ["best_loss", "epoch", "note"].map(|name| state.property(name).unwrap());
    let note = expected["resume"]["properties"]["note"].as_str().unwrap();
    assert_eq!(
        (state.step(), properties),
        (5, [Property::Float(0.25), Property::Int(3), note.into()])
    );
}

#[test]
fn what_cannot_be_imported_or_exported_is_refused_by_name() {
    let (scratch, _) = fixture("ort/mlp_float", "");
    scratch.fails(
        "qat import f --out f",
        &["f/training_model.onnx", "an input"],
    );
    scratch.fails(
        "qat import f --out a --prefix my_",
        &["f/my_training_model.onnx", "--prefix"],
    );
    scratch.fails(
        "qat import f --out a --checkpoint f/nominal_checkpoint",
        &["nominal_checkpoint", "no values"],
    );
    scratch.fails(
        "qat import f --out a --checkpoint f/batch.npz",
        &["batch.npz", "not a checkpoint"],
    );
    scratch.write("cut", &scratch.read("f/checkpoint")[..600]);
    scratch.fails(
        "qat import f --out a --checkpoint cut",
        &["cut", "cut short or damaged"],
    );
    scratch.write(
        "other",
        fs::read(repository("tests/fixtures/ort/cnn_qdq/checkpoint")).unwrap(),
    );
    scratch.fails(
        "qat import f --out a --checkpoint other",
        &["no parameter 'fc1.weight'"],
    );

    scratch.succeeds("qat-gen model.onnx --out ours --learn-scales");
    scratch.fails(
        "qat import ours --out a --checkpoint f/checkpoint",
        &["no training graph in ONNX Runtime's form"],
    );
    scratch.fails(
        "qat export ours --ort-checkpoint c",
        &["learned", "export the model instead"],
    );
}

/// No later release may change this test or its fixture.
#[test]
fn artifacts_and_an_unfinished_run_of_format_1_open_export_and_go_on() {
    let (scratch, expected) = fixture("format-1", "");
    let loss = |what: &str| {
        scratch.json(&format!("qat eval {what} --data f/data.npz --json"))["loss"].clone()
    };
    scratch.succeeds("qat export f --out out.onnx");
    assert_close(
        "the losses",
        &numbers(&[loss("f"), loss("out.onnx")]),
        &numbers([&expected["loss"]; 2]),
        1e-4,
        0.0,
    );
    assert_eq!(
        CheckpointState::load(scratch.path("f/trained.safetensors"))
            .unwrap()
            .step(),
        expected["step"]
    );

    let output = scratch.call(&format!(
        "qat train f --data f/data.npz --eval-data f/data.npz {} --resume",
        expected["flags"].as_str().unwrap()
    ));
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains(&format!("resuming after step {}", expected["step"])),
        "{output:?}"
    );
    // Other CPUs round otherwise.
    assert_close(
        "the last loss",
        &numbers([&loss("f")]),
        &numbers([&expected["last_loss"]]),
        0.02,
        0.0,
    );
}

/// No later release may change this test or its fixtures.
#[test]
fn artifacts_of_format_1_keep_their_losses_and_their_way_of_reading_data() {
    for (path, data) in [("format-1-images", "f"), ("format-1-texts", "f/data.csv")] {
        let (scratch, expected) = fixture(path, "");
        let scores = scratch.json(&format!("qat eval f --data {data} --json"));
        assert_eq!(scores["metric"], expected["metric"], "{path}");
        assert_close(
            path,
            &numbers([&scores["loss"]]),
            &numbers([&expected["loss"]]),
            0.01,
            0.0,
        );
        assert_close(
            path,
            &numbers([&scores["value"]]),
            &numbers([&expected["value"]]),
            1e-6,
            0.0,
        );

        scratch.succeeds("qat export f --out out.onnx");
        let [exported, stored] = ["out.onnx", "f/expected.onnx"]
            .map(|name| qat_onnx::read(&scratch.path(name)).unwrap());
        assert!(exported.graph == stored.graph, "{path}");
    }
}

/// No later release may change this test or its fixture.
#[test]
fn a_finetune_that_format_1s_first_release_began_goes_on() {
    let (scratch, expected) = fixture("format-1-finetune", "");
    let line = format!(
        "qat finetune f/float.onnx --data f/data.npz --artifacts f --out out.onnx {}",
        expected["flags"].as_str().unwrap()
    );
    scratch.fails(
        &format!(
            "{} --resume",
            line.replace(
                "f/float.onnx --data f/data.npz",
                "model.onnx --data batch.npz"
            )
        ),
        &["--overwrite"],
    );
    let output = scratch.call(&format!("{line} --resume --json"));
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        said.contains(&format!("resuming after step {}", expected["step"])),
        "{said}"
    );
    let outcome: Value = serde_json::from_slice(&output.stdout).unwrap();
    let loss = &outcome["trained"]["evaluation"]["loss"];
    assert_close(
        "the last loss",
        &numbers([loss]),
        &numbers([&expected["last_loss"]]),
        0.02,
        0.0,
    );
}
