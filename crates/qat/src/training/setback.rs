//! Tells a state that training has ruined from one that is only a little worse than its start.

use super::run::Run;
use crate::{Evaluation, Metric};

/// A share, such as an accuracy, may fall by this much, or on few samples by twice its largest standard error.
const MAX_DROP: f64 = 0.05;

impl Run<'_> {
    /// If the latest scores on the eval data are far worse than those before the first step, the two in words.
    pub fn setback(&self) -> Option<String> {
        let latest = self.evaluation.as_ref()?;
        let &(_, first_loss, first_value) = self.reporter.history.scores.first().filter(|(step, ..)| *step == 0)?;
        let first = first_value.unwrap_or(first_loss);
        let Evaluation { metric, value, .. } = latest;
        (latest.loss > first_loss && is_far_worse(latest, first))
            .then(|| format!("the {metric} on the eval data went from {first:.4} to {value:.4}"))
    }
}

/// `first` is the value that the same metric had at the start.
fn is_far_worse(latest: &Evaluation, first: f64) -> bool {
    match latest.metric {
        Metric::Loss | Metric::Perplexity => latest.value - first > first.abs(),
        _ => first - latest.value > MAX_DROP.max((latest.samples as f64).powf(-0.5)),
    }
}
