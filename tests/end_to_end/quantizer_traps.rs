//! Tests of the ways in which quantized models can mislead reading, training or export. Rounding,
//! int32 overflow and shared biases have their tests beside the code, in `qat-graph` and
//! `qat-passes`.

use qat::{Batch, GenerateOptions, Loss};
use qat_graph::{DType, Model, Node, Tensor};

use crate::support::{
    Opened, assert_close, batch, bytes, integers, model, node, noise, options, run,
};

/// Returns the options for learned scales and squared error.
fn learning() -> GenerateOptions {
    options(|options| {
        options.learn_scales = true;
        options.loss.kind = Loss::Mse;
    })
}

/// Returns four samples of two features, all with this target for both outputs.
fn towards(target: f32) -> Batch {
    batch(&[
        ("x", noise(&[4, 2])),
        ("target", Tensor::from_f32(&[4, 2], vec![target; 8])),
    ])
}

/// Builds a Gemm as onnxruntime quantizes it. `changes` add or replace constants, and its output
/// `h` goes through `tail`.
fn layer(changes: &[(&str, Tensor)], tail: &[Node]) -> Model {
    let constants = [
        ("x_scale", Tensor::scalar(1.0 / 128.0)),
        ("x_zero", integers(DType::UInt8, &[], &[128])),
        ("w", integers(DType::Int8, &[2, 2], &[127, -3, 40, -127])),
        (
            "w_scale",
            Tensor::from_f32(&[2], vec![1.0 / 64.0, 1.0 / 32.0]),
        ),
        ("b", integers(DType::Int32, &[2], &[8000, 1600])),
        (
            "b_scale",
            Tensor::from_f32(&[2], vec![1.0 / 8192.0, 1.0 / 4096.0]),
        ),
    ];
    let nodes = [
        node("xq = QuantizeLinear x x_scale x_zero"),
        node("xd = DequantizeLinear xq x_scale x_zero"),
        node("wd = DequantizeLinear w w_scale").with("axis", -2),
        node("bd = DequantizeLinear b b_scale").with("axis", 0),
        node("h = Gemm xd wd bd").with("transB", 1),
    ];
    model(
        &[2],
        &[&constants, changes].concat(),
        [&nodes, tail].concat(),
    )
}

/// Trains a model, and returns its artifacts and its export. Asserts that the loss fell, and that
/// the export computes what training did.
#[track_caller]
fn trained(source: &Model, data: &Batch, steps: usize, rate: f32) -> (Opened, Model) {
    let mut opened = Opened::new(&bytes(source), &learning());
    let before = opened.module.eval_step(data).unwrap().loss;
    opened.train(data, steps, rate);
    assert!(opened.module.eval_step(data).unwrap().loss < before);
    let exported = opened.export();
    assert_close(
        "the export",
        &run(&exported, data),
        &opened.output(data),
        1e-6,
        0.0,
    );
    (opened, exported)
}

/// Returns the values of a model's constant.
fn values(model: &Model, name: &str) -> Vec<f32> {
    model.graph.constant(name).unwrap().to_f32().into_owned()
}

/// Builds a [`layer`] whose output is quantized to uint8, from 0 to `top`.
fn with_output_range(top: f32) -> Model {
    layer(
        &[("y_scale", Tensor::scalar(top / 255.0))],
        &[
            "q = QuantizeLinear h y_scale",
            "y = DequantizeLinear q y_scale",
        ]
        .map(node),
    )
}

#[test]
fn a_deleted_relu_still_stops_negatives() {
    let (mut opened, exported) = trained(&with_output_range(3.3), &towards(-1.0), 40, 0.05);
    assert!(
        opened
            .output(&towards(0.0))
            .iter()
            .chain(&run(&exported, &towards(0.0)))
            .all(|&y| y >= 0.0)
    );
}

#[test]
fn a_deleted_clip_keeps_its_bound_and_any_other_range_may_grow() {
    let top = |start| {
        values(
            &trained(&with_output_range(start), &towards(20.0), 60, 0.1).1,
            "y_scale",
        )[0] * 255.0
    };
    assert!(top(6.0) <= 6.000_001 && top(5.9) > 7.0);
}

#[test]
fn scales_stay_positive_and_normal_under_any_step() {
    let mut opened = Opened::new(&bytes(&with_output_range(3.3)), &learning());
    opened.train(&towards(0.0), 1, 1e4);
    let exported = opened.export();
    for scale in ["x_scale", "w_scale", "y_scale"]
        .iter()
        .flat_map(|name| values(&exported, name))
    {
        assert!(scale > 0.0 && scale.is_normal(), "{scale}");
    }
    assert!(
        values(&exported, "b_scale")
            .iter()
            .all(|scale| *scale > 0.0 && scale.is_normal())
    );
}

#[test]
fn a_16_bit_scale_moves_in_proportion_to_its_size() {
    let tail = [
        "q = QuantizeLinear h y_scale y_zero",
        "y = DequantizeLinear q y_scale y_zero",
    ]
    .map(node);
    let source = layer(
        &[
            ("y_scale", Tensor::scalar(2e-5)),
            ("y_zero", Tensor::zeros(DType::Int16, &[])),
        ],
        &tail,
    );
    let ratio = values(&trained(&source, &towards(5.0), 1, 0.01).1, "y_scale")[0] / 2e-5;
    assert!((ratio.ln() - 0.01).abs() < 1e-4, "{ratio}");
}

#[test]
fn splitting_a_batch_does_not_change_a_scales_gradient() {
    let gradient = |rows: std::ops::Range<usize>| {
        let mut opened = Opened::new(&bytes(&with_output_range(1.1)), &learning());
        let shape = [rows.len(), 2];
        let x = noise(&[4, 2]).take(&shape, 2 * rows.start..2 * rows.end);
        opened
            .module
            .train_step(&batch(&[
                ("x", x),
                ("target", Tensor::zeros(DType::Float32, &shape)),
            ]))
            .unwrap();
        ["y_scale", "x_scale", "w_scale"]
            .map(|name| opened.gradient(name))
            .concat()
    };
    let mean: Vec<f32> = gradient(0..1)
        .iter()
        .zip(gradient(1..4))
        .map(|(one, three)| 0.25 * one + 0.75 * three)
        .collect();
    assert_close("the gradient", &mean, &gradient(0..4), 1e-5, 0.0);
}

#[test]
fn integer_weights_and_biases_are_requantized_with_the_learned_scales() {
    let (opened, exported) = trained(&layer(&[], &[]), &towards(2.0), 20, 0.02);
    let product: Vec<f32> = values(&exported, "w_scale")
        .iter()
        .map(|scale| scale * values(&exported, "x_scale")[0])
        .collect();
    let bias: Vec<f32> = opened
        .parameter("b")
        .iter()
        .zip(&product)
        .map(|(b, scale)| (b / scale).round_ties_even())
        .collect();
    assert_eq!(
        (values(&exported, "b_scale"), values(&exported, "b")),
        (product, bias)
    );
    assert_eq!(
        ["w", "b"].map(|name| exported.graph.constant(name).unwrap().dtype()),
        [DType::Int8, DType::Int32]
    );
}

#[test]
fn an_all_zero_channel_with_a_scale_of_1_does_no_harm() {
    let changes = [
        ("w", integers(DType::Int8, &[2, 2], &[127, -3, 0, 0])),
        ("w_scale", Tensor::from_f32(&[2], vec![1.0 / 64.0, 1.0])),
        (
            "b_scale",
            Tensor::from_f32(&[2], vec![1.0 / 8192.0, 1.0 / 128.0]),
        ),
    ];
    assert!(
        values(
            &trained(&layer(&changes, &[]), &towards(1.0), 10, 0.02).1,
            "w_scale"
        )[1] > 0.5
    );
}

#[test]
fn a_scale_of_shape_1_is_per_tensor_whatever_the_axis_and_keeps_its_shape() {
    let one = |value: f32| Tensor::from_f32(&[1], vec![value]);
    let mut source = layer(
        &[
            ("w_scale", one(1.0 / 64.0)),
            ("b_scale", one(1.0 / 8192.0)),
            ("b_zero", Tensor::zeros(DType::Int32, &[])),
        ],
        &[],
    );
    source.graph.nodes[3] = node("bd = DequantizeLinear b b_scale b_zero");
    let (opened, exported) = trained(&source, &towards(1.0), 5, 0.02);
    assert!(
        opened
            .summary
            .quantizers
            .iter()
            .all(|quantizer| quantizer.axis.is_none())
    );
    assert_eq!(
        ["w_scale", "b_scale", "b_zero"].map(|name| exported
            .graph
            .constant(name)
            .unwrap()
            .shape()
            .len()),
        [1, 1, 0]
    );
}

#[test]
fn a_transpose_before_or_after_a_per_channel_dq_keeps_its_channels() {
    let plain = layer(&[], &[]);
    let mut after = plain.clone();
    let mut before = plain.clone();
    after
        .graph
        .nodes
        .splice(4.., ["t = Transpose wd", "h = Gemm xd t bd"].map(node));
    before.graph.nodes.splice(
        4..,
        [
            node("t = Transpose w"),
            node("td = DequantizeLinear t w_scale"),
            node("h = Gemm xd td bd"),
        ],
    );
    let [plain, after, before] =
        [plain, after, before].map(|source| trained(&source, &towards(1.0), 5, 0.02).1);
    for name in ["w", "w_scale", "b_scale"] {
        assert_close(
            name,
            &values(&after, name),
            &values(&plain, name),
            1e-5,
            0.0,
        );
        assert_close(
            name,
            &values(&before, name),
            &values(&plain, name),
            1e-5,
            0.0,
        );
    }
}

#[test]
fn reduced_range_weights_stay_within_64() {
    let peak = |top: i64| {
        let source = layer(
            &[("w", integers(DType::Int8, &[2, 2], &[top, -3, 40, -top]))],
            &[],
        );
        let mut opened = Opened::new(
            &bytes(&source),
            &options(|options| options.loss.kind = Loss::Mse),
        );
        opened.state.set_parameter("w", &[9.0; 4]).unwrap();
        assert_eq!(
            run(&opened.export(), &towards(0.0)),
            opened.output(&towards(0.0))
        );
        values(&opened.export(), "w")[0]
    };
    assert_eq!([peak(64), peak(127)], [64.0, 127.0]);
}

#[test]
fn an_infinite_attention_mask_neither_trains_nor_spoils_the_gradients() {
    let source = layer(
        &[(
            "mask",
            Tensor::from_f32(
                &[4, 2],
                [[0.0, f32::NEG_INFINITY], [0.0; 2]].repeat(2).concat(),
            ),
        )],
        &["m = Add h mask", "y = Softmax m"].map(node),
    );
    let (opened, exported) = trained(&source, &towards(0.5), 5, 0.02);
    assert_eq!(
        (
            opened.summary.frozen[0].name.as_str(),
            values(&exported, "mask")
        ),
        ("mask", values(&source, "mask"))
    );
}

#[test]
fn batch_normalization_in_training_mode_keeps_its_statistics_and_exports_for_inference() {
    let statistics = ["gain", "shift", "mean", "variance"]
        .map(|name| (name, Tensor::from_f32(&[2], vec![0.5, 1.5])));
    let mut source = layer(
        &statistics,
        &[
            node("y new_mean new_variance = BatchNormalization h gain shift mean variance")
                .with("training_mode", 1),
        ],
    );
    source.graph.outputs.truncate(1);
    let (_, exported) = trained(&source, &towards(1.0), 5, 0.02);
    let last = exported.graph.nodes.last().unwrap();
    assert_eq!(
        (last.int("training_mode"), last.outputs.len()),
        (Some(0), 1)
    );
    assert_eq!(
        ["mean", "variance", "gain"].map(|name| values(&exported, name) == [0.5, 1.5]),
        [true, true, false]
    );
}

#[test]
fn a_float16_model_trains_in_float32_and_gets_integers_that_fit_its_rounded_scales() {
    let mut source = layer(&[], &[]);
    for stored in source
        .graph
        .initializers
        .values_mut()
        .filter(|stored| stored.tensor.dtype().is_float())
    {
        stored.tensor = stored.tensor.cast(DType::Float16);
    }
    source.graph.inputs[0].dtype = Some(DType::Float16);
    source.graph.outputs[0].dtype = Some(DType::Float16);
    let mut opened = Opened::new(&bytes(&source), &learning());
    opened.train(&towards(2.0), 20, 0.02);
    let exported = opened.export();
    assert!(
        ["x_scale", "w_scale", "b_scale"].iter().all(|name| exported
            .graph
            .constant(name)
            .unwrap()
            .dtype()
            == DType::Float16)
    );
    assert_ne!(values(&exported, "w_scale"), opened.parameter("w_scale"));
    let bias: Vec<f32> = opened
        .parameter("b")
        .iter()
        .zip(values(&exported, "b_scale"))
        .map(|(b, scale)| (b / scale).round_ties_even())
        .collect();
    assert_eq!(values(&exported, "b"), bias);
    assert_close(
        "the export",
        &run(&exported, &towards(0.0)),
        &opened.output(&towards(0.0)),
        5e-3,
        0.0,
    );
}

#[test]
fn pairs_that_change_width_or_disagree_and_weights_of_two_layers() {
    let tail = [
        node("q16 = QuantizeLinear h fine").with("output_dtype", DType::Int16.to_onnx()),
        node("d16 = DequantizeLinear q16 fine"),
        node("q8 = QuantizeLinear d16 coarse").with("output_dtype", DType::Int8.to_onnx()),
        node("doubled = DequantizeLinear q8 twice"),
        node("y = MatMul doubled wd"),
    ];
    let scales = [("fine", 1e-3), ("coarse", 0.0625), ("twice", 0.125)]
        .map(|(name, scale)| (name, Tensor::scalar(scale)));
    let (_, exported) = trained(&layer(&scales, &tail), &towards(1.0), 10, 0.01);
    assert_eq!(
        ["fine", "coarse", "twice"]
            .map(|name| values(&exported, name) == values(&layer(&scales, &tail), name)),
        [false, true, true]
    );

    let mut inner = layer(&scales, &tail);
    let mut outer = layer(&scales, &tail);
    inner.graph.outputs[0].name = "d16".into();
    outer.graph.outputs[0].name = "doubled".into();
    let expected: Vec<f32> = run(&inner, &towards(0.0))
        .iter()
        .map(|x| (x / 0.0625).round_ties_even() * 0.125)
        .collect();
    assert_eq!(run(&outer, &towards(0.0)), expected);
}

/// A LayerNorm that is spelled out gets a quantizer on its variance, which rounds a small one to 0.
#[test]
fn a_value_that_is_rounded_onto_a_pole_passes_no_gradient() {
    let constants = [
        ("w", Tensor::from_f32(&[1, 2], vec![0.1, 4.0])),
        ("coarse", Tensor::scalar(0.5)),
        ("fine", Tensor::scalar(0.03125)),
        ("zero", integers(DType::Int8, &[], &[0])),
        ("root", Tensor::scalar(0.5)),
    ];
    // Each function's nodes, with its derivative and its quantized value at 4.
    for (lines, slope, value) in [
        (&["u = Sqrt v"][..], 0.25, 2.0),
        (&["u = Pow v root"], 0.25, 2.0),
        (&["r = Sqrt v", "u = Reciprocal r"], -0.0625, 0.5),
        (&["r = Sqrt v", "u = Div h r"], 0.25, 2.0),
        (&["u = Log v"], 0.25, 1.375),
    ] {
        let before = [
            "h = MatMul x w",
            "q = QuantizeLinear h coarse zero",
            "v = DequantizeLinear q coarse zero",
        ];
        let after = [
            "levels = QuantizeLinear u fine zero",
            "y = DequantizeLinear levels fine zero",
        ];
        let mut source = model(
            &[1],
            &constants,
            Vec::from_iter([&before, lines, &after].concat().into_iter().map(node)),
        );
        source.graph.prune();
        let mut opened = Opened::new(&bytes(&source), &learning());
        let data = [
            ("x", Tensor::from_f32(&[1, 1], vec![1.0])),
            ("target", Tensor::from_f32(&[1, 2], vec![-1.0; 2])),
        ];
        opened.module.train_step(&batch(&data)).unwrap();
        assert_close(
            &format!("{lines:?}"),
            &opened.gradient("w"),
            &[0.0, slope * (value + 1.0)],
            1e-6,
            0.0,
        );
        assert!(
            ["coarse", "fine"]
                .iter()
                .all(|scale| opened.gradient(scale)[0].is_finite()),
            "{lines:?}"
        );
    }
}
