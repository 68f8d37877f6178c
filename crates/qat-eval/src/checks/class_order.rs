//! Tells from a model's answers whether it numbers its classes otherwise than the labels do.
//!
//! A model that is merely poor confuses classes too, but its mistakes do not go round in a circle:
//! it answers one class for many, or scatters. So only a cycle of classes counts, in which each is
//! taken for the next.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A cycle must get so many times as many samples right as the present order does.
const MIN_GAIN: u64 = 3;
/// How many standard deviations its gain must lie above chance, by a sign test.
const MIN_SIGNIFICANCE: f64 = 2.5;

/// A confusion matrix: how often each label got each answer.
#[derive(Default)]
pub struct Confusion {
    /// The count for each pair of a label and an answer.
    counts: BTreeMap<(usize, usize), u64>,
    /// The count for each label.
    labelled: BTreeMap<usize, u64>,
}

/// An order of the classes that fits the model.
pub struct BetterOrder {
    /// For each of the model's outputs, the label that belongs there.
    pub order: Vec<usize>,
    /// The share of the samples that the model gets right in that order.
    pub accuracy: f64,
}

impl Confusion {
    /// Counts one sample.
    pub fn add(&mut self, label: usize, answer: usize) {
        *self.counts.entry((label, answer)).or_default() += 1;
        *self.labelled.entry(label).or_default() += 1;
    }

    fn count(&self, label: usize, answer: usize) -> u64 {
        self.counts.get(&(label, answer)).copied().unwrap_or(0)
    }

    /// Returns the number of samples.
    pub fn total(&self) -> u64 {
        self.labelled.values().sum()
    }

    /// Returns the share of right answers.
    pub fn accuracy(&self) -> f64 {
        let right: u64 = self
            .labelled
            .keys()
            .map(|&label| self.count(label, label))
            .sum();
        right as f64 / self.total().max(1) as f64
    }

    /// Returns the mean of the classes' recalls.
    pub fn balanced_accuracy(&self) -> f64 {
        let recalls = self
            .labelled
            .iter()
            .map(|(&label, &count)| self.count(label, label) as f64 / count as f64);
        recalls.sum::<f64>() / self.labelled.len().max(1) as f64
    }

    /// Returns an order of so many classes that the model fits far better, if there is one.
    pub fn far_better_order(&self, classes: usize) -> Option<BetterOrder> {
        let answer_for = self.greedy_assignment(classes);
        let mut order: Vec<usize> = (0..classes).collect();
        let mut is_seen = vec![false; classes];
        let mut is_convinced = false;
        for start in 0..classes {
            let mut cycle = Vec::new();
            let mut label = start;
            while !is_seen[label] {
                is_seen[label] = true;
                cycle.push(label);
                order[answer_for[label]] = label;
                label = answer_for[label];
            }
            is_convinced |= self.is_convincing(&cycle, &answer_for);
        }
        let right: u64 = (0..classes)
            .map(|label| self.count(label, answer_for[label]))
            .sum();
        is_convinced.then(|| BetterOrder {
            order,
            accuracy: right as f64 / self.total() as f64,
        })
    }

    /// Gives each label an answer of its own, the most frequent pairs first. Where a model fits an
    /// order well, this finds it.
    fn greedy_assignment(&self, classes: usize) -> Vec<usize> {
        let mut pairs: Vec<(usize, usize)> = self
            .counts
            .keys()
            .copied()
            .filter(|&(a, b)| a.max(b) < classes)
            .collect();
        pairs.sort_by_key(|&(label, answer)| (Reverse(self.count(label, answer)), label != answer));
        let mut answer_for = vec![None; classes];
        let mut is_taken = vec![false; classes];
        for (label, answer) in pairs
            .into_iter()
            .chain((0..classes).map(|class| (class, class)))
        {
            if answer_for[label].is_none() && !is_taken[answer] {
                answer_for[label] = Some(answer);
                is_taken[answer] = true;
            }
        }
        let mut free = (0..classes).filter(|&answer| !is_taken[answer]);
        answer_for
            .into_iter()
            .filter_map(|answer| answer.or_else(|| free.next()))
            .collect()
    }

    /// Whether moving each label of a cycle to its answer gains far more than chance would.
    fn is_convincing(&self, cycle: &[usize], answer_for: &[usize]) -> bool {
        let seen: Vec<usize> = cycle
            .iter()
            .copied()
            .filter(|label| self.labelled.contains_key(label))
            .collect();
        let moved_hits = |label: &usize| self.count(*label, answer_for[*label]);
        let own_hits = |label: &usize| self.count(*label, *label);
        let samples: u64 = seen.iter().map(|label| self.labelled[label]).sum();
        let moved: u64 = seen.iter().map(moved_hits).sum();
        let own: u64 = seen.iter().map(own_hits).sum();
        let gaining = seen
            .iter()
            .filter(|label| moved_hits(label) > own_hits(label))
            .count();
        // Each class's answer was chosen for its hits, so its first one shows nothing.
        let evidence = moved as f64 - own as f64 - seen.len() as f64;
        seen.len() > 1
            && 4 * gaining >= 3 * seen.len()
            && 2 * moved >= samples
            && moved >= MIN_GAIN * own
            && evidence >= MIN_SIGNIFICANCE * ((moved + own) as f64).sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is a label, and each column an answer.
    fn better_order<const N: usize>(counts: [[usize; N]; N]) -> Option<Vec<usize>> {
        let mut confusion = Confusion::default();
        for (label, row) in counts.iter().enumerate() {
            for (answer, &count) in row.iter().enumerate() {
                (0..count).for_each(|_| confusion.add(label, answer));
            }
        }
        confusion.far_better_order(N).map(|better| better.order)
    }

    #[test]
    fn a_cycle_of_classes_is_found() {
        assert_eq!(better_order([[0, 5], [5, 0]]), Some(vec![1, 0]));
        assert_eq!(
            better_order([[50, 7, 7], [8, 12, 44], [6, 46, 12]]),
            Some(vec![0, 2, 1])
        );
        assert_eq!(
            better_order([[0, 9, 0], [0, 0, 9], [9, 0, 0]]),
            Some(vec![2, 0, 1])
        );
    }

    #[test]
    fn a_right_or_poor_model_and_a_few_samples_show_no_other_order() {
        assert_eq!(better_order([[60, 4], [4, 60]]), None);
        assert_eq!(better_order([[0, 64], [0, 6]]), None);
        assert_eq!(better_order([[26, 38], [37, 27]]), None);
        assert_eq!(better_order([[0, 0, 64], [0, 0, 64], [0, 4, 60]]), None);
        assert_eq!(better_order([[0, 2], [2, 0]]), None);
    }
}
