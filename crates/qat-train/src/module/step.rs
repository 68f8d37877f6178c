//! Runs the training graph: forward and backward on one batch, whole or in parts.

use std::collections::HashMap;

use anyhow::{Context, Result};
use qat_data::Part;
use qat_eval::data::NamedTensors;
use qat_eval::step::{StepResult, not_returned};
use qat_graph::Tensor;
use qat_passes::loss::{LOSS, LOSS_TERMS};
use qat_runtime::{Buffer, Device, ensure_finite_loss};

use super::{Module, bind};

/// Gradients by the names of their parameters.
pub(super) type Gradients = HashMap<String, Buffer>;

/// The loss of a step that may still be running on a GPU.
pub struct PendingLoss {
    /// The mean loss, a float scalar.
    pub loss: Buffer,
    /// The number of its terms, an integer scalar.
    pub terms: Buffer,
}

impl PendingLoss {
    /// Wraps a loss that is known already.
    pub fn known(loss: f32, terms: u64) -> Self {
        Self {
            loss: Tensor::scalar(loss).into(),
            terms: Tensor::from_i64(&[], vec![terms as i64]).into(),
        }
    }
}

/// The training graph's outputs, sorted by what becomes of them.
#[derive(Default)]
struct TrainingOutputs {
    gradients: Gradients,
    /// The next values of running statistics, by the statistics' names.
    statistics: Vec<(String, Buffer)>,
    /// The loss and any extra outputs.
    others: Vec<(String, Buffer)>,
}

impl Module {
    /// Runs forward and backward on a batch that the user made, and adds the gradients to the
    /// state's. A loss that is not finite is an error, and adds nothing.
    pub fn train_step(&mut self, batch: &NamedTensors) -> Result<StepResult> {
        self.ensure_has_loss()?;
        let (batch, weights) = self.objective().parts(batch, self.class_weights.as_ref())?;
        self.weigh_training_graph(weights)?;
        self.add_gradients(&batch)
    }

    /// Makes the next training step overwrite the gradients. They stay readable until then.
    pub fn lazy_reset_grad(&mut self) {
        self.state.lock().reset_pending = true;
    }

    /// Adds a batch's gradients to the state's. The batch has a tensor of the right type for each
    /// input that is fed.
    pub(crate) fn add_gradients(&mut self, batch: &[Part]) -> Result<StepResult> {
        loop {
            match self.add_gradients_in_parts(batch) {
                Err(error) => self.split_further_after(error, batch)?,
                result => return result,
            }
        }
    }

    fn add_gradients_in_parts(&mut self, batch: &[Part]) -> Result<StepResult> {
        let shared = self.state.clone();
        let state = &mut *shared.lock();
        if state.reset_pending {
            release_all(&self.device, &mut state.gradients);
        }
        let mut results = Vec::new();
        let mut gradients = Gradients::new();
        let mut terms = 0;
        let parts = self.split(batch);
        for part in &parts {
            let inputs = bind(&self.training.session, state, &self.fed_inputs, part)?;
            let outputs = self.training.session.run(inputs)?;
            let mut outputs = self.sort_outputs(outputs);
            let result = StepResult::download(outputs.others)?;
            ensure_finite_loss(result.loss)?;
            state.tensors.extend(outputs.statistics);
            // Our losses are means, so this is a running mean over the terms so far. An external
            // loss's gradients are scaled by its owner, and add up.
            terms += result.loss_terms;
            let share = result.loss_terms as f32 / terms.max(1) as f32;
            let weights = if self.is_external() {
                [1.0, 1.0]
            } else {
                [1.0 - share, share]
            };
            if let Some(gpu) = self.device.accelerator()
                && parts.len() > 1
                && results.is_empty()
            {
                for gradient in outputs.gradients.values_mut() {
                    *gradient = gpu.detached(gradient.clone())?;
                }
            }
            accumulate(&self.device, &mut gradients, outputs.gradients, weights)?;
            results.push(result);
        }
        let result = StepResult::join(&parts, results)?;
        accumulate(&self.device, &mut state.gradients, gradients, [1.0, 1.0])?;
        state.reset_pending = false;
        Ok(result)
    }

    /// Replaces the gradients by those of this batch, without waiting for a GPU.
    pub(crate) fn start_gradients(&mut self, batch: &[Part]) -> Result<PendingLoss> {
        self.lazy_reset_grad();
        if let Some(whole) = self.unsplit(batch) {
            match self.start_whole_batch(whole) {
                Err(error) => self.split_further_after(error, batch)?,
                loss => return loss,
            }
        }
        // The host weighs the parts by their terms, so it must wait for each.
        let result = self.add_gradients(batch)?;
        Ok(PendingLoss::known(result.loss, result.loss_terms))
    }

    fn start_whole_batch(&mut self, batch: &Part) -> Result<PendingLoss> {
        let state = &mut *self.state.lock();
        release_all(&self.device, &mut state.gradients);
        let inputs = bind(&self.training.session, state, &self.fed_inputs, batch)?;
        let outputs = self.training.session.start(inputs)?;
        let TrainingOutputs {
            gradients,
            statistics,
            others,
        } = self.sort_outputs(outputs);
        state.tensors.extend(statistics);
        state.gradients = gradients;
        state.reset_pending = false;
        let scalar = |name: &str| {
            let found = others.iter().find(|(output, _)| output == name);
            found
                .map(|(_, buffer)| buffer.clone())
                .with_context(|| not_returned(name))
        };
        Ok(PendingLoss {
            loss: scalar(LOSS)?,
            terms: scalar(LOSS_TERMS)?,
        })
    }

    fn sort_outputs(&self, buffers: Vec<Buffer>) -> TrainingOutputs {
        let mut outputs = TrainingOutputs::default();
        for (info, buffer) in self.training.session.graph().outputs.iter().zip(buffers) {
            if let Some(parameter) = self.parameter_of.get(&info.name) {
                outputs.gradients.insert(parameter.clone(), buffer);
            } else if let Some(statistic) = self.statistic_of.get(&info.name) {
                outputs.statistics.push((statistic.clone(), buffer));
            } else {
                outputs.others.push((info.name.clone(), buffer));
            }
        }
        outputs
    }
}

/// Gives the gradients' memory back to the device, for the next step to use.
pub(super) fn release_all(device: &Device, gradients: &mut Gradients) {
    for (_, gradient) in gradients.drain() {
        device.release(gradient);
    }
}

/// Replaces each total by a weighted sum of itself and the new gradient. A total that is not there
/// yet becomes the new gradient.
fn accumulate(
    device: &Device,
    totals: &mut Gradients,
    new: Gradients,
    weights: [f32; 2],
) -> Result<()> {
    for (name, gradient) in new {
        let total = match totals.remove(&name) {
            Some(earlier) => device.weighted_sum(earlier, gradient, weights)?,
            None => gradient,
        };
        totals.insert(name, total);
    }
    Ok(())
}
