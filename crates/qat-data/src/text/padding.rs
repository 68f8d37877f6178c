//! Samples of different lengths to the rows of one batch.

use std::sync::Arc;

use anyhow::Result;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DType, Tensor};

use super::tokenizer::Tokens;
use crate::column::Maker;

#[derive(Debug, PartialEq)]
pub enum Role {
    Ids,
    Mask,
    Types,
    NextTokens,
    /// For each text, the class of each word. A word's first token takes it.
    Tags(Arc<[Vec<i64>]>),
}

#[derive(Debug)]
pub struct Padded {
    pub samples: Arc<[Tokens]>,
    pub role: Role,
    pub longest: usize,
    /// Whether a batch is only about as long as its own longest sample.
    pub is_trimmed: bool,
    pub pad_id: u32,
    pub pads_left: bool,
}

/// Each length costs a plan, so there are only a few.
fn rounded_up(length: usize) -> usize {
    length.next_multiple_of((length.next_power_of_two() / 8).max(8))
}

impl Padded {
    fn fill(&self, row: &mut [i64], sample: &Tokens) {
        row.fill(match self.role {
            Role::Ids => self.pad_id.into(),
            Role::Mask | Role::Types => 0,
            Role::NextTokens | Role::Tags(_) => IGNORED_LABEL,
        });
        let start = if self.pads_left { row.len().saturating_sub(sample.ids.len()) } else { 0 };
        let own = &mut row[start..];
        let mut copy = |values: &[u32]| own.iter_mut().zip(values).for_each(|(to, &value)| *to = value.into());
        match &self.role {
            Role::Ids => copy(&sample.ids),
            Role::Types => copy(&sample.types),
            Role::NextTokens => copy(&sample.ids[1..]),
            Role::Mask => own.iter_mut().take(sample.ids.len()).for_each(|mark| *mark = 1),
            Role::Tags(tags) => {
                sample.word_starts.iter().for_each(|&(word, place)| own[place] = tags[sample.row][word])
            }
        }
    }
}

impl Maker for Padded {
    fn count(&self) -> usize {
        self.samples.len()
    }

    fn batch(&self, rows: &[usize], whole: &[usize], _: Option<[u64; 2]>) -> Result<Tensor> {
        let needed = whole.iter().map(|&row| self.samples[row].ids.len()).max().filter(|_| self.is_trimmed);
        let length = needed.map_or(self.longest, |needed| rounded_up(needed).min(self.longest));
        let mut batch = Tensor::try_zeros(DType::Int64, &[rows.len(), length])?;
        let values: &mut [i64] =
            bytemuck::try_cast_slice_mut(batch.bytes_mut().unwrap_or_default()).unwrap_or_default();
        values.chunks_mut(length).zip(rows).for_each(|(to, &row)| self.fill(to, &self.samples[row]));
        Ok(batch)
    }

    fn is_loaded(&self) -> bool {
        true
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        (0..self.count()).try_for_each(|row| self.batch(&[row], &[row], None).map(|batch| sum.update(batch.bytes())))
    }
}
