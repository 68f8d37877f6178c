//! Resize and its gradient: along each axis, a weighted sum of selections.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::resize::{AxisWeights, axis_weights};
use qat_graph::{DType, Tensor};

use crate::array::Array;
use crate::kernel::{Kernel, Setup, constant, unary};

/// `None` if the step is neither a Resize nor its gradient.
pub fn resize_weights<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Vec<AxisWeights>>> {
    match kind {
        "Resize" => axis_weights(&setup.site, &setup.input_shape(0)).map(Some),
        "qat.ResizeGrad" => axis_weights(&setup.site, &setup.output_shape()).map(Some),
        _ => Ok(None),
    }
}

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let Some(steps) = resize_weights(kind, setup)? else { return Ok(None) };
    if setup.site.input(0).count() == Some(0) {
        return Ok(Some(constant(setup.upload(Tensor::zeros(setup.output_dtype(), &setup.output_shape())))));
    }
    let steps: Vec<Step<B>> = steps.iter().map(|weights| Step::new(setup, weights)).collect();
    let outside = setup.node().float("extrapolation_value").filter(|_| kind == "Resize").unwrap_or(0.0);
    let outside = setup.upload(Tensor::scalar(outside).cast(setup.output_dtype()));
    Ok(Some(unary(move |x| steps.iter().fold(x, |x, step| step.apply(&x, &outside)))))
}

struct Step<B: Backend> {
    axis: usize,
    /// The first tap of every row, then the second, and so on: positions, and weights unless all are 1.
    taps: Vec<(Array<B>, Option<Array<B>>)>,
    /// Which rows have no tap, if any has none.
    empty: Option<Array<B>>,
}

impl<B: Backend> Step<B> {
    fn new(setup: &Setup<B>, AxisWeights { axis, rows, .. }: &AxisWeights) -> Self {
        let along_axis = [vec![rows.len()], vec![1; setup.results[0].rank() - axis - 1]].concat();
        let tap = |at: usize| {
            // A short row repeats a position of its own, which keeps another's infinity out of its sum.
            let of_row = |row: &Vec<(usize, f32)>| match (row.get(at), row.first()) {
                (Some(&(position, weight)), _) => (position as i64, weight),
                (None, Some(&(position, _))) => (position as i64, 0.0),
                (None, None) => (0, 1.0),
            };
            let (positions, weights): (Vec<i64>, Vec<f32>) = rows.iter().map(of_row).unzip();
            let weights = weights.iter().any(|&weight| weight != 1.0).then(|| Tensor::from_f32(&along_axis, weights));
            (setup.upload(Tensor::vector(&positions)), weights.map(|weights| setup.upload(weights)))
        };
        let empty: Vec<i64> = rows.iter().map(|row| row.is_empty().into()).collect();
        Self {
            axis: *axis,
            taps: (0..rows.iter().map(Vec::len).fold(1, usize::max)).map(tap).collect(),
            empty: empty.contains(&1).then(|| setup.upload(Tensor::from_integers(DType::Bool, &along_axis, empty))),
        }
    }

    fn apply(&self, x: &Array<B>, outside: &Array<B>) -> Array<B> {
        let term = |(positions, weights): &(Array<B>, Option<Array<B>>)| {
            weights.iter().fold(x.clone().select(self.axis, positions.clone()), |term, weights| term * weights.clone())
        };
        let sum = self.taps[1..].iter().map(term).fold(term(&self.taps[0]), |sum, term| sum + term);
        self.empty.iter().fold(sum, |sum, empty| sum.replaced(empty.clone(), outside.clone()))
    }
}
