//! What makes a better start than the initial checkpoint, without a training step.

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use qat_graph::Tensor;
use qat_quantize::recovery::{Refit, Subject, Updates, estimate_batch_norm};
use qat_ranks::Group;
use qat_store::{Checkpoint, GraphFile};

use crate::memory::with_fitting_batch;
use crate::scoring::Scoring;
use crate::{Dataset, Module, TrainOptions};

/// At most so many, and no more than this share of what the run trains on.
const REFIT_SAMPLES: [usize; 2] = [64, 256];
const SHARE: usize = 16;
/// All activations of a batch are held at once.
pub const PROBE_BATCH: usize = 16;
const BATCH_NORM_BATCHES: usize = 50;
/// The inner activations are also tried in so many groups.
const GROUPS: usize = 4;
const MOST_LAST_GROUPS: usize = 8;

/// Keeps a change only if it lowers the loss on some of the training data.
struct Trials<'a> {
    module: &'a mut Module,
    data: &'a Dataset,
    scoring: Scoring,
    loss: f64,
    tried: usize,
    notices: Vec<String>,
}

impl Module {
    /// Returns what came of each change. Rank 0 does the work, and the others take over its state.
    pub(super) fn improve_start(
        &mut self,
        data: &Dataset,
        options: &TrainOptions,
        ranks: &Group,
    ) -> Result<Vec<String>> {
        let changes = ranks.led("improves the start", || self.try_changes(data, &options.for_one_of(ranks)))?;
        if !changes.is_empty()
            && let Some(bytes) =
                ranks.send_from_lead("passes the start on", || self.state.to_bytes().map_err(Into::into))?
        {
            let tensors = Checkpoint::from_bytes(&bytes)?.tensors.into_iter();
            self.state.lock().tensors.extend(tensors.map(|(name, tensor)| (name, tensor.into())));
        }
        Ok(changes)
    }

    fn try_changes(&mut self, data: &Dataset, options: &TrainOptions) -> Result<Vec<String>> {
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
        let (data, inputs, scoring) =
            (self.objective().adapted(data), self.data_inputs().to_vec(), options.loss_scoring(Group::alone()));
        let trained = usize::try_from(options.total_steps(data.arrays.select(&inputs)?.count()?)).unwrap_or(usize::MAX);
        let few = self.judging_sample(
            &data,
            (trained.saturating_mul(options.batch_size) / SHARE).clamp(REFIT_SAMPLES[0], REFIT_SAMPLES[1]),
        )?;
        let loss = self.score(&few, scoring)?.loss;
        let mut trials = Trials { module: self, data: &few, scoring, loss, tried: 0, notices: Vec::new() };
        for of_weights in [false, true].into_iter().filter(|_| options.refit) {
            let tensors = &trials.module.state.snapshot()?.tensors;
            let subject = Subject {
                graph: &graph,
                description: &description,
                tensors,
                data: &few.arrays,
                batch_size: PROBE_BATCH,
                device: &device,
                monitor: &qat_base::Silent,
            };
            if of_weights {
                let updates = changed(subject.refit_weights(), tensors);
                trials.attempt("re-fitting the ranges of the weights", |trials| _ = trials.keep_if_better(updates));
            } else {
                let refits = with_fitting_batch(PROBE_BATCH, |batch_size| {
                    Subject { batch_size, ..subject }.refit_activations()
                })?;
                trials.attempt("re-fitting the ranges of the activations", |trials| trials.refit(refits, tensors));
            }
        }
        if has_batch_norm {
            let tensors = trials.module.state.snapshot()?.tensors;
            let model = qat_passes::export::export(&trials.module.folder.source()?, &description, &tensors)?;
            let many = data.sample(&inputs, options.batch_size.saturating_mul(BATCH_NORM_BATCHES))?;
            let mut updates = with_fitting_batch(options.part_size(), |batch_size| {
                estimate_batch_norm(&model, &description.scope, &many.arrays, batch_size, &device, &qat_base::Silent)
            })?;
            updates.retain(|(name, new)| tensors.get(name).is_some_and(|old| old.shape() == new.shape()));
            trials.attempt("re-estimating BatchNormalization", |trials| _ = trials.keep_if_better(updates));
        }
        Ok(trials.notices)
    }
}

fn changed(mut updates: Updates, tensors: &IndexMap<String, Tensor>) -> Updates {
    updates.retain(|(name, new)| tensors[name] != *new);
    updates
}

impl Trials<'_> {
    fn attempt(&mut self, what: &str, change: impl FnOnce(&mut Self)) {
        let (before, tried) = (self.loss, self.tried);
        change(self);
        if self.loss < before {
            self.notices.push(format!("{what} lowers the loss from {before:.4} to {:.4}", self.loss));
        } else if self.tried > tried {
            self.notices.push(format!("{what} does not lower the loss, and is left out"));
        }
    }

    fn keep_if_better(&mut self, updates: Updates) -> bool {
        if updates.is_empty() {
            return false;
        }
        self.tried += 1;
        let before = self.module.state.lock().tensors.clone();
        self.module.state.lock().tensors.extend(updates.into_iter().map(|(name, tensor)| (name, tensor.into())));
        let lower =
            self.module.score(self.data, self.scoring).ok().map(|scores| scores.loss).filter(|&loss| loss < self.loss);
        match lower {
            Some(loss) => self.loss = loss,
            None => self.module.state.lock().tensors = before,
        }
        lower.is_some()
    }

    /// First all inner ranges together, then each group of them the other way, then those that no layer follows.
    fn refit(&mut self, mut refits: Vec<Refit>, old: &IndexMap<String, Tensor>) {
        refits.retain(|refit| refit.choices.iter().any(|updates| !changed(updates.clone(), old).is_empty()));
        let (last, inner): (Vec<Refit>, Vec<Refit>) = refits.into_iter().partition(|refit| refit.is_last);
        let together = |refits: &[Refit], choice: usize| {
            refits.iter().flat_map(|refit| refit.choices[choice].clone()).collect::<Updates>()
        };
        let choices = 0..last.iter().chain(&inner).next().map_or(0, |refit| refit.choices.len());
        let best = choices
            .clone()
            .fold(None, |best, choice| self.keep_if_better(together(&inner, choice)).then_some(choice).or(best));
        for group in inner.chunks(inner.len().div_ceil(GROUPS).max(1)).filter(|_| inner.len() > 1) {
            let fitted = together(group, best.unwrap_or(0));
            let undone = || fitted.iter().map(|(name, _)| (name.clone(), old[name].clone())).collect();
            self.keep_if_better(if best.is_some() { undone() } else { fitted.clone() });
        }
        for group in last.chunks(last.len().div_ceil(MOST_LAST_GROUPS).max(1)) {
            // Each choice clips more than the one before.
            _ = choices.clone().all(|choice| self.keep_if_better(together(group, choice)));
        }
    }
}
