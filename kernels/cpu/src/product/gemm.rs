//! The product of two strided matrices.

use super::{Layout, Left, Product, grid};

/// A strided view, so that transposes cost nothing.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub data: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl Matrix<'_> {
    fn fits(&self) -> bool {
        let reach = |count: usize, stride: usize| (count - 1).saturating_mul(stride);
        self.rows == 0
            || self.columns == 0
            || reach(self.rows, self.row_stride).saturating_add(reach(self.columns, self.column_stride))
                < self.data.len()
    }
}

/// `c = a * b + bias`, with one bias value for each column. `c` is row-major.
pub fn gemm(a: Matrix, b: Matrix, bias: Option<&[f32]>, c: &mut [f32]) {
    assert_eq!(a.columns, b.rows, "gemm: the inner sizes differ");
    assert!(a.fits() && b.fits(), "gemm: a view reaches past its data");
    assert_eq!(Some(c.len()), a.rows.checked_mul(b.columns), "gemm: the output's length is wrong");
    assert!(bias.is_none_or(|bias| bias.len() == b.columns), "gemm: the bias's length is wrong");
    let product = Product {
        groups: 1,
        columns: b.columns,
        left: Left {
            data: a.data,
            group_stride: 0,
            rows: &grid(&[(a.rows, a.row_stride)]),
            depth: &grid(&[(a.columns, a.column_stride)]),
        },
        right: b.data,
        right_layout: Layout {
            group_stride: 0,
            lines: &grid(&[(b.rows, b.row_stride)]),
            column_stride: b.column_stride,
        },
        bias,
        output_layout: Layout { group_stride: 0, lines: &grid(&[(a.rows, b.columns)]), column_stride: 1 },
    };
    // SAFETY: the output is a dense matrix.
    unsafe { product.run(rayon::current_num_threads(), c) }
}
