//! The rarer functions of numbers, matrices and sequences.

use qat_graph::{DType, Tensor};

use crate::harness::{case, floats, integers};

#[test]
fn trigonometry() {
    for kind in [
        "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh",
    ] {
        case(kind).within(&[3, 5], -0.9, 0.9).check();
    }
    case("Acosh").within(&[7], 1.2, 4.0).check();
    assert_eq!(
        case("Acos").input(floats(&[2], &[-1.0, 1.0])).slopes(0),
        [0.0; 2]
    );
}

#[test]
fn logarithm_and_exponential_near_one() {
    let x = [-0.9, -0.124, -1e-3, 1e-20, 0.124, 0.126, 3.0];
    for (kind, exact) in [
        ("Log1p", f32::ln_1p as fn(f32) -> f32),
        ("Expm1", f32::exp_m1),
    ] {
        let case = case(kind).opset(29).input(floats(&[7], &x));
        case.check();
        for (value, x) in case.values().into_iter().zip(x) {
            assert!((value / exact(x) - 1.0).abs() < 2e-6, "{kind} of {x}");
        }
    }
}

#[test]
fn determinants() {
    case("Det").x(&[2, 3, 3]).check();
    let singular = case("Det").input(floats(&[2, 2], &[1.0, 2.0, 2.0, 4.0]));
    assert_eq!(singular.slopes(0), [4.0, -2.0, -2.0, 1.0]);
    let matrix = floats(&[1, 3, 3], &[2.0, 0.5, -1.0, 0.3, -3.0, 0.2, 1.0, 0.7, 2.5]);
    case("com.microsoft.Inverse").input(matrix).check();
}

#[test]
fn norms() {
    let pool = case("LpPool")
        .x(&[2, 2, 5, 6])
        .with("kernel_shape", vec![2, 3]);
    pool.check();
    pool.with("p", 3)
        .with("strides", vec![2, 2])
        .with("pads", vec![1, 0, 0, 1])
        .with("ceil_mode", 1)
        .check();
    case("GlobalLpPool").x(&[2, 3, 4]).with("p", 1).check();
    case("MeanVarianceNormalization").x(&[2, 3, 2, 2]).check();
    for norm in ["MAX", "L1", "L2"] {
        case("ai.onnx.ml.Normalizer")
            .x(&[3, 4])
            .with("norm", norm)
            .check();
    }
}

#[test]
fn choices() {
    case("Shrink").x(&[9]).with("bias", 0.2).check();
    let tied = floats(&[2, 2], &[1.0, 3.0, 1.0, 4.0]);
    assert_eq!(
        case("Hardmax").input(tied).with("axis", 0).values(),
        [1.0, 0.0, 0.0, 1.0]
    );
    let imputer = case("ai.onnx.ml.Imputer")
        .input(floats(&[1, 2], &[1.0, f32::NAN]))
        .with("replaced_value_float", f32::NAN)
        .with("imputed_value_floats", vec![5.0, 6.0]);
    assert_eq!(imputer.values(), [1.0, 6.0]);
}

#[test]
fn stretches_of_an_axis() {
    case("ReverseSequence")
        .x(&[4, 3, 2])
        .input(Tensor::vector(&[4, 1, 3]))
        .check();
    case("CenterCropPad")
        .x(&[3, 6, 2])
        .ints(&[6, 3])
        .with("axes", vec![0, 1])
        .check();
    let write = case("TensorScatter")
        .opset(24)
        .x(&[2, 2, 4, 3])
        .x(&[2, 2, 2, 3]);
    write
        .input(Tensor::vector(&[3, 1]))
        .with("mode", "circular")
        .check();
}

#[test]
fn decoder_layers() {
    case("SwiGLU").opset(29).x(&[2, 3]).x(&[2, 3]).check();
    case("GeGLU").opset(29).x(&[2, 3]).x(&[2, 3]).check();
    let chosen = Tensor::from_i64(&[3, 2], vec![0, 3, 1, 1, 2, 0]);
    case("GroupedMatMul")
        .opset(29)
        .x(&[3, 2])
        .x(&[4, 2, 5])
        .input(chosen)
        .x(&[4, 5])
        .check();
    let conv = case("com.microsoft.CausalConvWithState")
        .x(&[2, 3, 5])
        .x(&[3, 1, 4])
        .outputs(2);
    conv.check();
    conv.x(&[3])
        .x(&[2, 3, 3])
        .with("activation", "silu")
        .check();
}

#[test]
fn bits() {
    let bytes = |values: &[i64]| integers(DType::UInt8, &[values.len()], values);
    let pair = |kind| case(kind).input(bytes(&[12, 255])).input(bytes(&[6]));
    assert_eq!(pair("BitwiseAnd").values(), [4.0, 6.0]);
    assert_eq!(pair("BitwiseXor").values(), [10.0, 249.0]);
    assert_eq!(
        pair("BitShift").with("direction", "LEFT").values(),
        [0.0, 192.0]
    );
    assert_eq!(case("BitwiseNot").input(bytes(&[12])).values(), [243.0]);
}
