//! Images with one class each, or none: in a folder, or as the bytes of an IDX file.

mod decode;
mod pipeline;
mod pixels;
mod reshape;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use qat_graph::ValueInfo;

use crate::DataOptions;
use crate::array::{Array, Named};
use crate::classes::{self, listed};
use crate::contents::{Contents, Found, Reading};
use crate::formats::{has_extension, name_of, visible_entries};
use crate::matching::{self, LABELS, TARGET, is_answer};
use crate::samples::Column;
use pipeline::Pipeline;

/// Links can make a circle of folders.
const MOST_NESTING: usize = 16;

#[derive(Debug)]
pub struct Images {
    pub source: Source,
    pub labels: Named,
    /// Whether there are labels, even ones that cannot be read.
    pub is_labelled: bool,
}

#[derive(Clone, Debug)]
pub enum Source {
    Files(Arc<[PathBuf]>),
    /// Unsigned bytes, with samples on the first axis.
    Pixels(Array),
}

impl Contents for Images {
    fn answers(&self, _: &[ValueInfo], _: &str, _: &Reading) -> Option<&'static str> {
        self.is_labelled.then_some(LABELS)
    }

    /// They go to the one input that is not `labels` or `target`.
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let own: Vec<&str> = inputs.iter().filter(|input| !is_answer(input)).map(|input| input.name.as_str()).collect();
        ensure!(
            own.len() <= 1,
            "images feed one input, but the model has {}; give an .npz file with an array for each",
            listed(&own)
        );
        let column = |input: &ValueInfo| match (input.name.as_str(), &self.source) {
            (LABELS, _) => self.labels.array().and_then(|_| matching::column(&self.labels, input)),
            (TARGET, _) if matching::are_binary_target(&self.labels, input) => matching::column(&self.labels, input),
            (TARGET, _) => bail!(
                "it holds images and class labels, but the loss needs '{TARGET}', of shape {}; give an .npz file with \
                 that array, or use the cross-entropy loss",
                input.show_shape()
            ),
            (_, Source::Pixels(pixels)) if reading.options.image_flag().is_none() => pixel_column(pixels, input),
            _ => {
                let pipeline = Pipeline::new(self.source.clone(), input, reading.options)?;
                (reading.tell)(format!("images feed '{}' as {pipeline}", input.name));
                Ok(Column::made_by(pipeline, input))
            }
        };
        inputs.iter().map(column).collect()
    }
}

fn pixel_column(pixels: &Array, input: &ValueInfo) -> Result<Column> {
    let (count, image) = pixels.shape().split_at(1);
    let fitted = match &input.shape {
        None => Some(image.to_vec()),
        Some(declared) => declared.get(1..).and_then(|sample| reshape::fit(image, sample)),
    };
    let Some(fitted) = fitted else {
        bail!(
            "its images have shape {image:?}, but the input '{}' needs {}; add --resize, or give an .npz file with an \
             array of that shape",
            input.name,
            input.show_shape()
        )
    };
    Column::new(pixels.reshaped(&[count, &fitted].concat()), input, 255.0)
}

fn is_image(path: &Path) -> bool {
    has_extension(path, &["jpg", "jpeg", "png"])
}

/// Every file below a folder.
fn add_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(
        depth < MOST_NESTING,
        "{} lies over {MOST_NESTING} folders deep; do links form a circle?",
        folder.display()
    );
    for path in visible_entries(folder)? {
        if path.is_dir() { add_files(&path, depth + 1, files)? } else { files.push(path) }
    }
    Ok(())
}

/// Each subfolder is a class. Images that lie in the folder itself count only if no subfolder has any, and have no labels.
pub fn read_folder(folder: &Path, options: &DataOptions) -> Result<Option<Found>> {
    let (subfolders, loose): (Vec<_>, Vec<_>) = visible_entries(folder)?.into_iter().partition(|path| path.is_dir());
    let (mut images, mut names, mut skipped, mut empty) = (Vec::new(), Vec::new(), Vec::new(), None);
    for subfolder in subfolders {
        let (name, before, mut files) = (name_of(&subfolder), images.len(), Vec::new());
        add_files(&subfolder, 0, &mut files)?;
        files.into_iter().for_each(|path| if is_image(&path) { images.push(path) } else { skipped.push(path) });
        empty = empty.or((images.len() == before).then(|| name.clone()));
        names.resize(images.len(), name);
    }
    let (loose_images, others): (Vec<_>, Vec<_>) =
        loose.into_iter().partition(|path| names.is_empty() && is_image(path));
    images.extend(loose_images);
    skipped.extend(others);
    if images.is_empty() {
        return Ok(None);
    }

    let (classes, labels) = if names.is_empty() {
        (Vec::new(), Err(anyhow!("labels are needed, so put the images of each class into a subfolder of its name")))
    } else {
        if let Some(name) = empty.filter(|_| options.classes.is_empty()) {
            bail!(
                "the subfolder '{name}' holds no JPEG or PNG image, so it may or may not be a class; remove it, or list the classes with --classes"
            );
        }
        let classes = classes::in_order(names.iter().map(String::as_str), &options.classes)?;
        let labels = classes::labels(names.iter().map(String::as_str), &classes)?;
        (classes, Ok(Array::Loaded(labels)))
    };
    let notice = |first: &PathBuf| {
        format!(
            "files that are no JPEG or PNG image of a class are skipped: {}, such as {}",
            skipped.len(),
            name_of(first)
        )
    };
    let images = Images {
        source: Source::Files(images.into()),
        is_labelled: labels.is_ok(),
        labels: Named::new(LABELS, labels),
    };
    Ok(Some(Found { classes, notices: skipped.first().map(notice).into_iter().collect(), ..Found::new(images) }))
}
