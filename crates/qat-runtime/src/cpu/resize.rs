//! Resize and its gradient, in one pass for each axis, with the axes in any order.

use std::sync::Arc;

use anyhow::Result;
use qat_graph::operators::resize::AxisWeights;
use qat_plan::{Plan, Step};
use rayon::prelude::*;

use super::pool::{BufferPool, OwnedFloats};
use super::slices::{Outcome, SlicedRun};
use crate::operators::resized_axes;

/// The fewest output elements that are worth a task of their own.
const TASK_LENGTH: usize = 1 << 14;

/// The resizing of one axis.
struct AxisPass {
    weights: AxisWeights,
    /// The elements that each position along the axis has side by side.
    line: usize,
    /// The number of results.
    length: usize,
    /// The value of a position that lies outside the input.
    outside: f32,
}

/// The kernel for a float Resize or its gradient.
pub fn kernel(
    plan: &Plan,
    step: &Step,
    order: &[usize],
    pool: Arc<BufferPool>,
) -> Result<SlicedRun> {
    let x = step.reads().next().unwrap_or_default();
    let mut shape = plan.shape(x);
    let (axes, outside) = resized_axes(plan, step)?;
    let mut passes = Vec::new();
    for weights in axes {
        shape[weights.axis] = weights.rows.len();
        let faster = order.iter().rev().take_while(|&&axis| axis != weights.axis);
        passes.push(AxisPass {
            line: faster.map(|&axis| shape[axis]).product(),
            length: shape.iter().product(),
            outside,
            weights,
        });
    }
    Ok(Box::new(move |mut call| {
        let x = call.operands.get::<f32>(x);
        let y = bytemuck::cast_slice_mut(call.results[0]);
        let Some((last, earlier)) = passes.split_last() else {
            y.copy_from_slice(x);
            return Ok(Outcome::Done);
        };
        let mut stages: Vec<OwnedFloats> = Vec::new();
        for pass in earlier {
            let mut next = pool.take(pass.length);
            pass.run(stages.last().map_or(x, |stage| stage), &mut next);
            stages.push(next);
        }
        last.run(stages.last().map_or(x, |stage| stage), y);
        for stage in stages {
            pool.give_back(stage.into_array().float());
        }
        Ok(Outcome::Done)
    }))
}

impl AxisPass {
    fn run(&self, x: &[f32], y: &mut [f32]) {
        let rows = &self.weights.rows;
        let plane_length = rows.len() * self.line;
        let planes = x
            .par_chunks(self.weights.input * self.line)
            .zip(y.par_chunks_mut(plane_length));
        let planes = planes.with_min_len(TASK_LENGTH.div_ceil(plane_length));
        planes.for_each(|(x, y)| {
            if self.line == 1 {
                for (y, row) in y.iter_mut().zip(rows) {
                    *y = self.mix_elements(row, x);
                }
            } else {
                let lines = y.par_chunks_mut(self.line).zip(rows);
                let lines = lines.with_min_len(TASK_LENGTH.div_ceil(self.line));
                lines.for_each(|(y, row)| self.mix_lines(row, x, y));
            }
        });
    }

    /// Returns the weighted sum of some elements.
    fn mix_elements(&self, row: &[(usize, f32)], x: &[f32]) -> f32 {
        match *row {
            [] => self.outside,
            [(at, weight)] => weight * x[at],
            [(first, first_weight), (second, second_weight)] => {
                first_weight * x[first] + second_weight * x[second]
            }
            _ => row.iter().map(|&(at, weight)| weight * x[at]).sum(),
        }
    }

    /// Writes the weighted sum of some lines.
    fn mix_lines(&self, row: &[(usize, f32)], x: &[f32], y: &mut [f32]) {
        y.fill(if row.is_empty() { self.outside } else { 0.0 });
        for &(at, weight) in row {
            for (y, x) in y.iter_mut().zip(&x[at * self.line..]) {
                *y += weight * x;
            }
        }
    }
}
