//! Tests of what training must change, and what it must leave alone.

use qat::{Batch, Dataset, FinetuneOptions, GenerateOptions, Loss};
use qat_graph::{DType, Extent, Model, Node, Tensor, ValueInfo};

use crate::support::{
    Opened, assert_close, batch, bytes, device, integers, model, node, options, random, uniform,
    with_inputs,
};

/// Declares a float input of shape `[batch, width]`.
fn rows(name: &str, width: usize) -> ValueInfo {
    ValueInfo::new(
        name,
        DType::Float32,
        [Extent::Named("batch".into()), Extent::Fixed(width)],
    )
}

/// Replaces a model's outputs.
fn with_outputs(mut model: Model, names: &[&str]) -> Model {
    let output = |name: &&str| ValueInfo {
        shape: None,
        ..ValueInfo::new(name, DType::Float32, [])
    };
    model.graph.outputs = names.iter().map(output).collect();
    model
}

/// Returns `count` seeded labels below `classes`.
fn random_labels(count: usize, classes: usize) -> Tensor {
    let mut below = random(7);
    Tensor::vector(
        &(0..count)
            .map(|_| below(classes) as i64)
            .collect::<Vec<_>>(),
    )
}

/// Runs a model, and returns all of its outputs.
fn outputs(model: &Model, inputs: &Batch) -> Batch {
    qat::Model::load(&bytes(model), &device())
        .unwrap()
        .run(inputs)
        .unwrap()
}

/// Fine-tunes a model briefly, asserts that it improves, and returns the written model.
fn finetuned(model: &Model, data: Batch, change: impl FnOnce(&mut FinetuneOptions)) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.onnx");
    let mut options = FinetuneOptions::default();
    options.train.steps = Some(150);
    options.train.learning_rate = Some(1e-2);
    change(&mut options);
    let outcome = qat::finetune(
        &bytes(model),
        &Dataset::from(data),
        &out,
        &device(),
        &options,
        |_| {},
    )
    .unwrap();
    assert!(outcome.improved);
    qat_onnx::read(&out).unwrap()
}

/// Returns the gradient of a bias that gives the logits -9, 0.5, 9 and 9. They pass through a
/// quantizer whose range is -1 to 1.55, and then through `tail`.
fn gradient_of_clamped_logits(tail: Vec<Node>, label: i64) -> Vec<f32> {
    let constants = [
        ("w", Tensor::zeros(DType::Float32, &[2, 4])),
        ("b", Tensor::from_f32(&[4], vec![-9.0, 0.5, 9.0, 9.0])),
        ("scale", Tensor::scalar(0.01)),
        ("zero", integers(DType::UInt8, &[], &[100])),
        ("sizes", Tensor::vector(&[-1, 4])),
    ];
    let head = [
        "h = Gemm x w b",
        "q = QuantizeLinear h scale zero",
        "d = DequantizeLinear q scale zero",
    ]
    .map(node);
    let mut opened = Opened::new(
        &bytes(&model(&[2], &constants, [&head[..], &tail].concat())),
        &Default::default(),
    );
    opened
        .module
        .train_step(&batch(&[
            ("x", uniform(&[1, 2], 1.0, 1)),
            ("labels", Tensor::vector(&[label])),
        ]))
        .unwrap();
    opened.gradient("b")
}

#[test]
fn a_clamped_logit_takes_the_gradient_that_leads_back_to_the_range() {
    let exponentials = [-1.0_f32, 0.5, 1.55, 1.55].map(f32::exp);
    let [_, second, third, fourth] = exponentials.map(|own| own / exponentials.iter().sum::<f32>());
    let cast = node("y = Cast d").with("to", DType::Float32.to_onnx());
    let transposed = ["t = Transpose d", "y = Transpose t"].map(node).to_vec();
    for tail in [
        vec![],
        vec![node("y = Reshape d sizes")],
        vec![cast],
        transposed,
        vec![node("y = Softmax d")],
    ] {
        let what = format!("{tail:?}");
        let lost_class = gradient_of_clamped_logits(tail.clone(), 0);
        assert_close(
            &what,
            &lost_class,
            &[-second - third - fourth, second, third, fourth],
            1e-5,
            0.0,
        );
        // Here descent would push the first and the third further out.
        assert_close(
            &what,
            &gradient_of_clamped_logits(tail, 2),
            &[0.0, second, 0.0, fourth],
            1e-5,
            0.0,
        );
    }
}

#[test]
fn an_inner_quantizer_passes_nothing_to_clamped_values() {
    let gradient = gradient_of_clamped_logits(vec![node("y = Tanh d")], 0);
    assert!(
        gradient[1] > 0.0 && [gradient[0], gradient[2], gradient[3]] == [0.0; 3],
        "{gradient:?}"
    );
}

#[test]
fn the_weights_before_a_final_selection_train() {
    let constants = [
        ("w", uniform(&[4, 3], 1.0, 1)),
        ("k", Tensor::vector(&[1])),
        ("half", Tensor::scalar(0.5)),
    ];
    for (selection, dtype, loss_on) in [
        (
            node("y = ArgMax scores").with("axis", 1),
            DType::Int64,
            vec![],
        ),
        (node("best y = TopK scores k"), DType::Int64, vec![]),
        (
            node("y = Greater scores half"),
            DType::Bool,
            vec!["scores".to_owned()],
        ),
    ] {
        let mut model = with_outputs(
            model(&[4], &constants, [node("scores = MatMul x w"), selection]),
            &["y"],
        );
        model.graph.outputs[0].dtype = Some(dtype);
        let opened = Opened::new(
            &bytes(&model),
            &options(|options| options.loss.on = loss_on),
        );
        assert_eq!(opened.module.trainable_names(), ["w"]);
    }
}

#[test]
fn a_models_own_loss_is_neither_quantized_nor_trained() {
    let constants = [
        ("w", uniform(&[8, 4], 0.5, 1)),
        (
            "importance",
            Tensor::from_f32(&[4], vec![0.7, 1.3, 2.1, 0.4]),
        ),
    ];
    let lines = [
        "h = MatMul x w",
        "box = Sigmoid h",
        "error = Sub box truth",
        "squares = Mul error error",
        "terms = Mul squares importance",
    ];
    let nodes = [
        &lines.map(node)[..],
        &[node("loss = ReduceMean terms").with("keepdims", 0)],
    ]
    .concat();
    let float = with_outputs(
        with_inputs(
            model(&[8], &constants, nodes),
            [rows("x", 8), rows("truth", 4)],
        ),
        &["box", "loss"],
    );
    let data = batch(&[
        ("x", uniform(&[64, 8], 1.0, 2)),
        ("truth", uniform(&[64, 4], 1.0, 3)),
    ]);
    let trained = finetuned(&float, data.clone(), |options| {
        options.quantize.target = qat::Target::Qnn;
        options.generate.loss.on = vec!["loss".into()];
    });

    assert_eq!(trained.graph.constant("importance"), Some(&constants[1].1));
    let results = outputs(&trained, &data);
    let truth = data.get("truth").unwrap().to_f32();
    let importance = constants[1].1.to_f32();
    let errors = results
        .get("box")
        .unwrap()
        .to_f32()
        .into_iter()
        .zip(truth)
        .map(|(own, truth)| own - truth);
    let real: f32 = errors
        .zip(importance.iter().cycle())
        .map(|(error, weight)| error * error * weight)
        .sum();
    assert_close(
        "the loss",
        &results.get("loss").unwrap().to_f32(),
        &[real / 256.0],
        1e-5,
        0.0,
    );
}

#[test]
fn sinusoidal_positions_stay_and_learned_ones_train() {
    let wave = |at: usize| {
        let angle = (at / 8) as f32 / 100_f32.powf((at % 8 / 2) as f32 / 4.0);
        if at.is_multiple_of(2) {
            angle.sin()
        } else {
            angle.cos()
        }
    };
    let constants = [
        ("w", uniform(&[8, 8], 0.5, 1)),
        (
            "fixed",
            Tensor::from_f32(&[1, 6, 8], (0..48).map(wave).collect()),
        ),
        ("learned", uniform(&[1, 6, 8], 1.0, 2)),
        ("head", uniform(&[8, 3], 0.5, 3)),
    ];
    let nodes = [
        "h = MatMul x w",
        "a = Add h fixed",
        "b = Add a learned",
        "y = MatMul b head",
    ]
    .map(node);
    let opened = Opened::new(
        &bytes(&model(&[6, 8], &constants, nodes)),
        &Default::default(),
    );
    assert_eq!(opened.module.trainable_names(), ["w", "learned", "head"]);
}

#[test]
fn an_output_without_labels_is_held_with_or_without_the_float_model() {
    let constants = [
        ("w", uniform(&[8, 24], 0.6, 1)),
        ("wa", uniform(&[24, 3], 0.5, 2)),
        ("wb", uniform(&[24, 5], 0.5, 3)),
    ];
    let nodes = [
        "h = MatMul x w",
        "r = Relu h",
        "a = MatMul r wa",
        "b = MatMul r wb",
    ]
    .map(node);
    let float = with_outputs(model(&[8], &constants, nodes), &["a", "b"]);
    let x = uniform(&[600, 8], 1.0, 4);
    let labels: Vec<i64> = x
        .to_f32()
        .chunks(8)
        .map(|row| i64::from(row[0] > 0.0) + i64::from(row[1] > 0.0))
        .collect();
    let data = batch(&[("x", x), ("labels", Tensor::vector(&labels))]);
    let quantized = crate::float_models::quantized(&float, &data, |_| {});

    let second = |model: &Model| outputs(model, &data).get("b").unwrap().to_f32();
    for start in [&float, &quantized] {
        assert_close(
            "held",
            &second(&finetuned(start, data.clone(), |_| {})),
            &second(&float),
            0.2,
            0.0,
        );
    }
    let let_go = finetuned(&float, data.clone(), |options| {
        options.choose_loss = false;
        options.generate.loss.distill = vec![("b".into(), qat::Distill::None)];
    });
    let drift: Vec<f32> = second(&let_go)
        .iter()
        .zip(second(&float))
        .map(|(own, float)| own - float)
        .collect();
    assert!(crate::support::norm(&drift) > 0.4 * crate::support::norm(&second(&float)));
}

/// How a model stores its weight.
#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Floats,
    Integers,
}

/// Returns how many zeros a weight with these levels has, and how many of those are still zero
/// after training.
fn zeros_after_training(levels: &[i64], storage: Storage, options: &GenerateOptions) -> [usize; 2] {
    let mut constants = vec![("scale", Tensor::scalar(0.01))];
    let nodes = if storage == Storage::Integers {
        constants.push(("w", integers(DType::Int8, &[64, 4], levels)));
        vec![node("d = DequantizeLinear w scale"), node("y = MatMul x d")]
    } else {
        constants.push((
            "w",
            Tensor::from_f32(
                &[64, 4],
                levels.iter().map(|&level| level as f32 / 97.0).collect(),
            ),
        ));
        vec![node("y = MatMul x w")]
    };
    let source = bytes(&model(&[64], &constants, nodes));
    let mut opened = Opened::new(&source, options);
    opened.train(
        &batch(&[
            ("x", uniform(&[32, 64], 1.0, 1)),
            ("labels", random_labels(32, 4)),
        ]),
        10,
        1e-2,
    );
    let trained = opened
        .export()
        .graph
        .constant("w")
        .unwrap()
        .to_f32()
        .into_owned();
    let were_zero = || {
        levels
            .iter()
            .zip(&trained)
            .filter(|(level, _)| **level == 0)
    };
    [
        were_zero().count(),
        were_zero().filter(|(_, value)| **value == 0.0).count(),
    ]
}

#[test]
fn pruned_zeros_stay_and_rounded_ones_train() {
    let mut below = random(3);
    let mut bell = |reach: usize| {
        (0..3)
            .map(|_| below(2 * reach + 1) as i64 - reach as i64)
            .sum::<i64>()
    };
    let fine: Vec<i64> = (0..256).map(|_| bell(30)).collect();
    let coarse: Vec<i64> = (0..256).map(|_| bell(1)).collect();
    let by_magnitude: Vec<i64> = fine
        .iter()
        .map(|&level| if level.abs() < 15 { 0 } else { level })
        .collect();
    let two_in_four: Vec<i64> = (0..256)
        .map(|at| if at / 4 % 4 < 2 { 0 } else { coarse[at] })
        .collect();
    let default = GenerateOptions::default();
    let train_zeros = options(|options| options.train_zeros = true);
    for storage in [Storage::Floats, Storage::Integers] {
        for pruned in [&by_magnitude, &two_in_four] {
            let [before, after] = zeros_after_training(pruned, storage, &default);
            assert!(before > 64 && after == before);
            assert!(zeros_after_training(pruned, storage, &train_zeros)[1] < before / 2);
        }
    }
    let [before, after] = zeros_after_training(&coarse, Storage::Integers, &default);
    assert!(before > 50 && after < before / 2);
}

#[test]
fn an_empty_tensor_gives_no_nan() {
    let constants = [
        ("w", uniform(&[4, 4], 1.0, 1)),
        ("scale", Tensor::scalar(0.1)),
        ("end", Tensor::vector(&[4])),
        ("axis", Tensor::vector(&[1])),
    ];
    let nodes = [
        node("h = MatMul x w"),
        node("none = Slice h end end axis"),
        node("q = QuantizeLinear none scale"),
        node("empty = DequantizeLinear q scale"),
        node("y = Concat h empty").with("axis", 1),
    ];
    let source = bytes(&with_outputs(
        model(&[4], &constants, nodes),
        &["y", "empty"],
    ));
    let folder = tempfile::tempdir().unwrap();
    let teacher = folder.path().join("teacher.onnx");
    std::fs::write(&teacher, &source).unwrap();
    for kind in [Loss::CrossEntropy, Loss::Distill] {
        let options = options(|options| {
            options.learn_scales = true;
            options.loss.kind = kind;
            options.float_model = Some(teacher.clone());
        });
        let mut opened = Opened::new(&source, &options);
        opened.train(
            &batch(&[
                ("x", uniform(&[5, 4], 1.0, 2)),
                ("labels", random_labels(5, 4)),
            ]),
            2,
            1e-2,
        );
        assert_eq!(opened.gradient("scale"), [0.0]);
        assert!(
            opened
                .parameter("w")
                .iter()
                .all(|weight| weight.is_finite())
        );
    }
}
