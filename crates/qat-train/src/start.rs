//! Makes a better start than the initial checkpoint, without a training step.
//!
//! It re-fits the quantizers' ranges, and re-estimates the statistics of BatchNormalization. Each
//! change is a trial, which stays only if it lowers the loss on some of the training data.

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use qat_base::{ErrorKind, Monitor, Stage, Within, numbers};
use qat_calibration::{CalibrationContext, Refit, Updates, estimate_batch_norm};
use qat_data::Dataset;
use qat_eval::data::subsample;
use qat_eval::scoring::{Metric, Scoring};
use qat_graph::Tensor;
use qat_passes::analysis::AnalyzedModel;
use qat_ranks::Group;
use qat_runtime::memory::{PROBE_BATCH_SIZE, with_fitting_batch};
use qat_store::{Checkpoint, GraphFile};

use crate::module::Module;
use crate::options::{TrainOptions, part_size, total_steps};
use crate::trainer::Trainer;

/// The trials use one sample for so many that the run trains on, within the limits below.
const TRAINED_PER_TRIAL_SAMPLE: usize = 16;
const MIN_SAMPLES: usize = 64;
const MAX_SAMPLES: usize = 256;
/// BatchNormalization is measured on so many batches.
const BATCH_NORM_BATCHES: usize = 50;
/// The activations between layers are also tried in so many groups.
const INNER_GROUPS: usize = 4;
/// The activations that no layer follows are tried in at most so many groups.
const MAX_LAST_GROUPS: usize = 8;

/// Makes the changes that the options ask for, and returns a notice on what came of each.
///
/// Rank 0 does the work, and the others take over its state.
pub fn improve_start<D>(
    trainer: &mut Trainer,
    data: &Dataset,
    options: &TrainOptions<D>,
    monitor: &dyn Monitor,
) -> Result<Vec<String>> {
    let Trainer { module, ranks, .. } = trainer;
    let batch_size = part_size(options, ranks.size());
    let notices = ranks.run_on_root("improves the start", || {
        try_changes(module, data, options, batch_size, monitor)
    })?;
    if !notices.is_empty()
        && let Some(bytes) = ranks.broadcast_from_root("passes the start on", || {
            module.state.to_checkpoint()?.to_bytes()
        })?
    {
        module
            .state
            .lock()
            .set_tensors(Checkpoint::from_bytes(&bytes)?.tensors);
    }
    Ok(notices)
}

fn try_changes<D>(
    module: &mut Module,
    data: &Dataset,
    options: &TrainOptions<D>,
    batch_size: usize,
    monitor: &dyn Monitor,
) -> Result<Vec<String>> {
    ensure!(
        module.folder.description().learns_scales() || !options.refit,
        ErrorKind::InvalidOption.error(
            "`refit` changes learned scales, and there are none; \
             generate the artifacts with `learn_scales`"
        )
    );
    let has_batch_norm = options.reestimate_batch_norm
        && module
            .folder
            .source()?
            .graph
            .nodes
            .iter()
            .any(|node| node.is("BatchNormalization"));
    if !options.refit && !has_batch_norm {
        return Ok(Vec::new());
    }

    let data = module.objective().adapted(data);
    let inputs = module.data_inputs().to_vec();
    let steps =
        usize::try_from(total_steps(options, data.select(&inputs)?.count()?)).unwrap_or(usize::MAX);
    let affordable = steps.saturating_mul(options.batch_size) / TRAINED_PER_TRIAL_SAMPLE;
    let few = module.judging_sample(&data, affordable.clamp(MIN_SAMPLES, MAX_SAMPLES))?;
    let scoring = Scoring {
        batch_size,
        metric: Some(Metric::Loss),
        ranks: Group::alone(),
        monitor: &after_trials(monitor, 0),
    };
    let loss = module.score(&few, scoring)?.loss;
    let mut trials = Trials {
        module,
        data: &few,
        scoring,
        monitor,
        loss,
        count: 0,
        notices: Vec::new(),
    };
    if options.refit {
        trials.refit()?;
    }
    if has_batch_norm {
        let many = subsample(
            &data,
            &inputs,
            options.batch_size.saturating_mul(BATCH_NORM_BATCHES),
        )?;
        trials.reestimate_batch_norm(&many)?;
    }
    Ok(trials.notices)
}

/// Returns the monitor for the trial after so many. How many follow depends on how it goes.
fn after_trials(monitor: &dyn Monitor, done: usize) -> Within<'_> {
    Within {
        monitor,
        stage: Stage::Refitting,
        done,
        total: done + 1,
    }
}

/// A series of changes to a module's state, of which those stay that lower the loss.
struct Trials<'a> {
    module: &'a mut Module,
    /// The samples that judge each change.
    data: &'a Dataset,
    scoring: Scoring<'a>,
    monitor: &'a dyn Monitor,
    /// The lowest loss so far, which is that of the present state.
    loss: f64,
    /// How many changes have been tried.
    count: usize,
    notices: Vec<String>,
}

impl Trials<'_> {
    /// Re-fits the ranges of the activations, and then those of the weights.
    fn refit(&mut self) -> Result<()> {
        let graph = self.module.folder.graph(GraphFile::Eval)?;
        let description = self.module.folder.description().clone();
        let device = self.module.device.clone();
        let tensors = self.module.state.to_checkpoint()?.tensors;
        let context = CalibrationContext {
            graph: &graph,
            description: &description,
            tensors: &tensors,
            data: self.data,
            batch_size: PROBE_BATCH_SIZE,
            device: &device,
            monitor: self.monitor,
        };
        let refits = with_fitting_batch(PROBE_BATCH_SIZE, |batch_size| {
            CalibrationContext {
                batch_size,
                ..context
            }
            .refit_activations()
        })?;
        self.attempt("re-fitting the ranges of the activations", |trials| {
            trials.try_refits(refits, &tensors)
        })?;

        let tensors = self.module.state.to_checkpoint()?.tensors;
        let mut updates = CalibrationContext {
            tensors: &tensors,
            ..context
        }
        .refit_weights();
        updates.retain(|(name, new)| tensors[name] != *new);
        self.attempt("re-fitting the ranges of the weights", |trials| {
            trials.keep_if_better(updates).map(drop)
        })
    }

    fn reestimate_batch_norm(&mut self, data: &Dataset) -> Result<()> {
        let Module {
            folder,
            device,
            state,
            ..
        } = &*self.module;
        let description = folder.description();
        let tensors = state.to_checkpoint()?.tensors;
        let model = qat_passes::export::export(&folder.source()?, description, &tensors)?;
        let model = AnalyzedModel::new(model, description.scope.clone());
        let mut updates = with_fitting_batch(self.scoring.batch_size, |batch_size| {
            estimate_batch_norm(&model, data, batch_size, device, self.monitor)
        })?;
        updates.retain(|(name, new)| {
            tensors
                .get(name)
                .is_some_and(|old| old.shape() == new.shape())
        });
        self.attempt("re-estimating BatchNormalization", |trials| {
            trials.keep_if_better(updates).map(drop)
        })
    }

    /// Runs the trials of one method, and adds a notice that says `what` came of it.
    fn attempt(&mut self, what: &str, method: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let loss_before = self.loss;
        let count_before = self.count;
        method(self)?;
        if self.loss < loss_before {
            self.notices.push(format!(
                "{what} lowers the loss from {} to {}",
                numbers::loss(loss_before),
                numbers::loss(self.loss)
            ));
        } else if self.count > count_before {
            self.notices
                .push(format!("{what} does not lower the loss, and is left out"));
        }
        Ok(())
    }

    /// Tries one change, and returns whether it stays.
    fn keep_if_better(&mut self, updates: Updates) -> Result<bool> {
        if updates.is_empty() {
            return Ok(false);
        }
        let monitor = &after_trials(self.monitor, self.count);
        monitor.report()?;
        self.count += 1;
        let before = self.module.state.lock().snapshot();
        self.module.state.lock().set_tensors(updates);
        match self.module.score(
            self.data,
            Scoring {
                monitor,
                ..self.scoring
            },
        ) {
            Ok(scores) if scores.loss < self.loss => {
                self.loss = scores.loss;
                Ok(true)
            }
            _ => {
                self.module.state.lock().restore(before);
                // A job that was cancelled during the trial fails here.
                monitor.report()?;
                Ok(false)
            }
        }
    }

    /// Tries new ranges for the activations. `old` has the tensors as they were before.
    fn try_refits(&mut self, mut refits: Vec<Refit>, old: &IndexMap<String, Tensor>) -> Result<()> {
        refits.retain(|refit| {
            refit
                .choices
                .iter()
                .flatten()
                .any(|(name, new)| old[name] != *new)
        });
        let choices = 0..refits.first().map_or(0, |refit| refit.choices.len());
        let (last, inner): (Vec<Refit>, Vec<Refit>) =
            refits.into_iter().partition(|refit| refit.is_last);
        let together = |refits: &[Refit], choice: usize| -> Updates {
            refits
                .iter()
                .flat_map(|refit| refit.choices[choice].clone())
                .collect()
        };

        // First all inner ranges together.
        let mut best = None;
        for choice in choices.clone() {
            if self.keep_if_better(together(&inner, choice))? {
                best = Some(choice);
            }
        }
        // Then each group of them the other way: undone if all were changed, and changed if not.
        if inner.len() > 1 {
            for group in inner.chunks(inner.len().div_ceil(INNER_GROUPS)) {
                let mut updates = together(group, best.unwrap_or(0));
                if best.is_some() {
                    for (name, tensor) in &mut updates {
                        *tensor = old[&*name].clone();
                    }
                }
                self.keep_if_better(updates)?;
            }
        }
        // Then those that no layer follows. Each choice clips more than the one before.
        for group in last.chunks(last.len().div_ceil(MAX_LAST_GROUPS).max(1)) {
            for choice in choices.clone() {
                if !self.keep_if_better(together(group, choice))? {
                    break;
                }
            }
        }
        Ok(())
    }
}
