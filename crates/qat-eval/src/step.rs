//! What one run of a graph with a loss returns.

use anyhow::{Context, Result};
use qat_data::Part;
use qat_passes::loss::{LOSS, LOSS_TERMS};
use qat_runtime::Buffer;

use crate::data::NamedTensors;
use crate::joining::Joiner;

/// The loss of a batch and the graph's other outputs, in host memory.
#[derive(Clone, Debug)]
pub struct StepResult {
    /// The mean loss of the batch.
    pub loss: f32,
    /// How many terms that mean is over.
    pub loss_terms: u64,
    /// All other outputs.
    pub outputs: NamedTensors,
}

impl StepResult {
    /// Fetches a graph's outputs from their device, and sets the loss apart.
    pub fn download(outputs: impl IntoIterator<Item = (String, Buffer)>) -> Result<Self> {
        let mut outputs = download(outputs)?;
        let mut take_scalar = |name: &str| {
            let value = outputs
                .shift_remove(name)
                .and_then(|tensor| tensor.to_f64().pop());
            value.with_context(|| not_returned(name))
        };
        let loss = take_scalar(LOSS)? as f32;
        let loss_terms = take_scalar(LOSS_TERMS)? as u64;
        Ok(Self {
            loss,
            loss_terms,
            outputs,
        })
    }

    /// Makes the result of a batch from those of its parts.
    pub fn join(parts: &[Part], mut results: Vec<Self>) -> Result<Self> {
        if results.len() == 1 {
            return Ok(results.remove(0));
        }
        let loss_terms: u64 = results.iter().map(|result| result.loss_terms).sum();
        let loss_sum: f64 = results
            .iter()
            .map(|result| f64::from(result.loss) * result.loss_terms as f64)
            .sum();
        let mut joiner = Joiner::default();
        for (part, result) in parts.iter().zip(results) {
            joiner.add(part, result.outputs);
        }
        Ok(Self {
            loss: (loss_sum / loss_terms.max(1) as f64) as f32,
            loss_terms,
            outputs: joiner.finish()?,
        })
    }
}

/// Fetches named buffers from their device.
pub fn download(outputs: impl IntoIterator<Item = (String, Buffer)>) -> Result<NamedTensors> {
    outputs
        .into_iter()
        .map(|(name, buffer)| Ok((name, buffer.into_host()?)))
        .collect()
}

/// Returns the message for a stored graph that lacks an output.
pub fn not_returned(name: &str) -> String {
    format!("the graph does not return '{name}'; run qat-gen again")
}
