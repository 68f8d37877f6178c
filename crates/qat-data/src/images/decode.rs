//! From a file, or a row of an IDX array, to an upright image.

use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, ImageReader, RgbImage};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::ImageSource;
use super::integrity::check_whole;

/// The most pixels of an image, also after resizing. A photograph has a few tens of millions.
const MAX_PIXELS: u64 = 1 << 27;

/// Refuses a height and a width that make no pixels, or too many.
pub fn checked_size([height, width]: [u64; 2]) -> Result<[u32; 2]> {
    let is_within = (1..=MAX_PIXELS).contains(&height.saturating_mul(width));
    ensure!(
        is_within,
        "an image would have {height} by {width} pixels, but must have from 1 to {MAX_PIXELS}"
    );
    Ok([height as u32, width as u32])
}

impl ImageSource {
    /// Returns the pixel range that such images have by custom, as MNIST's do.
    pub fn customary_range(&self) -> Option<[f32; 2]> {
        match self {
            Self::Files(_) => None,
            Self::Pixels(_) => Some([0.0, 1.0]),
        }
    }

    /// Names an image for a message.
    pub fn describe(&self, row: usize) -> String {
        match self {
            Self::Files(paths) => paths[row].display().to_string(),
            Self::Pixels(_) => format!("sample {row}"),
        }
    }

    /// See [`BatchMaker::add_to_checksum`](crate::column::BatchMaker::add_to_checksum).
    pub fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        let paths = match self {
            Self::Pixels(pixels) => return pixels.add_to_checksum(sum),
            Self::Files(paths) => paths,
        };
        for path in paths.iter() {
            sum.update(path.file_name().unwrap_or_default().as_encoded_bytes());
            sum.update(&path.metadata().map_or(0, |found| found.len()).to_le_bytes());
        }
        Ok(())
    }

    /// See [`BatchMaker::add_to_digest`](crate::column::BatchMaker::add_to_digest).
    pub fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        let paths = match self {
            Self::Pixels(pixels) => return pixels.add_to_digest(rows, sum),
            Self::Files(paths) => paths,
        };
        let checksums: Vec<Result<u64>> = rows
            .par_iter()
            .map(|&row| file_checksum(&paths[row]))
            .collect();
        for checksum in checksums {
            sum.update(&checksum?.to_le_bytes());
        }
        Ok(())
    }

    /// Returns the height and the width of an upright image. A file's header is enough for that.
    pub fn size(&self, row: usize) -> Result<[u32; 2]> {
        let Self::Files(paths) = self else {
            return self
                .decode(row)
                .map(|image| [image.height(), image.width()]);
        };
        with_file(&paths[row], |bytes| {
            let mut decoder = decoder(bytes)?;
            let (width, height) = decoder.dimensions();
            Ok(match decoder.orientation()? {
                Orientation::Rotate90
                | Orientation::Rotate270
                | Orientation::Rotate90FlipH
                | Orientation::Rotate270FlipH => [width, height],
                _ => [height, width],
            })
        })
    }

    /// Returns an image, turned upright.
    pub fn decode(&self, row: usize) -> Result<DynamicImage> {
        let pixels = match self {
            Self::Files(paths) => return with_file(&paths[row], decode_bytes),
            Self::Pixels(pixels) => pixels,
        };
        let (&[(1..), height, width] | &[(1..), height, width, 1 | 3]) = pixels.shape() else {
            bail!(
                "its shape is {:?}, but images need [samples, height, width], or with 3 channels \
                 last",
                pixels.shape()
            )
        };
        let [height, width] = checked_size([height as u64, width as u64])?;
        let mut bytes = vec![0; pixels.row_bytes()];
        pixels.copy_rows(row, &mut bytes)?;
        let image = match pixels.shape().get(3) {
            Some(3) => RgbImage::from_raw(width, height, bytes).map(DynamicImage::from),
            _ => GrayImage::from_raw(width, height, bytes).map(DynamicImage::from),
        };
        image.context("the image is cut short")
    }
}

/// Gives `read` the bytes of an image file that is whole. Errors name the file.
pub fn with_file<T>(path: &Path, read: fn(&[u8]) -> Result<T>) -> Result<T> {
    let read_whole = || {
        ensure!(path.metadata()?.is_file(), "it is no file");
        let bytes = std::fs::read(path)?;
        check_whole(&bytes)?;
        read(&bytes)
    };
    read_whole().with_context(|| format!("cannot read the image {}", path.display()))
}

/// Reads an image's header. The content tells the format, as scraped files often have the wrong
/// extension.
fn decoder(bytes: &[u8]) -> Result<impl ImageDecoder> {
    let decoder = ImageReader::new(Cursor::new(bytes))
        .with_guessed_format()?
        .into_decoder()?;
    checked_size(<[u32; 2]>::from(decoder.dimensions()).map(u64::from))?;
    Ok(decoder)
}

fn decode_bytes(bytes: &[u8]) -> Result<DynamicImage> {
    let mut decoder = decoder(bytes)?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Returns the checksum of an image file, and checks as much of it as can be done without decoding
/// its pixels.
fn file_checksum(path: &Path) -> Result<u64> {
    with_file(path, |bytes| {
        decoder(bytes)?;
        // A CRC would not depend on a PNG's pixels, as each of its chunks ends in a CRC of its own.
        Ok(xxh3_64(bytes))
    })
}
