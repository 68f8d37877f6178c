//! Keeps the best state of a run so far, by the eval data.

use anyhow::Result;
use qat_eval::scoring::{Evaluation, Metric, is_better, merit, min_merit};
use qat_passes::loss::LossKind;

use crate::module::Module;
use crate::state::Snapshot;

/// The best state so far, and its scores.
pub struct Best {
    /// The merit that a better state must reach. `None` if the metric decides.
    pub min_merit: Option<f64>,
    pub evaluation: Evaluation,
    pub state: Snapshot,
}

impl Best {
    /// Starts with the module's present state, which has these scores.
    ///
    /// Unless the user has chosen a metric, the loss decides, as on a few hundred samples an
    /// accuracy is mostly noise.
    pub fn new(module: &Module, evaluation: Evaluation, chosen_metric: Option<Metric>) -> Self {
        let is_distilled = module.objective().loss == LossKind::Distill;
        Self {
            min_merit: chosen_metric
                .is_none()
                .then(|| min_merit(&evaluation, is_distilled)),
            evaluation,
            state: module.state.lock().snapshot(),
        }
    }

    /// Takes the module's present state, if its scores are better.
    pub fn consider(&mut self, module: &Module, evaluation: &Evaluation) -> Result<()> {
        let wins = match self.min_merit {
            Some(min_merit) => {
                evaluation.loss < self.evaluation.loss && merit(evaluation) >= min_merit
            }
            None => is_better(evaluation, &self.evaluation),
        };
        if wins {
            self.evaluation = evaluation.clone();
            self.state = module.state.lock().snapshot();
            module.detach(&mut self.state)?;
        }
        Ok(())
    }
}
