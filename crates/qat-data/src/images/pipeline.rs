//! From an image to a sample: decode, turn upright, resize, crop, flip and normalize. The sizes and rounding are
//! torchvision's.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::imageops::{self, FilterType};
use image::{DynamicImage, GrayImage, ImageDecoder, ImageReader, RgbImage};
use qat_graph::{DType, Extent, Tensor, ValueInfo};
use rayon::prelude::*;

use super::Source;
use crate::conform::declared_type;
use crate::shuffle::Random;
use crate::{DataOptions, Resize};

/// Of a resized image. A photograph has a few tens of millions.
const MOST_PIXELS: u64 = 1 << 27;

#[derive(Debug)]
pub struct Pipeline {
    source: Source,
    options: DataOptions,
    /// The height and the width.
    size: [u32; 2],
    channels: usize,
    channels_last: bool,
    sample_shape: Vec<usize>,
    /// For each channel, what each byte becomes.
    values: Vec<[f32; 256]>,
}

impl Pipeline {
    pub fn new(source: Source, input: &ValueInfo, options: &DataOptions) -> Result<Self> {
        let (name, shape) = (&input.name, input.show_shape());
        let declared: Vec<_> =
            input.shape.as_ref().map_or(vec![None; 3], |shape| shape.iter().skip(1).map(Extent::size).collect());
        let (channels, channels_last, fixed) = match declared[..] {
            [Some(channels @ (1 | 3)), height, width] => (channels, false, [height, width]),
            [height, width, Some(channels @ (1 | 3))] => (channels, true, [height, width]),
            [None, height, width] => (3, false, [height, width]),
            [height, width] => (1, false, [height, width]),
            [_] => (1, false, [None; 2]),
            _ => bail!("the input '{name}', of shape {shape}, is no image with 1 or 3 channels"),
        };
        let asked = match (options.crop, options.resize) {
            (Some(size), _) => Some(size),
            (None, Some(Resize::Exact(height, width))) => Some([height, width]),
            (None, Some(Resize::ShorterSide(side))) => Some([side; 2]),
            (None, None) => None,
        };
        let first = source.decode(0)?;
        let own = asked.unwrap_or([first.height(), first.width()]);
        let size = [0, 1].map(|axis| fixed[axis].map_or(own[axis], |side| side.try_into().unwrap_or(u32::MAX)));
        let [height, width] = checked_size(size.map(u64::from))?.map(|side| side as usize);
        let sample_shape = match declared.len() {
            1 => vec![height * width],
            2 => vec![height, width],
            _ if channels_last => vec![height, width, channels],
            _ => vec![channels, height, width],
        };
        let fits = declared.iter().zip(&sample_shape).all(|(fixed, own)| fixed.is_none_or(|fixed| fixed == *own));
        ensure!(
            fits && options.crop.is_none_or(|crop| crop == size),
            "the images come to {} by {} pixels, but the input '{name}' needs {shape}; change --resize or --crop",
            own[0],
            own[1]
        );
        Ok(Self {
            values: values(input, channels, options)?,
            source,
            options: options.clone(),
            size,
            channels,
            channels_last,
            sample_shape,
        })
    }

    pub fn count(&self) -> usize {
        match &self.source {
            Source::Files(paths) => paths.len(),
            Source::Pixels(pixels) => pixels.shape()[0],
        }
    }

    /// `chance` is a seed and an epoch, for training.
    pub fn batch(&self, rows: &[usize], chance: Option<[u64; 2]>) -> Result<Tensor> {
        let mut batch = Tensor::try_zeros(DType::Float32, &[&[rows.len()], &self.sample_shape[..]].concat())?;
        let values: &mut [f32] =
            bytemuck::try_cast_slice_mut(batch.bytes_mut().unwrap_or_default()).unwrap_or_default();
        let samples = values.par_chunks_mut(self.sample_shape.iter().product()).zip(rows);
        let fill = |(sample, &row): (&mut [f32], &usize)| {
            self.fill(sample, row, chance.map(|[seed, epoch]| Random::for_sample(seed, epoch, row)))
        };
        samples.map(fill).collect::<Vec<_>>().into_iter().collect::<Result<()>>()?;
        Ok(batch)
    }

    fn fill(&self, sample: &mut [f32], row: usize, mut random: Option<Random>) -> Result<()> {
        let image = self.source.decode(row)?;
        let [height, width] =
            self.resized([image.height(), image.width()]).with_context(|| self.source.describe(row))?;
        let pixels = match image {
            _ if self.channels == 3 => resize(image.into_rgb8(), height, width),
            image => resize(grey(image), height, width),
        };

        let mut random_crop = self.options.random_crop.zip(random.as_mut());
        let [top, left] = [(height, self.size[0]), (width, self.size[1])].map(|(side, wanted)| {
            let spare = i64::from(side) - i64::from(wanted);
            match &mut random_crop {
                Some((padding, random)) if spare + 2 * i64::from(*padding) >= 0 => {
                    random.up_to((spare + 2 * i64::from(*padding)) as usize) as i64 - i64::from(*padding)
                }
                _ if spare < 0 => spare / 2,
                _ => (spare as f64 / 2.0).round_ties_even() as i64,
            }
        });
        let is_flipped = self.options.flip && random.is_some_and(|mut random| random.up_to(1) == 1);
        let ([rows, columns], channels) = (self.size.map(|side| side as usize), self.channels);
        for (y, x) in (0..rows).flat_map(|y| (0..columns).map(move |x| (y, x))) {
            let (from_y, from_x) = (top + y as i64, left + if is_flipped { columns - 1 - x } else { x } as i64);
            let is_inside = (0..i64::from(height)).contains(&from_y) && (0..i64::from(width)).contains(&from_x);
            for (channel, values) in self.values.iter().enumerate() {
                let byte = if is_inside {
                    pixels[(from_y * i64::from(width) + from_x) as usize * channels + channel]
                } else {
                    0
                };
                let at = if self.channels_last {
                    (y * columns + x) * channels + channel
                } else {
                    (channel * rows + y) * columns + x
                };
                sample[at] = values[usize::from(byte)];
            }
        }
        Ok(())
    }

    fn resized(&self, own: [u32; 2]) -> Result<[u32; 2]> {
        let covering = |wanted: [u32; 2]| {
            let ([height, width], [rows, columns]) = (own.map(|side| u64::from(side.max(1))), wanted.map(u64::from));
            if rows * width >= columns * height {
                [rows, rows * width / height]
            } else {
                [columns * height / width, columns]
            }
        };
        checked_size(match (self.options.resize, self.options.crop) {
            (Some(Resize::Exact(height, width)), _) => [height.into(), width.into()],
            (Some(Resize::ShorterSide(side)), _) => covering([side; 2]),
            (None, Some(_)) => return Ok(own),
            (None, None) => covering(self.size),
        })
    }

    pub fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        let DataOptions { resize, crop, mean, std, flip, random_crop, .. } = &self.options;
        let resize = resize.map(|resize| match resize {
            Resize::ShorterSide(side) => [side, 0],
            Resize::Exact(height, width) => [height, width],
        });
        sum.update(serde_json::json!([resize, crop, mean, std, flip, random_crop]).to_string().as_bytes());
        let paths = match &self.source {
            Source::Pixels(pixels) => return pixels.add_to_checksum(sum),
            Source::Files(paths) => paths,
        };
        for path in paths.iter() {
            sum.update(path.file_name().unwrap_or_default().as_encoded_bytes());
            sum.update(&path.metadata().map_or(0, |found| found.len()).to_le_bytes());
        }
        Ok(())
    }
}

fn checked_size([height, width]: [u64; 2]) -> Result<[u32; 2]> {
    let is_within = (1..=MOST_PIXELS).contains(&height.saturating_mul(width));
    ensure!(is_within, "an image would have {height} by {width} pixels, but must have from 1 to {MOST_PIXELS}");
    Ok([height as u32, width as u32])
}

fn values(input: &ValueInfo, channels: usize, options: &DataOptions) -> Result<Vec<[f32; 256]>> {
    let dtype = declared_type(input)?;
    for (flag, numbers) in [("--mean", &options.mean), ("--std", &options.std)] {
        let (name, count) = (&input.name, numbers.len());
        ensure!(
            count == 0 || dtype.is_float(),
            "the input '{name}' is {dtype} and takes plain pixels, so leave out {flag}"
        );
        ensure!(
            count <= 1 || count == channels,
            "{flag} has {count} numbers, but the input '{name}' has {channels} channels"
        );
    }
    let of = |numbers: &[f32], channel: usize, absent: f32| {
        numbers.get(channel).or(numbers.first()).copied().unwrap_or(absent)
    };
    let divisor = if dtype.is_float() { 255.0 } else { 1.0 };
    let table = |channel| {
        std::array::from_fn(|byte| {
            (byte as f32 / divisor - of(&options.mean, channel, 0.0)) / of(&options.std, channel, 1.0)
        })
    };
    Ok((0..channels).map(table).collect())
}

fn resize<P: image::Pixel<Subpixel = u8> + 'static>(
    image: image::ImageBuffer<P, Vec<u8>>,
    height: u32,
    width: u32,
) -> Vec<u8> {
    if image.dimensions() == (width, height) {
        image
    } else {
        imageops::resize(&image, width, height, FilterType::Triangle)
    }
    .into_raw()
}

/// With the weights of ITU-R 601, as Pillow and OpenCV have them.
fn grey(image: DynamicImage) -> GrayImage {
    let colour = image.into_rgb8();
    GrayImage::from_fn(colour.width(), colour.height(), |x, y| {
        let [red, green, blue] = colour.get_pixel(x, y).0.map(u32::from);
        [((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16) as u8].into()
    })
}

impl Source {
    fn describe(&self, row: usize) -> String {
        match self {
            Self::Files(paths) => paths[row].display().to_string(),
            Self::Pixels(_) => format!("sample {row}"),
        }
    }

    fn decode(&self, row: usize) -> Result<DynamicImage> {
        let pixels = match self {
            Self::Files(paths) => {
                return decode_file(&paths[row])
                    .with_context(|| format!("cannot read the image {}", self.describe(row)));
            }
            Self::Pixels(pixels) => pixels,
        };
        let (&[(1..), height, width] | &[(1..), height, width, 1 | 3]) = pixels.shape() else {
            bail!(
                "its shape is {:?}, but images need [samples, height, width], or with 3 channels last",
                pixels.shape()
            )
        };
        let [height, width] = checked_size([height as u64, width as u64])?;
        let mut bytes = vec![0; pixels.row_bytes()];
        pixels.copy_row(row, &mut bytes)?;
        let image = match pixels.shape().get(3) {
            Some(3) => RgbImage::from_raw(width, height, bytes).map(DynamicImage::from),
            _ => GrayImage::from_raw(width, height, bytes).map(DynamicImage::from),
        };
        image.context("the image is cut short")
    }
}

/// The content tells the format, as scraped files often have the wrong extension.
fn decode_file(path: &Path) -> Result<DynamicImage> {
    ensure!(path.metadata()?.is_file(), "it is no file");
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    checked_size(<[u32; 2]>::from(decoder.dimensions()).map(u64::from))?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}
