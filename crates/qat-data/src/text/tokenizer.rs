//! Texts to tokens, by a Hugging Face `tokenizer.json`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::{EncodeInput, Encoding, PaddingDirection, PostProcessor, TruncationDirection, TruncationParams};

const USUAL_LIMIT: usize = 512;
/// An encoding takes many times the memory of its ids.
const TEXTS_AT_ONCE: usize = 4096;

#[derive(Debug)]
pub struct Tokenizer(tokenizers::Tokenizer);

pub struct Text {
    pub first: String,
    pub second: Option<String>,
    /// Where each word of the first ends, in bytes, if it came as words.
    pub word_ends: Vec<usize>,
}

impl Text {
    pub fn of_words(words: &[String], second: Option<String>) -> Self {
        let ends = words.iter().scan(0, |next, word| {
            *next += word.len() + 1;
            Some(*next - 1)
        });
        Self { first: words.join(" "), second, word_ends: ends.collect() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cutting {
    pub limit: usize,
    /// Whether the rest of a long text makes further samples.
    pub keeps_rest: bool,
}

/// One sample, without padding.
#[derive(Debug)]
pub struct Tokens {
    /// The number of its text.
    pub row: usize,
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    /// For a text of words: each word that is left, and the place of its first token.
    pub word_starts: Vec<(usize, usize)>,
    /// Whether its text starts here, and is longer.
    pub is_cut: bool,
}

/// The crate panics on some damaged files.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).ok().context("it is damaged")?.map_err(|error| anyhow!("{error}"))
}

impl Tokenizer {
    pub fn open(path: &Path) -> Result<Self> {
        let tokenizer = guarded(|| tokenizers::Tokenizer::from_file(path));
        Ok(Self(tokenizer.with_context(|| {
            format!("cannot read the tokenizer {}, which must be a tokenizer.json", path.display())
        })?))
    }

    pub fn limit(&self) -> usize {
        self.0.get_truncation().map_or(USUAL_LIMIT, |own| own.max_length)
    }

    pub fn pad_id(&self) -> u32 {
        let named = || ["[PAD]", "<pad>"].iter().find_map(|token| self.0.token_to_id(token));
        self.0.get_padding().map(|padding| padding.pad_id).or_else(named).unwrap_or(0)
    }

    pub fn pads_left(&self) -> bool {
        self.0.get_padding().is_some_and(|padding| matches!(padding.direction, PaddingDirection::Left))
    }

    /// There must be a text.
    pub fn encode(&self, texts: Vec<Text>, Cutting { limit, keeps_rest }: Cutting) -> Result<Vec<Tokens>> {
        let special = self.0.get_post_processor().map_or(0, |adder| adder.added_tokens(texts[0].second.is_some()));
        ensure!(limit > special, "a length of {limit} leaves no room for text beside the {special} special tokens");
        let (mut tokenizer, own) = (self.0.clone(), self.0.get_truncation().cloned().unwrap_or_default());
        let direction = if keeps_rest { TruncationDirection::Right } else { own.direction };
        let truncation = TruncationParams { max_length: limit, stride: 0, direction, ..own };
        guarded(|| tokenizer.with_padding(None).with_truncation(Some(truncation)).map(drop))?;
        let (mut samples, mut rows) = (Vec::new(), 0..);
        for chunk in texts.chunks(TEXTS_AT_ONCE) {
            let whole = |text: &Text| -> EncodeInput {
                text.second
                    .clone()
                    .map_or_else(|| text.first.clone().into(), |second| (text.first.clone(), second).into())
            };
            let (inputs, needs_offsets) =
                (chunk.iter().map(whole).collect(), chunk.iter().any(|text| !text.word_ends.is_empty()));
            let encode = || {
                if needs_offsets {
                    tokenizer.encode_batch(inputs, true)
                } else {
                    tokenizer.encode_batch_fast(inputs, true)
                }
            };
            for ((encoding, text), row) in guarded(encode).context("the tokenizer")?.iter().zip(chunk).zip(&mut rows) {
                // One token alone has nothing to predict.
                let rest = encoding.get_overflowing().iter().filter(|part| keeps_rest && part.len() > 1);
                samples.extend([encoding].into_iter().chain(rest).map(|part| Tokens {
                    row,
                    ids: part.get_ids().into(),
                    types: part.get_type_ids().into(),
                    word_starts: word_starts(part, &text.word_ends),
                    is_cut: !part.get_overflowing().is_empty(),
                }));
            }
        }
        Ok(samples)
    }
}

/// By offsets, as the tokenizer's own words are not the data's: it splits at punctuation too.
fn word_starts(encoding: &Encoding, word_ends: &[usize]) -> Vec<(usize, usize)> {
    let sequences = if word_ends.is_empty() { Vec::new() } else { encoding.get_sequence_ids() };
    let is_own = |&place: &usize| sequences[place] == Some(0) && encoding.get_special_tokens_mask()[place] == 0;
    let word_of = |place: usize| (word_ends.partition_point(|&end| end < encoding.get_offsets()[place].1), place);
    let mut starts: Vec<(usize, usize)> = (0..sequences.len()).filter(is_own).map(word_of).collect();
    starts.retain(|(word, _)| *word < word_ends.len());
    starts.dedup_by_key(|(word, _)| *word);
    starts
}
