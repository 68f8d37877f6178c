//! Elementwise arithmetic, activations, comparisons and casts.

use qat_graph::{DType, Tensor};

use crate::harness::{case, floats, integers};

#[test]
fn functions_of_one_number() {
    for kind in [
        "Neg",
        "Abs",
        "Exp",
        "Sin",
        "Cos",
        "Erf",
        "Relu",
        "Sigmoid",
        "Tanh",
        "Softplus",
        "LeakyRelu",
        "Identity",
    ] {
        case(kind).x(&[3, 5]).check();
    }
    for kind in ["Sqrt", "Log", "Reciprocal"] {
        case(kind).within(&[7], 0.5, 3.0).check();
    }
    for kind in ["HardSigmoid", "HardSwish"] {
        case(kind).within(&[21], -5.0, 5.0).check();
    }
    case("Clip")
        .x(&[9])
        .constant(Tensor::scalar(-1.0))
        .input(Tensor::scalar(1.0))
        .check();
    case("Dropout").x(&[4]).outputs(2).check();
    case("Cast").x(&[4]).with("to", 1).check();
    case("CastLike")
        .x(&[4])
        .constant(Tensor::scalar(0.0))
        .check();
}

#[test]
fn smooth_activations() {
    for kind in [
        "Gelu",
        "Elu",
        "Selu",
        "Celu",
        "Mish",
        "Softsign",
        "com.microsoft.Gelu",
        "com.microsoft.QuickGelu",
    ] {
        case(kind).within(&[3, 5], -5.0, 5.0).check();
    }
    for kind in [
        "Elu",
        "Selu",
        "Celu",
        "ThresholdedRelu",
        "com.microsoft.QuickGelu",
    ] {
        case(kind).x(&[9]).with("alpha", 0.6).check();
    }
    case("Swish").x(&[9]).with("alpha", 0.6).opset(24).check();
    case("Gelu")
        .within(&[15], -5.0, 5.0)
        .with("approximate", "tanh")
        .check();
    case("com.microsoft.FastGelu").x(&[2, 3]).check();
    for kind in ["com.microsoft.BiasGelu", "com.microsoft.FastGelu"] {
        case(kind).x(&[2, 2, 3]).x(&[3]).check();
    }
}

#[test]
fn large_inputs_keep_finite_slopes() {
    let far = |kind| case(kind).input(floats(&[2], &[-200.0, 200.0]));
    for case in [
        far("Elu"),
        far("Celu"),
        far("Mish"),
        far("Gelu"),
        far("Gelu").with("approximate", "tanh"),
    ] {
        let slopes = case.slopes(0);
        assert!(
            slopes[0].abs() < 1e-6 && (slopes[1] - 1.0).abs() < 1e-6,
            "{slopes:?}"
        );
    }
}

#[test]
fn infinities_by_sign() {
    let is_inf = case("IsInf").input(floats(
        &[4],
        &[f32::NEG_INFINITY, f32::MAX, f32::NAN, f32::INFINITY],
    ));
    assert_eq!(is_inf.values(), [1.0, 0.0, 0.0, 1.0]);
    assert_eq!(
        is_inf.with("detect_negative", 0).values(),
        [0.0, 0.0, 0.0, 1.0]
    );
}

#[test]
fn broadcasting_arithmetic() {
    let shapes: [(&[usize], &[usize]); 5] = [
        (&[2, 3], &[2, 3]),
        (&[2, 3, 4], &[4]),
        (&[3, 1], &[2, 1, 4]),
        (&[], &[5]),
        (&[2, 3, 2], &[3, 1]),
    ];
    for (a, b) in shapes {
        for kind in ["Add", "Sub", "Mul", "Max", "Min"] {
            case(kind).x(a).x(b).check();
        }
        case("Div").x(a).within(b, 0.5, 2.0).check();
        case("Pow").within(a, 0.5, 2.0).x(b).check();
    }
    for kind in ["Sum", "Mean", "Max"] {
        case(kind)
            .x(&[2, 3])
            .x(&[3])
            .within(&[2, 1], -1.0, 1.0)
            .check();
    }
    case("Pow").x(&[6]).constant(Tensor::scalar(3.0)).check();
    case("PRelu").x(&[2, 3, 2]).x(&[3, 1]).check();
    case("Mod")
        .x(&[5])
        .within(&[1], 0.5, 1.0)
        .with("fmod", 1)
        .check();
    case("Where")
        .input(integers(DType::Bool, &[3], &[1, 0, 1]))
        .x(&[2, 3])
        .x(&[])
        .check();
}

#[test]
fn kinks_follow_the_contract() {
    let at = |kind, values: &[f32]| case(kind).input(floats(&[values.len()], values));
    assert_eq!(at("Relu", &[0.0]).slopes(0), [0.0]);
    assert_eq!(at("Abs", &[0.0]).slopes(0), [0.0]);
    assert_eq!(
        at("LeakyRelu", &[0.0]).with("alpha", 0.25).slopes(0),
        [0.25]
    );
    assert_eq!(
        at("PRelu", &[0.0]).constant(floats(&[1], &[0.5])).slopes(0),
        [0.5]
    );
    assert_eq!(at("Elu", &[0.0]).with("alpha", 0.25).slopes(0), [0.25]);
    assert_eq!(at("ThresholdedRelu", &[1.0]).slopes(0), [0.0]);
    let relu6 = at("Clip", &[-0.1, 0.0, 6.0, 6.1])
        .constant(Tensor::scalar(0.0))
        .constant(Tensor::scalar(6.0));
    assert_eq!(relu6.slopes(0), [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(at("HardSwish", &[-3.0, 3.0]).slopes(0), [0.0, 1.0]);
    assert_eq!(
        at("Max", &[1.0]).input(floats(&[1], &[1.0])).slopes(1),
        [0.5]
    );
    assert_eq!(
        at("Pow", &[0.0]).constant(Tensor::scalar(0.0)).slopes(0),
        [0.0]
    );
}

#[test]
fn integers_truncate_wrap_and_refuse_division_by_zero() {
    let pair = |kind, dtype, a: &[i64], b: &[i64]| {
        case(kind)
            .input(integers(dtype, &[2], a))
            .input(integers(dtype, &[2], b))
    };
    assert_eq!(
        pair("Div", DType::Int64, &[-7, 7], &[2, 2]).values(),
        [-3.0, 3.0]
    );
    assert_eq!(
        pair("Mod", DType::Int32, &[-7, 7], &[3, -3]).values(),
        [2.0, -2.0]
    );
    assert_eq!(
        pair("Add", DType::UInt8, &[250, 1], &[10, 1]).values(),
        [4.0, 2.0]
    );
    assert_eq!(
        pair("LessOrEqual", DType::Int64, &[1, 2], &[1, 1]).values(),
        [1.0, 0.0]
    );
    assert_eq!(
        pair("Xor", DType::Bool, &[1, 1], &[1, 0]).values(),
        [0.0, 1.0]
    );
    assert!(
        pair("Div", DType::Int64, &[1, 1], &[1, 0])
            .error()
            .contains("undefined for 1 and 0")
    );
    assert_eq!(
        case("Round")
            .input(floats(&[3], &[0.5, 1.5, -2.5]))
            .values(),
        [0.0, 2.0, -2.0]
    );
}
