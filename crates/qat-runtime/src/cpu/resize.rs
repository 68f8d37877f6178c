//! Resize and its gradient, in one pass for each axis.

use std::sync::Arc;

use anyhow::Result;
use burn_flex::Flex;
use rayon::prelude::*;

use super::pool::{BufferPool, OwnedFloats, read_floats};
use crate::kernel::{Kernel, Setup, single};
use crate::operators::resize_weights;

/// The fewest output elements that are worth a task of their own.
const TASK_LENGTH: usize = 1 << 14;

/// For each output position along an axis, the input positions that it mixes, and their weights.
type Rows = [Vec<(usize, f32)>];

/// The kernel for a float Resize or its gradient, or `None` for the forms that the plain operator
/// takes.
pub fn kernel(
    kind: &str,
    setup: &Setup<Flex>,
    pool: Arc<BufferPool>,
) -> Result<Option<Kernel<Flex>>> {
    let Some(steps) = resize_weights(kind, setup)? else {
        return Ok(None);
    };
    let extrapolates =
        kind == "Resize" && steps.iter().any(|step| step.rows.iter().any(Vec::is_empty));
    let input_shape = setup.input_shape(0);
    if steps.is_empty() || extrapolates || input_shape.contains(&0) {
        return Ok(None);
    }
    Ok(Some(single(move |operands| {
        let x = read_floats(operands, 0);
        let mut shape = input_shape.clone();
        let mut latest = None::<OwnedFloats>;
        for step in &steps {
            shape[step.axis] = step.rows.len();
            let mut y = pool.take(shape.iter().product());
            let inner = shape[step.axis + 1..].iter().product();
            let from = step.input * inner;
            let to = step.rows.len() * inner;
            let planes = latest
                .as_deref()
                .unwrap_or(&x)
                .par_chunks(from)
                .zip(y.par_chunks_mut(to));
            planes
                .with_min_len(TASK_LENGTH.div_ceil(to))
                .for_each(|(x, y)| match inner {
                    1 => mix_elements(&step.rows, x, y),
                    _ => mix_lines(&step.rows, inner, x, y),
                });
            if let Some(used) = latest.replace(y) {
                pool.give_back(used.into_array().float());
            }
        }
        latest.expect("there is a step").into_array()
    })))
}

/// Resizes the last axis, whose positions are single elements.
fn mix_elements(rows: &Rows, x: &[f32], y: &mut [f32]) {
    for (y, row) in y.iter_mut().zip(rows) {
        *y = match row[..] {
            [(at, weight)] => weight * x[at],
            [(first, first_weight), (second, second_weight)] => {
                first_weight * x[first] + second_weight * x[second]
            }
            _ => row.iter().map(|&(at, weight)| weight * x[at]).sum(),
        };
    }
}

/// Resizes an axis whose positions are lines of `length` elements.
fn mix_lines(rows: &Rows, length: usize, x: &[f32], y: &mut [f32]) {
    for (y, row) in y.chunks_mut(length).zip(rows) {
        y.fill(0.0);
        for &(at, weight) in row {
            y.iter_mut()
                .zip(&x[at * length..])
                .for_each(|(y, x)| *y += weight * x);
        }
    }
}
