//! Cuts a batch into micro-batches, called parts here.
//!
//! That saves memory, and it is the only way to run a batch on a model that is tied to batch size
//! 1. A batch is a list of parts from the start, as its samples may not fit into one run.

use qat_data::Part;
use qat_graph::Tensor;

/// Returns the number of samples in a batch.
pub fn sample_count(batch: &[Part]) -> usize {
    batch.iter().map(|part| part.count).sum()
}

/// Returns the number of tokens in the longest sample of a language model's batch, with any padding.
pub fn token_count(batch: &[Part]) -> usize {
    let tensors = batch.iter().flat_map(|part| &part.tensors);
    let sequences = tensors.map(Tensor::shape).filter(|shape| shape.len() == 2);
    sequences.map(|shape| shape[1]).max().unwrap_or(1)
}

/// Returns the most samples of a part that run together, if its batch of `total` samples is cut
/// into so many `parts`.
fn run_size(part: &Part, total: usize, parts: usize) -> usize {
    match part.fixed_size {
        _ if !part.is_divisible() => part.count,
        Some(1) => 1,
        _ => total.div_ceil(parts).min(part.count),
    }
}

/// Returns the one part of a batch that runs as a whole, if `parts` are wanted.
pub fn unsplit(batch: &[Part], parts: usize) -> Option<&Part> {
    match batch {
        [only] if run_size(only, only.count, parts) == only.count => Some(only),
        _ => None,
    }
}

/// Returns twice `parts`, if this batch can run in smaller parts.
pub fn more_parts(batch: &[Part], parts: usize) -> Option<usize> {
    let can_shrink = |part: &Part| part.is_divisible() && part.fixed_size.is_none();
    (parts < sample_count(batch) && batch.iter().any(can_shrink)).then_some(2 * parts)
}

/// Cuts a batch so that no run has over its share of so many parts, or into single samples if the
/// graph takes no more.
pub fn split(batch: &[Part], parts: usize) -> Vec<Part> {
    let total = sample_count(batch);
    let mut runs = Vec::new();
    for part in batch {
        let size = run_size(part, total, parts);
        if size == part.count {
            runs.push(part.clone());
            continue;
        }
        let starts = (0..part.count).step_by(size);
        runs.extend(starts.map(|start| part.slice(start..part.count.min(start + size))));
    }
    runs
}
