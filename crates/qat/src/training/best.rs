//! The best state of a run so far, by the eval data.

use super::state::Saved;
use crate::{Evaluation, Module};

pub struct Best {
    /// The initial state's merit, which a better one must reach. `None` if the metric alone decides.
    pub least_merit: Option<f64>,
    pub evaluation: Evaluation,
    pub state: Saved,
}

impl Best {
    /// Unless the user has chosen the metric, the loss decides, as on a few hundred samples an accuracy is mostly noise.
    pub fn new(module: &Module, evaluation: Evaluation, is_chosen: bool) -> Self {
        Self { least_merit: (!is_chosen).then(|| evaluation.merit()), evaluation, state: module.state.lock().saved() }
    }

    pub fn consider(&mut self, module: &Module, evaluation: &Evaluation) {
        let is_better = match self.least_merit {
            Some(least) => evaluation.loss < self.evaluation.loss && evaluation.merit() >= least,
            None => evaluation.is_better_than(&self.evaluation),
        };
        if is_better {
            (self.evaluation, self.state) = (evaluation.clone(), module.state.lock().saved());
        }
    }
}
