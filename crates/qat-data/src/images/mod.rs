//! Images and their answers: in a folder, or as the bytes of an IDX file.

mod declared;
mod decode;
mod folder;
mod integrity;
mod masks;
mod pipeline;
mod reshape;
mod resize;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::ValueInfo;

use crate::array::{Array, NamedArray};
use crate::classes::listed;
use crate::column::{Column, Places};
use crate::contents::{Contents, Reading};
use crate::image_processor;
use crate::layout::is_one_image;
use crate::matching::{self, LABELS, TARGET, answer_kind, is_answer};
pub use folder::read_folder;
use masks::MaskPipeline;
use pipeline::ImagePipeline;

/// The contents of a folder of images, or of an IDX file.
#[derive(Debug)]
pub struct Images {
    /// Where the images lie.
    pub source: ImageSource,
    /// What the model should answer for each.
    pub answers: ImageAnswers,
}

/// What a model should answer for some images. An array may also be the reason why it cannot be
/// read.
#[derive(Debug)]
pub enum ImageAnswers {
    /// There are none. The array is the error for a job that needs them.
    Absent(NamedArray),
    /// Each has a class.
    Classes(NamedArray),
    /// Each has some numbers, which may be a class or targets.
    Numbers(NamedArray),
    /// Each has a PNG file with the class of every pixel.
    Masks(Arc<[PathBuf]>),
}

impl ImageAnswers {
    /// Wraps the class of each image. `is_labelled` says whether there are any, even ones that
    /// cannot be read.
    pub fn classes(labels: Result<Array>, is_labelled: bool) -> Self {
        let labels = NamedArray::new(LABELS, labels);
        if is_labelled {
            Self::Classes(labels)
        } else {
            Self::Absent(labels)
        }
    }
}

impl Images {
    /// Feeds `labels` or `target`. Masks are cut as the images for the input `own` are.
    fn answer_column(
        &self,
        input: &ValueInfo,
        own: Option<&ValueInfo>,
        reading: &Reading,
    ) -> Result<Column> {
        let named = match &self.answers {
            ImageAnswers::Masks(paths) => {
                let own = own.context("masks need an input that takes their images")?;
                let images = ImagePipeline::new(self.source.clone(), own, reading)?;
                let masks = MaskPipeline::new(paths.clone(), images, input, reading.options)?;
                return Ok(Column::made_by(masks, input));
            }
            ImageAnswers::Classes(labels) if input.name == TARGET => {
                ensure!(
                    labels.array().is_err() || matching::are_binary_target(labels, input),
                    "it holds images and class labels, but the loss needs '{TARGET}', of shape {}; \
                     give an .npz file with that array, or use the cross-entropy loss",
                    input.show_shape()
                );
                labels
            }
            ImageAnswers::Absent(_) if input.name == TARGET => bail!(
                "it holds only images, but the loss needs '{TARGET}', of shape {}; give an .npz \
                 file with that array, or a table that names each image and its targets",
                input.show_shape()
            ),
            ImageAnswers::Absent(named)
            | ImageAnswers::Classes(named)
            | ImageAnswers::Numbers(named) => named,
        };
        named.array()?;
        matching::column(named, input)
    }
}

/// Where images lie.
#[derive(Clone, Debug)]
pub enum ImageSource {
    /// Each is a JPEG or PNG file.
    Files(Arc<[PathBuf]>),
    /// All are one array of unsigned bytes, with samples on the first axis.
    Pixels(Array),
}

impl Contents for Images {
    fn answers(&self, _: &[ValueInfo], _: &str, _: &Reading) -> Option<&'static str> {
        match &self.answers {
            ImageAnswers::Absent(_) => None,
            ImageAnswers::Classes(_) | ImageAnswers::Masks(_) => Some(LABELS),
            ImageAnswers::Numbers(numbers) => Some(answer_kind(numbers)),
        }
    }

    fn is_unbatched(&self, input: &ValueInfo) -> bool {
        is_one_image(input)
    }

    /// Feeds the images to the one input that is not `labels` or `target`.
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let own: Vec<&str> = inputs
            .iter()
            .filter(|input| !is_answer(input))
            .map(|input| input.name.as_str())
            .collect();
        ensure!(
            own.len() <= 1,
            "images feed one input, but the model has {}; give an .npz file with an array for each",
            listed(&own)
        );
        let has_settings = reading.options.image_option().is_some()
            || image_processor::is_configured(reading.config);
        let image_input = inputs.iter().find(|input| !is_answer(input));
        let column = |input: &ValueInfo| match &self.source {
            _ if is_answer(input) => self.answer_column(input, image_input, reading),
            ImageSource::Pixels(pixels) if !has_settings => pixel_column(pixels, input),
            _ => {
                let pipeline = ImagePipeline::new(self.source.clone(), input, reading)?;
                (reading.tell)(format!("images feed '{}' as {pipeline}", input.name));
                Ok(Column::made_by(pipeline, input))
            }
        };
        let places = if let ImageSource::Files(paths) = &self.source {
            Some(Places::Files(paths.clone()))
        } else {
            None
        };
        inputs
            .iter()
            .map(|input| Ok(column(input)?.with_places(places.clone())))
            .collect()
    }
}

/// Feeds an array of images as it is but for its shape, with floats from 0 to 1.
fn pixel_column(pixels: &Array, input: &ValueInfo) -> Result<Column> {
    let (count, image) = pixels.shape().split_at(1);
    let fitted = match &input.shape {
        None => Some(image.to_vec()),
        Some(declared) => declared
            .get(1..)
            .and_then(|sample| reshape::fit(image, sample)),
    };
    let Some(fitted) = fitted else {
        bail!(
            "its images have shape {image:?}, but the input '{}' needs {}; add `resize`, or give \
             an .npz file with an array of that shape",
            input.name,
            input.show_shape()
        )
    };
    Column::new(pixels.reshaped(&[count, &fitted].concat()), input, 255.0)
}
