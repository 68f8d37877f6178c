//! Tests of `--max-size` and `--max-drop`, which choose each layer's type.

use qat_graph::{DType, Model};

use crate::float_models::quantizer;
use crate::support::{Scratch, batch, bytes, model, node, uniform};

const LAYERS: [&str; 4] = ["a", "b", "c", "y"];

/// Returns a folder with data, and an MLP in which the layer `b` matters a thousandth as much as
/// the layer `c` of the same size.
fn scratch() -> Scratch {
    let constants = [
        ("wa", uniform(&[64, 128], 0.2, 1)),
        ("wb", uniform(&[128, 128], 0.0002, 2)),
        ("wc", uniform(&[128, 128], 0.2, 3)),
        ("wy", uniform(&[128, 32], 0.2, 4)),
    ];
    let nodes = [
        "a = MatMul x wa",
        "h = Tanh a",
        "b = MatMul h wb",
        "c = MatMul h wc",
        "sum = Add b c",
        "g = Tanh sum",
        "y = MatMul g wy",
    ];
    let scratch = Scratch::new();
    scratch.write(
        "float.onnx",
        bytes(&model(&[64], &constants, nodes.map(node))),
    );
    let data = batch(&[("x", uniform(&[200, 64], 1.0, 5))]);
    data.save_npz(scratch.path("data.npz")).unwrap();
    scratch
}

fn quantize(flags: &str) -> String {
    format!("qat quantize float.onnx --data data.npz --out out.onnx {flags}")
}

/// Returns the type of each layer's weight in the result.
fn types(scratch: &Scratch) -> [Option<DType>; 4] {
    let result: Model = qat_onnx::read(&scratch.path("out.onnx")).unwrap();
    LAYERS.map(|layer| quantizer(&result, layer, 1).map(|weight| weight.dtype))
}

#[test]
fn more_bytes_go_to_the_layers_that_matter_and_lower_the_error() {
    let scratch = scratch();
    let float_bytes = scratch.read("float.onnx").len() as f64;
    let mut errors = Vec::new();
    for percent in [16.0, 19.0, 24.0] {
        let outcome = scratch.json(&quantize(&format!("--max-size {percent}% --json")));
        assert!(scratch.read("out.onnx").len() as f64 <= percent / 100.0 * float_bytes);
        errors.push(
            outcome["quantized"]["evaluation"]["error"]
                .as_f64()
                .unwrap(),
        );
    }
    assert!(errors.is_sorted_by(|a, b| a > b), "{errors:?}");
    let [narrow, wide] = [Some(DType::Int4), Some(DType::Int8)];
    assert_eq!(types(&scratch), [wide, narrow, wide, wide]);

    scratch.succeeds(&quantize("--max-size 1MB"));
    assert_eq!(types(&scratch), [wide; 4]);
}

#[test]
fn a_type_that_the_user_names_holds_under_a_budget() {
    let scratch = scratch();
    scratch.succeeds(&quantize("--max-size 24% --layer b=int8"));
    assert_eq!(
        types(&scratch)[1..3],
        [Some(DType::Int8), Some(DType::Int4)]
    );
    scratch.succeeds(&quantize("--max-size 1MB --weights int4"));
    assert_eq!(types(&scratch), [Some(DType::Int4); 4]);
    scratch.fails(
        &quantize("--max-size 24% --weights int8"),
        &["--max-size", "smallest model"],
    );
}

#[test]
fn the_smallest_model_within_a_drop_may_leave_layers_float() {
    let scratch = scratch();
    let mut sizes = Vec::new();
    for points in [10.0, 0.1, 0.005] {
        let line = quantize(&format!(
            "--max-drop {points} --metric cosine --eval-data data.npz --json"
        ));
        let cosine = scratch.json(&line)["quantized"]["evaluation"]["value"]
            .as_f64()
            .unwrap();
        assert!(100.0 * (1.0 - cosine) <= points, "{cosine} for {points}");
        sizes.push(scratch.read("out.onnx").len());
    }
    assert!(sizes.is_sorted_by(|a, b| a < b), "{sizes:?}");
    assert!(types(&scratch).contains(&None));
}

#[test]
fn a_budget_that_cannot_be_met_writes_nothing_and_says_what_was_reached() {
    let scratch = scratch();
    scratch.fails(
        &quantize("--max-size 5%"),
        &["--max-size", "% of the input"],
    );
    scratch.fails(
        &quantize("--max-size 17% --max-drop 0.01 --metric cosine"),
        &["--max-drop", "within --max-size", "points"],
    );
    scratch.fails(&quantize("--max-drop -1"), &["--max-drop", "-1"]);
    scratch.fails(
        "qat finetune float.onnx --data data.npz --out out.onnx --max-size 2kB",
        &["--max-size", "2.00 kB"],
    );
}

#[test]
fn finetune_keeps_within_the_size() {
    let scratch = scratch();
    let line = "qat finetune float.onnx --data data.npz --out out.onnx --max-size 35kB --steps 20";
    scratch.succeeds(line);
    assert!((31_000..=35_000).contains(&scratch.read("out.onnx").len()));
}
