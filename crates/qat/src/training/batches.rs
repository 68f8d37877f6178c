//! Cuts a dataset into batches, for a training loop that the user writes.

use std::collections::VecDeque;

use anyhow::Context;
use qat_base::ErrorKind;
use qat_data::{Feed, Order, SAMPLE_WEIGHT, Samples};
use qat_eval::checks::check_class_count;
use qat_eval::data::{checked_batch_size, describe};
use qat_graph::{DType, ValueInfo};

use super::module::Module;
use crate::batch::Batch;
use crate::dataset::Dataset;
use crate::error::{Result, public};
use crate::model_config;

impl Dataset {
    /// Makes one pass over the data, in batches for `module`. The last may be short. A batch
    /// whose samples differ in their shapes or settings comes as several.
    ///
    /// With a seed, the order is shuffled, and images are flipped and cropped at random if the
    /// options ask for that.
    ///
    /// ```
    /// # let scratch = tempfile::tempdir()?;
    /// # let mnist = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist");
    /// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &scratch, &Default::default())?;
    /// # let state = qat::CheckpointState::load(scratch.path().join("checkpoint.safetensors"))?;
    /// # let mut module = qat::Module::new(&scratch, &state)?;
    /// let digits = qat::Dataset::open(format!("{mnist}/t10k-images-idx3-ubyte.gz"))?;
    /// let mut samples = 0;
    /// for batch in digits.batches(&module, 300, Some(0))? {
    ///     samples += module.eval_step(&batch?)?.loss_terms;
    /// }
    /// assert_eq!(samples, 2000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn batches(
        &self,
        module: &Module,
        batch_size: usize,
        shuffle_seed: Option<u64>,
    ) -> Result<impl ExactSizeIterator<Item = Result<Batch>> + use<>> {
        public(ErrorKind::InvalidData, || {
            let (samples, names) = samples_for(&self.inner, &module.inner)?;
            let order = Order {
                seed: shuffle_seed.unwrap_or(0),
                shuffles: shuffle_seed.is_some(),
                augments: shuffle_seed.is_some(),
                ..Order::plain(samples.count()?, checked_batch_size(batch_size)?)
            };
            let mut feed = Feed::new(&samples, order, 0..order.steps_per_epoch())?;
            let count = if samples.are_uniform() {
                order.steps_per_epoch() as usize
            } else {
                let rows = order.rows_of_epoch(0);
                rows.chunks(batch_size)
                    .map(|rows| samples.runs(rows).count())
                    .sum()
            };
            let mut pending = VecDeque::new();
            let next_batch = move |_| {
                let part = public(ErrorKind::InvalidData, || {
                    if pending.is_empty() {
                        pending.extend(feed.next_batch()?);
                    }
                    pending.pop_front().context("reading the data has stopped")
                })?;
                Ok(Batch::from_tensors(names.iter().cloned().zip(part.tensors)))
            };
            Ok((0..count).map(next_batch))
        })
    }
}

/// Matches the data to a module, and returns it with the name of each tensor of a batch.
fn samples_for(
    data: &qat_data::Dataset,
    module: &qat_train::module::Module,
) -> anyhow::Result<(Samples, Vec<String>)> {
    let objective = module.objective();
    let data = objective.adapted(&data.for_model(|| model_config::of_folder(&module.folder))?);
    if let (Some(classes), [head]) = (data.classes(), objective.heads)
        && !objective.predicts_next_token()
    {
        check_class_count(classes, head.class_count).with_context(|| describe(&data))?;
    }
    let mut inputs = module.data_inputs().to_vec();
    // The graphs of an external loss take no labels, but the user's own loss needs them.
    if module.is_external()
        && let Some(name) = data.answers(&inputs, "")
    {
        let dtype = if name == "labels" {
            DType::Int64
        } else {
            DType::Float32
        };
        inputs.push(ValueInfo {
            shape: None,
            ..ValueInfo::new(name, dtype, [])
        });
    }
    let mut samples = data.select(&inputs)?;
    let mut names: Vec<String> = inputs.into_iter().map(|input| input.name).collect();
    if !names.iter().any(|name| name == SAMPLE_WEIGHT)
        && let Some(weights) = data.sample_weights(&samples)?
    {
        samples = samples.with_weights(weights);
        names.push(SAMPLE_WEIGHT.into());
    }
    Ok((samples, names))
}
