//! The operators MatMul and Gemm.

use cubecl::server::Handle;

use super::axes::{Dimension, Geometry, dimension, size};
use super::{Gemm, TensorCores};
use crate::gpu::{Gpu, View};

/// The operands of `alpha * a b + beta * bias`. All have the same batch axes, then two more; a
/// stride of 0 broadcasts.
pub struct MatMul<'a> {
    /// The left matrices.
    pub a: View<'a>,
    /// The right matrices.
    pub b: View<'a>,
    /// The matrices to add, if any.
    pub bias: Option<View<'a>>,
    /// The factor for `a b`.
    pub alpha: f32,
    /// The factor for the bias.
    pub beta: f32,
    /// The format in which tensor cores may be used, or `None` for float32.
    pub cores: Option<TensorCores>,
}

impl Gpu {
    /// Multiplies a batch of matrices into the dense tensor `y`.
    pub fn matmul(&self, matmul: &MatMul, y: &Handle) {
        let MatMul {
            a,
            b,
            bias,
            alpha,
            beta,
            cores,
        } = *matmul;
        let row = a.shape.len() - 2;
        let column = a.shape.len() - 1;
        let rows = a.shape[row];
        let depth = a.shape[column];
        let columns = b.shape[column];
        let of_bias = |axis: usize| bias.map_or(0, |bias| bias.strides[axis]);
        let batch_dimension = |axis: usize| {
            let below = a.shape[axis + 1..row].iter().product::<usize>() * rows * columns;
            dimension(
                a.shape[axis],
                [a.strides[axis], b.strides[axis], of_bias(axis), below],
            )
        };
        let batch: Vec<Dimension> = (0..row)
            .map(batch_dimension)
            .filter(|dimension| dimension.size != 1)
            .collect();
        let length = size(&batch) * rows * columns;
        let axes = [
            if batch.is_empty() {
                vec![dimension(1, [0; 4])]
            } else {
                batch
            },
            vec![dimension(rows, [a.strides[row], 0, of_bias(row), columns])],
            vec![dimension(
                columns,
                [0, b.strides[column], of_bias(column), 1],
            )],
            vec![dimension(depth, [a.strides[column], b.strides[row], 0, 0])],
        ];
        let geometry = Geometry {
            axes,
            ..Geometry::default()
        };
        let bias = bias.map(|bias| bias.handle);
        self.gemm(
            &Gemm {
                geometry,
                a: a.handle,
                b: b.handle,
                bias,
                alpha,
                beta,
                cores,
            },
            y,
            length,
        );
    }
}
