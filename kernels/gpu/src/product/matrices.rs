//! MatMul and Gemm as a product.

use cubecl::server::Handle;

use super::axes::{Dimension, Geometry, dimension, size};
use super::{Product, TensorCores};
use crate::{Gpu, View};

/// `alpha * a b + beta * bias`. All have the same batch axes, then two more; a stride of 0 broadcasts.
pub struct MatrixProduct<'a> {
    pub a: View<'a>,
    pub b: View<'a>,
    pub bias: Option<View<'a>>,
    pub alpha: f32,
    pub beta: f32,
    pub cores: Option<TensorCores>,
}

impl Gpu {
    pub fn matrix_product(&self, product: &MatrixProduct, y: &Handle) {
        let MatrixProduct { a, b, bias, alpha, beta, cores } = *product;
        let (row, column) = (a.shape.len() - 2, a.shape.len() - 1);
        let (rows, depth, columns) = (a.shape[row], a.shape[column], b.shape[column]);
        let of_bias = |axis: usize| bias.map_or(0, |bias| bias.strides[axis]);
        let batch_dimension = |axis: usize| {
            let below = a.shape[axis + 1..row].iter().product::<usize>() * rows * columns;
            dimension(a.shape[axis], [a.strides[axis], b.strides[axis], of_bias(axis), below])
        };
        let batch: Vec<Dimension> = (0..row).map(batch_dimension).filter(|dimension| dimension.size != 1).collect();
        let length = size(&batch) * rows * columns;
        let axes = [
            if batch.is_empty() { vec![dimension(1, [0; 4])] } else { batch },
            vec![dimension(rows, [a.strides[row], 0, of_bias(row), columns])],
            vec![dimension(columns, [0, b.strides[column], of_bias(column), 1])],
            vec![dimension(depth, [a.strides[column], b.strides[row], 0, 0])],
        ];
        let (geometry, bias) = (Geometry { axes, ..Geometry::default() }, bias.map(|bias| bias.handle));
        self.product(&Product { geometry, a: a.handle, b: b.handle, bias, alpha, beta, cores }, y, length);
    }
}
