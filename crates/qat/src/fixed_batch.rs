//! Models that are tied to their batch size. One of batch 1 takes a larger batch sample by sample.

use anyhow::{Result, ensure};
use qat_data::fixed_batch_size;
use qat_graph::operators::slice::joined;
use qat_graph::{Tensor, ValueInfo};

use crate::Batch;

fn sample_count(data: &[Tensor]) -> usize {
    data.first().and_then(|tensor| tensor.shape().first()).copied().unwrap_or(0)
}

/// Whether a graph with these inputs takes this batch sample by sample.
pub fn is_split(inputs: &[ValueInfo], data: &[Tensor]) -> bool {
    let count = sample_count(data);
    count > 1 && fixed_batch_size(inputs) == Some(1) && data.iter().all(|tensor| tensor.shape().first() == Some(&count))
}

/// The parts in which a graph with these inputs takes a batch: usually one.
pub fn split_for(inputs: &[ValueInfo], data: Vec<Tensor>) -> Vec<Vec<Tensor>> {
    if !is_split(inputs, &data) {
        return vec![data];
    }
    let count = sample_count(&data);
    let sample = |tensor: &Tensor, row: usize| {
        let size = tensor.len() / count;
        tensor.take(&[&[1], &tensor.shape()[1..]].concat(), row * size..(row + 1) * size)
    };
    (0..count).map(|row| data.iter().map(|tensor| sample(tensor, row)).collect()).collect()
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
