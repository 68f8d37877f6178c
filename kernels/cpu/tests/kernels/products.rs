use qat_kernels_cpu::{Layer, Levels, Matrices, Precision, Values};
use rayon::prelude::*;

use crate::support::*;

/// Row-major or transposed, with or without gaps, and shared by the batch or not. Returns the elements that it spans.
fn view(random: &mut Random, [batch, rows, columns]: [usize; 3]) -> (Matrices, usize) {
    let (row, column) = random.pick(&[(columns, 1), (1, rows), (columns + 3, 1), (1, rows + 1)]);
    let length = (rows - 1) * row + (columns - 1) * column + 1;
    let strides = vec![random.pick(&[0, length, length + 2]), row, column];
    let length = (batch - 1) * strides[0] + length;
    (Matrices { shape: vec![batch, rows, columns], strides, channel_axis: random.between(0, 1) }, length)
}

fn check(random: &mut Random, batch: usize, [rows, depth, columns]: [usize; 3]) {
    let ((left, a), (right, b)) = (view(random, [batch, rows, depth]), view(random, [batch, depth, columns]));
    let at = |m: &Matrices, index: [usize; 3]| (0..3).map(|axis| index[axis] * m.strides[axis]).sum::<usize>();
    let mut channel_of = vec![0; b];
    for (k, column) in (0..depth * columns).map(|index| (index / columns, index % columns)) {
        channel_of[at(&right, [0, k, column])] = [k, column][right.channel_axis];
    }
    let channels = if batch == 1 || right.strides[0] == 0 { right.shape[1 + right.channel_axis] } else { 1 };
    let (a, b) = (Tensor::exact(random, a, 1, |_| 0), Tensor::exact(random, b, channels, |at| channel_of[at]));
    let element = |index: usize| {
        let (matrix, row, column) = (index / columns / rows, index / columns % rows, index % columns);
        (0..depth).map(|k| a.numbers[at(&left, [matrix, row, k])] * b.numbers[at(&right, [matrix, k, column])]).sum()
    };
    let expected: Vec<f32> = (0..batch * rows * columns).map(element).collect();
    let context = format!("{left:?} by {right:?}");
    let layer = Layer::matrix_product(left, right, random.pick(&[Precision::Float32, Precision::Bf16]));
    assert_close(&run(&layer, a.values(), b.values(), expected.len()), &expected, 0.0, &context);
}

#[test]
fn odd_shapes_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..500 {
        let (batch, size) =
            (random.pick(&[1, 1, 3]), [0; 3].map(|_| random.pick(&[1, 2, 5, 6, 13, 16, 31, 33, 48, 67, 130])));
        check(&mut random, batch, size);
    }
}

#[test]
fn large_products_nest_inside_a_parallel_loop() {
    let sizes = [[64, 784, 100], [900, 40, 131], [7, 2500, 70], [200, 600, 10], [20, 33, 900]];
    with_threads(7, || (0..20).into_par_iter().for_each(|seed| check(&mut Random(seed as u64), 1, sizes[seed % 5])));
}

fn plain(rows: usize, columns: usize) -> Matrices {
    Matrices { shape: vec![rows, columns], strides: vec![columns, 1], channel_axis: 0 }
}

/// Older byte instructions saturate at 16 bits, and the deepest sums would overflow 32.
#[test]
fn extreme_levels_neither_saturate_nor_overflow() {
    for (depth, tolerance) in [(256, 0.0), (1 << 15, 1e-4), (40_000, 1e-4)] {
        let layer = Layer::matrix_product(plain(2, depth), plain(depth, 2), Precision::Direct);
        let bytes = [vec![0; 2 * depth], vec![255; 2 * depth]];
        let levels = |sign: usize| {
            Values::Levels(Levels { bytes: &bytes[sign], scales: &[1.0], zeros: [&[255.0], &[0.0]][sign] })
        };
        for (a, b) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let size = (255 * 255 * depth) as f32;
            let expected = if a == b { size } else { -size };
            assert_close(&run(&layer, levels(a), levels(b), 4), &[expected; 4], tolerance * size, &format!("{depth}"));
        }
    }
}

#[test]
#[should_panic]
fn a_view_past_its_data_is_refused() {
    let short = Values::Floats(&[0.0; 3]);
    run(&Layer::matrix_product(plain(2, 2), plain(2, 2), Precision::Direct), short, short, 4);
}
