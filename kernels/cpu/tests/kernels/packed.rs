//! Tests the kernels for packed weights against a loop over single levels.

use qat_expr::Packing;
use qat_kernels_cpu::PackedLevels;

use crate::support::*;

#[test]
fn dequantizing_and_the_gradient_of_the_scales_match_the_reference() {
    let mut random = Random(1);
    let sizes = [(3, 16, 16), (5, 41, 16), (2, 7, 64), (700, 96, 32)];
    for bits in [2, 4, 8] {
        for (rows, depth, block_size) in sizes {
            let packing = Packing {
                bits,
                block_size,
                depth,
            };
            check(&mut random, packing, rows, false);
            check(&mut random, packing, rows, true);
        }
    }
}

fn check(random: &mut Random, packing: Packing, rows: usize, has_zero_points: bool) {
    let Packing {
        bits,
        block_size,
        depth,
    } = packing;
    let blocks = rows * packing.blocks();
    let words: Vec<i64> = (0..rows * packing.words())
        .map(|_| i64::from_le_bytes([0; 8].map(|_| random.between(0, 255) as u8)))
        .collect();
    let scales = random.floats(blocks);
    let dy = random.floats(rows * depth);
    let zero_points = has_zero_points.then(|| random.floats(blocks));

    let mut expected_values = Vec::new();
    let mut expected_gradient = vec![0.0; blocks];
    for (at, dy) in dy.iter().enumerate() {
        let row = at / depth;
        let bit = at % depth * bits;
        let level = (words[row * packing.words() + bit / 64] >> (bit % 64)) & ((1 << bits) - 1);
        let block = row * packing.blocks() + at % depth / block_size;
        let middle = (1 << (bits - 1)) as f32;
        let centered = level as f32 - zero_points.as_ref().map_or(middle, |all| all[block]);
        expected_values.push(centered * scales[block]);
        expected_gradient[block] += centered * dy;
    }

    let levels = PackedLevels {
        packing,
        words: &words,
        zero_points: zero_points.as_deref(),
    };
    let mut values = garbage(rows * depth);
    let mut gradient = garbage(blocks);
    levels.dequantize(&scales, &mut values);
    levels.scale_gradient(&dy, &mut gradient);
    assert_eq!(values, expected_values, "{packing:?}");
    assert_close(&gradient, &expected_gradient, 1e-3, "the gradient");
}
