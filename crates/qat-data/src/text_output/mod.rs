//! What is known of a model whose answer is a text: a decoder that generates tokens, or a CTC model
//! that scores letters.

mod generation;
mod letters;
mod targets;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use unicode_normalization::UnicodeNormalization;

#[cfg(feature = "text")]
use crate::text::Vocabulary;
pub use generation::Generation;
pub use letters::Letters;
pub use targets::{Target, WithTargets};

/// The way in which a model writes text, with a file beside which its configuration lies.
#[derive(Clone, Debug)]
pub enum TextModel {
    /// It is an encoder with a decoder.
    EncoderDecoder(PathBuf),
    /// It was trained with the CTC loss.
    Ctc(PathBuf),
}

/// The means to get from a model's outputs to text, and back.
pub enum TextOutput {
    /// A decoder generates tokens.
    Tokens(Decoding),
    /// The model scores letters at each frame.
    Letters(Letters),
}

/// The rules and the tokenizer of a decoder.
pub struct Decoding {
    /// How its tokens are chosen.
    pub generation: Generation,
    /// Only text needs the tokenizer, so that the lack of one is an error only then.
    vocabulary: Result<Box<Vocabulary>, String>,
}

impl TextModel {
    /// Reads the model's configuration files.
    pub fn open(&self, tokenizer: Option<&Path>) -> Result<TextOutput> {
        let open = || match self {
            Self::Ctc(file) => Letters::beside(file).map(TextOutput::Letters),
            Self::EncoderDecoder(file) => Ok(TextOutput::Tokens(Decoding {
                generation: Generation::beside(file)?,
                vocabulary: tokenizer
                    .context("the model has no tokenizer.json")
                    .and_then(|path| Vocabulary::open(path).map(Box::new))
                    .map_err(|error| format!("{error:#}")),
            })),
        };
        open().with_kind(ErrorKind::InvalidModel)
    }
}

impl Decoding {
    fn vocabulary(&self) -> Result<&Vocabulary> {
        let vocabulary = self.vocabulary.as_deref();
        vocabulary.map_err(|message| ErrorKind::InvalidModel.error(message.clone()))
    }

    /// Returns the tokens that follow the prompt in a text, with the one that ends it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let space = if self.generation.starts_with_space {
            " "
        } else {
            ""
        };
        let mut ids = Vec::new();
        self.vocabulary()?
            .encode(&format!("{space}{}", text.trim().nfc()), |more| {
                ids.extend_from_slice(more);
                true
            })?;
        ids.push(self.generation.ends[0]);
        Ok(ids)
    }

    /// Returns the text of some tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary()?.decode(ids)
    }
}

/// Stands in for the tokenizer in a build without one.
#[cfg(not(feature = "text"))]
enum Vocabulary {}

#[cfg(not(feature = "text"))]
impl Vocabulary {
    fn open(_: &Path) -> Result<Self> {
        anyhow::bail!("a tokenizer needs the feature 'text'")
    }

    fn encode(&self, _: &str, _: impl FnMut(&[u32]) -> bool) -> Result<()> {
        match *self {}
    }

    fn decode(&self, _: &[u32]) -> Result<String> {
        match *self {}
    }
}
