//! Loss and accuracy over a dataset.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use qat_data::{Feed, Order, fixed_batch_size};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DType, Model, Tensor, ValueInfo};
use qat_passes::loss::{Head, LossKind};
use qat_runtime::{Buffer, Session};
use qat_store::Folder;
use serde::{Deserialize, Serialize};

use crate::dataset::checked_batch_size;
use crate::error::public;
use crate::{CheckpointState, Dataset, Device, LossOptions, Module, Result, StepOutput};

/// The settings of [`evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Samples per step; 64 by default. It affects only speed and memory.
    pub batch_size: usize,
    /// The loss for a model file; cross-entropy by default. An artifact folder has its own, and refuses another.
    pub loss: Option<LossOptions>,
    /// For a model file and [`Loss::Distill`](crate::Loss::Distill), the float model to compare it with.
    pub float_model: Option<PathBuf>,
}

impl Default for EvalOptions {
    fn default() -> Self {
        Self { batch_size: 64, loss: None, float_model: None }
    }
}

/// How well a model does on a dataset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over all terms that are not ignored.
    pub loss: f64,
    /// The share of right answers, from 0 to 1, judged on the model's own output. The first of equal maxima wins.
    /// `None` for the regression losses.
    pub accuracy: Option<f64>,
    /// How many samples the data has.
    pub samples: usize,
    /// With distillation, the share of classes that are also the float model's answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
}

impl Evaluation {
    /// By the labels, or else by the float model.
    pub(crate) fn share_right(&self) -> Option<f64> {
        self.accuracy.or(self.agreement)
    }

    pub(crate) fn is_better_than(&self, other: &Self) -> bool {
        (self.share_right(), -self.loss) > (other.share_right(), -other.loss)
    }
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
                options.loss.as_ref().is_none_or(is_own) && options.float_model.is_none(),
                "{} has its loss built in; choose another with qat-gen",
                path.display()
            );
            let state = CheckpointState::load(folder.latest_checkpoint())?;
            return Ok(Module::on_device(path, &state, device)?.evaluate(data, options.batch_size)?);
        }
        let loss = options.loss.clone().unwrap_or_default().to_pass_options();
        ensure!(
            options.float_model.is_none() || loss.kind == LossKind::Distill,
            "only the loss 'distill' reads the float model; add `--loss distill`"
        );
        let (model, float) = (qat_onnx::read(path)?, options.float_model.as_deref().map(qat_onnx::read).transpose()?);
        score_model(&model, &loss, float.as_ref(), data, options.batch_size, device)
            .with_context(|| path.display().to_string())
    })
}

pub(crate) fn score_model(
    model: &Model,
    loss: &qat_passes::loss::LossOptions,
    float: Option<&Model>,
    data: &Dataset,
    batch_size: usize,
    device: &Device,
) -> anyhow::Result<Evaluation> {
    let (graph, heads) = qat_passes::pipeline::scoring_graph(model, loss, float)?;
    let (inputs, outputs) = (graph.inputs.clone(), graph.outputs.clone());
    let mut session = Session::new(graph, &device.runtime)?;
    Scorer { loss: loss.kind, heads: &heads, inputs: &inputs }.score(data, batch_size, |tensors| {
        let results = session.run(tensors.into_iter().map(Buffer::from).collect())?;
        StepOutput::download(outputs.iter().map(|info| info.name.clone()).zip(results))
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
        let (mut total, mut terms, mut answers, mut agreed) = (0.0, 0, Answers::default(), Answers::default());
        // Distillation reads no labels, but they tell the accuracy if the data has them.
        let labels = [ValueInfo { shape: None, ..ValueInfo::new("labels", DType::Int64, []) }];
        let spare_labels = (self.loss == LossKind::Distill)
            .then(|| data.arrays.select(&[self.inputs, &labels].concat()).ok())
            .flatten();
        let spare_labels =
            spare_labels.filter(|with_labels| with_labels.count().is_ok()).map(qat_data::Samples::only_last);
        let order = Order::plain(rows.len(), fixed_batch_size(self.inputs).unwrap_or(checked_batch_size(batch_size)?));
        let mut feed = Feed::new(&samples, order, 0..order.steps_per_epoch())?;
        for rows in rows.chunks(order.batch_size) {
            let place = || format!("{}, samples {} to {}", data.describe(), rows[0], rows[rows.len() - 1]);
            let tensors = feed.next_batch()?;
            let result = step(tensors.clone()).with_context(place)?;
            ensure!(
                result.loss.is_finite(),
                "{}: the loss is {}; check the data for NaN or infinity",
                place(),
                result.loss
            );
            (total, terms) = (total + f64::from(result.loss) * result.loss_terms as f64, terms + result.loss_terms);
            for (position, head) in self.heads.iter().enumerate() {
                let Some(output) = result.outputs.get(&head.output) else { continue };
                let given = self.inputs.iter().position(|input| Some(&input.name) == head.expected.as_ref());
                let spare = || spare_labels.as_ref().filter(|_| position == 0)?.batch(rows).ok()?.pop();
                if let Some(expected) = given.map(|at| tensors[at].clone()).or_else(spare) {
                    answers.count(self.loss, head, &output.0, &expected);
                }
                let float = head.float_output.as_ref().and_then(|name| head.classes(&result.outputs.get(name)?.0));
                float
                    .into_iter()
                    .for_each(|classes| agreed.count(self.loss, head, &output.0, &Tensor::vector(&classes)));
            }
        }
        ensure!(terms > 0, "every label in {} is {IGNORED_LABEL}, so there is nothing to score", data.describe());
        Ok(Evaluation {
            loss: total / terms as f64,
            accuracy: answers.share(),
            samples: rows.len(),
            agreement: agreed.share(),
        })
    }
}

#[derive(Default)]
struct Answers {
    right: usize,
    given: usize,
}

impl Answers {
    fn share(&self) -> Option<f64> {
        (self.given > 0).then(|| self.right as f64 / self.given as f64)
    }

    fn count(&mut self, loss: LossKind, head: &Head, output: &Tensor, expected: &Tensor) {
        let values = output.to_f32();
        let mut record =
            |is_right: bool| (self.right, self.given) = (self.right + usize::from(is_right), self.given + 1);
        if let Some(classes) = head.classes(output) {
            let labels = expected.to_i64();
            let pairs = classes
                .iter()
                .zip(labels.iter())
                .filter(|(_, label)| **label != IGNORED_LABEL && classes.len() == labels.len());
            pairs.for_each(|(class, label)| record(class == label));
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
        let head =
            Head { output: "y".into(), expected: None, class_axis: Some(1), logits_of: None, float_output: None };
        // Two classes at three positions: a tie, a clear 1, and one that is ignored.
        let output = Tensor::from_f32(&[1, 2, 3], vec![5.0, 0.0, 9.0, 5.0, 1.0, 0.0]);
        for (labels, right) in [([0, 1, IGNORED_LABEL], 2), ([1, 1, IGNORED_LABEL], 1)] {
            let mut answers = Answers::default();
            answers.count(LossKind::CrossEntropy, &head, &output, &Tensor::vector(&labels));
            assert_eq!((answers.right, answers.given), (right, 2));
        }
    }
}
