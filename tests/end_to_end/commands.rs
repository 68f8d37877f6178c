//! Tests of each command's ordinary use, its output and its help.

use std::fs;

use crate::support::{Scratch, bytes, files, model, node, noise, read_array, repository};

#[test]
fn the_four_commands_win_back_accuracy_on_mnist() {
    let scratch = Scratch::new();
    for (name, content) in files(&repository("artifacts/mnist")) {
        scratch.write(&name, content);
    }
    let report = scratch.succeeds("qat-gen model.onnx --out artifacts/");
    assert!(
        report.contains("zero points created:  1 (for input)")
            && report.contains("quantizers fused:     5"),
        "{report}"
    );
    let accuracy = |what| {
        scratch.json(&format!(
            "qat eval {what} --data t10k-images-idx3-ubyte.gz --json"
        ))["accuracy"]
            .as_f64()
            .unwrap()
    };
    assert_eq!(accuracy("artifacts/"), 0.748, "onnxruntime's score");

    scratch.succeeds("qat train artifacts/ --data train-images-idx3-ubyte.gz --lr 1e-3");
    scratch.succeeds("qat export artifacts/ --out trained.onnx");
    scratch.succeeds("qat export artifacts/ --out folded.onnx --fold-weights");
    let trained = accuracy("artifacts/");
    assert!(trained > 0.9, "{trained}");
    assert_eq!(
        [accuracy("trained.onnx"), accuracy("folded.onnx")],
        [trained; 2]
    );
    assert!(scratch.read("folded.onnx").len() * 10 < scratch.read("trained.onnx").len() * 3);
}

#[test]
fn artifacts_and_training_are_reproducible_and_the_folder_can_move() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat-gen model.onnx --out b");
    fs::rename(scratch.path("b"), scratch.path("moved")).unwrap();
    fs::remove_file(scratch.path("model.onnx")).unwrap();
    let train = |folder, seed| {
        scratch.succeeds(&format!(
            "qat train {folder} --data batch.npz --epochs 2 \
             --batch-size 3 --seed {seed} --overwrite"
        ));
        scratch.succeeds(&format!("qat export {folder}"));
        files(&scratch.path(folder))
    };
    assert!(train("a", 5) == train("moved", 5));
    assert!(train("a", 5) != train("moved", 6));
}

#[test]
fn metrics_have_a_line_per_step_and_steps_run_into_further_epochs() {
    let scratch = Scratch::generated();
    scratch.succeeds(
        "qat train a --data batch.npz --eval-data batch.npz --steps 4 \
        --batch-size 3 --lr 0.5 --schedule linear --metrics log",
    );
    let log = String::from_utf8(scratch.read("log")).unwrap();
    let lines: Vec<serde_json::Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let column = |name: &str| {
        lines
            .iter()
            .map(|line| line[name].as_f64().unwrap_or(-1.0))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [column("step"), column("epoch"), column("lr")],
        [
            [1.0, 2.0, 3.0, 4.0],
            [1.0, 1.0, 1.0, 2.0],
            [0.5, 0.375, 0.25, 0.125]
        ]
    );
    assert_eq!(
        column("eval_loss")
            .iter()
            .map(|&loss| loss > 0.0)
            .collect::<Vec<_>>(),
        [false, false, true, true]
    );
    assert_eq!(scratch.json("qat inspect a --json")["trained_steps"], 4);
}

#[test]
fn batch_size_changes_neither_run_nor_eval() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat run model.onnx --data batch.npz --out whole.npz");
    scratch.succeeds("qat run model.onnx --data batch.npz --out parts.npz --batch-size 3");
    assert_eq!(
        read_array(&scratch.path("whole.npz"), "logits"),
        read_array(&scratch.path("parts.npz"), "logits")
    );
    let loss = |size| {
        scratch.json(&format!(
            "qat eval a --data batch.npz --json --batch-size {size}"
        ))["loss"]
            .as_f64()
            .unwrap()
    };
    assert!((loss(3) - loss(8)).abs() < 1e-6);
}

#[test]
fn bench_reports_the_first_loss_and_saves_nothing() {
    let scratch = Scratch::generated();
    let timing = scratch.json("qat bench a --data batch.npz --json");
    let scores = scratch.json("qat eval a --data batch.npz --json");
    assert!(
        (timing["first_loss"].as_f64().unwrap() - scores["loss"].as_f64().unwrap()).abs() < 1e-6
    );
    assert!(
        timing["step_ms"].as_f64() > Some(0.0) && !scratch.path("a/trained.safetensors").exists()
    );
}

#[test]
fn inspect_shows_quantizers_parameters_and_what_is_unsupported() {
    let scratch = Scratch::new();
    let text = scratch.succeeds("qat inspect model.onnx");
    let line = text
        .lines()
        .find(|line| line.contains("0.weight_quantized"))
        .unwrap();
    assert_eq!(
        line.split_whitespace().collect::<Vec<_>>().join(" "),
        "0.weight_quantized weight int8 per tensor -128 to 127"
    );
    scratch.succeeds("qat-gen model.onnx --out a --freeze 0.*");
    let summary = scratch.json("qat inspect a --json");
    assert_eq!(
        ["trained", "frozen"].map(|list| summary[list].as_array().unwrap().len()),
        [2, 2]
    );

    scratch.write(
        "odd.onnx",
        bytes(&model(
            &[2],
            &[],
            [node("a = StringSplit x"), node("y = example.Odd a")],
        )),
    );
    assert_eq!(
        scratch.json("qat inspect odd.onnx --json")["unsupported"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_float_model_trains_with_a_notice_and_other_files_are_left_alone() {
    let scratch = Scratch::new();
    scratch.write(
        "float.onnx",
        bytes(&model(
            &[32],
            &[("w", noise(&[32, 10]))],
            [node("y = MatMul x w")],
        )),
    );
    let before = files(&scratch.path(""));
    let output = scratch.call("qat-gen float.onnx --out .");
    assert!(
        output.status.success()
            && String::from_utf8_lossy(&output.stderr)
                .contains("no quantizers, so it trains in float")
    );
    assert!(
        before
            .iter()
            .all(|(name, content)| scratch.read(name) == *content)
    );
}

#[test]
fn help_has_examples_and_bad_usage_exits_with_2() {
    let scratch = Scratch::new();
    let commands = [
        "finetune", "quantize", "train", "eval", "export", "import", "run", "inspect", "report",
        "bench",
    ];
    for command in commands
        .map(|name| format!("qat {name}"))
        .into_iter()
        .chain(["qat".into(), "qat-gen".into()])
    {
        assert!(
            scratch
                .succeeds(&format!("{command} --help"))
                .contains("Example"),
            "{command}"
        );
    }
    for flags in [
        "--batch-size 0",
        "--epochs 1 --steps 1",
        "--lr nan",
        "--device abacus",
    ] {
        assert_eq!(
            scratch
                .call(&format!("qat train a --data batch.npz {flags}"))
                .status
                .code(),
            Some(2),
            "{flags}"
        );
    }
}
