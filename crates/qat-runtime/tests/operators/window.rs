//! Convolutions and pooling.

use crate::harness::{Case, case, floats};

/// Each way to place a 3 × 2 window.
fn placements(window: &Case) -> Vec<Case> {
    let window = window.clone().with("kernel_shape", vec![3, 2]);
    vec![
        window.clone(),
        window
            .clone()
            .with("strides", vec![2, 3])
            .with("pads", vec![1, 0, 2, 1]),
        window
            .clone()
            .with("dilations", vec![2, 3])
            .with("pads", vec![1, 1, 1, 1]),
        window
            .clone()
            .with("strides", vec![2, 2])
            .with("auto_pad", "SAME_UPPER"),
        window
            .with("strides", vec![2, 1])
            .with("auto_pad", "SAME_LOWER"),
    ]
}

#[test]
fn convolution() {
    for (groups, weight) in [
        (1, [3, 4, 3, 2]),
        (2, [6, 2, 3, 2]),
        (4, [4, 1, 3, 2]),
        (4, [8, 1, 3, 2]),
    ] {
        let conv = case("Conv")
            .x(&[2, 4, 6, 5])
            .x(&weight)
            .x(&weight[..1])
            .with("group", groups);
        placements(&conv).iter().for_each(Case::check);
    }
    case("Conv")
        .x(&[2, 3, 8])
        .x(&[2, 3, 3])
        .with("strides", vec![2])
        .with("pads", vec![2, 0])
        .check();
    case("Conv")
        .x(&[1, 2, 4, 3, 5])
        .x(&[4, 1, 2, 2, 3])
        .with("group", 2)
        .with("strides", vec![1, 1, 2])
        .check();
    case("Conv")
        .x(&[2, 3, 4, 4])
        .x(&[2, 3, 1, 1])
        .with("strides", vec![2, 2])
        .check();
    let error = case("Conv").x(&[1, 3, 4, 4]).x(&[2, 2, 1, 1]).error();
    assert!(
        error
            .contains("an input of shape [1, 3, 4, 4] does not fit a weight of shape [2, 2, 1, 1]"),
        "{error}"
    );
}

#[test]
fn pooling() {
    for pool in [
        case("MaxPool"),
        case("AveragePool"),
        case("AveragePool").with("count_include_pad", 1),
    ] {
        placements(&pool.clone().x(&[2, 2, 6, 5]))
            .iter()
            .for_each(Case::check);
        let overhanging = pool
            .clone()
            .x(&[1, 2, 6])
            .with("kernel_shape", vec![3])
            .with("strides", vec![2]);
        overhanging
            .with("pads", vec![1, 1])
            .with("ceil_mode", 1)
            .check();
        pool.x(&[1, 2, 3, 4, 4])
            .with("kernel_shape", vec![2, 2, 3])
            .with("strides", vec![1, 2, 1])
            .check();
    }
    case("MaxPool")
        .x(&[2, 2, 4, 4])
        .with("kernel_shape", vec![2, 2])
        .outputs(2)
        .check();
    case("GlobalAveragePool").x(&[2, 3, 4, 2]).check();
    case("GlobalMaxPool").x(&[2, 3, 4, 2]).check();
}

#[test]
fn the_first_maximum_takes_the_gradient() {
    let tied = floats(&[1, 1, 2, 3], &[0.0, 1.0, 1.0, 1.0, 1.0, 0.0]);
    let pool = case("MaxPool")
        .input(tied.clone())
        .with("kernel_shape", vec![2, 2]);
    assert_eq!(pool.slopes(0), [0.0, 2.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(
        case("GlobalMaxPool").input(tied).slopes(0),
        [0.0, 1.0, 0.0, 0.0, 0.0, 0.0]
    );
}

#[test]
fn transposed_convolution() {
    for (groups, weight) in [(1, [4, 3, 3, 2]), (2, [4, 3, 3, 2]), (4, [4, 1, 3, 2])] {
        let layer = case("ConvTranspose")
            .x(&[2, 4, 3, 4])
            .x(&weight)
            .x(&[weight[1] * groups])
            .with("group", groups);
        placements(&layer).iter().for_each(Case::check);
        let strided = layer.with("strides", vec![3, 2]);
        strided
            .clone()
            .with("output_padding", vec![2, 1])
            .with("pads", vec![1, 0, 0, 1])
            .check();
        strided.clone().with("output_shape", vec![10, 7]).check();
        strided
            .with("output_shape", vec![8, 7])
            .with("auto_pad", "SAME_UPPER")
            .check();
    }
    let line = case("ConvTranspose")
        .x(&[2, 2, 4])
        .x(&[2, 3, 2])
        .with("pads", vec![1, 0]);
    line.with("dilations", vec![3])
        .with("strides", vec![2])
        .with("output_padding", vec![1])
        .check();
    case("ConvTranspose")
        .x(&[1, 2, 2, 3, 2])
        .x(&[2, 2, 2, 1, 3])
        .with("strides", vec![2, 2, 1])
        .check();
    assert!(
        case("ConvTranspose")
            .x(&[1, 3, 4])
            .x(&[2, 2, 1])
            .known_axes(&[1])
            .error()
            .contains("does not fit")
    );
}

#[test]
fn an_average_that_engines_disagree_on_is_refused() {
    let pool = case("AveragePool")
        .with("kernel_shape", vec![2])
        .with("strides", vec![2])
        .with("dilations", vec![2]);
    let pool = pool.with("ceil_mode", 1).with("count_include_pad", 1);
    pool.clone().x(&[1, 1, 5]).check();
    assert!(pool.x(&[1, 1, 6]).error().contains("disagree"));
}
