//! FakeQuant's gradient is an estimator, so it is held to its definition instead of to finite
//! differences.

use qat_graph::{DType, QuantSpec, QuantSpecExt, Tensor};

use crate::harness::{Case, case, floats};

/// A FakeQuant whose input and scale take gradients.
fn fake_quant(spec: QuantSpec, x: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Case {
    let inputs = case("qat.FakeQuant").input(x.clone()).input(scale.clone());
    let with_zero_point = inputs.constant(zero_point.cast(spec.dtype.widened()));
    spec.to_attributes()
        .into_iter()
        .fold(with_zero_point, |case, attribute| {
            case.with(&attribute.name, attribute.value)
        })
}

/// A tensor whose values rise from `start` by `step`.
fn ramp(shape: &[usize], start: f32, step: f32) -> Tensor {
    Tensor::from_f32(
        shape,
        (0..shape.iter().product())
            .map(|at: usize| start + step * at as f32)
            .collect(),
    )
}

#[test]
fn forward_is_the_reference_bit_for_bit() {
    let x = ramp(&[3, 5, 7], -26.0, 0.5);
    let granularities = [
        (None, 0, &[][..]),
        (Some(0), 0, &[3]),
        (Some(2), 0, &[7]),
        (Some(1), 2, &[3, 3, 7]),
    ];
    for dtype in [
        DType::Int4,
        DType::UInt8,
        DType::Int16,
        DType::Int32,
        DType::Float8E4M3FN,
        DType::Float8E5M2FNUZ,
    ] {
        for (axis, block_size, shape) in granularities {
            let spec = QuantSpec {
                axis,
                block_size,
                ..QuantSpec::per_tensor(dtype).unwrap()
            };
            let scale = ramp(shape, 0.1, 0.05);
            let zero_point = ramp(shape, if dtype.is_integer() { 3.0 } else { 0.0 }, 0.0);
            let expected =
                spec.dequantize(&spec.quantize(&x, &scale, &zero_point), &scale, &zero_point);
            assert_eq!(
                fake_quant(spec, &x, &scale, &zero_point).values(),
                *expected.to_f32(),
                "{spec:?}"
            );
        }
    }
}

#[test]
fn float8_ties_go_to_even_in_every_binade() {
    for dtype in [
        DType::Float8E4M3FN,
        DType::Float8E4M3FNUZ,
        DType::Float8E5M2,
        DType::Float8E5M2FNUZ,
    ] {
        let mut levels = Tensor::from_bytes(dtype, &[128], (0..128).collect::<Vec<u8>>())
            .unwrap()
            .into_f32();
        levels.retain(|level| level.is_finite());
        let midpoints: Vec<f32> = levels
            .windows(2)
            .map(|pair| (pair[0] + pair[1]) / 2.0)
            .collect();
        let even: Vec<f32> = (0..midpoints.len())
            .map(|code| levels[code + code % 2])
            .collect();
        let spec = QuantSpec::per_tensor(dtype).unwrap();
        let x = floats(&[midpoints.len()], &midpoints);
        assert_eq!(
            fake_quant(spec, &x, &Tensor::scalar(1.0), &Tensor::scalar(0.0)).values(),
            even,
            "{dtype}"
        );
    }
}

#[test]
fn gradients_are_straight_through_and_lsq() {
    // With a zero point of 1, the levels 0 to 4 reach from -1 to 3 scales. A value just outside
    // rounds into range.
    let spec = QuantSpec {
        max: 4.0,
        ..QuantSpec::per_tensor(DType::UInt8).unwrap()
    };
    let x = floats(&[4], &[-2.0, 0.125, 1.625, 2.0]);
    let quantizer = fake_quant(spec, &x, &Tensor::scalar(0.5), &Tensor::scalar(1.0));
    assert_eq!(quantizer.values(), [-0.5, 0.0, 1.5, 1.5]);
    assert_eq!(quantizer.slopes(0), [0.0, 1.0, 1.0, 0.0]);
    assert_eq!(
        quantizer.slopes(1),
        [(-1.0 - 0.25 - 0.25 + 3.0) / (4.0_f32 * 4.0).sqrt()]
    );
}

#[test]
fn nan_stays_nan() {
    let spec = QuantSpec::per_tensor(DType::Int8).unwrap();
    let x = floats(&[2], &[f32::NAN, f32::INFINITY]);
    let values = fake_quant(spec, &x, &Tensor::scalar(1.0), &Tensor::scalar(0.0)).values();
    assert!(values[0].is_nan() && values[1] == 127.0);
}
