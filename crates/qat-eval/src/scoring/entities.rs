//! F1 over the entities that a tagger finds, as the CoNLL shared tasks count it.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use qat_base::ErrorKind;
use qat_graph::Tensor;
use serde::{Deserialize, Serialize};

use crate::prediction::argmax;

/// The counts of entities. One is found only if its type and both of its ends are right.
#[derive(Default, Serialize, Deserialize)]
pub struct Entities {
    /// The name of each class, such as `O` or `B-PER`.
    tags: Vec<String>,
    labelled: usize,
    predicted: usize,
    found: usize,
}

/// Splits a tag into its place in an entity and that entity's type. `O` has neither.
fn parts(tag: &str) -> Option<(&str, &str)> {
    let (place, kind) = tag.split_once(['-', '_']).unwrap_or((tag, ""));
    ["B", "I", "E", "S", "L", "U"]
        .contains(&place)
        .then_some((place, kind))
}

/// Returns the first word, the last word and the type of each entity. A tag that cannot go on with
/// the entity before it starts a new one.
fn spans<'a>(tags: impl Iterator<Item = &'a str>) -> HashSet<(usize, usize, &'a str)> {
    let mut all: Vec<(usize, usize, &str)> = Vec::new();
    let mut is_open = false;
    for (word, tag) in tags.enumerate() {
        let Some((place, kind)) = parts(tag) else {
            is_open = false;
            continue;
        };
        match all.last_mut() {
            Some(last) if is_open && last.2 == kind && ["I", "E", "L"].contains(&place) => {
                last.1 = word
            }
            _ => all.push((word, word, kind)),
        }
        is_open = ["B", "I"].contains(&place);
    }
    all.into_iter().collect()
}

impl Entities {
    /// Starts to count with the names of the model's classes.
    pub fn new(tags: Vec<String>) -> Result<Self> {
        ensure!(
            tags.iter().any(|tag| parts(tag).is_some()),
            ErrorKind::InvalidOption.error(
                "`metric=entity-f1` needs classes named like B-PER and I-PER; put the model's \
                 config.json beside it, or list them with `classes`"
            )
        );
        Ok(Self {
            tags,
            ..Self::default()
        })
    }

    /// Adds a batch of logits for each token. Only the tokens with a label count as words.
    pub fn add(&mut self, logits: &Tensor, labels: &Tensor) {
        let &[_, tokens @ (1..), classes @ (1..)] = logits.shape() else {
            return;
        };
        if labels.shape() != &logits.shape()[..2] {
            return;
        }
        let tag = |class: usize| self.tags.get(class).map_or("O", String::as_str);
        let scores = logits.to_f32();
        for (scores, labels) in scores
            .chunks(tokens * classes)
            .zip(labels.to_i64().chunks(tokens))
        {
            let words = || {
                scores
                    .chunks(classes)
                    .zip(labels)
                    .filter(|(_, label)| **label >= 0)
            };
            let labelled = spans(words().map(|(_, &label)| tag(label as usize)));
            let predicted = spans(words().map(|(own, _)| tag(argmax(own.iter().copied()))));
            self.labelled += labelled.len();
            self.predicted += predicted.len();
            self.found += labelled.intersection(&predicted).count();
        }
    }

    /// Adds the counts of other samples.
    pub fn merge(&mut self, other: &Self) {
        self.labelled += other.labelled;
        self.predicted += other.predicted;
        self.found += other.found;
    }

    /// Returns the F1 score, if the labels have any entity.
    pub fn f1(&self) -> Option<f64> {
        (self.labelled > 0)
            .then(|| 2.0 * self.found as f64 / (self.labelled + self.predicted) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entity_ends_where_its_tags_stop_going_on() {
        let found = spans("B-PER I-PER B-PER I-LOC O I-LOC S-ORG B-ORG E-ORG I-ORG".split(' '));
        let expected = [
            (0, 1, "PER"),
            (2, 2, "PER"),
            (3, 3, "LOC"),
            (5, 5, "LOC"),
            (6, 6, "ORG"),
            (7, 8, "ORG"),
            (9, 9, "ORG"),
        ];
        assert_eq!(found, HashSet::from(expected));
    }

    #[test]
    fn only_whole_entities_count_and_unlabelled_tokens_do_not_part_them() {
        let mut entities = Entities::new(["O", "B-X", "I-X"].map(str::to_owned).into()).unwrap();
        let one_hot = |class: usize| (0..3).map(move |own| f32::from(own == class));
        let logits = [1, 0, 2, 0, 1, 0].into_iter().flat_map(one_hot).collect();
        let labels = Tensor::from_i64(&[1, 6], vec![1, -100, 2, 0, 1, 2]);
        entities.add(&Tensor::from_f32(&[1, 6, 3], logits), &labels);
        assert_eq!(entities.f1(), Some(0.5));
    }
}
