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
