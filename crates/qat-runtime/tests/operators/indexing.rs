//! Operators that take or make indices, and running sums.

use qat_graph::{DType, Tensor};

use crate::harness::{Case, case, floats, integers};

fn indices(shape: &[usize], values: &[i64]) -> Tensor {
    integers(DType::Int64, shape, values)
}

#[test]
fn gathering_elements() {
    case("GatherElements")
        .x(&[3, 4])
        .input(indices(&[2, 3], &[0, -1, 2, 0, 1, -3]))
        .check();
    let narrow = integers(DType::Int32, &[2, 3, 1], &[3, 3, 0, -1, 1, 2]);
    case("GatherElements")
        .x(&[2, 4, 2])
        .input(narrow)
        .with("axis", -2)
        .check();
    let error = case("GatherElements")
        .x(&[2, 3])
        .input(indices(&[1, 1], &[3]))
        .with("axis", 1)
        .error();
    assert!(
        error.contains("the index 3 is out of range for an axis of size 3"),
        "{error}"
    );
}

#[test]
fn gathering_by_tuples() {
    case("GatherND")
        .x(&[3, 4])
        .input(indices(&[2], &[-1, 2]))
        .check();
    case("GatherND")
        .x(&[3, 4, 2])
        .input(indices(&[3, 1, 2], &[0, 1, -1, -4, 0, 1]))
        .check();
    case("GatherND")
        .x(&[2, 3, 2])
        .input(indices(&[2, 2, 1], &[2, 0, -1, 1]))
        .with("batch_dims", 1)
        .check();
    assert!(
        case("GatherND")
            .x(&[3])
            .input(indices(&[2], &[0, 0]))
            .error()
            .contains("do not fit")
    );
}

#[test]
fn triangles() {
    case("Trilu").x(&[2, 3, 4]).check();
    case("Trilu")
        .x(&[4, 3])
        .input(indices(&[], &[-1]))
        .with("upper", 0)
        .check();
    assert_eq!(
        case("Trilu")
            .input(integers(DType::Bool, &[2, 2], &[1; 4]))
            .values(),
        [1.0, 1.0, 0.0, 1.0]
    );
}

#[test]
fn one_hot() {
    let classes = case("OneHot")
        .input(indices(&[3], &[1, -2, 2]))
        .constant(indices(&[], &[2]));
    let classes = classes.constant(floats(&[2], &[0.5, 3.0]));
    assert_eq!(classes.values(), [0.5, 3.0, 3.0, 0.5, 0.5, 0.5]);
    assert_eq!(
        classes.with("axis", 0).values(),
        [0.5, 3.0, 0.5, 3.0, 0.5, 0.5]
    );
}

#[test]
fn running_sums() {
    let counts = indices(&[3], &[1, 2, 4]);
    for (reverse, exclusive, expected) in [
        (0, 0, [1, 3, 7]),
        (0, 1, [0, 1, 3]),
        (1, 0, [7, 6, 4]),
        (1, 1, [6, 4, 0]),
    ] {
        let sum = case("CumSum")
            .with("reverse", reverse)
            .with("exclusive", exclusive);
        sum.clone()
            .x(&[2, 4, 3])
            .constant(indices(&[], &[-2]))
            .check();
        for sum in [
            sum.clone().input(counts.clone()),
            sum.constant(counts.clone()),
        ] {
            assert_eq!(
                sum.constant(indices(&[], &[0])).values(),
                expected.map(|value| value as f32)
            );
        }
    }
}

#[test]
fn scattering() {
    case("ScatterND")
        .x(&[3, 4, 2])
        .input(indices(&[2, 2], &[0, 1, -1, -4]))
        .x(&[2, 2])
        .check();
    case("ScatterND")
        .x(&[3, 2])
        .input(indices(&[0, 1], &[]))
        .x(&[0, 2])
        .run();
    case("ScatterElements")
        .x(&[3, 4])
        .input(indices(&[2, 2], &[0, -1, 2, 1]))
        .x(&[2, 2])
        .with("axis", 1)
        .check();
    for reduction in ["add", "mul", "max", "min"] {
        let rows = case("ScatterND")
            .x(&[3, 2])
            .input(indices(&[3, 1], &[2, 0, -1]))
            .within(&[3, 2], -1.5, 1.7);
        rows.with("reduction", reduction).check();
        let elements = case("ScatterElements")
            .x(&[3, 2])
            .input(indices(&[2, 2], &[1, 0, 1, 2]))
            .x(&[2, 2]);
        elements.with("reduction", reduction).check();
    }
    let error = case("ScatterND")
        .x(&[2, 2])
        .input(indices(&[1, 2], &[0, 2]))
        .x(&[1])
        .error();
    assert!(
        error.contains("the index 2 is out of range for an axis of size 2"),
        "{error}"
    );
}

#[test]
fn scattering_constants_zeros_and_means() {
    let scatter = |x: Tensor, updates: Tensor, reduction: &str| {
        let case = case("ScatterElements")
            .input(x)
            .constant(indices(&[2], &[0, 0]))
            .input(updates);
        case.with("reduction", reduction)
    };
    let product = scatter(floats(&[2], &[2.0, 5.0]), floats(&[2], &[0.0, 3.0]), "mul");
    assert_eq!(
        [product.slopes(0), product.slopes(1)],
        [[0.0, 1.0], [6.0, 0.0]]
    );
    let folded = case("ScatterND")
        .ints(&[1, 2, 3])
        .constant(indices(&[1, 1], &[-1]))
        .ints(&[9]);
    assert_eq!(folded.values(), [1.0, 2.0, 9.0]);

    let mean = |case: Case| {
        case.constant(indices(&[2, 1], &[0, 0]))
            .with("reduction", "mean")
            .opset(29)
    };
    mean(case("ScatterND").x(&[2, 3])).x(&[2, 3]).check();
    assert_eq!(
        mean(case("ScatterND").input(indices(&[2], &[-1, 5])))
            .ints(&[-1, -2])
            .values(),
        [-2.0, 5.0]
    );
}

#[test]
fn top_elements() {
    case("TopK")
        .x(&[2, 5, 3])
        .ints(&[2])
        .with("axis", 1)
        .outputs(2)
        .check();
    case("TopK")
        .x(&[2, 4])
        .ints(&[4])
        .with("largest", 0)
        .outputs(2)
        .check();
    let tied = case("TopK")
        .input(floats(&[4], &[-1.0, 2.0, -1.0, 2.0]))
        .ints(&[3])
        .outputs(2);
    assert_eq!(*tied.run().outputs[1].to_i64(), [1, 3, 0]);
}
