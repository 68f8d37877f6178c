//! Tests of models with a fixed batch size, and of models with functions and branches.

use qat_graph::{Extent, Function, Graph, Model, Tensor};

use crate::support::{Opened, assert_close, batch, bytes, model, node, noise, run};

/// Runs one step on five samples. Returns the artifacts, and in one list the loss, the gradient of
/// `w`, and the outputs of the eval graph and of the model.
fn step(source: &Model) -> (Opened, Vec<f32>) {
    let samples = batch(&[
        ("x", noise(&[5, 2, 3])),
        ("labels", Tensor::vector(&[0, 3, -100, 1, 2])),
    ]);
    let mut opened = Opened::new(&bytes(source), &Default::default());
    let loss = opened.module.train_step(&samples).unwrap().loss;
    let results = [
        vec![loss],
        opened.gradient("w"),
        opened.output(&samples),
        run(source, &samples),
    ]
    .concat();
    (opened, results)
}

/// Builds a classifier whose nodes `middle` turn `x` into `flat`, of shape `[batch, 6]`.
fn classifier(middle: &[qat_graph::Node], batch_size: Option<usize>) -> Model {
    let constants = [
        ("w", noise(&[6, 4])),
        ("row", Tensor::vector(&[batch_size.unwrap_or(1) as i64, -1])),
    ];
    let mut source = model(
        &[2, 3],
        &constants,
        [middle, &[node("y = MatMul flat w")]].concat(),
    );
    source.graph.inputs[0].shape.as_mut().unwrap()[0] = Extent::from(batch_size);
    source
}

#[test]
fn a_baked_batch_size_trains_at_another_and_exports_as_it_was() {
    let (_, expected) = step(&classifier(&[node("flat = Flatten x")], None));
    for batch_size in [Some(1), Some(2), None] {
        let source = classifier(&[node("flat = Reshape x row")], batch_size);
        let (opened, results) = step(&source);
        assert_close("the step", &results, &expected, 1e-6, 0.0);
        assert_eq!(
            (opened.summary.inputs[0].shape[0], opened.export()),
            (None, qat_onnx::from_bytes(&bytes(&source)).unwrap())
        );
    }
}

#[test]
fn a_model_that_needs_batch_1_runs_sample_by_sample() {
    let centred = |mean: &str, keep: i64| {
        [
            node(mean).with("keepdims", keep),
            node("c = Sub x m"),
            node("flat = Flatten c"),
        ]
    };
    let mut per_sample = classifier(&centred("m = ReduceMean x axes", 1), None);
    per_sample
        .graph
        .set_constant("axes", Tensor::vector(&[1, 2]));
    let (opened, results) = step(&classifier(&centred("m = ReduceMean x", 0), Some(1)));
    assert!(
        opened
            .summary
            .notices
            .iter()
            .any(|notice| notice.contains("one sample at a time"))
    );
    assert_close("the step", &results, &step(&per_sample).1, 1e-5, 0.0);
}

#[test]
fn weights_train_through_functions_and_inside_branches_and_export_in_place() {
    let branch = |constants, text| Graph {
        inputs: Vec::new(),
        ..model(&[], constants, [node(text)]).graph
    };
    let choice = node("flat = If is_wide")
        .with(
            "then_branch",
            branch(&[("gain", noise(&[6]))], "scaled = Mul rows gain"),
        )
        .with("else_branch", branch(&[], "negated = Neg rows"));
    let middle = [
        node("rows = my.Rows x"),
        node("width = Shape rows").with("start", 1),
        node("is_wide = Greater width two"),
        choice,
    ];
    let mut source = classifier(&middle, None);
    source.graph.set_constant("two", Tensor::vector(&[2]));
    let inputs = vec!["a".into()];
    let outputs = vec!["b".into()];
    let nodes = vec![node("b = Flatten a")];
    source.functions = vec![Function {
        name: "Rows".into(),
        domain: "my".into(),
        inputs,
        outputs,
        nodes,
        ..Default::default()
    }];

    let mut opened = Opened::new(&bytes(&source), &Default::default());
    let samples = batch(&[
        ("x", noise(&[2, 2, 3])),
        ("labels", Tensor::vector(&[0, 3])),
    ]);
    opened.train(&samples, 5, 0.05);
    let exported = opened.export();
    assert_ne!(opened.parameter("gain"), noise(&[6]).into_f32());
    assert_eq!(
        (run(&exported, &samples), exported.functions.len()),
        (opened.output(&samples), 1)
    );
    assert!(exported.graph.nodes.iter().any(|node| node.is("If")));
}

#[test]
fn plans_for_varying_lengths_are_reused_and_bounded() {
    let mut graph = model(&[1], &[], [node("y = Relu x")]).graph;
    graph.inputs[0].shape = Some(vec![Extent::Unknown]);
    let mut session =
        qat_runtime::Session::new(graph, &qat_runtime::Device::cpu(Some(1)).unwrap()).unwrap();
    let mut held_after = |lengths: &mut dyn Iterator<Item = usize>| {
        for length in lengths {
            session.run(vec![noise(&[length]).into()]).unwrap();
        }
        session.plans_held()
    };
    assert_eq!(held_after(&mut [3, 5, 3, 5].into_iter()), 2);
    assert_eq!(held_after(&mut (1..200)), 32);
}
