//! What makes a better start than the initial checkpoint, without a training step.

use anyhow::{Result, ensure};
use qat_quantize::recovery::{Subject, Updates, estimate_batch_norm};
use qat_store::GraphFile;

use crate::{Dataset, Module, TrainOptions};

const REFIT_SAMPLES: usize = 256;
/// All activations of a batch are held at once.
pub const PROBE_BATCH: usize = 16;
const BATCH_NORM_BATCHES: usize = 50;

impl Module {
    /// Each change is kept only if it lowers the loss on some of the training data. Returns what came of each.
    pub(super) fn improve_start(&mut self, data: &Dataset, options: &TrainOptions) -> Result<Vec<String>> {
        let description = self.folder.description().clone();
        let learns_scales = description.quantizers.iter().any(|q| description.parameters.contains(&q.scale));
        ensure!(
            learns_scales || !options.refit,
            "--refit changes learned scales, and there are none; use `qat-gen --learn-scales`"
        );
        let has_batch_norm = options.reestimate_batch_norm
            && self.folder.source()?.graph.nodes.iter().any(|node| node.is("BatchNormalization"));
        if !options.refit && !has_batch_norm {
            return Ok(Vec::new());
        }
        let (graph, device) = (self.folder.graph(GraphFile::Eval)?, self.device.runtime.clone());
        let few = data.sample(self.data_inputs(), REFIT_SAMPLES)?;
        let (mut loss, mut notices) = (self.evaluate(&few, options.part_size())?.loss, Vec::new());
        let mut attempt = |module: &mut Self, what: &str, choices: Vec<Updates>| {
            let before = loss;
            if choices.iter().any(|updates| !updates.is_empty()) {
                loss = module.take_best(choices, before, &few, options.part_size());
                notices.push(match loss < before {
                    true => format!("{what} lowers the loss from {before:.4} to {loss:.4}"),
                    false => format!("{what} does not lower the loss, and is left out"),
                });
            }
        };
        for of_weights in [false, true].into_iter().filter(|_| options.refit) {
            let tensors = &self.state.snapshot()?.tensors;
            let subject = Subject {
                graph: &graph,
                description: &description,
                tensors,
                data: &few.arrays,
                batch_size: PROBE_BATCH,
                device: &device,
            };
            let mut choices = if of_weights { vec![subject.refit_weights()] } else { subject.refit_activations()? };
            choices.iter_mut().for_each(|updates| updates.retain(|(name, new)| tensors[name] != *new));
            let noun = if of_weights { "weights" } else { "activations" };
            attempt(self, &format!("re-fitting the ranges of the {noun}"), choices);
        }
        if has_batch_norm {
            let tensors = self.state.snapshot()?.tensors;
            let model = qat_passes::export::export(&self.folder.source()?, &description, &tensors)?;
            let many = data.sample(self.data_inputs(), options.batch_size.saturating_mul(BATCH_NORM_BATCHES))?;
            let mut updates = estimate_batch_norm(&model, &many.arrays, options.part_size(), &device)?;
            updates.retain(|(name, new)| tensors.get(name).is_some_and(|old| old.shape() == new.shape()));
            attempt(self, "re-estimating BatchNormalization", vec![updates]);
        }
        Ok(notices)
    }

    /// Makes the change that gives the least loss, if that is under the present one. Returns the loss as it then is.
    fn take_best(&mut self, choices: Vec<Updates>, mut loss: f64, data: &Dataset, batch_size: usize) -> f64 {
        let start = self.state.lock().tensors.clone();
        let mut best = start.clone();
        for updates in choices.into_iter().filter(|updates| !updates.is_empty()) {
            let mut changed = start.clone();
            changed.extend(updates.into_iter().map(|(name, tensor)| (name, tensor.into())));
            self.state.lock().tensors = changed.clone();
            if let Some(scores) = self.evaluate(data, batch_size).ok().filter(|scores| scores.loss < loss) {
                (best, loss) = (changed, scores.loss);
            }
        }
        self.state.lock().tensors = best;
        loss
    }
}
