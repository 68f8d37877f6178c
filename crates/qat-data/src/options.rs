//! How to read data that is not already the model's arrays.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The size that an image is scaled to before it is cropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// The shorter side gets this length, and the proportions stay.
    ShorterSide(u32),
    /// The height and the width.
    Exact(u32, u32),
}

/// The filter that resizes an image. Each gives what Pillow's filter of that name does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest pixel.
    Nearest,
    /// A linear filter, with antialiasing.
    Bilinear,
    /// A cubic filter, with antialiasing.
    Bicubic,
    /// A Lanczos filter of three lobes.
    Lanczos,
}

/// The character before a number's fraction in a table. The other of the two may separate thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DecimalMark {
    /// As in `1,234.5`.
    Point,
    /// As in `1.234,5`.
    Comma,
}

/// The settings for reading data. Each but the last is also a flag of the commands that take `--data`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataOptions {
    /// For images. With neither this nor `crop`, each is scaled until it just covers the model's input.
    pub resize: Option<Resize>,
    /// The height and width to cut from an image's centre. `None` is those of the model's input.
    pub crop: Option<[u32; 2]>,
    /// Scales each image until it just fits into the model's input, and fills the rest with this grey level.
    pub letterbox: Option<u8>,
    /// The filter for resizing. `None` is the one that the model's configuration names, or else bilinear.
    pub interpolation: Option<Interpolation>,
    /// What black and white become. A folder of images, or an array of their bytes, needs it for a float input, unless
    /// the model's configuration has it or a `mean` or `std` below 1 shows it to be 0 to 1.
    pub pixel_range: Option<[f32; 2]>,
    /// Whether the model takes blue first and red last.
    pub bgr: bool,
    /// Subtracted from the pixels in their range: one number, or one for each of the model's channels.
    pub mean: Vec<f32>,
    /// The standard deviation that pixels are then divided by.
    pub std: Vec<f32>,
    /// In training, mirrors half of the images left to right.
    pub flip: bool,
    /// In training, crops at a random place, after adding so many black pixels on each side.
    pub random_crop: Option<u32>,
    /// The names of the classes in the model's order, for image folders and tables. Empty is those of the model's
    /// configuration, or else the names found, sorted.
    pub classes: Vec<String>,
    /// Whether a table's first row names its columns. `None` tells that from the cells, and refuses if they leave doubt.
    pub header: Option<bool>,
    /// How a table's `1.234` and `1,234` are read. `None` tells that from its other numbers.
    pub decimal_mark: Option<DecimalMark>,
    /// The columns of a table that hold the label or the targets, each by its name or its number from 1.
    pub label_columns: Vec<String>,
    /// Columns to ignore.
    pub skip_columns: Vec<String>,
    /// A `tokenizer.json`, which makes the table one of texts.
    pub tokenizer: Option<PathBuf>,
    /// The column that holds the text, or the two that hold a pair.
    pub text_columns: Vec<String>,
    /// The most tokens in a sample. `None` is the model's fixed length, or else its configured limit, or 512.
    pub max_length: Option<usize>,
    /// The token that fills up short texts. `None` is the one that the tokenizer or its configuration names.
    pub pad_token: Option<String>,
    /// Labels each token of a text with the next, even if the graph does not show the model to be a language model.
    pub next_token: bool,
    /// Whether the model's metadata and the configuration files beside it complete these settings, as by default.
    pub use_model_config: bool,
    /// An uncompressed array of more bytes stays on disk, and is read batch by batch; 64 MiB by default.
    pub most_loaded_bytes: u64,
}

impl Default for DataOptions {
    fn default() -> Self {
        Self {
            resize: None,
            crop: None,
            letterbox: None,
            interpolation: None,
            pixel_range: None,
            bgr: false,
            mean: Vec::new(),
            std: Vec::new(),
            flip: false,
            random_crop: None,
            classes: Vec::new(),
            header: None,
            decimal_mark: None,
            label_columns: Vec::new(),
            skip_columns: Vec::new(),
            tokenizer: None,
            text_columns: Vec::new(),
            max_length: None,
            pad_token: None,
            next_token: false,
            use_model_config: true,
            most_loaded_bytes: 64 << 20,
        }
    }
}

fn first_given<const N: usize>(flags: [(&'static str, bool); N]) -> Option<&'static str> {
    flags.into_iter().find(|(_, is_given)| *is_given).map(|(flag, _)| flag)
}

impl DataOptions {
    /// One of the given flags that only images take.
    pub(crate) fn image_flag(&self) -> Option<&'static str> {
        self.geometry_flag().or(self.pixel_flag())
    }

    /// One of the given flags that move an image's pixels.
    pub(crate) fn geometry_flag(&self) -> Option<&'static str> {
        first_given([
            ("--resize", self.resize.is_some()),
            ("--crop", self.crop.is_some()),
            ("--letterbox", self.letterbox.is_some()),
            ("--interpolation", self.interpolation.is_some()),
            ("--flip", self.flip),
            ("--random-crop", self.random_crop.is_some()),
        ])
    }

    /// One of the given flags that say which numbers a pixel becomes.
    pub(crate) fn pixel_flag(&self) -> Option<&'static str> {
        first_given([
            ("--pixel-range", self.pixel_range.is_some()),
            ("--bgr", self.bgr),
            ("--mean", !self.mean.is_empty()),
            ("--std", !self.std.is_empty()),
        ])
    }

    /// One of the given flags that only tables take.
    pub(crate) fn table_flag(&self) -> Option<&'static str> {
        first_given([
            ("--header", self.header.is_some()),
            ("--decimal-mark", self.decimal_mark.is_some()),
            ("--label-column", !self.label_columns.is_empty()),
            ("--skip-column", !self.skip_columns.is_empty()),
            ("--tokenizer", self.tokenizer.is_some()),
        ])
    }

    pub(crate) fn check(&self) -> Result<()> {
        let sides = match self.resize {
            Some(Resize::ShorterSide(side)) => [side; 2],
            Some(Resize::Exact(height, width)) => [height, width],
            None => [1; 2],
        };
        ensure!(sides.iter().chain(self.crop.iter().flatten()).all(|&side| side > 0), "an image's size cannot be 0");
        ensure!(
            self.letterbox.is_none() || self.crop.is_none(),
            "--letterbox keeps the whole image, so leave out --crop"
        );
        if let Some([low, high]) = self.pixel_range {
            ensure!(
                low != high && (high - low).is_finite(),
                "--pixel-range is {low}..{high}, but needs two different, finite numbers"
            );
        }
        ensure!(self.mean.iter().all(|mean| mean.is_finite()), "the mean is {:?}, but must be finite", self.mean);
        ensure!(
            self.std.iter().all(|&std| std > 0.0 && std.is_finite()),
            "--std is {:?}, but must be positive",
            self.std
        );
        ensure!(
            self.text_columns.len() <= 2,
            "a sample has one text or a pair, but {} columns are named",
            self.text_columns.len()
        );
        let is_text = !self.text_columns.is_empty() || self.max_length.is_some() || self.pad_token.is_some();
        ensure!(!is_text || self.tokenizer.is_some(), "--text-column, --max-length and --pad-token need --tokenizer");
        let distinct_classes: HashSet<&String> = self.classes.iter().collect();
        ensure!(distinct_classes.len() == self.classes.len(), "--classes names a class twice");
        Ok(())
    }
}
