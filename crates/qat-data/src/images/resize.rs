//! From a decoded image to the levels of its grey or RGB pixels, at another size.

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageBuffer, Luma, Pixel};

use crate::options::Interpolation;

/// An image's levels, row by row, with each pixel's channels together.
pub enum Levels {
    /// The levels of an image of 8 bits.
    Bytes(Vec<u8>),
    /// The levels of an image of 16 bits.
    Deep(Vec<u16>),
}

type Image<P> = ImageBuffer<P, Vec<<P as Pixel>::Subpixel>>;

/// Converts an image to 1 or 3 channels, and resizes it to a height and a width. It keeps its
/// depth.
pub fn resized_levels(
    image: DynamicImage,
    channels: usize,
    size: [u32; 2],
    filter: Interpolation,
) -> Levels {
    let is_deep = image.color().bytes_per_pixel() > image.color().channel_count();
    match (is_deep, channels) {
        (false, 3) => Levels::Bytes(resize(image.into_rgb8(), size, filter)),
        (true, 3) => Levels::Deep(resize(image.into_rgb16(), size, filter)),
        (false, _) => {
            let colour = image.into_rgb8();
            let grey = |x, y| Luma([luminance(colour.get_pixel(x, y).0.map(u64::from)) as u8]);
            Levels::Bytes(resize(
                Image::from_fn(colour.width(), colour.height(), grey),
                size,
                filter,
            ))
        }
        (true, _) => {
            let colour = image.into_rgb16();
            let grey = |x, y| Luma([luminance(colour.get_pixel(x, y).0.map(u64::from)) as u16]);
            Levels::Deep(resize(
                Image::from_fn(colour.width(), colour.height(), grey),
                size,
                filter,
            ))
        }
    }
}

/// Weighs the channels by ITU-R 601, as Pillow and OpenCV do.
fn luminance([red, green, blue]: [u64; 3]) -> u64 {
    (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16
}

fn resize<P: Pixel + 'static>(
    image: Image<P>,
    [height, width]: [u32; 2],
    filter: Interpolation,
) -> Vec<P::Subpixel> {
    if image.dimensions() == (width, height) {
        return image.into_raw();
    }
    let overshooting = match filter {
        Interpolation::Nearest => {
            return imageops::resize(&image, width, height, FilterType::Nearest).into_raw();
        }
        Interpolation::Bilinear => {
            return imageops::resize(&image, width, height, FilterType::Triangle).into_raw();
        }
        Interpolation::Bicubic => FilterType::CatmullRom,
        Interpolation::Lanczos => FilterType::Lanczos3,
    };
    // Pillow resizes the rows first, and clips what overshoots at an edge before it resizes the
    // columns.
    let rows_resized = imageops::resize(&image, width, image.height(), overshooting);
    imageops::resize(&rows_resized, width, height, overshooting).into_raw()
}
