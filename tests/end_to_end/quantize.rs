//! Tests of quantizing a float model: the faults that other tools are known for, the options, and
//! bad input.

use std::fs;

use qat::{Calibration, Granularity, LayerTypes, QuantType, QuantizeOptions, Target};
use qat_graph::{DType, Encoding, Extent, Model, Tensor, ValueInfo};

use crate::float_models::{
    IMAGE, cnn, quantized, quantizer, samples, scaled, signature, try_quantize,
};
use crate::support::{
    Scratch, assert_close, batch, bytes, device, integers, model, node, noise, run,
};

/// An edit of the default options.
type Change = fn(&mut QuantizeOptions);

/// Five sets of options, which differ in their types, target and calibration.
const CONFIGURATIONS: [Change; 5] = [
    |options| options.activations = Some(QuantType::UInt8),
    |options| options.activations = Some(QuantType::Int8),
    |options| {
        options.weights = Some(QuantType::Int4);
        options.activations = Some(QuantType::UInt4);
    },
    |options| {
        options.target = Target::TensorRt;
        options.calibration = Some(Calibration::Entropy);
    },
    |options| {
        options.target = Target::Qnn;
        options.calibration = Some(Calibration::Percentile(99.0));
    },
];

/// Returns a folder with [`cnn`] as `float.onnx`, and eight samples for it in `data.npz`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&cnn()));
    samples(8, &IMAGE)
        .save_npz(scratch.path("data.npz"))
        .unwrap();
    scratch
}

#[test]
fn a_run_gives_the_bytes_of_a_fresh_process_whatever_ran_before_or_beside_it() {
    let scratch = scratch();
    let float = bytes(&cnn());
    let data = samples(8, &IMAGE).into();
    let device = device();
    let flags = [
        "--activations uint8",
        "--activations int8",
        "--weights int4 --activations uint4",
        "--target tensorrt --calibration entropy",
        "--target qnn --percentile 99",
    ];
    let alone = flags.map(|flags| {
        scratch.succeeds(&format!(
            "qat quantize float.onnx --data data.npz --out out.onnx {flags}"
        ));
        scratch.read("out.onnx")
    });
    assert!(alone[0] != alone[1]);
    let check = |at: usize| {
        let mut options = QuantizeOptions::default();
        CONFIGURATIONS[at](&mut options);
        let result = qat::quantize(&float, &data, &device, &options).unwrap();
        assert!(result.to_bytes().unwrap() == alone[at], "{}", flags[at]);
    };
    for at in [1, 0, 1, 4, 3, 2, 0] {
        check(at);
    }
    std::thread::scope(|threads| {
        for at in 0..10 {
            threads.spawn(move || check(at % 5));
        }
    });
}

#[test]
fn a_model_in_memory_and_one_whose_weights_were_in_a_temporary_folder_quantize_alike() {
    let mut float = cnn();
    let data = samples(8, &IMAGE);
    let folder = tempfile::tempdir().unwrap();
    let from_memory = try_quantize(&float, &data, |_| {})
        .unwrap()
        .to_bytes()
        .unwrap();

    for stored in float.graph.initializers.values_mut() {
        stored.encoding = Encoding::External;
    }
    let encoded = qat_onnx::encode(&float, "weights.data").unwrap();
    let path = folder.path().join("float.onnx");
    fs::write(&path, &encoded.model).unwrap();
    fs::write(folder.path().join("weights.data"), encoded.data.unwrap()).unwrap();
    let from_file =
        qat::quantize(&path, &data.clone().into(), &device(), &Default::default()).unwrap();
    folder.close().unwrap();
    assert!(from_file.to_bytes().unwrap() == from_memory);

    let error = qat::quantize(&encoded.model, &data.into(), &device(), &Default::default())
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("weights.data") && error.contains("path"),
        "{error}"
    );
}

/// Builds one BERT block as onnxruntime's transformer optimizer leaves it. ONNX's shape inference
/// knows no type past its first node.
fn fused_bert() -> Model {
    let ones = Tensor::from_f32(&[8], vec![1.0; 8]);
    let constants = [
        ("words", noise(&[20, 8])),
        ("positions", scaled(&[6, 8], 0.3)),
        ("gain", ones),
        ("shift", scaled(&[8], 0.1)),
        ("qkv", scaled(&[8, 24], 0.4)),
        ("qkv_bias", scaled(&[24], 0.1)),
        ("project", scaled(&[8, 8], 0.4)),
        ("up", scaled(&[8, 16], 0.4)),
        ("up_bias", scaled(&[16], 0.1)),
        ("down", scaled(&[16, 8], 0.3)),
    ];
    let nodes = [
        node(
            "e lengths = com.microsoft.EmbedLayerNormalization \
            ids _ words positions _ gain shift mask",
        ),
        node("attended = com.microsoft.Attention e qkv qkv_bias lengths").with("num_heads", 2),
        node("projected = MatMul attended project"),
        node("middle = com.microsoft.SkipLayerNormalization projected e gain shift"),
        node("wide = MatMul middle up"),
        node("active = com.microsoft.BiasGelu wide up_bias"),
        node("narrow = MatMul active down"),
        node("y = com.microsoft.SkipLayerNormalization narrow middle gain shift"),
    ];
    let mut bert = model(&[], &constants, nodes);
    let input = |name| {
        ValueInfo::new(
            name,
            DType::Int32,
            ["batch", "length"].map(|size| Extent::Named(size.into())),
        )
    };
    bert.graph.inputs = vec![input("ids"), input("mask")];
    bert.opsets.push(("com.microsoft".into(), 1));
    bert
}

#[test]
fn every_layer_of_a_bert_with_fused_operators_is_quantized() {
    let ids: Vec<i64> = (0..40).map(|at| at * 7 % 20).collect();
    let mask = integers(DType::Int32, &[8, 5], &[1, 1, 1, 1, 0].repeat(8));
    let float = fused_bert();
    let data = batch(&[
        ("ids", integers(DType::Int32, &[8, 5], &ids)),
        ("mask", mask),
    ]);
    for target in [Target::Ort, Target::TensorRt, Target::Qnn] {
        let result = quantized(&float, &data, |options| options.target = target);
        for layer in ["attended", "projected", "wide", "narrow"] {
            assert!(
                (0..2).all(|index| quantizer(&result, layer, index).is_some()),
                "{target}: {layer}"
            );
        }
        assert_close(
            "the output",
            &run(&result, &data),
            &run(&float, &data),
            0.05,
            0.0,
        );
    }
}

#[test]
fn no_range_depends_on_the_batch_size_the_threads_or_the_order_of_the_samples() {
    let scratch = scratch();
    let images = noise(&[8, 2, 6, 6]);
    let reversed = images.to_f32().rchunks(72).flatten().copied().collect();
    batch(&[("x", Tensor::from_f32(images.shape(), reversed))])
        .save_npz(scratch.path("reversed.npz"))
        .unwrap();
    for method in ["minmax", "mse", "percentile", "entropy"] {
        let [first, second] = [
            "data.npz --batch-size 8 --threads 2",
            "reversed.npz --batch-size 3 --threads 1",
        ]
        .map(|rest| {
            scratch.succeeds(&format!(
                "qat quantize float.onnx --out out.onnx --calibration {method} --data {rest}"
            ));
            scratch.read("out.onnx")
        });
        assert!(first == second, "{method}");
    }
}

#[test]
fn the_opset_rises_only_as_far_as_the_types_need() {
    let cases: [(Change, _); 5] = [
        (
            |options| options.granularity = Granularity::PerTensor,
            (11, 6),
        ),
        (|_| {}, (13, 7)),
        (
            |options| options.weights = Some(QuantType::Float8E4M3FN),
            (19, 9),
        ),
        (|options| options.weights = Some(QuantType::Int4), (21, 10)),
        (
            |options| options.activations = Some(QuantType::UInt16),
            (21, 10),
        ),
    ];
    let old = Model {
        ir_version: 6,
        opsets: vec![(String::new(), 11)],
        ..cnn()
    };
    let data = samples(8, &IMAGE);
    for (change, expected) in cases {
        let result = quantized(&old, &data, change);
        assert_eq!((result.opset().unwrap(), result.ir_version), expected);
        assert_close(
            "the output",
            &run(&result, &data),
            &run(&old, &data),
            0.3,
            0.0,
        );
    }
    assert_eq!(
        quantized(
            &Model {
                ir_version: 8,
                ..cnn()
            },
            &data,
            cases[3].0
        )
        .ir_version,
        10
    );
}

#[test]
fn globs_set_types_and_exclusions_and_the_last_one_wins() {
    let result = quantized(&cnn(), &samples(8, &IMAGE), |options| {
        options.layers = vec![
            LayerTypes::new("*.weight", QuantType::Int4, None),
            LayerTypes::new("Gemm", QuantType::Int16, Some(QuantType::UInt16)),
        ];
        options.exclude = vec!["stem".into()];
    });
    let types = |layer| {
        [0, 1].map(|index| quantizer(&result, layer, index).map(|quantizer| quantizer.dtype))
    };
    assert_eq!(types("stem"), [None, None]);
    assert_eq!(types("block"), [Some(DType::UInt8), Some(DType::Int4)]);
    assert_eq!(types("y"), [Some(DType::UInt16), Some(DType::Int16)]);
}

#[test]
fn blocks_lie_along_the_summed_axis_and_need_no_calibration() {
    let float = model(&[40], &[("w", noise(&[40, 3]))], [node("y = MatMul x w")]);
    let data = samples(4, &[40]);
    let result = quantized(&float, &data, |options| {
        options.granularity = Granularity::PerBlock(16)
    });
    let weight = quantizer(&result, "y", 1).unwrap();
    assert_eq!(
        (signature(&result).as_str(), weight.dtype, weight.axis),
        ("MatMul", DType::Int4, Some(0))
    );
    assert_eq!(weight.scales.len(), 3 * 3);
    assert_close(
        "the output",
        &run(&result, &data),
        &run(&float, &data),
        0.15,
        0.0,
    );
}

#[test]
fn bad_data_is_refused_and_constant_data_gets_a_warning() {
    let scratch = scratch();
    let save = |shape: &[usize], value: fn(usize) -> f32| {
        let values = (0..shape.iter().product()).map(value).collect();
        batch(&[("x", Tensor::from_f32(shape, values))])
            .save_npz(scratch.path("d.npz"))
            .unwrap();
    };
    let line = "qat quantize float.onnx --data d.npz --out out.onnx";
    save(&[0, 2, 6, 6], |_| 0.0);
    scratch.fails(line, &["d.npz", "0 samples"]);
    save(
        &[4, 2, 6, 6],
        |at| if at == 150 { f32::NAN } else { at as f32 },
    );
    scratch.fails(line, &["d.npz", "sample 2 of 'x' holds NaN"]);
    let overflowing = model(
        &[2],
        &[("w", scaled(&[2, 2], 1e30))],
        ["a = MatMul x w", "b = Mul a a", "y = MatMul b w"].map(node),
    );
    let error = try_quantize(&overflowing, &samples(4, &[2]), |_| {})
        .unwrap_err()
        .to_string();
    assert!(error.contains("'b' holds infinity for sample 0"), "{error}");

    save(&[4, 2, 6, 6], |_| 0.0);
    let output = scratch.call(line);
    let warnings = String::from_utf8_lossy(&output.stderr);
    assert!(
        warnings.contains("d.npz is constant") && warnings.contains("'x' is 0 for all"),
        "{warnings}"
    );
    assert!(
        quantizer(
            &qat_onnx::read(&scratch.path("out.onnx")).unwrap(),
            "stem",
            0
        )
        .unwrap()
        .scales[0]
            .is_normal()
    );
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let scratch = scratch();
    let fails = |flags: &str, parts: &[&str]| {
        scratch.fails(
            &format!("qat quantize float.onnx --data data.npz --out out.onnx {flags}"),
            parts,
        );
    };
    fails(
        "--target tensorrt --activations uint8",
        &["tensorrt takes no uint8 activations", "int8"],
    );
    fails(
        "--target qnn --weights float8e4m3fn",
        &["qnn takes no float8e4m3fn weights"],
    );
    fails(
        "--weights uint8 --activations int8",
        &["ort takes no uint8 weights with int8 activations"],
    );
    fails(
        "--target qnn --layer stem=int8,uint4",
        &["--layer 'stem'", "uint4 activations"],
    );
    fails(
        "--exclude stme",
        &["--exclude 'stme' matches no node", "stem"],
    );
    fails("--exclude *", &["nothing would be quantized"]);
    fails("--percentile 0.999", &["the percentile is 0.999"]);
    scratch.fails(
        "qat quantize model.onnx --data batch.npz --out out.onnx",
        &["model.onnx", "quantized already"],
    );
    scratch.fails(
        "qat quantize float.onnx --data data.npz --out float.onnx",
        &["float.onnx"],
    );

    let broken = model(
        &[2],
        &[("w", Tensor::from_f32(&[2, 1], vec![1.0, f32::NAN]))],
        [node("y = MatMul x w")],
    );
    let error = try_quantize(&broken, &samples(4, &[2]), |_| {})
        .unwrap_err()
        .to_string();
    assert!(error.contains("'w' holds NaN"), "{error}");
}
