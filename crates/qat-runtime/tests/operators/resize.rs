//! Resize, in all its modes.

use qat_graph::{DType, Tensor};

use crate::harness::{Case, case, floats, integers};

fn by_scales(shape: &[usize], scales: &[f32]) -> Case {
    case("Resize")
        .x(shape)
        .skip()
        .constant(floats(&[scales.len()], scales))
}

fn by_sizes(shape: &[usize], sizes: &[i64]) -> Case {
    case("Resize").x(shape).skip().skip().ints(sizes)
}

#[test]
fn every_mode_and_transformation() {
    for transformation in [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ] {
        for resize in [
            by_scales(&[2, 2, 5, 4], &[1.0, 1.0, 0.7, 2.3]),
            by_sizes(&[1, 2, 3, 7], &[1, 2, 6, 4]),
        ] {
            let resize = resize.with("coordinate_transformation_mode", transformation);
            for rounding in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] {
                resize.clone().with("nearest_mode", rounding).check();
            }
            resize.clone().with("mode", "linear").check();
            resize.clone().with("mode", "cubic").check();
            resize
                .with("mode", "cubic")
                .with("cubic_coeff_a", -0.5)
                .with("exclude_outside", 1)
                .check();
        }
    }
}

#[test]
fn other_ranks_and_axes() {
    by_scales(&[2, 3, 4], &[1.0, 1.0, 2.0])
        .with("mode", "linear")
        .check();
    by_scales(&[1, 2, 2, 3, 2], &[1.0, 1.0, 2.0, 1.5, 3.0])
        .with("mode", "linear")
        .check();
    by_sizes(&[1, 3, 4, 2], &[7, 5])
        .with("axes", vec![2, 1])
        .check();
    case("Resize")
        .x(&[1, 1, 2, 2])
        .constant(floats(&[0], &[]))
        .constant(floats(&[0], &[]))
        .ints(&[1, 1, 4, 3])
        .check();
}

#[test]
fn antialiasing_and_aspect_ratios() {
    for mode in ["linear", "cubic"] {
        by_sizes(&[1, 2, 9, 8], &[1, 2, 4, 3])
            .with("mode", mode)
            .with("antialias", 1)
            .check();
    }
    for policy in ["not_larger", "not_smaller"] {
        let resize = by_sizes(&[1, 2, 5, 7], &[8, 9])
            .with("axes", vec![2, 3])
            .with("mode", "linear");
        resize.with("keep_aspect_ratio_policy", policy).check();
    }
}

#[test]
fn cropping_extrapolates() {
    let roi = floats(&[8], &[0.0, 0.0, 0.4, -0.3, 1.0, 1.0, 1.2, 0.8]);
    let crop = case("Resize")
        .x(&[1, 2, 4, 5])
        .constant(roi)
        .skip()
        .ints(&[1, 2, 3, 6]);
    let crop = crop
        .with("coordinate_transformation_mode", "tf_crop_and_resize")
        .with("extrapolation_value", 3.0);
    crop.check();
    crop.with("mode", "linear").check();
}

#[test]
fn integers_are_only_copied() {
    let resize = case("Resize")
        .input(integers(DType::Int32, &[1, 2], &[3, 7]))
        .skip()
        .skip()
        .ints(&[1, 4]);
    assert_eq!(resize.values(), [3.0, 3.0, 7.0, 7.0]);
    assert!(
        resize
            .with("mode", "linear")
            .error()
            .contains("only mode = 'nearest'")
    );
}

#[test]
fn bad_targets_are_refused() {
    assert!(
        by_scales(&[2, 2], &[1.0, -1.0])
            .error()
            .contains("must be positive")
    );
    assert!(
        by_scales(&[2, 2], &[1.0, 1e30])
            .error()
            .contains("too large")
    );
    assert!(
        by_sizes(&[2, 2], &[4])
            .error()
            .contains("either scales or sizes, with 2 values")
    );
}

#[test]
fn sizes_may_come_from_the_data() {
    let values = case("Resize")
        .input(floats(&[2], &[1.0, 2.0]))
        .skip()
        .skip()
        .input(Tensor::vector(&[4]))
        .values();
    assert_eq!(values, [1.0, 1.0, 2.0, 2.0]);
}
