//! Reductions, and the softmax operators that rest on them.

use anyhow::Result;
use burn_backend::{Backend, IntDType};
use qat_graph::operators::reduce::{axes, summed_axes};

use crate::array::Array;
use crate::kernel::{Kernel, Setup, unary};

/// The kernel for a reduction or a softmax, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let ctx = &setup.ctx;
    let over_axes = |along: fn(Array<B>, usize) -> Array<B>| -> Result<Kernel<B>> {
        let axes = axes(ctx)?;
        Ok(unary(move |x: Array<B>| x.reduce(&axes, along)))
    };
    Ok(Some(match kind {
        // The host knows what each reduction gives for no elements.
        "ReduceSum" | "ReduceProd" | "ReduceMax" | "ReduceMin"
            if ctx.input(0).count() == Some(0) =>
        {
            return Ok(None);
        }
        "ReduceSum" => over_axes(|x, axis| x.sum(&[axis]))?,
        "ReduceProd" => over_axes(|x, axis| {
            x.map_number(|x| B::float_prod_dim(x, axis), |x| B::int_prod_dim(x, axis))
        })?,
        "ReduceMax" => over_axes(|x, axis| {
            x.clone()
                .map_number(|x| B::float_max_dim(x, axis), |x| B::int_max_dim(x, axis))
                .same_kind_as(&x)
        })?,
        "ReduceMin" => over_axes(|x, axis| {
            x.clone()
                .map_number(|x| B::float_min_dim(x, axis), |x| B::int_min_dim(x, axis))
                .same_kind_as(&x)
        })?,
        "ReduceMean" => {
            let axes = axes(ctx)?;
            let shape = setup.input_shape(0);
            let count = axes.iter().map(|&axis| shape[axis]).product::<usize>();
            let is_float = setup.output_dtype().is_float();
            unary(move |x: Array<B>| {
                let mean = x.sum(&axes) / count as f32;
                if is_float {
                    mean
                } else {
                    Array::Int(mean.int())
                }
            })
        }
        "qat.SumToShape" if ctx.input(0).count() == Some(0) => setup.zeros_kernel(),
        "qat.SumToShape" => {
            let axes = summed_axes(&setup.input_shape(0), &setup.output_shape());
            unary(move |x: Array<B>| x.sum(&axes))
        }
        "ArgMax" | "ArgMin" => arg_extremum(kind, setup)?,
        "Softmax" | "LogSoftmax" => {
            let axis = ctx.axis(-1)?;
            let function = if kind == "Softmax" {
                B::softmax
            } else {
                B::log_softmax
            };
            unary(move |x: Array<B>| x.map(|x| function(x, axis)))
        }
        _ => return Ok(None),
    }))
}

/// The kernel for ArgMax or ArgMin. burn finds the first of equal maxima, so the input is negated
/// to find a minimum, and flipped to find the last.
fn arg_extremum<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Kernel<B>> {
    let is_minimum = kind == "ArgMin";
    let axis = setup.ctx.axis(0)?;
    let from_end = setup.node().flag("select_last_index");
    let last = setup.input_shape(0)[axis] as i64 - 1;
    Ok(unary(move |x: Array<B>| {
        let x = if is_minimum { -x } else { x };
        let x = if from_end { x.flip(axis) } else { x };
        let first = if x.is_float() {
            B::float_argmax(x.float(), axis, IntDType::I64)
        } else {
            B::int_argmax(x.int(), axis)
        };
        Array::Int(if from_end {
            B::int_add_scalar(B::int_neg(first), last.into())
        } else {
            first
        })
    }))
}
