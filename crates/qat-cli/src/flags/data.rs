use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use qat::{DataOptions, Dataset, Resize};

use super::at_least_one;
use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// An .npz, .safetensors, .csv, .tsv, .jsonl or .txt file; an IDX image file; a folder of .npy files; or a folder of
    /// images, with a subfolder for each class or none
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Scale images so that the shorter side is N, or to HxW [default: until they cover the model's input]
    #[arg(long, value_name = "N|HxW", value_parser = size)]
    resize: Option<Size>,
    /// Cut this much from their centre [default: the model's input]
    #[arg(long, value_name = "N|HxW", value_parser = size)]
    crop: Option<Size>,
    /// Scale images until they just fit into the model's input, and fill the rest with the grey LEVEL [default: 114]
    #[arg(long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "114", conflicts_with = "crop")]
    letterbox: Option<u8>,
    /// The filter that resizes images [default: the model's, or bilinear]
    #[arg(long, value_name = "FILTER")]
    interpolation: Option<Interpolation>,
    /// What black and white become, such as 0..1, 0..255 or -1..1. Images need it, unless the model says it
    #[arg(long, value_name = "LOW..HIGH", allow_hyphen_values = true, value_parser = pixel_range)]
    pixel_range: Option<[f32; 2]>,
    /// The model takes blue first and red last
    #[arg(long)]
    bgr: bool,
    /// Subtract this from the pixels in their range: one number, or one for each of the model's channels
    #[arg(long, value_name = "X,Y,Z", value_delimiter = ',', allow_hyphen_values = true)]
    mean: Vec<f32>,
    /// Then divide by this standard deviation
    #[arg(long, value_name = "X,Y,Z", value_delimiter = ',')]
    std: Vec<f32>,
    /// In training, mirror half of the images
    #[arg(long)]
    flip: bool,
    /// In training, crop at a random place, after adding PADDING black pixels on each side
    #[arg(long, value_name = "PADDING", num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    random_crop: Option<u32>,
    /// The classes in the model's order: with commas between them, or as a file with one on each line [default: the
    /// model's, or sorted]
    #[arg(long, value_name = "NAMES|FILE")]
    classes: Option<String>,
    /// Whether a table's first row names its columns [default: as its cells show]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    header: Option<bool>,
    /// What stands before the fraction in a table's numbers such as 1.234 and 1,234 [default: as its other numbers show]
    #[arg(long, value_name = "MARK")]
    decimal_mark: Option<DecimalMark>,
    /// The column of a table that holds the label, by its name or its number from 1. Repeat it for several targets
    #[arg(long, value_name = "COLUMN")]
    label_column: Vec<String>,
    /// A column to ignore. May be repeated
    #[arg(long, value_name = "COLUMN")]
    skip_column: Vec<String>,
    /// A tokenizer.json, for text
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The column that holds the text. Give two for pairs
    #[arg(long, value_name = "COLUMN")]
    text_column: Vec<String>,
    /// The most tokens in a sample [default: the model's fixed length, its configured limit, or 512]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    max_length: Option<usize>,
    /// The token that fills up short texts [default: the tokenizer's]
    #[arg(long, value_name = "TOKEN")]
    pad_token: Option<String>,
    /// Label each token with the next one [default: if the graph is that of a language model]
    #[arg(long)]
    next_token: bool,
    /// Ignore what the model says about its data: in its metadata, its checkpoint and the JSON files beside it
    #[arg(long)]
    no_model_config: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Interpolation {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

#[derive(Clone, Copy, ValueEnum)]
enum DecimalMark {
    Point,
    Comma,
}

/// One side, or the height and the width.
type Size = (u32, Option<u32>);

fn size(text: &str) -> Result<Size, &'static str> {
    let side = |text: &str| text.parse().ok().filter(|&side| side > 0).ok_or("expected a size such as 224 or 240x320");
    text.split_once('x')
        .map_or_else(|| Ok((side(text)?, None)), |(height, width)| Ok((side(height)?, Some(side(width)?))))
}

/// Also with a comma, a colon or a dash between the two, or as the upper end alone.
fn pixel_range(text: &str) -> Result<[f32; 2], &'static str> {
    let number = |text: &str| text.trim().parse::<f32>().ok().filter(|number| number.is_finite());
    let at_dash = || text.match_indices('-').find(|(at, _)| *at > 0).map(|(at, _)| (&text[..at], &text[at + 1..]));
    let (low, high) = text.split_once("..").or(text.split_once([',', ':'])).or_else(at_dash).unwrap_or(("0", text));
    let range = number(low).zip(number(high)).filter(|(low, high)| low < high);
    range.map(Into::into).ok_or("expected a range such as 0..1, 0..255 or -1..1")
}

fn class_names(given: &str) -> qat::Result<Vec<String>> {
    if Path::new(given).is_file() {
        return Dataset::read_class_names(given);
    }
    Ok(given.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect())
}

impl DataFlags {
    /// Opens the data for a model file or an artifact folder, which supplies what the flags leave open.
    pub fn open(self, model: &Path) -> Result<Dataset, Box<dyn std::error::Error>> {
        let mut options = DataOptions::default();
        options.resize = self
            .resize
            .map(|(side, width)| width.map_or(Resize::ShorterSide(side), |width| Resize::Exact(side, width)));
        options.crop = self.crop.map(|(height, width)| [height, width.unwrap_or(height)]);
        options.letterbox = self.letterbox;
        options.interpolation = self.interpolation.map(|filter| match filter {
            Interpolation::Nearest => qat::Interpolation::Nearest,
            Interpolation::Bilinear => qat::Interpolation::Bilinear,
            Interpolation::Bicubic => qat::Interpolation::Bicubic,
            Interpolation::Lanczos => qat::Interpolation::Lanczos,
        });
        options.pixel_range = self.pixel_range;
        options.bgr = self.bgr;
        options.mean = self.mean;
        options.std = self.std;
        options.flip = self.flip;
        options.random_crop = self.random_crop;
        options.classes = self.classes.as_deref().map(class_names).transpose()?.unwrap_or_default();
        options.header = self.header;
        options.decimal_mark = self.decimal_mark.map(|mark| match mark {
            DecimalMark::Point => qat::DecimalMark::Point,
            DecimalMark::Comma => qat::DecimalMark::Comma,
        });
        options.label_columns = self.label_column;
        options.skip_columns = self.skip_column;
        options.tokenizer = self.tokenizer;
        options.text_columns = self.text_column;
        options.max_length = self.max_length;
        options.pad_token = self.pad_token;
        options.next_token = self.next_token;
        options.use_model_config = !self.no_model_config;
        let data = Dataset::open_for(model, &self.data, &options)?.with_observer(|text| output::notice(text));
        data.notices().iter().for_each(output::notice);
        Ok(data)
    }
}
