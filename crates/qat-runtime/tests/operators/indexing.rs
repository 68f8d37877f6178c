use qat_graph::{DType, Tensor};

use crate::harness::{case, floats, integers};

fn indices(shape: &[usize], values: &[i64]) -> Tensor {
    integers(DType::Int64, shape, values)
}

#[test]
fn gathering_elements() {
    case("GatherElements").x(&[3, 4]).input(indices(&[2, 3], &[0, -1, 2, 0, 1, -3])).check();
    let narrow = integers(DType::Int32, &[2, 3, 1], &[3, 3, 0, -1, 1, 2]);
    case("GatherElements").x(&[2, 4, 2]).input(narrow).with("axis", -2).check();
    let error = case("GatherElements").x(&[2, 3]).input(indices(&[1, 1], &[3])).with("axis", 1).error();
    assert!(error.contains("the index 3 is out of range for an axis of size 3"), "{error}");
}

#[test]
fn gathering_by_tuples() {
    case("GatherND").x(&[3, 4]).input(indices(&[2], &[-1, 2])).check();
    case("GatherND").x(&[3, 4, 2]).input(indices(&[3, 1, 2], &[0, 1, -1, -4, 0, 1])).check();
    case("GatherND").x(&[2, 3, 2]).input(indices(&[2, 2, 1], &[2, 0, -1, 1])).with("batch_dims", 1).check();
    assert!(case("GatherND").x(&[3]).input(indices(&[2], &[0, 0])).error().contains("do not fit"));
}

#[test]
fn triangles() {
    case("Trilu").x(&[2, 3, 4]).check();
    case("Trilu").x(&[4, 3]).input(indices(&[], &[-1])).with("upper", 0).check();
    assert_eq!(case("Trilu").input(integers(DType::Bool, &[2, 2], &[1; 4])).values(), [1.0, 1.0, 0.0, 1.0]);
}

#[test]
fn one_hot() {
    let classes = case("OneHot").input(indices(&[3], &[1, -2, 2])).constant(indices(&[], &[2]));
    let classes = classes.constant(floats(&[2], &[0.5, 3.0]));
    assert_eq!(classes.values(), [0.5, 3.0, 3.0, 0.5, 0.5, 0.5]);
    assert_eq!(classes.with("axis", 0).values(), [0.5, 3.0, 0.5, 3.0, 0.5, 0.5]);
}

#[test]
fn running_sums() {
    let counts = indices(&[3], &[1, 2, 4]);
    for (reverse, exclusive, expected) in [(0, 0, [1, 3, 7]), (0, 1, [0, 1, 3]), (1, 0, [7, 6, 4]), (1, 1, [6, 4, 0])] {
        let sum = case("CumSum").with("reverse", reverse).with("exclusive", exclusive);
        sum.clone().x(&[2, 4, 3]).constant(indices(&[], &[-2])).check();
        for sum in [sum.clone().input(counts.clone()), sum.constant(counts.clone())] {
            assert_eq!(sum.constant(indices(&[], &[0])).values(), expected.map(|value| value as f32));
        }
    }
}
