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
/// The most tokens in a batch of several texts. The logits of each take much memory.
const BATCH_TOKENS: usize = 512;

/// Batches of texts, each with a tensor for each input of the model.
pub struct Batches {
    /// Those to fit on, and then those that are held back.
    pub inputs: Vec<Vec<Tensor>>,
    /// The number of batches to fit on.
    pub fitted: usize,
    /// The number of texts and of tokens in all of them.
    pub texts: usize,
    pub tokens: usize,
    /// The number of texts in the data.
    pub available: usize,
}

impl Batches {
    pub fn new(data: &Dataset, inputs: &[ValueInfo], options: &QuantizeOptions) -> Result<Self> {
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
            available,
        };
        let fixed_size = fixed_batch_size(inputs);
        batches.add(&samples, &rows.fitting, fitted_tokens, fixed_size)?;
        batches.fitted = batches.inputs.len();
        batches.add(&samples, &rows.held_back, HELD_BACK_TOKENS, fixed_size)?;
        Ok(batches)
    }

    /// Adds the first of these rows that together have so many tokens. Texts of like length share a
    /// batch, so that little is padding.
    fn add(
        &mut self,
        samples: &Samples,
        rows: &[usize],
        wanted_tokens: usize,
        fixed_size: Option<usize>,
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
            let size = fixed_size.unwrap_or(BATCH_TOKENS / longest).max(1);
            let taken = texts.split_off(texts.len().saturating_sub(size));
            let rows = taken.iter().map(|&(_, row)| row).cycle();
            let rows: Vec<usize> = rows.take(fixed_size.unwrap_or(taken.len())).collect();
            self.inputs.push(samples.batch(&rows)?);
        }
        Ok(())
    }
}
