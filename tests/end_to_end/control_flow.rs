//! Tests of branches, loops, and sizes that depend on values.

use qat::Loss;
use qat_graph::{DType, Graph, Model, Node, Tensor, ValueInfo};

use crate::support::{Opened, Scratch, batch, bytes, model, node, options, run, uniform};

/// Builds a subgraph that returns the values named in `outputs`.
fn subgraph(inputs: Vec<ValueInfo>, nodes: &[&str], outputs: &[&str]) -> Graph {
    Graph {
        name: "inner".into(),
        inputs,
        nodes: nodes.iter().map(|text| node(text)).collect(),
        outputs: outputs
            .iter()
            .map(|name| ValueInfo::untyped(name))
            .collect(),
        ..Graph::default()
    }
}

fn total(text: &str) -> Node {
    node(text).with("keepdims", 0)
}

/// Multiplies by `w` until the sum of all elements is at least 10.
fn growing() -> Model {
    let inputs = vec![
        ValueInfo::fixed("i", DType::Int64, &[]),
        ValueInfo::fixed("going", DType::Bool, &[]),
        ValueInfo::new("state", DType::Float32, [None.into(), Some(2).into()]),
    ];
    let nodes = ["next = MatMul state w", "goes_on = Less sum ten"];
    let mut body = subgraph(inputs, &nodes, &["goes_on", "next"]);
    body.nodes.insert(1, total("sum = ReduceSum next"));
    let constants = [
        ("w", Tensor::from_f32(&[2, 2], vec![2.0, 0.0, 0.0, 3.0])),
        ("ten", Tensor::scalar(10.0)),
        ("yes", Tensor::from_integers(DType::Bool, &[], vec![1])),
    ];
    let repeat = node("y = Loop _ yes x").with("body", body);
    model(&[2], &constants, [repeat])
}

fn row(values: [f32; 2]) -> Tensor {
    Tensor::from_f32(&[1, 2], values.to_vec())
}

#[test]
fn a_loop_runs_until_its_condition_fails_and_its_gradient_sums_all_iterations() {
    let given = |x| batch(&[("x", row(x)), ("target", row([0.0; 2]))]);
    assert_eq!(run(&growing(), &given([1.0, 1.0])), [4.0, 9.0]);
    assert_eq!(run(&growing(), &given([1.0, 0.0])), [16.0, 0.0]);

    let mse = options(|options| options.loss.kind = Loss::Mse);
    let mut opened = Opened::new(&bytes(&growing()), &mse);
    opened.module.train_step(&given([1.0, 1.0])).unwrap();
    // y = x·w·w, so the gradient is xᵀ(y·wᵀ) + (x·w)ᵀy.
    assert_eq!(opened.gradient("w"), [16.0, 45.0, 20.0, 54.0]);
}

#[test]
fn only_the_branch_that_runs_takes_a_gradient() {
    let identity = || Tensor::from_f32(&[2, 2], vec![1.0, 0.0, 0.0, 1.0]);
    let constants = [
        ("a", identity()),
        ("b", identity()),
        ("zero", Tensor::scalar(0.0)),
    ];
    let nodes = [
        total("sum = ReduceSum x"),
        node("is_positive = Greater sum zero"),
        node("y = If is_positive")
            .with("then_branch", subgraph(vec![], &["p = MatMul x a"], &["p"]))
            .with("else_branch", subgraph(vec![], &["q = MatMul x b"], &["q"])),
    ];
    let mse = options(|options| options.loss.kind = Loss::Mse);
    let mut opened = Opened::new(&bytes(&model(&[2], &constants, nodes)), &mse);
    let negative = batch(&[("x", row([1.0, -2.0])), ("target", row([0.0; 2]))]);
    opened.module.train_step(&negative).unwrap();
    assert_eq!(opened.gradient("a"), [0.0; 4]);
    assert_eq!(opened.gradient("b"), [1.0, -2.0, -2.0, 4.0]);
}

/// Scores each of 12 places, and gives a second layer's results for those whose score is over
/// `threshold`.
fn selecting(threshold: f32) -> Model {
    let constants = [
        ("scorer", uniform(&[16, 1], 1.0, 1)),
        ("head", uniform(&[16, 6], 1.0, 2)),
        ("threshold", Tensor::scalar(threshold)),
        ("flat", Tensor::vector(&[-1])),
        ("rows", Tensor::vector(&[-1, 16])),
    ];
    let nodes = [
        node("scores = MatMul x scorer"),
        node("is_kept = Greater scores threshold"),
        node("mask = Reshape is_kept flat"),
        node("places = Reshape x rows"),
        node("kept = Compress places mask").with("axis", 0),
        node("y = MatMul kept head"),
    ];
    model(&[12, 16], &constants, nodes)
}

fn scratch_with(model: &Model) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m.onnx", bytes(model));
    let data = batch(&[("x", uniform(&[96, 12, 16], 1.0, 3))]);
    data.save_npz(scratch.path("d.npz")).unwrap();
    scratch
}

#[test]
fn a_model_is_compared_with_its_float_model_on_the_rows_that_it_selects() {
    let scratch = scratch_with(&selecting(0.0));
    let flags = "--weights int4 --steps 20 --json";
    let outcome = scratch.json(&format!(
        "qat finetune m.onnx --data d.npz --out o.onnx {flags}"
    ));
    let comparisons = outcome["trained"]["evaluation"]["outputs"].as_array();
    let comparisons = comparisons.unwrap();
    let names = Vec::from_iter(comparisons.iter().map(|own| &own["output"]));
    assert_eq!(names, ["y", "scores"]);
    for comparison in comparisons {
        // One row more or less would shift all others, for an error of about 1.4.
        let error = comparison["error"].as_f64().unwrap();
        assert!(error > 0.0 && error < 0.2, "{comparison}");
    }
}

#[test]
fn a_model_that_selects_nothing_still_trains_its_scores() {
    let scratch = scratch_with(&selecting(100.0));
    let outcome = scratch.json("qat finetune m.onnx --data d.npz --out o.onnx --steps 5 --json");
    let loss = outcome["trained"]["evaluation"]["loss"].as_f64().unwrap();
    assert!(loss > 0.0 && loss < 0.01, "{loss}");
}

#[test]
fn probabilities_that_leave_a_branch_or_a_mean_are_not_taken_for_logits() {
    let constants = [
        ("w", Tensor::from_f32(&[2, 2], vec![1.0, 0.0, 0.0, 1.0])),
        ("zero", Tensor::scalar(0.0)),
        ("places", Tensor::vector(&[1])),
    ];
    let x = Tensor::from_f32(&[1, 2, 2], vec![2.0, -1.0, 2.0, -1.0]);
    let softplus = |x: f32| x.exp().ln_1p();
    let cases = [
        ("Softmax", Loss::CrossEntropy, "labels", softplus(-3.0)),
        (
            "Sigmoid",
            Loss::BceWithLogits,
            "target",
            (softplus(-2.0) + softplus(-1.0)) / 2.0,
        ),
    ];
    for (operator, loss, name, expected) in cases {
        let branch = |result: &str| {
            let nodes = [
                format!("{result}0 = MatMul x w"),
                format!("{result} = {operator} {result}0"),
            ];
            subgraph(vec![], &[&nodes[0], &nodes[1]], &[result])
        };
        let nodes = [
            total("sum = ReduceSum x"),
            node("is_positive = Greater sum zero"),
            node("chances = If is_positive")
                .with("then_branch", branch("p"))
                .with("else_branch", branch("q")),
            total("y = ReduceMean chances places"),
        ];
        let model = bytes(&model(&[2, 2], &constants, nodes));
        let mut opened = Opened::new(&model, &options(|options| options.loss.kind = loss));
        let answer = match loss {
            Loss::CrossEntropy => Tensor::vector(&[0]),
            _ => row([1.0, 0.0]),
        };
        let given = batch(&[("x", x.clone()), (name, answer)]);
        let actual = opened.module.eval_step(&given).unwrap().loss;
        assert!((actual - expected).abs() < 1e-4, "{operator}: {actual}");
    }
}
