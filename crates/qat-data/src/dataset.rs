//! What a data file holds, and how it is matched to a graph's inputs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use qat_graph::{Extent, Tensor, ValueInfo};

use crate::formats::{self, Array, Contents};
use crate::samples::{Column, Samples};
use crate::{image_shape, shuffled};

const LABELS: &str = "labels";
const TARGET: &str = "target";

/// Named arrays in memory. Clones share them.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// What errors call the data.
    origin: Arc<str>,
    contents: Arc<Contents>,
    files: Vec<PathBuf>,
    /// The samples that belong to it, if not all do.
    rows: Option<Arc<[usize]>>,
}

impl Dataset {
    /// Reads an `.npz` file or an IDX image file, gzipped or not, told apart by content.
    ///
    /// IDX labels lie beside the images. Labels that are absent, and arrays that cannot be read, are errors only when
    /// [`Dataset::select`] asks for them.
    pub fn open(path: &Path) -> Result<Self> {
        let origin: Arc<str> = path.display().to_string().into();
        let contents = formats::read(path).map_err(|error| anyhow!("{origin}: {error:#}"))?;
        let mut files = vec![path.to_owned()];
        if let Contents::Images { labels_file, .. } = &contents {
            files.extend(labels_file.clone());
        }
        Ok(Self { origin, contents: Arc::new(contents), files, rows: None })
    }

    pub fn from_arrays(arrays: Vec<(String, Tensor)>) -> Self {
        let arrays = arrays.into_iter().map(|(name, tensor)| (name, Ok(tensor))).collect();
        Self { origin: "the data".into(), contents: Arc::new(Contents::Named(arrays)), files: Vec::new(), rows: None }
    }

    /// The files that were read: the one that was named, and any labels beside it.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Draws `chosen` of its `count` samples at random, and returns them and the rest, each in the file's order.
    pub fn split(&self, count: usize, chosen: usize, seed: u64) -> [Self; 2] {
        // No epoch has this number, so the draw is unrelated to the order of training.
        let order = shuffled(count, seed, u64::MAX);
        <[_; 2]>::from(order.split_at(chosen.min(count))).map(|rows| {
            let mut rows: Vec<usize> = rows.iter().map(|&row| self.rows.as_ref().map_or(row, |own| own[row])).collect();
            rows.sort_unstable();
            Self { rows: Some(rows.into()), ..self.clone() }
        })
    }

    /// At most so many of its `count` samples, and the same ones each time.
    pub fn sample(&self, count: usize, most: usize) -> Self {
        let [chosen, _] = self.split(count, most, 0);
        chosen
    }

    /// Whether there is an array for an input of this name, even one that [`Dataset::select`] will refuse. Images answer
    /// to every name but `labels` and `target`.
    pub fn has(&self, name: &str) -> bool {
        match &*self.contents {
            Contents::Named(arrays) => arrays.iter().any(|(found, _)| found == name),
            Contents::Images { labels_file, .. } if name == LABELS => labels_file.is_some(),
            Contents::Images { .. } => name != TARGET,
        }
    }

    /// Matches arrays to inputs by name, and ignores the rest. Checks rank, every fixed size but the first, and that
    /// types [`conform`](crate::conform).
    ///
    /// Images go to the one input that is not `labels` or `target`, in its shape, and divided by 255 if it is a float.
    pub fn select(&self, inputs: &[ValueInfo]) -> Result<Samples> {
        let columns = match &*self.contents {
            Contents::Named(arrays) => inputs.iter().map(|input| named_column(arrays, input)).collect(),
            Contents::Images { pixels, labels, .. } => image_columns(pixels, labels, inputs),
        };
        let columns = columns.map_err(|error| anyhow!("{}: {error:#}", self.origin))?;
        Ok(Samples { origin: self.origin.clone(), columns, rows: self.rows.clone() })
    }
}

fn named_column(arrays: &[(String, Array)], input: &ValueInfo) -> Result<Column> {
    let name = &input.name;
    match arrays.iter().find(|(found, _)| found == name) {
        Some((_, Ok(array))) => checked_column(array, input),
        Some((_, Err(reason))) => bail!("cannot read the array '{name}': {reason}"),
        None => bail!(
            "there is no array named '{name}'; it holds {}. Add or rename one, of shape {}",
            quoted(arrays.iter().map(|(found, _)| found)),
            input.show_shape()
        ),
    }
}

fn checked_column(array: &Tensor, input: &ValueInfo) -> Result<Column> {
    // The first axis counts samples, so any length will do.
    let mut shape = array.shape().to_vec();
    let batch = input.shape.iter().flatten().next().and_then(Extent::size);
    if let (Some(first), Some(batch)) = (shape.first_mut(), batch) {
        *first = batch;
    }
    let advice = match input.name.ends_with(LABELS) && input.dtype.is_some_and(|dtype| dtype.is_integer()) {
        true => "give class numbers, not one-hot rows, with samples on the first axis and no axis for the classes",
        false => "reshape or transpose it, with samples on the first axis",
    };
    ensure!(
        input.accepts(&shape),
        "the array '{}' has shape {:?}, but the model needs {}; {advice}",
        input.name,
        array.shape(),
        input.show_shape()
    );
    Column::new(array, input, 1.0)
}

fn image_columns(pixels: &Tensor, labels: &Array, inputs: &[ValueInfo]) -> Result<Vec<Column>> {
    let own: Vec<_> = inputs.iter().map(|input| &input.name).filter(|&name| name != LABELS && name != TARGET).collect();
    ensure!(
        own.len() <= 1,
        "images feed one input, but the model has {}; give an .npz file with an array for each",
        quoted(own)
    );
    let column = |input: &ValueInfo| match input.name.as_str() {
        LABELS => checked_column(labels.as_ref().map_err(|reason| anyhow!("{reason}"))?, input),
        TARGET => bail!(
            "it holds images and class labels, but the loss needs '{TARGET}', of shape {}; give an .npz file with that \
             array, or use the cross-entropy loss",
            input.show_shape()
        ),
        _ => pixel_column(pixels, input),
    };
    inputs.iter().map(column).collect()
}

fn pixel_column(pixels: &Tensor, input: &ValueInfo) -> Result<Column> {
    let (count, image) = pixels.shape().split_at(1);
    let fitted = match &input.shape {
        None => Some(image.to_vec()),
        Some(declared) => declared.get(1..).and_then(|sample| image_shape::fit(image, sample)),
    };
    let Some(fitted) = fitted else {
        bail!(
            "its images have shape {image:?}, but the input '{}' needs {}; give an .npz file with an array of that shape",
            input.name,
            input.show_shape()
        )
    };
    Column::new(&pixels.reshaped(&[count, &fitted].concat()), input, 255.0)
}

fn quoted<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("'{name}'")).collect();
    if names.is_empty() { "no arrays".into() } else { names.join(", ") }
}
