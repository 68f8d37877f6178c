//! Tests of quantizers that do not fuse into one plain FakeQuant.

use qat::{Batch, Loss};
use qat_graph::{DType, Model, Node, Tensor};

use crate::support::{
    Opened, assert_close, batch, bytes, integers, model, node, noise, options, run,
};

/// Returns four samples of two features, with their targets.
fn data() -> Batch {
    batch(&[
        ("x", noise(&[4, 2])),
        ("target", Tensor::from_f32(&[4, 2], vec![0.5; 8])),
    ])
}

/// Builds a model from two features to two outputs, whose nodes may use any of the constants below.
fn with_constants(nodes: impl Into<Vec<Node>>) -> Model {
    let constants = [
        ("s", Tensor::scalar(0.01)),
        ("other", Tensor::scalar(0.02)),
        ("product", Tensor::scalar(0.0002)),
        ("zero", integers(DType::Int8, &[], &[0])),
        (
            "floats",
            Tensor::from_f32(&[2, 2], vec![0.64, -0.1, 0.3, 0.2]),
        ),
        ("w", integers(DType::Int8, &[2, 2], &[100, -3, 40, -90])),
        ("w_scale", Tensor::scalar(0.01)),
        ("b", integers(DType::Int32, &[2], &[800, -160])),
        ("columns", Tensor::from_f32(&[2], vec![0.01, 0.02])),
        ("other_columns", Tensor::from_f32(&[2], vec![0.02, 0.01])),
        ("order", Tensor::vector(&[1, 0])),
        ("half", Tensor::scalar(0.5)),
    ];
    let mut source = model(&[2], &constants, nodes);
    source.graph.prune();
    source
}

/// Opens a model's artifacts, with learned scales and squared error.
fn opened(source: &Model) -> Opened {
    Opened::new(
        &bytes(source),
        &options(|options| {
            options.learn_scales = true;
            options.loss.kind = Loss::Mse;
        }),
    )
}

/// Trains, checks that the export computes what training did, and returns the constants that it
/// changed.
#[track_caller]
fn changed(source: &Model) -> Vec<&str> {
    let mut opened = opened(source);
    opened.train(&data(), 5, 0.02);
    let exported = opened.export();
    assert_close(
        "the export",
        &run(&exported, &data()),
        &opened.output(&data()),
        1e-6,
        0.0,
    );
    let names = source.graph.initializers.keys().map(String::as_str);
    names
        .filter(|name| source.graph.constant(name) != exported.graph.constant(name))
        .collect()
}

#[test]
fn per_axis_scales_that_disagree_are_not_taken_for_weights() {
    let nodes = [
        "q = QuantizeLinear floats columns",
        "d = DequantizeLinear q other_columns",
        "y = MatMul x d",
    ];
    assert_eq!(changed(&with_constants(nodes.map(node))), ["floats"]);
}

#[test]
fn integers_train_behind_a_lookup_with_a_scale_for_each_column() {
    let nodes = [
        "rows = Gather w order",
        "d = DequantizeLinear rows columns",
        "y = MatMul x d",
    ];
    assert_eq!(changed(&with_constants(nodes.map(node))), ["w", "columns"]);
}

#[test]
fn a_bias_keeps_its_product_scale_after_a_quantizer_that_did_not_fuse() {
    let nodes = [
        "q = QuantizeLinear x s zero",
        "d = DequantizeLinear q other zero",
        "wd = DequantizeLinear w w_scale",
        "bd = DequantizeLinear b product",
        "y = Gemm d wd bd",
    ];
    assert_eq!(
        changed(&with_constants(nodes.map(node))),
        ["product", "w", "w_scale", "b"]
    );
}

#[test]
fn gradients_cross_operators_that_select_among_integers() {
    let source = with_constants([
        node("h = MatMul x floats"),
        node("q = QuantizeLinear h s zero"),
        node("left right = Split q")
            .with("axis", 1)
            .with("num_outputs", 2),
        node("positive = Relu left"),
        node("joined = Concat right positive").with("axis", 1),
        node("y = DequantizeLinear joined s zero"),
    ]);
    assert_eq!(changed(&source), ["floats"]);
}

#[test]
fn the_scale_of_a_quantized_scalar_is_not_learned() {
    let nodes = [
        "h = MatMul x floats",
        "q = QuantizeLinear half s",
        "d = DequantizeLinear q s",
        "y = Mul h d",
    ];
    assert_eq!(changed(&with_constants(nodes.map(node))), ["floats"]);
}

#[test]
fn the_loss_reads_what_a_quantized_output_stands_for() {
    let nodes = [
        "h = MatMul x floats",
        "q = QuantizeLinear h s zero",
        "y = DequantizeLinear q s zero",
    ]
    .map(node);
    let mut source = with_constants(&nodes[..2]);
    source.graph.outputs[0].dtype = Some(DType::Int8);
    let loss = |source: &Model| opened(source).module.eval_step(&data()).unwrap().loss;
    assert_eq!(loss(&source), loss(&with_constants(nodes)));
    assert_eq!(changed(&source), ["floats"]);
}

#[test]
fn a_float_weight_is_exported_within_its_reduced_range() {
    let nodes = [
        "q = QuantizeLinear floats s zero",
        "d = DequantizeLinear q s zero",
        "y = MatMul x d",
    ];
    let source = with_constants(nodes.map(node));
    let mut opened = opened(&source);
    assert_eq!(
        opened.export().graph.constant("floats"),
        source.graph.constant("floats")
    );
    opened
        .state
        .set_parameter("floats", &[1.0, -1.0, 0.123, 0.0])
        .unwrap();
    assert_eq!(run(&opened.export(), &data()), opened.output(&data()));
}

#[test]
fn a_short_last_block_counts_its_own_elements_for_lsq() {
    // Each weight is clamped at 127 and has a gradient of 1, so a block of N gives 127 N / sqrt(127
    // N).
    let constants = [
        ("w", Tensor::from_f32(&[3, 1], vec![500.0; 3])),
        ("s", Tensor::from_f32(&[2, 1], vec![1.0; 2])),
        ("z", integers(DType::Int8, &[2, 1], &[0, 0])),
    ];
    let blocked = |text| node(text).with("axis", 0).with("block_size", 2);
    let nodes = [
        blocked("q = QuantizeLinear w s z"),
        blocked("d = DequantizeLinear q s z"),
        node("y = MatMul x d"),
    ];
    let mut opened = opened(&model(&[3], &constants, nodes));
    let x = Tensor::from_f32(&[1, 3], vec![1.0; 3]);
    let target = Tensor::from_f32(&[1, 1], vec![380.5]);
    opened
        .module
        .train_step(&batch(&[("x", x), ("target", target)]))
        .unwrap();
    assert_close(
        "the gradient",
        &opened.gradient("s"),
        &[254f32.sqrt(), 127f32.sqrt()],
        1e-6,
        0.0,
    );
}

#[test]
fn frozen_and_prescribed_scales_are_not_learned() {
    let learned = |middle: &str, scale: f32, frozen: &[&str]| {
        let constants = [
            ("w", noise(&[2, 2])),
            ("first", Tensor::scalar(scale)),
            ("second", Tensor::scalar(scale)),
        ];
        let nodes = [
            "h = MatMul x w",
            "q = QuantizeLinear h first",
            "d = DequantizeLinear q first",
            middle,
            "r = QuantizeLinear m second",
            "y = DequantizeLinear r second",
        ];
        let freeze = frozen.iter().map(|name| name.to_string()).collect();
        let options = options(|options| {
            options.learn_scales = true;
            options.freeze = freeze;
            options.loss.kind = Loss::Mse;
        });
        Opened::new(&bytes(&model(&[2], &constants, nodes.map(node))), &options)
            .summary
            .learned_scales
            .len()
    };
    assert_eq!(
        [
            learned("m = Flatten d", 0.1, &[]),
            learned("m = Flatten d", 0.1, &["second"])
        ],
        [1, 0]
    );
    assert_eq!(
        [0.1, 2f32.powi(-16)].map(|scale| learned("m = Sigmoid d", scale, &[])),
        [2, 1]
    );
}

#[test]
fn a_weight_with_the_name_of_the_labels_is_refused() {
    let source = bytes(&model(
        &[2],
        &[("labels", noise(&[2, 2]))],
        [node("y = MatMul x labels")],
    ));
    let error = qat::generate_artifacts(&source, tempfile::tempdir().unwrap(), &Default::default())
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("'labels' has a name that training needs"),
        "{error}"
    );
}
