//! Adds to any data the tokens that a decoder reads and should predict, or a CTC model's letters.

use std::sync::Arc;

use anyhow::Result;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DECODER_IDS, DECODER_MASK, Tensor, ValueInfo};

use crate::array::NamedArray;
use crate::column::{Augmentation, BatchMaker, Column, rounded_length};
use crate::contents::{Contents, Found, Reading};
use crate::matching::{LABELS, SAMPLE_WEIGHT};

/// The text that a model should write for one sample.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// What a decoder reads before the text. A CTC model has no prompt.
    pub prompt: Vec<u32>,
    /// The text's tokens or letters.
    pub text: Vec<u32>,
    /// Whether the float model has written the text, as the data has none.
    pub is_generated: bool,
}

impl Target {
    /// Returns what a decoder reads: all tokens but the last, which nothing follows.
    fn read(&self) -> Vec<i64> {
        let mut ids = Vec::from_iter(
            self.prompt
                .iter()
                .chain(&self.text)
                .map(|&id| i64::from(id)),
        );
        ids.pop();
        ids
    }

    /// Returns the token after each that is read. The prompt is not learned.
    fn labels(&self) -> Vec<i64> {
        let mut labels = vec![IGNORED_LABEL; self.prompt.len().saturating_sub(1)];
        labels.extend(self.text.iter().map(|&id| i64::from(id)));
        labels
    }
}

/// Some contents, with a target for each sample.
#[derive(Debug)]
pub struct WithTargets {
    /// What feeds all other inputs.
    pub inner: Arc<Found>,
    /// The target of each sample in the file. Those that are not used are empty.
    pub targets: Arc<[Target]>,
    /// The token that a decoder reads after a short text.
    pub padding: u32,
    /// The most tokens that the decoder takes.
    pub max_length: usize,
}

fn is_target(input: &ValueInfo) -> bool {
    [DECODER_IDS, DECODER_MASK, LABELS].contains(&input.name.as_str())
}

/// Returns the inputs that the inner contents feed, and how they are read for those.
fn for_inner<'a>(inputs: &[ValueInfo], reading: &Reading<'a>) -> (Vec<ValueInfo>, Reading<'a>) {
    let own = inputs.iter().filter(|input| !is_target(input)).cloned();
    // It is the decoder that predicts each next token, and the data's texts go to the encoder.
    let reading = Reading {
        predicts_next_token: false,
        is_causal: false,
        ..*reading
    };
    (own.collect(), reading)
}

impl WithTargets {
    fn column(&self, input: &ValueInfo, reading: &Reading) -> Column {
        let (row_of, padding): (fn(&Target) -> Vec<i64>, i64) = match input.name.as_str() {
            DECODER_IDS => (Target::read, self.padding.into()),
            DECODER_MASK => (|target| vec![1; target.read().len()], 0),
            _ => (Target::labels, IGNORED_LABEL),
        };
        let rows = Vec::from_iter(self.targets.iter().map(row_of));
        let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
        let rows = PaddedRows {
            least_length: if reading.pads_alike { longest } else { 1 },
            max_length: self.max_length,
            rows,
            padding,
        };
        Column::made_by(rows, input)
    }
}

impl Contents for WithTargets {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let (own, inner_reading) = for_inner(inputs, reading);
        let mut columns = self.inner.contents.columns(&own, &inner_reading)?;
        for (position, input) in inputs.iter().enumerate().filter(|(_, own)| is_target(own)) {
            columns.insert(position, self.column(input, reading));
        }
        Ok(columns)
    }

    fn holds_arrays(&self) -> bool {
        self.inner.contents.holds_arrays()
    }

    fn answers(&self, _: &[ValueInfo], prefix: &str, _: &Reading) -> Option<&'static str> {
        let is_given = |target: &Target| !target.is_generated && !target.text.is_empty();
        (prefix.is_empty() && self.targets.iter().any(is_given)).then_some(LABELS)
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        (self.inner.contents.named(name)).filter(|_| name == SAMPLE_WEIGHT)
    }

    fn target_texts(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Option<String>>> {
        let (own, reading) = for_inner(inputs, reading);
        self.inner.contents.target_texts(&own, &reading)
    }

    fn targets(&self) -> Option<&[Target]> {
        Some(&self.targets)
    }
}

/// Makes batches of rows that differ in length.
#[derive(Debug)]
struct PaddedRows {
    rows: Vec<Vec<i64>>,
    padding: i64,
    least_length: usize,
    max_length: usize,
}

impl BatchMaker for PaddedRows {
    fn count(&self) -> usize {
        self.rows.len()
    }

    fn batch(&self, rows: &[usize], whole: &[usize], _: Option<Augmentation>) -> Result<Tensor> {
        let lengths = whole.iter().chain(rows).map(|&row| self.rows[row].len());
        let needed = lengths.fold(self.least_length, usize::max).max(1);
        let length = rounded_length(needed).min(self.max_length).max(needed);
        let mut values = Vec::new();
        for (number, &row) in rows.iter().enumerate() {
            values.extend(&self.rows[row]);
            values.resize((number + 1) * length, self.padding);
        }
        Ok(Tensor::from_i64(&[rows.len(), length], values))
    }

    fn is_loaded(&self) -> bool {
        true
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        for row in &self.rows {
            sum.update(&(row.len() as u64).to_le_bytes());
            sum.update(bytemuck::cast_slice(row));
        }
        Ok(())
    }
}
