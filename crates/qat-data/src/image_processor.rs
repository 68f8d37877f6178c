//! Reads a Hugging Face `preprocessor_config.json` as the image processors of transformers do.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::ValueInfo;
use serde_json::{Map, Value};

use crate::model_config::{ModelConfig, PREPROCESSOR_CONFIG, is_for_images};
use crate::options::{DataOptions, Interpolation, Resize};

/// The processors for which a `size` of one number is that of the shorter side. For the others it
/// is a square's.
const BY_SHORTER_SIDE: [&str; 11] = [
    "bit",
    "chineseclip",
    "clip",
    "convnext",
    "detr",
    "levit",
    "mobilenet",
    "mobilevit",
    "poolformer",
    "videomae",
    "yolos",
];
/// The processors whose filter is bicubic unless they name another.
const BICUBIC: [&str; 8] = [
    "beit",
    "bit",
    "blip",
    "chineseclip",
    "clip",
    "deit",
    "levit",
    "siglip",
];
/// Settings that make an image's size depend on rules that are not implemented here.
const UNSUPPORTED: [&str; 4] = [
    "do_pad",
    "keep_aspect_ratio",
    "do_thumbnail",
    "do_image_splitting",
];

/// The contents of a `preprocessor_config.json`.
struct Processor<'a>(&'a Map<String, Value>);

/// How a configuration sizes an image.
#[derive(Clone, Copy, Debug, Default)]
pub struct ImageGeometry {
    /// The size that an image is scaled to.
    pub resize: Option<Resize>,
    /// The height and the width that are then cut from its centre.
    pub crop: Option<[u32; 2]>,
}

/// Whether the model's configuration says how to prepare images.
pub fn is_configured(config: &ModelConfig) -> bool {
    Processor::of(config).is_some()
}

/// Completes the pixel range, the normalization and the order of the channels. An integer input
/// takes plain pixels, since such a model normalizes them itself.
pub fn with_pixel_values(
    mut options: DataOptions,
    config: &ModelConfig,
    input: &ValueInfo,
) -> Result<DataOptions> {
    let takes_floats = input.dtype.is_some_and(|dtype| dtype.is_float());
    if takes_floats && let Some(processor) = Processor::of(config) {
        processor
            .complete_pixel_values(&mut options)
            .context(PREPROCESSOR_CONFIG)?;
    }
    Ok(options)
}

/// Returns the configured sizes, unless the options have their own resize.
pub fn geometry(options: &DataOptions, config: &ModelConfig) -> Result<ImageGeometry> {
    match Processor::of(config) {
        Some(processor) if options.resize.is_none() && options.letterbox.is_none() => {
            processor.geometry().with_context(|| {
                format!(
                    "cannot size images as {PREPROCESSOR_CONFIG} does, so give `resize` and \
                     `crop`, or `letterbox`"
                )
            })
        }
        _ => Ok(ImageGeometry::default()),
    }
}

/// Returns the filter that the options or the configuration name.
pub fn interpolation(options: &DataOptions, config: &ModelConfig) -> Result<Interpolation> {
    match (options.interpolation, Processor::of(config)) {
        (Some(given), _) => Ok(given),
        (None, Some(processor)) => processor.interpolation(),
        (None, None) => Ok(Interpolation::Bilinear),
    }
}

impl<'a> Processor<'a> {
    fn of(config: &'a ModelConfig) -> Option<Self> {
        let file = config.file(PREPROCESSOR_CONFIG);
        file.filter(|own| is_for_images(own)).map(Self)
    }

    /// Reads a setting that is true or false.
    fn switch(&self, key: &str) -> Option<bool> {
        self.0.get(key)?.as_bool()
    }

    /// Returns whether it is one of these kinds, if it names its kind.
    fn is_any(&self, kinds: &[&str]) -> Option<bool> {
        let name = self
            .0
            .get("image_processor_type")
            .or(self.0.get("feature_extractor_type"))?
            .as_str()?;
        Some(
            kinds
                .iter()
                .any(|kind| name.to_lowercase().starts_with(kind)),
        )
    }

    /// Reads one number or a list of them.
    fn numbers(&self, key: &str) -> Result<Vec<f64>> {
        let Some(value) = self.0.get(key) else {
            return Ok(Vec::new());
        };
        let items = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        let numbers: Option<Vec<f64>> = items.iter().map(Value::as_f64).collect();
        numbers.with_context(|| format!("its {key} is {value}, where numbers are needed"))
    }

    fn pixel_range(&self) -> Result<[f32; 2]> {
        if self.switch("do_rescale") == Some(false) {
            return Ok([0.0, 255.0]);
        }
        let factor = self
            .numbers("rescale_factor")?
            .first()
            .copied()
            .unwrap_or(1.0 / 255.0);
        ensure!(
            factor > 0.0,
            "its rescale_factor is {factor}, but must be positive"
        );
        let black = if self.switch("rescale_offset") == Some(true) {
            -1.0
        } else {
            0.0
        };
        Ok([black as f32, (255.0 * factor + black) as f32])
    }

    /// Fills in the options for pixel values that are not given, and refuses a given range that
    /// contradicts the configuration.
    fn complete_pixel_values(&self, options: &mut DataOptions) -> Result<()> {
        options.bgr |= self.switch("do_flip_channel_order") == Some(true);
        let range = self.pixel_range()?;
        let normalizes = self
            .switch("do_normalize")
            .unwrap_or(self.0.contains_key("image_mean"));
        let read = |key: &str| -> Result<Vec<f32>> {
            Ok(if normalizes {
                self.numbers(key)?
                    .into_iter()
                    .map(|number| number as f32)
                    .collect()
            } else {
                Vec::new()
            })
        };
        let mean = read("image_mean")?;
        let mut std = read("image_std")?;
        // EfficientNet's processor divides by it a second time.
        if self.switch("include_top") == Some(true) {
            for std in &mut std {
                *std *= *std;
            }
        }
        let states_normalization = !options.mean.is_empty() || !options.std.is_empty();
        if let Some(given) = options
            .pixel_range
            .filter(|given| !are_close(*given, range))
        {
            let normalized = |channel: usize| {
                let of_channel =
                    |numbers: &[f32]| numbers.get(channel).or(numbers.first()).copied();
                range.map(|end| {
                    (end - of_channel(&mean).unwrap_or(0.0)) / of_channel(&std).unwrap_or(1.0)
                })
            };
            let says_the_same =
                (0..mean.len().max(std.len()).max(1)).all(|at| are_close(normalized(at), given));
            ensure!(
                states_normalization || says_the_same,
                "it has pixels of {}..{} with the mean {mean:?} and the deviation {std:?}, which \
                 `pixel_range={}..{}` contradicts; leave that out, add `mean` and `std`, or add \
                 `no_model_config`",
                range[0],
                range[1],
                given[0],
                given[1]
            );
            return Ok(());
        }
        ensure!(
            std.iter().all(|&std| std > 0.0),
            "its image_std is {std:?}, but must be positive"
        );
        options.pixel_range = options.pixel_range.or(Some(range));
        for (own, configured) in [(&mut options.mean, mean), (&mut options.std, std)] {
            if own.is_empty() {
                ensure!(
                    !normalizes || !configured.is_empty(),
                    "it lacks image_mean or image_std; give `mean` and `std`"
                );
                *own = configured;
            }
        }
        Ok(())
    }

    fn geometry(&self) -> Result<ImageGeometry> {
        if let Some(key) = UNSUPPORTED
            .iter()
            .find(|key| self.switch(key) == Some(true))
        {
            bail!("it has {key}");
        }
        let crops = self
            .switch("do_center_crop")
            .unwrap_or(self.0.contains_key("crop_size"));
        let crop = match self.0.get("crop_size") {
            Some(value) if crops => {
                Some(exact_size(value).with_context(|| format!("its crop_size is {value}"))?)
            }
            _ => None,
        };
        let size = match self.0.get("size") {
            Some(size) if self.switch("do_resize") != Some(false) => size,
            _ => return Ok(ImageGeometry { resize: None, crop }),
        };
        let crop_share = self.numbers("crop_pct")?.first().copied();
        let is_by_shorter_side = self
            .is_any(&BY_SHORTER_SIDE)
            .unwrap_or(crop.is_some() || crop_share.is_some());
        let shorter_side = match size.get("shortest_edge") {
            Some(value) if size.get("longest_edge").is_none_or(Value::is_null) => side(value),
            _ if is_by_shorter_side => side(size),
            _ => None,
        };
        let Some(shorter_side) = shorter_side else {
            let [height, width] =
                exact_size(size).with_context(|| format!("its size is {size}"))?;
            return Ok(ImageGeometry {
                resize: Some(Resize::Exact(height, width)),
                crop,
            });
        };
        let crop_share =
            crop_share.or((self.is_any(&["levit"]) == Some(true)).then_some(224.0 / 256.0));
        Ok(match crop_share {
            None => ImageGeometry {
                resize: Some(Resize::ShorterSide(shorter_side)),
                crop,
            },
            // ConvNeXt's processor, which ResNet also has, crops only below this size.
            Some(_) if crop.is_none() && shorter_side >= 384 => ImageGeometry {
                resize: Some(Resize::Exact(shorter_side, shorter_side)),
                crop,
            },
            Some(share) => {
                ensure!(share > 0.0 && share <= 1.0, "its crop_pct is {share}");
                let enlarged = (f64::from(shorter_side) / share) as u32;
                ImageGeometry {
                    resize: Some(Resize::ShorterSide(enlarged)),
                    crop: crop.or(Some([shorter_side; 2])),
                }
            }
        })
    }

    fn interpolation(&self) -> Result<Interpolation> {
        let Some(value) = self.0.get("resample") else {
            let is_bicubic = self.is_any(&BICUBIC) == Some(true);
            return Ok(if is_bicubic {
                Interpolation::Bicubic
            } else {
                Interpolation::Bilinear
            });
        };
        // The numbers are Pillow's.
        Ok(
            match value.to_string().trim_matches('"').to_lowercase().as_str() {
                "0" | "nearest" => Interpolation::Nearest,
                "1" | "lanczos" => Interpolation::Lanczos,
                "2" | "bilinear" => Interpolation::Bilinear,
                "3" | "bicubic" => Interpolation::Bicubic,
                _ => bail!(
                    "{PREPROCESSOR_CONFIG} has the unknown filter {value}; name another with \
                 `interpolation`"
                ),
            },
        )
    }
}

/// Whether two pixel ranges differ by at most a thousandth of the second's width.
fn are_close(one: [f32; 2], other: [f32; 2]) -> bool {
    one.iter()
        .zip(other)
        .all(|(a, b)| (a - b).abs() <= 1e-3 * (other[1] - other[0]).abs())
}

/// Reads a positive number of pixels.
fn side(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok().filter(|&side| side > 0)
}

/// Reads a height and a width, or the side of a square.
fn exact_size(value: &Value) -> Option<[u32; 2]> {
    match value {
        Value::Object(sides) => Some([side(sides.get("height")?)?, side(sides.get("width")?)?]),
        Value::Array(sides) if sides.len() == 2 => Some([side(&sides[0])?, side(&sides[1])?]),
        _ => side(value).map(|side| [side; 2]),
    }
}
