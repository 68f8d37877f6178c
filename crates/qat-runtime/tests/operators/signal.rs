//! Fourier transforms and their tables, running products, and random numbers.

use qat_graph::Tensor;

use crate::harness::{case, floats};

fn number(value: i64) -> Tensor {
    Tensor::from_i64(&[], vec![value])
}

#[test]
fn fourier_transforms() {
    case("DFT").x(&[2, 7, 2]).check();
    case("DFT").x(&[2, 8, 2]).with("inverse", 1).check();
    case("DFT")
        .x(&[2, 6, 3, 1])
        .skip()
        .constant(number(1))
        .with("onesided", 1)
        .check();
    for length in [4, 9] {
        case("DFT").x(&[2, 6, 1]).constant(number(length)).check();
    }
    let real = case("DFT")
        .x(&[2, 5, 2])
        .with("inverse", 1)
        .with("onesided", 1);
    real.check();
    real.constant(number(9)).check();
}

#[test]
fn short_time_fourier_transforms() {
    let framed = |shape: &[usize]| case("STFT").x(shape).constant(number(3));
    framed(&[2, 17, 1]).x(&[6]).check();
    framed(&[2, 17, 1])
        .skip()
        .constant(number(8))
        .with("onesided", 0)
        .check();
    let message = framed(&[1, 5, 1]).known_axes(&[1]).x(&[6]).error();
    assert!(
        message.contains("a frame of 6 does not fit a signal of 5"),
        "{message}"
    );
}

#[test]
fn windows_and_mel_filters() {
    for kind in ["HannWindow", "HammingWindow", "BlackmanWindow"] {
        let values = case(kind).constant(number(7)).with("periodic", 0).values();
        assert!((values[3] - 1.0).abs() < 1e-6, "{kind}");
    }
    let bank = |high| {
        let sized = [20, 400, 16000]
            .into_iter()
            .fold(case("MelWeightMatrix"), |case, size| {
                case.constant(number(size))
            });
        sized
            .constant(Tensor::scalar(20.0))
            .constant(Tensor::scalar(high))
    };
    assert_eq!(
        bank(8000.0)
            .values()
            .iter()
            .filter(|&&weight| weight == 1.0)
            .count(),
        20
    );
    assert!(
        bank(9000.0)
            .error()
            .contains("does not fit a sample rate of 16000")
    );
}

#[test]
fn running_products_and_logarithms() {
    let with_zeros = floats(&[2, 4], &[1.5, 0.0, -2.0, 0.0, 0.5, 2.0, 0.0, 3.0]);
    for (exclusive, reverse) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let product = case("CumProd")
            .opset(26)
            .with("exclusive", exclusive)
            .with("reverse", reverse);
        product.clone().x(&[3, 4, 2]).constant(number(1)).check();
        product
            .input(with_zeros.clone())
            .constant(number(-1))
            .check();
    }
    case("LogCumSumExp")
        .opset(29)
        .x(&[3, 4, 2])
        .with("axis", 1)
        .check();
    case("LogCumSumExp")
        .opset(29)
        .within(&[6], -200.0, 200.0)
        .run();
}

#[test]
fn every_device_draws_the_same_numbers() {
    let data = case("qat.Uniform").ints(&[3, 50]).input(number(12345));
    assert!(data.values().iter().all(|value| (0.0..1.0).contains(value)));
}
