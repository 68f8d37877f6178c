//! The normalization layers.

use qat_graph::DType;

use crate::harness::{case, floats, integers};

#[test]
fn layer_normalization() {
    case("LayerNormalization")
        .x(&[2, 3, 5])
        .x(&[5])
        .x(&[5])
        .check();
    case("LayerNormalization")
        .x(&[2, 3, 4])
        .x(&[3, 4])
        .with("axis", 1)
        .with("epsilon", 0.1)
        .outputs(3)
        .check();
    case("LayerNormalization")
        .x(&[3, 4])
        .x(&[4])
        .x(&[3, 1])
        .with("axis", 0)
        .check();
    let error = case("LayerNormalization")
        .x(&[2, 1])
        .known_axes(&[1])
        .x(&[4])
        .error();
    assert!(error.contains("'x1' of shape [4] does not fit"), "{error}");
}

#[test]
fn root_mean_square_normalization() {
    case("RMSNormalization")
        .x(&[2, 3, 5])
        .x(&[5])
        .opset(23)
        .check();
    case("RMSNormalization")
        .x(&[2, 3, 4])
        .x(&[3, 4])
        .with("axis", -2)
        .with("epsilon", 0.1)
        .opset(23)
        .check();
    case("SimplifiedLayerNormalization")
        .x(&[2, 3, 5])
        .x(&[5])
        .outputs(2)
        .check();
}

#[test]
fn instance_and_group_normalization() {
    case("InstanceNormalization")
        .x(&[2, 3, 5])
        .x(&[3])
        .x(&[3])
        .check();
    case("InstanceNormalization")
        .x(&[2, 2, 3, 2])
        .x(&[2])
        .x(&[2])
        .with("epsilon", 0.1)
        .check();
    let grouped =
        |shape: &[usize], gains| case("GroupNormalization").x(shape).x(&[gains]).x(&[gains]);
    grouped(&[2, 6, 2, 2], 6).with("num_groups", 2).check();
    grouped(&[2, 6, 3], 3)
        .with("num_groups", 3)
        .opset(18)
        .check();
    assert!(
        grouped(&[2, 6, 3], 6)
            .known_axes(&[1])
            .with("num_groups", 4)
            .error()
            .contains("6 channels")
    );
    assert!(
        grouped(&[2, 6, 3], 6)
            .with("num_groups", 0)
            .error()
            .contains("num_groups")
    );
}

#[test]
fn unit_vectors() {
    case("LpNormalization").x(&[3, 4]).check();
    case("LpNormalization")
        .x(&[3, 2, 2])
        .with("p", 1)
        .with("axis", 0)
        .check();
    let zero = case("LpNormalization").input(floats(&[1, 2], &[0.0; 2]));
    assert_eq!(zero.values(), [0.0; 2]);
    assert!(zero.slopes(0).iter().all(|slope| slope.is_finite()));
}

#[test]
fn local_response() {
    case("LRN")
        .x(&[2, 5, 2, 3])
        .with("size", 3)
        .with("alpha", 0.5)
        .check();
    let even = case("LRN")
        .input(floats(&[1, 2, 1, 1], &[1.0, 1.0]))
        .with("size", 2)
        .with("alpha", 2.0)
        .with("beta", 1.0);
    assert_eq!(even.values(), [1.0 / 3.0, 0.5]);
}

#[test]
fn scaled_features() {
    let scaler = |offset: &[f32], scale: &[f32]| {
        case("ai.onnx.ml.Scaler")
            .with("offset", offset.to_vec())
            .with("scale", scale.to_vec())
    };
    let each = scaler(&[1.0, -2.0], &[0.5, 3.0]);
    each.clone().x(&[3, 2]).check();
    scaler(&[1.0], &[0.5]).x(&[2, 3, 2]).check();
    assert_eq!(
        each.clone()
            .input(integers(DType::Int64, &[1, 2], &[5, 1]))
            .values(),
        [2.0, 9.0]
    );
    assert!(
        each.x(&[3, 4])
            .known_axes(&[1])
            .error()
            .contains("'offset' has 2 numbers")
    );
}
