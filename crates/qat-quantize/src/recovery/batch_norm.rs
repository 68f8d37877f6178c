//! Measures anew the statistics of BatchNormalization, which quantized weights have shifted.

use anyhow::Result;
use qat_data::Dataset;
use qat_graph::{Model, Tensor};
use qat_passes::batch_norm::with_batch_statistics;
use qat_passes::normalize::Scope;
use qat_passes::pipeline::fused_graph;
use qat_runtime::Device;

use super::Updates;
use crate::probe::Probe;

/// The plain means over the batches, with the quantizers on and every layer normalizing by its batch's own statistics.
pub fn estimate_batch_norm(
    model: &Model,
    scope: &Scope,
    data: &Dataset,
    batch_size: usize,
    device: &Device,
) -> Result<Updates> {
    let (graph, statistics) = with_batch_statistics(&fused_graph(model, scope)?)?;
    if statistics.is_empty() {
        return Ok(Updates::new());
    }
    let (mut sums, mut batches) = (vec![Vec::new(); statistics.len()], 0.0);
    let measured: Vec<&str> = statistics.iter().map(|statistic| statistic.measured.as_str()).collect();
    Probe::new(&graph, &measured, data, device)?.for_each(batch_size, |_, values| {
        for (sums, value) in sums.iter_mut().zip(values) {
            sums.resize(value.len(), 0.0);
            sums.iter_mut().zip(value.to_f64()).for_each(|(sum, value)| *sum += value);
        }
        batches += 1.0;
        Ok(())
    })?;
    let mean =
        |sums: Vec<f64>| Tensor::from_f32(&[sums.len()], sums.iter().map(|sum| (sum / batches) as f32).collect());
    Ok(statistics.into_iter().map(|statistic| statistic.stored).zip(sums.into_iter().map(mean)).collect())
}
