//! Word and character error rates.

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::scoring::{Estimate, Mean};

/// The edits that turn some references into a model's texts, as a share of the references' length.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ErrorRates {
    pub(crate) words: Estimate,
    pub(crate) characters: Estimate,
    /// The edits of words and of characters where a reference is empty, as for a pause.
    unprompted: [usize; 2],
}

/// Returns the words of a text in lower case, without punctuation. An apostrophe inside a word stays.
fn words(text: &str) -> Vec<String> {
    let text = String::from_iter(text.to_lowercase().replace('’', "'").nfc());
    // Combining marks are neither letters nor punctuation, and many scripts cannot do without them.
    let is_punctuation = |own: char| {
        let blocks = [
            '\u{a1}'..='\u{bf}',
            '\u{2000}'..='\u{206f}',
            '\u{3000}'..='\u{303f}',
            '\u{ff01}'..='\u{ff65}',
        ];
        let is_mark = own.is_ascii_punctuation()
            || blocks.iter().any(|block| block.contains(&own))
            || "।॥،؛؟۔".contains(own);
        is_mark && own != '\'' && !own.is_alphanumeric()
    };
    let pieces = text.split(|own: char| own.is_whitespace() || is_punctuation(own));
    let words = pieces.map(|piece| piece.trim_matches('\''));
    words
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// Returns the fewest substitutions, insertions and deletions that turn one sequence into the other.
fn edit_distance<T: PartialEq>(from: &[T], to: &[T]) -> usize {
    let mut distances = Vec::from_iter(0..=to.len());
    for (row, item) in from.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut distances[0], row + 1);
        for (column, other) in to.iter().enumerate() {
            let substituted = diagonal + usize::from(item != other);
            diagonal = distances[column + 1];
            distances[column + 1] = substituted.min(diagonal.min(distances[column]) + 1);
        }
    }
    distances[to.len()]
}

impl ErrorRates {
    /// Adds one sample.
    pub fn add(&mut self, reference: &str, text: &str) {
        let [reference, text] = [reference, text].map(words);
        let characters = |words: &[String]| Vec::from_iter(words.join(" ").chars());
        let [expected, written] = [&reference, &text].map(|own| characters(own));
        let edits = [
            edit_distance(&reference, &text),
            edit_distance(&expected, &written),
        ];
        if reference.is_empty() {
            self.unprompted = [0, 1].map(|at| self.unprompted[at] + edits[at]);
        }
        self.words
            .add_samples(&[Mean::new(edits[0] as f64, reference.len() as u64)]);
        self.characters
            .add_samples(&[Mean::new(edits[1] as f64, expected.len() as u64)]);
    }

    /// Adds the samples of another.
    pub fn merge(&mut self, other: Self) {
        self.words.merge(other.words);
        self.characters.merge(other.characters);
        self.unprompted = [0, 1].map(|at| self.unprompted[at] + other.unprompted[at]);
    }

    /// Returns the rates of words and of characters, unless all references are empty.
    pub fn values(&self) -> Option<[f64; 2]> {
        let rate = |own: Estimate, unprompted: usize| {
            Some(own.mean.value()? + unprompted as f64 / own.mean.count() as f64)
        };
        Some([
            rate(self.words, self.unprompted[0])?,
            rate(self.characters, self.unprompted[1])?,
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates(pairs: &[(&str, &str)]) -> Option<[f64; 2]> {
        let mut rates = ErrorRates::default();
        pairs
            .iter()
            .for_each(|(reference, text)| rates.add(reference, text));
        rates.values()
    }

    #[test]
    fn case_and_punctuation_are_no_errors() {
        assert_eq!(
            rates(&[("It’s 'fine', well-known.", "IT'S FINE WELL KNOWN")]),
            Some([0.0, 0.0])
        );
        assert_eq!(words("Zoe\u{308}"), ["zo\u{eb}"]);
        assert_eq!(words("नमस्ते। 你好，世界"), ["नमस्ते", "你好", "世界"]);
    }

    #[test]
    fn edits_are_pooled_over_the_references_length() {
        assert_eq!(rates(&[("kitten", "sitting")]), Some([1.0, 0.5]));
        assert_eq!(
            rates(&[("a b c", "a c"), ("d", "d"), ("", "e")]),
            Some([0.5, 0.5])
        );
        assert_eq!(rates(&[("", "e")]), None);
    }
}
