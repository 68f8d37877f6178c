//! What the shape of an input says about the images that it takes.

use anyhow::{Result, bail};
use qat_graph::{Extent, ValueInfo};

/// The axes of an input after its batch axis, read as those of an image.
pub struct DeclaredImage {
    /// The size of each axis, where it is fixed.
    sizes: Vec<Option<usize>>,
    /// The height and the width, where they are fixed.
    sides: [Option<usize>; 2],
    /// The number of channels, which is 1 or 3.
    pub channels: usize,
    /// Whether the channels are the last axis.
    pub channels_last: bool,
}

impl DeclaredImage {
    /// Reads an input's shape. One that leaves the channels open takes RGB, with the channels
    /// first.
    pub fn of(input: &ValueInfo) -> Result<Self> {
        let sizes: Vec<Option<usize>> = match &input.shape {
            Some(shape) => shape.iter().skip(1).map(Extent::size).collect(),
            None => vec![None; 3],
        };
        let (channels, channels_last, sides) = match sizes[..] {
            [Some(channels @ (1 | 3)), height, width] => (channels, false, [height, width]),
            [height, width, Some(channels @ (1 | 3))] => (channels, true, [height, width]),
            [None, height, width] => (3, false, [height, width]),
            [height, width] => (1, false, [height, width]),
            [_] => (1, false, [None; 2]),
            _ => bail!(
                "the input '{}', of shape {}, is no image with 1 or 3 channels",
                input.name,
                input.show_shape()
            ),
        };
        Ok(Self {
            sizes,
            sides,
            channels,
            channels_last,
        })
    }

    /// Returns the height and the width, with those of `fallback` where they are not fixed.
    pub fn size_or(&self, fallback: [u32; 2]) -> [u32; 2] {
        [0, 1].map(|axis| match self.sides[axis] {
            Some(side) => side.try_into().unwrap_or(u32::MAX),
            None => fallback[axis],
        })
    }

    /// Returns the shape of a sample of this height and width.
    pub fn sample_shape(&self, size: [u32; 2]) -> Vec<usize> {
        let [height, width] = size.map(|side| side as usize);
        match self.sizes.len() {
            1 => vec![height * width],
            2 => vec![height, width],
            _ if self.channels_last => vec![height, width, self.channels],
            _ => vec![self.channels, height, width],
        }
    }

    /// Whether a sample's shape has every size that is fixed.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        self.sizes
            .iter()
            .zip(shape)
            .all(|(fixed, size)| fixed.is_none_or(|fixed| fixed == *size))
    }
}
