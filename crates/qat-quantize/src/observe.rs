//! Shows values and their gradients to the statistics that the methods are fitted on.

use anyhow::Result;
use indexmap::IndexSet;
use qat_base::Stage;
use qat_calibration::gradients::{Differentiated, Projection};
use qat_calibration::probe::{Progress, Runner};
use qat_graph::Tensor;
use rayon::prelude::*;

/// A statistic of one value and one gradient, whose size does not grow with the data.
pub trait Statistic: Send {
    /// Returns the name of the value, and that of the value whose gradient goes with it.
    fn reads(&self) -> [&str; 2];

    /// Takes in one batch.
    fn add(&mut self, value: &Tensor, gradient: &Tensor);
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
    for (statistic, gradient) in statistics.into_iter().zip(&graph.gradients) {
        if let Some(gradient) = gradient {
            let (value_at, _) = names.insert_full(statistic.reads()[0].to_owned());
            let (gradient_at, _) = names.insert_full(gradient.clone());
            reached.push((statistic, value_at, gradient_at));
        }
    }
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let progress = Progress::new(runner.monitor, Stage::Measuring, 1);
    graph.for_each(&names, &progress, |tensors| {
        let each_alone = reached.par_iter_mut().with_max_len(1);
        each_alone.for_each(|(statistic, value_at, gradient_at)| {
            if !tensors[*value_at].is_empty() && !tensors[*gradient_at].is_empty() {
                statistic.add(&tensors[*value_at], &tensors[*gradient_at]);
            }
        });
    })
}
