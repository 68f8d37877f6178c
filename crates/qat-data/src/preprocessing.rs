//! How raw data was read for training, so that later commands read theirs alike.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::classes::Classes;
use crate::contents::{Found, Kind};
use crate::{DataOptions, Interpolation, Resize};

/// The settings with which data was read, and what was found out about it.
///
/// It is part of the checkpoint format and of an exported model's metadata. Fields with a default may be absent there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    pub(crate) kind: Kind,
    /// The columns of a table that were not skipped, in the order in which they feed an input.
    pub(crate) column_order: Vec<String>,
    /// Which of those held the answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) answer_columns: Option<AnswerColumns>,
    shorter_side: Option<u32>,
    exact_size: Option<[u32; 2]>,
    crop: Option<[u32; 2]>,
    letterbox: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interpolation: Option<Interpolation>,
    pixel_range: Option<[f32; 2]>,
    bgr: bool,
    mean: Vec<f32>,
    std: Vec<f32>,
    pub(crate) classes: Vec<String>,
    /// See [`Classes::is_assumed`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_assumed_classes: bool,
    label_columns: Vec<String>,
    skip_columns: Vec<String>,
    text_columns: Vec<String>,
    max_length: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pad_token: Option<String>,
    next_token: bool,
    /// Whoever stores this keeps a copy of the file, and names that here after loading.
    #[serde(skip)]
    pub tokenizer: Option<PathBuf>,
    pub has_tokenizer: bool,
    /// Where this is absent, the tokenizer's own file was all that was read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tokenizer_settings: Option<TokenizerSettings>,
    /// Whether the model's configuration files were left out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) ignores_config_files: bool,
}

/// The columns of a table that hold the labels or targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AnswerColumns {
    pub names: Vec<String>,
    /// Whether they are features instead, for an input that needs every column.
    pub may_be_features: bool,
}

/// How a tokenizer is used, by its own file and the configuration beside it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenizerSettings {
    /// The [`text_checksum`] of the tokenizer's file.
    pub checksum: u32,
    /// `None` where nothing names a pad token.
    pub pad_id: Option<u32>,
    pub pads_left: bool,
    pub cuts_left: bool,
    /// The most tokens that the model takes, if its configuration says so.
    pub model_limit: Option<usize>,
    /// Whether a space goes before each text.
    pub spaces_texts: bool,
    /// Whether the first of a list of words gets a space before it, as the others do.
    pub spaces_words: bool,
}

/// Tells one tokenizer's file from another's.
pub fn text_checksum(text: &str) -> u32 {
    crc32fast::hash(text.as_bytes())
}

impl Preprocessing {
    pub(crate) fn new(kind: Kind, options: &DataOptions, found: &Found, classes: Option<&Classes>) -> Self {
        let options = options.clone();
        Self {
            kind,
            column_order: found.column_order.clone(),
            answer_columns: found.answer_columns.clone(),
            shorter_side: if let Some(Resize::ShorterSide(side)) = options.resize { Some(side) } else { None },
            exact_size: if let Some(Resize::Exact(height, width)) = options.resize {
                Some([height, width])
            } else {
                None
            },
            crop: options.crop,
            letterbox: options.letterbox,
            interpolation: options.interpolation,
            pixel_range: options.pixel_range,
            bgr: options.bgr,
            mean: options.mean,
            std: options.std,
            classes: classes.map(|classes| classes.names.clone()).unwrap_or_default(),
            has_assumed_classes: classes.is_some_and(|classes| classes.is_assumed),
            label_columns: options.label_columns,
            skip_columns: options.skip_columns,
            text_columns: options.text_columns,
            max_length: options.max_length,
            pad_token: options.pad_token,
            next_token: options.next_token,
            has_tokenizer: options.tokenizer.is_some(),
            tokenizer: options.tokenizer,
            tokenizer_settings: found.tokenizer_settings.clone(),
            ignores_config_files: !options.use_model_config,
        }
    }

    /// Whether it says which numbers pixels become.
    pub(crate) fn describes_pixels(&self) -> bool {
        self.pixel_range.is_some() || !self.mean.is_empty() || !self.std.is_empty()
    }

    /// Whether this is the tokenizer that was used. A pipe is not read, as that would leave nothing of it.
    pub(crate) fn was_tokenized_by(&self, tokenizer: &Path) -> bool {
        self.tokenizer_settings.as_ref().is_some_and(|settings| {
            tokenizer.is_file()
                && crate::encoding::read_text(tokenizer).is_ok_and(|text| text_checksum(&text) == settings.checksum)
        })
    }

    /// Whether the given options have a pixel range or a tokenizer to which the stored ones do not belong.
    pub(crate) fn is_replaced_by(&self, given: &DataOptions) -> bool {
        let is_unit_by_default = self.pixel_range.is_none() && given.pixel_range == Some([0.0, 1.0]);
        let has_new_range = given.pixel_range.is_some() && given.pixel_range != self.pixel_range && !is_unit_by_default;
        has_new_range || given.tokenizer.as_deref().is_some_and(|path| !self.was_tokenized_by(path))
    }

    /// Fills in what is not given.
    pub(crate) fn complete(&self, given: &DataOptions, has_columns: bool) -> DataOptions {
        fn fill<T: Clone>(list: &mut Vec<T>, stored: &[T]) {
            if list.is_empty() {
                *list = stored.to_vec();
            }
        }
        let exact = self.exact_size.map(|[height, width]| Resize::Exact(height, width));
        let mut options = given.clone();
        options.resize = given.resize.or(self.shorter_side.map(Resize::ShorterSide)).or(exact);
        options.crop = given.crop.or(self.crop.filter(|_| given.letterbox.is_none()));
        options.letterbox = given.letterbox.or(self.letterbox.filter(|_| given.crop.is_none()));
        options.interpolation = given.interpolation.or(self.interpolation);
        options.pixel_range = given.pixel_range.or(self.pixel_range);
        options.bgr |= self.bgr;
        fill(&mut options.mean, &self.mean);
        fill(&mut options.std, &self.std);
        options.tokenizer = options.tokenizer.or(self.tokenizer.clone());
        options.max_length = given.max_length.or(self.max_length);
        options.pad_token = options.pad_token.or(self.pad_token.clone());
        options.next_token |= self.next_token;
        options.use_model_config &= !self.ignores_config_files;
        if has_columns {
            fill(&mut options.label_columns, &self.label_columns);
            fill(&mut options.skip_columns, &self.skip_columns);
            fill(&mut options.text_columns, &self.text_columns);
        }
        options
    }
}
