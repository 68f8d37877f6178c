//! Matrix products.

use anyhow::Result;
use burn_backend::Backend;

use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, binary, single};

/// The kernel for MatMul or Gemm, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let node = setup.node();
    Ok(Some(match kind {
        "MatMul" => {
            let shapes = MatMulShapes::of(setup);
            binary(move |a, b| {
                let (a, b) = shapes.align(a, b);
                matmul(a, b)
            })
        }
        "Gemm" => {
            let order = |name| if node.flag(name) { [1, 0] } else { [0, 1] };
            let order_a = order("transA");
            let order_b = order("transB");
            let alpha = node.float("alpha").unwrap_or(1.0);
            let beta = node.float("beta").unwrap_or(1.0);
            single(move |operands: &mut Operands<B>| {
                let y = matmul(
                    operands.take(0).permute(&order_a),
                    operands.take(1).permute(&order_b),
                );
                let y = if alpha == 1.0 { y } else { y * alpha };
                match operands.optional(2) {
                    Some(bias) if beta != 0.0 => y + bias * beta,
                    _ => y,
                }
            })
        }
        _ => return Ok(None),
    }))
}

fn matmul<B: Backend>(a: Array<B>, b: Array<B>) -> Array<B> {
    a.map(|a| B::float_matmul(a, b.float()))
}

/// The shapes of a MatMul's operands with axes of size 1 added, so that both have as many, and at least
/// two. A vector is one row on the left, and one column on the right.
pub fn as_matrices([a, b]: [&[usize]; 2]) -> [Vec<usize>; 2] {
    let rank = a.len().max(b.len()).max(2);
    let b = if b.len() == 1 { &[b[0], 1] } else { b };
    [a, b].map(|shape| [&vec![1; rank - shape.len()], shape].concat())
}

/// The shapes that make a MatMul, whose operands may be vectors, a batch of products of true
/// matrices.
struct MatMulShapes {
    a: Vec<usize>,
    b: Vec<usize>,
    batch: Vec<usize>,
}

impl MatMulShapes {
    /// The shapes for a MatMul step.
    fn of<B: Backend>(setup: &Setup<B>) -> Self {
        let mut a = setup.input_shape(0);
        let mut b = setup.input_shape(1);
        let batch_rank = a.len().max(b.len()).saturating_sub(2);
        if b.len() == 1 {
            b.push(1);
        }
        // With one matrix on the right, all of the left is one tall matrix.
        if b.len() == 2 {
            let depth = a.pop().unwrap_or(1);
            return Self {
                a: vec![a.iter().product(), depth],
                b,
                batch: Vec::new(),
            };
        }
        if a.len() == 1 {
            a.insert(0, 1);
        }
        Self {
            a,
            b,
            batch: setup.output_shape()[..batch_rank].to_vec(),
        }
    }

    /// Gives both operands the same batch axes.
    fn align<B: Backend>(&self, a: Array<B>, b: Array<B>) -> (Array<B>, Array<B>) {
        let align = |x: Array<B>, shape: &[usize]| {
            x.reshape(shape)
                .expand(&[&self.batch, &shape[shape.len() - 2..]].concat())
        };
        (align(a, &self.a), align(b, &self.b))
    }
}
