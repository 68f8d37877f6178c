//! Counts the classes in the labels, to balance them and to normalize the weights of the terms.

use std::collections::BTreeMap;

use qat_graph::Tensor;
use qat_passes::loss::LossKind;

/// Where the graph does not tell the number of classes, a higher label is left for the loss to
/// report.
const MAX_CLASSES: usize = 1 << 20;

/// How many of the loss's terms each class has. A regression has one class.
#[derive(Default)]
pub struct ClassCounts(BTreeMap<usize, Count>);

#[derive(Default)]
struct Count {
    /// The number of terms. A soft binary target counts in part for each class.
    terms: f64,
    /// The same sum, with each term multiplied by its sample's weight.
    weighted_terms: f64,
}

impl ClassCounts {
    /// Counts a batch of labels or targets. `sample_weights` has a weight for each of its samples.
    pub fn add(&mut self, loss: LossKind, answers: &Tensor, sample_weights: &[f32]) {
        let terms_per_sample = (answers.len() / sample_weights.len().max(1)).max(1);
        for (sample, &weight) in answers
            .to_f64()
            .chunks(terms_per_sample)
            .zip(sample_weights)
        {
            for &answer in sample {
                match loss {
                    LossKind::CrossEntropy | LossKind::Ctc if answer < 0.0 => {}
                    LossKind::CrossEntropy => self.add_term(answer as usize, 1.0, weight),
                    LossKind::BceWithLogits => {
                        self.add_term(0, 1.0 - answer, weight);
                        self.add_term(1, answer, weight);
                    }
                    _ => self.add_term(0, 1.0, weight),
                }
            }
        }
    }

    fn add_term(&mut self, class: usize, share: f64, sample_weight: f32) {
        let count = self.0.entry(class).or_default();
        count.terms += share;
        count.weighted_terms += share * f64::from(sample_weight);
    }

    fn total_terms(&self) -> f64 {
        self.0.values().map(|count| count.terms).sum()
    }

    /// Returns weights with which each class that occurs counts the same. Other classes get 1.
    ///
    /// Without a `class_count`, the highest label that was seen is the last class.
    pub fn balancing_weights(&self, class_count: Option<usize>) -> Vec<f32> {
        let highest_seen = self
            .0
            .range(..MAX_CLASSES)
            .next_back()
            .map_or(0, |(class, _)| *class);
        let total = self.total_terms();
        let occurring = self.0.values().filter(|count| count.terms > 0.0).count();
        let weight_of = |class| match self.0.get(&class) {
            Some(count) if count.terms > 0.0 => (total / (occurring as f64 * count.terms)) as f32,
            _ => 1.0,
        };
        (0..class_count.unwrap_or(highest_seen + 1))
            .map(weight_of)
            .collect()
    }

    /// Scales the samples' weights so that, with these class weights, the terms' have the mean 1.
    pub fn normalized(&self, sample_weights: Vec<f32>, class_weights: &[f32]) -> Vec<f32> {
        let class_weight = |class: usize| {
            class_weights
                .get(class)
                .map_or(1.0, |&weight| f64::from(weight))
        };
        let weighted: f64 = self
            .0
            .iter()
            .map(|(&class, count)| count.weighted_terms * class_weight(class))
            .sum();
        let terms = self.total_terms();
        let factor = if weighted > 0.0 {
            terms / weighted
        } else if terms == 0.0 {
            1.0
        } else {
            0.0
        };
        sample_weights
            .into_iter()
            .map(|weight| (f64::from(weight) * factor) as f32)
            .collect()
    }
}
