//! The best state of a run so far, by the eval data.

use super::state::Saved;
use crate::{Evaluation, Module};

pub struct Best {
    /// The initial state's share of right answers, which a better one must reach.
    pub least_share: Option<f64>,
    pub evaluation: Evaluation,
    pub state: Saved,
}

impl Best {
    pub fn new(module: &Module, evaluation: Evaluation) -> Self {
        Self { least_share: evaluation.share_right(), evaluation, state: module.state.lock().saved() }
    }

    /// The loss decides, as on a few hundred samples the accuracy is mostly noise.
    pub fn consider(&mut self, module: &Module, evaluation: &Evaluation) {
        if evaluation.loss < self.evaluation.loss && evaluation.share_right() >= self.least_share {
            (self.evaluation, self.state) = (evaluation.clone(), module.state.lock().saved());
        }
    }
}
