//! The number that each byte of an image becomes.

use std::fmt;

use anyhow::{Result, bail, ensure};
use qat_graph::ValueInfo;

use crate::DataOptions;
use crate::conform::declared_type;

const BYTES: [f32; 2] = [0.0, 255.0];

#[derive(Debug)]
pub struct Pixels {
    /// For each of the model's channels.
    pub tables: Vec<[f32; 256]>,
    range: [f32; 2],
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Pixels {
    /// `has_convention` says that such data feeds floats as 0 to 1 by custom.
    pub fn new(input: &ValueInfo, channels: usize, options: &DataOptions, has_convention: bool) -> Result<Self> {
        let (name, dtype, DataOptions { mean, std, .. }) = (&input.name, declared_type(input)?, options);
        for (flag, count) in [("--mean", mean.len()), ("--std", std.len())] {
            ensure!(
                count == 0 || dtype.is_float(),
                "the input '{name}' is {dtype} and takes plain pixels, so leave out {flag}"
            );
            ensure!(
                count <= 1 || count == channels,
                "{flag} has {count} numbers, but the input '{name}' has {channels} channels"
            );
        }
        let numbers = || mean.iter().chain(std);
        // Such a mean makes sense for no other range.
        let implies_unit = numbers().any(|&number| number > 0.0 && number < 1.0)
            && numbers().all(|number| (0.0..=1.0).contains(number));
        let range = match options.pixel_range {
            Some([low, high]) if !dtype.is_float() && (high - low != 255.0 || low.fract() != 0.0) => {
                bail!(
                    "the input '{name}' is {dtype} and takes plain pixels, so its --pixel-range cannot be {low}..{high}"
                )
            }
            Some(range) => range,
            None if !dtype.is_float() => BYTES,
            None if has_convention || implies_unit => [0.0, 1.0],
            None => bail!(
                "the model does not tell what numbers its input '{name}' takes for black and white; say so with \
                 --pixel-range, such as 0..1, 0..255 or -1..1"
            ),
        };
        let of = |numbers: &[f32], channel: usize, absent: f32| {
            numbers.get(channel).or(numbers.first()).copied().unwrap_or(absent)
        };
        let table = |channel| {
            let in_range = |byte: usize| byte as f32 * (range[1] - range[0]) / 255.0 + range[0];
            std::array::from_fn(|byte| (in_range(byte) - of(mean, channel, 0.0)) / of(std, channel, 1.0))
        };
        Ok(Self { tables: (0..channels).map(table).collect(), range, mean: mean.clone(), std: std.clone() })
    }
}

impl fmt::Display for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pixel range {}..{}", self.range[0], self.range[1])?;
        let mut given =
            [("minus", &self.mean), ("over", &self.std)].into_iter().filter(|(_, numbers)| !numbers.is_empty());
        given.try_for_each(|(word, numbers)| write!(f, ", {word} {numbers:?}"))
    }
}
