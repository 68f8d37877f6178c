//! How the stages of a job report their progress, and learn that they should stop.

use std::fmt;

use anyhow::Result;

/// A part of a job that can take long. It displays as what the job is doing, such as `calibrating`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// Reading all of the data, to take its checksum and to find bad samples.
    CheckingData,
    /// Measuring the ranges of the activations.
    Calibrating,
    /// Measuring how much each value matters to the outputs, to equalize and round by that.
    Measuring,
    /// Rounding the weights, with their errors compensated.
    Rounding,
    /// Comparing the quantized model's outputs with the float model's, to find harmful quantizers.
    CheckingOutputs,
    /// Writing the training, eval and optimizer graphs.
    Generating,
    /// Fitting ranges and BatchNormalization statistics anew, before the first step.
    Refitting,
    /// Trying learning rates in short runs.
    SearchingLearningRate,
    /// Scoring a model on a dataset.
    Scoring,
    /// Measuring how long a model takes in an engine.
    Timing,
    /// Measuring the error of each quantizer and layer, for the report.
    MeasuringErrors,
    /// Having a model write its text for each sample, to train on or to score.
    Decoding,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CheckingData => "checking the data",
            Self::Calibrating => "calibrating",
            Self::Measuring => "measuring the layers",
            Self::Rounding => "rounding the weights",
            Self::CheckingOutputs => "checking the outputs",
            Self::Generating => "generating the training graphs",
            Self::Refitting => "re-fitting",
            Self::SearchingLearningRate => "searching for a learning rate",
            Self::Scoring => "scoring",
            Self::Decoding => "decoding",
            Self::Timing => "timing the model",
            Self::MeasuringErrors => "measuring each layer's error",
        })
    }
}

/// The side of a job's observer that its stages see. Call it only on the thread that runs the job.
pub trait Monitor {
    /// Reports that `done` of a stage's `total` units of work are done. `total` may be an estimate
    /// that changes. Call it about once a batch.
    ///
    /// Fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled) if the job should stop.
    /// The caller must pass that error on.
    fn progress(&self, stage: Stage, done: usize, total: usize) -> Result<()>;

    /// Tells the user of a decision or a doubt at once. What follows from the options alone is best
    /// said before the work starts. A text that is told again reaches the user only once.
    fn notice(&self, _text: &str) {}
}

/// The monitor of a job that nobody follows.
pub struct Silent;

impl Monitor for Silent {
    fn progress(&self, _: Stage, _: usize, _: usize) -> Result<()> {
        Ok(())
    }
}

/// The monitor of work that is one unit of a stage. It tells only where that stage stands, so that
/// the work can still be cancelled.
pub struct Within<'a> {
    /// The stage's monitor.
    pub monitor: &'a dyn Monitor,
    /// The stage.
    pub stage: Stage,
    /// How many of its units are done.
    pub done: usize,
    /// How many units it has.
    pub total: usize,
}

impl Within<'_> {
    /// Tells where the stage stands.
    pub fn report(&self) -> Result<()> {
        self.monitor.progress(self.stage, self.done, self.total)
    }
}

impl Monitor for Within<'_> {
    fn progress(&self, _: Stage, _: usize, _: usize) -> Result<()> {
        self.report()
    }
}
