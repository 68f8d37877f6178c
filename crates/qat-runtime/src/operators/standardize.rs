//! The core of the normalization layers, and its gradient.

use anyhow::Result;
use burn_backend::Backend;

use crate::array::Array;
use crate::kernel::{Kernel, Setup, single};

/// The kernel for Standardize or its gradient, or `None` for another operator. Standardize returns
/// each row over its standard deviation, and the reciprocals of those deviations.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if !matches!(kind, "qat.Standardize" | "qat.StandardizeGrad") {
        return Ok(None);
    }
    let shape = setup.input_shape(0);
    let center = setup.node().flag("center");
    let (outer, inner) = shape.split_at(setup.ctx.axis(-1)?);
    let rows = outer.iter().product::<usize>();
    let width = inner.iter().product::<usize>();
    if width == 0 {
        return Ok(Some(setup.zeros_kernel()));
    }
    let mean = move |x: Array<B>| x.sum(&[1]) / width as f32;
    let centered = move |x: Array<B>| if center { x.clone() - mean(x) } else { x };
    if kind == "qat.StandardizeGrad" {
        return Ok(Some(single(move |operands| {
            let [dy, y] = [0, 1].map(|index| operands.take(index).reshape(&[rows, width]));
            let along_y = y.clone() * mean(dy.clone() * y);
            (centered(dy) - along_y) * operands.take(2).reshape(&[rows, 1])
        })));
    }
    let epsilon = setup.node().float("epsilon").unwrap_or(0.0);
    Ok(Some(Box::new(move |operands| {
        let x = centered(operands.take(0).reshape(&[rows, width]));
        let deviation = (mean(x.clone() * x.clone()) + epsilon).map(B::float_sqrt);
        Ok(vec![x / deviation.clone(), deviation.map(B::float_recip)])
    })))
}
