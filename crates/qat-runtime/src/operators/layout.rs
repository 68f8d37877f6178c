//! Reshaping, slicing, joining and padding.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::{self, Role, pad, reshape, slice};

use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, single, sizes, unary};

/// The kernel for an operator that only moves elements, or `None` for another.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let ctx = &setup.ctx;
    let shape = setup.output_shape();
    Ok(Some(match kind {
        _ if operators::role(ctx.node) == Role::Reshape => unary(|x| x),
        "Transpose" => {
            let order = reshape::permutation(ctx)?;
            unary(move |x: Array<B>| x.permute(&order))
        }
        "Expand" => unary(move |x: Array<B>| x.expand(&shape)),
        "Slice" => {
            let spans = slice::spans(ctx, &setup.input_shape(0))?;
            unary(move |x: Array<B>| x.slice(&spans))
        }
        "qat.SliceGrad" => {
            let spans = slice::spans(ctx, &shape)?;
            let is_empty = spans.iter().any(|span| span.count == 0);
            unary(move |dy: Array<B>| {
                if is_empty {
                    dy.zeros(&shape)
                } else {
                    dy.zeros(&shape).assign(&spans, dy)
                }
            })
        }
        "Concat" => {
            let axis = ctx.axis(0)?;
            let filled: Vec<usize> = (0..ctx.inputs.len())
                .filter(|&i| ctx.input(i).count() != Some(0))
                .collect();
            single(move |operands| {
                Array::concat(
                    filled.iter().map(|&index| operands.take(index)).collect(),
                    axis,
                )
            })
        }
        "Split" => split(setup)?,
        "Pad" => {
            let amounts = pad::amounts(ctx)?;
            let has_fill = ctx.optional(2).is_some_and(|fill| fill.count() == Some(1));
            single(move |operands: &mut Operands<B>| {
                let x = operands.take(0);
                let fill = if has_fill {
                    operands.take(2).reshape(&[])
                } else {
                    x.scalar_like(0.0)
                };
                x.pad(&amounts, fill)
            })
        }
        _ => return Ok(None),
    }))
}

/// The kernel for Split, whose results may be empty.
fn split<B: Backend>(setup: &Setup<B>) -> Result<Kernel<B>> {
    let axis = setup.ctx.axis(0)?;
    let shapes: Vec<Vec<usize>> = setup.results.iter().map(|fact| sizes(fact)).collect();
    Ok(Box::new(move |operands| {
        let x = operands.take(0);
        let mut end = 0;
        let part = |shape: &Vec<usize>| {
            end += shape[axis];
            match shape[axis] {
                0 => x.zeros(shape).same_kind_as(&x),
                count => x.clone().narrow(axis, end - count, count),
            }
        };
        Ok(shapes.iter().map(part).collect())
    }))
}
