//! How raw data was read for training, so that later commands read theirs alike.

mod format;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::classes::Classes;
use crate::files::is_plain_text;
use crate::options::{DataOptions, Interpolation, Resize};
use format::StoredPreprocessing;
pub use format::{AnswerColumns, DataKind, TokenizerSettings};

/// The settings with which data was read, and what was found out about it.
///
/// It is kept in checkpoints and in an exported model's metadata, in the format that the module
/// `format` defines. The private fields are those of [`DataOptions`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredPreprocessing", into = "StoredPreprocessing")]
pub struct Preprocessing {
    pub(crate) kind: DataKind,
    /// The columns of a table that were not skipped, in the order in which they feed an input.
    pub(crate) column_order: Vec<String>,
    /// The columns that held the answers, if that was recorded.
    pub(crate) answer_columns: Option<AnswerColumns>,
    resize: Option<Resize>,
    crop: Option<[u32; 2]>,
    letterbox: Option<u8>,
    interpolation: Option<Interpolation>,
    pixel_range: Option<[f32; 2]>,
    bgr: bool,
    mean: Vec<f32>,
    std: Vec<f32>,
    /// The names of the classes, in the model's order.
    pub(crate) classes: Vec<String>,
    /// Whether no user has ever stated that order.
    pub(crate) has_assumed_classes: bool,
    ignored_labels: Vec<i64>,
    label_columns: Vec<String>,
    skip_columns: Vec<String>,
    text_columns: Vec<String>,
    max_length: Option<usize>,
    pack: bool,
    pad_token: Option<String>,
    next_token: bool,
    /// The tokenizer's file. The path is not stored: whoever stores this keeps a copy of the file,
    /// and names that here after loading.
    pub tokenizer: Option<PathBuf>,
    /// Whether the data was text for a tokenizer.
    pub has_tokenizer: bool,
    /// How the tokenizer was used. Where this is absent, its own file was all that was read.
    pub(crate) tokenizer_settings: Option<TokenizerSettings>,
    /// Whether the model's configuration files were left out.
    pub(crate) ignores_config_files: bool,
}

/// Returns a checksum that tells one tokenizer's file from another's.
pub fn text_checksum(text: &str) -> u32 {
    crc32fast::hash(text.as_bytes())
}

impl Preprocessing {
    /// Records the options and the classes. The caller adds what it found out about a table.
    pub(crate) fn new(kind: DataKind, options: &DataOptions, classes: Option<&Classes>) -> Self {
        let options = options.clone();
        Self {
            kind,
            column_order: Vec::new(),
            answer_columns: None,
            resize: options.resize,
            crop: options.crop,
            letterbox: options.letterbox,
            interpolation: options.interpolation,
            pixel_range: options.pixel_range,
            bgr: options.bgr,
            mean: options.mean,
            std: options.std,
            classes: classes
                .map(|classes| classes.names.clone())
                .unwrap_or_default(),
            has_assumed_classes: classes.is_some_and(|classes| classes.is_assumed),
            ignored_labels: options.ignored_labels,
            label_columns: options.label_columns,
            skip_columns: options.skip_columns,
            text_columns: options.text_columns,
            max_length: options.max_length,
            pack: options.tokenizer.is_some() && options.pack != Some(false),
            pad_token: options.pad_token,
            next_token: options.next_token,
            has_tokenizer: options.tokenizer.is_some(),
            tokenizer: options.tokenizer,
            tokenizer_settings: None,
            ignores_config_files: !options.use_model_config,
        }
    }

    /// Whether it says which numbers pixels become.
    pub(crate) fn describes_pixels(&self) -> bool {
        self.pixel_range.is_some() || !self.mean.is_empty() || !self.std.is_empty()
    }

    /// Whether this is the tokenizer that was used. A pipe is not read, as that would leave nothing
    /// of it.
    pub(crate) fn was_tokenized_by(&self, tokenizer: &Path) -> bool {
        self.tokenizer_settings.as_ref().is_some_and(|settings| {
            tokenizer.is_file()
                && crate::encoding::read_text(tokenizer)
                    .is_ok_and(|text| text_checksum(&text) == settings.checksum)
        })
    }

    /// Whether the given options have a pixel range or a tokenizer to which the stored ones do not
    /// belong.
    pub(crate) fn is_replaced_by(&self, given: &DataOptions) -> bool {
        let is_unit_by_default =
            self.pixel_range.is_none() && given.pixel_range == Some([0.0, 1.0]);
        let has_new_range = given.pixel_range.is_some()
            && given.pixel_range != self.pixel_range
            && !is_unit_by_default;
        has_new_range
            || given
                .tokenizer
                .as_deref()
                .is_some_and(|path| !self.was_tokenized_by(path))
    }

    /// Returns the options for the data at this path: the given ones, and these where none is
    /// given.
    pub(crate) fn complete(&self, given: &DataOptions, data: &Path) -> DataOptions {
        fn fill<T: Clone>(list: &mut Vec<T>, stored: &[T]) {
            if list.is_empty() {
                *list = stored.to_vec();
            }
        }
        let mut options = given.clone();
        options.resize = given.resize.or(self.resize);
        // Cropping and letterboxing exclude each other, so a given one displaces the stored other.
        if given.crop.is_none() && given.letterbox.is_none() {
            options.crop = self.crop;
            options.letterbox = self.letterbox;
        }
        options.interpolation = given.interpolation.or(self.interpolation);
        options.pixel_range = given.pixel_range.or(self.pixel_range);
        options.bgr |= self.bgr;
        fill(&mut options.mean, &self.mean);
        fill(&mut options.std, &self.std);
        fill(&mut options.ignored_labels, &self.ignored_labels);
        options.tokenizer = options.tokenizer.or(self.tokenizer.clone());
        options.max_length = given.max_length.or(self.max_length);
        options.pack = given.pack.or(self.has_tokenizer.then_some(self.pack));
        options.pad_token = options.pad_token.or(self.pad_token.clone());
        options.next_token |= self.next_token;
        options.use_model_config &= !self.ignores_config_files;
        // Plain text has no columns to name.
        if !is_plain_text(data) {
            fill(&mut options.label_columns, &self.label_columns);
            fill(&mut options.skip_columns, &self.skip_columns);
            fill(&mut options.text_columns, &self.text_columns);
        }
        options
    }
}
