//! What scoring and training both do with a dataset, or with a batch that the user made.

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use qat_base::ErrorKind;
use qat_data::{Dataset, Part, Samples};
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

/// Returns the smallest batch of these samples that their graph takes: 1, unless its size is fixed.
pub fn min_batch_size(samples: &Samples) -> usize {
    samples.fixed_batch_size().unwrap_or(1).max(1)
}

/// Draws at most `max_count` samples for a graph with these inputs, and the same ones each time.
///
/// They make whole batches if the graph's batch size is fixed.
pub fn subsample(data: &Dataset, inputs: &[ValueInfo], max_count: usize) -> Result<Dataset> {
    let samples = data.select(inputs)?;
    let count = samples.count()?;
    let batch_size = min_batch_size(&samples);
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
        seen_tokens += token_count(&samples.parts(&[row])?);
    }
    Ok((tokens * count).div_ceil(seen_tokens.max(1)).max(2))
}

/// Makes the parts of a batch that the user made, which may have any form that a dataset may.
pub fn parts_of(batch: &NamedTensors, inputs: &[ValueInfo]) -> Result<Vec<Part>> {
    let tensors = select(batch, inputs)?;
    let as_given = Part::new(inputs, tensors);
    let fits = |(input, tensor): (&ValueInfo, &Tensor)| input.accepts(tensor.shape());
    if inputs.iter().zip(&as_given.tensors).all(fits) {
        return Ok(vec![as_given]);
    }
    let names = inputs.iter().map(|input| input.name.clone());
    let data = Dataset::from_arrays(names.zip(as_given.tensors.clone()).collect());
    let arranged = data
        .select(inputs)
        .and_then(|samples| samples.parts(&Vec::from_iter(0..samples.count()?)));
    // The run itself names a tensor that fits in no way.
    Ok(arranged.unwrap_or_else(|_| vec![as_given]))
}

/// Takes from a batch one tensor for each of these inputs, converted to that input's type.
///
/// An input that follows from the others, such as `position_ids`, may be missing.
fn select(batch: &NamedTensors, inputs: &[ValueInfo]) -> Result<Vec<Tensor>> {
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
