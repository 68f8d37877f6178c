//! Shows values and their gradients to the statistics that the methods are fitted on.

use anyhow::Result;
use indexmap::IndexSet;
use qat_base::Stage;
use qat_calibration::gradients::{Differentiated, Projection};
use qat_calibration::pairs::Pairs;
use qat_calibration::probe::{Progress, Runner};
use qat_graph::Tensor;
use qat_runtime::{Buffer, Device};
use rayon::prelude::*;

/// A statistic of one value and one gradient, whose size does not grow with the data.
pub trait Statistic: Send {
    /// Returns the name of the value, and that of the value whose gradient goes with it.
    fn reads(&self) -> [&str; 2];

    /// Takes in one batch.
    fn add(&mut self, value: &Tensor, gradient: &Tensor);

    /// Takes in one batch that lies on a GPU, of which it reads back only sums. If memory runs out, it
    /// has counted nothing.
    fn add_on_gpu(&mut self, value: &Buffer, gradient: &Buffer, device: &Device) -> Result<()>;

    /// After the last batch, fetches what it has left on the GPU, and drops its
    /// [formulas](qat_calibration::formula::Formula).
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Passes over the runner's data once, forward and backward. A statistic that no gradient reaches
/// sees nothing.
pub fn observe(
    runner: Runner,
    projection: &Projection,
    statistics: Vec<&mut dyn Statistic>,
) -> Result<()> {
    let differentiated: Vec<String> = statistics
        .iter()
        .map(|statistic| statistic.reads()[1].to_owned())
        .collect();
    let graph = Differentiated::new(runner, projection, &differentiated)?;
    let mut names = IndexSet::new();
    let mut reached = Vec::new();
    let mut positions = Vec::new();
    for (statistic, gradient) in statistics.into_iter().zip(&graph.gradients) {
        if let Some(gradient) = gradient {
            let (value_at, _) = names.insert_full(statistic.reads()[0].to_owned());
            let (gradient_at, _) = names.insert_full(gradient.clone());
            reached.push(statistic);
            positions.push(Some([value_at, gradient_at]));
        }
    }
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let progress = Progress::new(runner.monitor, Stage::Measuring, 1);
    let device = runner.device;
    graph.for_each(&names, &progress, |tensors| {
        let mut pairs = Pairs::new(tensors, &positions, device);
        pairs
            .take_on_gpu(|at, [value, gradient]| reached[at].add_on_gpu(value, gradient, device))?;
        pairs.take_on_host(|left| {
            let each_alone = reached.par_iter_mut().zip(left).with_max_len(1);
            each_alone.for_each(|(statistic, pair)| {
                if let Some([value, gradient]) = pair {
                    statistic.add(value, gradient);
                }
            });
        })
    })?;
    reached.into_iter().try_for_each(Statistic::finish)
}
