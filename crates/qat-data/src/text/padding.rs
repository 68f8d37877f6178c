//! Samples of different lengths to the rows of one batch.

use std::sync::Arc;

use anyhow::Result;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DType, Tensor};

use super::tokenizer::Tokens;
use crate::column::{Augmentation, BatchMaker, rounded_length};

/// What an input holds for each token.
#[derive(Clone, Debug, PartialEq)]
pub enum TokenRole {
    /// The token's id.
    Ids,
    /// 1 for a token, and 0 for padding.
    Mask,
    /// The token type, which tells the two texts of a pair apart.
    Types,
    /// The id of the next token, as the label.
    NextTokens,
    /// For each text, the class of each word. A word's first token takes it.
    Tags(Arc<[Vec<i64>]>),
}

/// Makes the batches of one input from samples of tokens.
#[derive(Clone, Debug)]
pub struct Padded {
    /// The tokens of each sample.
    pub samples: Arc<[Tokens]>,
    /// What the input holds for each token.
    pub role: TokenRole,
    /// The length of a batch that is not trimmed.
    pub longest: usize,
    /// Whether a batch is only about as long as its own longest sample.
    pub is_trimmed: bool,
    /// The id that fills up short samples.
    pub pad_id: u32,
    /// Whether padding goes before a sample.
    pub pads_left: bool,
}

impl Padded {
    fn fill(&self, row: &mut [i64], sample: &Tokens) {
        row.fill(match self.role {
            TokenRole::Ids => self.pad_id.into(),
            TokenRole::Mask | TokenRole::Types => 0,
            TokenRole::NextTokens | TokenRole::Tags(_) => IGNORED_LABEL,
        });
        let start = if self.pads_left {
            row.len().saturating_sub(sample.ids.len())
        } else {
            0
        };
        let own = &mut row[start..];
        let mut copy = |values: &[u32]| {
            for (to, &value) in own.iter_mut().zip(values) {
                *to = value.into();
            }
        };
        match &self.role {
            TokenRole::Ids => copy(&sample.ids),
            TokenRole::Types => copy(&sample.types),
            TokenRole::NextTokens => copy(&sample.ids[1..]),
            TokenRole::Mask => own
                .iter_mut()
                .take(sample.ids.len())
                .for_each(|mark| *mark = 1),
            TokenRole::Tags(tags) => {
                for &(word, place) in &sample.word_starts {
                    own[place] = tags[sample.row][word];
                }
            }
        }
    }
}

impl BatchMaker for Padded {
    fn count(&self) -> usize {
        self.samples.len()
    }

    fn batch(&self, rows: &[usize], whole: &[usize], _: Option<Augmentation>) -> Result<Tensor> {
        let length = match whole.iter().map(|&row| self.samples[row].ids.len()).max() {
            Some(needed) if self.is_trimmed => rounded_length(needed).min(self.longest),
            _ => self.longest,
        };
        let mut batch = Tensor::try_zeros(DType::Int64, &[rows.len(), length])?;
        let values: &mut [i64] =
            bytemuck::try_cast_slice_mut(batch.bytes_mut().unwrap_or_default()).unwrap_or_default();
        for (to, &row) in values.chunks_mut(length).zip(rows) {
            self.fill(to, &self.samples[row]);
        }
        Ok(batch)
    }

    fn is_loaded(&self) -> bool {
        true
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        for row in 0..self.count() {
            sum.update(self.batch(&[row], &[row], None)?.bytes());
        }
        Ok(())
    }
}
