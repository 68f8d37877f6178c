//! Tests of the rewrites that make an engine compute from a file what we compute.
//! `tests/python/test_engine.py` runs such files in onnxruntime; these tests check without it that
//! the rewrites are made.

use qat::{
    Batch, FinetuneOptions, Granularity, LayerTypes, Loss, QuantType, QuantizeOptions, Target,
    Verdict,
};
use qat_graph::{DType, Model, Node, Tensor};

use crate::float_models::{
    IMAGE, cnn, named, quantized, quantizer, remove_barriers, samples, signature, try_quantize,
};
use crate::support::{
    Opened, Scratch, assert_close, batch, bytes, device, integers, model, node, noise, options,
    run, uniform,
};

const WIDTH: usize = 32;

/// Builds two dense layers as tf2onnx writes them, with MatMul and Add.
fn dense_layers() -> Model {
    let constants = [
        ("w", uniform(&[WIDTH, 8], 0.3, 1)),
        ("b", uniform(&[8], 0.5, 2)),
        ("head", uniform(&[8, 4], 0.5, 3)),
    ];
    model(
        &[WIDTH],
        &constants,
        [
            "a = MatMul x w",
            "h = Add a b",
            "r = Relu h",
            "y = MatMul r head",
        ]
        .map(node),
    )
}

/// Returns 64 unlabelled samples for [`dense_layers`].
fn features() -> Batch {
    batch(&[("x", uniform(&[64, WIDTH], 1.0, 4))])
}

/// Pairs 64 samples with targets far from the model's outputs, so that training moves every weight.
fn with_targets(x: Tensor) -> Batch {
    batch(&[("x", x), ("target", uniform(&[64, 4], 5.0, 5))])
}

/// Converts a model's constants, input and output to float16.
fn in_float16(mut model: Model) -> Model {
    for stored in model.graph.initializers.values_mut() {
        stored.tensor = stored.tensor.cast(DType::Float16);
    }
    model.graph.inputs[0].dtype = Some(DType::Float16);
    model.graph.outputs[0].dtype = Some(DType::Float16);
    model
}

/// Changes a model's input to int64.
fn with_token_ids(mut model: Model) -> Model {
    model.graph.inputs[0].dtype = Some(DType::Int64);
    model
}

/// Fine-tunes a model briefly, asserts that it improves, and returns the written model.
fn try_finetune(
    model: &Model,
    data: &Batch,
    change: impl FnOnce(&mut QuantizeOptions),
) -> qat::Result<Model> {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("trained.onnx");
    let mut options = FinetuneOptions::default();
    options.train.steps = Some(30);
    options.train.learning_rate = Some(0.02);
    options.train.eval_data = Some(data.clone().into());
    change(&mut options.quantize);
    let outcome = qat::finetune(
        &bytes(model),
        &data.clone().into(),
        &out,
        &device(),
        &options,
        |_| {},
    )?;
    assert!(outcome.improved);
    Ok(qat_onnx::read(&out).unwrap())
}

/// Fine-tunes a model with [`WIDTH`] features and four outputs, which must succeed.
#[track_caller]
fn finetuned(model: &Model, change: impl FnOnce(&mut QuantizeOptions)) -> Model {
    try_finetune(model, &with_targets(uniform(&[64, WIDTH], 1.0, 4)), change).unwrap()
}

/// Returns the largest magnitude among a layer's integer weights.
fn peak(model: &Model, layer: &str) -> i64 {
    quantizer(model, layer, 1)
        .unwrap()
        .levels
        .iter()
        .map(|level| level.abs())
        .max()
        .unwrap()
}

/// Returns the reasons of a target's findings, leaving out nodes that merely stay unfused.
fn faults(model: &Model, target: Target) -> Vec<String> {
    let findings = qat::check_target(&bytes(model), target)
        .unwrap()
        .into_iter();
    findings
        .filter(|finding| finding.verdict != Verdict::Unfused)
        .map(|finding| finding.reason)
        .collect()
}

/// Asserts that one of the [`faults`] for onnxruntime contains `part`.
#[track_caller]
fn assert_has_fault(model: &Model, part: &str) {
    let faults = faults(model, Target::Ort);
    assert!(
        faults.iter().any(|reason| reason.contains(part)),
        "{faults:?}"
    );
}

/// Asserts that a model has the `expected` [`signature`] and no faults, and that it would have
/// `fault` without its one-input Sum nodes.
#[track_caller]
fn assert_needs_barriers(model: &Model, expected: &str, fault: &str) {
    assert_eq!(
        (signature(model).as_str(), faults(model, Target::Ort)),
        (expected, Vec::new())
    );
    let mut bare = model.clone();
    remove_barriers(&mut bare);
    assert_has_fault(&bare, fault);
}

#[test]
fn weights_that_could_saturate_get_a_reduced_range_unless_the_user_knows_better() {
    let peak_with = |change: fn(&mut QuantizeOptions)| {
        peak(&quantized(&dense_layers(), &features(), change), "a")
    };
    assert_eq!(peak_with(|_| {}), 64);
    assert_eq!(
        peak_with(|options| options.activations = Some(QuantType::Int8)),
        64
    );
    assert_eq!(peak_with(|options| options.full_range = true), 127);
    assert_eq!(
        peak_with(|options| options.activations = Some(QuantType::UInt4)),
        127
    );
    assert_eq!(peak_with(|options| options.target = Target::TensorRt), 127);
    assert_eq!(
        peak_with(|options| {
            options.target = Target::Qnn;
            options.reduce_range = true;
        }),
        64
    );
}

#[test]
fn the_flag_turns_the_reduced_range_off_and_inspect_names_the_risk() {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&cnn()));
    samples(8, &IMAGE)
        .save_npz(scratch.path("data.npz"))
        .unwrap();
    for (flag, is_at_risk) in [
        ("", false),
        (" --reduce-range", false),
        (" --reduce-range=false", true),
    ] {
        scratch.succeeds(&format!(
            "qat quantize float.onnx --data data.npz --out out.onnx{flag}"
        ));
        let findings = scratch.succeeds("qat inspect out.onnx --target ort");
        assert_eq!(
            findings.contains("inexact") && findings.contains("without VNNI"),
            is_at_risk,
            "{findings}"
        );
    }
}

#[test]
fn training_keeps_the_range_beside_a_table_a_layer_of_zeros_and_one_with_wider_activations() {
    let constants = [
        ("table", uniform(&[2048, WIDTH], 1.0, 1)),
        ("w", uniform(&[WIDTH, 4], 0.3, 2)),
        ("zeros", Tensor::zeros(DType::Float32, &[WIDTH, 4])),
        ("wide", uniform(&[4, 4], 0.3, 3)),
    ];
    let nodes = [
        "e = Gather table x",
        "a = MatMul e w",
        "z = MatMul e zeros",
        "s = Add a z",
        "t = Tanh s",
    ];
    let float = model(
        &[],
        &constants,
        Vec::from_iter(nodes.into_iter().chain(["y = MatMul t wide"]).map(node)),
    );
    let float = with_token_ids(float);
    let data = with_targets(integers(DType::Int64, &[64], &Vec::from_iter(0..64)));
    let start = quantized(&float, &data, |options| {
        options.layers = vec![LayerTypes::new(
            "wide",
            QuantType::Int8,
            Some(QuantType::UInt16),
        )];
        options.accuracy_level = Some(4);
    });
    let mut opened = Opened::new(
        &bytes(&start),
        &options(|options| options.loss.kind = Loss::Mse),
    );
    opened.train(&data, 40, 0.1);
    let trained = opened.export();
    assert_eq!([peak(&trained, "a"), peak(&trained, "z")], [64, 64]);
    assert!(peak(&trained, "y") >= 127);
    assert_close(
        "the export",
        &run(&trained, &data),
        &opened.output(&data),
        1e-6,
        0.0,
    );
}

#[test]
fn a_table_that_is_also_a_weight_stays_one_constant_within_the_range() {
    let nodes = [
        node("e = Gather table x"),
        node("t = Tanh e"),
        node("y = Gemm t table").with("transB", 1),
    ];
    let float = model(&[], &[("table", uniform(&[2048, WIDTH], 1.0, 1))], nodes);
    let float = with_token_ids(float);
    let data = batch(&[("x", integers(DType::Int64, &[4], &[3, 1, 4, 1500]))]);
    let result = quantized(&float, &data, |options| {
        options.granularity = Granularity::PerTensor
    });
    assert_eq!(
        result
            .graph
            .initializers
            .values()
            .filter(|stored| stored.tensor.len() > 1)
            .count(),
        1
    );
    assert_eq!(peak(&result, "y"), 64);
}

#[test]
fn finetune_narrows_a_model_that_came_with_the_whole_range_and_keeps_its_graph() {
    let brought = quantized(&dense_layers(), &features(), |options| {
        options.full_range = true
    });
    assert_has_fault(&brought, "reaches ±127");
    let trained = finetuned(&brought, |_| {});
    assert!(peak(&trained, "a") <= 64 && peak(&trained, "y") <= 64);
    assert_eq!(
        (&trained.graph.nodes, faults(&trained, Target::Ort)),
        (&brought.graph.nodes, Vec::new())
    );
    assert!(
        peak(
            &finetuned(&brought, |options| options.full_range = true),
            "a"
        ) > 100
    );
}

#[test]
fn a_signed_activation_that_onnxruntime_would_not_convert_is_no_second_factor() {
    let float = model(
        &[3, 3],
        &[],
        ["t = Tanh x", "a = MatMul x t", "y = MatMul a t"].map(node),
    );
    let with = |dtype| {
        quantized(&float, &samples(8, &[3, 3]), |options| {
            options.layers = vec![LayerTypes::new("MatMul", QuantType::Int8, Some(dtype))];
        })
    };
    assert_needs_barriers(
        &with(QuantType::Int8),
        "Q Tanh Q Sum MatMul Q Sum MatMul",
        "int8 second input",
    );
    assert_eq!(
        signature(&with(QuantType::UInt8)),
        "Q Tanh Q MatMul Q MatMul"
    );
}

#[test]
fn a_float_bias_that_onnxruntime_would_round_is_rounded_already_also_after_training() {
    let narrow = |options: &mut QuantizeOptions| {
        options.weights = Some(QuantType::Int4);
        options.activations = Some(QuantType::UInt4);
        options.strict = true;
    };
    let start = quantized(&dense_layers(), &features(), narrow);
    let mut brought = start.clone();
    brought
        .graph
        .set_constant("b", dense_layers().graph.constant("b").unwrap().clone());
    assert_has_fault(&brought, "rounds its float bias");

    for result in [
        start,
        finetuned(&dense_layers(), narrow),
        finetuned(&brought, |_| {}),
    ] {
        assert_eq!(signature(&result), "Q MatMul Add Relu Q MatMul");
        let input_scale = quantizer(&result, "a", 0).unwrap().scales[0];
        let bias = result.graph.constant("b").unwrap();
        assert_eq!(bias.dtype(), DType::Float32);
        for (value, scale) in bias
            .to_f32()
            .iter()
            .zip(quantizer(&result, "a", 1).unwrap().scales)
        {
            let level = value / (input_scale * scale);
            assert!((level - level.round()).abs() < 1e-3, "{level}");
        }
    }
}

#[test]
fn a_bias_that_would_overflow_and_a_float_weight_are_kept_from_being_quantized() {
    let half = quantized(&in_float16(dense_layers()), &features(), |_| {});
    assert_needs_barriers(
        &half,
        "Q MatMul Add Relu Sum Q MatMul",
        "rounds its float bias",
    );
    let old = Model {
        opsets: vec![(String::new(), 10)],
        ..dense_layers()
    };
    let old = quantized(&old, &features(), |options| {
        options.granularity = Granularity::PerTensor
    });
    assert_needs_barriers(
        &old,
        "Q MatMul Add Relu Sum Q MatMul",
        "rounds its float bias",
    );
    let float_weights = quantized(&dense_layers(), &features(), |options| {
        options.weights = Some(QuantType::Float)
    });
    assert_needs_barriers(
        &float_weights,
        "Q MatMul Add Relu Sum Q MatMul",
        "quantizes its float weight",
    );
}

#[test]
fn kernels_that_would_not_load_or_would_miscount_are_not_fused() {
    let between = |middle: Node| {
        model(
            &IMAGE,
            &[("w", noise(&[2, 2, 1, 1]))],
            [node("a = Conv x w"), middle, node("y = Conv m w")],
        )
    };
    let data = samples(8, &IMAGE);
    let pool = node("m = AveragePool a")
        .with("kernel_shape", vec![2_i64, 2])
        .with("strides", vec![3_i64, 3]);
    let overhanging = pool
        .clone()
        .with("ceil_mode", 1)
        .with("count_include_pad", 1);
    let separated = "Q Conv Q AveragePool Sum Q Conv Q";
    assert_needs_barriers(
        &quantized(&between(overhanging), &data, |_| {}),
        separated,
        "overhanging window",
    );
    let dilated = pool.clone().with("dilations", vec![1_i64, 1]);
    assert_needs_barriers(
        &quantized(&between(dilated), &data, |_| {}),
        separated,
        "dilations",
    );

    let plain = quantized(&between(pool), &data, |_| {});
    assert_eq!(signature(&plain), "Q Conv Q AveragePool Q Conv Q");
    // Under the input's scale, a quarter of the means would be ties.
    assert!(quantizer(&plain, "y", 0).unwrap().scales < quantizer(&plain, "m", 0).unwrap().scales);

    let softmax = quantized(&between(node("m = Softmax a")), &data, |_| {});
    assert_eq!(
        (1.0 / quantizer(&softmax, "y", 0).unwrap().scales[0]).floor(),
        255.0
    );
    assert_eq!(signature(&softmax), "Q Conv Q Softmax Q Conv Q");

    let concat = quantized(
        &in_float16(between(node("m = Concat a a").with("axis", 2))),
        &data,
        |_| {},
    );
    assert_needs_barriers(&concat, "Q Conv Q Concat Sum Q Conv Q", "QLinearConcat");
    let nibbles = quantized(&between(node("m = Relu a")), &data, |options| {
        options.activations = Some(QuantType::UInt4);
        options.strict = true;
    });
    assert_needs_barriers(&nibbles, "Q Conv Relu Sum Q Conv", "QLinearConv");
}

#[test]
fn an_int8_quantizer_that_onnxruntime_would_fail_to_convert_is_unsigned_already() {
    let float = model(
        &IMAGE,
        &[("w", noise(&[2, 2, 1, 1]))],
        ["a = Conv x w", "y = Transpose a"].map(node),
    );
    let data = samples(8, &IMAGE);
    let [old, new] = [19, 21].map(|opset| {
        let float = Model {
            opsets: vec![(String::new(), opset)],
            ..float.clone()
        };
        quantized(&float, &data, |options| {
            options.activations = Some(QuantType::Int8)
        })
    });
    assert_eq!(
        [&old, &new].map(|model| quantizer(model, "y", 0).unwrap().dtype),
        [DType::Int8, DType::UInt8]
    );
    assert_eq!(run(&new, &data), run(&old, &data));
    assert_has_fault(
        &Model {
            opsets: new.opsets,
            ..old
        },
        "into uint8",
    );

    // Rows this short get no gains, whose Mul would come between.
    let constants = [("table", uniform(&[4096, 16], 1.0, 1))];
    let lookup = with_token_ids(model(
        &[],
        &constants,
        ["e = Gather table x", "y = Transpose e"].map(node),
    ));
    let ids = batch(&[("x", integers(DType::Int64, &[2], &[3, 1]))]);
    assert_needs_barriers(
        &quantized(&lookup, &ids, |_| {}),
        "Gather Sum Transpose",
        "into uint8",
    );
}

#[test]
fn a_gemm_whose_scales_the_integer_kernel_would_misread_is_not_fused() {
    let constants = [("w", uniform(&[WIDTH, 4], 0.3, 1)), ("b", noise(&[4]))];
    let float = model(&[WIDTH], &constants, [node("y = Gemm x w b")]);
    let sound = quantized(&float, &features(), |_| {});
    let mut other_bias = sound.clone();
    other_bias
        .graph
        .set_constant("b_scale", Tensor::from_f32(&[4], vec![1e-4; 4]));
    assert_needs_barriers(
        &finetuned(&other_bias, |_| {}),
        "Q Sum Gemm",
        "its bias's scale",
    );

    let mut other_axis = sound;
    other_axis
        .graph
        .set_constant("w_scale", Tensor::from_f32(&[WIDTH], vec![0.005; WIDTH]));
    other_axis
        .graph
        .set_constant("w_zero_point", Tensor::zeros(DType::Int8, &[WIDTH]));
    let dequantize = other_axis
        .graph
        .nodes
        .iter_mut()
        .find(|node| node.input(1) == Some("w_scale"))
        .unwrap();
    *dequantize = dequantize.clone().with("axis", 0);
    assert_has_fault(&other_axis, "those of the output channels");
    assert_eq!(signature(&finetuned(&other_axis, |_| {})), "Q Sum Gemm");
}

#[test]
fn finetune_parts_a_max_pool_from_a_4_bit_quantizer_and_one_quantizer_from_the_next() {
    let constants = [
        ("s", Tensor::scalar(0.125)),
        ("t", Tensor::scalar(0.2)),
        ("z", Tensor::zeros(DType::Int4, &[])),
        ("w", uniform(&[WIDTH, 4], 0.3, 1)),
    ];
    let nodes = [
        node("first = QuantizeLinear x s z"),
        node("between = DequantizeLinear first s z"),
        node("second = QuantizeLinear between t z"),
        node("d = DequantizeLinear second t z"),
        node("p = MaxPool d").with("kernel_shape", vec![1_i64]),
        node("f = Flatten p"),
        node("y = MatMul f w"),
    ];
    let brought = model(&[1, WIDTH], &constants, nodes);
    assert_has_fault(&brought, "merges it with the quantizer that follows");
    let trained = try_finetune(
        &brought,
        &with_targets(uniform(&[64, 1, WIDTH], 1.0, 4)),
        |_| {},
    )
    .unwrap();
    assert_needs_barriers(
        &trained,
        "Q Sum Q Sum MaxPool Flatten MatMul",
        "int4 before a MaxPool",
    );
}

#[test]
fn bytes_in_blocks_are_kept_from_a_kernel_that_has_no_blocks() {
    let float = model(
        &[WIDTH],
        &[("w", uniform(&[WIDTH, 4], 1.0, 1))],
        [node("y = MatMul x w")],
    );
    let result = quantized(&float, &features(), |options| {
        options.weights = Some(QuantType::UInt8);
        options.activations = Some(QuantType::UInt8);
        options.granularity = Granularity::PerBlock(16);
    });
    assert_eq!(
        (signature(&result).as_str(), faults(&result, Target::Ort)),
        ("Q Sum MatMul", Vec::new())
    );
}

/// Returns a Gemm with 40 input features, and samples whose first feature, which the layer ignores,
/// is `outlier`.
fn layer_with_outlier(outlier: f32) -> (Model, Batch) {
    let mut weight = uniform(&[40, 4], 0.3, 1).into_f32();
    weight[..4].fill(0.0);
    let constants = [
        ("w", Tensor::from_f32(&[40, 4], weight)),
        ("b", noise(&[4])),
    ];
    let mut x = uniform(&[64, 40], 1.0, 2).into_f32();
    for sample in x.chunks_mut(40) {
        sample[0] = outlier;
    }
    (
        model(&[40], &constants, [node("y = Gemm x w b")]),
        with_targets(Tensor::from_f32(&[64, 40], x)),
    )
}

#[test]
fn products_keep_float_activations_where_rounding_them_would_show() {
    let result = |outlier, weights, granularity, level| {
        let (float, data) = layer_with_outlier(outlier);
        quantized(&float, &data, |options| {
            options.weights = Some(weights);
            options.activations = Some(QuantType::Float);
            options.granularity = granularity;
            options.accuracy_level = level;
        })
    };
    let blocks = Granularity::PerBlock(16);
    assert_eq!(
        signature(&result(0.0, QuantType::Int4, blocks, None)),
        "Gemm"
    );
    assert_eq!(
        signature(&result(0.0, QuantType::Int4, blocks, Some(1))),
        "MatMulNBits Add"
    );
    assert_eq!(
        signature(&result(
            50.0,
            QuantType::Int8,
            Granularity::PerChannel,
            None
        )),
        "Sum Gemm"
    );
    let (_, data) = layer_with_outlier(50.0);
    for weights in [QuantType::Int4, QuantType::UInt4, QuantType::Int8] {
        let [packed, plain] = [None, Some(4)].map(|level| result(50.0, weights, blocks, level));
        assert_eq!(
            [signature(&packed), signature(&plain)],
            ["MatMulNBits Add", "Gemm"]
        );
        assert_eq!(packed.graph.nodes[0].int("accuracy_level"), Some(1));
        assert_close(
            "the output",
            &run(&packed, &data),
            &run(&plain, &data),
            1e-6,
            0.0,
        );
    }
}

#[test]
fn packed_weights_train_and_export_as_they_came() {
    let (float, data) = layer_with_outlier(3.0);
    let source = quantized(&float, &data, |options| {
        options.weights = Some(QuantType::UInt4);
        options.granularity = Granularity::PerBlock(16);
        options.accuracy_level = Some(1);
    });
    let learning = options(|options| {
        options.loss.kind = Loss::Mse;
        options.learn_scales = true;
    });
    let mut opened = Opened::new(&bytes(&source), &learning);
    assert!(bytes(&opened.export()) == bytes(&source));
    opened.train(&data, 20, 0.02);
    let trained = opened.export();
    assert_eq!(trained.graph.nodes, source.graph.nodes);
    for name in &source.graph.nodes[0].inputs[1..3] {
        assert_ne!(trained.graph.constant(name), source.graph.constant(name));
    }
    assert_close(
        "the export",
        &run(&trained, &data),
        &opened.output(&data),
        1e-6,
        0.0,
    );
}

#[test]
fn attributes_that_become_inputs_take_the_type_of_the_data() {
    let nodes = [
        node("a = MatMul x w"),
        node("c = Clip a").with("min", -1.0).with("max", 6.0),
        node("y = Pad c")
            .with("pads", vec![0_i64, 1, 0, 0])
            .with("value", 0.5),
    ];
    let old = Model {
        opsets: vec![(String::new(), 10)],
        ..in_float16(model(&[3], &[("w", noise(&[3, 3]))], nodes))
    };
    let result = quantized(&old, &samples(8, &[3]), |_| {});
    let input = |reader, index: usize| {
        named(&result, &named(&result, reader).inputs[index])
            .constant_value()
            .unwrap()
    };
    let expected = [-1.0, 6.0, 0.5].map(|value| Tensor::scalar(value).cast(DType::Float16));
    assert_eq!([input("c", 1), input("c", 2), input("y", 2)], expected);
}

#[test]
fn a_division_in_a_coarser_type_than_the_scale_is_refused() {
    let load = |precision: DType| {
        let quantize = node("q = QuantizeLinear x s").with("precision", precision.to_onnx());
        let source = model(
            &[2],
            &[("s", Tensor::scalar(0.0237))],
            [quantize, node("y = DequantizeLinear q s")],
        );
        qat::Model::load(
            &bytes(&Model {
                opsets: vec![(String::new(), 23)],
                ..source
            }),
            &device(),
        )
        .err()
    };
    assert!(load(DType::Float32).is_none());
    assert!(
        load(DType::Float16)
            .unwrap()
            .to_string()
            .contains("float32 scale in float16")
    );
}

#[test]
fn tensorrt_gets_float_biases_and_refuses_what_cannot_be_mended() {
    let constants = [("w", uniform(&[WIDTH, 4], 0.3, 1)), ("b", noise(&[4]))];
    let float = model(&[WIDTH], &constants, [node("y = Gemm x w b")]);
    let for_tensorrt = |options: &mut QuantizeOptions| options.target = Target::TensorRt;
    let data = with_targets(uniform(&[64, WIDTH], 1.0, 4));
    let unsigned = quantized(&float, &data, |_| {});
    let error = try_finetune(&unsigned, &data, for_tensorrt)
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("tensorrt would refuse") && error.contains("takes no uint8 activations"),
        "{error}"
    );

    let mut symmetric = unsigned;
    symmetric
        .graph
        .set_constant("x_zero_point", Tensor::zeros(DType::Int8, &[]));
    assert_eq!(
        faults(&symmetric, Target::TensorRt),
        ["the target tensorrt takes no int32 biases"]
    );
    let trained = finetuned(&symmetric, for_tensorrt);
    assert_eq!(
        (
            quantizer(&trained, "y", 2),
            faults(&trained, Target::TensorRt)
        ),
        (None, Vec::new())
    );

    let small_blocks = try_quantize(&float, &data, |options| {
        for_tensorrt(options);
        options.granularity = Granularity::PerBlock(32);
    });
    assert!(
        small_blocks
            .unwrap_err()
            .to_string()
            .contains("blocks of 64 or 128 weights, not of 32")
    );
}

#[test]
fn qnn_gets_ranges_that_it_takes_and_a_word_on_dynamic_shapes() {
    let for_qnn = |options: &mut QuantizeOptions| options.target = Target::Qnn;
    let result = try_quantize(&dense_layers(), &features(), for_qnn).unwrap();
    assert!(
        result
            .notices
            .iter()
            .any(|text| text.contains("'x': its shape [batch, 32] is dynamic"))
    );

    let mut narrow = qat_onnx::from_bytes(&result.to_bytes().unwrap()).unwrap();
    narrow.graph.set_constant("b_scale", Tensor::scalar(1e-9));
    assert!(faults(&narrow, Target::Qnn)[0].contains("at least 1e-4"));
    assert_eq!(
        faults(&finetuned(&narrow, for_qnn), Target::Qnn),
        Vec::<String>::new()
    );
}
