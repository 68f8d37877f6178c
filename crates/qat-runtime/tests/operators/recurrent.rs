//! LSTM, GRU and RNN.

use qat_graph::{Attribute, AttributeValue, Builder, DType, Graph, Tensor, ValueInfo};
use qat_passes::expand::expand_composites;
use qat_runtime::{Device, Session};

use crate::harness::{Case, case, integers};

/// A recurrent operator, and the number of gates in its cell.
#[derive(Clone, Copy)]
struct Cell {
    kind: &'static str,
    gates: usize,
}

/// A value of the attribute `direction`, and the number of passes that it makes over the sequence.
#[derive(Clone, Copy)]
struct Direction {
    name: &'static str,
    passes: usize,
}

const LSTM: Cell = Cell {
    kind: "LSTM",
    gates: 4,
};
const GRU: Cell = Cell {
    kind: "GRU",
    gates: 3,
};
const RNN: Cell = Cell {
    kind: "RNN",
    gates: 1,
};
const CELLS: [Cell; 3] = [LSTM, GRU, RNN];
const FORWARD: Direction = Direction {
    name: "forward",
    passes: 1,
};
const REVERSE: Direction = Direction {
    name: "reverse",
    passes: 1,
};
const BIDIRECTIONAL: Direction = Direction {
    name: "bidirectional",
    passes: 2,
};
const HIDDEN: usize = 2;

/// A layer with X, W and R, and all of its outputs.
fn layer(Cell { kind, gates }: Cell, direction: Direction, x: &[usize]) -> Case {
    let weights =
        |case: Case, width| case.within(&[direction.passes, gates * HIDDEN, width], -0.9, 0.9);
    let case = weights(weights(case(kind).x(x), x[2]), HIDDEN);
    case.with("hidden_size", HIDDEN)
        .with("direction", direction.name)
        .outputs(if kind == "LSTM" { 3 } else { 2 })
}

/// A layer over 4 steps of 3 samples, with every input.
fn full(cell: Cell, direction: Direction, lengths: Option<[i64; 3]>) -> Case {
    let biased = layer(cell, direction, &[4, 3, 5]).within(
        &[direction.passes, 2 * cell.gates * HIDDEN],
        -0.5,
        0.5,
    );
    let case = match lengths {
        Some(lengths) => biased.input(integers(DType::Int32, &[3], &lengths)),
        None => biased.skip(),
    };
    let state = [direction.passes, 3, HIDDEN];
    let case = case.x(&state);
    if cell.kind == "LSTM" {
        case.x(&state)
            .within(&[direction.passes, 3 * HIDDEN], -0.5, 0.5)
    } else {
        case
    }
}

fn texts(names: &[&str]) -> AttributeValue {
    AttributeValue::Texts(names.iter().map(|&name| name.into()).collect())
}

#[test]
fn every_cell_in_every_direction() {
    for cell in CELLS {
        for direction in [FORWARD, REVERSE, BIDIRECTIONAL] {
            layer(cell, direction, &[4, 3, 5]).check();
            full(cell, direction, None).check();
            full(cell, direction, Some([2, 4, 0])).check();
        }
        layer(cell, BIDIRECTIONAL, &[1, 1, 1]).outputs(1).check();
    }
}

#[test]
fn options_of_the_cells() {
    for cell in CELLS {
        full(cell, BIDIRECTIONAL, None).with("clip", 0.7).check();
    }
    full(LSTM, BIDIRECTIONAL, None)
        .with("input_forget", 1)
        .check();
    full(GRU, BIDIRECTIONAL, Some([1, 3, 2]))
        .with("linear_before_reset", 1)
        .check();
}

#[test]
fn activations_use_up_alpha_and_beta_in_order() {
    let with = |cell, names: &[&str], alpha: &[f32], beta: &[f32]| {
        let case = full(cell, BIDIRECTIONAL, None).with("activations", texts(names));
        case.with("activation_alpha", alpha.to_vec())
            .with("activation_beta", beta.to_vec())
    };
    let names = [
        "HardSigmoid",
        "Softsign",
        "ScaledTanh",
        "Sigmoid",
        "Elu",
        "Affine",
    ];
    with(LSTM, &names, &[0.25, 1.2, 0.8, 0.6], &[0.4, 0.7, 0.1]).check();
    with(
        GRU,
        &["Sigmoid", "LeakyRelu", "HardSigmoid", "Softplus"],
        &[0.3],
        &[0.45],
    )
    .check();
    with(RNN, &["ThresholdedRelu", "Relu"], &[0.4], &[0.0]).check();
}

/// This is no `Case`, because onnxruntime refuses this layout.
#[test]
fn batch_first_is_the_other_layout_transposed() {
    let b = Builder::default();
    let waves = |shape: [usize; 3]| {
        b.constant(Tensor::from_f32(
            &shape,
            (0..shape.iter().product())
                .map(|at| (at as f32).sin())
                .collect(),
        ))
    };
    let run = |x: &str, state: &str, layout: i32| {
        let attributes = [
            Attribute::new("direction", "bidirectional"),
            Attribute::new("layout", layout),
        ];
        b.multi(
            "GRU",
            &[x, &waves([2, 6, 5]), &waves([2, 6, 2]), "", "", state],
            &attributes,
            2,
        )
    };
    let x = waves([4, 3, 5]);
    let state = waves([2, 3, 2]);
    let swapped = |x: &str| b.transpose(x, &[1, 0, 2]);
    let plain = run(&x, &state, 0);
    let first = run(&swapped(&x), &swapped(&state), 1);
    let outputs = [
        &first[0],
        &first[1],
        &b.transpose(&plain[0], &[2, 0, 1, 3]),
        &swapped(&plain[1]),
    ];
    let outputs = outputs
        .map(|name| ValueInfo::new(name, DType::Float32, []))
        .into();
    let graph = expand_composites(&Graph {
        nodes: b.take_nodes(),
        outputs,
        ..Graph::default()
    })
    .unwrap();
    let results = Session::new(graph, &Device::cpu(Some(1)).unwrap())
        .unwrap()
        .run(Vec::new())
        .unwrap();
    let results: Vec<Tensor> = results
        .into_iter()
        .map(|result| result.into_host().unwrap())
        .collect();
    assert_eq!(results[..2], results[2..]);
}

#[test]
fn bad_layers_are_refused() {
    let lstm = || layer(LSTM, FORWARD, &[4, 3, 5]);
    assert!(
        lstm()
            .with("hidden_size", 3)
            .error()
            .contains("'x1' has the wrong shape")
    );
    assert!(
        lstm()
            .with("activations", texts(&["Tanh"]))
            .error()
            .contains("needs 3 activations")
    );
    assert!(
        lstm()
            .with("activations", texts(&["Gelu"; 3]))
            .error()
            .contains("'Gelu' is unknown")
    );
    assert!(
        lstm()
            .with("activations", texts(&["ScaledTanh"; 3]))
            .error()
            .contains("needs activation_alpha")
    );
    assert!(
        lstm()
            .skip()
            .skip()
            .x(&[1, 1, HIDDEN])
            .error()
            .contains("differ in batch size")
    );
    assert!(
        layer(LSTM, FORWARD, &[0, 3, 5])
            .error()
            .contains("the sequence is empty")
    );
    for length in [-1, 5] {
        let error = full(GRU, FORWARD, Some([1, length, 2])).error();
        assert!(
            error.contains(&format!("sequence_lens has {length}")),
            "{error}"
        );
    }
}
