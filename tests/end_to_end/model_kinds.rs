//! Tests of models that are not plain classifiers, run through the commands with the flags that
//! their owners would give.

use qat::Batch;
use qat_graph::{DType, Extent, Model, Tensor, ValueInfo};

use crate::float_models::{named, quantizer, signature};
use crate::support::{
    Scratch, batch, bytes, integers, model, node, random, run, uniform, with_inputs,
};

/// Returns a folder with this model as `float.onnx`, and this data as `data.npz`.
fn scratch(float: &Model, data: &Batch) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(float));
    data.save_npz(scratch.path("data.npz")).unwrap();
    scratch
}

/// The outcome of `qat finetune`.
struct Tuned {
    /// The quantized model's validation scores.
    before: serde_json::Value,
    /// The trained model's validation scores.
    after: serde_json::Value,
    /// What the command printed to stderr.
    notices: String,
    /// The model that it wrote.
    model: Model,
}

/// Runs `qat finetune` on `float.onnx` with these flags, which must succeed.
#[track_caller]
fn finetune(scratch: &Scratch, flags: &str) -> Tuned {
    // So few samples leave the weights at their nearest levels, and training something to win.
    let output = scratch.call(&format!(
        "qat finetune float.onnx --out out.onnx --json --calibration-samples 24 {flags}"
    ));
    let notices = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{notices}");
    let outcome: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let [before, after] = ["quantized", "trained"].map(|name| outcome[name]["evaluation"].clone());
    Tuned {
        before,
        after,
        notices,
        model: qat_onnx::read(&scratch.path("out.onnx")).unwrap(),
    }
}

impl Tuned {
    #[track_caller]
    fn assert_lowers_the_loss(&self) {
        assert!(
            self.after["loss"].as_f64() < self.before["loss"].as_f64(),
            "{}",
            self.notices
        );
    }
}

/// Builds a detector of 16 cells. Their boxes, in pixels, and their scores are joined into one
/// tensor, from which NonMaxSuppression selects.
fn detector() -> Model {
    let anchors = (0..64)
        .map(|at| 40.0 * (at % 16) as f32 + 20.0 * (at / 32) as f32)
        .collect();
    let constants = [
        ("stem.weight", uniform(&[8, 3, 2, 2], 0.6, 1)),
        ("head.weight", uniform(&[5, 8, 1, 1], 0.8, 2)),
        (
            "head.bias",
            Tensor::from_f32(&[5], vec![0.0, 0.0, 0.0, 0.0, -1.0]),
        ),
        ("cells", Tensor::vector(&[0, 5, 16])),
        ("parts", Tensor::vector(&[4, 1])),
        ("stride", Tensor::scalar(8.0_f32)),
        ("anchors", Tensor::from_f32(&[1, 4, 16], anchors)),
        ("most", Tensor::vector(&[10])),
    ];
    let nodes = [
        node("stem = Conv x stem.weight").with("strides", vec![2_i64, 2]),
        node("active = Relu stem"),
        node("head = Conv active head.weight head.bias"),
        node("flat = Reshape head cells"),
        node("offsets logits = Split flat parts").with("axis", 1),
        node("moved = Mul offsets stride"),
        node("placed = Add moved anchors"),
        node("chances = Sigmoid logits"),
        node("found = Concat placed chances").with("axis", 1),
        node("corners scores = Split found parts").with("axis", 1),
        node("boxes = Transpose corners").with("perm", vec![0_i64, 2, 1]),
        node("kept = NonMaxSuppression boxes scores most"),
    ];
    let mut detector = model(&[3, 8, 8], &constants, nodes);
    detector.graph.outputs[0].dtype = Some(DType::Int64);
    detector
}

#[test]
fn a_detector_keeps_its_decoding_and_its_suppression() {
    let float = detector();
    let images = batch(&[("x", uniform(&[200, 3, 8, 8], 1.0, 3))]);
    let scratch = scratch(&float, &images);
    let tuned = finetune(
        &scratch,
        "--data data.npz --weights int4 --steps 60 --batch-size 16 --strict --metric loss",
    );
    tuned.assert_lowers_the_loss();
    assert!(
        tuned.notices.contains("NonMaxSuppression") && tuned.notices.contains("binary KL"),
        "{}",
        tuned.notices
    );
    let tail = "Split Mul Add Sigmoid Concat Split Transpose NonMaxSuppression";
    assert!(
        signature(&tuned.model).ends_with(tail),
        "{}",
        signature(&tuned.model)
    );
    assert_eq!(
        named(&tuned.model, "kept").inputs,
        named(&float, "kept").inputs
    );
    assert_eq!(
        tuned.model.graph.constant("anchors"),
        float.graph.constant("anchors")
    );
    assert!(
        ["stem", "head"]
            .iter()
            .all(|layer| quantizer(&tuned.model, layer, 1).unwrap().dtype == DType::Int4)
    );

    // One scale for boxes and scores would round every score to 0.
    scratch.succeeds("qat quantize float.onnx --data data.npz --out out.onnx");
    let scores = scratch
        .json("qat eval out.onnx --data data.npz --float-model float.onnx --loss-on found --json");
    assert!(scores["agreement"].as_f64() > Some(0.9), "{scores}");
}

/// Builds a classifier as tf2onnx writes it: channels last, pixels up to 255, and Softmax spelled
/// out.
fn keras_classifier() -> Model {
    let constants = [
        ("rescaling/mul:0", Tensor::scalar(1.0_f32 / 255.0)),
        ("conv/kernel:0", uniform(&[6, 3, 3, 3], 0.5, 4)),
        ("dense/kernel:0", uniform(&[24, 4], 0.8, 5)),
        ("last", Tensor::vector(&[-1])),
    ];
    let nodes = [
        node("rescaling/out:0 = Mul x rescaling/mul:0"),
        node("first:0 = Transpose rescaling/out:0").with("perm", vec![0_i64, 3, 1, 2]),
        node("conv/out:0 = Conv first:0 conv/kernel:0"),
        node("conv/Relu:0 = Relu conv/out:0"),
        node("flatten:0 = Flatten conv/Relu:0"),
        node("dense/out:0 = MatMul flatten:0 dense/kernel:0"),
        node("exp:0 = Exp dense/out:0"),
        node("sum:0 = ReduceSum exp:0 last"),
        node("probabilities:0 = Div exp:0 sum:0"),
    ];
    let mut classifier = model(&[4, 4, 3], &constants, nodes);
    classifier.opsets.push(("ai.onnx.ml".into(), 2));
    classifier
}

#[test]
fn a_channels_last_classifier_takes_a_folder_of_images_in_the_range_that_is_stated() {
    let scratch = scratch(&keras_classifier(), &Batch::new());
    let mut below = random(6);
    std::fs::create_dir(scratch.path("photos")).unwrap();
    let pixels: Vec<u8> = (0..120 * 48).map(|_| below(256) as u8).collect();
    for (number, pixels) in pixels.chunks(48).enumerate() {
        let image = image::RgbImage::from_raw(4, 4, pixels.into()).unwrap();
        image
            .save(scratch.path(&format!("photos/{number:03}.png")))
            .unwrap();
    }
    scratch.fails(
        "qat finetune float.onnx --data photos --out out.onnx",
        &["--pixel-range"],
    );
    let flags = "--data photos --pixel-range 0..255 --weights int4 --steps 60 --artifacts a";
    let tuned = finetune(&scratch, flags);
    tuned.assert_lowers_the_loss();
    assert!(
        tuned.notices.contains("KL divergence of its classes"),
        "{}",
        tuned.notices
    );
    assert!(
        signature(&tuned.model).ends_with("Exp ReduceSum Div"),
        "{}",
        signature(&tuned.model)
    );

    // The artifacts remember the range.
    batch(&[(
        "x",
        Tensor::from_f32(&[120, 4, 4, 3], pixels.into_iter().map(f32::from).collect()),
    )])
    .save_npz(scratch.path("data.npz"))
    .unwrap();
    assert_eq!(
        scratch.json("qat eval a --data photos --json"),
        scratch.json("qat eval a --data data.npz --json")
    );
}

/// The vocabulary of the text models.
const WORDS: [&str; 8] = ["[PAD]", "[CLS]", "[SEP]", "in", "to", "ro", "##me", "paris"];

/// Writes a BERT-style `tokenizer.json` for [`WORDS`].
fn write_tokenizer(scratch: &Scratch) {
    let vocabulary: serde_json::Map<_, _> = (0..)
        .zip(WORDS)
        .map(|(id, word)| (word.into(), id.into()))
        .collect();
    let tokenizer = serde_json::json!({
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", "unk_token": "[PAD]", "continuing_subword_prefix": "##",
                  "max_input_chars_per_word": 20, "vocab": vocabulary},
    });
    scratch.write("tokenizer.json", tokenizer.to_string());
}

/// Declares an int32 input of shape `[batch, length]`.
fn tokens(name: &str, length: Extent) -> ValueInfo {
    ValueInfo::new(name, DType::Int32, [Extent::Unknown, length])
}

#[test]
fn a_token_classifier_with_a_static_length_learns_from_tagged_words() {
    let constants = [
        ("words", uniform(&[8, 16], 1.0, 7)),
        ("places", uniform(&[1, 8, 16], 0.2, 8)),
        ("tags", uniform(&[16, 2], 0.3, 9)),
        ("last", Tensor::vector(&[-1])),
    ];
    let nodes = [
        node("embedded = Gather words input_ids"),
        node("placed = Add embedded places"),
        node("marks = Cast attention_mask").with("to", 1),
        node("column = Unsqueeze marks last"),
        node("masked = Mul placed column"),
        node("logits = MatMul masked tags"),
    ];
    let inputs = ["input_ids", "attention_mask"].map(|name| tokens(name, Extent::Fixed(8)));
    let scratch = scratch(
        &with_inputs(model(&[], &constants, nodes), inputs),
        &Batch::new(),
    );
    write_tokenizer(&scratch);
    let lines = [
        r#"{"tokens": ["in", "rome"], "ner_tags": ["O", "LOC"]}"#,
        r#"{"tokens": ["paris", "to", "rome"], "ner_tags": ["LOC", "O", "LOC"]}"#,
    ];
    scratch.write("tagged.jsonl", [lines.join("\n").as_str(); 30].join("\n"));
    let flags = "--data tagged.jsonl --tokenizer tokenizer.json \
        --steps 80 --lr 0.03 --distill-weight 0";
    scratch.fails(
        &format!("qat finetune float.onnx --out out.onnx {flags}"),
        &["--classes"],
    );
    let tuned = finetune(&scratch, &format!("{flags} --classes O,LOC"));
    assert!(
        tuned.before["accuracy"].as_f64() < Some(1.0) && tuned.after["accuracy"] == 1.0,
        "{}",
        tuned.notices
    );
}

#[test]
fn a_reranker_with_one_logit_has_a_loss_without_labels() {
    let constants = [
        ("words", uniform(&[8, 16], 1.0, 10)),
        ("kinds", uniform(&[2, 16], 1.0, 11)),
        ("inner", uniform(&[16, 16], 0.5, 12)),
        ("head", uniform(&[16, 1], 1.0, 13)),
        ("along", Tensor::vector(&[1])),
    ];
    let nodes = [
        node("embedded = Gather words input_ids"),
        node("kind = Gather kinds token_type_ids"),
        node("sum = Add embedded kind"),
        node("mixed = MatMul sum inner"),
        node("active = Relu mixed"),
        node("pooled = ReduceMean active along").with("keepdims", 0),
        node("logits = MatMul pooled head"),
    ];
    let inputs = ["input_ids", "token_type_ids"].map(|name| tokens(name, Extent::Unknown));
    let scratch = scratch(
        &with_inputs(model(&[], &constants, nodes), inputs),
        &Batch::new(),
    );
    let mut below = random(1);
    write_tokenizer(&scratch);
    let mut text = || {
        [(); 3]
            .map(|()| ["in", "to", "rome", "paris"][below(4)])
            .join(" ")
    };
    let rows: String = (0..200)
        .map(|_| format!("{},{}\n", text(), text()))
        .collect();
    scratch.write("pairs.csv", format!("query,passage\n{rows}"));
    let flags = "--data pairs.csv --tokenizer tokenizer.json --text-column query \
        --text-column passage --weights int4";
    let tuned = finetune(&scratch, &format!("{flags} --strict --steps 80"));
    let [before, after] =
        [&tuned.before, &tuned.after].map(|scores| scores["loss"].as_f64().unwrap());
    assert!(after > 0.0 && after < before / 2.0, "{}", tuned.notices);
    scratch.fails(
        &format!("qat finetune float.onnx --out out.onnx {flags} --distill logits=kl"),
        &["always be 0"],
    );
}

#[test]
fn the_recall_of_a_rare_class_survives() {
    const COUNT: usize = 3000;
    let features = uniform(&[COUNT, 8], 1.0, 14);
    let first = uniform(&[8, 16], 0.7, 15);
    let with_bias = |bias: f32| {
        let constants = [
            ("first", first.clone()),
            ("second", uniform(&[16, 1], 2.0, 16)),
            ("bias", Tensor::from_f32(&[1], vec![bias])),
        ];
        model(
            &[8],
            &constants,
            [
                "h = MatMul x first",
                "active = Relu h",
                "y = Gemm active second bias",
            ]
            .map(node),
        )
    };
    let inputs = batch(&[("x", features.clone())]);
    let mut sorted = run(&with_bias(0.0), &inputs);
    sorted.sort_by(f32::total_cmp);
    let float = with_bias(-sorted[COUNT - COUNT / 50 - 1]);
    let labels: Vec<i64> = run(&float, &inputs)
        .into_iter()
        .map(|score| i64::from(score > 1e-4))
        .collect();
    let scratch = scratch(
        &float,
        &batch(&[
            ("x", features),
            ("labels", integers(DType::Int64, &[COUNT], &labels)),
        ]),
    );

    let flags = "--data data.npz --weights int4 --activations uint4 \
        --strict --steps 150 --batch-size 128";
    let tuned = finetune(&scratch, &format!("{flags} --class-weights balanced"));
    assert!(
        tuned.after["metric"] == "balanced-accuracy" && tuned.notices.contains("binary"),
        "{}",
        tuned.notices
    );
    let answers: Vec<bool> = run(&tuned.model, &inputs)
        .into_iter()
        .map(|score| score > 0.0)
        .collect();
    let found = |label: i64| {
        answers
            .iter()
            .zip(&labels)
            .filter(|&(&is_positive, &own)| is_positive && own == label)
            .count()
    };
    assert!(
        found(1) >= COUNT / 50 * 9 / 10 && found(0) < COUNT / 10,
        "{} right, {} wrong",
        found(1),
        found(0)
    );
}
