//! Picking and updating elements by index.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::tensor::IndexingUpdateOp;
use qat_graph::Tensor;
use qat_graph::operators::gather::checked_index;
use qat_graph::operators::scatter::reduction;

use crate::array::Array;
use crate::check::Check;
use crate::kernel::{Kernel, Setup, unary};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(Some(match kind {
        "Gather" => {
            let axis = setup.site.axis(0)?;
            let size = setup.input_shape(0)[axis];
            Box::new(move |operands| Ok(vec![operands.take(0).select(axis, checked(operands.take(1), size)?)]))
        }
        "qat.GatherGrad" => {
            let (shape, axis) = (setup.output_shape(), setup.results[0].axis(setup.node().int("axis").unwrap_or(0))?);
            let mut picked = shape.clone();
            picked[axis] = setup.input_shape(1).iter().product();
            Box::new(move |operands| {
                let (dy, indices) = (operands.take(0).reshape(&picked), checked(operands.take(1), shape[axis])?);
                let add = |zeros| {
                    B::float_select_assign(zeros, axis, indices.int(), dy.clone().float(), IndexingUpdateOp::Add)
                };
                Ok(vec![dy.zeros(&shape).map(add)])
            })
        }
        "qat.ScatterRows" if setup.site.input(1).count() == Some(0) => unary(|x| x),
        "qat.ScatterRows" => {
            let height = setup.output_shape()[0];
            let update = match reduction(setup.node()) {
                "add" => IndexingUpdateOp::Add,
                "mul" => IndexingUpdateOp::Mul,
                "max" => IndexingUpdateOp::Max,
                "min" => IndexingUpdateOp::Min,
                _ => IndexingUpdateOp::Assign,
            };
            Box::new(move |operands| {
                let (x, rows, updates) = (operands.take(0), checked(operands.take(1), height)?.int(), operands.take(2));
                Ok(vec![match x {
                    Array::Float(x) => Array::Float(B::float_select_assign(x, 0, rows, updates.float(), update)),
                    _ => Array::Int(B::int_select_assign(x.int(), 0, rows, updates.int(), update)),
                }])
            })
        }
        _ => return Ok(None),
    }))
}

/// The indices as a vector with none negative. They come from the user's data, and burn would panic on a bad one.
pub fn checked<B: Backend>(indices: Array<B>, size: usize) -> Result<Array<B>> {
    let (device, given) = (indices.device(), indices.download()?);
    let valid =
        |&index| checked_index(index, size).map(|at| at as i64).map_err(|_| Check::Index { size }.error([index, 0]));
    let valid = given.to_i64().iter().map(valid).collect::<Result<_>>()?;
    Ok(Array::upload(Tensor::from_i64(&[given.len()], valid), &device))
}
