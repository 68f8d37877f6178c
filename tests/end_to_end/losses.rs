//! Tests of the label losses: their values and gradients, where they find the logits, and how they
//! weight samples.

use qat::Loss;
use qat_graph::{Attribute, DType, Extent, Tensor, ValueInfo};

use crate::support::{Opened, assert_close, batch, bytes, integers, model, node, noise, options};

/// Returns the loss, followed by the gradient of a bias, for one sample whose output before `tail`
/// is `[1, -2]`.
fn loss_and_gradient(kind: Loss, tail: &str, expected: (&str, Tensor)) -> Vec<f32> {
    let constants = [
        ("w", Tensor::zeros(DType::Float32, &[1, 2])),
        ("b", Tensor::from_f32(&[2], vec![1.0, -2.0])),
    ];
    let source = model(&[1], &constants, [node("h = Gemm x w b"), node(tail)]);
    let mut opened = Opened::new(
        &bytes(&source),
        &options(|options| options.loss.kind = kind),
    );
    let loss = opened
        .module
        .train_step(&batch(&[("x", noise(&[1, 1])), expected]))
        .unwrap()
        .loss;
    [vec![loss], opened.gradient("b")].concat()
}

/// The expected values follow from each loss's definition in PyTorch.
#[test]
fn the_four_losses_and_their_gradients() {
    let target = ("target", Tensor::from_f32(&[1, 2], vec![0.0, 1.0]));
    let label = ("labels", Tensor::vector(&[1]));
    for (kind, tail, given, expected) in [
        (Loss::Mse, "y = Identity h", &target, [5.0, 1.0, -3.0]),
        (Loss::L1, "y = Identity h", &target, [2.0, 0.5, -0.5]),
        (
            Loss::BceWithLogits,
            "y = Identity h",
            &target,
            [1.720_095, 0.365_529, -0.440_399],
        ),
        (
            Loss::BceWithLogits,
            "y = Sigmoid h",
            &target,
            [1.720_095, 0.365_529, -0.440_399],
        ),
        (
            Loss::CrossEntropy,
            "y = Identity h",
            &label,
            [3.048_587, 0.952_574, -0.952_574],
        ),
        (
            Loss::CrossEntropy,
            "y = Softmax h",
            &label,
            [3.048_587, 0.952_574, -0.952_574],
        ),
    ] {
        assert_close(
            &format!("{kind:?} after {tail}"),
            &loss_and_gradient(kind, tail, given.clone()),
            &expected,
            1e-5,
            0.0,
        );
    }
}

/// Quantizers leave the parts of a spelled-out Softmax alone, or put a pair after each. These
/// scales round no logit.
#[test]
fn a_spelled_out_softmax_gives_its_logits_with_or_without_quantizers_in_it() {
    let quotient = [
        "top = ReduceMax h last",
        "shifted = Sub h top",
        "e = Exp shifted",
        "sum = ReduceSum e last",
    ];
    let from_jax = [
        "top = ReduceMax h last",
        "floor = Max one top",
        "tops = Expand floor column_sizes",
        "shifted = Sub h tops",
        "e = Exp shifted",
        "sum = ReduceSum e last",
        "row = Squeeze sum last",
        "column = Reshape row any_rows",
        "sums = Expand column column_sizes",
        "p = Div e sums",
    ];
    let endings: [(Vec<&str>, &[i64], &[f32]); 4] = [
        (
            from_jax.into(),
            &[2, -4],
            &[3.048_587, 0.952_574, -0.952_574],
        ),
        (
            [&quotient[..], &["p = Div e sum"]].concat(),
            &[2, -4],
            &[3.048_587, 0.952_574, -0.952_574],
        ),
        (
            [&quotient[..], &["r = Reciprocal sum", "p = Mul e r"]].concat(),
            &[2, -4],
            &[3.048_587, 0.952_574, -0.952_574],
        ),
        (
            vec!["yes = Sigmoid h", "no = Sub one yes", "p = Concat no yes"],
            &[-6],
            &[3.048_587, -0.952_574],
        ),
    ];
    for ((ending, levels, expected), is_rounded) in endings
        .iter()
        .flat_map(|case| [(case, false), (case, true)])
    {
        let mut nodes = vec![node("w = DequantizeLinear levels half")];
        for line in ["product = MatMul x w", "h = Add product b"]
            .iter()
            .chain(ending)
        {
            let mut part = node(line);
            if part.is("Concat") {
                part.attributes.push(Attribute::new("axis", 1));
            }
            let name = part.outputs[0].clone();
            if !is_rounded {
                nodes.push(part);
                continue;
            }
            part.outputs[0] = format!("{name}_float");
            nodes.push(part);
            nodes.push(node(&format!(
                "{name}_levels = QuantizeLinear {name}_float half zero"
            )));
            nodes.push(node(&format!(
                "{name} = DequantizeLinear {name}_levels half zero"
            )));
        }
        let constants = [
            ("levels", integers(DType::Int8, &[1, levels.len()], levels)),
            ("b", Tensor::zeros(DType::Float32, &[levels.len()])),
            ("half", Tensor::scalar(0.5)),
            ("zero", integers(DType::Int8, &[], &[0])),
            ("one", Tensor::scalar(1.0)),
            ("last", Tensor::vector(&[-1])),
            ("any_rows", Tensor::vector(&[-1, 1])),
            ("column_sizes", Tensor::vector(&[1, 1])),
        ];
        let mut opened = Opened::new(&bytes(&model(&[1], &constants, nodes)), &Default::default());
        let data = batch(&[
            ("x", Tensor::from_f32(&[1, 1], vec![1.0])),
            ("labels", Tensor::vector(&[1])),
        ]);
        let found = [
            vec![opened.module.train_step(&data).unwrap().loss],
            opened.gradient("b"),
        ]
        .concat();
        assert_close(
            &format!("{ending:?}, rounded: {is_rounded}"),
            &found,
            expected,
            1e-5,
            0.0,
        );
    }
}

#[test]
fn a_language_model_ignores_the_label_minus_100() {
    let mut source = model(
        &[1],
        &[("table", noise(&[5, 3])), ("head", noise(&[3, 5]))],
        ["h = Gather table x", "y = MatMul h head"].map(node),
    );
    source.graph.inputs = vec![ValueInfo::new(
        "x",
        DType::Int64,
        [Extent::Unknown, Extent::Unknown],
    )];
    let mut opened = Opened::new(&bytes(&source), &Default::default());
    let mut step = |tokens: &[i64], labels: &[i64]| {
        let row = |values: &[i64]| Tensor::vector(values).reshaped(&[1, values.len()]);
        opened.module.lazy_reset_grad();
        let output = opened
            .module
            .train_step(&batch(&[("x", row(tokens)), ("labels", row(labels))]))
            .unwrap();
        [
            vec![output.loss, output.loss_terms as f32],
            opened.gradient("table"),
        ]
        .concat()
    };
    assert_close(
        "with padding",
        &step(&[1, 4, 0, 0], &[4, 2, -100, -100]),
        &step(&[1, 4], &[4, 2]),
        1e-6,
        0.0,
    );
    assert_eq!(step(&[1], &[-100]), [0.0; 17]);
}

#[test]
fn two_outputs_have_their_own_labels_and_share_the_mean() {
    let nodes = [
        node("h = MatMul x w"),
        node("t = Transpose h").with("perm", vec![2, 0, 1]),
        node("start = Gather t zero"),
        node("end = Gather t one"),
    ];
    let constants = [
        ("w", noise(&[3, 2])),
        ("zero", Tensor::from_i64(&[], vec![0])),
        ("one", Tensor::from_i64(&[], vec![1])),
    ];
    let mut source = model(&[4, 3], &constants, nodes);
    source.graph.outputs.push(ValueInfo {
        name: "start".into(),
        ..source.graph.outputs[0].clone()
    });
    let error = qat::generate_artifacts(
        &bytes(&source),
        tempfile::tempdir().unwrap(),
        &Default::default(),
    )
    .unwrap_err();
    assert!(error.to_string().contains("`class_axis`"));

    let loss = |on: &[&str], labels: &[(&str, i64)]| {
        let settings = options(|options| {
            options.loss.on = on.iter().map(|name| name.to_string()).collect();
            options.loss.class_axis = Some(1);
        });
        let arrays: Vec<_> = labels
            .iter()
            .map(|&(name, label)| (name, Tensor::vector(&[label])))
            .chain([("x", noise(&[1, 4, 3]))])
            .collect();
        Opened::new(&bytes(&source), &settings)
            .module
            .train_step(&batch(&arrays))
            .unwrap()
            .loss
    };
    let mean = (loss(&["start"], &[("labels", 3)]) + loss(&["end"], &[("labels", 1)])) / 2.0;
    assert_close(
        "the loss",
        &[loss(
            &["start", "end"],
            &[("start_labels", 3), ("end_labels", 1)],
        )],
        &[mean],
        1e-6,
        0.0,
    );
}

#[test]
fn a_model_can_compute_its_own_loss() {
    let plain = model(&[4], &[("w", noise(&[4, 3]))], [node("y = MatMul x w")]);
    let mut own = model(
        &[4],
        &[("w", noise(&[4, 3]))],
        ["y = MatMul x w", "loss = SoftmaxCrossEntropyLoss y labels"].map(node),
    );
    own.graph
        .inputs
        .push(ValueInfo::new("labels", DType::Int64, [Extent::Unknown]));
    let step = |source, settings| {
        let mut opened = Opened::new(&bytes(source), &settings);
        let output = opened
            .module
            .train_step(&batch(&[
                ("x", noise(&[2, 4])),
                ("labels", Tensor::vector(&[2, 0])),
            ]))
            .unwrap();
        [
            vec![output.loss, output.loss_terms as f32],
            opened.gradient("w"),
        ]
        .concat()
    };
    assert_close(
        "the step",
        &step(
            &own,
            options(|options| options.loss.on = vec!["loss".into()]),
        ),
        &step(&plain, Default::default()),
        1e-6,
        0.0,
    );
}

#[test]
fn a_weight_counts_as_so_many_copies_of_a_sample() {
    let source = bytes(&model(
        &[2],
        &[("w", noise(&[2, 2]))],
        [node("y = MatMul x w")],
    ));
    let rows = |rows: &[usize], kind: Loss| {
        let of = |width: usize, values: Vec<f32>| {
            let taken = rows
                .iter()
                .flat_map(|row| values[row * width..][..width].to_vec())
                .collect();
            Tensor::from_f32(&[rows.len(), width], taken)
        };
        let answers = match kind {
            Loss::CrossEntropy => (
                "labels",
                Tensor::vector(&Vec::from_iter(rows.iter().map(|row| [0, 1, -100][*row]))),
            ),
            _ => ("target", of(2, vec![0.0, 0.0, 1.0, 1.0, 0.0, 0.0])),
        };
        batch(&[("x", of(2, noise(&[3, 2]).into_f32())), answers])
    };
    let step = |kind: Loss, classes: Option<Vec<f32>>, data: qat::Batch| {
        let classes = classes.map(qat::ClassWeights::Listed);
        let mut opened = Opened::new(
            &source,
            &options(|options| {
                options.loss.kind = kind;
                options.loss.class_weights = classes;
            }),
        );
        let losses = [
            opened.module.train_step(&data),
            opened.module.eval_step(&data),
        ]
        .map(|step| step.unwrap().loss);
        [losses.into(), opened.gradient("w")].concat()
    };
    for kind in [Loss::CrossEntropy, Loss::BceWithLogits, Loss::Mse, Loss::L1] {
        let copies = step(kind, None, rows(&[0, 1, 1, 1, 2], kind));
        let weighted = rows(&[0, 1, 2], kind)
            .with("sample_weight", &[3], &[2.0_f32, 6.0, 2.0])
            .unwrap();
        assert_close(
            &format!("{kind:?} by sample"),
            &step(kind, None, weighted),
            &copies,
            1e-5,
            0.0,
        );
        if matches!(kind, Loss::CrossEntropy | Loss::BceWithLogits) {
            let by_class = step(kind, Some(vec![1.0, 3.0]), rows(&[0, 1, 2], kind));
            assert_close(&format!("{kind:?} by class"), &by_class, &copies, 1e-5, 0.0);
        }
    }
}
