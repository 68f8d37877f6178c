//! The loss and the optimizers.

use qat_graph::{DType, Tensor};

use crate::harness::{Case, case, floats, integers};

fn cross_entropy(logits: &[usize], axis: i64, shape: &[usize], labels: &[i64]) -> Case {
    case("qat.CrossEntropy")
        .x(logits)
        .input(integers(DType::Int64, shape, labels))
        .with("axis", axis)
}

#[test]
fn cross_entropy_on_any_axis_with_ignored_labels() {
    cross_entropy(&[3, 5], 1, &[3], &[4, 0, 2]).check();
    cross_entropy(&[2, 3, 2], 1, &[2, 2], &[2, -100, 0, 1]).check();
    assert_eq!(
        cross_entropy(&[2, 2, 3], 2, &[2, 2], &[2, -100, 0, 1]).values()[1],
        0.0
    );
    for label in [5, -1] {
        let error = cross_entropy(&[1, 5], 1, &[1], &[label]).error();
        assert!(
            error.contains(&format!(
                "the label {label} is out of range: the model has 5 classes"
            )),
            "{error}"
        );
    }
}

#[test]
fn onnx_losses() {
    for kind in ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"] {
        let loss = case(kind)
            .x(&[2, 3, 2])
            .input(integers(DType::Int64, &[2, 2], &[2, 1, 0, 1]));
        loss.check();
        for reduction in ["none", "sum", "mean"] {
            loss.clone()
                .constant(floats(&[3], &[0.5, 1.0, 2.0]))
                .with("ignore_index", 0)
                .with("reduction", reduction)
                .check();
        }
    }
}

/// The third update of the weights 1 and -2, at a rate of 0.1, with gradients that clipping halves
/// to 0.5 and -1.
fn update(kind: &str, state: &[[f32; 2]]) -> Case {
    let scalars = case(kind)
        .input(Tensor::scalar(0.1))
        .input(Tensor::from_i64(&[], vec![3]))
        .input(Tensor::scalar(0.5));
    let vectors = [[1.0, -2.0], [1.0, -2.0]].iter().chain(state);
    vectors
        .fold(scalars, |case, values| case.input(floats(&[2], values)))
        .outputs(1 + state.len())
}

/// The expected values are those of `torch.optim`.
#[test]
fn updates_follow_pytorch() {
    let cases = [
        (
            update("qat.AdamW", &[[0.2, 0.1], [0.01, 0.04]]).with("weight_decay", 0.01),
            [0.9530853, -1.9970019],
        ),
        (
            update("qat.SGD", &[[0.2, 0.1]])
                .with("momentum", 0.9)
                .with("weight_decay", 0.1),
            [0.922, -1.8889999],
        ),
    ];
    for (case, expected) in cases {
        let values = case.values();
        assert!(
            values
                .iter()
                .zip(expected)
                .all(|(value, expected)| (value - expected).abs() < 1e-6),
            "{values:?}"
        );
    }
    assert_eq!(
        update("qat.SGD", &[]).values(),
        [1.0 - 0.1 * 0.5, -2.0 + 0.1]
    );
}

#[test]
fn kl_divergence() {
    let divergence = |shape: &[usize]| case("qat.KlDivergence").x(shape).x(shape);
    divergence(&[2, 3, 7]).check();
    divergence(&[3, 300]).with("temperature", 2.0).check();
}

#[test]
fn ctc_loss() {
    let ctc = |frames: usize, shape: &[usize], labels: &[i64]| {
        let scores = case("qat.CtcLoss").within(&[shape[0], frames, 4], -3.0, -0.1);
        scores.input(integers(DType::Int64, shape, labels))
    };
    ctc(6, &[3, 3], &[1, 1, 2, 3, -100, -100, -100, -100, -100]).check();
    ctc(3, &[1, 3], &[0, 2, 1]).with("blank", 3).check();
    // Of the four paths over two frames, all but two blanks spell the one letter.
    let even = case("qat.CtcLoss").input(floats(&[1, 2, 2], &[0.5_f32.ln(); 4]));
    let loss = even.input(integers(DType::Int64, &[1, 1], &[1])).values()[0];
    assert!((loss + 0.75_f32.ln()).abs() < 1e-6, "{loss}");
    assert!(ctc(2, &[1, 2], &[1, 1]).error().contains("needs 3 frames"));
    assert!(
        ctc(4, &[1, 2], &[1, 0])
            .error()
            .contains("the label 0 is no letter")
    );
}
