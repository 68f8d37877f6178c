//! Draws the texts that a language model is rounded on, and joins them into batches.

use anyhow::Result;
use qat_data::{Dataset, Samples, fixed_batch_size};
use qat_graph::{Tensor, ValueInfo};

use crate::data::SampleRows;
use crate::options::QuantizeOptions;

/// The covariances are fitted on about so many tokens, unless the user names a number of samples.
const FITTED_TOKENS: usize = 8192;
/// About so many more judge the result.
const HELD_BACK_TOKENS: usize = 1024;
/// The most tokens in a batch of several texts. More would run no faster.
const BATCH_TOKENS: usize = 512;
/// The most logits in such a batch. Their gradient takes several tensors of that size.
const BATCH_LOGITS: usize = 1 << 25;

/// Batches of texts, each with a tensor for each input of the model.
pub struct Batches {
    /// Those to fit on, and then those that are held back.
    pub inputs: Vec<Vec<Tensor>>,
    /// The number of batches to fit on.
    pub fitted: usize,
    /// The number of texts and of tokens in all of them.
    pub texts: usize,
    pub tokens: usize,
    /// How many of the tokens are held back.
    pub held_back_tokens: usize,
    /// The number of texts in the data.
    pub available: usize,
    /// What errors call the data.
    pub origin: String,
}

/// How many texts a batch takes.
#[derive(Clone, Copy)]
enum BatchSize {
    /// Exactly so many, as the model takes no other number. The last batch repeats its texts.
    Fixed(usize),
    /// As many as have at most so many tokens with their padding, and at least one.
    Tokens(usize),
}

impl Batches {
    pub fn new(
        data: &Dataset,
        inputs: &[ValueInfo],
        vocabulary: usize,
        options: &QuantizeOptions,
    ) -> Result<Self> {
        let samples = data.select(inputs)?;
        let available = samples.count()?;
        let rows = SampleRows::of_texts(available, options.calibration_samples);
        let is_default =
            options.calibration_samples == QuantizeOptions::default().calibration_samples;
        let fitted_tokens = if is_default {
            FITTED_TOKENS
        } else {
            usize::MAX
        };
        let mut batches = Self {
            inputs: Vec::new(),
            fitted: 0,
            texts: 0,
            tokens: 0,
            held_back_tokens: 0,
            available,
            origin: samples.origin().into(),
        };
        let batch_tokens = BATCH_TOKENS.min(BATCH_LOGITS / vocabulary.max(1));
        let size =
            fixed_batch_size(inputs).map_or(BatchSize::Tokens(batch_tokens), BatchSize::Fixed);
        batches.add(&samples, &rows.fitting, fitted_tokens, size)?;
        batches.fitted = batches.inputs.len();
        let tokens_before = batches.tokens;
        batches.add(&samples, &rows.held_back, HELD_BACK_TOKENS, size)?;
        batches.held_back_tokens = batches.tokens - tokens_before;
        Ok(batches)
    }

    /// Adds the first of these rows that together have so many tokens. Texts of like length share a
    /// batch, so that little is padding.
    fn add(
        &mut self,
        samples: &Samples,
        rows: &[usize],
        wanted_tokens: usize,
        size: BatchSize,
    ) -> Result<()> {
        let mut texts = Vec::new();
        let mut tokens = 0;
        for &row in rows {
            if tokens >= wanted_tokens {
                break;
            }
            let inputs = samples.batch(&[row])?;
            let integers = inputs.iter().filter(|input| input.dtype().is_integer());
            let length = integers.map(Tensor::len).max().unwrap_or(1).max(1);
            tokens += length;
            texts.push((length, row));
        }
        self.texts += texts.len();
        self.tokens += tokens;

        texts.sort_unstable();
        while let Some(&(longest, _)) = texts.last() {
            let count = match size {
                BatchSize::Fixed(count) => count.max(1),
                BatchSize::Tokens(most) => (most / longest).clamp(1, texts.len()),
            };
            let taken = texts.split_off(texts.len().saturating_sub(count));
            let rows = Vec::from_iter(taken.iter().map(|&(_, row)| row).cycle().take(count));
            let parts = samples.parts(&rows)?.into_iter();
            self.inputs.extend(parts.map(|part| part.tensors));
        }
        Ok(())
    }
}
