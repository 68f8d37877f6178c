//! Texts to token ids, masks and token types, by a Hugging Face `tokenizer.json`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use qat_graph::{DType, Tensor, ValueInfo};
use tokenizers::{EncodeInput, Encoding, PaddingDirection, PostProcessor, Tokenizer, TruncationParams};

use crate::classes::listed;

const USUAL_LIMIT: usize = 512;
/// An encoding takes many times the memory of its ids.
const TEXTS_AT_ONCE: usize = 4096;

#[derive(Debug)]
pub struct Texts(Tokenizer);

/// The crate panics on some damaged files.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).ok().context("it is damaged")?.map_err(|error| anyhow!("{error}"))
}

/// 0 for ids, 1 for the mask and 2 for token types.
fn role(input: &ValueInfo) -> usize {
    let name = input.name.to_lowercase();
    if name.contains("mask") { 1 } else { 2 * usize::from(name.contains("type") || name.contains("segment")) }
}

impl Texts {
    pub fn open(path: &Path) -> Result<Self> {
        let tokenizer = guarded(|| Tokenizer::from_file(path));
        Ok(Self(tokenizer.with_context(|| {
            format!("cannot read the tokenizer {}, which must be a tokenizer.json", path.display())
        })?))
    }

    /// A tensor for each input, padded to the model's fixed length or else to the longest sample.
    pub fn encode(
        &self,
        texts: &[(&str, Option<&str>)],
        inputs: &[ValueInfo],
        max_length: Option<usize>,
    ) -> Result<Vec<Tensor>> {
        let names: Vec<&str> =
            inputs.iter().filter(|input| role(input) == 0).map(|input| input.name.as_str()).collect();
        ensure!(
            names.len() == 1,
            "text gives token ids, a mask and token types, but beside the last two the model takes {}",
            listed(&names)
        );
        let fixed = inputs.iter().find_map(|input| input.shape.as_ref()?.get(1)?.size());
        let own = self
            .0
            .get_truncation()
            .cloned()
            .unwrap_or(TruncationParams { max_length: USUAL_LIMIT, ..Default::default() });
        let limit = max_length.or(fixed).unwrap_or(own.max_length).min(fixed.unwrap_or(usize::MAX));
        let special = self.0.get_post_processor().map_or(0, |adder| adder.added_tokens(texts[0].1.is_some()));
        ensure!(limit > special, "a length of {limit} leaves no room for text beside the {special} special tokens");

        let mut tokenizer = self.0.clone();
        guarded(|| {
            tokenizer
                .with_padding(None)
                .with_truncation(Some(TruncationParams { max_length: limit, stride: 0, ..own }))
                .map(drop)
        })?;
        let mut samples: Vec<[Vec<u32>; 3]> = Vec::new();
        for chunk in texts.chunks(TEXTS_AT_ONCE) {
            let whole = |&(first, second): &(&str, Option<&str>)| -> EncodeInput {
                second.map_or_else(|| first.to_owned().into(), |second| (first.to_owned(), second.to_owned()).into())
            };
            let encodings = guarded(|| tokenizer.encode_batch_fast(chunk.iter().map(whole).collect(), true))
                .context("the tokenizer")?;
            let parts = |encoding: &Encoding| {
                [encoding.get_ids(), encoding.get_attention_mask(), encoding.get_type_ids()].map(<[u32]>::to_vec)
            };
            samples.extend(encodings.iter().map(parts));
        }

        let length = fixed.unwrap_or_else(|| samples.iter().map(|[ids, ..]| ids.len()).max().unwrap_or(0)).max(1);
        let padding = self.0.get_padding();
        let pad_id = padding
            .map(|padding| padding.pad_id)
            .or_else(|| ["[PAD]", "<pad>"].iter().find_map(|token| self.0.token_to_id(token)));
        let pads_left = padding.is_some_and(|padding| matches!(padding.direction, PaddingDirection::Left));
        let padded = |input: &ValueInfo| {
            let (role, mut tensor) = (role(input), Tensor::try_zeros(DType::Int64, &[samples.len(), length])?);
            let values: &mut [i64] = bytemuck::cast_slice_mut(tensor.bytes_mut().unwrap_or_default());
            values.fill(if role == 0 { pad_id.unwrap_or(0).into() } else { 0 });
            for (row, sample) in values.chunks_mut(length).zip(&samples) {
                let start = if pads_left { length.saturating_sub(sample[role].len()) } else { 0 };
                row[start..].iter_mut().zip(&sample[role]).for_each(|(to, &value)| *to = value.into());
            }
            Ok(tensor)
        };
        inputs.iter().map(padded).collect()
    }
}
