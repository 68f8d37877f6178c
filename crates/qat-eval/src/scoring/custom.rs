//! Gathers what a metric of the user's own reads.

use anyhow::{Context, Result, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_data::{Dataset, MetricFunction, Part};
use qat_graph::{Tensor, ValueInfo};

use crate::data::NamedTensors;
use crate::joining::Joiner;

/// The name of the array that holds each sample's position in its file.
const SAMPLE_INDEX: &str = "sample_index";

/// The outputs and the data of the samples that have been scored.
pub struct CustomScore<'a> {
    function: &'a MetricFunction,
    outputs: Joiner,
    data: Joiner,
}

impl<'a> CustomScore<'a> {
    /// Starts with no samples. Fails if the data has no metric.
    pub fn new(data: &'a Dataset) -> Result<Self> {
        let function = data
            .metric()
            .context("a custom metric needs its function, which the scored data must carry")
            .with_kind(ErrorKind::InvalidOption)?;
        Ok(Self {
            function,
            outputs: Joiner::default(),
            data: Joiner::default(),
        })
    }

    /// Adds the outputs of one run. `labels` are those that the graph does not take.
    pub fn add(
        &mut self,
        inputs: &[ValueInfo],
        part: &Part,
        labels: Option<Tensor>,
        rows_in_file: Vec<i64>,
        outputs: NamedTensors,
    ) {
        let names = inputs.iter().map(|info| info.name.clone());
        let mut data: NamedTensors = names.zip(part.tensors.iter().cloned()).collect();
        data.extend(labels.map(|labels| ("labels".into(), labels)));
        data.insert(SAMPLE_INDEX.into(), Tensor::vector(&rows_in_file));
        // A setting is the same for all samples of a run, and has no axis to be joined along.
        for (input, axis) in inputs.iter().zip(&part.axes) {
            if axis.is_none() && !part.is_unbatched {
                data.shift_remove(&input.name);
            }
        }
        self.data.add(part, data);
        self.outputs.add(part, outputs);
    }

    /// Calls the function.
    pub fn value(self) -> Result<f64> {
        let outputs = Vec::from_iter(self.outputs.finish()?);
        let value = (self.function.0)(outputs, Vec::from_iter(self.data.finish()?))?;
        ensure!(
            value.is_finite(),
            ErrorKind::InvalidOption.error(format!("the `metric` gave {value}"))
        );
        Ok(value)
    }
}
