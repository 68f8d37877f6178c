//! Running a model on a whole dataset.

use std::path::Path;

use anyhow::Context;
use qat_base::ErrorKind;
use qat_data::{Feed, Order, Samples};
use qat_eval::checks::{AnswerKind, check_guess};
use qat_eval::data::{NamedTensors, checked_batch_size, describe};
use qat_eval::micro_batch::join_outputs;
use qat_graph::Facts;
use qat_passes::graph_analysis::GraphAnalysis;

use super::Model;
use crate::batch::Batch;
use crate::dataset::Dataset;
use crate::error::{Result, public};
use crate::model_config;

impl Model {
    /// Runs on a dataset and writes every output to an `.npz` file. With no batch size, the arrays
    /// go in whole.
    pub fn run_to_npz(
        &mut self,
        data: &Dataset,
        batch_size: Option<usize>,
        out: impl AsRef<Path>,
    ) -> Result<Batch> {
        let outputs = public(ErrorKind::InvalidData, || {
            for input in self.files.iter().chain(data.inner.files()) {
                qat_store::ensure_distinct(out.as_ref(), input)?;
            }
            let config = || model_config::of_metadata(&self.metadata, self.neighbour.as_deref());
            let data = data.inner.for_model(config)?;
            let samples = self.select(&data)?;
            let outputs =
                self.check_fixed(|name| data.array(name))
                    .and_then(|()| match batch_size {
                        None => self.run_tensors(samples.whole()?),
                        Some(size) => self.run_in_batches(&samples, checked_batch_size(size)?),
                    });
            outputs.with_context(|| format!("running on {}", describe(&data)))
        })?;
        let outputs = Batch::from_tensors(outputs);
        outputs.save_npz(out)?;
        Ok(outputs)
    }

    /// Matches the data to the inputs, after the checks that depend on what the model answers.
    fn select(&self, data: &qat_data::Dataset) -> anyhow::Result<Samples> {
        let graph = self.session.graph();
        let guess = data
            .label_guess(&self.inputs)
            .filter(|guess| guess.shifts_features);
        let mut is_causal = false;
        if (guess.is_some() || data.is_text())
            && let Some(first) = graph.outputs.first()
        {
            let facts = Facts::of(graph)?;
            let fact = &facts[&first.name];
            let output = match fact.shape[..] {
                _ if !fact.dtype.is_float() => AnswerKind::Classes(None),
                [_] | [_, Some(1)] => AnswerKind::Score,
                [_, class_count] => AnswerKind::Classes(class_count),
                _ => AnswerKind::Other,
            };
            if let Some(guess) = guess {
                check_guess(&guess, output, false).with_context(|| describe(data))?;
            }
            is_causal = data.is_text()
                && GraphAnalysis::new(graph, &facts).predicts_next_token(&first.name);
        }
        data.padded_alike(is_causal).select(&self.inputs)
    }

    fn run_in_batches(&mut self, samples: &Samples, size: usize) -> anyhow::Result<NamedTensors> {
        let order = Order::plain(samples.count()?, size);
        let mut feed = Feed::new(samples, order, 0..order.steps_per_epoch())?;
        let outputs = (0..order.steps_per_epoch()).map(|_| self.run_tensors(feed.next_batch()?));
        join_outputs(outputs.collect::<anyhow::Result<_>>()?)
    }
}
