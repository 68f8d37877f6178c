//! One output's answers beside the labels. Each class, or each score of a sample, is judged against the rest.

use anyhow::{Result, ensure};
use qat_graph::Tensor;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_passes::loss::Head;
use serde::{Deserialize, Serialize};

use super::tally::mean;

/// The area under the curve needs every score.
const MOST_SCORES: u64 = 1 << 26;

#[derive(Default, Serialize, Deserialize)]
pub struct Answers {
    pub right: u64,
    pub given: u64,
    /// The sum of the labels' cross-entropies and their number, if they are wanted.
    pub surprise: Option<(f64, u64)>,
    keeps_scores: bool,
    /// Whether each term has just one class.
    are_exclusive: bool,
    classes: Vec<Class>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Class {
    labelled: u64,
    answered: u64,
    hits: u64,
    /// Each with whether its term has this class.
    scores: Vec<(f32, bool)>,
}

/// The first of equal maxima wins.
pub fn greatest(scores: impl Iterator<Item = f32>) -> usize {
    scores.enumerate().reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |(at, _)| at)
}

/// The score above which the answer is yes.
pub fn threshold(head: &Head) -> f32 {
    if head.logits_of.is_some() { 0.5 } else { 0.0 }
}

impl Answers {
    pub fn new(wants_surprise: bool, keeps_scores: bool) -> Self {
        Self { surprise: wants_surprise.then_some((0.0, 0)), keeps_scores, ..Self::default() }
    }

    fn make_room(&mut self, classes: usize, scores: usize) -> Result<()> {
        self.classes.resize(classes.max(self.classes.len()), Class::default());
        let kept = self.classes.iter().map(|class| class.scores.len() as u64).sum::<u64>() + scores as u64;
        ensure!(
            !self.keeps_scores || kept <= MOST_SCORES,
            "--metric auc would hold over {MOST_SCORES} scores; use less data"
        );
        Ok(())
    }

    /// Labels of another shape are not this output's.
    pub fn add_classes(&mut self, head: &Head, output: &Tensor, labels: &Tensor) -> Result<()> {
        let Some(axis) = head.class_axis.filter(|&axis| axis < output.shape().len()) else { return Ok(()) };
        let (width, stride) = (output.shape()[axis], output.shape()[axis + 1..].iter().product::<usize>());
        if labels.len() * width != output.len() {
            return Ok(());
        }
        self.make_room(width, output.len())?;
        self.are_exclusive = true;
        let values = output.to_f32();
        for (term, &label) in labels.to_i64().iter().enumerate().filter(|(_, label)| **label != IGNORED_LABEL) {
            let scores =
                values[term / stride * width * stride + term % stride..].iter().copied().step_by(stride).take(width);
            let (answer, label) =
                (greatest(scores.clone()), usize::try_from(label).ok().filter(|&label| label < width));
            (self.right, self.given) = (self.right + u64::from(label == Some(answer)), self.given + 1);
            self.classes[answer].answered += 1;
            let Some(label) = label else { continue };
            self.classes[label].labelled += 1;
            self.classes[label].hits += u64::from(label == answer);
            if self.surprise.is_some() || self.keeps_scores {
                self.add_chances(head, scores.collect(), answer, label);
            }
        }
        Ok(())
    }

    fn add_chances(&mut self, head: &Head, mut logits: Vec<f32>, answer: usize, label: usize) {
        match head.logits_of.as_deref() {
            Some("Sigmoid") => {
                logits.iter_mut().for_each(|chance| *chance = (*chance / (1.0 - *chance)).ln().clamp(-80.0, 80.0))
            }
            Some(_) => logits.iter_mut().for_each(|chance| *chance = chance.max(f32::MIN_POSITIVE).ln()),
            None => {}
        }
        let top = logits[answer];
        let others = logits
            .iter()
            .enumerate()
            .filter(|(class, _)| *class != answer)
            .map(|(_, logit)| f64::from((logit - top).exp()));
        let total = others.sum::<f64>().ln_1p();
        let logarithm = |class: usize| f64::from(logits[class] - top) - total;
        self.surprise = self.surprise.map(|(sum, count)| (sum - logarithm(label), count + 1));
        for (at, class) in self.classes.iter_mut().enumerate().take(logits.len()).filter(|_| self.keeps_scores) {
            class.scores.push(((logarithm(at) as f32).max(f32::MIN), at == label));
        }
    }

    /// The columns of a matrix are judged apart, and the places of a map together.
    pub fn add_scores(&mut self, head: &Head, output: &Tensor, targets: &Tensor) -> Result<()> {
        if targets.len() != output.len() {
            return Ok(());
        }
        let width = if let &[_, columns] = output.shape() { columns } else { 1 };
        self.make_room(width, output.len())?;
        for (at, (&score, &target)) in output.to_f32().iter().zip(targets.to_f32().iter()).enumerate() {
            let (class, is_answered, is_labelled) =
                (&mut self.classes[at % width], score > threshold(head), target > 0.5);
            (self.right, self.given) = (self.right + u64::from(is_answered == is_labelled), self.given + 1);
            (class.labelled, class.answered) =
                (class.labelled + u64::from(is_labelled), class.answered + u64::from(is_answered));
            class.hits += u64::from(is_labelled && is_answered);
            class.scores.extend(self.keeps_scores.then_some((score.clamp(f32::MIN, f32::MAX), is_labelled)));
        }
        Ok(())
    }

    pub fn merge(&mut self, other: Self) {
        (self.right, self.given) = (self.right + other.right, self.given + other.given);
        self.surprise = self.surprise.zip(other.surprise).map(|(own, other)| (own.0 + other.0, own.1 + other.1));
        self.are_exclusive |= other.are_exclusive;
        self.classes.resize(other.classes.len().max(self.classes.len()), Class::default());
        for (own, other) in self.classes.iter_mut().zip(other.classes) {
            own.labelled += other.labelled;
            own.answered += other.answered;
            own.hits += other.hits;
            own.scores.extend(other.scores);
        }
    }

    /// The share of the labels that the most frequent class has.
    pub fn top_share(&self) -> Option<f64> {
        let labelled = self.classes.iter().map(|class| class.labelled);
        let top = if self.are_exclusive { labelled.max()? } else { labelled.sum::<u64>().min(self.given) };
        let top = if self.are_exclusive { top } else { top.max(self.given - top) };
        (self.given > 0).then(|| top as f64 / self.given as f64)
    }

    pub fn balanced_accuracy(&self) -> Option<f64> {
        let recall = |(hits, labelled): (u64, u64)| (labelled > 0).then(|| hits as f64 / labelled as f64);
        if self.are_exclusive {
            return mean(self.classes.iter().filter_map(|class| recall((class.hits, class.labelled))));
        }
        let of_column = |class: &Class| {
            let others = self.given / self.classes.len() as u64 - class.labelled;
            mean(
                [(class.hits, class.labelled), (others - (class.answered - class.hits), others)]
                    .into_iter()
                    .filter_map(recall),
            )
        };
        mean(self.classes.iter().filter_map(of_column))
    }

    /// Of two classes, only the second is judged.
    fn first_judged(&self) -> usize {
        usize::from(self.are_exclusive && self.classes.len() == 2)
    }

    pub fn f1(&self) -> Option<f64> {
        let seen = self.classes[self.first_judged()..].iter().filter(|class| class.labelled + class.answered > 0);
        mean(seen.map(|class| 2.0 * class.hits as f64 / (class.labelled + class.answered) as f64))
            .or((self.given > 0).then_some(0.0))
    }

    pub fn auc(&mut self) -> Option<f64> {
        let first = self.first_judged();
        mean(self.classes[first..].iter_mut().filter_map(|class| area(&mut class.scores)))
    }
}

/// The share of the pairs of a positive and a negative term that are in the right order. A tie counts half.
fn area(scores: &mut [(f32, bool)]) -> Option<f64> {
    scores.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut positives, mut negatives, mut ordered) = (0.0, 0.0, 0.0);
    for tied in scores.chunk_by(|a, b| a.0 == b.0) {
        let own = tied.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
        let others = tied.len() as f64 - own;
        ordered += own * (negatives + others / 2.0);
        (positives, negatives) = (positives + own, negatives + others);
    }
    (positives > 0.0 && negatives > 0.0).then(|| ordered / (positives * negatives))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_maximum_wins_and_ignored_labels_do_not_count() {
        let head = Head { class_axis: Some(1), ..Head::default() };
        // Two classes at three positions: a tie, a clear 1, and one that is ignored.
        let output = Tensor::from_f32(&[1, 2, 3], vec![5.0, 0.0, 9.0, 5.0, 1.0, 0.0]);
        for (labels, right) in [([0, 1, IGNORED_LABEL], 2), ([1, 1, IGNORED_LABEL], 1)] {
            let mut answers = Answers::default();
            answers.add_classes(&head, &output, &Tensor::vector(&labels)).unwrap();
            assert_eq!((answers.right, answers.given), (right, 2));
        }
    }

    #[test]
    fn one_score_and_two_classes_give_the_same_metrics() {
        let (scores, labels) = ([-2.0, -1.0, 1.0, 1.0, 3.0, -1.0, 2.0], Tensor::vector(&[0, 0, 0, 1, 1, 1, 0]));
        let [mut single, mut pair] = [(); 2].map(|()| Answers::new(false, true));
        single.add_scores(&Head::default(), &Tensor::from_f32(&[7, 1], scores.into()), &labels).unwrap();
        let logits = Tensor::from_f32(&[7, 2], scores.iter().flat_map(|&score| [0.0, score]).collect());
        pair.add_classes(&Head { class_axis: Some(1), ..Head::default() }, &logits, &labels).unwrap();
        for answers in [&mut single, &mut pair] {
            // Two of three positives are found, and two of four negatives. Of the 12 pairs, 7 are in order and 2 tie.
            let found = [answers.balanced_accuracy(), answers.f1(), answers.auc()].map(Option::unwrap);
            assert!(
                found.iter().zip([7.0 / 12.0, 4.0 / 7.0, 8.0 / 12.0]).all(|(a, b)| (a - b).abs() < 1e-12),
                "{found:?}"
            );
        }
    }
}
