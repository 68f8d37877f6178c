use crate::harness::{case, floats};

#[test]
fn reductions() {
    for kind in ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"] {
        case(kind).x(&[2, 3]).check();
        case(kind).x(&[2, 3, 2]).ints(&[-1, 0]).with("keepdims", 0).check();
        case(kind).x(&[2, 3, 2]).ints(&[1]).check();
    }
    case("ReduceSum").x(&[2, 3]).with("noop_with_empty_axes", 1).check();
}

#[test]
fn ties_and_zeros() {
    let of = |kind, values: [f32; 3]| case(kind).input(floats(&[3], &values));
    assert_eq!(of("ReduceMax", [2.0, 1.0, 2.0]).slopes(0), [0.5, 0.0, 0.5]);
    assert_eq!(of("ReduceProd", [2.0, 0.0, 3.0]).slopes(0), [0.0, 6.0, 0.0]);
    assert_eq!(of("ArgMax", [2.0, 1.0, 2.0]).values(), [0.0]);
    assert_eq!(of("ArgMin", [1.0, 1.0, 2.0]).with("select_last_index", 1).values(), [1.0]);
}

#[test]
fn softmax() {
    for kind in ["Softmax", "LogSoftmax"] {
        case(kind).x(&[2, 5]).check();
        case(kind).x(&[2, 3, 4]).with("axis", 1).check();
    }
}
