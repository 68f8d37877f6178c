//! Texts to samples of tokens, by a Hugging Face `tokenizer.json`.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use qat_base::ErrorKind;

use super::settings::settle;
use super::template::{Part, Template};
use super::vocabulary::Vocabulary;
use crate::encoding::read_text;
use crate::model_config::GENAI_CONFIG;
use crate::preprocessing::{TokenizerSettings, text_checksum};
use crate::request::Request;

/// The most tokens of a sample, where nothing else sets that.
const USUAL_LIMIT: usize = 512;
/// The tokens in a window of a packed text, where nothing else sets that. Each token has a logit
/// for the whole vocabulary, so a model's full context would cost far too much.
const USUAL_WINDOW: usize = 256;
/// The user hears of a long text each time that so many more of its tokens are made.
const TOKENS_PER_NOTICE: usize = 2_000_000;

/// A vocabulary, with the settings for its use.
#[derive(Debug)]
pub struct Tokenizer {
    vocabulary: Vocabulary,
    /// How it pads, truncates and spaces texts.
    pub settings: TokenizerSettings,
}

/// A sample's text, or the first of its pair.
pub enum Text<'a> {
    /// Running text.
    Plain(&'a str),
    /// What a chat template has written, with its special tokens and spaces.
    Rendered(&'a str),
    /// Words that are tokenized one by one.
    Words(Vec<String>),
}

/// What becomes of long texts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Truncation {
    /// The most tokens of a sample, with the special ones.
    pub limit: usize,
    /// Whether the rest of a long text makes further samples.
    pub keeps_rest: bool,
}

/// The number of a word, and the place of its first token.
type WordStart = (usize, usize);

/// One sample, without padding.
#[derive(Debug)]
pub struct Tokens {
    /// The number of its text.
    pub row: usize,
    /// The id of each token.
    pub ids: Vec<u32>,
    /// The token type of each token, or nothing if all are 0.
    pub types: Vec<u32>,
    /// For a text of words, where each word that is left starts.
    pub word_starts: Vec<WordStart>,
    /// Whether its text starts here, and is longer.
    pub is_cut: bool,
}

/// Makes the samples of each row, all cut in one way.
pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    template: Template,
    /// How many tokens of a sample are left for text.
    room: usize,
    keeps_rest: bool,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`, and settles how it is used.
    pub fn open(path: &Path, request: &Request) -> Result<Self> {
        let unreadable = || {
            format!(
                "cannot read the tokenizer {}, which must be a tokenizer.json",
                path.display()
            )
        };
        let json = read_text(path).with_context(unreadable)?;
        let vocabulary = Vocabulary::parse(&json).with_context(unreadable)?;
        ensure_fits_model(&vocabulary, path, request)?;
        let settings = settle(&vocabulary, text_checksum(&json), request)?;
        Ok(Self {
            vocabulary,
            settings,
        })
    }

    /// Returns the most tokens of a sample, where neither an option nor the model's shape sets
    /// that.
    pub fn limit(&self, keeps_rest: bool) -> usize {
        let own = self.vocabulary.max_length().unwrap_or(USUAL_LIMIT);
        match self.settings.model_limit {
            // Nothing is lost by shorter samples, and a whole context of scores for each token
            // would not fit in memory.
            Some(limit) if keeps_rest => limit.min(own.max(USUAL_LIMIT)),
            limit => limit.unwrap_or(own),
        }
    }

    /// Returns the tokens in a window of a packed text, where nothing else sets that.
    pub fn window(&self) -> usize {
        USUAL_WINDOW.min(self.settings.model_limit.unwrap_or(usize::MAX))
    }

    /// Returns the token of the id 0, unless that is a placeholder such as `[UNK]`, and so stands
    /// for no text.
    pub fn first_word(&self) -> Option<String> {
        self.vocabulary
            .token_of(0)
            .filter(|token| !is_placeholder(token))
    }

    /// Returns an encoder for single texts or for pairs.
    pub fn encoder(&self, truncation: Truncation, is_pair: bool) -> Result<Encoder<'_>> {
        let template = self.vocabulary.template(is_pair).context("the tokenizer")?;
        self.encoder_with(template, truncation)
    }

    /// Returns an encoder that adds no special tokens, for texts that have their own.
    pub fn bare_encoder(&self, truncation: Truncation) -> Result<Encoder<'_>> {
        self.encoder_with(Template(vec![(Part::Text(0), 0)]), truncation)
    }

    fn encoder_with(
        &self,
        template: Template,
        Truncation { limit, keeps_rest }: Truncation,
    ) -> Result<Encoder<'_>> {
        let special = template.special_count();
        ensure!(
            limit > special,
            ErrorKind::InvalidOption.error(format!(
                "a length of {limit} leaves no room for text beside the {special} special \
                 tokens"
            ))
        );
        Ok(Encoder {
            tokenizer: self,
            template,
            room: limit - special,
            keeps_rest,
        })
    }
}

impl Encoder<'_> {
    /// Returns the sample of a row, or all its samples if the rest is kept.
    pub fn encode(&self, row: usize, first: &Text, second: Option<&str>) -> Result<Vec<Tokens>> {
        let (first, word_starts) = match first {
            Text::Plain(text) => (self.text_ids(text)?, Vec::new()),
            Text::Rendered(text) => (self.unspaced_ids(text)?, Vec::new()),
            Text::Words(words) => self.word_ids(words)?,
        };
        let second = second.map(|text| self.text_ids(text)).transpose()?;
        let is_cut = first.len() + second.as_ref().map_or(0, Vec::len) > self.room;
        let sample = |kept: Range<usize>, second: &[u32], is_cut| {
            let texts = [&first[kept.clone()], second];
            let start = self.template.first_text_start(texts);
            let skipped = word_starts.partition_point(|&(_, place)| place < kept.start);
            let words = word_starts[skipped..]
                .iter()
                .take_while(|&&(_, place)| place < kept.end);
            let word_starts = words
                .map(|&(word, place)| (word, start + place - kept.start))
                .collect();
            let (ids, types) = self.template.fill(texts);
            Tokens {
                row,
                ids,
                types,
                word_starts,
                is_cut,
            }
        };
        if self.keeps_rest {
            let window = |start: usize| start..first.len().min(start.saturating_add(self.room));
            let rest = (self.room..first.len())
                .step_by(self.room)
                .map(|start| sample(window(start), &[], false));
            // One token alone has nothing to predict.
            return Ok([sample(window(0), &[], is_cut)]
                .into_iter()
                .chain(rest.filter(|part| part.ids.len() > 1))
                .collect());
        }
        let lengths = match &second {
            Some(second) => self.kept_lengths([first.len(), second.len()]),
            None => [first.len().min(self.room), 0],
        };
        let second = second.unwrap_or_default();
        let kept = |ids: &[u32], length: usize| {
            if self.tokenizer.settings.cuts_left {
                ids.len() - length..ids.len()
            } else {
                0..length
            }
        };
        Ok(vec![sample(
            kept(&first, lengths[0]),
            &second[kept(&second, lengths[1])],
            is_cut,
        )])
    }

    /// Cuts a long text into full samples, of which the last overlaps the one before it. A text that
    /// fits into one gives none. `tell` hears how far a very long text has got.
    pub fn windows(&self, text: &str, tell: &dyn Fn(String)) -> Result<Vec<Tokens>> {
        let mut ids = Vec::new();
        self.tokenizer.vocabulary.encode(text, |more| {
            let told = ids.len() / TOKENS_PER_NOTICE;
            ids.extend_from_slice(more);
            if ids.len() / TOKENS_PER_NOTICE > told {
                let millions = ids.len() / 1_000_000;
                tell(format!("tokenizing; {millions} million tokens so far"));
            }
            true
        })?;
        if ids.len() <= self.room {
            return Ok(Vec::new());
        }
        let window = |start: usize| {
            let start = start.min(ids.len() - self.room);
            let (ids, types) = self.template.fill([&ids[start..][..self.room], &[]]);
            Tokens {
                row: 0,
                ids,
                types,
                word_starts: Vec::new(),
                is_cut: false,
            }
        };
        Ok((0..ids.len()).step_by(self.room).map(window).collect())
    }

    /// Returns a text's ids, with a space before it if the tokenizer's configuration asks for that.
    fn text_ids(&self, text: &str) -> Result<Vec<u32>> {
        if self.tokenizer.settings.spaces_texts && !text.starts_with(' ') {
            self.unspaced_ids(&format!(" {text}"))
        } else {
            self.unspaced_ids(text)
        }
    }

    /// Returns a text's ids. If its end will be cut off, it stops somewhere past the room for them.
    fn unspaced_ids(&self, text: &str) -> Result<Vec<u32>> {
        let settings = &self.tokenizer.settings;
        let mut ids = Vec::new();
        self.tokenizer.vocabulary.encode(text, |more| {
            ids.extend_from_slice(more);
            self.keeps_rest || settings.cuts_left || ids.len() <= self.room
        })?;
        Ok(ids)
    }

    /// Tokenizes each word by itself, as transformers does. Also returns each word that has a
    /// token, with the place of its first.
    fn word_ids(&self, words: &[String]) -> Result<(Vec<u32>, Vec<WordStart>)> {
        let Tokenizer {
            vocabulary,
            settings,
        } = self.tokenizer;
        let needs_spaces = vocabulary.lacks_prefix_space();
        let mut ids = Vec::new();
        let mut starts = Vec::new();
        for (number, word) in words.iter().enumerate() {
            let start = ids.len();
            // The space before a token such as `<unk>` would become a token of its own.
            let is_one_token = || is_placeholder(word) && vocabulary.id_of(word).is_some();
            let is_spaced = if settings.spaces_words {
                !is_one_token()
            } else {
                number > 0
            };
            let space = if needs_spaces && is_spaced { " " } else { "" };
            vocabulary.encode(&format!("{space}{word}"), |more| {
                ids.extend_from_slice(more);
                true
            })?;
            if ids.len() > start {
                starts.push((number, start));
            }
        }
        Ok((ids, starts))
    }

    /// Returns how many tokens each text of a pair keeps. The longer is cut first, unless the
    /// tokenizer names one.
    fn kept_lengths(&self, lengths: [usize; 2]) -> [usize; 2] {
        let named = self
            .tokenizer
            .vocabulary
            .only_text_to_cut()
            .filter(|&text| lengths[1 - text] < self.room);
        let to_cut = named.unwrap_or(usize::from(lengths[0] <= lengths[1]));
        let other = 1 - to_cut;
        let mut kept = lengths;
        if lengths[0] + lengths[1] > self.room {
            kept[other] = if named.is_some() {
                lengths[other]
            } else {
                lengths[other].min(self.room / 2)
            };
            kept[to_cut] = self.room - kept[other];
        }
        kept
    }
}

/// Refuses a tokenizer with more words than the model's configuration allows for. Special tokens
/// beyond those pass: some text models share a tokenizer with a model that also takes images.
fn ensure_fits_model(vocabulary: &Vocabulary, path: &Path, request: &Request) -> Result<()> {
    let stated = request.config.value(GENAI_CONFIG, "vocab_size");
    let Some(size) = stated.and_then(|size| u32::try_from(size.as_u64()?).ok()) else {
        return Ok(());
    };
    let mut surplus = (size..=u32::MAX).map_while(|id| Some((id, vocabulary.token_of(id)?)));
    match surplus.find(|(_, token)| !is_placeholder(token)) {
        Some((id, token)) => Err(ErrorKind::InvalidModel.error(format!(
            "{} is not this model's tokenizer: it gives '{token}' the id {id}, but vocab_size in \
             {GENAI_CONFIG} is {size}",
            path.display()
        ))),
        None => Ok(()),
    }
}

/// Whether a token is spelled as `[UNK]` and `<pad>` are.
fn is_placeholder(token: &str) -> bool {
    token.len() > 2 && token.starts_with(['[', '<']) && token.ends_with([']', '>'])
}
