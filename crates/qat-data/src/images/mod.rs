//! Images with one class each, or none: in a folder, or as the bytes of an IDX file.

mod declared;
mod decode;
mod folder;
mod integrity;
mod pipeline;
mod reshape;
mod resize;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use qat_graph::ValueInfo;

use crate::array::{Array, NamedArray};
use crate::classes::listed;
use crate::column::{Column, Places};
use crate::contents::{Contents, Reading};
use crate::image_processor;
use crate::layout::is_one_image;
use crate::matching::{self, LABELS, TARGET, is_answer};
pub use folder::read_folder;
use pipeline::ImagePipeline;

/// The contents of a folder of images, or of an IDX file.
#[derive(Debug)]
pub struct Images {
    /// Where the images lie.
    pub source: ImageSource,
    /// The class of each image, or the reason why there are none.
    pub labels: NamedArray,
    /// Whether there are labels, even ones that cannot be read.
    pub is_labelled: bool,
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
        self.is_labelled.then_some(LABELS)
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
        let column = |input: &ValueInfo| match (input.name.as_str(), &self.source) {
            (LABELS, _) => self
                .labels
                .array()
                .and_then(|_| matching::column(&self.labels, input)),
            (TARGET, _) if matching::are_binary_target(&self.labels, input) => {
                matching::column(&self.labels, input)
            }
            (TARGET, _) if self.is_labelled && self.labels.array().is_err() => {
                matching::column(&self.labels, input)
            }
            (TARGET, _) => bail!(
                "it holds images and class labels, but the loss needs '{TARGET}', of shape {}; \
                 give an .npz file with that array, or use the cross-entropy loss",
                input.show_shape()
            ),
            (_, ImageSource::Pixels(pixels)) if !has_settings => pixel_column(pixels, input),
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
