//! Tells a state that training has ruined from one that is only a little worse than its start.

use anyhow::Result;
use qat_base::ErrorKind;
use qat_eval::scoring::Evaluation;

use super::Run;

/// A share, such as an accuracy, may fall by this much, or on few samples by twice its largest
/// standard error.
const MAX_DROP: f64 = 0.05;

impl<D> Run<'_, D> {
    /// If the latest scores on the eval data are far worse than those before the first step,
    /// returns the two in words.
    pub(super) fn setback(&self) -> Option<String> {
        let latest = self.evaluation.as_ref()?;
        let &(step, first_loss, first_value) = self.reporter.history.scores.first()?;
        let first = first_value.unwrap_or(first_loss);
        let is_setback = step == 0 && latest.loss > first_loss && is_far_worse(latest, first);
        let Evaluation { metric, value, .. } = latest;
        is_setback
            .then(|| format!("the {metric} on the eval data went from {first:.4} to {value:.4}"))
    }

    /// Fails if the run has ended in a setback. `finetune` judges its result itself.
    pub(super) fn refuse_setback(&mut self) -> Result<()> {
        let (Some(setback), None) = (self.setback(), &self.job.finetuning) else {
            return Ok(());
        };
        self.reporter.finish()?;
        Err(ErrorKind::Diverged.error(format!(
            "the result is far worse than the start, so it was not saved: {setback}; \
             lower `lr`, or add `keep_best`"
        )))
    }
}

/// Whether the metric has got far worse since it had the value `first`.
fn is_far_worse(latest: &Evaluation, first: f64) -> bool {
    if latest.metric.is_share() {
        first - latest.value > MAX_DROP.max((latest.samples as f64).powf(-0.5))
    } else {
        latest.value - first > first.abs()
    }
}
