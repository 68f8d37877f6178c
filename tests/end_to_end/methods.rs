//! Tests of the methods by which `quantize` lowers the error: equalizing, fitted ranges and
//! compensated rounding.

use qat::{Batch, Calibration, Granularity, LayerTypes, QuantType, QuantizeOptions, Target};
use qat_graph::{DType, Model, Node, Tensor};

use crate::float_models::{named, quantized, quantizer, signature};
use crate::support::{
    Opened, batch, bytes, integers, model, node, norm, options, random, run, uniform,
};

/// So many samples are enough to fit the methods on.
const MANY: usize = 256;
/// With so few, no method is fitted.
const FEW: usize = 31;
const WIDTH: usize = 48;

/// Returns the distance from the float model's output, as a share of that output's size.
fn error(float: &Model, quantized: &Model, data: &Batch) -> f32 {
    let exact = run(float, data);
    let differences: Vec<f32> = exact
        .iter()
        .zip(run(quantized, data))
        .map(|(a, b)| a - b)
        .collect();
    norm(&differences) / norm(&exact)
}

fn samples(count: usize, shape: &[usize], seed: u64) -> Batch {
    batch(&[("x", uniform(&[&[count], shape].concat(), 1.0, seed))])
}

/// Returns the errors on new samples, of the plain quantization and of that with all methods.
fn errors(float: &Model, shape: &[usize], change: fn(&mut QuantizeOptions)) -> [f32; 2] {
    [FEW, MANY].map(|count| {
        let result = quantized(float, &samples(count, shape, 1), |options| {
            options.strict = true;
            change(options);
        });
        error(float, &result, &samples(64, shape, 2))
    })
}

/// Returns random values, each multiplied by the factor for its position.
fn shaped(shape: &[usize], seed: u64, factor: impl Fn(usize) -> f32) -> Tensor {
    let values = uniform(shape, 0.3, seed).into_f32().into_iter().enumerate();
    Tensor::from_f32(
        shape,
        values.map(|(at, value)| value * factor(at)).collect(),
    )
}

/// Returns how much wider than the others a channel is. Every sixteenth is an outlier.
fn outlier(channel: usize) -> f32 {
    if channel.is_multiple_of(16) {
        30.0
    } else {
        1.0
    }
}

/// Builds a transformer's feed-forward block, whose normalization has outliers in its gain and its
/// bias. The skip connection starts at this value.
fn block(skip: &str) -> Model {
    let vector =
        |value: fn(usize) -> f32| Tensor::from_f32(&[WIDTH], (0..WIDTH).map(value).collect());
    let constants = [
        ("gain", vector(outlier)),
        ("shift", vector(|channel| 2.0 * outlier(channel) - 2.0)),
        ("up", shaped(&[WIDTH, 256], 3, |at| 1.0 / outlier(at / 256))),
        ("up_bias", uniform(&[256], 0.1, 4)),
        ("down", uniform(&[256, WIDTH], 0.3, 5)),
        ("down_bias", uniform(&[WIDTH], 0.1, 6)),
        ("last_gain", vector(|channel| 1.0 / outlier(channel))),
    ];
    let nodes = [
        "normal = LayerNormalization x gain shift",
        "wide = MatMul normal up",
        "wide_sum = Add up_bias wide",
        "active = Gelu wide_sum",
        "narrow = MatMul active down",
        "narrow_sum = Add narrow down_bias",
        &format!("sum = Add narrow_sum {skip}"),
        "y = Mul sum last_gain",
    ];
    model(&[5, WIDTH], &constants, nodes.map(node))
}

/// Builds a residual CNN whose channels differ widely, with a depthwise and a grouped convolution.
fn uneven_cnn() -> Model {
    let padded = |node: Node| node.with("pads", vec![1_i64; 4]);
    let constants = [
        ("w1", shaped(&[32, 3, 3, 3], 3, |at| outlier(at / 27))),
        ("b1", shaped(&[32], 4, outlier)),
        ("w2", uniform(&[32, 1, 3, 3], 0.4, 5)),
        (
            "w3",
            shaped(&[32, 16, 1, 1], 6, |at| outlier(at / 16) / outlier(at % 16)),
        ),
        ("b3", shaped(&[32, 1, 1], 7, outlier)),
        ("w4", shaped(&[10, 32], 8, |at| 1.0 / outlier(at % 32))),
    ];
    let nodes = [
        node("stem = Conv x w1 b1").with("strides", vec![2_i64, 2]),
        node("first = Relu stem"),
        padded(node("spatial = Conv first w2")).with("group", 32),
        node("second = Relu spatial"),
        node("mixed = Conv second w3").with("group", 2),
        node("biased = Add mixed b3"),
        node("sum = Add biased first"),
        node("pooled = GlobalAveragePool sum"),
        node("flat = Flatten pooled"),
        node("y = Gemm flat w4").with("transB", 1),
    ];
    model(&[3, 7, 7], &constants, nodes)
}

fn with_outliers() -> [(Model, &'static [usize]); 3] {
    [
        (block("x"), &[5, WIDTH]),
        (block("normal"), &[5, WIDTH]),
        (uneven_cnn(), &[3, 7, 7]),
    ]
}

#[test]
fn equalizing_keeps_the_float_function() {
    for (float, shape) in with_outliers() {
        let data = samples(MANY, shape, 1);
        let [few, many] = [FEW, MANY].map(|count| {
            quantized(&float, &data, |options| {
                options.weights = Some(QuantType::Int16);
                options.activations = Some(QuantType::UInt16);
                options.calibration = Some(Calibration::MinMax);
                options.calibration_samples = count;
            })
        });
        let name = signature(&float);
        // A range that has shrunk with more samples shows that the channels have been rescaled.
        let layer = if name.contains("Conv") {
            "spatial"
        } else {
            "wide"
        };
        let [before, after] =
            [&few, &many].map(|model| quantizer(model, layer, 0).unwrap().scales[0]);
        assert!(after < before / 3.0, "{name}: {before} {after}");
        assert!(error(&float, &many, &data) < 1e-4, "{name}");
    }
}

#[test]
fn outliers_in_some_channels_cost_the_others_nothing() {
    for (float, shape) in with_outliers() {
        let [plain, fitted] = errors(&float, shape, |_| {});
        assert!(
            fitted < 0.3 * plain,
            "{}: {plain} {fitted}",
            signature(&float)
        );
    }
}

#[test]
fn factors_go_into_a_normalization_unless_a_skip_connection_reads_it() {
    let start = |skip: &str| {
        let result = quantized(&block(skip), &samples(MANY, &[5, WIDTH], 1), |_| {});
        signature(&result)
            .split(" MatMul")
            .next()
            .unwrap()
            .to_owned()
    };
    assert_eq!(start("x"), "LayerNormalization Q");
    assert_eq!(start("normal"), "LayerNormalization Mul Q");
}

#[test]
fn a_value_that_is_an_output_keeps_its_units() {
    let mut float = block("x");
    let mut output = float.graph.outputs[0].clone();
    output.name = "normal".into();
    float.graph.outputs.insert(0, output);
    let data = samples(MANY, &[5, WIDTH], 1);
    assert_eq!(error(&float, &quantized(&float, &data, |_| {}), &data), 0.0);
}

/// Builds one layer whose inputs are mixtures of a few signals, as real features are.
fn correlated_layer(weight: Tensor) -> Model {
    let constants = [
        ("mixing", uniform(&[6, WIDTH], 1.0, 3)),
        ("w", weight),
        ("b", uniform(&[20], 0.1, 5)),
    ];
    let nodes = [
        "mixed = MatMul x mixing",
        "h = Sigmoid mixed",
        "y = Gemm h w b",
    ];
    model(&[6], &constants, nodes.map(node))
}

fn four_bit_weight(options: &mut QuantizeOptions) {
    options.weights = Some(QuantType::Int4);
    options.exclude = vec!["mixed".into()];
}

#[test]
fn later_weights_make_up_for_the_errors_of_earlier_ones() {
    let float = correlated_layer(uniform(&[WIDTH, 20], 0.3, 4));
    let in_blocks = |options: &mut QuantizeOptions| {
        four_bit_weight(options);
        options.granularity = Granularity::PerBlock(16);
    };
    let per_tensor = |options: &mut QuantizeOptions| {
        four_bit_weight(options);
        options.granularity = Granularity::PerTensor;
    };
    for change in [four_bit_weight, in_blocks, per_tensor] {
        let [plain, fitted] = errors(&float, &[6], change);
        assert!(fitted < 0.2 * plain, "{plain} {fitted}");
    }
}

#[test]
fn a_pruned_weight_keeps_its_zeros() {
    let is_pruned = |at: usize| at % 4 < 2;
    let float = correlated_layer(shaped(&[WIDTH, 20], 4, |at| f32::from(!is_pruned(at / 20))));
    let result = quantized(&float, &samples(MANY, &[6], 1), four_bit_weight);
    let levels = quantizer(&result, "y", 1).unwrap().levels;
    let in_zeros = levels
        .iter()
        .enumerate()
        .filter(|(at, _)| is_pruned(at / 20));
    assert_eq!(in_zeros.map(|(_, level)| level.abs()).max(), Some(0));
}

#[test]
fn four_bit_weights_reach_the_integer_kernels_and_train_as_four_bits() {
    let data = samples(MANY, &[3, 7, 7], 1);
    let [narrow, wide] = [QuantType::Int4, QuantType::Int8].map(|dtype| {
        quantized(&uneven_cnn(), &data, |options| {
            options.weights = Some(dtype);
            options.strict = true;
        })
    });
    assert_eq!(signature(&narrow).replace("Cast ", ""), signature(&wide));
    let findings = |model: &Model| qat::check_target(&bytes(model), Target::Ort).unwrap().len();
    assert_eq!(findings(&narrow), findings(&wide));

    let mut opened = Opened::new(
        &bytes(&narrow),
        &options(|options| options.learn_scales = true),
    );
    assert!(bytes(&opened.export()) == bytes(&narrow));
    let labelled = samples(8, &[3, 7, 7], 2)
        .with("labels", &[8], &[3_i64; 8])
        .unwrap();
    opened.train(&labelled, 20, 0.02);
    let trained = opened.export();
    let [before, after] = [&narrow, &trained].map(|model| quantizer(model, "y", 1).unwrap());
    assert!(after.dtype == DType::Int4 && after.levels != before.levels);
    assert!(error(&trained, &narrow, &labelled) > 0.1);
    let [ours, exported] = [opened.output(&labelled), run(&trained, &labelled)];
    let differences: Vec<f32> = ours.iter().zip(&exported).map(|(a, b)| a - b).collect();
    assert!(norm(&differences) < 1e-3 * norm(&ours));
}

#[test]
fn each_row_of_a_table_keeps_its_precision_at_either_width() {
    let table = shaped(&[2048, WIDTH], 3, |at| outlier(at / WIDTH));
    let mut float = model(&[4], &[("table", table)], [node("y = Gather table x")]);
    float.graph.inputs[0].dtype = Some(DType::Int64);
    let mut draw = random(7);
    let ids: Vec<i64> = (0..160).map(|_| (16 * draw(128) + 1) as i64).collect();
    let quiet_rows = batch(&[("x", integers(DType::Int64, &[40, 4], &ids))]);
    for (asked, stored, max_error) in [
        (QuantType::Int8, DType::Int8, 0.006),
        (QuantType::Int4, DType::Int4, 0.09),
    ] {
        let result = quantized(&float, &quiet_rows, |options| options.weights = Some(asked));
        assert_eq!(
            result.graph.constant("table_quantized").unwrap().dtype(),
            stored
        );
        assert!(named(&result, "y").is("Mul"));
        let error = error(&float, &result, &quiet_rows);
        assert!(error < max_error, "{asked}: {error}");
    }
}

#[test]
fn a_range_leaves_out_what_no_output_depends_on() {
    // The last token is padding, and a thousand times as large as the others.
    let sizes = Tensor::from_f32(&[3, 1], vec![1.0, 1.0, 1000.0]);
    let keep = Tensor::from_f32(&[3, 1], vec![1.0, 1.0, 0.0]);
    let constants = [
        ("sizes", sizes),
        ("keep", keep),
        ("w", uniform(&[WIDTH, 8], 0.3, 3)),
    ];
    let nodes = ["h = Mul x sizes", "out = MatMul h w", "y = Mul out keep"];
    let float = model(&[3, WIDTH], &constants, nodes.map(node));
    let scale = |method: Option<Calibration>| {
        let result = quantized(&float, &samples(MANY, &[3, WIDTH], 1), |options| {
            options.calibration = method;
            options.strict = true;
        });
        quantizer(&result, "out", 0).unwrap().scales[0]
    };
    assert!(scale(None) < scale(Some(Calibration::MinMax)) / 50.0);
}

#[test]
fn a_table_keeps_the_type_that_its_output_was_given_and_its_gains_stay_float() {
    let table = uniform(&[1 << 16, 32], 1.0, 3);
    let mut float = model(&[2], &[("table", table)], [node("y = Gather table x")]);
    float.graph.inputs[0].dtype = Some(DType::Int64);
    let ids = batch(&[("x", integers(DType::Int64, &[1, 2], &[3, 1]))]);
    let result = quantized(&float, &ids, |options| {
        options.weights = Some(QuantType::Int4);
        options.layers = vec![LayerTypes::new("y", QuantType::Int8, None)];
    });
    let types =
        ["table_quantized", "table_gains"].map(|name| result.graph.constant(name).unwrap().dtype());
    assert_eq!(types, [DType::Int8, DType::Float32]);
}

#[test]
fn the_output_of_a_convolution_is_equalized_before_a_function_that_is_not_homogeneous() {
    let constants = [
        (
            "w1",
            shaped(&[32, 3, 3, 3], 3, |at| outlier(at / 27).powi(2)),
        ),
        (
            "w2",
            shaped(&[8, 32, 1, 1], 4, |at| outlier(at % 32).powi(-2)),
        ),
    ];
    let nodes = [
        "stem = Conv x w1",
        "active = HardSwish stem",
        "y = Conv active w2",
    ];
    let float = model(&[3, 7, 7], &constants, nodes.map(node));
    let result = quantized(&float, &samples(MANY, &[3, 7, 7], 1), |_| {});
    assert_eq!(signature(&result), "Q Conv Q Mul HardSwish Mul Q Conv Q");
    let [plain, fitted] = errors(&float, &[3, 7, 7], |_| {});
    assert!(fitted < 0.1 * plain, "{plain} {fitted}");
}
