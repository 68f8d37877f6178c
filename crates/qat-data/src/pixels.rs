//! The number that each level of an image becomes.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, ValueInfo};

use crate::conform::declared_type;
use crate::options::DataOptions;

/// The range of levels of 8 bits.
const BYTES: [f32; 2] = [0.0, 255.0];
/// The range of levels of 16 bits.
const WORDS: [f32; 2] = [0.0, 65535.0];

/// Scales an image's levels to the pixel range, and normalizes them.
#[derive(Debug)]
pub struct Pixels {
    /// What each level of an 8-bit image becomes, for each of the model's channels.
    pub tables: Vec<[f32; 256]>,
    range: [f32; 2],
    /// The range of 16-bit images. It differs for an integer input that takes any level as it is.
    deep_range: [f32; 2],
    dtype: DType,
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl Pixels {
    /// Works out what each level becomes for an input. `customary_range` is the range in which such
    /// data feeds floats, where nothing else says so.
    pub fn new(
        input: &ValueInfo,
        channels: usize,
        options: &DataOptions,
        customary_range: Option<[f32; 2]>,
    ) -> Result<Self> {
        let name = &input.name;
        let dtype = declared_type(input)?;
        let DataOptions { mean, std, .. } = options;
        for (option, count) in [("`mean`", mean.len()), ("`std`", std.len())] {
            ensure!(
                count == 0 || dtype.is_float(),
                "the input '{name}' is {dtype} and takes plain pixels, so leave out {option}"
            );
            ensure!(
                count <= 1 || count == channels,
                "{option} has {count} numbers, but the input '{name}' has {channels} channels"
            );
        }
        let numbers = || mean.iter().chain(std);
        // Such a mean makes sense for no other range.
        let implies_unit = numbers().any(|&number| number > 0.0 && number < 1.0)
            && numbers().all(|number| (0.0..=1.0).contains(number));
        let holds_words = dtype
            .integer_range()
            .is_some_and(|(_, max)| max >= i64::from(u16::MAX));
        let range = match options.pixel_range {
            Some(WORDS) if holds_words => WORDS,
            Some([low, high])
                if !dtype.is_float() && (high - low != 255.0 || low.fract() != 0.0) =>
            {
                bail!(
                    "the input '{name}' is {dtype} and takes plain pixels, so its `pixel_range` \
                     cannot be {low}..{high}"
                )
            }
            Some(range) => range,
            None if !dtype.is_float() => BYTES,
            None if implies_unit => [0.0, 1.0],
            None => customary_range.with_context(|| {
                format!(
                    "the model does not tell what numbers its input '{name}' takes for black and \
                     white; say so with `pixel_range`, such as 0..1, 0..255 or -1..1"
                )
            })?,
        };
        let deep_range = if holds_words && options.pixel_range.is_none() {
            WORDS
        } else {
            range
        };
        let mut pixels = Self {
            tables: Vec::new(),
            range,
            deep_range,
            dtype,
            mean: mean.clone(),
            std: std.clone(),
        };
        let in_range = |byte: usize| byte as f32 * (range[1] - range[0]) / 255.0 + range[0];
        let table =
            |channel| std::array::from_fn(|byte| pixels.normalized(in_range(byte), channel));
        pixels.tables = (0..channels).map(table).collect();
        Ok(pixels)
    }

    fn normalized(&self, value: f32, channel: usize) -> f32 {
        let of_channel = |numbers: &[f32]| numbers.get(channel).or(numbers.first()).copied();
        (value - of_channel(&self.mean).unwrap_or(0.0)) / of_channel(&self.std).unwrap_or(1.0)
    }

    /// Returns what a level of a 16-bit image becomes.
    pub fn deep_value(&self, level: u16, channel: usize) -> f32 {
        let [low, high] = self.deep_range.map(f64::from);
        let value = f64::from(level) * (high - low) / f64::from(u16::MAX) + low;
        if self.dtype.is_float() {
            self.normalized(value as f32, channel)
        } else {
            value.round() as f32
        }
    }

    /// Whether the levels of a 16-bit image are rounded to 256.
    pub fn drops_deep_levels(&self) -> bool {
        !self.dtype.is_float() && self.deep_range != WORDS
    }

    /// Whether each byte keeps its value.
    pub fn keeps_bytes(&self) -> bool {
        self.tables
            .iter()
            .all(|table| (0..=u8::MAX).all(|byte| table[usize::from(byte)] == f32::from(byte)))
    }
}

impl fmt::Display for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pixel range {}..{}", self.range[0], self.range[1])?;
        if !self.mean.is_empty() {
            write!(f, ", minus {:?}", self.mean)?;
        }
        if !self.std.is_empty() {
            write!(f, ", over {:?}", self.std)?;
        }
        Ok(())
    }
}
