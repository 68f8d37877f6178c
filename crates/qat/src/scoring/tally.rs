//! The sums behind an [`Evaluation`].

use anyhow::{Context, Result, ensure};
use qat_graph::Tensor;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_passes::anatomy::Meaning;
use qat_passes::loss::{Head, LossKind};
use serde::{Deserialize, Serialize};

use super::answers::Answers;
use super::comparison::Differences;
use super::{Evaluation, Metric};
use crate::StepOutput;
use crate::loss::Objective;

/// Where one class has this share of the labels, a model that knows no other has a fine accuracy.
const LOPSIDED: f64 = 0.9;

#[derive(Serialize, Deserialize)]
pub struct Tally {
    asked: Option<Metric>,
    loss: f64,
    terms: u64,
    /// One for each head.
    answers: Vec<Answers>,
    differences: Vec<Differences>,
}

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// Of pairs of a part and a whole.
fn pooled(pairs: impl Iterator<Item = (f64, u64)>) -> Option<f64> {
    let (part, whole) = pairs.fold((0.0, 0), |sums, pair| (sums.0 + pair.0, sums.1 + pair.1));
    (whole > 0).then(|| part / whole as f64)
}

fn meaning(head: &Head) -> Option<Meaning> {
    head.profile.as_ref().map(|profile| profile.meaning)
}

impl Tally {
    pub fn new(objective: Objective, asked: Option<Metric>) -> Self {
        let wants_surprise = asked.map_or(objective.predicts_next_token(), |metric| metric == Metric::Perplexity);
        let answers =
            objective.heads.iter().map(|_| Answers::new(wants_surprise, asked == Some(Metric::Auc))).collect();
        Self { asked, loss: 0.0, terms: 0, answers, differences: vec![Differences::default(); objective.heads.len()] }
    }

    /// `spare_labels` are for the first head, if that reads none.
    pub fn add(
        &mut self,
        objective: Objective,
        batch: &[Tensor],
        spare_labels: Option<&Tensor>,
        result: &StepOutput,
    ) -> Result<()> {
        (self.loss, self.terms) =
            (self.loss + f64::from(result.loss) * result.loss_terms as f64, self.terms + result.loss_terms);
        let input =
            |name: Option<&String>| Some(&batch[objective.inputs.iter().position(|input| Some(&input.name) == name)?]);
        for (position, head) in objective.heads.iter().enumerate() {
            let Some(output) = result.outputs.get(&head.output).map(|tensor| &tensor.0) else { continue };
            let has_scores = objective.loss == LossKind::BceWithLogits
                || objective.loss == LossKind::Distill && meaning(head) == Some(Meaning::Chances);
            match input(head.expected.as_ref()).or(spare_labels.filter(|_| position == 0)) {
                Some(labels) if head.class_axis.is_some() => {
                    self.answers[position].add_classes(head, output, labels)?
                }
                Some(targets) if has_scores => self.answers[position].add_scores(head, output, targets)?,
                _ => {}
            }
            if let Some((float, profile)) =
                head.float_output.as_ref().and_then(|name| result.outputs.get(name)).zip(head.profile.as_ref())
            {
                self.differences[position].add(
                    head,
                    profile,
                    has_scores,
                    [output, &float.0],
                    input(profile.mask.as_ref()),
                );
            }
        }
        Ok(())
    }

    /// Adds that of other samples.
    pub fn merge(&mut self, other: Self) {
        (self.loss, self.terms) = (self.loss + other.loss, self.terms + other.terms);
        self.answers.iter_mut().zip(other.answers).for_each(|(own, other)| own.merge(other));
        self.differences.iter_mut().zip(other.differences).for_each(|(own, other)| own.merge(&other));
    }

    pub fn evaluation(mut self, objective: Objective, samples: usize, weighs_classes: bool) -> Result<Evaluation> {
        ensure!(self.terms > 0, "every label is {IGNORED_LABEL}, so there is nothing to score");
        let metric = self.asked.unwrap_or_else(|| self.usual_metric(objective, weighs_classes));
        let value = self.value(metric).with_context(|| {
            let needs = match metric {
                Metric::Cosine => "the float model, which --float-model names",
                Metric::Agreement => "the float model, which --float-model names, and an output with classes or scores",
                Metric::Perplexity => "labels or a text, and an output with classes",
                Metric::Auc => "labels of at least two classes, and an output with classes or scores",
                _ => "labels, and an output with classes or scores",
            };
            format!("--metric {metric} needs {needs}")
        })?;
        let (chosen, compared) =
            (|own: Metric| (own == metric).then_some(value), objective.heads.iter().zip(&self.differences));
        Ok(Evaluation {
            outputs: compared.filter_map(|(head, differences)| differences.comparison(&head.output)).collect(),
            loss: self.loss / self.terms as f64,
            accuracy: self.value(Metric::Accuracy),
            samples,
            metric,
            value,
            balanced_accuracy: chosen(Metric::BalancedAccuracy),
            f1: chosen(Metric::F1),
            auc: chosen(Metric::Auc),
            perplexity: chosen(Metric::Perplexity),
            cosine: chosen(Metric::Cosine),
            agreement: self.value(Metric::Agreement),
        })
    }

    fn usual_metric(&mut self, objective: Objective, weighs_classes: bool) -> Metric {
        let is_lopsided = self
            .answers
            .iter()
            .any(|answers| answers.top_share().is_some_and(|share| (LOPSIDED..1.0).contains(&share)));
        let is_distilled = objective.loss == LossKind::Distill;
        let candidates = [
            (Metric::Perplexity, true),
            (Metric::BalancedAccuracy, weighs_classes || is_lopsided),
            (Metric::Accuracy, true),
            (
                Metric::Cosine,
                is_distilled && objective.heads.iter().any(|head| meaning(head) == Some(Meaning::Embedding)),
            ),
            (Metric::Agreement, is_distilled),
        ];
        candidates
            .into_iter()
            .find(|&(metric, suits)| suits && self.value(metric).is_some())
            .map_or(Metric::Loss, |(metric, _)| metric)
    }

    fn value(&mut self, metric: Metric) -> Option<f64> {
        let answers = self.answers.iter();
        match metric {
            Metric::Loss => Some(self.loss / self.terms as f64),
            Metric::Accuracy => pooled(answers.map(|own| (own.right as f64, own.given))),
            Metric::BalancedAccuracy => mean(answers.filter_map(Answers::balanced_accuracy)),
            Metric::F1 => mean(answers.filter_map(Answers::f1)),
            Metric::Auc => mean(self.answers.iter_mut().filter_map(Answers::auc)),
            // JSON has no infinity.
            Metric::Perplexity => pooled(answers.filter_map(|own| own.surprise)).map(|mean| mean.exp().min(f64::MAX)),
            Metric::Cosine => mean(self.differences.iter().filter_map(Differences::cosine)),
            Metric::Agreement => pooled(self.differences.iter().map(|own| (own.agreed as f64, own.answers))),
        }
    }
}
