//! The stored format of [`Preprocessing`], in a checkpoint's header and in a model's metadata.
//!
//! The names and the order of the fields and variants in this file are the bytes of that JSON. A
//! new field must have a default that keeps the meaning of older files, and is left out at that
//! value.

use serde::{Deserialize, Serialize};

use super::Preprocessing;
use crate::options::{Interpolation, Resize};

/// The whole JSON object. [`Preprocessing`] says what its fields mean.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredPreprocessing {
    kind: DataKind,
    column_order: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    answer_columns: Option<AnswerColumns>,
    shorter_side: Option<u32>,
    exact_size: Option<[u32; 2]>,
    crop: Option<[u32; 2]>,
    letterbox: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interpolation: Option<StoredInterpolation>,
    pixel_range: Option<[f32; 2]>,
    bgr: bool,
    mean: Vec<f32>,
    std: Vec<f32>,
    classes: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_assumed_classes: bool,
    label_columns: Vec<String>,
    skip_columns: Vec<String>,
    text_columns: Vec<String>,
    max_length: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pad_token: Option<String>,
    next_token: bool,
    has_tokenizer: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tokenizer_settings: Option<TokenizerSettings>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    ignores_config_files: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pack: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ignored_labels: Vec<i64>,
}

/// The kinds of data, each of which has a reader of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DataKind {
    /// Arrays with names.
    Arrays,
    /// A folder of images, or an IDX file.
    Images,
    /// A table of numbers or of texts.
    Table,
    /// Recordings.
    Audio,
}

/// The columns of a table that hold the labels or targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AnswerColumns {
    /// The names of the columns.
    pub names: Vec<String>,
    /// Whether they are features instead, for an input that needs every column.
    pub may_be_features: bool,
}

/// How a tokenizer is used, by its own file and the configuration beside it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenizerSettings {
    /// The [`text_checksum`](super::text_checksum) of the tokenizer's file.
    pub checksum: u32,
    /// The id that fills up short texts, or `None` where nothing names a pad token.
    pub pad_id: Option<u32>,
    /// Whether padding goes before a text.
    pub pads_left: bool,
    /// Whether a long text loses its start instead of its end.
    pub cuts_left: bool,
    /// The most tokens that the model takes, if its configuration says so.
    pub model_limit: Option<usize>,
    /// Whether a space goes before each text.
    pub spaces_texts: bool,
    /// Whether the first of a list of words gets a space before it, as the others do.
    pub spaces_words: bool,
}

/// The filter that resized the images.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredInterpolation {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

impl From<Preprocessing> for StoredPreprocessing {
    fn from(preprocessing: Preprocessing) -> Self {
        let (shorter_side, exact_size) = match preprocessing.resize {
            Some(Resize::ShorterSide(side)) => (Some(side), None),
            Some(Resize::Exact(height, width)) => (None, Some([height, width])),
            None => (None, None),
        };
        Self {
            kind: preprocessing.kind,
            column_order: preprocessing.column_order,
            answer_columns: preprocessing.answer_columns,
            shorter_side,
            exact_size,
            crop: preprocessing.crop,
            letterbox: preprocessing.letterbox,
            interpolation: preprocessing.interpolation.map(Into::into),
            pixel_range: preprocessing.pixel_range,
            bgr: preprocessing.bgr,
            mean: preprocessing.mean,
            std: preprocessing.std,
            classes: preprocessing.classes,
            has_assumed_classes: preprocessing.has_assumed_classes,
            label_columns: preprocessing.label_columns,
            skip_columns: preprocessing.skip_columns,
            text_columns: preprocessing.text_columns,
            max_length: preprocessing.max_length,
            pad_token: preprocessing.pad_token,
            next_token: preprocessing.next_token,
            has_tokenizer: preprocessing.has_tokenizer,
            tokenizer_settings: preprocessing.tokenizer_settings,
            ignores_config_files: preprocessing.ignores_config_files,
            pack: preprocessing.pack,
            ignored_labels: preprocessing.ignored_labels,
        }
    }
}

impl From<StoredPreprocessing> for Preprocessing {
    fn from(stored: StoredPreprocessing) -> Self {
        let exact = stored
            .exact_size
            .map(|[height, width]| Resize::Exact(height, width));
        Self {
            kind: stored.kind,
            column_order: stored.column_order,
            answer_columns: stored.answer_columns,
            resize: stored.shorter_side.map(Resize::ShorterSide).or(exact),
            crop: stored.crop,
            letterbox: stored.letterbox,
            interpolation: stored.interpolation.map(Into::into),
            pixel_range: stored.pixel_range,
            bgr: stored.bgr,
            mean: stored.mean,
            std: stored.std,
            classes: stored.classes,
            has_assumed_classes: stored.has_assumed_classes,
            label_columns: stored.label_columns,
            skip_columns: stored.skip_columns,
            text_columns: stored.text_columns,
            max_length: stored.max_length,
            pad_token: stored.pad_token,
            next_token: stored.next_token,
            tokenizer: None,
            has_tokenizer: stored.has_tokenizer,
            tokenizer_settings: stored.tokenizer_settings,
            ignores_config_files: stored.ignores_config_files,
            pack: stored.pack,
            ignored_labels: stored.ignored_labels,
        }
    }
}

impl From<Interpolation> for StoredInterpolation {
    fn from(filter: Interpolation) -> Self {
        match filter {
            Interpolation::Nearest => Self::Nearest,
            Interpolation::Bilinear => Self::Bilinear,
            Interpolation::Bicubic => Self::Bicubic,
            Interpolation::Lanczos => Self::Lanczos,
        }
    }
}

impl From<StoredInterpolation> for Interpolation {
    fn from(stored: StoredInterpolation) -> Self {
        match stored {
            StoredInterpolation::Nearest => Self::Nearest,
            StoredInterpolation::Bilinear => Self::Bilinear,
            StoredInterpolation::Bicubic => Self::Bicubic,
            StoredInterpolation::Lanczos => Self::Lanczos,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads the JSON, and checks that it is written back the same but for white space.
    #[track_caller]
    fn round_trip(json: &str) -> Preprocessing {
        let read: Preprocessing = serde_json::from_str(json).unwrap();
        assert_eq!(
            serde_json::to_string(&read).unwrap(),
            json.split_whitespace().collect::<String>()
        );
        read
    }

    #[test]
    fn the_fields_of_the_first_release_are_pinned() {
        let read = round_trip(
            r#"{"kind": "images", "column_order": [], "shorter_side": 256, "exact_size": null,
                "crop": [224, 200], "letterbox": null, "pixel_range": [0.0, 1.0], "bgr": true,
                "mean": [0.485], "std": [0.229], "classes": ["cat", "dog"], "label_columns": [],
                "skip_columns": [], "text_columns": [], "max_length": null, "next_token": false,
                "has_tokenizer": false}"#,
        );
        assert_eq!(read.resize, Some(Resize::ShorterSide(256)));
        assert_eq!(read.crop, Some([224, 200]));
    }

    #[test]
    fn the_fields_that_came_later_are_pinned() {
        let json = r#"{"kind": "table", "column_order": ["a", "y"],
            "answer_columns": {"names": ["y"], "may_be_features": true}, "shorter_side": null,
            "exact_size": [4, 6], "crop": null, "letterbox": 114, "interpolation": "bicubic",
            "pixel_range": null, "bgr": false, "mean": [], "std": [], "classes": [],
            "has_assumed_classes": true, "label_columns": ["y"], "skip_columns": ["id"],
            "text_columns": ["a"], "max_length": 64, "pad_token": "[PAD]", "next_token": true,
            "has_tokenizer": true, "tokenizer_settings": {"checksum": 7, "pad_id": 0,
            "pads_left": true, "cuts_left": false, "model_limit": 512, "spaces_texts": false,
            "spaces_words": true}, "ignores_config_files": true, "pack": true,
            "ignored_labels": [255]}"#;
        let read = round_trip(json);
        assert_eq!(read.resize, Some(Resize::Exact(4, 6)));
        assert_eq!(read.interpolation, Some(Interpolation::Bicubic));
        for filter in ["nearest", "bilinear", "lanczos"] {
            round_trip(&json.replace("bicubic", filter).replace("table", "arrays"));
        }
    }
}
