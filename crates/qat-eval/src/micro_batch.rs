//! Cuts a batch into micro-batches, called parts here, and joins their outputs.
//!
//! That saves memory, and it is the only way to run a batch on a model that is tied to batch size
//! 1. A batch is a list of tensors, one for each input, whose first axis counts the samples.

use anyhow::{Result, ensure};
use qat_data::fixed_batch_size;
use qat_graph::operators::slice::joined;
use qat_graph::{Tensor, ValueInfo};

use crate::data::NamedTensors;

/// Returns the number of samples in a batch.
pub fn sample_count(batch: &[Tensor]) -> usize {
    batch
        .first()
        .and_then(|tensor| tensor.shape().first())
        .copied()
        .unwrap_or(0)
}

/// Returns the number of tokens in each sample of a language model's batch, with any padding.
pub fn token_count(batch: &[Tensor]) -> usize {
    let sequences = batch.iter().filter(|tensor| tensor.shape().len() == 2);
    sequences.map(|tensor| tensor.shape()[1]).max().unwrap_or(1)
}

/// Whether a graph with these inputs takes this batch in several parts, if `parts` are wanted.
pub fn is_split(inputs: &[ValueInfo], batch: &[Tensor], parts: usize) -> bool {
    let count = sample_count(batch);
    let is_wanted = parts > 1 || fixed_batch_size(inputs) == Some(1);
    count > 1
        && is_wanted
        && batch
            .iter()
            .all(|tensor| tensor.shape().first() == Some(&count))
}

/// Returns twice `parts`, if a graph with these inputs can take this batch in smaller parts.
pub fn more_parts(inputs: &[ValueInfo], batch: &[Tensor], parts: usize) -> Option<usize> {
    let can_shrink = parts < sample_count(batch) && fixed_batch_size(inputs).is_none();
    (can_shrink && is_split(inputs, batch, 2)).then_some(2 * parts)
}

/// Cuts a batch into at most so many parts, or into single samples if the graph takes no more.
pub fn split(inputs: &[ValueInfo], batch: Vec<Tensor>, parts: usize) -> Vec<Vec<Tensor>> {
    if !is_split(inputs, &batch, parts) {
        return vec![batch];
    }
    let count = sample_count(&batch);
    let part_size = if fixed_batch_size(inputs) == Some(1) {
        1
    } else {
        count.div_ceil(parts)
    };
    let rows_from = |tensor: &Tensor, start: usize| {
        let end = count.min(start + part_size);
        let row_length = tensor.len() / count;
        let shape = [&[end - start], &tensor.shape()[1..]].concat();
        tensor.take(&shape, start * row_length..end * row_length)
    };
    let part_from = |start| {
        batch
            .iter()
            .map(|tensor| rows_from(tensor, start))
            .collect()
    };
    (0..count).step_by(part_size).map(part_from).collect()
}

/// Joins the outputs of consecutive batches along their first axis.
pub fn join_outputs(mut parts: Vec<NamedTensors>) -> Result<NamedTensors> {
    if parts.len() <= 1 {
        return Ok(parts.pop().unwrap_or_default());
    }
    let mut outputs = NamedTensors::new();
    for (name, first) in &parts[0] {
        let pieces: Vec<Tensor> = parts
            .iter()
            .filter_map(|part| part.get(name).cloned())
            .collect();
        let sample_shape = first.shape().get(1..);
        for shape in pieces.iter().map(Tensor::shape) {
            ensure!(
                sample_shape.is_some() && shape.get(1..) == sample_shape,
                "the output '{name}', of shape {shape:?}, has no batch axis, \
                 so it cannot be joined over batches"
            );
        }
        let rows = pieces.iter().map(|piece| piece.shape()[0]).sum();
        let shape = [&[rows], &first.shape()[1..]].concat();
        outputs.insert(
            name.clone(),
            joined(first.dtype(), &pieces).reshaped(&shape),
        );
    }
    Ok(outputs)
}
