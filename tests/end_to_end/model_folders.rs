//! Tests of models that come and go as folders of onnxruntime-genai's.

use std::fs;

use qat_graph::Extent;
use serde_json::{Value, json};

use crate::decoders::{VOCABULARY, cached_decoder};
use crate::support::{Scratch, bytes, device, files, random, read_array};

const FLAGS: &str = "--data text.txt --activations none --weights int4 --block-size 16";

/// Returns the configuration of [`cached_decoder`].
fn config() -> Value {
    json!({"model": {"context_length": 8, "vocab_size": VOCABULARY, "decoder": {
        "filename": "model.onnx",
        "num_hidden_layers": 1,
        "inputs": {
            "input_ids": "input_ids",
            "position_ids": "position_ids",
            "past_key_names": "past_key_values.%d.key",
        },
        "outputs": {"logits": "logits", "present_key_names": "present.%d.key"},
    }}})
}

/// Returns a tokenizer that gives the word `wN` the id N.
pub fn tokenizer(words: usize) -> String {
    let vocabulary: Value = (0..words).map(|id| (format!("w{id}"), id)).collect();
    json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    })
    .to_string()
}

/// Returns a scratch folder with a language model in `float`, and 600 random words in `text.txt`.
pub fn scratch() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("float")).unwrap();
    let mut model = cached_decoder();
    let named = |name: &str| Extent::Named(name.into());
    model.graph.outputs[0].shape = Some(vec![
        named("batch"),
        named("length"),
        Extent::Fixed(VOCABULARY),
    ]);
    scratch.write("float/model.onnx", bytes(&model));
    scratch.write("float/genai_config.json", config().to_string());
    scratch.write("float/tokenizer.json", tokenizer(VOCABULARY));
    scratch.write("float/LICENSE", "Do as you like");
    let mut below = random(3);
    let word = |at: usize| {
        let end = if at % 6 == 5 { '\n' } else { ' ' };
        format!("w{}{end}", below(VOCABULARY))
    };
    scratch.write("text.txt", (0..600).map(word).collect::<String>());
    scratch
}

/// Lists the files of a folder, without the hidden ones.
fn names(scratch: &Scratch, folder: &str) -> Vec<String> {
    let all = files(&scratch.path(folder)).into_iter();
    all.map(|(name, _)| name)
        .filter(|name| !name.starts_with('.'))
        .collect()
}

const RESULT: [&str; 4] = [
    "LICENSE",
    "genai_config.json",
    "model.onnx",
    "tokenizer.json",
];

#[test]
fn every_command_takes_a_folder_and_its_tokenizer() {
    let scratch = scratch();
    scratch.write("float/model.safetensors", "other weights");
    let outcome = scratch.json(&format!("qat quantize float {FLAGS} --out int4/ --json"));
    assert_eq!(names(&scratch, "int4"), RESULT);
    assert_eq!(
        outcome["quantized"]["bytes"],
        scratch.read("int4/model.onnx").len()
    );
    for name in ["genai_config.json", "tokenizer.json"] {
        assert!(scratch.read(&format!("int4/{name}")) == scratch.read(&format!("float/{name}")));
    }

    scratch.write("bare.onnx", scratch.read("int4/model.onnx"));
    let scores = ["int4", "int4/model.onnx", "bare.onnx"].map(|model| {
        scratch.json(&format!(
            "qat eval {model} --float-model float --data text.txt --json"
        ))
    });
    assert!(scores[0]["error"].as_f64() > Some(0.0) && scores.iter().all(|it| *it == scores[0]));
    assert!(
        scratch
            .succeeds("qat inspect int4 --target ort")
            .contains("int4")
    );
    assert!(
        scratch
            .succeeds("qat run int4 --data text.txt --out y.npz")
            .contains("logits")
    );
    scratch.succeeds("qat-gen int4 --float-model float --loss distill --out artifacts");

    scratch.succeeds(
        "qat finetune int4 --float-model float --data text.txt --steps 2 --lr 1e-4 --out tuned \
         --report tuned/report.html",
    );
    assert!(names(&scratch, "tuned").contains(&"report.html".into()));
    assert!(!scratch.path("tuned.qat-run").exists());
    scratch.succeeds("qat eval tuned --data text.txt");
}

#[test]
fn a_language_model_is_scored_by_its_divergence_from_the_float_model() {
    let scratch = scratch();
    let summary = scratch.succeeds(&format!("qat quantize float {FLAGS} --out int4"));
    assert!(summary.contains("KL divergence") && summary.contains("perplexity"));
    let eval = |flags: &str| scratch.json(&format!("qat eval {flags} --data text.txt --json"));
    let scores = eval("int4 --float-model float");
    // 600 tokens fill 75 windows of the model's whole context.
    assert_eq!(scores["samples"], 75);
    let number = |value: &Value| value.as_f64().unwrap();
    let divergence = number(&scores["kl_divergence"]);
    let [ours, float] = ["int4", "float"].map(|model| {
        scratch.succeeds(&format!(
            "qat run {model} --data text.txt --next-token --out y.npz"
        ));
        let logits = read_array(&scratch.path("y.npz"), "logits").to_f64();
        let softmax = |row: &[f64]| {
            let sum: f64 = row.iter().map(|logit| logit.exp()).sum();
            Vec::from_iter(row.iter().map(|logit| logit.exp() / sum))
        };
        Vec::from_iter(logits.chunks(VOCABULARY).flat_map(softmax))
    });
    let sum: f64 = float.iter().zip(ours).map(|(p, q)| p * (p / q).ln()).sum();
    assert!(
        (sum / 600.0 / divergence - 1.0).abs() < 1e-3,
        "{sum}, {scores}"
    );
    let [low, high] = [0, 1].map(|end| number(&scores["intervals"]["kl_divergence"][end]));
    assert!(0.0 < low && low < divergence && divergence < high);
    assert_eq!(eval("float --float-model float")["kl_divergence"], 0.0);
    assert!(eval("int4")["kl_divergence"].is_null());
}

#[test]
fn the_api_saves_a_folder_with_the_usual_name_and_without_the_data() {
    let scratch = scratch();
    let mut config = config();
    config["model"]["decoder"]["filename"] = "onnx/decoder.onnx".into();
    scratch.write("float/genai_config.json", format!("\u{feff}{config}"));
    fs::create_dir(scratch.path("float/onnx")).unwrap();
    fs::rename(
        scratch.path("float/model.onnx"),
        scratch.path("float/onnx/decoder.onnx"),
    )
    .unwrap();
    scratch.write("float/private.txt", scratch.read("text.txt"));

    let folder = scratch.path("float");
    let data = qat::Dataset::open_for(&folder, folder.join("private.txt"), &Default::default());
    let quantized = qat::quantize(&folder, &data.unwrap(), &device(), &Default::default()).unwrap();
    quantized.save(scratch.path("out")).unwrap();
    assert_eq!(names(&scratch, "out"), RESULT);
    let written: Value = serde_json::from_slice(&scratch.read("out/genai_config.json")).unwrap();
    assert_eq!(written, self::config());
}

#[test]
fn only_an_unchanged_result_is_replaced() {
    let scratch = scratch();
    let quantize = |out: &str| format!("qat quantize float {FLAGS} --out {out}");
    scratch.fails(&quantize("float/"), &["it is an input"]);
    scratch.fails(&quantize("batch.npz"), &["a file is in its place"]);
    scratch.fails(&quantize("out.onnx"), &["the result is one too"]);
    scratch.fails(&quantize("missing/out"), &["missing does not exist"]);
    scratch.fails(&quantize("."), &["its model.onnx is not as we wrote it"]);

    scratch.write("float/chat_template.jinja", "old");
    scratch.succeeds(&quantize("out"));
    let first = scratch.read("out/model.onnx");
    scratch.write("out/notes.txt", "mine");
    fs::remove_file(scratch.path("float/chat_template.jinja")).unwrap();
    scratch.succeeds("qat quantize float --data text.txt --out out");
    assert!(scratch.read("out/model.onnx") != first && scratch.read("out/notes.txt") == b"mine");
    assert!(!scratch.path("out/chat_template.jinja").exists());

    scratch.write("out/genai_config.json", format!("{:#}", config()));
    scratch.fails(
        &quantize("out"),
        &["its genai_config.json is not as we wrote it"],
    );
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_no_part_of_a_folder() {
    let scratch = scratch();
    scratch.succeeds(&format!("qat quantize float {FLAGS} --out old"));
    scratch.write("float/merges.txt", vec![b'x'; 200_000]);
    let before = files(&scratch.path("."));
    for out in ["old", "new"] {
        let line = format!("qat quantize float {FLAGS} --out {out}");
        let message = scratch.call_limited("-f 100", &line).stderr;
        assert!(String::from_utf8_lossy(&message).contains("merges.txt"));
        assert!(files(&scratch.path(".")) == before && !scratch.path("new").exists());
    }
}

#[test]
fn a_missing_or_contradictory_file_is_named() {
    let scratch = scratch();
    let line = format!("qat quantize float {FLAGS} --out out");
    let cases = [
        (
            "decoder/filename",
            json!("other.onnx"),
            "'other.onnx', which the folder lacks",
        ),
        (
            "decoder/filename",
            json!("../model.onnx"),
            "is outside the folder",
        ),
        ("decoder/filename", json!(7), "names no model file"),
        (
            "decoder/pipeline",
            json!([{}]),
            "further models in model.decoder.pipeline",
        ),
        (
            "vision",
            json!({"filename": "v.onnx"}),
            "further models in model.vision",
        ),
        (
            "vocab_size",
            json!(30),
            "vocab_size is 30, but the last axis of 'logits' is 24",
        ),
        (
            "decoder/num_hidden_layers",
            json!(2),
            "num_hidden_layers is 2, but",
        ),
        (
            "decoder/inputs/position_ids",
            json!("places"),
            "it has 'position_ids'",
        ),
        (
            "decoder/outputs/logits",
            json!("scores"),
            "outputs.logits is 'scores'",
        ),
    ];
    for (path, value, expected) in cases {
        let mut config = config();
        *path
            .split('/')
            .fold(&mut config["model"], |section, key| &mut section[key]) = value;
        scratch.write("float/genai_config.json", config.to_string());
        scratch.fails(&line, &["genai_config.json", expected]);
    }
    scratch.write("float/genai_config.json", "{");
    scratch.fails(&line, &["genai_config.json: it is not JSON"]);

    scratch.write("float/genai_config.json", config().to_string());
    scratch.write("float/tokenizer.json", tokenizer(VOCABULARY + 1));
    scratch.fails(&line, &["gives 'w24' the id 24", "is 24"]);
    fs::remove_file(scratch.path("float/tokenizer.json")).unwrap();
    scratch.fails(&line, &["tokenizer.json does not exist", "--tokenizer"]);
    fs::remove_file(scratch.path("float/genai_config.json")).unwrap();
    for line in [
        &line,
        "qat inspect float",
        "qat eval float --data batch.npz",
    ] {
        scratch.fails(line, &["a folder with no genai_config.json"]);
    }
}
