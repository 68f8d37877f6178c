//! How to read data that is not already the model's arrays.

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args};
use qat_base::options::{at_least_one, one_of};
use qat_base::{ErrorKind, WithKind};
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

impl Interpolation {
    const ALL: &[Self] = &[Self::Nearest, Self::Bilinear, Self::Bicubic, Self::Lanczos];
}

impl fmt::Display for Interpolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nearest => "nearest",
            Self::Bilinear => "bilinear",
            Self::Bicubic => "bicubic",
            Self::Lanczos => "lanczos",
        })
    }
}

/// The character before a number's fraction in a table. The other of the two may separate
/// thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DecimalMark {
    /// As in `1,234.5`.
    Point,
    /// As in `1.234,5`.
    Comma,
}

impl DecimalMark {
    const ALL: &[Self] = &[Self::Point, Self::Comma];
}

impl fmt::Display for DecimalMark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Point => "point",
            Self::Comma => "comma",
        })
    }
}

const DEFAULT_MAX_LOADED_BYTES: u64 = 64 << 20;

/// The settings for reading data. The commands that read data have a flag for each but the last.
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
#[allow(
    rustdoc::broken_intra_doc_links,
    reason = "help puts a default in square brackets"
)]
pub struct DataOptions {
    /// Scale images so that the shorter side is N, or to HxW [default: until they cover the model's
    /// input]
    ///
    /// With `crop` but without this, images are not scaled.
    #[arg(long, value_name = "N|HxW", value_parser = parse_resize)]
    pub resize: Option<Resize>,
    /// Cut this much from their centre [default: the model's input]
    ///
    /// It is a height and a width.
    #[arg(long, value_name = "N|HxW", value_parser = parse_crop)]
    pub crop: Option<[u32; 2]>,
    /// Scale images until they just fit into the model's input, and fill the rest with the grey
    /// LEVEL [default: 114]
    ///
    /// That default is for a flag without a value. `None` is no letterboxing.
    #[arg(long, value_name = "LEVEL", conflicts_with = "crop")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "114")]
    pub letterbox: Option<u8>,
    /// The filter that resizes images [default: the model's, or bilinear]
    #[arg(long, value_name = "FILTER", value_parser = one_of(Interpolation::ALL))]
    pub interpolation: Option<Interpolation>,
    /// What black and white become, such as 0..1, 0..255 or -1..1. Images need it, unless the model
    /// says it
    ///
    /// A folder of images, or an array of their bytes, needs it for a float input, unless the
    /// model's configuration has it or a `mean` or `std` below 1 shows it to be 0 to 1.
    #[arg(long, value_name = "LOW..HIGH", allow_hyphen_values = true, value_parser = parse_pixel_range)]
    pub pixel_range: Option<[f32; 2]>,
    /// The model takes blue first and red last
    #[arg(long)]
    pub bgr: bool,
    /// Subtract this from the pixels in their range: one number, or one for each of the model's
    /// channels
    #[arg(
        long,
        value_name = "X,Y,Z",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    pub mean: Vec<f32>,
    /// Then divide by this standard deviation
    #[arg(long, value_name = "X,Y,Z", value_delimiter = ',')]
    pub std: Vec<f32>,
    /// In training, mirror half of the images
    #[arg(long)]
    pub flip: bool,
    /// In training, crop at a random place, after adding PADDING black pixels on each side
    #[arg(long, value_name = "PADDING")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    pub random_crop: Option<u32>,
    /// The names of the classes in the model's order, for image folders and tables. Empty is those
    /// of the model's configuration, or else the names found, sorted.
    // Its flag may name a file to read, so the command line defines that.
    #[arg(skip)]
    pub classes: Vec<String>,
    /// A label that counts in no loss and no score, such as the 255 of a mask's void pixels. May be
    /// repeated. The label -100 never counts
    #[arg(long = "ignore-label", value_name = "N", allow_negative_numbers = true)]
    pub ignored_labels: Vec<i64>,
    /// Whether a table's first row names its columns [default: as its cells show]
    ///
    /// Without it, a table whose cells leave doubt is refused.
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub header: Option<bool>,
    /// What stands before the fraction in a table's numbers such as 1.234 and 1,234 [default: as
    /// its other numbers show]
    #[arg(long, value_name = "MARK", value_parser = one_of(DecimalMark::ALL))]
    pub decimal_mark: Option<DecimalMark>,
    /// The column of a table that holds the label, by its name or its number from 1. Repeat it for
    /// several targets
    #[arg(long = "label-column", value_name = "COLUMN")]
    pub label_columns: Vec<String>,
    /// A column to ignore. May be repeated
    #[arg(long = "skip-column", value_name = "COLUMN")]
    pub skip_columns: Vec<String>,
    /// A tokenizer.json, for text [default: that of a folder with a genai_config.json]
    ///
    /// It makes the table one of texts.
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// The column that holds the text. Give two for pairs
    #[arg(long = "text-column", value_name = "COLUMN")]
    pub text_columns: Vec<String>,
    /// The most tokens in a sample [default: the model's fixed length, its configured limit, or
    /// 512; 256 in a packed text]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    pub max_length: Option<usize>,
    /// Whether a language model reads a long .txt file as one text, cut into full windows of tokens,
    /// or else as one text on each line [default: true]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub pack: Option<bool>,
    /// The token that fills up short texts [default: the tokenizer's]
    ///
    /// The tokenizer's configuration may also name it.
    #[arg(long, value_name = "TOKEN")]
    pub pad_token: Option<String>,
    /// Label each token with the next one [default: if the graph is that of a language model]
    #[arg(long)]
    pub next_token: bool,
    /// Whether the model's metadata and the configuration files beside it complete these settings,
    /// as by default. Messages call its opposite `no_model_config`.
    #[arg(long = "no-model-config", action = ArgAction::SetFalse)]
    #[arg(
        help = "Ignore what the model says about its data: in its metadata, its checkpoint and \
                  the JSON files beside it"
    )]
    pub use_model_config: bool,
    /// An uncompressed array of more bytes stays on disk, and is read batch by batch; 64 MiB by
    /// default.
    #[arg(skip = DEFAULT_MAX_LOADED_BYTES)]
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
            ignored_labels: Vec::new(),
            header: None,
            decimal_mark: None,
            label_columns: Vec::new(),
            skip_columns: Vec::new(),
            tokenizer: None,
            text_columns: Vec::new(),
            max_length: None,
            pack: None,
            pad_token: None,
            next_token: false,
            use_model_config: true,
            most_loaded_bytes: DEFAULT_MAX_LOADED_BYTES,
        }
    }
}

/// Parses `N` for the shorter side, or `HxW`.
fn parse_resize(text: &str) -> Result<Resize, &'static str> {
    Ok(match text.split_once('x') {
        Some((height, width)) => Resize::Exact(parse_side(height)?, parse_side(width)?),
        None => Resize::ShorterSide(parse_side(text)?),
    })
}

/// Parses `N` for a square, or `HxW`.
fn parse_crop(text: &str) -> Result<[u32; 2], &'static str> {
    let (height, width) = text.split_once('x').unwrap_or((text, text));
    Ok([parse_side(height)?, parse_side(width)?])
}

fn parse_side(text: &str) -> Result<u32, &'static str> {
    text.parse()
        .ok()
        .filter(|&side| side > 0)
        .ok_or("expected a size such as 224 or 240x320")
}

/// Parses `LOW..HIGH`, also with a comma, a colon or a dash between the two, or `HIGH` alone.
fn parse_pixel_range(text: &str) -> Result<[f32; 2], &'static str> {
    let number = |text: &str| {
        text.trim()
            .parse::<f32>()
            .ok()
            .filter(|number| number.is_finite())
    };
    // A dash at the start is a minus sign.
    let dash = text.match_indices('-').find(|(at, _)| *at > 0);
    let around_dash = dash.map(|(at, _)| (&text[..at], &text[at + 1..]));
    let (low, high) = text
        .split_once("..")
        .or(text.split_once([',', ':']))
        .or(around_dash)
        .unwrap_or(("0", text));
    match (number(low), number(high)) {
        (Some(low), Some(high)) if low < high => Ok([low, high]),
        _ => Err("expected a range such as 0..1, 0..255 or -1..1"),
    }
}

/// Returns the name of the first of these options that is given.
fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options
        .into_iter()
        .find(|(_, is_given)| *is_given)
        .map(|(name, _)| name)
}

impl DataOptions {
    /// Returns one of the given options that only images take.
    pub(crate) fn image_option(&self) -> Option<&'static str> {
        self.geometry_option().or(self.pixel_option())
    }

    /// Returns one of the given options that move an image's pixels.
    pub(crate) fn geometry_option(&self) -> Option<&'static str> {
        first_given([
            ("`resize`", self.resize.is_some()),
            ("`crop`", self.crop.is_some()),
            ("`letterbox`", self.letterbox.is_some()),
            ("`interpolation`", self.interpolation.is_some()),
            ("`flip`", self.flip),
            ("`random_crop`", self.random_crop.is_some()),
        ])
    }

    /// Returns one of the given options that say which numbers a pixel becomes.
    pub(crate) fn pixel_option(&self) -> Option<&'static str> {
        first_given([
            ("`pixel_range`", self.pixel_range.is_some()),
            ("`bgr`", self.bgr),
            ("`mean`", !self.mean.is_empty()),
            ("`std`", !self.std.is_empty()),
        ])
    }

    /// Returns one of the given options that only tables take.
    pub(crate) fn table_option(&self) -> Option<&'static str> {
        first_given([
            ("`header`", self.header.is_some()),
            ("`decimal_mark`", self.decimal_mark.is_some()),
            ("`label_column`", !self.label_columns.is_empty()),
            ("`skip_column`", !self.skip_columns.is_empty()),
            ("`tokenizer`", self.tokenizer.is_some()),
        ])
    }

    /// Refuses values that are out of range, or that contradict each other.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_images()
            .and_then(|()| self.check_tables())
            .with_kind(ErrorKind::InvalidOption)
    }

    fn check_images(&self) -> Result<()> {
        let sides = match self.resize {
            Some(Resize::ShorterSide(side)) => [side; 2],
            Some(Resize::Exact(height, width)) => [height, width],
            None => [1; 2],
        };
        ensure!(
            sides
                .iter()
                .chain(self.crop.iter().flatten())
                .all(|&side| side > 0),
            "an image's size cannot be 0"
        );
        ensure!(
            self.letterbox.is_none() || self.crop.is_none(),
            "`letterbox` keeps the whole image, so leave out `crop`"
        );
        if let Some([low, high]) = self.pixel_range {
            ensure!(
                low != high && (high - low).is_finite(),
                "`pixel_range` is {low}..{high}, but needs two different, finite numbers"
            );
        }
        ensure!(
            self.mean.iter().all(|mean| mean.is_finite()),
            "the mean is {:?}, but must be finite",
            self.mean
        );
        ensure!(
            self.std.iter().all(|&std| std > 0.0 && std.is_finite()),
            "`std` is {:?}, but must be positive",
            self.std
        );
        Ok(())
    }

    fn check_tables(&self) -> Result<()> {
        ensure!(
            self.text_columns.len() <= 2,
            "a sample has one text or a pair, but {} columns are named",
            self.text_columns.len()
        );
        let is_text = !self.text_columns.is_empty()
            || self.max_length.is_some()
            || self.pack.is_some()
            || self.pad_token.is_some();
        ensure!(
            !is_text || self.tokenizer.is_some(),
            "`text_column`, `pack`, `max_length` and `pad_token` need `tokenizer`"
        );
        let distinct_classes: HashSet<&String> = self.classes.iter().collect();
        ensure!(
            distinct_classes.len() == self.classes.len(),
            "`classes` names a class twice"
        );
        Ok(())
    }
}
