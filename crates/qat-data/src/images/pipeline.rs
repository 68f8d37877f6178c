//! From an image to a sample: decode, turn upright, resize, crop, flip and normalize. The sizes and
//! rounding are torchvision's.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Tensor, ValueInfo};
use rayon::prelude::*;

use super::ImageSource;
use super::declared::DeclaredImage;
use super::decode::checked_size;
use super::resize::{Levels, resized_levels};
use crate::column::{Augmentation, BatchMaker};
use crate::contents::Reading;
use crate::image_processor;
use crate::model_config::PREPROCESSOR_CONFIG;
use crate::options::{DataOptions, Interpolation, Resize};
use crate::pixels::Pixels;
use crate::shuffle::Random;

/// Scanners and depth cameras store up to this level in a 16-bit image.
const MAX_12_BIT_LEVEL: u16 = 4095;

/// Makes the batches of one input from images.
#[derive(Debug)]
pub struct ImagePipeline {
    pub(super) source: ImageSource,
    options: DataOptions,
    interpolation: Interpolation,
    /// Whether the sizes are those of a Hugging Face processor, which rounds the place of a crop
    /// down.
    is_sized_by_config: bool,
    /// The height and the width.
    pub(super) size: [u32; 2],
    channels: usize,
    channels_last: bool,
    sample_shape: Vec<usize>,
    pixels: Pixels,
}

/// The part of a resized image that becomes a sample.
pub struct Window {
    /// The height and the width of the resized image.
    pub resized: [u32; 2],
    top: i64,
    /// The column at the sample's left edge.
    left: i64,
    /// It is -1 in a mirrored sample, and otherwise 1.
    direction: i64,
}

impl Window {
    /// Returns the row and the column behind a sample's pixel, unless that is padding.
    pub fn source_of(&self, y: usize, x: usize) -> Option<[usize; 2]> {
        let y = u32::try_from(self.top + y as i64).ok()?;
        let x = u32::try_from(self.left + self.direction * x as i64).ok()?;
        (y < self.resized[0] && x < self.resized[1]).then_some([y as usize, x as usize])
    }
}

impl ImagePipeline {
    /// Settles the size and the layout of a sample, from the input's shape, the options, the
    /// model's configuration and the first image.
    pub fn new(source: ImageSource, input: &ValueInfo, reading: &Reading) -> Result<Self> {
        let mut options =
            image_processor::with_pixel_values(reading.options.clone(), reading.config, input)?;
        let configured = image_processor::geometry(&options, reading.config)?;
        let is_sized_by_config = configured.resize.is_some() || configured.crop.is_some();
        options.resize = options.resize.or(configured.resize);
        options.crop = options.crop.or(configured.crop);
        let declared = DeclaredImage::of(input)?;
        let asked = match (options.crop, options.resize) {
            (Some(size), _) => Some(size),
            (None, Some(Resize::Exact(height, width))) => Some([height, width]),
            (None, Some(Resize::ShorterSide(side))) => Some([side; 2]),
            (None, None) => None,
        };
        let first = source.decode(0)?;
        let own = asked.unwrap_or([first.height(), first.width()]);
        let size = declared.size_or(own);
        let sample_shape = declared.sample_shape(checked_size(size.map(u64::from))?);
        let DeclaredImage {
            channels,
            channels_last,
            ..
        } = declared;
        let name = &input.name;
        let shape = input.show_shape();
        let is_final = options.crop.is_some() || is_sized_by_config;
        ensure!(
            declared.accepts(&sample_shape) && (own == size || !is_final),
            "the images come to {} by {} pixels{}, but the input '{name}' needs {shape}; change \
             `resize` or `crop`",
            own[0],
            own[1],
            if is_sized_by_config {
                format!(" by {PREPROCESSOR_CONFIG}")
            } else {
                String::new()
            }
        );
        Ok(Self {
            pixels: Pixels::new(input, channels, &options, source.customary_range())?,
            source,
            interpolation: image_processor::interpolation(&options, reading.config)?,
            is_sized_by_config,
            options,
            size,
            channels,
            channels_last,
            sample_shape,
        })
    }

    /// Writes one image into its sample.
    fn fill(
        &self,
        sample: &mut [f32],
        row: usize,
        augmentation: Option<Augmentation>,
    ) -> Result<()> {
        let image = self.source.decode(row)?;
        let window = self.window(row, [image.height(), image.width()], augmentation)?;
        let [height, width] = window.resized;
        let levels = resized_levels(image, self.channels, [height, width], self.interpolation);
        if let Levels::Deep(levels) = &levels
            && self.pixels.drops_deep_levels()
            && let Some(peak @ 1..=MAX_12_BIT_LEVEL) = levels.iter().copied().max()
        {
            bail!(
                "the 16-bit image {} has only levels up to {peak}, of which next to none would be \
                 left in the 8 bits that the model takes; convert it to 8 bits as the model's \
                 training data was",
                self.source.describe(row)
            );
        }

        let [rows, columns] = self.size.map(|side| side as usize);
        let channels = self.channels;
        for (y, x) in (0..rows).flat_map(|y| (0..columns).map(move |x| (y, x))) {
            let place = window.source_of(y, x);
            let start = place.map(|[y, x]| (y * width as usize + x) * channels);
            for (channel, values) in self.pixels.tables.iter().enumerate() {
                let from_channel = if self.options.bgr {
                    channels - 1 - channel
                } else {
                    channel
                };
                let value = match (&levels, start.map(|start| start + from_channel)) {
                    (_, None) => values[usize::from(self.options.letterbox.unwrap_or(0))],
                    (Levels::Bytes(bytes), Some(from)) => values[usize::from(bytes[from])],
                    (Levels::Deep(levels), Some(from)) => {
                        self.pixels.deep_value(levels[from], channel)
                    }
                };
                let at = if self.channels_last {
                    (y * columns + x) * channels + channel
                } else {
                    (channel * rows + y) * columns + x
                };
                sample[at] = value;
            }
        }
        Ok(())
    }

    /// Settles how an image of this height and width is resized, cropped and flipped.
    pub fn window(
        &self,
        row: usize,
        own: [u32; 2],
        augmentation: Option<Augmentation>,
    ) -> Result<Window> {
        let resized = self
            .resized(own)
            .with_context(|| self.source.describe(row))?;
        let mut random =
            augmentation.map(|Augmentation { seed, epoch }| Random::for_sample(seed, epoch, row));
        let top = self.crop_start(resized[0], self.size[0], random.as_mut());
        let left = self.crop_start(resized[1], self.size[1], random.as_mut());
        let is_flipped = self.options.flip && random.is_some_and(|mut random| random.up_to(1) == 1);
        let (left, direction) = if is_flipped {
            (left + i64::from(self.size[1]) - 1, -1)
        } else {
            (left, 1)
        };
        Ok(Window {
            resized,
            top,
            left,
            direction,
        })
    }

    /// Returns where a crop of `wanted` pixels starts along a side. It is negative in the padding.
    fn crop_start(&self, side: u32, wanted: u32, random: Option<&mut Random>) -> i64 {
        let spare = i64::from(side) - i64::from(wanted);
        if let Some(random) = random
            && let Some(padding) = self.options.random_crop.map(i64::from)
            && spare + 2 * padding >= 0
        {
            return random.up_to((spare + 2 * padding) as usize) as i64 - padding;
        }
        if spare < 0 || self.is_sized_by_config {
            spare / 2
        } else {
            (spare as f64 / 2.0).round_ties_even() as i64
        }
    }

    /// Returns the height and the width to which an image of this size is scaled.
    fn resized(&self, own: [u32; 2]) -> Result<[u32; 2]> {
        let covering = |wanted: [u32; 2]| {
            let [height, width] = own.map(|side| u64::from(side.max(1)));
            let [rows, columns] = wanted.map(u64::from);
            if rows * width >= columns * height {
                [rows, rows * width / height]
            } else {
                [columns * height / width, columns]
            }
        };
        let inside = || {
            let ratio = [0, 1].map(|axis| f64::from(self.size[axis]) / f64::from(own[axis].max(1)));
            own.map(|side| {
                (f64::from(side) * ratio[0].min(ratio[1]))
                    .round_ties_even()
                    .max(1.0) as u64
            })
        };
        checked_size(match (self.options.resize, self.options.crop) {
            _ if self.options.letterbox.is_some() => inside(),
            (Some(Resize::Exact(height, width)), _) => [height.into(), width.into()],
            (Some(Resize::ShorterSide(side)), _) => covering([side; 2]),
            (None, Some(_)) => return Ok(own),
            (None, None) => covering(self.size),
        })
    }
}

impl fmt::Display for ImagePipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [height, width] = self.size;
        let options = &self.options;
        let layout = match self.sample_shape.len() {
            1 => "flat",
            2 => "NHW",
            _ if self.channels_last => "NHWC",
            _ => "NCHW",
        };
        let colours = if self.channels == 1 {
            "grey"
        } else if options.bgr {
            "BGR"
        } else {
            "RGB"
        };
        let sizing = match (options.letterbox, options.resize) {
            (Some(level), _) => format!("letterboxed with the level {level}"),
            (_, Some(Resize::Exact(height, width))) => {
                format!("from the centre after a resize to {height}x{width}")
            }
            (_, Some(Resize::ShorterSide(side))) => {
                format!("from the centre after a resize of the shorter side to {side}")
            }
            _ if options.crop.is_some() => "from the centre".into(),
            _ => "from the centre after a resize that covers it".into(),
        };
        let filter = match self.interpolation {
            Interpolation::Bilinear => "",
            Interpolation::Nearest => ", nearest",
            Interpolation::Bicubic => ", bicubic",
            Interpolation::Lanczos => ", Lanczos",
        };
        write!(
            f,
            "{layout} {colours}, {height}x{width} {sizing}{filter}, {}",
            self.pixels
        )
    }
}

impl BatchMaker for ImagePipeline {
    fn count(&self) -> usize {
        match &self.source {
            ImageSource::Files(paths) => paths.len(),
            ImageSource::Pixels(pixels) => pixels.shape()[0],
        }
    }

    fn batch(
        &self,
        rows: &[usize],
        _: &[usize],
        augmentation: Option<Augmentation>,
    ) -> Result<Tensor> {
        let mut batch = Tensor::try_zeros(
            DType::Float32,
            &[&[rows.len()], &self.sample_shape[..]].concat(),
        )?;
        let values: &mut [f32] =
            bytemuck::try_cast_slice_mut(batch.bytes_mut().unwrap_or_default()).unwrap_or_default();
        let samples = values
            .par_chunks_mut(self.sample_shape.iter().product())
            .zip(rows);
        let fill = |(sample, &row): (&mut [f32], &usize)| self.fill(sample, row, augmentation);
        // The error is that of the first bad sample, whichever thread fails first.
        for outcome in samples.map(fill).collect::<Vec<_>>() {
            outcome?;
        }
        Ok(batch)
    }

    fn is_loaded(&self) -> bool {
        false
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        let DataOptions {
            resize,
            crop,
            mean,
            std,
            flip,
            random_crop,
            pixel_range,
            bgr,
            letterbox,
            ..
        } = &self.options;
        let resize = resize.map(|resize| match resize {
            Resize::ShorterSide(side) => [side, 0],
            Resize::Exact(height, width) => [height, width],
        });
        sum.update(
            serde_json::json!([
                resize,
                crop,
                mean,
                std,
                flip,
                random_crop,
                pixel_range,
                bgr,
                letterbox
            ])
            .to_string()
            .as_bytes(),
        );
        if self.interpolation != Interpolation::Bilinear {
            sum.update(serde_json::to_string(&self.interpolation)?.as_bytes());
        }
        self.source.add_to_checksum(sum)
    }

    fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        self.source.add_to_digest(rows, sum)
    }
}
