//! The scores that `quantize` and `finetune` end with, and what happens without onnxruntime.

use std::process::Output;

use qat_graph::{DType, Tensor};
use serde_json::Value;

use crate::support::{Scratch, batch, bytes, integers, model, node, uniform};

/// Makes a folder with a float model of three outputs that ends in `last`, and with data for it:
/// `plain.npz` without labels, `labelled.npz` with its classes, and `other.npz` with other labels.
fn with_model(last: &str) -> Scratch {
    let scratch = Scratch::new();
    let constants = [
        ("w1", uniform(&[8, 16], 0.5, 1)),
        ("w2", uniform(&[16, 3], 0.5, 2)),
    ];
    let nodes = ["h = MatMul x w1", "a = Relu h", "z = MatMul a w2", last];
    scratch.write(
        "float.onnx",
        bytes(&model(&[8], &constants, nodes.map(node))),
    );
    let x = ("x", uniform(&[400, 8], 1.0, 3));
    let labels = |classes: i64| Tensor::vector(&Vec::from_iter((0..400).map(|row| row % classes)));
    for (name, arrays) in [
        ("plain.npz", vec![x.clone()]),
        ("labelled.npz", vec![x.clone(), ("labels", labels(3))]),
        ("other.npz", vec![x.clone(), ("labels", labels(50))]),
    ] {
        batch(&arrays).save_npz(scratch.path(name)).unwrap();
    }
    scratch
}

fn keys(json: &Value) -> Vec<&str> {
    json.as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect()
}

fn texts(output: Output) -> [String; 2] {
    let texts = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{}", texts[1]);
    texts
}

#[test]
fn quantize_prints_what_finetune_does_and_what_eval_finds_in_the_file() {
    let scratch = with_model("y = Identity z");
    let flags = "float.onnx --data plain.npz --eval-data labelled.npz --metric f1 --json";
    let quantized = scratch.json(&format!("qat quantize {flags} --out q.onnx"));
    let mut finetuned = scratch.json(&format!(
        "qat finetune {flags} --out t.onnx --steps 2 --lr 0"
    ));
    finetuned
        .as_object_mut()
        .unwrap()
        .remove("trained")
        .unwrap();
    assert_eq!(keys(&quantized), keys(&finetuned));
    assert_eq!(
        quantized["quantized"]["bytes"],
        scratch.read("q.onnx").len()
    );

    let of_file = scratch.json(
        "qat eval q.onnx --data labelled.npz --float-model float.onnx --metric f1 \
         --batch-size 4 --json",
    );
    assert_eq!(quantized["quantized"]["evaluation"], of_file);
    assert_eq!(
        (&of_file["samples"], &of_file["metric"]),
        (&400.into(), &"f1".into())
    );
    assert_eq!(quantized["float"]["evaluation"]["error"], 0.0);
}

#[test]
fn the_summary_leads_with_the_score_that_suits_the_output() {
    for (last, data, first_score) in [
        ("y = Softmax z", "labelled.npz", "top-1 accuracy"),
        ("y = Identity z", "plain.npz", "agreement with float"),
        ("y = LpNormalization z", "labelled.npz", "cosine"),
        ("y = Exp z", "plain.npz", "error"),
    ] {
        let summary = with_model(last).succeeds(&format!(
            "qat quantize float.onnx --data {data} --out q.onnx"
        ));
        let lines: Vec<&str> = summary.lines().collect();
        assert!(lines[0].contains("on 50 samples"), "{summary}");
        assert!(
            lines[1].trim_start().starts_with(first_score) && lines[1].contains(" to "),
            "{summary}"
        );
    }
}

#[test]
fn labels_that_fit_no_output_are_done_without_unless_a_metric_needs_them() {
    let scratch = with_model("y = Identity z");
    let line = "qat quantize float.onnx --data other.npz --out q.onnx";
    scratch.fails(
        &format!("{line} --metric accuracy"),
        &["cannot score", "label"],
    );
    let [summary, notes] = texts(scratch.call(line));
    assert!(notes.contains("do without the labels"), "{notes}");
    assert!(
        summary.contains("agreement") && !summary.contains("accuracy"),
        "{summary}"
    );
    scratch.succeeds("qat quantize float.onnx --data plain.npz --out plain.onnx");
    assert_eq!(scratch.read("q.onnx"), scratch.read("plain.onnx"));
}

#[test]
fn a_model_that_cannot_be_scored_is_still_written() {
    // The logarithm of a negative number is NaN.
    let scratch = with_model("y = Log z");
    let [json, notes] =
        texts(scratch.call("qat quantize float.onnx --data plain.npz --out q.onnx --json"));
    assert!(notes.contains("neither scored nor checked"), "{notes}");
    assert!(serde_json::from_str::<Value>(&json).unwrap()["quantized"].is_null());
    scratch.succeeds("qat inspect q.onnx");
}

#[test]
fn a_bad_output_path_is_refused_before_any_work() {
    let scratch = with_model("y = Identity z");
    let line = "qat quantize float.onnx --data plain.npz --calibration-samples 9";
    for flags in [
        "--out no/q.onnx",
        "--eval-data labelled.npz --out labelled.npz",
    ] {
        scratch.fails(&format!("{line} {flags}"), &["cannot write"]);
        let notes = String::from_utf8(scratch.call(&format!("{line} {flags}")).stderr).unwrap();
        assert!(!notes.contains("calibrating"), "{notes}");
    }
}

#[test]
fn the_log_calls_only_that_a_loss_which_the_table_shows() {
    let scratch = with_model("y = Identity z");
    let line = "qat finetune float.onnx --data labelled.npz --steps 2 --out t.onnx --json";
    let [_, mixed] = texts(scratch.call(line));
    assert!(
        mixed.contains("eval data: loss with distillation "),
        "{mixed}"
    );
    let mut after_loss = mixed.split("loss ").skip(1);
    assert!(
        after_loss.all(|rest| !rest.starts_with(|first: char| first.is_ascii_digit())),
        "{mixed}"
    );

    let [json, plain] = texts(scratch.call(&format!("{line} --distill-weight 0")));
    let outcome: Value = serde_json::from_str(&json).unwrap();
    let loss = outcome["quantized"]["evaluation"]["loss"].as_f64().unwrap();
    assert!(
        plain.contains(&format!("step 0, eval data: loss {loss:.4},")),
        "{plain}"
    );
}

#[test]
fn a_library_that_is_not_onnxruntime_stops_only_a_command_that_needs_it() {
    let scratch = with_model("y = Identity z");
    for library in ["missing.so", "plain.npz", "."] {
        let call = |line| {
            let path = scratch.path(library);
            scratch
                .command(line)
                .env("ORT_DYLIB_PATH", path)
                .output()
                .unwrap()
        };
        let eval = call("qat eval float.onnx --data labelled.npz --engine onnxruntime");
        let message = String::from_utf8(eval.stderr).unwrap();
        assert_eq!(eval.status.code(), Some(1), "{message}");
        assert!(
            message.contains("error: cannot load onnxruntime"),
            "{message}"
        );
        let [_, notes] = texts(call(
            "qat quantize float.onnx --data plain.npz --out q.onnx",
        ));
        assert!(notes.contains("will not be checked"), "{notes}");
    }
    Scratch::generated().fails(
        "qat eval a --data batch.npz --engine onnxruntime",
        &["export"],
    );
}

/// Returns the first number after `before` in a report.
fn number_after(page: &str, before: &str) -> f64 {
    let (_, rest) = page.split_once(before).unwrap();
    let is_numeral = |character: char| character.is_ascii_digit() || character == '.';
    let rest = rest.trim_start_matches(|character| !is_numeral(character));
    let end = rest.find(|character| !is_numeral(character)).unwrap();
    rest[..end].parse().unwrap()
}

/// Builds a model of two layers. Each weight is rounded to any type that is given for it.
fn two_layers(types: [Option<DType>; 2]) -> Vec<u8> {
    let names = [["w1", "levels1", "scale1"], ["w2", "levels2", "scale2"]];
    let weights = [uniform(&[32, 48], 0.3, 1), uniform(&[48, 24], 0.3, 2)];
    let mut constants = Vec::new();
    let mut nodes = Vec::new();
    for (([name, levels, scale], weight), dtype) in names.into_iter().zip(weights).zip(types) {
        let Some(dtype) = dtype else {
            constants.push((name, weight));
            continue;
        };
        let step = 0.3 / dtype.integer_range().unwrap().1 as f32;
        let rounded = Vec::from_iter(
            weight
                .to_f32()
                .iter()
                .map(|value| (value / step).round() as i64),
        );
        constants.push((levels, integers(dtype, weight.shape(), &rounded)));
        constants.push((scale, Tensor::scalar(step)));
        nodes.push(node(&format!("{name} = DequantizeLinear {levels} {scale}")));
    }
    nodes.extend(["first = MatMul x w1", "a = Tanh first", "y = MatMul a w2"].map(node));
    bytes(&model(&[32], &constants, nodes))
}

#[test]
fn the_report_foretells_a_widening_from_weights_that_lie_on_their_levels() {
    let scratch = Scratch::new();
    scratch.write("float.onnx", two_layers([None, None]));
    let data = batch(&[("x", uniform(&[256, 32], 1.0, 3))]);
    data.save_npz(scratch.path("d.npz")).unwrap();
    let error_and_size = |first_type| {
        scratch.write("q.onnx", two_layers([Some(first_type), Some(DType::Int4)]));
        let scores = scratch.json("qat eval q.onnx --data d.npz --float-model float.onnx --json");
        let error = scores["error"].as_f64().unwrap();
        (100.0 * error, scratch.read("q.onnx").len() as f64)
    };
    let (wide_error, wide_size) = error_and_size(DType::Int8);
    let (error, size) = error_and_size(DType::Int4);

    // Without the float model, the master weights start on their levels.
    scratch.succeeds("qat-gen q.onnx --out a");
    scratch.succeeds("qat report a --data d.npz --out r.html");
    let page = String::from_utf8(scratch.read("r.html")).unwrap();
    assert!(page.contains("There are none: "), "it has no labels");
    let (_, row) = page.split_once("<code>first</code>").unwrap();
    let (_, widening) = row.split_once('+').unwrap();
    for (told, found) in [
        (number_after(&page, "estimated error of"), error),
        (number_after(widening, ""), wide_size - size),
        (number_after(widening, "</td>"), wide_error),
    ] {
        assert!((told / found - 1.0).abs() < 0.15, "{told} for {found}");
    }
}

#[test]
fn the_report_on_a_folder_leads_with_its_scores() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat train a --data batch.npz --steps 3 --lr 1e-2");
    scratch.succeeds("qat report a --data batch.npz --out r.html");
    let page = String::from_utf8(scratch.read("r.html")).unwrap();
    let accuracy = scratch.json("qat eval a --data batch.npz --json")["accuracy"].as_f64();
    assert_eq!(
        number_after(&page, "<div>top-1 accuracy"),
        100.0 * accuracy.unwrap()
    );
}

#[test]
fn the_report_calls_a_lookup_what_the_float_model_does() {
    let scratch = Scratch::new();
    let constants = [
        ("table", uniform(&[4096, 16], 1.0, 1)),
        ("w", uniform(&[16, 4], 0.5, 2)),
    ];
    let mut nodes = ["rows = Gather table x", "y = MatMul rows w"].map(node);
    nodes[0].name = "embed".into();
    let mut float = model(&[], &constants, nodes);
    float.graph.inputs[0].dtype = Some(DType::Int64);
    scratch.write("float.onnx", bytes(&float));
    let data = batch(&[("x", Tensor::vector(&Vec::from_iter(0..64)))]);
    data.save_npz(scratch.path("d.npz")).unwrap();
    scratch.succeeds("qat quantize float.onnx --data d.npz --strict --out q.onnx");
    scratch.succeeds("qat-gen q.onnx --out a");
    scratch.succeeds("qat report a --data d.npz --out r.html");
    let page = String::from_utf8(scratch.read("r.html")).unwrap();
    assert!(page.contains("<code>embed</code></td><td>int8"), "{page}");
    assert!(page.contains("<code>embed</code></td><td>weight"), "{page}");
    assert!(page.contains("--exclude &#39;embed&#39;"), "{page}");
}

#[test]
fn a_warm_up_that_is_too_long_is_noted_before_the_first_step() {
    let line = "qat train a --data batch.npz --steps 2 --warmup-steps 5";
    let [_, notes] = texts(Scratch::generated().call(line));
    let (before, _) = notes.split_once("step 1/2").unwrap();
    assert!(before.contains("lower --warmup-steps"), "{notes}");
}
