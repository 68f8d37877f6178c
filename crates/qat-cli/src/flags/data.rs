use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use qat::{DataOptions, Dataset, Resize};

use super::at_least_one;
use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// An .npz, .safetensors, .csv or .tsv file; an IDX image file; a folder of .npy files; or a folder of images, with
    /// a subfolder for each class
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Scale images so that the shorter side is N, or to HxW [default: until they cover the model's input]
    #[arg(long, value_name = "N|HxW", value_parser = size)]
    resize: Option<Size>,
    /// Cut this much from their centre [default: the model's input]
    #[arg(long, value_name = "N|HxW", value_parser = size)]
    crop: Option<Size>,
    /// Subtract this from pixels of 0 to 1: one number, or one for each channel
    #[arg(long, value_name = "R,G,B", value_delimiter = ',', allow_hyphen_values = true)]
    mean: Vec<f32>,
    /// Then divide by this standard deviation
    #[arg(long, value_name = "R,G,B", value_delimiter = ',')]
    std: Vec<f32>,
    /// In training, mirror half of the images
    #[arg(long)]
    flip: bool,
    /// In training, crop at a random place, after adding PADDING black pixels on each side
    #[arg(long, value_name = "PADDING", num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    random_crop: Option<u32>,
    /// The classes in the model's order: with commas between them, or as a file with one on each line [default: sorted]
    #[arg(long, value_name = "NAMES|FILE")]
    classes: Option<String>,
    /// The column of a table that holds the label, by its name or its number from 1. Repeat it for several targets
    #[arg(long, value_name = "COLUMN")]
    label_column: Vec<String>,
    /// A column to ignore. May be repeated
    #[arg(long, value_name = "COLUMN")]
    skip_column: Vec<String>,
    /// A tokenizer.json, for a table of texts
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The column that holds the text. Give two for pairs
    #[arg(long, value_name = "COLUMN")]
    text_column: Vec<String>,
    /// The most tokens in a sample [default: the model's fixed length, the tokenizer's limit, or 512]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    max_length: Option<usize>,
}

/// One side, or the height and the width.
type Size = (u32, Option<u32>);

fn size(text: &str) -> Result<Size, &'static str> {
    let side = |text: &str| text.parse().ok().filter(|&side| side > 0).ok_or("expected a size such as 224 or 240x320");
    text.split_once('x')
        .map_or_else(|| Ok((side(text)?, None)), |(height, width)| Ok((side(height)?, Some(side(width)?))))
}

fn class_names(given: &str) -> Result<Vec<String>, String> {
    let is_file = Path::new(given).is_file();
    let text = if is_file {
        fs::read_to_string(given).map_err(|error| format!("cannot read {given}: {error}"))?
    } else {
        given.into()
    };
    let names = text.trim_start_matches('\u{feff}').split(if is_file { '\n' } else { ',' }).map(str::trim);
    Ok(names.filter(|name| !name.is_empty()).map(str::to_owned).collect())
}

impl DataFlags {
    pub fn open(self) -> Result<Dataset, Box<dyn std::error::Error>> {
        let mut options = DataOptions::default();
        options.resize = self
            .resize
            .map(|(side, width)| width.map_or(Resize::ShorterSide(side), |width| Resize::Exact(side, width)));
        options.crop = self.crop.map(|(height, width)| [height, width.unwrap_or(height)]);
        (options.mean, options.std, options.flip, options.random_crop) =
            (self.mean, self.std, self.flip, self.random_crop);
        options.classes = self.classes.as_deref().map(class_names).transpose()?.unwrap_or_default();
        (options.label_columns, options.skip_columns, options.text_columns) =
            (self.label_column, self.skip_column, self.text_column);
        (options.tokenizer, options.max_length) = (self.tokenizer, self.max_length);
        let data = Dataset::open_with(&self.data, &options)?;
        data.notices().iter().for_each(output::notice);
        Ok(data)
    }
}
