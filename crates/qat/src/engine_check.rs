//! Checks a model in the user's own onnxruntime, before it is written.

use std::path::Path;

use anyhow::{Error, Result};
use qat_base::{ErrorKind, Monitor};
use qat_eval::Judge;
use qat_eval::engine::{Library, Session};
use qat_eval::scoring::{EngineScores, Evaluation, Interval, engine_scores};
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;
use qat_quantize::{QuantizeOptions, Target};

use crate::destination::Packaging;
use crate::error::unless_cancelled;

// Two right runtimes differ on a deep model by about as much as its quantization error: a value
// near a tie takes the other level, and that spreads. But they are equally far from the float
// model.

/// The error in the engine may be so many times ours.
const MAX_ERROR_RATIO: f64 = 1.25;
/// It may be greater by this much too, for what the engine's kernels round by themselves.
const ERROR_ALLOWANCE: f64 = 0.02;
/// Without a float model, outputs that are nearer than this to ours always pass.
const HARMLESS_DISTANCE: f64 = 0.1;
/// Others may have so many times our loss, where no accuracy tells more.
const MAX_LOSS_RATIO: f64 = 2.0;

/// The check of one job's models.
pub struct EngineCheck<'a> {
    library: Library,
    /// The option by which the user has allowed the engine to compute other values, if any.
    licence: Option<&'static str>,
    monitor: &'a dyn Monitor,
}

impl<'a> EngineCheck<'a> {
    /// Returns the check for a job with these options, if its target is onnxruntime and that is
    /// found.
    pub fn if_available(options: &QuantizeOptions, monitor: &'a dyn Monitor) -> Option<Self> {
        if options.target != Target::Ort {
            return None;
        }
        let library = Library::load().inspect_err(|error| {
            if Library::is_named() {
                monitor.notice(&format!("the result will not be checked: {error:#}"));
            }
        });
        let licence = if options.full_range && !options.reduce_range {
            Some("`reduce_range=false` allows on a CPU without VNNI")
        } else if options.accuracy_level == Some(4) {
            Some("`accuracy_level=4` allows")
        } else {
            None
        };
        Some(Self {
            library: library.ok()?,
            licence,
            monitor,
        })
    }

    /// Does what [`Self::verify`] does, and also times the float model, from `float_file` if that
    /// is given.
    pub fn measure(
        &self,
        judge: &Judge,
        subject: Subject,
        float_file: Option<&Path>,
    ) -> Result<Option<EngineScores>> {
        let Some(evaluation) = self.verify(judge, subject)? else {
            return Ok(None);
        };
        let float_latency_ms = match judge.float() {
            Some(float) => {
                unless_cancelled(judge.latency_in(&self.library, float, float_file))?.ok()
            }
            None => None,
        };
        Ok(Some(engine_scores(
            &self.library,
            evaluation,
            float_latency_ms,
        )))
    }

    /// Fails if the engine refuses the model, or does clearly worse with it than we do. Returns its
    /// scores there, unless the engine cannot run what the user gave either.
    pub fn verify(&self, judge: &Judge, subject: Subject) -> Result<Option<Evaluation>> {
        let original = judge.float().unwrap_or(subject.given);
        let theirs = match unless_cancelled(judge.score_in(&self.library, subject.model))? {
            Ok(scores) => scores,
            Err(error) => {
                let Err(cause) = unless_cancelled(judge.score_in(&self.library, original))? else {
                    return Err(refusal(&format!("{error:#}")));
                };
                self.monitor.notice(&format!(
                    "the result is not checked in onnxruntime, \
                     as the model that it comes from fails there too: {cause:#}"
                ));
                return Ok(None);
            }
        };
        let Some(difference) = self.difference(judge, subject, &theirs)? else {
            return Ok(Some(theirs));
        };
        let finding = format!(
            "onnxruntime {} computes other values than we do: {difference}",
            self.library.version()
        );
        let licence = self.licence.ok_or_else(|| refusal(&finding))?;
        self.monitor.notice(&format!("{finding}, as {licence}"));
        Ok(Some(theirs))
    }

    /// Fails if the engine cannot load one of the files that a joined model is written as.
    pub fn verify_parts(&self, packaging: &Packaging, model: &Model) -> Result<()> {
        for (source, part) in packaging.parts(model)?.unwrap_or_default() {
            if let Err(error) = Session::of_model(&self.library, &part)
                && Session::of_file(&self.library, source.as_ref()).is_ok()
            {
                return Err(refusal(&format!("what {source} has become: {error:#}")));
            }
        }
        Ok(())
    }

    /// Says how the engine's scores are worse than ours, if they are by more than chance.
    fn difference(
        &self,
        judge: &Judge,
        subject: Subject,
        theirs: &Evaluation,
    ) -> Result<Option<String>> {
        let ours = subject.scores;
        let Some(float) = judge.float() else {
            if !scores_worse(theirs, ours) {
                return Ok(None);
            }
            let distance = judge
                .against(subject.model)
                .score_in(&self.library, subject.model)?
                .error;
            return Ok((distance > Some(HARMLESS_DISTANCE)).then(|| {
                format!(
                    "the {} is {:.4} there, and {:.4} here",
                    ours.metric, theirs.value, ours.value
                )
            }));
        };
        let (Some(their_error), Some(our_error)) = (theirs.error, ours.error) else {
            return Ok(None);
        };
        let excess = excess_error(
            bounds(their_error, theirs.intervals.error),
            bounds(our_error, ours.intervals.error),
        );
        if excess <= 0.0 {
            return Ok(None);
        }
        // We compute a float16 model in float32, so even the float model errs in the engine.
        let of_float = unless_cancelled(judge.score_in(&self.library, float))?;
        let own_error = of_float.ok().and_then(|scores| scores.error);
        Ok((excess > 2.0 * own_error.unwrap_or(0.0)).then(|| {
            format!(
                "the error against the float model is {:.1}% there, and {:.1}% here",
                100.0 * their_error,
                100.0 * our_error
            )
        }))
    }
}

/// A model to check.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub model: &'a AnalyzedModel,
    /// Its scores on our runtime.
    pub scores: &'a Evaluation,
    /// The model that the user gave.
    pub given: &'a AnalyzedModel,
}

fn refusal(reason: &str) -> Error {
    ErrorKind::Engine.error(format!(
        "the quantized model fails its check, so it was not written: {reason}; \
         `no_engine_check` writes it anyway"
    ))
}

/// Returns the least and the most that an error may be. One sample has no interval, and says
/// little.
fn bounds(error: f64, interval: Option<Interval>) -> Interval {
    interval.unwrap_or([error / 2.0, error * 2.0])
}

/// Returns by how much the engine's error is surely above what ours allows.
fn excess_error([their_least, _]: Interval, [_, our_most]: Interval) -> f64 {
    their_least - (MAX_ERROR_RATIO * our_most + ERROR_ALLOWANCE)
}

/// Whether the labels show the engine to be worse, by more than chance.
fn scores_worse(theirs: &Evaluation, ours: &Evaluation) -> bool {
    match (theirs.intervals.accuracy, ours.intervals.accuracy) {
        (Some([_, their_most]), Some([our_least, _])) => their_most < our_least,
        _ => theirs.loss > MAX_LOSS_RATIO * ours.loss,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_that_is_surely_greater_is_in_excess() {
        let disagrees = |theirs, ours| excess_error(theirs, ours) > 0.0;
        // A kernel that saturates.
        assert!(disagrees([0.41, 0.46], [0.22, 0.25]));
        assert!(disagrees([0.05, 0.06], [0.004, 0.005]));
        // Other levels near ties; a kernel's own rounding; too few samples to tell.
        assert!(!disagrees([0.25, 0.28], [0.22, 0.25]));
        assert!(!disagrees([0.011, 0.012], [0.0, 0.0]));
        assert!(!disagrees(bounds(0.4, None), bounds(0.2, None)));
    }
}
