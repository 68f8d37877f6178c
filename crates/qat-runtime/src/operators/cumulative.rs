//! Running sums.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::cumulative::summed_axis;

use crate::array::Array;
use crate::kernel::{Kernel, Setup, unary};

/// The kernel for CumSum, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if kind != "CumSum" {
        return Ok(None);
    }
    let axis = summed_axis(&setup.ctx)?;
    let reverse = setup.node().flag("reverse");
    let exclusive = setup.node().flag("exclusive");
    // An exclusive sum is the inclusive one, moved one position on.
    let mut shift = vec![(0, 0); setup.output_shape().len()];
    shift[axis] = (1, -1);
    let oriented = move |x: Array<B>| if reverse { x.flip(axis) } else { x };
    Ok(Some(unary(move |x: Array<B>| {
        let sums = oriented(x).map_number(|x| B::float_cumsum(x, axis), |x| B::int_cumsum(x, axis));
        oriented(if exclusive {
            sums.clone().pad(&shift, sums.scalar_like(0.0))
        } else {
            sums
        })
    })))
}
