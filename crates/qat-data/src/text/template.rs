//! The special tokens that a tokenizer puts around a text, or around a pair of texts.

/// One part of a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// The special token with this id.
    Special(u32),
    /// The tokens of a text. The first text is 0, and the second 1.
    Text(usize),
}

/// The parts of a sample in their order, each with the token type of its tokens.
#[derive(Debug)]
pub struct Template(pub Vec<(Part, u32)>);

impl Template {
    /// Returns the number of special tokens in a sample.
    pub fn special_count(&self) -> usize {
        self.0
            .iter()
            .filter(|(part, _)| matches!(part, Part::Special(_)))
            .count()
    }

    /// Returns the place in a sample at which the first of these texts starts.
    pub fn first_text_start(&self, texts: [&[u32]; 2]) -> usize {
        let before = self.0.iter().take_while(|(part, _)| *part != Part::Text(0));
        before
            .map(|(part, _)| {
                if let Part::Text(text) = part {
                    texts[*text].len()
                } else {
                    1
                }
            })
            .sum()
    }

    /// Returns the ids and the token types of a sample of these texts. The types are left out if
    /// all are 0.
    pub fn fill(&self, texts: [&[u32]; 2]) -> (Vec<u32>, Vec<u32>) {
        let length = self.special_count() + texts[0].len() + texts[1].len();
        let mut ids = Vec::with_capacity(length);
        let has_types = self.0.iter().any(|&(_, type_id)| type_id != 0);
        let mut types = Vec::new();
        for &(part, type_id) in &self.0 {
            match part {
                Part::Special(id) => ids.push(id),
                Part::Text(text) => ids.extend_from_slice(texts[text]),
            }
            if has_types {
                types.resize(ids.len(), type_id);
            }
        }
        (ids, types)
    }
}
