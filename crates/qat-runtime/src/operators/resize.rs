//! Resize and its gradient: along each axis, a weighted sum of selections.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::resize::{AxisWeights, axis_weights};
use qat_graph::{DType, Tensor};
use qat_plan::{Plan, Step};

use crate::array::Array;
use crate::kernel::{Kernel, Setup, unary};

/// The weights for each axis that a step resizes, or `None` if it is neither a Resize nor its
/// gradient.
fn resize_weights<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Vec<AxisWeights>>> {
    match kind {
        "Resize" => axis_weights(&setup.ctx, &setup.input_shape(0)).map(Some),
        "qat.ResizeGrad" => axis_weights(&setup.ctx, &setup.output_shape()).map(Some),
        _ => Ok(None),
    }
}

/// The weights for each axis of a Resize or its gradient in a plan, and the value of a position that
/// lies outside the input.
pub fn resized_axes(plan: &Plan, step: &Step) -> Result<(Vec<AxisWeights>, f32)> {
    let (source, outside) = if step.node.is("Resize") {
        (step.reads().next(), step.node.float("extrapolation_value"))
    } else {
        (step.results.first().copied(), None)
    };
    let weights = axis_weights(&plan.ctx(step), &plan.shape(source.unwrap_or_default()))?;
    Ok((weights, outside.unwrap_or(0.0)))
}

/// The kernel for Resize or its gradient, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let Some(steps) = resize_weights(kind, setup)? else {
        return Ok(None);
    };
    if setup.ctx.input(0).count() == Some(0) {
        return Ok(Some(setup.zeros_kernel()));
    }
    let steps: Vec<AxisResize<B>> = steps
        .iter()
        .map(|weights| AxisResize::new(setup, weights))
        .collect();
    let outside = if kind == "Resize" {
        setup.node().float("extrapolation_value").unwrap_or(0.0)
    } else {
        0.0
    };
    let outside = setup.upload(Tensor::scalar(outside).cast(setup.output_dtype()));
    Ok(Some(unary(move |x| {
        steps.iter().fold(x, |x, step| step.apply(&x, &outside))
    })))
}

/// The resizing of one axis. A row is the list of taps, or weighted input positions, that make one
/// output position.
struct AxisResize<B: Backend> {
    axis: usize,
    /// The first tap of every row, then the second, and so on.
    taps: Vec<Tap<B>>,
    /// Which rows have no tap, if any has none.
    empty: Option<Array<B>>,
}

/// One tap of every row.
struct Tap<B: Backend> {
    positions: Array<B>,
    /// The weights, unless all are 1.
    weights: Option<Array<B>>,
}

impl<B: Backend> AxisResize<B> {
    fn new(setup: &Setup<B>, AxisWeights { axis, rows, .. }: &AxisWeights) -> Self {
        let along_axis = [
            vec![rows.len()],
            vec![1; setup.results[0].rank() - axis - 1],
        ]
        .concat();
        let tap = |at: usize| {
            // A short row repeats a position of its own, which keeps another's infinity out of its
            // sum.
            let of_row = |row: &Vec<(usize, f32)>| match (row.get(at), row.first()) {
                (Some(&(position, weight)), _) => (position as i64, weight),
                (None, Some(&(position, _))) => (position as i64, 0.0),
                (None, None) => (0, 1.0),
            };
            let (positions, weights): (Vec<i64>, Vec<f32>) = rows.iter().map(of_row).unzip();
            let weights = weights
                .iter()
                .any(|&weight| weight != 1.0)
                .then(|| Tensor::from_f32(&along_axis, weights));
            Tap {
                positions: setup.upload(Tensor::vector(&positions)),
                weights: weights.map(|weights| setup.upload(weights)),
            }
        };
        let empty: Vec<i64> = rows.iter().map(|row| row.is_empty().into()).collect();
        Self {
            axis: *axis,
            taps: (0..rows.iter().map(Vec::len).fold(1, usize::max))
                .map(tap)
                .collect(),
            empty: empty
                .contains(&1)
                .then(|| setup.upload(Tensor::from_integers(DType::Bool, &along_axis, empty))),
        }
    }

    /// Resizes `x`. A row with no tap gives `outside`.
    fn apply(&self, x: &Array<B>, outside: &Array<B>) -> Array<B> {
        let term = |tap: &Tap<B>| {
            let picked = x.clone().select(self.axis, tap.positions.clone());
            match &tap.weights {
                Some(weights) => picked * weights.clone(),
                None => picked,
            }
        };
        let sum = self.taps[1..]
            .iter()
            .map(term)
            .fold(term(&self.taps[0]), |sum, term| sum + term);
        match &self.empty {
            Some(empty) => sum.replaced(empty.clone(), outside.clone()),
            None => sum,
        }
    }
}
