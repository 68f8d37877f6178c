//! Measures the statistics of BatchNormalization anew, since quantized weights have shifted them.

use anyhow::Result;
use qat_base::{Monitor, Stage};
use qat_data::Dataset;
use qat_graph::Tensor;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::batch_norm::with_batch_statistics;
use qat_runtime::Device;

use crate::context::Updates;
use crate::probe::{Probe, Progress};

/// Returns a new mean and variance for each BatchNormalization in the model's scope, as plain means
/// over the batches.
///
/// The model runs with its quantizers on, and every layer normalizes by its batch's own statistics.
pub fn estimate_batch_norm(
    model: &AnalyzedModel,
    data: &Dataset,
    batch_size: usize,
    device: &Device,
    monitor: &dyn Monitor,
) -> Result<Updates> {
    let (graph, statistics) = with_batch_statistics(&model.fused()?.graph)?;
    if statistics.is_empty() {
        return Ok(Updates::new());
    }
    let measured: Vec<&str> = statistics
        .iter()
        .map(|statistic| statistic.measured.as_str())
        .collect();
    let progress = Progress::new(monitor, Stage::Refitting, 1);
    let mut channel_sums = vec![Vec::new(); statistics.len()];
    let mut batches = 0.0;
    Probe::new(&graph, &measured, data, device)?.for_each(
        batch_size,
        &progress,
        |_, tensors| {
            for (sums, tensor) in channel_sums.iter_mut().zip(tensors) {
                sums.resize(tensor.len(), 0.0);
                for (sum, value) in sums.iter_mut().zip(tensor.to_f64()) {
                    *sum += value;
                }
            }
            batches += 1.0;
            Ok(())
        },
    )?;

    let mut updates = Updates::new();
    for (statistic, sums) in statistics.into_iter().zip(channel_sums) {
        let means = sums.iter().map(|sum| (sum / batches) as f32).collect();
        updates.push((statistic.stored, Tensor::from_f32(&[sums.len()], means)));
    }
    Ok(updates)
}
