//! Running a model on a whole dataset.

use std::path::Path;

use anyhow::Context;
use qat_data::{Feed, ModelConfig, Order, Samples};
use qat_graph::Facts;
use qat_passes::anatomy::Anatomy;

use super::Model;
use crate::data_checks::{Output, check_guess};
use crate::dataset::checked_batch_size;
use crate::error::public;
use crate::fixed_batch::join_outputs;
use crate::{Batch, Dataset, Result};

impl Model {
    /// Runs on a dataset and writes every output to an `.npz` file. With no batch size, the arrays go in whole.
    pub fn run_to_npz(&mut self, data: &Dataset, batch_size: Option<usize>, out: impl AsRef<Path>) -> Result<Batch> {
        let outputs = public(|| {
            for input in self.files.iter().chain(data.arrays.files()) {
                qat_store::ensure_distinct(out.as_ref(), input)?;
            }
            let data = data.for_model(|| self.config())?;
            let samples = self.select(&data)?;
            let outputs = self.check_fixed(|name| data.arrays.array(name)).and_then(|()| match batch_size {
                None => self.run_tensors(samples.whole()?),
                Some(size) => self.run_in_batches(&samples, checked_batch_size(size)?),
            });
            outputs.with_context(|| format!("running on {}", data.describe()))
        })?;
        outputs.save_npz(out)?;
        Ok(outputs)
    }

    fn config(&self) -> anyhow::Result<ModelConfig> {
        let config = ModelConfig::from_metadata(&self.metadata)?;
        if let Some(path) = self.files.first() { config.with_files_beside(path) } else { Ok(config) }
    }

    /// Matches the data to the inputs, after the checks that depend on what the model answers.
    fn select(&self, data: &Dataset) -> anyhow::Result<Samples> {
        let graph = self.session.graph();
        let guess = data.arrays.label_guess(&self.inputs).filter(|guess| guess.shifts_features);
        let mut is_causal = false;
        if let Some(first) = graph.outputs.first().filter(|_| guess.is_some() || data.arrays.is_text()) {
            let facts = Facts::of(graph)?;
            let fact = &facts[&first.name];
            let output = match fact.shape[..] {
                _ if !fact.dtype.is_float() => Output::Classes(None),
                [_] | [_, Some(1)] => Output::Score,
                [_, class_count] => Output::Classes(class_count),
                _ => Output::Other,
            };
            guess.map(|guess| check_guess(&guess, output, false)).transpose().with_context(|| data.describe())?;
            is_causal = data.arrays.is_text() && Anatomy::new(graph, &facts).predicts_next_token(&first.name);
        }
        data.arrays.padded_alike(is_causal).select(&self.inputs)
    }

    fn run_in_batches(&mut self, samples: &Samples, size: usize) -> anyhow::Result<Batch> {
        let order = Order::plain(samples.count()?, size);
        let mut feed = Feed::new(samples, order, 0..order.steps_per_epoch())?;
        let outputs = (0..order.steps_per_epoch()).map(|_| self.run_tensors(feed.next_batch()?));
        join_outputs(outputs.collect::<anyhow::Result<_>>()?)
    }
}
