//! What scoring and training both do with a dataset, or with a batch that the user made.

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use qat_base::ErrorKind;
use qat_data::{Dataset, fixed_batch_size};
use qat_graph::{Tensor, ValueInfo};

use crate::micro_batch::token_count;

/// Tensors by name: the inputs of a step, or its outputs.
pub type NamedTensors = IndexMap<String, Tensor>;

/// Returns what messages call the data: its path, if it has one.
pub fn describe(data: &Dataset) -> String {
    match data.files().first() {
        Some(path) => path.display().to_string(),
        None => "the data".into(),
    }
}

/// Returns the batch size, unless it is 0.
pub fn checked_batch_size(size: usize) -> Result<usize> {
    ensure!(
        size > 0,
        ErrorKind::InvalidOption.error("the batch size is 0, but must be at least 1")
    );
    Ok(size)
}

/// Returns the smallest batch that a graph with these inputs takes: 1, unless its size is fixed.
pub fn min_batch_size(inputs: &[ValueInfo]) -> usize {
    fixed_batch_size(inputs).unwrap_or(1).max(1)
}

/// Draws at most `max_count` samples for a graph with these inputs, and the same ones each time.
///
/// They make whole batches if the graph's batch size is fixed.
pub fn subsample(data: &Dataset, inputs: &[ValueInfo], max_count: usize) -> Result<Dataset> {
    let count = data.select(inputs)?.count()?;
    let batch_size = min_batch_size(inputs);
    let batches = (max_count.min(count) / batch_size).max(1);
    Ok(data.sample(count, batches * batch_size))
}

/// Returns how many of a language model's samples hold about so many tokens. That is at least two,
/// so that their scores have an interval.
pub fn samples_for_tokens(data: &Dataset, inputs: &[ValueInfo], tokens: usize) -> Result<usize> {
    const SAMPLES_SEEN: usize = 16;
    let samples = subsample(data, inputs, SAMPLES_SEEN)?.select(inputs)?;
    let count = samples.count()?;
    let mut seen_tokens = 0;
    for row in 0..count {
        seen_tokens += token_count(&samples.batch(&[row])?);
    }
    Ok((tokens * count).div_ceil(seen_tokens.max(1)).max(2))
}

/// Takes from a batch one tensor for each of these inputs, converted to that input's type.
///
/// An input that follows from the others, such as `position_ids`, may be missing.
pub fn select(batch: &NamedTensors, inputs: &[ValueInfo]) -> Result<Vec<Tensor>> {
    let tensor_for = |input: &ValueInfo| {
        if !batch.contains_key(&input.name) && qat_data::is_derivable(input) {
            let given = inputs
                .iter()
                .filter_map(|other| Some((other.name.as_str(), batch.get(&other.name)?)));
            return qat_data::derive(input, &given.collect::<Vec<_>>());
        }
        let tensor = batch.get(&input.name).with_context(|| {
            let names: Vec<&String> = batch.keys().collect();
            format!(
                "the batch lacks '{}', of shape {}; it has {names:?}",
                input.name,
                input.show_shape()
            )
        })?;
        qat_data::conform(tensor, input)
    };
    inputs.iter().map(tensor_for).collect()
}
