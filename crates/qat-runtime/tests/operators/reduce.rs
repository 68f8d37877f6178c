//! Reductions and softmax.

use qat_graph::DType;

use crate::harness::{case, floats, integers};

#[test]
fn reductions() {
    for kind in [
        "ReduceSum",
        "ReduceMean",
        "ReduceMax",
        "ReduceMin",
        "ReduceProd",
    ] {
        case(kind).x(&[2, 3]).check();
        case(kind)
            .x(&[2, 3, 2])
            .ints(&[-1, 0])
            .with("keepdims", 0)
            .check();
        case(kind).x(&[2, 3, 2]).ints(&[1]).check();
    }
    case("ReduceSum")
        .x(&[2, 3])
        .with("noop_with_empty_axes", 1)
        .check();
}

#[test]
fn norms_and_logarithms() {
    for kind in [
        "ReduceL1",
        "ReduceL2",
        "ReduceSumSquare",
        "ReduceLogSum",
        "ReduceLogSumExp",
    ] {
        let of =
            |shape| case(kind).within(shape, if kind == "ReduceLogSum" { 0.5 } else { -2.0 }, 2.0);
        of(&[2, 3]).check();
        of(&[2, 3, 2]).ints(&[-1, 0]).with("keepdims", 0).check();
        of(&[2, 3, 2]).ints(&[1]).check();
    }
    assert_eq!(
        case("ReduceL2")
            .input(integers(DType::Int32, &[2], &[3, -4]))
            .values(),
        [5.0]
    );
    assert_eq!(
        case("ReduceLogSumExp")
            .input(floats(&[2], &[1000.0, f32::NEG_INFINITY]))
            .values(),
        [1000.0]
    );
}

#[test]
fn ties_and_zeros() {
    let of = |kind, values: [f32; 3]| case(kind).input(floats(&[3], &values));
    assert_eq!(of("ReduceMax", [2.0, 1.0, 2.0]).slopes(0), [0.5, 0.0, 0.5]);
    assert_eq!(of("ReduceProd", [2.0, 0.0, 3.0]).slopes(0), [0.0, 6.0, 0.0]);
    assert_eq!(of("ReduceL2", [0.0; 3]).slopes(0), [0.0; 3]);
    assert_eq!(of("ArgMax", [2.0, 1.0, 2.0]).values(), [0.0]);
    assert_eq!(
        of("ArgMin", [1.0, 1.0, 2.0])
            .with("select_last_index", 1)
            .values(),
        [1.0]
    );
}

#[test]
fn softmax() {
    for kind in ["Softmax", "LogSoftmax"] {
        case(kind).x(&[2, 5]).check();
        case(kind).x(&[2, 3, 4]).with("axis", 1).check();
    }
}
