//! The dequantizing of packed weights.

use qat_graph::Tensor;

use crate::harness::{Case, case, floats};

fn dequantize(words: Tensor, bits: usize, depth: usize) -> Case {
    case("qat.DequantizePacked")
        .input(words)
        .with("bits", bits)
        .with("block_size", 16)
        .with("depth", depth)
}

/// Words in which every bit is used, the sign's too.
fn words(shape: &[usize]) -> Tensor {
    let count = shape.iter().product::<usize>() as i64;
    let mixed = (1..=count).map(|at| at.wrapping_mul(0x5851_f42d_4c95_7f2d));
    Tensor::from_i64(shape, mixed.collect())
}

#[test]
fn levels_start_in_the_lowest_bits_and_lie_around_the_middle() {
    let word = Tensor::from_i64(&[1, 1], vec![0xf000_0000_0000_0790_u64 as i64]);
    let values = dequantize(word, 4, 16)
        .input(floats(&[1, 1], &[-0.5]))
        .values();
    assert_eq!(
        [values[0], values[1], values[2], values[15]],
        [4.0, -0.5, 0.5, -3.5]
    );
}

#[test]
fn every_width_with_and_without_zero_points() {
    // Rows of 41 levels end within their third block.
    for (bits, row_length) in [(2, 2), (4, 3), (8, 6)] {
        let limit = 1.0 / (1 << bits) as f32;
        let plain = dequantize(words(&[2, 3, row_length]), bits, 41);
        let scaled = plain.within(&[2, 3, 3], -limit, limit);
        scaled.check();
        scaled.within(&[2, 3, 3], 0.0, 3.0).check();
    }
}

#[test]
fn sizes_that_do_not_fit_are_refused() {
    let error = |bits, depth| dequantize(words(&[2, 1]), bits, depth).x(&[2, 1]).error();
    assert!(error(3, 16).contains("3 bits in blocks of 16"));
    assert!(error(4, 17).contains("must be equal"));
}
