use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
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
    /// What black and white become, such as 0..1, 0..255 or -1..1. A folder of images needs it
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
    /// The classes in the model's order: with commas between them, or as a file with one on each line [default: sorted]
    #[arg(long, value_name = "NAMES|FILE")]
    classes: Option<String>,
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
    /// The most tokens in a sample [default: the model's fixed length, the tokenizer's limit, or 512]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    max_length: Option<usize>,
    /// Label each token with the next one [default: if the graph is that of a language model]
    #[arg(long)]
    next_token: bool,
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
    /// An artifact folder supplies the flags that it was trained with. A model file supplies none.
    pub fn open(self, model: &Path) -> Result<Dataset, Box<dyn std::error::Error>> {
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
        (options.letterbox, options.pixel_range, options.bgr) = (self.letterbox, self.pixel_range, self.bgr);
        (options.tokenizer, options.max_length, options.next_token) =
            (self.tokenizer, self.max_length, self.next_token);
        let data = Dataset::open_for(model, &self.data, &options)?.with_observer(|text| output::notice(text));
        data.notices().iter().for_each(output::notice);
        Ok(data)
    }
}
