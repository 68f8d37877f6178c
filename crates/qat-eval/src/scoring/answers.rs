//! Compares one output's answers with the labels, for the metrics of classification.
//!
//! An output has either exclusive classes, of which each term has one, or binary scores, each of
//! which is a yes or a no. In both cases each class, or column of scores, is judged against the
//! rest.

use anyhow::{Result, ensure};
use qat_graph::Tensor;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_passes::loss::Head;
use serde::{Deserialize, Serialize};

use super::estimate::{BySample, Estimate};
use super::mean::{Mean, mean};
use super::metric::Metric;
use crate::prediction::{argmax, log_probabilities, threshold};

/// The area under the curve needs every score in memory, so their number has a limit.
const MAX_SCORES: u64 = 1 << 26;

/// The counts of one output's answers.
#[derive(Default, Serialize, Deserialize)]
pub struct Answers {
    /// The share of the answers that were right.
    pub accuracy: Estimate,
    /// The labels' mean cross-entropy, if the perplexity is wanted.
    pub cross_entropy: Option<Estimate>,
    keeps_scores: bool,
    /// Whether each term has just one class.
    are_exclusive: bool,
    classes: Vec<Class>,
}

/// The counts of one class, or of one column of binary scores.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Class {
    labelled: u64,
    predicted: u64,
    true_positives: u64,
    /// Each term's score for this class, and whether the term has this class.
    scores: Vec<(f32, bool)>,
}

impl Answers {
    /// Starts with no answers. It keeps what `metric` needs beyond the counts.
    pub fn new(metric: Option<Metric>) -> Self {
        Self {
            cross_entropy: (metric == Some(Metric::Perplexity)).then(Estimate::default),
            keeps_scores: metric == Some(Metric::Auc),
            ..Self::default()
        }
    }

    fn make_room(&mut self, classes: usize, new_scores: usize) -> Result<()> {
        self.classes
            .resize(classes.max(self.classes.len()), Class::default());
        let kept: u64 = self
            .classes
            .iter()
            .map(|class| class.scores.len() as u64)
            .sum();
        ensure!(
            !self.keeps_scores || kept + new_scores as u64 <= MAX_SCORES,
            "`metric=auc` would hold over {MAX_SCORES} scores; use less data"
        );
        Ok(())
    }

    /// Adds a batch of an output with exclusive classes. Labels of another shape are not this
    /// output's, and are passed over.
    pub fn add_classes(&mut self, head: &Head, output: &Tensor, labels: &Tensor) -> Result<()> {
        let shape = output.shape();
        let Some(axis) = head.class_axis.filter(|&axis| axis < shape.len()) else {
            return Ok(());
        };
        let class_count = shape[axis];
        let stride: usize = shape[axis + 1..].iter().product();
        if labels.len() * class_count != output.len() {
            return Ok(());
        }
        self.make_room(class_count, output.len())?;
        self.are_exclusive = true;
        let values = output.to_f32();
        let mut are_right = BySample::new(shape);
        let mut cross_entropies = BySample::new(shape);
        for (term, &label) in labels.to_i64().iter().enumerate() {
            if label == IGNORED_LABEL {
                continue;
            }
            let start = term / stride * class_count * stride + term % stride;
            let scores = values[start..]
                .iter()
                .copied()
                .step_by(stride)
                .take(class_count);
            let answer = argmax(scores.clone());
            are_right.add(start, usize::try_from(label) == Ok(answer));
            self.classes[answer].predicted += 1;
            let Some(label) = usize::try_from(label)
                .ok()
                .filter(|&label| label < class_count)
            else {
                continue;
            };
            self.classes[label].labelled += 1;
            self.classes[label].true_positives += u64::from(label == answer);
            if self.cross_entropy.is_some() || self.keeps_scores {
                let logs = log_probabilities(head, scores);
                cross_entropies.add(start, -logs[label]);
                self.keep_scores(&logs, label);
            }
        }
        if let Some(cross_entropy) = &mut self.cross_entropy {
            cross_entropy.add_samples(&cross_entropies.means);
        }
        self.accuracy.add_samples(&are_right.means);
        Ok(())
    }

    /// Keeps one term's log-probabilities, if the area under the curve is wanted.
    fn keep_scores(&mut self, logs: &[f64], label: usize) {
        if !self.keeps_scores {
            return;
        }
        for (number, (class, &log)) in self.classes.iter_mut().zip(logs).enumerate() {
            class
                .scores
                .push(((log as f32).max(f32::MIN), number == label));
        }
    }

    /// Adds a batch of an output with binary scores. The columns of a matrix are judged apart, and
    /// the pixels of a map together.
    pub fn add_binary(&mut self, head: &Head, output: &Tensor, targets: &Tensor) -> Result<()> {
        if targets.len() != output.len() {
            return Ok(());
        }
        let columns = if let &[_, columns] = output.shape() {
            columns
        } else {
            1
        };
        self.make_room(columns, output.len())?;
        let mut are_right = BySample::new(output.shape());
        for (index, (&score, &target)) in output
            .to_f32()
            .iter()
            .zip(targets.to_f32().iter())
            .enumerate()
        {
            let is_predicted = score > threshold(head);
            let is_labelled = target > 0.5;
            are_right.add(index, is_predicted == is_labelled);
            let class = &mut self.classes[index % columns];
            class.labelled += u64::from(is_labelled);
            class.predicted += u64::from(is_predicted);
            class.true_positives += u64::from(is_labelled && is_predicted);
            if self.keeps_scores {
                class
                    .scores
                    .push((score.clamp(f32::MIN, f32::MAX), is_labelled));
            }
        }
        self.accuracy.add_samples(&are_right.means);
        Ok(())
    }

    /// Adds the answers for other samples.
    pub fn merge(&mut self, other: Self) {
        self.accuracy.merge(other.accuracy);
        if let (Some(own), Some(other)) = (&mut self.cross_entropy, other.cross_entropy) {
            own.merge(other);
        }
        self.are_exclusive |= other.are_exclusive;
        self.classes.resize(
            other.classes.len().max(self.classes.len()),
            Class::default(),
        );
        for (own, other) in self.classes.iter_mut().zip(other.classes) {
            own.labelled += other.labelled;
            own.predicted += other.predicted;
            own.true_positives += other.true_positives;
            own.scores.extend(other.scores);
        }
    }

    /// Returns the share of the labels that the most frequent class has.
    pub fn top_class_share(&self) -> Option<f64> {
        let labelled = self.classes.iter().map(|class| class.labelled);
        let top = if self.are_exclusive {
            labelled.max()?
        } else {
            let positives = labelled.sum::<u64>().min(self.total());
            positives.max(self.total() - positives)
        };
        Mean::new(top as f64, self.total()).value()
    }

    /// Returns how many answers were judged.
    fn total(&self) -> u64 {
        self.accuracy.mean.count()
    }

    /// Returns [`Metric::BalancedAccuracy`].
    pub fn balanced_accuracy(&self) -> Option<f64> {
        let recall = |class: &Class| Mean::new(class.true_positives as f64, class.labelled).value();
        if self.are_exclusive {
            return mean(self.classes.iter().filter_map(recall));
        }
        let of_column = |class: &Class| {
            let negatives = self.total() / self.classes.len() as u64 - class.labelled;
            let true_negatives = negatives - (class.predicted - class.true_positives);
            let specificity = Mean::new(true_negatives as f64, negatives).value();
            mean([recall(class), specificity].into_iter().flatten())
        };
        mean(self.classes.iter().filter_map(of_column))
    }

    /// Returns the first class that F1 and AUC judge. Of two classes, they judge only the second.
    fn first_judged(&self) -> usize {
        usize::from(self.are_exclusive && self.classes.len() == 2)
    }

    /// Returns [`Metric::F1`].
    pub fn f1(&self) -> Option<f64> {
        let f1 = |class: &Class| {
            Mean::new(
                2.0 * class.true_positives as f64,
                class.labelled + class.predicted,
            )
            .value()
        };
        mean(self.classes[self.first_judged()..].iter().filter_map(f1))
            .or((self.total() > 0).then_some(0.0))
    }

    /// Returns [`Metric::Auc`]. It sorts the scores.
    pub fn auc(&mut self) -> Option<f64> {
        let first = self.first_judged();
        mean(
            self.classes[first..]
                .iter_mut()
                .filter_map(|class| area_under_curve(&mut class.scores)),
        )
    }
}

/// Returns the share of the pairs of a positive and a negative term that are in the right order. A
/// tie counts half.
fn area_under_curve(scores: &mut [(f32, bool)]) -> Option<f64> {
    scores.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut positives = 0.0;
    let mut negatives = 0.0;
    let mut ordered_pairs = 0.0;
    for tied in scores.chunk_by(|a, b| a.0 == b.0) {
        let tied_positives = tied.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
        let tied_negatives = tied.len() as f64 - tied_positives;
        ordered_pairs += tied_positives * (negatives + tied_negatives / 2.0);
        positives += tied_positives;
        negatives += tied_negatives;
    }
    (positives > 0.0 && negatives > 0.0).then(|| ordered_pairs / (positives * negatives))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_maximum_wins_and_ignored_labels_do_not_count() {
        let head = Head {
            class_axis: Some(1),
            ..Head::default()
        };
        // Two classes at three positions: a tie, a clear 1, and one that is ignored.
        let output = Tensor::from_f32(&[1, 2, 3], vec![5.0, 0.0, 9.0, 5.0, 1.0, 0.0]);
        for (labels, right) in [([0, 1, IGNORED_LABEL], 2.0), ([1, 1, IGNORED_LABEL], 1.0)] {
            let mut answers = Answers::default();
            answers
                .add_classes(&head, &output, &Tensor::vector(&labels))
                .unwrap();
            assert_eq!((answers.accuracy.mean.sum(), answers.total()), (right, 2));
        }
    }

    #[test]
    fn one_score_and_two_classes_give_the_same_metrics() {
        let scores = [-2.0, -1.0, 1.0, 1.0, 3.0, -1.0, 2.0];
        let labels = Tensor::vector(&[0, 0, 0, 1, 1, 1, 0]);
        let mut single = Answers::new(Some(Metric::Auc));
        let mut pair = Answers::new(Some(Metric::Auc));
        single
            .add_binary(
                &Head::default(),
                &Tensor::from_f32(&[7, 1], scores.into()),
                &labels,
            )
            .unwrap();
        let logits = Tensor::from_f32(
            &[7, 2],
            scores.iter().flat_map(|&score| [0.0, score]).collect(),
        );
        pair.add_classes(
            &Head {
                class_axis: Some(1),
                ..Head::default()
            },
            &logits,
            &labels,
        )
        .unwrap();
        for answers in [&mut single, &mut pair] {
            // Two of three positives are found, and two of four negatives. Of the 12 pairs, 7 are
            // in order and 2 tie.
            let found =
                [answers.balanced_accuracy(), answers.f1(), answers.auc()].map(Option::unwrap);
            assert!(
                found
                    .iter()
                    .zip([7.0 / 12.0, 4.0 / 7.0, 8.0 / 12.0])
                    .all(|(a, b)| (a - b).abs() < 1e-12),
                "{found:?}"
            );
        }
    }
}
