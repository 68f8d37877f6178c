//! Picking and updating elements by index.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::tensor::IndexingUpdateOp;
use qat_graph::Tensor;
use qat_graph::operators::scatter::reduction;

use crate::array::Array;
use crate::check::checked_position;
use crate::kernel::{Kernel, Setup, unary};

/// The kernel for Gather, its gradient or a scatter of rows, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(Some(match kind {
        "Gather" => {
            let axis = setup.ctx.axis(0)?;
            let size = setup.input_shape(0)[axis];
            Box::new(move |operands| {
                Ok(vec![
                    operands
                        .take(0)
                        .select(axis, checked_indices(operands.take(1), size)?),
                ])
            })
        }
        "qat.GatherGrad" => {
            let shape = setup.output_shape();
            let axis = setup.results[0].axis(setup.node().int("axis").unwrap_or(0))?;
            let mut picked = shape.clone();
            picked[axis] = setup.input_shape(1).iter().product();
            Box::new(move |operands| {
                let dy = operands.take(0).reshape(&picked);
                let indices = checked_indices(operands.take(1), shape[axis])?;
                let add = |zeros| {
                    B::float_select_assign(
                        zeros,
                        axis,
                        indices.int(),
                        dy.clone().float(),
                        IndexingUpdateOp::Add,
                    )
                };
                Ok(vec![dy.zeros(&shape).map(add)])
            })
        }
        "qat.ScatterRows" if setup.ctx.input(1).count() == Some(0) => unary(|x| x),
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
                let x = operands.take(0);
                let rows = checked_indices(operands.take(1), height)?.int();
                let updates = operands.take(2);
                Ok(vec![match x {
                    Array::Float(x) => {
                        Array::Float(B::float_select_assign(x, 0, rows, updates.float(), update))
                    }
                    _ => Array::Int(B::int_select_assign(
                        x.int(),
                        0,
                        rows,
                        updates.int(),
                        update,
                    )),
                }])
            })
        }
        _ => return Ok(None),
    }))
}

/// The indices as a vector with none negative. They come from the user's data, and burn would panic
/// on a bad one.
fn checked_indices<B: Backend>(indices: Array<B>, size: usize) -> Result<Array<B>> {
    let device = indices.device();
    let given = indices.download()?;
    let position = |&index| checked_position(index, size).map(|at| at as i64);
    let valid = given.to_i64().iter().map(position).collect::<Result<_>>()?;
    Ok(Array::upload(
        Tensor::from_i64(&[given.len()], valid),
        &device,
    ))
}
