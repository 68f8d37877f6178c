//! Tests of a language model with a key-value cache, and with a switch between two branches.

use qat::{Batch, Granularity, QuantType};
use qat_graph::{DType, Extent, Graph, Model, Node, Tensor, ValueInfo};

use crate::float_models::{quantized, signature};
use crate::support::{Scratch, batch, bytes, integers, model, node, random, uniform, with_inputs};

const WIDTH: usize = 32;
pub const VOCABULARY: usize = 24;

/// Whether a decoder joins the keys of earlier tokens to those of the new ones.
#[derive(Clone, Copy)]
enum Cache {
    Used,
    Ignored,
}

/// Returns the decoder's nodes: embeddings, one attention layer and a head.
fn body(cache: Cache) -> Vec<Node> {
    let present = match cache {
        Cache::Used => node("present.0.key = Concat past_key_values.0.key keys").with("axis", 1),
        Cache::Ignored => node("present.0.key = Identity keys"),
    };
    vec![
        node("embedded = Gather words input_ids"),
        node("place = Gather places position_ids"),
        node("h = Add embedded place"),
        node("keys = MatMul h key.weight"),
        present,
        node("turned = Transpose present.0.key").with("perm", vec![0_i64, 2, 1]),
        node("scores = MatMul h turned"),
        node("shares = Softmax scores"),
        node("mixed = MatMul shares present.0.key"),
        node("sum = Add mixed h"),
        node("logits = MatMul sum head.weight"),
    ]
}

/// Builds a decoder around these nodes. `switch` names a further, boolean input.
fn decoder(nodes: Vec<Node>, switch: Option<&str>) -> Model {
    let constants = [
        ("words", uniform(&[VOCABULARY, WIDTH], 1.0, 1)),
        ("places", uniform(&[8, WIDTH], 0.3, 2)),
        ("key.weight", uniform(&[WIDTH, WIDTH], 0.1, 3)),
        ("head.weight", uniform(&[WIDTH, VOCABULARY], 0.5, 4)),
    ];
    let named = |name: &str| Extent::Named(name.into());
    let tokens = |name| ValueInfo::new(name, DType::Int64, [named("batch"), named("length")]);
    let past = ValueInfo::new(
        "past_key_values.0.key",
        DType::Float32,
        [named("batch"), named("past"), Extent::Fixed(WIDTH)],
    );
    let switch = switch.map(|name| ValueInfo::fixed(name, DType::Bool, &[1]));
    let inputs = [tokens("input_ids"), tokens("position_ids"), past]
        .into_iter()
        .chain(switch);
    let mut decoder = with_inputs(model(&[], &constants, nodes), inputs);
    decoder.graph.outputs = outputs();
    decoder
}

/// Builds the decoder that always uses its cache. It takes at most 8 tokens.
pub fn cached_decoder() -> Model {
    decoder(body(Cache::Used), None)
}

/// Declares the decoder's outputs: the logits and the new cache.
fn outputs() -> Vec<ValueInfo> {
    let info = |name| ValueInfo {
        shape: None,
        ..ValueInfo::new(name, DType::Float32, [])
    };
    ["logits", "present.0.key"].map(info).into()
}

/// Builds a decoder whose input `switch` selects between a branch with the cache and one without.
fn merged(switch: &str) -> Model {
    // As Optimum writes it: both branches have the same names, also for their outputs.
    let branch = |cache| Graph {
        nodes: body(cache),
        outputs: outputs(),
        ..Graph::default()
    };
    let choice = node(&format!("logits present.0.key = If {switch}"));
    decoder(
        vec![
            choice
                .with("then_branch", branch(Cache::Used))
                .with("else_branch", branch(Cache::Ignored)),
        ],
        Some(switch),
    )
}

/// Returns 100 random texts of 6 tokens.
fn token_ids() -> Batch {
    let mut below = random(5);
    let ids: Vec<i64> = (0..100 * 6).map(|_| below(VOCABULARY) as i64).collect();
    batch(&[("input_ids", integers(DType::Int64, &[100, 6], &ids))])
}

/// Returns a folder with this model as `float.onnx`, and [`token_ids`] in `data.npz`.
fn scratch(float: &Model) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(float));
    token_ids().save_npz(scratch.path("data.npz")).unwrap();
    scratch
}

/// The flags that quantize only the weights, to int4 in blocks.
const WEIGHT_ONLY: &str =
    "--data data.npz --activations none --weights int4 --block-size 16 --out out.onnx";

#[test]
fn token_ids_are_enough_and_the_cache_does_not_count() {
    let scratch = scratch(&decoder(body(Cache::Used), None));
    let outcome = scratch.json(&format!(
        "qat finetune float.onnx {WEIGHT_ONLY} --steps 60 --json"
    ));
    let [before, after] = ["quantized", "trained"].map(|name| &outcome[name]["evaluation"]);
    assert!(
        after["loss"].as_f64() < before["loss"].as_f64(),
        "{outcome}"
    );
    assert!(
        after["outputs"].as_array().unwrap().len() == 1
            && after["outputs"][0]["output"] == "logits"
    );
    assert!(!signature(&qat_onnx::read(&scratch.path("out.onnx")).unwrap()).contains('Q'));
}

#[test]
fn no_quantizer_touches_the_cache() {
    let quantized = quantized(&decoder(body(Cache::Used), None), &token_ids(), |options| {
        options.weights = Some(QuantType::Int8);
        options.granularity = Granularity::PerChannel;
    });
    let mut quantizers = quantized
        .graph
        .nodes
        .iter()
        .filter(|node| node.is("QuantizeLinear"));
    assert!(quantizers.clone().count() > 0);
    assert!(quantizers.all(|node| {
        !["present.0.key", "past_key_values.0.key", "turned"].contains(&&*node.inputs[0])
    }));
}

#[test]
fn both_branches_of_a_merged_decoder_get_the_trained_weights() {
    let plain = scratch(&decoder(body(Cache::Used), None));
    let merged = scratch(&merged("use_cache_branch"));
    for scratch in [&plain, &merged] {
        scratch.succeeds(&format!(
            "qat finetune float.onnx {WEIGHT_ONLY} --steps 20 --lr 1e-3"
        ));
    }
    let logits = |scratch: &Scratch, flags: &str| -> Tensor {
        scratch.succeeds(&format!(
            "qat run out.onnx --data data.npz --out y.npz{flags}"
        ));
        crate::support::read_array(&scratch.path("y.npz"), "logits")
    };
    let expected = logits(&plain, "");
    assert!(
        logits(&merged, "") == expected
            && logits(&merged, " --fix-input use_cache_branch=true") == expected
    );
    let exported = qat_onnx::read(&merged.path("out.onnx")).unwrap();
    assert_eq!(signature(&exported), "If");
    // onnxruntime packs only weights that lie in the branch itself.
    assert!(
        exported.graph.nodes[0]
            .subgraphs()
            .all(|branch| branch.constant("head.weight_quantized").is_some())
    );
}

#[test]
fn another_switch_must_be_settled() {
    let scratch = scratch(&merged("is_later"));
    scratch.fails(
        &format!("qat quantize float.onnx {WEIGHT_ONLY}"),
        &["is_later", "--fix-input"],
    );
    scratch.fails(
        &format!("qat quantize float.onnx {WEIGHT_ONLY} --fix-input is_later=maybe"),
        &["'maybe'"],
    );
    scratch.fails(
        &format!("qat quantize float.onnx {WEIGHT_ONLY} --fix-input later=1"),
        &["'later'"],
    );
    scratch.succeeds(&format!(
        "qat quantize float.onnx {WEIGHT_ONLY} --fix-input is_later=false"
    ));
}
