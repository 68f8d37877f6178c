//! Tests GEMMs of floats and of levels, in every layout.

use qat_kernels_cpu::{Layer, Levels, Matrices, Precision, Values};
use rayon::prelude::*;

use crate::support::*;

/// Returns a layout that is row-major or transposed, with or without gaps, and shared by the batch
/// or not, and the number of elements that it spans.
fn view(random: &mut Random, [batch, rows, columns]: [usize; 3]) -> (Matrices, usize) {
    let (row, column) = random.pick(&[(columns, 1), (1, rows), (columns + 3, 1), (1, rows + 1)]);
    let length = (rows - 1) * row + (columns - 1) * column + 1;
    let strides = vec![random.pick(&[0, length, length + 2]), row, column];
    let length = (batch - 1) * strides[0] + length;
    (
        Matrices {
            shape: vec![batch, rows, columns],
            strides,
            channel_axis: random.between(0, 1),
        },
        length,
    )
}

/// Compares a GEMM of these sizes, in random layouts, with the reference.
fn check(random: &mut Random, batch: usize, [rows, depth, columns]: [usize; 3]) {
    let (left, left_length) = view(random, [batch, rows, depth]);
    let (right, right_length) = view(random, [batch, depth, columns]);
    let at = |m: &Matrices, index: [usize; 3]| {
        (0..3)
            .map(|axis| index[axis] * m.strides[axis])
            .sum::<usize>()
    };
    let mut channel_of = vec![0; right_length];
    for (k, column) in (0..depth * columns).map(|index| (index / columns, index % columns)) {
        channel_of[at(&right, [0, k, column])] = [k, column][right.channel_axis];
    }
    let channels = if batch == 1 || right.strides[0] == 0 {
        right.shape[1 + right.channel_axis]
    } else {
        1
    };
    let a = Tensor::exact(random, left_length, 1, |_| 0);
    let b = Tensor::exact(random, right_length, channels, |at| channel_of[at]);
    let element = |index: usize| {
        let matrix = index / columns / rows;
        let row = index / columns % rows;
        let column = index % columns;
        (0..depth)
            .map(|k| {
                a.numbers[at(&left, [matrix, row, k])] * b.numbers[at(&right, [matrix, k, column])]
            })
            .sum()
    };
    let expected: Vec<f32> = (0..batch * rows * columns).map(element).collect();
    let context = format!("{left:?} by {right:?}");
    let layer = Layer::gemm(left, right, random.pick(&PRECISIONS));
    // Each term is off by up to 8 * 8 / 65,534, and such errors add up as a random walk.
    let is_rounded = layer.method(a.values(), b.values()) == "rounded";
    let tolerance = if is_rounded {
        1e-3 * (depth as f32).sqrt()
    } else {
        0.0
    };
    assert_close(
        &run(&layer, a.values(), b.values(), expected.len()),
        &expected,
        tolerance,
        &context,
    );
}

#[test]
fn odd_shapes_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..500 {
        let batch = random.pick(&[1, 1, 3]);
        let size = [0; 3].map(|_| random.pick(&[1, 2, 5, 6, 13, 16, 31, 33, 48, 67, 130]));
        check(&mut random, batch, size);
    }
}

#[test]
fn shapes_that_are_large_enough_to_round_match_the_reference() {
    let mut random = Random(7);
    for _ in 0..300 {
        let batch = random.pick(&[1, 1, 2]);
        let depth = random.pick(&[32, 33, 47, 256, 257, 530]);
        let [rows, columns] = [0; 2].map(|_| random.pick(&[32, 33, 41, 70]));
        check(&mut random, batch, [rows, depth, columns]);
    }
}

#[test]
fn large_gemms_nest_inside_a_parallel_loop() {
    let sizes = [
        [64, 784, 100],
        [900, 40, 131],
        [7, 2500, 70],
        [200, 600, 10],
        [20, 33, 900],
    ];
    with_threads(7, || {
        (0..20)
            .into_par_iter()
            .for_each(|seed| check(&mut Random(seed as u64), 1, sizes[seed % 5]))
    });
}

/// Returns the layout of one row-major matrix.
fn plain(rows: usize, columns: usize) -> Matrices {
    Matrices {
        shape: vec![rows, columns],
        strides: vec![columns, 1],
        channel_axis: 0,
    }
}

/// Older byte instructions saturate at 16 bits, and the deepest sums would overflow 32.
#[test]
fn extreme_levels_neither_saturate_nor_overflow() {
    for (depth, tolerance) in [(256, 0.0), (1 << 15, 1e-4), (40_000, 1e-4)] {
        let layer = Layer::gemm(plain(2, depth), plain(depth, 2), Precision::Direct);
        let bytes = [vec![0; 2 * depth], vec![255; 2 * depth]];
        let levels = |sign: usize| {
            Values::Levels(Levels {
                bytes: &bytes[sign],
                scales: &[1.0],
                zeros: [&[255.0], &[0.0]][sign],
            })
        };
        for (a, b) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let size = (255 * 255 * depth) as f32;
            let expected = if a == b { size } else { -size };
            assert_close(
                &run(&layer, levels(a), levels(b), 4),
                &[expected; 4],
                tolerance * size,
                &format!("{depth}"),
            );
        }
    }
}

/// Multiplies 32 lines of floats by as many of levels with `Precision::Int16`, with the floats on
/// either side, along the depth or across it. Yields the results of each line for the first levels.
fn rounded_products(lines: &[Vec<f32>; 32], levels: Levels) -> Vec<Vec<f32>> {
    let depth = lines[0].len();
    let along = lines.concat();
    let across = Vec::from_iter((0..32 * depth).map(|at| lines[at % 32][at / 32]));
    let mut all = Vec::new();
    for (floats, strides) in [(&along, [depth, 1]), (&across, [1, 32])] {
        let [floats, levels] = [Values::Floats(floats), Values::Levels(levels)];
        let mut own = plain(32, depth);
        own.strides = strides.into();
        let layer = Layer::gemm(own.clone(), plain(depth, 32), Precision::Int16);
        all.push(
            run(&layer, floats, levels, 1024)
                .into_iter()
                .step_by(32)
                .collect(),
        );
        own.shape.reverse();
        own.strides.reverse();
        let layer = Layer::gemm(plain(32, depth), own, Precision::Int16);
        all.push(run(&layer, levels, floats, 1024)[..32].to_vec());
    }
    all
}

#[test]
fn each_rounded_line_keeps_its_own_precision_and_no_sum_overflows() {
    const DEPTH: usize = 1024;
    let mut random = Random(8);
    let mut lines: [Vec<f32>; 32] = std::array::from_fn(|line| {
        let size = 10_f32.powi(2 * line as i32 - 31);
        Vec::from_iter(
            random
                .floats(DEPTH)
                .iter()
                .map(|value| size * (1.5 + value)),
        )
    });
    lines[0] = vec![0.0; DEPTH];
    lines[1] = vec![3.0; DEPTH];
    lines[2] = vec![-3.0; DEPTH];
    lines[3][700] = f32::NAN;
    lines[4][5] = f32::INFINITY;
    let levels = Levels {
        bytes: &[255; 32 * DEPTH],
        scales: &[0.5],
        zeros: &[0.0],
    };
    for results in rounded_products(&lines, levels) {
        for (line, result) in lines.iter().zip(results) {
            let exact = 127.5 * line.iter().map(|&value| f64::from(value)).sum::<f64>();
            if exact.is_finite() {
                assert!(
                    (f64::from(result) - exact).abs() <= 1e-5 * exact.abs(),
                    "{result} for {exact}"
                );
            } else {
                assert!(!result.is_finite());
            }
        }
    }
}

/// Multiplies two matrices of 2 × 2 floats, whose slices have these lengths.
fn multiply_squares(left_length: usize, right_length: usize) {
    let layer = Layer::gemm(plain(2, 2), plain(2, 2), Precision::Direct);
    run(
        &layer,
        Values::Floats(&vec![0.0; left_length]),
        Values::Floats(&vec![0.0; right_length]),
        4,
    );
}

/// The tiles read this operand in place, so their own check must catch it.
#[test]
#[should_panic(expected = "a GEMM's operand reaches past its data")]
fn a_left_view_past_its_data_is_refused() {
    multiply_squares(3, 4);
}

/// This operand is packed first, from a slice of each line.
#[test]
#[should_panic(expected = "out of range for slice")]
fn a_right_view_past_its_data_is_refused() {
    multiply_squares(4, 3);
}
