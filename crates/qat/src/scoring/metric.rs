//! The scores of a model, and which of two is better.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Comparison;

/// What a model is judged by. It displays as `--metric` spells it.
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
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Accuracy => "accuracy",
            Self::BalancedAccuracy => "balanced-accuracy",
            Self::F1 => "f1",
            Self::Auc => "auc",
            Self::Perplexity => "perplexity",
            Self::Cosine => "cosine",
            Self::Agreement => "agreement",
            Self::Loss => "loss",
        })
    }
}

/// How well a model does on a dataset. Shares run from 0 to 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over all terms that are not ignored.
    pub loss: f64,
    /// The share of right answers, judged on the model's own output. The first of equal maxima wins. `None` without
    /// classes or without labels.
    pub accuracy: Option<f64>,
    /// How many samples the data has.
    pub samples: usize,
    /// The one that was asked for, or that suits the model and the data.
    pub metric: Metric,
    /// Its value.
    pub value: f64,
    /// The value again, if the metric is this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balanced_accuracy: Option<f64>,
    /// Likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub f1: Option<f64>,
    /// Likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auc: Option<f64>,
    /// Likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    /// Likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// With a float model, the share of answers that are also its answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
    /// With a float model, each output that the loss reads beside that model's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Comparison>,
}

impl Evaluation {
    /// Each metric that has a value, the loss first.
    pub fn values(&self) -> impl Iterator<Item = (Metric, f64)> {
        let all = [
            (Metric::Loss, Some(self.loss)),
            (Metric::Accuracy, self.accuracy),
            (Metric::BalancedAccuracy, self.balanced_accuracy),
            (Metric::F1, self.f1),
            (Metric::Auc, self.auc),
            (Metric::Perplexity, self.perplexity),
            (Metric::Cosine, self.cosine),
            (Metric::Agreement, self.agreement),
        ];
        all.into_iter().filter_map(|(metric, value)| Some((metric, value?)))
    }

    /// More is better.
    pub(crate) fn merit(&self) -> f64 {
        if matches!(self.metric, Metric::Loss | Metric::Perplexity) { -self.value } else { self.value }
    }

    pub(crate) fn is_better_than(&self, other: &Self) -> bool {
        (self.merit(), -self.loss) > (other.merit(), -other.loss)
    }
}
