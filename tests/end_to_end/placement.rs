//! Tests of where each target's quantizers go, and of what `check_target` finds.

use qat::{Granularity, QuantType, QuantizeOptions, Target, Verdict};
use qat_graph::{DType, Extent, Model, Tensor, ValueInfo};

use crate::float_models::{
    IMAGE, cnn, named, quantized, quantizer, remove_barriers, samples, scaled, signature,
    try_quantize,
};
use crate::support::{
    Scratch, assert_close, batch, bytes, integers, model, node, noise, repository, run,
};

/// Quantizes [`cnn`], and asserts that its output stays within `tolerance` of the float model's.
#[track_caller]
fn quantized_cnn(tolerance: f32, change: impl FnOnce(&mut QuantizeOptions)) -> Model {
    let float = cnn();
    let data = samples(16, &IMAGE);
    let result = quantized(&float, &data, change);
    assert_close(
        "the output",
        &run(&result, &data),
        &run(&float, &data),
        tolerance,
        0.0,
    );
    result
}

/// Returns a target's findings for a model at batch size 1, since QNN needs a fixed size.
fn findings(model: &Model, target: Target) -> Vec<(Verdict, String)> {
    let mut model = model.clone();
    model.graph.inputs[0].shape.as_mut().unwrap()[0] = Extent::Fixed(1);
    let found = qat::check_target(&bytes(&model), target).unwrap();
    found
        .into_iter()
        .map(|finding| (finding.verdict, finding.reason))
        .collect()
}

/// Asserts that a finding has this verdict, and a reason that contains `part`.
#[track_caller]
fn assert_finds(model: &Model, target: Target, verdict: Verdict, part: &str) {
    let found = findings(model, target);
    assert!(
        found
            .iter()
            .any(|(own, reason)| *own == verdict && reason.contains(part)),
        "{found:?}"
    );
}

#[test]
fn ort_gets_whole_groups_without_batch_normalization_or_rectifiers() {
    let result = quantized_cnn(0.03, |_| {});
    assert_eq!(
        signature(&result),
        "Q Conv Q Conv Q Add Q MaxPool Q Flatten Q Gemm"
    );
    let of = |reader, index| quantizer(&result, reader, index).unwrap();
    let clipped = of("block", 0);
    let active = of("pooled", 0);
    assert!(clipped.zero_points == [0.0] && active.zero_points == [0.0]);
    assert!((5.99..=6.0).contains(&(clipped.scales[0] * 255.0)));
    assert!(of("flat", 0) == active && of("y", 0) == active);
    for layer in ["stem", "block", "y"] {
        let [input, weight, bias] = [0, 1, 2].map(|index| of(layer, index));
        assert_eq!(bias.dtype, DType::Int32);
        assert_eq!(
            bias.scales,
            weight
                .scales
                .iter()
                .map(|scale| scale * input.scales[0])
                .collect::<Vec<_>>()
        );
        // Each channel fills the range, so its scale was chosen after folding.
        let mut channels = weight
            .levels
            .chunks(weight.levels.len() / weight.scales.len());
        assert!(channels.all(|levels| levels.iter().map(|level| level.abs()).max() == Some(64)));
    }
    assert_eq!(findings(&result, Target::Ort), []);
}

#[test]
fn tensorrt_gets_symmetric_quantizers_on_inputs_and_skip_connections_only() {
    let result = quantized_cnn(0.05, |options| options.target = Target::TensorRt);
    assert_eq!(
        signature(&result),
        "Q Conv Clip Q Conv Add Relu MaxPool Flatten Q Gemm"
    );
    assert!(quantizer(&result, "sum", 0).is_none() && quantizer(&result, "sum", 1).is_some());
    assert_eq!(quantizer(&result, "block", 2), None);
    for (layer, index) in [("stem", 0), ("stem", 1), ("block", 0), ("y", 0), ("y", 1)] {
        let quantizer = quantizer(&result, layer, index).unwrap();
        assert!(quantizer.dtype == DType::Int8 && quantizer.zero_points.iter().all(|&z| z == 0.0));
    }
    assert_eq!(findings(&result, Target::TensorRt), []);
}

#[test]
fn qnn_gets_quantizers_around_everything_with_its_fixed_ranges() {
    let result = quantized_cnn(0.03, |options| options.target = Target::Qnn);
    assert_eq!(
        signature(&result),
        "Q Conv Q Conv Q Add Q MaxPool Q Flatten Q Gemm Q"
    );
    assert_eq!(findings(&result, Target::Qnn), []);

    let nodes = [
        "h = MatMul x w",
        "s = Sigmoid h",
        "t = Tanh s",
        "p = Softmax t",
        "y = Neg p",
    ]
    .map(node);
    let float = model(&[3], &[("w", scaled(&[3, 3], 1e-9))], nodes);
    let wide = |options: &mut QuantizeOptions| {
        options.target = Target::Qnn;
        options.activations = Some(QuantType::UInt16);
    };
    let result = quantized(&float, &samples(4, &[3]), wide);
    let fit = |reader, index| {
        quantizer(&result, reader, index)
            .map(|q| (q.scales[0], q.zero_points[0]))
            .unwrap()
    };
    assert_eq!(
        [fit("t", 0), fit("p", 0), fit("y_float", 0)],
        [
            (2f32.powi(-16), 0.0),
            (2f32.powi(-15), 32768.0),
            (1.0 / 65535.0, 0.0)
        ]
    );
    assert!(fit("s", 0).0 * 65535.0 >= 1e-4 && fit("h", 1).0 * 254.0 >= 1e-4);
    assert_eq!(findings(&result, Target::Qnn), []);
}

#[test]
fn a_rectifier_stays_where_its_input_has_another_reader() {
    let nodes = ["a = Conv x w", "r = Relu a", "b = Conv r w", "y = Add b a"].map(node);
    let float = model(&IMAGE, &[("w", noise(&[2, 2, 1, 1]))], nodes);
    let data = samples(4, &IMAGE);
    let result = quantized(&float, &data, |_| {});
    assert_eq!(signature(&result), "Q Conv Q Relu Q Conv Q Add");
    assert_close(
        "the output",
        &run(&result, &data),
        &run(&float, &data),
        0.03,
        0.0,
    );
}

#[test]
fn four_bits_and_float8_are_kept_apart_from_what_onnxruntime_would_merge_them_with() {
    let narrow = |options: &mut QuantizeOptions| {
        options.activations = Some(QuantType::UInt4);
        options.strict = true;
    };
    let mut result = quantized_cnn(0.2, narrow);
    assert_eq!(
        signature(&result),
        "Q Conv Clip Sum Q Conv Add Relu MaxPool Flatten Sum Q Gemm"
    );
    assert!(
        findings(&result, Target::Ort)
            .iter()
            .all(|(verdict, _)| *verdict == Verdict::Unfused)
    );
    remove_barriers(&mut result);
    assert_finds(&result, Target::Ort, Verdict::Refused, "uint4 after a Clip");
    assert_finds(
        &result,
        Target::Ort,
        Verdict::Refused,
        "uint4 after a MaxPool",
    );

    let float = model(
        &[3],
        &[("w", noise(&[3, 3]))],
        ["r = Relu x", "y = MatMul r w"].map(node),
    );
    let data = samples(4, &[3]);
    assert_eq!(
        signature(&quantized(&float, &data, narrow)),
        "Relu Q MatMul"
    );
    let float8 = quantized(&float, &data, |options| {
        options.weights = Some(QuantType::Float8E4M3FN)
    });
    assert_eq!(signature(&float8), "Relu Sum Q MatMul");
}

#[test]
fn blocks_are_written_as_matmul_n_bits_needs_them() {
    let nodes = [
        node("h = Gemm x w").with("transB", 1),
        node("r = Relu h"),
        node("y = Gemm r w"),
    ];
    let float = model(&[40], &[("w", noise(&[5, 40]))], nodes);
    let data = samples(4, &[40]);
    let result = quantized(&float, &data, |options| {
        options.granularity = qat::Granularity::PerBlock(16);
        options.strict = true;
    });
    assert_eq!(signature(&result), "Gemm Sum Relu Gemm");
    assert!(result.graph.nodes.iter().all(|node| !node.flag("transB")));
    assert!(
        result
            .graph
            .nodes
            .iter()
            .all(|node| !node.is("DequantizeLinear") || node.int("axis") == Some(0))
    );
    assert_close(
        "the output",
        &run(&result, &data),
        &run(&float, &data),
        0.15,
        0.0,
    );
    assert_eq!(findings(&result, Target::Ort), []);
}

#[test]
fn an_excluded_layer_is_no_whole_group_for_onnxruntime_to_quantize() {
    let nodes = ["a = Conv x w", "b = Conv a w", "r = Relu b", "y = Conv r w"].map(node);
    let float = model(&IMAGE, &[("w", noise(&[2, 2, 1, 1]))], nodes);
    let result = quantized(&float, &samples(4, &IMAGE), |options| {
        options.exclude = vec!["b".into()]
    });
    assert_eq!(signature(&result), "Q Conv Q Conv Relu Sum Q Conv Q");
}

#[test]
fn channels_follow_each_operator_and_a_transposed_weight() {
    let constants = [
        ("up", noise(&[2, 5, 1, 1])),
        ("m", noise(&[4, 6])),
        ("g", noise(&[120, 3])),
    ];
    let nodes = [
        "a = ConvTranspose x up",
        "t = Transpose m",
        "b = MatMul a t",
        "f = Flatten b",
        "y = Gemm f g",
    ]
    .map(node);
    let float = model(&IMAGE, &constants, nodes);
    let data = samples(4, &IMAGE);
    let result = quantized(&float, &data, |_| {});
    let channels = ["a", "b", "y"].map(|layer| {
        quantizer(&result, layer, 1)
            .map(|q| (q.axis, q.scales.len()))
            .unwrap()
    });
    assert_eq!(channels, [(Some(1), 5), (Some(1), 4), (Some(1), 3)]);
    assert_close(
        "the output",
        &run(&result, &data),
        &run(&float, &data),
        0.03,
        0.0,
    );
}

#[test]
fn a_channel_of_zeros_or_of_tiny_weights_keeps_a_usable_scale_and_its_bias() {
    let weight = Tensor::from_f32(&[3, 2], vec![0.0, 0.0, 1e-12, -1e-12, 0.5, 1.0]);
    let constants = [
        ("w", weight),
        ("b", Tensor::from_f32(&[3], vec![0.25, 40.0, -1.0])),
    ];
    let float = model(&[2], &constants, [node("y = Gemm x w b").with("transB", 1)]);
    let data = samples(4, &[2]);
    let result = quantized(&float, &data, |_| {});
    let scales = quantizer(&result, "y", 1).unwrap().scales;
    assert!(
        scales
            .iter()
            .all(|&scale| scale.is_normal() && scale <= 1.0 / 64.0),
        "{scales:?}"
    );
    let first = run(&result, &data);
    assert_close("the biases", &first[..2], &[0.25, 40.0], 1e-5, 0.0);
}

#[test]
fn two_layers_share_a_weight_but_not_a_bias() {
    let constants = [
        ("w", scaled(&[3, 3], 4.0)),
        ("b", noise(&[3])),
        ("b_quantized", Tensor::scalar(2.0_f32)),
    ];
    let nodes = ["h = Gemm x w b", "g = Gemm h w b", "y = Mul g b_quantized"].map(node);
    let float = model(&[3], &constants, nodes);
    let data = samples(8, &[3]);
    let result = quantized(&float, &data, |_| {});
    assert_eq!(quantizer(&result, "h", 1), quantizer(&result, "g", 1));
    assert_ne!(
        quantizer(&result, "h", 2).unwrap().scales,
        quantizer(&result, "g", 2).unwrap().scales
    );
    assert_close(
        "the output",
        &run(&result, &data),
        &run(&float, &data),
        0.03,
        0.0,
    );
}

#[test]
fn masked_scores_stay_float_whether_the_mask_is_a_constant_or_an_input() {
    let nodes = [
        "s = MatMul x w",
        "masked = Add s mask",
        "p = Softmax masked",
        "y = MatMul p w",
    ]
    .map(node);
    for (hiding, target) in [f32::NEG_INFINITY, f32::MIN, -10000.0]
        .into_iter()
        .flat_map(|low| [(low, Target::Ort), (low, Target::Qnn)])
    {
        let mask = |rows: usize| Tensor::from_f32(&[rows, 3], [0.0, 0.0, hiding].repeat(rows));
        let stored = model(
            &[3],
            &[("w", noise(&[3, 3])), ("mask", mask(1))],
            nodes.clone(),
        );
        let mut fed = model(&[3], &[("w", noise(&[3, 3]))], nodes.clone());
        fed.graph.inputs.push(ValueInfo {
            name: "mask".into(),
            ..fed.graph.inputs[0].clone()
        });
        for (float, data) in [
            (stored, samples(8, &[3])),
            (fed, batch(&[("x", noise(&[8, 3])), ("mask", mask(8))])),
        ] {
            let result = quantized(&float, &data, |options| options.target = target);
            assert_eq!(
                [quantizer(&result, "masked", 1), quantizer(&result, "p", 0)],
                [None, None]
            );
            assert_close(
                "the output",
                &run(&result, &data),
                &run(&float, &data),
                0.03,
                0.0,
            );
        }
    }
}

#[test]
fn batch_normalization_in_training_mode_is_folded_or_kept_for_inference() {
    let mut float = cnn();
    let data = samples(4, &IMAGE);
    float.graph.nodes[1] = node("normal m v = BatchNormalization stem gain shift mean variance")
        .with("training_mode", 1);
    assert!(bytes(&quantized(&float, &data, |_| {})) == bytes(&quantized(&cnn(), &data, |_| {})));

    let kept = quantized(&float, &data, |options| options.keep_batch_norm = true);
    assert_eq!(
        (
            named(&kept, "normal").int("training_mode"),
            named(&kept, "normal").outputs.len()
        ),
        (Some(0), 1)
    );
    assert_finds(&kept, Target::Ort, Verdict::Unfused, "not folded");
}

#[test]
fn a_baked_in_batch_size_is_calibrated_on_all_samples_and_stays() {
    for size in [1, 4] {
        let constants = [
            ("shape", integers(DType::Int64, &[2], &[size as i64, 6])),
            ("w", noise(&[6, 2])),
        ];
        let mut float = model(
            &[2, 3],
            &constants,
            ["flat = Reshape x shape", "y = MatMul flat w"].map(node),
        );
        float.graph.inputs[0].shape.as_mut().unwrap()[0] = Extent::Fixed(size);
        let values = (0..42)
            .map(|at| if at == 41 { 255.0 } else { 1.0 })
            .collect();
        let result = quantized(
            &float,
            &batch(&[("x", Tensor::from_f32(&[7, 2, 3], values))]),
            |_| {},
        );
        assert_eq!(quantizer(&result, "y", 0).unwrap().scales, [1.0]);
        assert_eq!(result.graph.inputs[0].shape, float.graph.inputs[0].shape);
        assert_eq!(result.graph.constant("shape"), Some(&constants[0].1));
    }
}

#[test]
fn a_float16_model_gets_integers_that_fit_its_rounded_scales_and_keeps_a_float_bias() {
    let half = |tensor: Tensor| tensor.cast(DType::Float16);
    let constants = [
        ("w", half(scaled(&[64, 16], 0.02))),
        ("b", half(noise(&[16]))),
    ];
    let mut float = model(
        &[64],
        &constants,
        ["h = Gemm x w b", "s = Sigmoid h", "y = Neg s"].map(node),
    );
    float.graph.inputs[0].dtype = Some(DType::Float16);
    float.graph.outputs[0].dtype = Some(DType::Float16);
    let result = quantized(&float, &samples(4, &[64]), |options| {
        options.target = Target::Qnn;
        options.activations = Some(QuantType::UInt16);
    });
    assert!(
        result
            .graph
            .initializers
            .values()
            .all(|stored| stored.tensor.dtype() != DType::Float32)
    );
    let weight = quantizer(&result, "h", 1).unwrap();
    let values = constants[0].1.to_f32();
    assert_eq!(
        weight.levels,
        values
            .iter()
            .map(|w| (w / weight.scales[0]).round_ties_even() as i64)
            .collect::<Vec<_>>()
    );
    assert_eq!(quantizer(&result, "h", 2), None);
    assert_eq!(
        quantizer(&result, "y_float", 0).unwrap().scales,
        [2f32.powi(-16)]
    );
}

#[test]
fn a_type_without_a_kernel_is_written_with_a_warning() {
    let result = try_quantize(&cnn(), &samples(4, &IMAGE), |options| {
        options.activations = Some(QuantType::UInt16)
    });
    assert!(
        result
            .unwrap()
            .notices
            .iter()
            .any(|text| text.contains("no kernel for int8 weights with uint16 activations"))
    );
}

#[test]
fn each_target_objects_to_the_others_models() {
    let ort = quantized_cnn(0.03, |_| {});
    let tensorrt = quantized_cnn(0.05, |options| options.target = Target::TensorRt);
    assert_finds(
        &ort,
        Target::TensorRt,
        Verdict::Refused,
        "takes no uint8 activations",
    );
    assert_finds(&ort, Target::TensorRt, Verdict::Refused, "but must be 0");
    assert_finds(
        &ort,
        Target::TensorRt,
        Verdict::Unfused,
        "stops their fusion",
    );
    assert_finds(
        &ort,
        Target::Qnn,
        Verdict::Unfused,
        "its output is not quantized",
    );
    assert_finds(
        &tensorrt,
        Target::Ort,
        Verdict::Unfused,
        "its output is not quantized",
    );

    let mut damaged = quantized_cnn(0.1, |options| options.granularity = Granularity::PerTensor);
    damaged
        .graph
        .set_constant("block.bias_scale", Tensor::scalar(0.5_f32));
    damaged
        .graph
        .set_constant("x_scale", Tensor::scalar(0.0_f32));
    assert_finds(
        &damaged,
        Target::Qnn,
        Verdict::Refused,
        "its bias is no int32 whose scale",
    );
    assert_finds(&damaged, Target::Ort, Verdict::Refused, "its scale is 0");
}

#[test]
fn inspect_lists_the_findings_for_any_model_of_the_corpus() {
    let scratch = Scratch::new();
    assert!(
        scratch
            .succeeds("qat inspect model.onnx --target tensorrt")
            .contains("takes no int32 biases")
    );
    assert_eq!(
        scratch.json("qat inspect model.onnx --target tensorrt --json")["findings"][0]["verdict"],
        "refused"
    );
    for case in std::fs::read_dir(repository("tests/corpus")).unwrap() {
        let path = case.unwrap().path().join("model.onnx");
        let [ort, ..] = [Target::Ort, Target::TensorRt, Target::Qnn]
            .map(|target| qat::check_target(&path, target).unwrap());
        // onnxruntime loads them all.
        assert_eq!(
            ort.iter()
                .find(|finding| finding.verdict == Verdict::Refused),
            None,
            "{}",
            path.display()
        );
    }
}
