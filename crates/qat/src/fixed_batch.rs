//! Batches in parts: to save memory, or for a model that is tied to batch 1.

use anyhow::{Result, ensure};
use qat_data::fixed_batch_size;
use qat_graph::operators::slice::joined;
use qat_graph::{Tensor, ValueInfo};

use crate::Batch;

pub fn sample_count(data: &[Tensor]) -> usize {
    data.first().and_then(|tensor| tensor.shape().first()).copied().unwrap_or(0)
}

/// Whether a graph with these inputs takes this batch in several parts, if so many are wanted.
pub fn is_split(inputs: &[ValueInfo], data: &[Tensor], parts: usize) -> bool {
    let (count, is_wanted) = (sample_count(data), parts > 1 || fixed_batch_size(inputs) == Some(1));
    count > 1 && is_wanted && data.iter().all(|tensor| tensor.shape().first() == Some(&count))
}

/// Twice as many parts as these, if a graph with these inputs can take this batch in smaller ones.
pub fn more_parts(inputs: &[ValueInfo], data: &[Tensor], parts: usize) -> Option<usize> {
    let count = sample_count(data);
    (parts < count && fixed_batch_size(inputs).is_none() && is_split(inputs, data, 2)).then_some(2 * parts)
}

/// At most so many parts, or single samples if the graph takes no more.
pub fn split_for(inputs: &[ValueInfo], data: Vec<Tensor>, parts: usize) -> Vec<Vec<Tensor>> {
    if !is_split(inputs, &data, parts) {
        return vec![data];
    }
    let count = sample_count(&data);
    let size = if fixed_batch_size(inputs) == Some(1) { 1 } else { count.div_ceil(parts) };
    let part = |tensor: &Tensor, start: usize| {
        let (width, end) = (tensor.len() / count, count.min(start + size));
        tensor.take(&[&[end - start], &tensor.shape()[1..]].concat(), start * width..end * width)
    };
    (0..count).step_by(size).map(|start| data.iter().map(|tensor| part(tensor, start)).collect()).collect()
}

/// Joins the outputs of consecutive batches along their first axis.
pub fn join_outputs(mut parts: Vec<Batch>) -> Result<Batch> {
    if parts.len() <= 1 {
        return Ok(parts.pop().unwrap_or_default());
    }
    let join = |(name, first): (&str, &crate::Tensor)| {
        let pieces: Vec<Tensor> = parts.iter().filter_map(|part| Some(part.get(name)?.0.clone())).collect();
        let rest = first.shape().get(1..);
        for shape in pieces.iter().map(Tensor::shape) {
            let fits = rest.is_some() && shape.get(1..) == rest;
            ensure!(
                fits,
                "the output '{name}', of shape {shape:?}, has no batch axis, so it cannot be joined over batches"
            );
        }
        let rows = pieces.iter().map(|piece| piece.shape()[0]).sum();
        Ok((name.to_owned(), joined(first.0.dtype(), &pieces).reshaped(&[&[rows], &first.shape()[1..]].concat())))
    };
    Ok(Batch::from_arrays(parts[0].iter().map(join).collect::<Result<Vec<_>>>()?))
}
