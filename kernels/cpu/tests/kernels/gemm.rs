use qat_kernels_cpu::{Matrix, gemm};
use rayon::prelude::*;

use crate::support::*;

/// Row-major, transposed, with gaps, or broadcast.
fn view<'a>(random: &mut Random, data: &'a mut Vec<f32>, rows: usize, columns: usize) -> Matrix<'a> {
    let (row_stride, column_stride) =
        random.pick(&[(columns, 1), (1, rows), (columns + 3, 1), (1, rows + 1), (2 * columns, 2), (0, 1), (1, 0)]);
    let length = if rows * columns == 0 { 0 } else { (rows - 1) * row_stride + (columns - 1) * column_stride + 1 };
    *data = random.integers(length);
    Matrix { data, rows, columns, row_stride, column_stride }
}

fn check(random: &mut Random, [rows, depth, columns]: [usize; 3]) {
    let (mut a, mut b) = (Vec::new(), Vec::new());
    let (a, b) = (view(random, &mut a, rows, depth), view(random, &mut b, depth, columns));
    let bias = random.pick(&[true, false]).then(|| random.integers(columns));
    let at = |m: Matrix, row: usize, column: usize| m.data[row * m.row_stride + column * m.column_stride];
    let element = |row: usize, column: usize| {
        (0..depth).map(|k| at(a, row, k) * at(b, k, column)).sum::<f32>()
            + bias.as_ref().map_or(0.0, |bias| bias[column])
    };
    let expected: Vec<f32> = (0..rows * columns).map(|index| element(index / columns, index % columns)).collect();
    let mut c = garbage(rows * columns);
    gemm(a, b, bias.as_deref(), &mut c);
    assert_close(&c, &expected, 0.0, &format!("{rows}x{depth}x{columns}"));
}

#[test]
fn odd_and_empty_shapes_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..400 {
        let size = [0; 3].map(|_| random.pick(&[0, 1, 2, 5, 6, 13, 16, 31, 33, 48, 64, 67, 130]));
        check(&mut random, size);
    }
}

#[test]
fn large_products_nest_inside_a_parallel_loop() {
    let sizes = [[64, 784, 100], [900, 40, 131], [7, 1500, 70], [200, 600, 10]];
    with_threads(7, || (0..16).into_par_iter().for_each(|seed| check(&mut Random(seed as u64), sizes[seed % 4])));
}

#[test]
#[should_panic(expected = "reaches past its data")]
fn a_view_past_its_data_is_refused() {
    let matrix = Matrix { data: &[0.0; 3], rows: 2, columns: 2, row_stride: 2, column_stride: 1 };
    gemm(matrix, matrix, None, &mut [0.0; 4]);
}
