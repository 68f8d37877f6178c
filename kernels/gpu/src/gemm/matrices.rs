//! The operators MatMul and Gemm.

use super::geometry::{Geometry, Layout, ResultLayout};
use crate::axes::Dimensions;
use crate::chain::BoundChain;
use crate::gpu::Gpu;
use crate::instructions::matrix::Format;
use crate::quantizer::Operand;

impl Gpu {
    /// Multiplies two batches of matrices, and runs a chain on the row-major result. Both have the
    /// same batch axes, where a stride of 0 broadcasts. Floats may be rounded to `allowed`.
    pub fn matmul(&self, a: &Operand, b: &Operand, allowed: Format, bound: &BoundChain) {
        let mut left = Layout::of_matrices(&a.view);
        let mut right = Layout::of_matrices(&b.view.clone().transposed());
        if right.batch.iter().all(|dimension| dimension.stride == 0) {
            // With one matrix on the right, the batch is only more rows.
            left.free = left.batch.iter().chain(&*left.free).copied().collect();
            left.batch = Dimensions::default();
            right.batch = Dimensions::default();
        }
        let rows = left.free.size();
        let columns = right.free.size();
        let result = ResultLayout {
            start: 0,
            batch: Dimensions::of(&[left.batch.size()], &[rows * columns]),
            rows: Dimensions::of(&[rows], &[columns]),
            is_grouped: false,
        };
        let geometry = Geometry {
            a: left,
            b: right,
            result,
        };
        self.gemms(&[geometry], [a, b], allowed, bound);
    }
}
