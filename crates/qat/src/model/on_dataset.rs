//! Running a model on a whole dataset.

use std::path::Path;

use anyhow::Context;
use qat_base::ErrorKind;
use qat_data::{Feed, Order, Part, Samples};
use qat_eval::checks::{AnswerKind, check_guess};
use qat_eval::data::{NamedTensors, checked_batch_size, describe, min_batch_size};
use qat_graph::Dim::Known;
use qat_graph::Facts;
use qat_passes::graph_analysis::GraphAnalysis;

use super::Model;
use crate::batch::Batch;
use crate::dataset::Dataset;
use crate::error::{Result, public};
use crate::model_config;

impl Model {
    /// Runs on a dataset and writes every output to an `.npz` file. With no batch size, the arrays
    /// go in whole. An output whose size differs among the samples is written as an array for each,
    /// named `NAME/0`, `NAME/1` and so on.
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
            self.run_on(&self.checked(&data)?, batch_size)
        })?;
        let outputs = Batch::from_tensors(outputs);
        outputs.save_npz(out)?;
        Ok(outputs)
    }

    /// Returns the data as this model reads it, after the checks that depend on what it answers.
    fn checked(&self, data: &qat_data::Dataset) -> anyhow::Result<qat_data::Dataset> {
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
                [_] | [_, Known(1)] => AnswerKind::Score,
                [_, class_count] => AnswerKind::Classes(class_count.known()),
                _ => AnswerKind::Other,
            };
            if let Some(guess) = guess {
                check_guess(&guess, output, false).with_context(|| describe(data))?;
            }
            is_causal = data.is_text()
                && GraphAnalysis::new(graph, &facts).predicts_next_token(&first.name);
        }
        Ok(data.padded_alike(is_causal))
    }

    fn run_on(
        &mut self,
        data: &qat_data::Dataset,
        batch_size: Option<usize>,
    ) -> anyhow::Result<NamedTensors> {
        let running = || format!("running on {}", describe(data));
        let check_fixed = |model: &Self| model.check_fixed(|name| data.array(name));
        if batch_size.is_none()
            && let Some(tensors) = data.as_one_run(&self.inputs)?
        {
            let whole = [Part::new(&self.inputs, tensors)];
            return check_fixed(self)
                .and_then(|()| self.outputs_of(&whole))
                .with_context(running);
        }
        let samples = data.select(&self.inputs)?;
        check_fixed(self)
            .and_then(|()| self.run_in_batches(&samples, batch_size))
            .with_context(running)
    }

    fn run_in_batches(
        &mut self,
        samples: &Samples,
        batch_size: Option<usize>,
    ) -> anyhow::Result<NamedTensors> {
        let count = samples.count()?;
        let mut joiner = self.joiner();
        joiner.uneven = self.uneven_outputs(&samples.parts(&[0])?[0]);
        let size = match checked_batch_size(batch_size.unwrap_or(count))? {
            // Nothing would tell which of a batch's detections are whose.
            _ if !joiner.uneven.is_empty() => min_batch_size(samples),
            _ if samples.fixed_batch_size() == Some(1) => 1,
            size => size,
        };
        let order = Order::plain(count, size);
        let mut feed = Feed::new(samples, order, 0..order.steps_per_epoch())?;
        for _ in 0..order.steps_per_epoch() {
            self.run_batch(&feed.next_batch()?, &mut joiner)?;
        }
        joiner.finish()
    }
}
