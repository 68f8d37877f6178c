//! The scores of a model, and which of two is better.

use std::fmt;

use qat_base::numbers::{self, percent};
use serde::{Deserialize, Serialize};

use super::comparison::Comparison;
use super::estimate::Interval;

/// What a model is judged by. It displays as the command line spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Metric {
    /// The share of right answers.
    Accuracy,
    /// The mean of the classes' recalls.
    BalancedAccuracy,
    /// F1 of class 1 if there are two classes, and otherwise the mean over the classes.
    F1,
    /// The area under the ROC curve; for more than two classes, the mean of each against the rest.
    Auc,
    /// e to the mean cross-entropy of the labels. Less is better.
    Perplexity,
    /// The mean cosine between the outputs and the float model's.
    Cosine,
    /// The share of answers that are also the float model's.
    Agreement,
    /// The loss. Less is better.
    Loss,
    /// The mean KL divergence of the classes' probabilities from the float model's, in nats. Less
    /// is better.
    KlDivergence,
    /// What the scored data's own function gives. More is better, and a point of it is a hundredth.
    Custom,
    /// The word error rate of the model's greedy output: against the transcripts, or else against
    /// the float model's output. Less is better, and a point of it is a hundredth.
    Wer,
    /// The character error rate, likewise.
    Cer,
    /// F1 over the entities that a tagger finds, each of which must have its type and both ends right.
    EntityF1,
}

/// Every metric that a command line can name, in the order in which help lists them.
pub const METRICS: [Metric; 12] = [
    Metric::Accuracy,
    Metric::BalancedAccuracy,
    Metric::F1,
    Metric::EntityF1,
    Metric::Auc,
    Metric::Wer,
    Metric::Cer,
    Metric::Perplexity,
    Metric::KlDivergence,
    Metric::Cosine,
    Metric::Agreement,
    Metric::Loss,
];

impl Metric {
    /// Whether it counts as a share, which is higher for a better model. All do but the perplexity,
    /// the KL divergence, the error rates and the loss.
    pub fn is_share(self) -> bool {
        !matches!(self, Self::Perplexity | Self::KlDivergence | Self::Loss) && !self.is_error_rate()
    }

    /// Whether it is the word or the character error rate.
    pub fn is_error_rate(self) -> bool {
        matches!(self, Self::Wer | Self::Cer)
    }

    /// Returns one of its values as people read it, such as `93.90%`.
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Accuracy | Self::BalancedAccuracy | Self::Agreement | Self::Wer | Self::Cer => {
                percent(value)
            }
            Self::Perplexity => format!("{value:.2}"),
            Self::Loss | Self::KlDivergence => numbers::loss(value),
            _ => format!("{value:.4}"),
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How well a model does on a dataset. Shares run from 0 to 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss over all terms that are not ignored.
    pub loss: f64,
    /// The share of right answers, judged on the model's own output. The first of equal maxima
    /// wins. `None` without classes or without labels.
    pub accuracy: Option<f64>,
    /// How many samples the data has.
    pub samples: usize,
    /// The metric that was asked for, or that suits the model and the data.
    pub metric: Metric,
    /// The value of that metric.
    pub value: f64,
    /// The balanced accuracy, if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balanced_accuracy: Option<f64>,
    /// The F1 score, if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub f1: Option<f64>,
    /// The F1 score over entities, if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entity_f1: Option<f64>,
    /// The word error rate, for a model that transcribes speech or if an error rate is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wer: Option<f64>,
    /// The character error rate, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cer: Option<f64>,
    /// The area under the ROC curve, if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auc: Option<f64>,
    /// The perplexity, if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    /// With a float model, the KL divergence from it, for a language model or if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl_divergence: Option<f64>,
    /// The mean cosine, if that is the metric.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// With a float model, the share of answers that are also its answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
    /// With a float model, each output that the loss reads beside that model's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Comparison>,
    /// With a float model, the greatest [error](Comparison::error) of those outputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
    /// How uncertain the scores are on so many samples.
    #[serde(default)]
    pub intervals: Intervals,
    /// If an engine has run the model, the median of its milliseconds for one sample.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_ms: Option<f64>,
}

/// The 95% confidence intervals of those scores of an [`Evaluation`] that have one. Each has its
/// lower end first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Intervals {
    /// That of the accuracy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<Interval>,
    /// That of the agreement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<Interval>,
    /// That of the perplexity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<Interval>,
    /// That of the KL divergence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl_divergence: Option<Interval>,
    /// That of the cosine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cosine: Option<Interval>,
    /// That of the word error rate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wer: Option<Interval>,
    /// That of the character error rate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cer: Option<Interval>,
    /// That of the error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Interval>,
}

impl Intervals {
    /// Returns the interval of a metric, if it has one.
    pub fn of(&self, metric: Metric) -> Option<Interval> {
        match metric {
            Metric::Accuracy => self.accuracy,
            Metric::Agreement => self.agreement,
            Metric::Perplexity => self.perplexity,
            Metric::KlDivergence => self.kl_divergence,
            Metric::Cosine => self.cosine,
            Metric::Wer => self.wer,
            Metric::Cer => self.cer,
            Metric::BalancedAccuracy
            | Metric::F1
            | Metric::EntityF1
            | Metric::Auc
            | Metric::Loss
            | Metric::Custom => None,
        }
    }
}

/// One model's scores and size.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scored {
    /// Its scores.
    pub evaluation: Evaluation,
    /// Its size on disk.
    pub bytes: u64,
}

/// Pairs a model's scores with its size in bytes.
pub fn scored(evaluation: Evaluation, bytes: u64) -> Scored {
    Scored { evaluation, bytes }
}

impl Evaluation {
    /// Returns each metric that has a value, the loss first.
    pub fn values(&self) -> impl Iterator<Item = (Metric, f64)> {
        let all = [
            (Metric::Loss, Some(self.loss)),
            (Metric::Accuracy, self.accuracy),
            (Metric::BalancedAccuracy, self.balanced_accuracy),
            (Metric::F1, self.f1),
            (Metric::EntityF1, self.entity_f1),
            (Metric::Auc, self.auc),
            (Metric::Wer, self.wer),
            (Metric::Cer, self.cer),
            (Metric::Perplexity, self.perplexity),
            (Metric::KlDivergence, self.kl_divergence),
            (Metric::Cosine, self.cosine),
            (Metric::Agreement, self.agreement),
            (
                Metric::Custom,
                (self.metric == Metric::Custom).then_some(self.value),
            ),
        ];
        all.into_iter()
            .filter_map(|(metric, value)| Some((metric, value?)))
    }
}

/// Returns the metric's value, with the sign that makes more better.
pub fn merit(scores: &Evaluation) -> f64 {
    if scores.metric.is_share() {
        scores.value
    } else {
        -scores.value
    }
}

/// Returns how many points a value of this metric is worse than the float model's.
///
/// A point of a share, an error rate or a cosine is a hundredth. One of any other metric is 1.
pub fn points_below(metric: Metric, value: f64, of_float: f64) -> f64 {
    if metric.is_share() {
        100.0 * (of_float - value)
    } else if metric.is_error_rate() {
        100.0 * (value - of_float)
    } else {
        value - of_float
    }
}

/// Returns the least [`merit`] that a state may have if it is to replace the `start` for its lower
/// loss, where the user has chosen no metric.
///
/// With labels that is the start's own. Without them the loss is the distance from the float model
/// itself, and the agreement or a text's perplexity only a noisy sign of it. Those may then fall as
/// far as the start's confidence interval reaches.
pub fn min_merit(start: &Evaluation, is_distilled: bool) -> f64 {
    match (start.metric, start.intervals.of(start.metric)) {
        (Metric::Agreement, Some([low, _])) if is_distilled => low.min(start.value),
        (Metric::Perplexity, Some([_, high])) if is_distilled => -high,
        _ => merit(start),
    }
}

/// Whether these scores beat the others: by the metric, and by the loss where that is equal.
pub fn is_better(scores: &Evaluation, others: &Evaluation) -> bool {
    (merit(scores), -scores.loss) > (merit(others), -others.loss)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_metric_without_labels_may_fall_and_only_within_its_interval() {
        let start = |metric: &str, value: f64, interval: Option<Interval>| -> Evaluation {
            let scores = json!({"loss": 1.0, "samples": 80, "metric": metric, "value": value,
                "intervals": {metric: interval}});
            serde_json::from_value(scores).unwrap()
        };
        let agreement = start("agreement", 0.95, Some([0.88, 0.98]));
        assert_eq!(
            [true, false].map(|is| min_merit(&agreement, is)),
            [0.88, 0.95]
        );
        let perplexity = start("perplexity", 20.0, Some([18.0, 22.0]));
        assert_eq!(
            [true, false].map(|is| min_merit(&perplexity, is)),
            [-22.0, -20.0]
        );
        assert_eq!(
            min_merit(&start("accuracy", 0.95, Some([0.88, 0.98])), true),
            0.95
        );
        assert_eq!(min_merit(&start("perplexity", 20.0, None), true), -20.0);
    }
}
