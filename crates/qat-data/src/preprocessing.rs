//! How raw data was read for training, so that later commands read theirs alike.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::contents::Kind;
use crate::{DataOptions, Resize};

/// Part of the checkpoint format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    pub(crate) kind: Kind,
    pub(crate) column_order: Vec<String>,
    shorter_side: Option<u32>,
    exact_size: Option<[u32; 2]>,
    crop: Option<[u32; 2]>,
    letterbox: Option<u8>,
    pixel_range: Option<[f32; 2]>,
    bgr: bool,
    mean: Vec<f32>,
    std: Vec<f32>,
    classes: Vec<String>,
    label_columns: Vec<String>,
    skip_columns: Vec<String>,
    text_columns: Vec<String>,
    max_length: Option<usize>,
    next_token: bool,
    /// Whoever stores this keeps a copy of the file, and names that here after loading.
    #[serde(skip)]
    pub tokenizer: Option<PathBuf>,
    pub has_tokenizer: bool,
}

impl Preprocessing {
    pub(crate) fn new(kind: Kind, options: DataOptions, column_order: Vec<String>) -> Self {
        let DataOptions { crop, letterbox, pixel_range, bgr, mean, std, classes, max_length, next_token, .. } = options;
        let (shorter_side, exact_size) = match options.resize {
            Some(Resize::ShorterSide(side)) => (Some(side), None),
            Some(Resize::Exact(height, width)) => (None, Some([height, width])),
            None => (None, None),
        };
        Self {
            kind,
            column_order,
            shorter_side,
            exact_size,
            crop,
            letterbox,
            pixel_range,
            bgr,
            mean,
            std,
            classes,
            label_columns: options.label_columns,
            skip_columns: options.skip_columns,
            text_columns: options.text_columns,
            max_length,
            next_token,
            has_tokenizer: options.tokenizer.is_some(),
            tokenizer: options.tokenizer,
        }
    }

    /// Fills in what is not given. A new pixel range or tokenizer starts afresh, or no switch could be turned off.
    pub(crate) fn complete(&self, given: &DataOptions, has_columns: bool) -> DataOptions {
        fn or<T: Clone>(given: &[T], stored: &[T]) -> Vec<T> {
            if given.is_empty() { stored } else { given }.to_vec()
        }
        let mut options = DataOptions { classes: or(&given.classes, &self.classes), ..given.clone() };
        if given.pixel_range.is_some() || given.tokenizer.is_some() {
            return options;
        }
        let resize = self
            .shorter_side
            .map(Resize::ShorterSide)
            .or(self.exact_size.map(|[height, width]| Resize::Exact(height, width)));
        (options.resize, options.crop) = (given.resize.or(resize), given.crop.or(self.crop));
        (options.letterbox, options.pixel_range) = (given.letterbox.or(self.letterbox), self.pixel_range);
        (options.mean, options.std) = (or(&given.mean, &self.mean), or(&given.std, &self.std));
        (options.tokenizer, options.max_length) = (self.tokenizer.clone(), given.max_length.or(self.max_length));
        (options.bgr, options.next_token) = (given.bgr || self.bgr, given.next_token || self.next_token);
        if has_columns {
            options.label_columns = or(&given.label_columns, &self.label_columns);
            options.skip_columns = or(&given.skip_columns, &self.skip_columns);
            options.text_columns = or(&given.text_columns, &self.text_columns);
        }
        options
    }
}
