//! Matrix products, which read transposed views as they are.

use std::sync::Arc;

use anyhow::Result;
use burn_flex::{Flex, FlexTensor};
use qat_kernels_cpu::{Matrix, gemm};
use rayon::prelude::*;

use super::memory::{Memory, read_optional};
use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, single};
use crate::operators::MatMulShapes;

pub fn kernel(kind: &str, setup: &Setup<Flex>, memory: Arc<Memory>) -> Result<Option<Kernel<Flex>>> {
    let (node, shape) = (setup.node(), setup.output_shape());
    let length = shape.iter().product();
    let operand = |operands: &Operands<Flex>, index| operands.get(index).cloned().expect("a required input");
    Ok(Some(match kind {
        "MatMul" => {
            let shapes = MatMulShapes::of(setup);
            single(move |operands| {
                let (a, b) = shapes.align(operand(operands, 0), operand(operands, 1));
                let (a, b, mut products) = (Matrices::new(a), Matrices::new(b), memory.take(length));
                let each = products.par_chunks_mut(a.get(0).rows * b.get(0).columns);
                each.enumerate().for_each(|(index, product)| gemm(a.get(index), b.get(index), None, product));
                products.into_array()
            })
        }
        "Gemm" => {
            let is_plain = ["alpha", "beta"].iter().all(|name| node.float(name).is_none_or(|factor| factor == 1.0));
            let per_column =
                |bias: &qat_graph::Fact| bias.count() == Some(shape[1]) && bias.shape.last() == Some(&Some(shape[1]));
            if !is_plain || !setup.site.optional(2).is_none_or(per_column) {
                return Ok(None);
            }
            let orders = ["transA", "transB"].map(|name| if node.flag(name) { [1, 0] } else { [0, 1] });
            single(move |operands| {
                let [a, b] = [0, 1].map(|index| Matrices::new(operand(operands, index).permute(&orders[index])));
                let mut product = memory.take(length);
                gemm(a.get(0), b.get(0), read_optional(operands, 2).as_deref(), &mut product);
                product.into_array()
            })
        }
        _ => return Ok(None),
    }))
}

/// A tensor seen as a batch of matrices over its last two axes.
struct Matrices(FlexTensor);

impl Matrices {
    fn new(array: Array<Flex>) -> Self {
        let tensor = array.float();
        Self(if tensor.layout().strides().iter().all(|&stride| stride >= 0) { tensor } else { tensor.to_contiguous() })
    }

    fn get(&self, mut index: usize) -> Matrix<'_> {
        let layout = self.0.layout();
        let (shape, stride, rows) =
            (layout.shape(), |axis: usize| layout.strides()[axis] as usize, layout.num_dims() - 2);
        let mut offset = layout.start_offset();
        for axis in (0..rows).rev() {
            offset += index % shape[axis] * stride(axis);
            index /= shape[axis];
        }
        Matrix {
            data: &self.0.storage()[offset..],
            rows: shape[rows],
            columns: shape[rows + 1],
            row_stride: stride(rows),
            column_stride: stride(rows + 1),
        }
    }
}
