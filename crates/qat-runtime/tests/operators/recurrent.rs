use qat_graph::{Attribute, AttributeValue, Builder, DType, Graph, Tensor, ValueInfo};
use qat_passes::expand::expand_composites;
use qat_runtime::{Device, Session};

use crate::harness::{Case, case, integers};

const KINDS: [(&str, usize); 3] = [("LSTM", 4), ("GRU", 3), ("RNN", 1)];
const DIRECTIONS: [(&str, usize); 3] = [("forward", 1), ("reverse", 1), ("bidirectional", 2)];
const HIDDEN: usize = 2;

/// A layer with X, W and R, and all of its outputs.
fn layer((kind, gates): (&str, usize), (direction, count): (&str, usize), x: &[usize]) -> Case {
    let weights = |case: Case, width| case.within(&[count, gates * HIDDEN, width], -0.9, 0.9);
    let case = weights(weights(case(kind).x(x), x[2]), HIDDEN);
    case.with("hidden_size", HIDDEN).with("direction", direction).outputs(if kind == "LSTM" { 3 } else { 2 })
}

/// A layer over 4 steps of 3 samples, with every input.
fn full(kind: (&str, usize), direction: (&str, usize), lengths: Option<[i64; 3]>) -> Case {
    let biased = layer(kind, direction, &[4, 3, 5]).within(&[direction.1, 2 * kind.1 * HIDDEN], -0.5, 0.5);
    let case = match lengths {
        Some(lengths) => biased.input(integers(DType::Int32, &[3], &lengths)),
        None => biased.skip(),
    };
    let state = [direction.1, 3, HIDDEN];
    let case = case.x(&state);
    if kind.0 == "LSTM" { case.x(&state).within(&[direction.1, 3 * HIDDEN], -0.5, 0.5) } else { case }
}

fn texts(names: &[&str]) -> AttributeValue {
    AttributeValue::Texts(names.iter().map(|&name| name.into()).collect())
}

#[test]
fn every_cell_in_every_direction() {
    for kind in KINDS {
        for direction in DIRECTIONS {
            layer(kind, direction, &[4, 3, 5]).check();
            full(kind, direction, None).check();
            full(kind, direction, Some([2, 4, 0])).check();
        }
        layer(kind, DIRECTIONS[2], &[1, 1, 1]).outputs(1).check();
    }
}

#[test]
fn options_of_the_cells() {
    for kind in KINDS {
        full(kind, DIRECTIONS[2], None).with("clip", 0.7).check();
    }
    full(KINDS[0], DIRECTIONS[2], None).with("input_forget", 1).check();
    full(KINDS[1], DIRECTIONS[2], Some([1, 3, 2])).with("linear_before_reset", 1).check();
}

#[test]
fn activations_use_up_alpha_and_beta_in_order() {
    let with = |kind, names: &[&str], alpha: &[f32], beta: &[f32]| {
        let case = full(kind, DIRECTIONS[2], None).with("activations", texts(names));
        case.with("activation_alpha", alpha.to_vec()).with("activation_beta", beta.to_vec())
    };
    let names = ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Elu", "Affine"];
    with(KINDS[0], &names, &[0.25, 1.2, 0.8, 0.6], &[0.4, 0.7, 0.1]).check();
    with(KINDS[1], &["Sigmoid", "LeakyRelu", "HardSigmoid", "Softplus"], &[0.3], &[0.45]).check();
    with(KINDS[2], &["ThresholdedRelu", "Relu"], &[0.4], &[0.0]).check();
}

/// Not a `Case`, because onnxruntime refuses this layout.
#[test]
fn batch_first_is_the_other_layout_transposed() {
    let b = Builder::default();
    let waves = |shape: [usize; 3]| {
        b.constant(Tensor::from_f32(&shape, (0..shape.iter().product()).map(|at| (at as f32).sin()).collect()))
    };
    let run = |x: &str, state: &str, layout: i32| {
        let attributes = [Attribute::new("direction", "bidirectional"), Attribute::new("layout", layout)];
        b.multi("GRU", &[x, &waves([2, 6, 5]), &waves([2, 6, 2]), "", "", state], &attributes, 2)
    };
    let (x, state, swapped) = (waves([4, 3, 5]), waves([2, 3, 2]), |x: &str| b.transpose(x, &[1, 0, 2]));
    let (plain, first) = (run(&x, &state, 0), run(&swapped(&x), &swapped(&state), 1));
    let outputs = [&first[0], &first[1], &b.transpose(&plain[0], &[2, 0, 1, 3]), &swapped(&plain[1])];
    let outputs = outputs.map(|name| ValueInfo::new(name, DType::Float32, [])).into();
    let graph = expand_composites(&Graph { nodes: b.take_nodes(), outputs, ..Graph::default() }).unwrap();
    let results = Session::new(graph, &Device::cpu(Some(1)).unwrap()).unwrap().run(Vec::new()).unwrap();
    let results: Vec<Tensor> = results.into_iter().map(|result| result.into_host().unwrap()).collect();
    assert_eq!(results[..2], results[2..]);
}

#[test]
fn bad_layers_are_refused() {
    let lstm = || layer(KINDS[0], DIRECTIONS[0], &[4, 3, 5]);
    assert!(lstm().with("hidden_size", 3).error().contains("'x1' has the wrong shape"));
    assert!(lstm().with("activations", texts(&["Tanh"])).error().contains("needs 3 activations"));
    assert!(lstm().with("activations", texts(&["Gelu"; 3])).error().contains("'Gelu' is unknown"));
    assert!(lstm().with("activations", texts(&["ScaledTanh"; 3])).error().contains("needs activation_alpha"));
    assert!(lstm().skip().skip().x(&[1, 1, HIDDEN]).error().contains("differ in batch size"));
    assert!(layer(KINDS[0], DIRECTIONS[0], &[0, 3, 5]).error().contains("the sequence is empty"));
    for length in [-1, 5] {
        let error = full(KINDS[1], DIRECTIONS[0], Some([1, length, 2])).error();
        assert!(error.contains(&format!("sequence_lens has {length}")), "{error}");
    }
}
