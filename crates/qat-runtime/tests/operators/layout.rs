//! Operators that only move elements.

use qat_graph::{DType, Tensor};

use crate::harness::{case, floats, integers};

#[test]
fn reshaping() {
    case("Reshape").x(&[2, 3, 4]).ints(&[0, -1, 2]).check();
    case("Flatten").x(&[2, 3, 4]).with("axis", -1).check();
    case("Squeeze").x(&[2, 1, 4]).ints(&[-2]).check();
    case("Unsqueeze").x(&[2, 4]).ints(&[3, 0]).check();
    case("Transpose")
        .x(&[2, 3, 4])
        .with("perm", vec![1, 2, 0])
        .check();
    case("Expand").x(&[3, 1]).ints(&[2, 1, 4]).check();
    assert!(
        case("Reshape")
            .x(&[2, 3])
            .ints(&[1, 3])
            .error()
            .contains("cannot reshape [2, 3] to [1, 3]")
    );
}

#[test]
fn slicing_and_joining() {
    case("Slice").x(&[4, 5]).ints(&[1]).ints(&[3]).check();
    case("Slice")
        .x(&[4, 7])
        .ints(&[-1, 0])
        .ints(&[i64::MIN, 99])
        .ints(&[1, 0])
        .ints(&[-3, 2])
        .check();
    let backwards = case("Slice")
        .input(floats(&[5], &[0.0, 1.0, 2.0, 3.0, 4.0]))
        .ints(&[3])
        .ints(&[-9])
        .ints(&[0]);
    assert_eq!(backwards.ints(&[-2]).values(), [3.0, 1.0]);
    case("Concat")
        .x(&[2, 3])
        .x(&[2, 0])
        .x(&[2, 1])
        .with("axis", -1)
        .check();
    case("Split")
        .x(&[2, 7])
        .with("axis", 1)
        .with("num_outputs", 3)
        .outputs(3)
        .check();
    case("Split").x(&[5]).ints(&[2, 0, 3]).outputs(3).check();
}

#[test]
fn padding() {
    case("Pad")
        .x(&[2, 3])
        .ints(&[1, -1, 0, 2])
        .constant(Tensor::scalar(0.5))
        .check();
    for (mode, expected) in [
        ("reflect", [3, 2, 1, 2, 3, 2]),
        ("edge", [1, 1, 1, 2, 3, 3]),
        ("wrap", [2, 3, 1, 2, 3, 1]),
    ] {
        case("Pad")
            .x(&[2, 4])
            .ints(&[2, 3])
            .skip()
            .ints(&[-1])
            .with("mode", mode)
            .check();
        let padded = case("Pad")
            .input(floats(&[3], &[1.0, 2.0, 3.0]))
            .ints(&[2, 1])
            .with("mode", mode);
        assert_eq!(padded.values(), expected.map(|value| value as f32));
    }
}

#[test]
fn gathering() {
    let indices = |shape: &[usize], values: &[i64]| integers(DType::Int64, shape, values);
    case("Gather")
        .x(&[5, 3])
        .input(indices(&[2, 2], &[4, -1, 0, 2]))
        .check();
    case("Gather")
        .x(&[2, 4, 3])
        .constant(indices(&[], &[1]))
        .with("axis", 1)
        .check();
    let error = case("Gather").x(&[5, 3]).input(indices(&[1], &[5])).error();
    assert!(
        error.contains("the index 5 is out of range for an axis of size 5"),
        "{error}"
    );
}

#[test]
fn tiling() {
    case("Tile").x(&[2, 3, 2]).ints(&[2, 1, 3]).check();
    case("Tile").x(&[2]).ints(&[1]).check();
    assert!(
        case("Tile")
            .x(&[2, 3])
            .ints(&[2])
            .error()
            .contains("1 repeats for 2 axes")
    );
}

#[test]
fn moving_blocks() {
    for mode in ["DCR", "CRD"] {
        case("DepthToSpace")
            .x(&[2, 8, 2, 3])
            .with("blocksize", 2)
            .with("mode", mode)
            .check();
    }
    case("SpaceToDepth")
        .x(&[2, 2, 6, 3])
        .with("blocksize", 3)
        .check();
    assert!(
        case("DepthToSpace")
            .x(&[1, 6, 2, 2])
            .with("blocksize", 2)
            .error()
            .contains("cannot reshape")
    );
}
