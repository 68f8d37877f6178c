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
        let (mut loss, mut notices) = (self.evaluate(&few, options.batch_size)?.loss, Vec::new());
        let mut attempt = |module: &mut Self, what: &str, updates: Updates| {
            if updates.is_empty() {
                return anyhow::Ok(());
            }
            let before = module.state.lock().tensors.clone();
            module.state.lock().tensors.extend(updates.into_iter().map(|(name, tensor)| (name, tensor.into())));
            match module.evaluate(&few, options.batch_size).map(|scores| scores.loss) {
                Ok(new) if new < loss => notices
                    .push(format!("{what} lowers the loss from {:.4} to {new:.4}", std::mem::replace(&mut loss, new))),
                _ => {
                    module.state.lock().tensors = before;
                    notices.push(format!("{what} does not lower the loss, and is left out"));
                }
            }
            Ok(())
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
            let mut updates = if of_weights { subject.refit_weights() } else { subject.refit_activations()? };
            updates.retain(|(name, new)| tensors[name] != *new);
            attempt(
                self,
                &format!("re-fitting the ranges of the {}", if of_weights { "weights" } else { "activations" }),
                updates,
            )?;
        }
        if has_batch_norm {
            let tensors = self.state.snapshot()?.tensors;
            let model = qat_passes::export::export(&self.folder.source()?, &description, &tensors)?;
            let many = data.sample(self.data_inputs(), options.batch_size.saturating_mul(BATCH_NORM_BATCHES))?;
            let mut updates = estimate_batch_norm(&model, &many.arrays, options.batch_size, &device)?;
            updates.retain(|(name, new)| tensors.get(name).is_some_and(|old| old.shape() == new.shape()));
            attempt(self, "re-estimating BatchNormalization", updates)?;
        }
        Ok(notices)
    }
}
