//! The operators that read an image between its pixels.

use qat_graph::Tensor;

use crate::harness::{Case, case, floats};

/// Regions of two images of 5 × 6 pixels: inside, tiny, over the edges, outside, and reversed.
fn regions(channels: usize) -> Case {
    let boxes = [
        [0.3, 0.6, 4.9, 3.8],
        [2.2, 2.1, 2.5, 2.3],
        [-3.1, -2.2, 9.4, 8.3],
        [20.0, 1.0, 24.0, 3.0],
        [4.2, 3.3, 1.1, 0.4],
        [-70.3, -50.2, 60.4, 81.3],
    ];
    case("RoiAlign")
        .x(&[2, channels, 5, 6])
        .input(floats(&[6, 4], boxes.as_flattened()))
        .input(Tensor::vector(&[1, 0, 1, 0, 0, 1]))
        .with("output_height", 2)
        .with("output_width", 3)
}

#[test]
fn roi_align() {
    for coordinates in ["half_pixel", "output_half_pixel"] {
        for ratio in [0, 2] {
            let with_mode = |channels, mode| {
                regions(channels)
                    .with("coordinate_transformation_mode", coordinates)
                    .with("sampling_ratio", ratio)
                    .with("mode", mode)
            };
            with_mode(18, "avg").with("spatial_scale", 0.9).check();
            with_mode(1, "max").check();
        }
    }
}

#[test]
fn roi_align_takes_no_regions_and_refuses_a_missing_image() {
    let pooled = |boxes: &[f32], images: &[i64]| {
        case("RoiAlign")
            .x(&[1, 2, 3, 3])
            .input(floats(&[images.len(), 4], boxes))
            .input(Tensor::vector(images))
    };
    assert_eq!(pooled(&[], &[]).slopes(0), [0.0; 18]);
    let message = pooled(&[0.0, 0.0, 1.0, 1.0], &[1]).error();
    assert!(message.contains("image 1 of a batch of 1"), "{message}");
}

#[test]
fn grid_sample() {
    for mode in ["linear", "nearest", "cubic"] {
        for padding in ["zeros", "border", "reflection"] {
            for align_corners in [0, 1] {
                let sampled = |x: &[usize], grid: &[usize]| {
                    case("GridSample")
                        .x(x)
                        .within(grid, -2.9, 3.2)
                        .with("mode", mode)
                        .with("padding_mode", padding)
                        .with("align_corners", align_corners)
                };
                sampled(&[2, 3, 4, 5], &[2, 3, 4, 2]).check();
                if mode != "cubic" {
                    sampled(&[2, 2, 3, 2, 4], &[2, 2, 1, 3, 3]).check();
                }
            }
        }
    }
    let message = case("GridSample").x(&[1, 1, 2, 2]).x(&[1, 2, 2, 3]).error();
    assert!(message.contains("grid does not fit"), "{message}");
}

#[test]
fn affine_grid() {
    for align_corners in [0, 1] {
        let grid = |matrices: &[usize], size: &[i64]| {
            let case = case("AffineGrid").x(matrices).ints(size);
            case.with("align_corners", align_corners).check();
        };
        grid(&[2, 2, 3], &[2, 1, 3, 4]);
        grid(&[2, 3, 4], &[2, 1, 2, 3, 4]);
    }
}

#[test]
fn deformable_convolution() {
    case("DeformConv")
        .x(&[1, 2, 3, 4])
        .x(&[3, 2, 2, 2])
        .x(&[1, 8, 2, 3])
        .check();
    case("DeformConv")
        .x(&[2, 4, 4, 5])
        .x(&[6, 2, 2, 3])
        .within(&[2, 24, 2, 3], 1.05, 1.95)
        .x(&[6])
        .x(&[2, 12, 2, 3])
        .with("group", 2)
        .with("offset_group", 2)
        .with("strides", vec![2, 1])
        .with("dilations", vec![1, 2])
        .with("pads", vec![1, 2, 0, 0])
        .check();
}

#[test]
fn unpooling() {
    let indices = || Tensor::from_i64(&[1, 2, 1, 2], vec![0, 7, 9, 10]);
    let unpooled = case("MaxUnpool").x(&[1, 2, 1, 2]).input(indices());
    let unpooled = unpooled
        .with("kernel_shape", vec![2, 2])
        .with("strides", vec![2, 2]);
    unpooled.check();
    unpooled.ints(&[1, 2, 3, 5]).check();
    case("Col2Im")
        .x(&[2, 12, 6])
        .ints(&[4, 5])
        .ints(&[2, 3])
        .with("strides", vec![2, 1])
        .with("dilations", vec![1, 2])
        .with("pads", vec![1, 2, 0, 0])
        .check();
}
