//! Arrays that match a graph's inputs, cut into batches.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{Tensor, ValueInfo};

use crate::column::{Augmentation, Column, Places};
use crate::derived::derive;

/// One array for each input of a graph. Made by [`Dataset::select`](crate::Dataset::select).
#[derive(Clone, Debug)]
pub struct Samples {
    origin: Arc<str>,
    /// The columns, by the names of their inputs.
    pub(crate) columns: Vec<(String, Column)>,
    /// The graph's inputs, if they are not just those of the columns.
    inputs: Option<Arc<[ValueInfo]>>,
    /// The rows of the file that belong to it, if not all do.
    rows: Option<Arc<[usize]>>,
    weights: Option<Arc<[f32]>>,
    places: Option<Places>,
}

impl Samples {
    pub(crate) fn new(
        origin: Arc<str>,
        columns: Vec<(String, Column)>,
        inputs: &[ValueInfo],
        rows: Option<Arc<[usize]>>,
    ) -> Self {
        let are_same = columns
            .iter()
            .map(|(name, _)| name)
            .eq(inputs.iter().map(|input| &input.name));
        let places = columns.iter().find_map(|(_, column)| column.places.clone());
        Self {
            origin,
            columns,
            inputs: (!are_same).then(|| inputs.into()),
            rows,
            weights: None,
            places,
        }
    }

    /// Returns the number of samples. It is an error if the arrays disagree, one is a scalar, or it
    /// is 0.
    pub fn count(&self) -> Result<usize> {
        let count = self.count_in_file()?;
        let Some(rows) = &self.rows else {
            return Ok(count);
        };
        ensure!(
            rows.last().is_some_and(|&last| last < count),
            ErrorKind::InvalidData.error(format!("{}: it has too few samples", self.origin))
        );
        Ok(rows.len())
    }

    /// Returns the number of samples in the file, of which these may be a part.
    pub(crate) fn count_in_file(&self) -> Result<usize> {
        self.common_length().with_kind(ErrorKind::InvalidData)
    }

    fn common_length(&self) -> Result<usize> {
        let origin = &self.origin;
        let length = |column: &Column| match column.length() {
            Some(length) => Ok(length),
            None => bail!(
                "{origin}: the array '{}' is a scalar, but batches need a first axis with one \
                 entry a sample; add one",
                column.input.name
            ),
        };
        let Some(((_, first), others)) = self.columns.split_first() else {
            bail!("{origin}: the model has no inputs, so there are no samples to count")
        };
        let count = length(first)?;
        for (_, other) in others {
            let other_count = length(other)?;
            ensure!(
                other_count == count,
                "{origin}: the array '{}' has {count} samples, but '{}' has {other_count}; give \
                 every array the same length on its first axis",
                first.input.name,
                other.input.name
            );
        }
        ensure!(
            count > 0,
            "{origin}: the array '{}' has 0 samples; give at least one",
            first.input.name
        );
        Ok(count)
    }

    /// Returns what errors call the data.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Returns a sample's number in the file, which differs from `row` in a part of a dataset.
    pub fn row_in_file(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows[row])
    }

    /// Whether each sample is a file that must be decoded.
    pub fn are_image_files(&self) -> bool {
        matches!(self.places, Some(Places::Files(_)))
    }

    /// Names a sample as a user finds it in the data: by its number in the file, its line, or its
    /// image.
    pub fn describe_row(&self, row: usize) -> String {
        let row = self.row_in_file(row);
        match &self.places {
            None => format!("sample {row}"),
            Some(Places::Lines(lines)) => format!("line {}", lines[row]),
            Some(Places::Files(paths)) => format!("the image {}", paths[row].display()),
        }
    }

    /// Names the part of the data in which these samples lie.
    pub fn describe_rows(&self, rows: &[usize]) -> String {
        let in_file = || rows.iter().map(|&row| self.row_in_file(row));
        let Some((first, last)) = in_file().min().zip(in_file().max()) else {
            return "no samples".into();
        };
        match &self.places {
            _ if first == last => self.describe_row(rows[0]),
            None => format!("samples {first} to {last}"),
            Some(Places::Lines(lines)) => format!("lines {} to {}", lines[first], lines[last]),
            Some(Places::Files(paths)) => format!(
                "the images {} to {}",
                paths[first].display(),
                paths[last].display()
            ),
        }
    }

    /// Returns one tensor for each input, in the inputs' order and of their declared types.
    ///
    /// Panics unless every row is below [`Samples::count`].
    pub fn batch(&self, rows: &[usize]) -> Result<Vec<Tensor>> {
        self.next_batch(rows, rows, None, Vec::new())
    }

    /// Makes a batch, in the memory of an `earlier` one where nothing else holds that. The rows are
    /// some of `whole`, and are padded as they would be among those.
    pub(crate) fn next_batch(
        &self,
        rows: &[usize],
        whole: &[usize],
        augmentation: Option<Augmentation>,
        earlier: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut earlier = earlier.into_iter();
        let in_file = rows.iter().map(|&row| self.row_in_file(row));
        let whole = whole.iter().map(|&row| self.row_in_file(row));
        let mut batch = self.each_input(|column| {
            column.rows(in_file.clone(), whole.clone(), augmentation, earlier.next())
        })?;
        if let Some(weights) = &self.weights {
            batch.push(Tensor::from_f32(
                &[rows.len()],
                rows.iter().map(|&row| weights[row]).collect(),
            ));
        }
        Ok(batch)
    }

    /// Returns every array whole, also of a part of a dataset. They may have unrelated shapes, or
    /// be scalars.
    pub fn whole(&self) -> Result<Vec<Tensor>> {
        self.each_input(Column::whole)
    }

    /// Reads a tensor from each column, and derives the inputs that have none.
    fn each_input(&self, mut read: impl FnMut(&Column) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        let tensors = self
            .columns
            .iter()
            .map(|(_, column)| read(column))
            .collect::<Result<Vec<_>>>();
        let tensors = tensors
            .with_context(|| self.origin.clone())
            .with_kind(ErrorKind::InvalidData)?;
        let Some(inputs) = &self.inputs else {
            return Ok(tensors);
        };
        let given: Vec<(&str, &Tensor)> = self
            .columns
            .iter()
            .map(|(name, _)| name.as_str())
            .zip(&tensors)
            .collect();
        let by_name: HashMap<&str, &Tensor> = given.iter().copied().collect();
        let feed = |input: &ValueInfo| match by_name.get(input.name.as_str()) {
            Some(tensor) => Ok(Tensor::clone(tensor)),
            None => derive(input, &given),
        };
        inputs
            .iter()
            .map(feed)
            .collect::<Result<_>>()
            .with_context(|| self.origin.clone())
            .with_kind(ErrorKind::InvalidData)
    }

    /// Returns the samples of one input, without the others.
    pub fn only(&self, input: &str) -> Self {
        let columns = self
            .columns
            .iter()
            .filter(|(name, _)| name == input)
            .cloned()
            .collect();
        Self {
            columns,
            inputs: None,
            weights: None,
            ..self.clone()
        }
    }

    /// Gives each sample a weight. Each batch then ends in a tensor of those.
    pub fn with_weights(self, weights: Vec<f32>) -> Self {
        Self {
            weights: Some(weights.into()),
            ..self
        }
    }

    /// Whether a batch is only a copy of memory.
    pub fn is_loaded(&self) -> bool {
        self.columns.iter().all(|(_, column)| column.is_loaded())
    }

    /// Describes the data by its count and checksum, for messages and checkpoints.
    pub fn identity(&self) -> Result<String> {
        Ok(format!(
            "{} samples with the checksum {:08x}",
            self.count()?,
            self.checksum()?
        ))
    }

    /// Tells this data from other data quickly, wherever it lies. Images count by their names,
    /// sizes and options, and large arrays by some of their rows. [`Samples::digest`] covers the
    /// rest.
    pub fn checksum(&self) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        for &row in self.rows.as_deref().unwrap_or_default() {
            sum.update(&(row as u64).to_le_bytes());
        }
        if let Some(weights) = &self.weights {
            sum.update(bytemuck::cast_slice(weights));
        }
        for (_, column) in &self.columns {
            column
                .add_to_checksum(&mut sum)
                .with_kind(ErrorKind::InvalidData)?;
        }
        Ok(sum.finalize())
    }
}

/// Returns the size that the first axis of every input must have, if there is one.
pub fn fixed_batch_size(inputs: &[ValueInfo]) -> Option<usize> {
    let mut sizes = inputs
        .iter()
        .map(|info| info.shape.as_ref()?.first()?.size());
    let first = sizes.next()??;
    sizes.all(|size| size == Some(first)).then_some(first)
}
