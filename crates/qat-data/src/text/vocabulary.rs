//! Reads a `tokenizer.json` with the library for its format.
//!
//! tokenizers 1 writes the format 2.0, which earlier releases cannot read. It also reads most files
//! of the format 1.0, but refuses some that work in those releases, so each format has its own
//! library.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::Value;
use tokenizers_1::{DecodeOptions, EncodeOptions};

use super::pieces::for_each_piece;
use super::template::{Part, Template};
use crate::encoding::read_text;

/// Turns text into token ids, with no special tokens, padding or truncation.
pub struct Vocabulary {
    library: Library,
    file: FileSettings,
}

enum Library {
    Format1(Box<tokenizers::Tokenizer>),
    Format2(tokenizers_1::Tokenizer),
}

/// The parts of a `tokenizer.json` that are read here, in either format.
#[derive(Default, Deserialize)]
#[serde(default)]
struct FileSettings {
    version: Value,
    padding: Value,
    truncation: Value,
    pre_tokenizer: Value,
    piece_normalizer: Value,
    role_to_token: Value,
    model: ModelSettings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelSettings {
    byte_level: Option<bool>,
}

/// Calls a library, and turns a panic into an error. Both panic on some damaged files.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .ok()
        .context("it is damaged")?
        .map_err(|error| anyhow!("{error}"))
}

impl Vocabulary {
    /// Reads a `tokenizer.json`.
    pub fn open(path: &Path) -> Result<Self> {
        let vocabulary = read_text(path).and_then(|json| Self::parse(&json));
        vocabulary.with_context(|| format!("cannot read the tokenizer {}", path.display()))
    }

    /// Reads the text of a `tokenizer.json`.
    pub fn parse(json: &str) -> Result<Self> {
        let file: FileSettings = serde_json::from_str(json)?;
        let library = guarded(|| {
            if file
                .version
                .as_str()
                .is_some_and(|version| version != "1.0")
            {
                return Ok(Library::Format2(tokenizers_1::from_json(json)?));
            }
            let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(Library::Format1(Box::new(tokenizer)))
        })?;
        Ok(Self { library, file })
    }

    /// Returns the id of a token, if it has that.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        match &self.library {
            Library::Format1(tokenizer) => tokenizer.token_to_id(token),
            Library::Format2(tokenizer) => tokenizer.token_to_id(token),
        }
    }

    /// Returns the token of an id, if it has that.
    pub fn token_of(&self, id: u32) -> Option<String> {
        match &self.library {
            Library::Format1(tokenizer) => tokenizer.id_to_token(id),
            Library::Format2(tokenizer) => tokenizer.id_to_token(id),
        }
    }

    /// Returns the id that the file itself pads with, if it names one.
    pub fn pad_id(&self) -> Option<u32> {
        let by_role = || self.id_of(self.file.role_to_token["pad_token"].as_str()?);
        self.file.padding["pad_id"]
            .as_u64()
            .and_then(|id| id.try_into().ok())
            .or_else(by_role)
    }

    /// Whether the file itself pads before a text.
    pub fn pads_left(&self) -> bool {
        self.file.padding["direction"] == "Left"
    }

    /// Returns the length to which the file itself truncates, if it does.
    pub fn max_length(&self) -> Option<usize> {
        self.file.truncation["max_length"].as_u64()?.try_into().ok()
    }

    /// Whether the file itself cuts off the start of a long text.
    pub fn cuts_left(&self) -> bool {
        self.file.truncation["direction"] == "Left"
    }

    /// Returns the one text of a pair that the file lets be cut, if it does not let both.
    pub fn only_text_to_cut(&self) -> Option<usize> {
        ["OnlyFirst", "OnlySecond"]
            .iter()
            .position(|strategy| self.file.truncation["strategy"] == *strategy)
    }

    /// Whether the space before a word is part of its token, and none is added before a text's
    /// first word.
    pub fn lacks_prefix_space(&self) -> bool {
        fn lacks(step: &Value) -> bool {
            match step["type"].as_str() {
                Some("ByteLevel") => step["add_prefix_space"] == false,
                Some("Metaspace") => {
                    step["prepend_scheme"] == "never"
                        || step["prepend"] == "never"
                        || step["add_prefix_space"] == false
                }
                _ => step["pretokenizers"]
                    .as_array()
                    .is_some_and(|steps| steps.iter().any(lacks)),
            }
        }
        let FileSettings {
            pre_tokenizer,
            piece_normalizer,
            model,
            ..
        } = &self.file;
        lacks(pre_tokenizer)
            || lacks(piece_normalizer)
            || model.byte_level == Some(true) && piece_normalizer.is_null()
    }

    /// Gives `take` a text's ids, in one part or several, for as long as it returns true.
    pub fn encode(&self, text: &str, mut take: impl FnMut(&[u32]) -> bool) -> Result<()> {
        guarded(|| match &self.library {
            Library::Format1(tokenizer) => for_each_piece(tokenizer, text, take),
            Library::Format2(tokenizer) => {
                let options = EncodeOptions::no_specials()
                    .without_padding()
                    .without_truncation();
                for encoding in tokenizer.encode(text, &options).wait()? {
                    take(encoding.ids());
                }
                Ok(())
            }
        })
    }

    /// Returns the text of some ids, without the special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| match &self.library {
            Library::Format1(tokenizer) => tokenizer.decode(ids, true),
            Library::Format2(tokenizer) => {
                let mut options = DecodeOptions::default();
                options.skip_special_tokens = true;
                tokenizer.decode(ids, &options)
            }
        })
    }

    /// Returns the special tokens that go around one text, or around a pair.
    pub fn template(&self, is_pair: bool) -> Result<Template> {
        let mut parts = Vec::new();
        match &self.library {
            Library::Format1(tokenizer) => {
                // Its post-processors show what they add only by adding it, here around ids that no
                // token has.
                let marker = |text: u32| {
                    let token = tokenizers::Token::new(u32::MAX - text, String::new(), (0, 0));
                    tokenizers::Encoding::from_tokens(vec![token], text)
                };
                let marked = guarded(|| {
                    tokenizer.post_process(marker(0), is_pair.then(|| marker(1)), true)
                })?;
                for (&id, &type_id) in marked.get_ids().iter().zip(marked.get_type_ids()) {
                    let text = (u32::MAX - id) as usize;
                    parts.push((
                        if text < 2 {
                            Part::Text(text)
                        } else {
                            Part::Special(id)
                        },
                        type_id,
                    ));
                }
            }
            Library::Format2(tokenizer) => {
                let processor = tokenizer.get_post_processor();
                let own = if is_pair {
                    processor.pair()
                } else {
                    processor.single()
                };
                let special = |&(token, type_id): &(tokenizers_1::Token, u8)| {
                    (Part::Special(token.into()), type_id.into())
                };
                parts.extend(own.prefix.iter().map(special));
                parts.push((Part::Text(0), own.a_type_id.into()));
                parts.extend(own.infix.iter().map(special));
                parts.extend(own.b_type_id.map(|type_id| (Part::Text(1), type_id.into())));
                parts.extend(own.suffix.iter().map(special));
            }
        }
        Ok(Template(parts))
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Vocabulary(format {})", self.file.version)
    }
}
