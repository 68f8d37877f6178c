//! The sums behind an [`Evaluation`], added up batch by batch.

use anyhow::{Context, Result};
use qat_graph::Tensor;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_passes::graph_analysis::OutputKind;
use qat_passes::loss::{Head, LossKind};
use serde::{Deserialize, Serialize};

use super::answers::Answers;
use super::comparison::{Differences, OutputPair};
use super::entities::Entities;
use super::estimate::{Estimate, Interval};
use super::mean::{Mean, mean};
use super::metric::{Evaluation, Intervals, Metric};
use crate::loss::Objective;
use crate::step::StepResult;

/// Where one class has this share of the labels, a model that knows no other has a fine accuracy.
const IMBALANCED_SHARE: f64 = 0.9;

/// What one rank has seen of a model's results so far.
#[derive(Serialize, Deserialize)]
pub struct Tally {
    /// The metric that the user has asked for.
    asked: Option<Metric>,
    loss: Mean,
    /// The mean of what a custom metric gives on each rank.
    pub custom: Mean,
    /// The entities in the first head's tags, if the metric counts those.
    pub entities: Option<Entities>,
    /// For each head, its answers beside the labels.
    answers: Vec<Answers>,
    /// For each head, its output beside the float model's.
    differences: Vec<Differences>,
}

fn has_output_kind(head: &Head, kind: OutputKind) -> bool {
    head.profile
        .as_ref()
        .is_some_and(|profile| profile.meaning == kind)
}

impl Tally {
    /// Starts an empty tally, which keeps what the metric `asked` for needs.
    pub fn new(objective: Objective, asked: Option<Metric>) -> Self {
        let metric = asked.or(objective
            .predicts_next_token()
            .then_some(Metric::Perplexity));
        let wants_divergence =
            objective.predicts_next_token() || asked == Some(Metric::KlDivergence);
        Self {
            asked,
            loss: Mean::default(),
            custom: Mean::default(),
            entities: None,
            answers: objective
                .heads
                .iter()
                .map(|_| Answers::new(metric))
                .collect(),
            differences: vec![Differences::new(wants_divergence); objective.heads.len()],
        }
    }

    /// Adds a batch and its result. `spare_labels` are for the first head, if that reads none.
    pub fn add(
        &mut self,
        objective: Objective,
        batch: &[Tensor],
        spare_labels: Option<&Tensor>,
        result: &StepResult,
    ) -> Result<()> {
        self.loss.merge(Mean::new(
            f64::from(result.loss) * result.loss_terms as f64,
            result.loss_terms,
        ));
        let input = |name: &String| {
            let position = objective
                .inputs
                .iter()
                .position(|input| input.name == *name)?;
            Some(&batch[position])
        };
        for (position, head) in objective.heads.iter().enumerate() {
            let Some(output) = result.outputs.get(&head.output) else {
                continue;
            };
            let is_binary = head.loss(objective.loss) == LossKind::BceWithLogits
                || objective.loss == LossKind::Distill
                    && has_output_kind(head, OutputKind::Chances);
            let spare_labels = if position == 0 { spare_labels } else { None };
            let answers = &mut self.answers[position];
            match head.expected.as_ref().and_then(input).or(spare_labels) {
                Some(labels) if head.class_axis.is_some() => {
                    if let Some(entities) = self.entities.as_mut().filter(|_| position == 0) {
                        entities.add(output, labels);
                    }
                    answers.add_classes(head, output, labels)?
                }
                Some(targets) if is_binary => answers.add_binary(head, output, targets)?,
                _ => {}
            }
            let float = head
                .float_output
                .as_ref()
                .and_then(|name| result.outputs.get(name));
            if let (Some(float), Some(profile)) = (float, &head.profile) {
                let pair = OutputPair {
                    ours: output,
                    float,
                    mask: profile.mask.as_ref().and_then(input),
                };
                self.differences[position].add(head, profile, is_binary, pair);
            }
        }
        Ok(())
    }

    /// Adds the tally of other samples.
    pub fn merge(&mut self, other: Self) {
        self.loss.merge(other.loss);
        self.custom.merge(other.custom);
        if let (Some(own), Some(other)) = (&mut self.entities, &other.entities) {
            own.merge(other);
        }
        for (own, other) in self.answers.iter_mut().zip(other.answers) {
            own.merge(other);
        }
        for (own, other) in self.differences.iter_mut().zip(other.differences) {
            own.merge(&other);
        }
    }

    /// Works out the scores, once all of so many samples have been added.
    pub fn evaluation(
        mut self,
        objective: Objective,
        samples: usize,
        has_class_weights: bool,
    ) -> Result<Evaluation> {
        let loss = self.loss.value();
        let loss = loss.with_context(|| {
            format!("every label is {IGNORED_LABEL}, so there is nothing to score")
        })?;
        let metric = self
            .asked
            .unwrap_or_else(|| self.usual_metric(objective, has_class_weights));
        let value = self
            .value(metric)
            .with_context(|| format!("`metric={metric}` needs {}", needs_of(metric)))?;
        let if_chosen = |own: Metric| (own == metric).then_some(value);
        let compared = objective.heads.iter().zip(&self.differences);
        Ok(Evaluation {
            outputs: compared
                .filter_map(|(head, differences)| differences.comparison(&head.output))
                .collect(),
            loss,
            accuracy: self.value(Metric::Accuracy),
            samples,
            metric,
            value,
            balanced_accuracy: if_chosen(Metric::BalancedAccuracy),
            f1: if_chosen(Metric::F1),
            entity_f1: if_chosen(Metric::EntityF1),
            wer: None,
            cer: None,
            auc: if_chosen(Metric::Auc),
            perplexity: if_chosen(Metric::Perplexity),
            kl_divergence: self.value(Metric::KlDivergence),
            cosine: if_chosen(Metric::Cosine),
            agreement: self.value(Metric::Agreement),
            error: self.worst_output().and_then(Differences::error),
            intervals: Intervals {
                accuracy: self.accuracy().interval_of_share(),
                agreement: self.agreement().interval_of_share(),
                perplexity: self.perplexity_interval(),
                kl_divergence: self.divergence().interval_of_positive(),
                cosine: if_chosen(Metric::Cosine).and_then(|_| self.cosine_interval()),
                error: self.worst_output().and_then(Differences::error_interval),
                ..Intervals::default()
            },
            latency_ms: None,
        })
    }

    fn accuracy(&self) -> Estimate {
        Estimate::pooled(self.answers.iter().map(|own| own.accuracy))
    }

    fn agreement(&self) -> Estimate {
        Estimate::pooled(self.differences.iter().map(|own| own.agreement))
    }

    fn cross_entropy(&self) -> Estimate {
        Estimate::pooled(self.answers.iter().filter_map(|own| own.cross_entropy))
    }

    fn divergence(&self) -> Estimate {
        Estimate::pooled(self.differences.iter().filter_map(|own| own.divergence))
    }

    fn perplexity_interval(&self) -> Option<Interval> {
        let cross_entropy = self.cross_entropy();
        let mean = cross_entropy.mean.value()?;
        let margin = cross_entropy.margin()?;
        Some([(mean - margin).max(0.0), mean + margin].map(perplexity))
    }

    /// Returns the mean of the outputs' intervals, as the cosine is the mean of theirs.
    fn cosine_interval(&self) -> Option<Interval> {
        let compared = self.differences.iter().filter(|own| own.cosine().is_some());
        let intervals: Vec<Interval> = compared
            .map(Differences::cosine_interval)
            .collect::<Option<_>>()?;
        let end = |end: usize| mean(intervals.iter().map(|interval| interval[end]));
        Some([end(0)?, end(1)?])
    }

    /// Returns the output with the greatest error.
    fn worst_output(&self) -> Option<&Differences> {
        self.differences
            .iter()
            .filter_map(|own| Some((own, own.error()?)))
            .max_by(|(_, a), (_, b)| a.total_cmp(b))
            .map(|(own, _)| own)
    }

    /// Returns the first metric that suits the model and has a value on this data.
    fn usual_metric(&mut self, objective: Objective, has_class_weights: bool) -> Metric {
        let mut top_shares = self.answers.iter().filter_map(Answers::top_class_share);
        let is_imbalanced = top_shares.any(|share| (IMBALANCED_SHARE..1.0).contains(&share));
        let is_distilled = objective.loss == LossKind::Distill;
        let has_embedding = objective
            .heads
            .iter()
            .any(|head| has_output_kind(head, OutputKind::Embedding));
        let candidates = [
            (Metric::Perplexity, true),
            (Metric::BalancedAccuracy, has_class_weights || is_imbalanced),
            (Metric::Accuracy, true),
            (Metric::Cosine, is_distilled && has_embedding),
            (Metric::Agreement, is_distilled),
        ];
        for (metric, suits) in candidates {
            if suits && self.value(metric).is_some() {
                return metric;
            }
        }
        Metric::Loss
    }

    /// Returns a metric over all heads, if what it needs was there.
    fn value(&mut self, metric: Metric) -> Option<f64> {
        let answers = self.answers.iter();
        match metric {
            Metric::Loss => self.loss.value(),
            Metric::Custom => self.custom.value(),
            Metric::Accuracy => self.accuracy().mean.value(),
            Metric::BalancedAccuracy => mean(answers.filter_map(Answers::balanced_accuracy)),
            Metric::F1 => mean(answers.filter_map(Answers::f1)),
            Metric::EntityF1 => self.entities.as_ref()?.f1(),
            Metric::Wer | Metric::Cer => None,
            Metric::Auc => mean(self.answers.iter_mut().filter_map(Answers::auc)),
            Metric::Perplexity => self.cross_entropy().mean.value().map(perplexity),
            Metric::KlDivergence => self.divergence().mean.value(),
            Metric::Cosine => mean(self.differences.iter().filter_map(Differences::cosine)),
            Metric::Agreement => self.agreement().mean.value(),
        }
    }
}

fn perplexity(cross_entropy: f64) -> f64 {
    // JSON has no infinity.
    cross_entropy.exp().min(f64::MAX)
}

/// Says what a metric cannot be computed without.
pub fn needs_of(metric: Metric) -> &'static str {
    match metric {
        Metric::Cosine => "the float model, which `float_model` names",
        Metric::Agreement => {
            "the float model, which `float_model` names, and an output with classes or scores"
        }
        Metric::KlDivergence => {
            "the float model, which `float_model` names, and an output with classes"
        }
        Metric::EntityF1 => "a tag for each word, with at least one entity",
        Metric::Wer | Metric::Cer => {
            "the folder of a model that writes text, and transcripts or the float model; artifacts \
             and an `engine` do not give it"
        }
        Metric::Perplexity => "labels or a text, and an output with classes",
        Metric::Auc => "labels of at least two classes, and an output with classes or scores",
        _ => "labels, and an output with classes or scores",
    }
}
