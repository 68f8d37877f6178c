//! Images that a file holds as an array of bytes, and a model takes as floats.

use anyhow::{Result, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::{Array, may_hold_pixels};
use crate::column::{Augmentation, BatchMaker, Column};
use crate::contents::Reading;
use crate::image_processor;
use crate::matching::is_for_loss;
use crate::pixels::Pixels;

/// Gives images that are stored as bytes the range that a float input takes. Like a folder, they
/// must have one stated.
pub fn scale_byte_images(
    columns: &mut [Column],
    inputs: &[ValueInfo],
    reading: &Reading,
) -> Result<()> {
    let is_stated = reading.options.pixel_option().is_some();
    let mut changes_values = false;
    let mut image_target = None;
    let model_inputs = inputs.iter().filter(|input| !is_for_loss(&input.name));
    let is_only_input = model_inputs.count() == 1;
    for (column, input) in columns.iter_mut().zip(inputs) {
        let Some(array) = column
            .array()
            .filter(|array| may_hold_pixels(array.dtype(), array.shape()))
        else {
            continue;
        };
        let takes_floats =
            input.dtype.is_some_and(|dtype| dtype.is_float()) && input.shape.is_some();
        let are_images = takes_floats && looks_like_images(array)?;
        if is_for_loss(&input.name) {
            if are_images && image_target.is_none() {
                image_target = Some(&input.name);
            }
            continue;
        }
        if !(are_images || is_stated && is_only_input) {
            continue;
        }
        let images = ByteImages::new(array.clone(), input, reading)?;
        (reading.tell)(format!(
            "the bytes for '{}' are taken as images, with the {}",
            input.name, images.pixels
        ));
        changes_values |= !images.pixels.keeps_bytes();
        *column = Column::made_by(images, input);
    }
    if let Some(name) = image_target {
        ensure!(
            !changes_values,
            "'{name}' holds images as bytes too, and the pixel range is only for the model's \
             inputs; save it as floats, in the range of the model's output"
        );
    }
    Ok(())
}

/// Tells pixels from masks, counts and other small numbers, by the array's shape and its greatest
/// value.
fn looks_like_images(array: &Array) -> Result<bool> {
    const ROWS_SEEN: usize = 64;
    const MIN_SIDE: usize = 8;
    const MIN_FLAT_PIXELS: usize = 14 * 14;
    let is_square = |pixels: usize| pixels >= MIN_FLAT_PIXELS && pixels.isqrt().pow(2) == pixels;
    let min_peak = match *array.shape() {
        [_, _, _, _, ..] => 2,
        [_, height, width] if height.min(width) >= MIN_SIDE => 2,
        [_, values] if is_square(values) || values.is_multiple_of(3) && is_square(values / 3) => {
            128
        }
        _ => return Ok(false),
    };
    Ok(array
        .spread_rows(ROWS_SEEN)?
        .bytes()
        .iter()
        .any(|&byte| byte >= min_peak))
}

/// Images in an array of bytes that has the input's own layout.
#[derive(Debug)]
struct ByteImages {
    array: Array,
    pixels: Pixels,
    /// How far apart a pixel's channels lie.
    channel_stride: usize,
    bgr: bool,
}

impl ByteImages {
    fn new(array: Array, input: &ValueInfo, reading: &Reading) -> Result<Self> {
        let (channels, channel_stride) = match array.shape()[1..] {
            [channels @ (1 | 3 | 4), height, width] => (channels, height * width),
            [.., _, _, channels @ (1 | 3 | 4)] => (channels, 1),
            _ => (1, 1),
        };
        let options =
            image_processor::with_pixel_values(reading.options.clone(), reading.config, input)?;
        let pixels = Pixels::new(input, channels, &options, None)?;
        Ok(Self {
            array,
            pixels,
            channel_stride: channel_stride.max(1),
            bgr: options.bgr,
        })
    }
}

impl BatchMaker for ByteImages {
    fn count(&self) -> usize {
        self.array.shape()[0]
    }

    fn batch(&self, rows: &[usize], _: &[usize], _: Option<Augmentation>) -> Result<Tensor> {
        let mut batch = Tensor::try_zeros(
            DType::Float32,
            &[&[rows.len()], &self.array.shape()[1..]].concat(),
        )?;
        let values: &mut [f32] =
            bytemuck::try_cast_slice_mut(batch.bytes_mut().unwrap_or_default()).unwrap_or_default();
        let mut bytes = vec![0; self.array.row_bytes()];
        let channels = self.pixels.tables.len();
        let stride = self.channel_stride;
        for (sample, &row) in values.chunks_mut(bytes.len().max(1)).zip(rows) {
            self.array.copy_rows(row, &mut bytes)?;
            for (to, from) in sample
                .chunks_mut(channels * stride)
                .zip(bytes.chunks(channels * stride))
            {
                for (channel, (plane, table)) in
                    to.chunks_mut(stride).zip(&self.pixels.tables).enumerate()
                {
                    let source = if self.bgr && channels >= 3 && channel < 3 {
                        2 - channel
                    } else {
                        channel
                    };
                    for (value, &byte) in plane.iter_mut().zip(&from[source * stride..]) {
                        *value = table[usize::from(byte)];
                    }
                }
            }
        }
        Ok(batch)
    }

    fn is_loaded(&self) -> bool {
        matches!(self.array, Array::Loaded(_))
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        self.array.add_to_checksum(sum)?;
        if self.bgr || !self.pixels.keeps_bytes() {
            sum.update(format!("{} {}", self.pixels, self.bgr).as_bytes());
        }
        Ok(())
    }

    fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        self.array.add_to_digest(rows, sum)
    }
}
