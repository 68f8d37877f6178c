//! Running sums.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::cumulative::summed_axis;

use crate::array::Array;
use crate::kernel::{Kernel, Setup, unary};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if kind != "CumSum" {
        return Ok(None);
    }
    let (axis, reverse, exclusive) =
        (summed_axis(&setup.site)?, setup.node().flag("reverse"), setup.node().flag("exclusive"));
    let mut shift = vec![(0, 0); setup.output_shape().len()];
    shift[axis] = (1, -1);
    let oriented = move |x: Array<B>| match reverse {
        true => x.map_number(|x| B::float_flip(x, &[axis]), |x| B::int_flip(x, &[axis])),
        false => x,
    };
    Ok(Some(unary(move |x: Array<B>| {
        let sums = oriented(x).map_number(|x| B::float_cumsum(x, axis), |x| B::int_cumsum(x, axis));
        oriented(if exclusive { sums.clone().pad(&shift, sums.scalar_like(0.0)) } else { sums })
    })))
}
