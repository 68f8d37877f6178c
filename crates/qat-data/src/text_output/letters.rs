//! The vocabulary of a CTC model, which scores each letter at each frame.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use crate::model_config::{CONFIG, find_beside, read_object};

const VOCABULARY: &str = "vocab.json";
/// What wav2vec2's vocabularies have in place of a space.
const WORD_DELIMITER: &str = "|";

/// The letters of a CTC model.
#[derive(Debug)]
pub struct Letters {
    /// The class that stands for no letter.
    pub blank: u32,
    letters: HashMap<u32, String>,
    ids: HashMap<String, u32>,
}

impl Letters {
    /// Reads the `vocab.json` beside a file.
    pub(super) fn beside(file: &Path) -> Result<Self> {
        let path = find_beside(file, VOCABULARY).with_context(|| {
            let path = file.with_file_name(VOCABULARY);
            format!("the model's letters are unknown without {}", path.display())
        })?;
        let mut ids = HashMap::new();
        for (letter, value) in read_object(&path)? {
            let id = value.as_u64().and_then(|id| u32::try_from(id).ok());
            let id =
                id.with_context(|| format!("{} gives '{letter}' no token id", path.display()))?;
            ids.insert(letter.replace(WORD_DELIMITER, " "), id);
        }
        let config = find_beside(file, CONFIG)
            .map(|path| read_object(&path))
            .transpose()?;
        let blank = config.and_then(|config| config.get("pad_token_id").and_then(Value::as_u64));
        let is_special = |letter: &str| letter.len() > 2 && letter.starts_with(['<', '[']);
        let letters = ids.iter().filter(|(letter, _)| !is_special(letter));
        Ok(Self {
            blank: blank.unwrap_or(0) as u32,
            letters: letters.map(|(letter, &id)| (id, letter.clone())).collect(),
            ids,
        })
    }

    /// Returns the classes of a text's letters, in whichever case the vocabulary has them. What it
    /// lacks is left out if it is punctuation, and is otherwise an error.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let space = self.id(' ');
        let mut ids = Vec::new();
        for letter in text
            .replace('’', "'")
            .nfc()
            .flat_map(|own| self.spelling(own))
        {
            let known = self.id(letter);
            anyhow::ensure!(
                known.is_some() || !letter.is_alphanumeric(),
                "the model's {VOCABULARY} lacks '{letter}'; spell it in the model's letters"
            );
            let own = known.or(space);
            if own != space || ids.last().is_some_and(|&last| Some(last) != space) {
                ids.extend(own);
            }
        }
        ids.pop_if(|last| Some(*last) == space);
        Ok(ids)
    }

    /// Returns the class of a letter in either case.
    fn id(&self, letter: char) -> Option<u32> {
        let forms: [String; 3] = [
            letter.to_string(),
            letter.to_uppercase().collect(),
            letter.to_lowercase().collect(),
        ];
        forms.iter().find_map(|form| self.ids.get(form).copied())
    }

    /// Returns a letter, or its parts if the model has only those, as one for Korean may.
    fn spelling(&self, letter: char) -> Vec<char> {
        let parts = Vec::from_iter(letter.nfd());
        let has_parts = parts.iter().all(|&part| self.id(part).is_some());
        if self.id(letter).is_none() && has_parts {
            parts
        } else {
            vec![letter]
        }
    }

    /// Returns the text of each frame's best class. A class that repeats counts once, unless a
    /// blank lies between.
    pub fn decode(&self, frames: &[u32]) -> String {
        let classes = frames.chunk_by(|a, b| a == b).map(|run| run[0]);
        let letters = classes.filter(|&class| class != self.blank);
        letters
            .filter_map(|id| self.letters.get(&id).map(String::as_str))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_letter_is_the_same_whether_it_is_saved_whole_or_in_parts() {
        let folder = tempfile::tempdir().unwrap();
        let vocabulary = r#"{"<pad>": 0, "|": 1, "e": 2, "\u00e9": 3, "\u1100": 4, "\u1161": 5}"#;
        std::fs::write(folder.path().join(VOCABULARY), vocabulary).unwrap();
        std::fs::write(folder.path().join("model.onnx"), "").unwrap();
        let letters = Letters::beside(&folder.path().join("model.onnx")).unwrap();
        for text in ["\u{c9}e \u{ac00}", "E\u{301}e \u{1100}\u{1161}"] {
            assert_eq!(letters.encode(text).unwrap(), [3, 2, 1, 4, 5]);
        }
    }
}
