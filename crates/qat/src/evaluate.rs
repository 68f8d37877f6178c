//! Loss and accuracy over a dataset.

use std::path::Path;

use anyhow::{Context, ensure};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{Tensor, ValueInfo};
use qat_passes::loss::{Head, LossKind};
use qat_runtime::{Buffer, Session};
use qat_store::Folder;
use serde::Serialize;

use crate::dataset::checked_batch_size;
use crate::error::public;
use crate::fixed_batch::fixed_batch_size;
use crate::{CheckpointState, Dataset, Device, LossOptions, Module, Result, StepOutput};

/// The settings of [`evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Samples per step; 64 by default. It affects only speed and memory.
    pub batch_size: usize,
    /// The loss for a model file; cross-entropy by default. An artifact folder has its own, and refuses another.
    pub loss: Option<LossOptions>,
}

impl Default for EvalOptions {
    fn default() -> Self {
        Self { batch_size: 64, loss: None }
    }
}

/// How well a model does on a dataset.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over all terms that are not ignored.
    pub loss: f64,
    /// The share of right answers, from 0 to 1, judged on the model's own output. The first of equal maxima wins.
    /// `None` for the regression losses.
    pub accuracy: Option<f64>,
    /// How many samples the data has.
    pub samples: usize,
}

/// Scores a model file, or an artifact folder with its trained checkpoint if it has one.
///
/// ```
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// let digits = qat::Dataset::open(mnist.join("t10k-images-idx3-ubyte.gz"))?;
/// let scores = qat::evaluate(mnist.join("model.onnx"), &digits, &qat::Device::auto()?, &Default::default())?;
/// assert!(scores.samples == 2000 && scores.accuracy > Some(0.7));
/// # Ok::<(), qat::Error>(())
/// ```
pub fn evaluate(path: impl AsRef<Path>, data: &Dataset, device: &Device, options: &EvalOptions) -> Result<Evaluation> {
    let path = path.as_ref();
    public(|| {
        if path.is_dir() {
            let folder = Folder::open(path)?;
            let is_own = |loss: &LossOptions| {
                loss.to_pass_options().kind == folder.description().loss
                    && loss.class_axis.is_none()
                    && loss.on.is_empty()
            };
            ensure!(
                options.loss.as_ref().is_none_or(is_own),
                "{} has its loss built in; choose another with qat-gen",
                path.display()
            );
            let state = CheckpointState::load(folder.latest_checkpoint())?;
            return Ok(Module::on_device(path, &state, device)?.evaluate(data, options.batch_size)?);
        }
        let loss = options.loss.clone().unwrap_or_default().to_pass_options();
        let scoring = qat_passes::pipeline::scoring_graph(&qat_onnx::read(path)?, &loss);
        let (graph, heads) = scoring.with_context(|| path.display().to_string())?;
        let (inputs, outputs) = (graph.inputs.clone(), graph.outputs.clone());
        let mut session = Session::new(graph, &device.runtime)?;
        Scorer { loss: loss.kind, heads: &heads, inputs: &inputs }.score(data, options.batch_size, |tensors| {
            let results = session.run(tensors.into_iter().map(Buffer::from).collect())?;
            StepOutput::download(outputs.iter().map(|info| info.name.clone()).zip(results))
        })
    })
}

pub(crate) struct Scorer<'a> {
    pub loss: LossKind,
    pub heads: &'a [Head],
    pub inputs: &'a [ValueInfo],
}

impl Scorer<'_> {
    /// `step` runs an eval graph on one tensor for each of `inputs`.
    pub fn score(
        &self,
        data: &Dataset,
        batch_size: usize,
        mut step: impl FnMut(Vec<Tensor>) -> anyhow::Result<StepOutput>,
    ) -> anyhow::Result<Evaluation> {
        let samples = data.arrays.select(self.inputs)?;
        let rows: Vec<usize> = (0..samples.count()?).collect();
        let (mut total, mut terms, mut answers) = (0.0, 0, Answers::default());
        for rows in rows.chunks(fixed_batch_size(self.inputs).unwrap_or(checked_batch_size(batch_size)?)) {
            let place = || format!("{}, samples {} to {}", data.describe(), rows[0], rows[rows.len() - 1]);
            let tensors = samples.batch(rows);
            let result = step(tensors.clone()).with_context(place)?;
            ensure!(
                result.loss.is_finite(),
                "{}: the loss is {}; check the data for NaN or infinity",
                place(),
                result.loss
            );
            (total, terms) = (total + f64::from(result.loss) * result.loss_terms as f64, terms + result.loss_terms);
            for head in self.heads {
                let expected = self.inputs.iter().position(|input| input.name == head.expected);
                if let Some((output, expected)) = result.outputs.get(&head.output).zip(expected) {
                    answers.count(self.loss, head, &output.0, &tensors[expected]);
                }
            }
        }
        ensure!(terms > 0, "every label in {} is {IGNORED_LABEL}, so there is nothing to score", data.describe());
        let accuracy = (answers.given > 0).then(|| answers.right as f64 / answers.given as f64);
        Ok(Evaluation { loss: total / terms as f64, accuracy, samples: rows.len() })
    }
}

#[derive(Default)]
struct Answers {
    right: usize,
    given: usize,
}

impl Answers {
    fn count(&mut self, loss: LossKind, head: &Head, output: &Tensor, expected: &Tensor) {
        let values = output.to_f32();
        let mut record =
            |is_right: bool| (self.right, self.given) = (self.right + usize::from(is_right), self.given + 1);
        if let Some(axis) = head.class_axis.filter(|&axis| axis < output.shape().len()) {
            let (classes, inner) = (output.shape()[axis], output.shape()[axis + 1..].iter().product::<usize>());
            for (term, &label) in expected.to_i64().iter().enumerate().filter(|(_, label)| **label != IGNORED_LABEL) {
                let score = |class: usize| values.get((term / inner * classes + class) * inner + term % inner);
                let best = (1..classes).fold(0, |best, class| if score(class) > score(best) { class } else { best });
                record(best as i64 == label);
            }
        } else if loss == LossKind::BceWithLogits {
            let threshold = if head.logits_of.is_some() { 0.5 } else { 0.0 };
            values
                .iter()
                .zip(expected.to_f32().iter())
                .for_each(|(&value, &target)| record((value > threshold) == (target > 0.5)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_maximum_wins_and_ignored_labels_do_not_count() {
        let head = Head { output: "y".into(), expected: "labels".into(), class_axis: Some(1), logits_of: None };
        // Two classes at three positions: a tie, a clear 1, and one that is ignored.
        let output = Tensor::from_f32(&[1, 2, 3], vec![5.0, 0.0, 9.0, 5.0, 1.0, 0.0]);
        for (labels, right) in [([0, 1, IGNORED_LABEL], 2), ([1, 1, IGNORED_LABEL], 1)] {
            let mut answers = Answers::default();
            answers.count(LossKind::CrossEntropy, &head, &output, &Tensor::vector(&labels));
            assert_eq!((answers.right, answers.given), (right, 2));
        }
    }
}
