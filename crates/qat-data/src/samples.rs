//! Arrays that match a graph's inputs, cut into batches.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{Tensor, ValueInfo};

use crate::column::{Augmentation, Column, Places};
use crate::derived::derive;
use crate::layout::{Layout, batch_axis, fixed_batch_size};
use crate::matching::is_for_loss;
use crate::part::Part;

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
    /// The batch size that the inputs declare, if it is fixed.
    fixed_size: Option<usize>,
    /// Whether tensors have the layouts of their inputs, or else their samples first.
    is_arranged: bool,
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
            fixed_size: fixed_batch_size(inputs),
            is_arranged: true,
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
    pub fn are_encoded_files(&self) -> bool {
        matches!(self.places, Some(Places::Files(_) | Places::Recordings(_)))
    }

    /// Names a sample as a user finds it in the data: by its number in the file, its line, or its
    /// image.
    pub fn describe_row(&self, row: usize) -> String {
        let row = self.row_in_file(row);
        match &self.places {
            None => format!("sample {row}"),
            Some(Places::Lines(lines)) => format!("line {}", lines[row]),
            Some(Places::Files(paths)) => format!("the image {}", paths[row].display()),
            Some(Places::Recordings(paths)) => format!("the recording {}", paths[row].display()),
            Some(Places::Samples(paths)) => format!("the sample {}", paths[row].display()),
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
            Some(
                places
                @ (Places::Files(paths) | Places::Recordings(paths) | Places::Samples(paths)),
            ) => format!(
                "the {} {} to {}",
                match places {
                    Places::Files(_) => "images",
                    Places::Recordings(_) => "recordings",
                    _ => "samples",
                },
                paths[first].display(),
                paths[last].display()
            ),
        }
    }

    /// Returns the only number of samples that the model takes at once, if it takes no other.
    pub fn fixed_batch_size(&self) -> Option<usize> {
        let has_samples = self.count().is_ok();
        if has_samples && (self.runs_alone(0) || self.is_unbatched(0)) {
            Some(1)
        } else {
            self.fixed_size
        }
    }

    /// Whether all samples always go into one part, as they have one shape and no settings.
    pub fn are_uniform(&self) -> bool {
        let count = self.count().unwrap_or(0);
        (1..count).all(|row| self.can_join(row - 1, row))
    }

    /// Returns the layout that each of the model's own columns has for a sample.
    fn own_layouts(&self, row: usize) -> impl Iterator<Item = Layout> {
        let row = self.row_in_file(row);
        let own = self.columns.iter().filter(|(name, _)| !is_for_loss(name));
        own.map(move |(_, column)| column.layout_of(row))
    }

    /// Whether a sample fills the model's inputs, which then have no batch axis.
    fn is_unbatched(&self, row: usize) -> bool {
        self.is_arranged && self.own_layouts(row).any(|layout| layout == Layout::Alone)
    }

    /// Whether the model has no input along which a sample could be stacked with others.
    fn runs_alone(&self, row: usize) -> bool {
        let stacks = self.own_layouts(row).map(|layout| layout.axis().is_some());
        self.is_arranged && stacks.reduce(|a, b| a || b) == Some(false)
    }

    /// Whether two samples have the same shapes.
    pub(crate) fn are_alike(&self, row: usize, other: usize) -> bool {
        let [row, other] = [row, other].map(|row| self.row_in_file(row));
        (self.columns.iter()).all(|(_, column)| column.are_alike(row, other))
    }

    /// Whether two samples can go into one part.
    fn can_join(&self, row: usize, other: usize) -> bool {
        if !self.is_arranged {
            return self.are_alike(row, other);
        }
        let [first, second] = [row, other].map(|row| self.row_in_file(row));
        !self.runs_alone(row)
            && (self.columns.iter()).all(|(_, column)| column.can_join(first, second))
    }

    /// Cuts rows into those of each part, and keeps their order.
    pub fn runs<'a>(&'a self, rows: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
        rows.chunk_by(|&row, &other| self.can_join(row, other))
    }

    /// Returns a batch of these rows, in as few parts as keep their order. Each has a tensor for
    /// each input, in the inputs' order and of their declared types.
    ///
    /// Panics unless every row is below [`Samples::count`].
    pub fn parts(&self, rows: &[usize]) -> Result<Vec<Part>> {
        self.next_batch(rows, rows, None, Vec::new())
    }

    /// Returns the tensors of rows that are known to make one [part](Samples::parts), as a single
    /// row does.
    pub fn batch(&self, rows: &[usize]) -> Result<Vec<Tensor>> {
        ensure!(
            self.runs(rows).count() <= 1,
            ErrorKind::InvalidData.error(format!(
                "{}: {} differ in their shapes or settings, so they make no single batch",
                self.origin,
                self.describe_rows(rows)
            ))
        );
        Ok(self.part(rows, rows, None, Vec::new())?.tensors)
    }

    /// Makes a batch, in the memory of an `earlier` one where nothing else holds that. The rows are
    /// some of `whole`, and are padded as they would be among those.
    pub(crate) fn next_batch(
        &self,
        rows: &[usize],
        whole: &[usize],
        augmentation: Option<Augmentation>,
        mut earlier: Vec<Tensor>,
    ) -> Result<Vec<Part>> {
        let part = |rows| self.part(rows, whole, augmentation, std::mem::take(&mut earlier));
        self.runs(rows).map(part).collect()
    }

    fn part(
        &self,
        rows: &[usize],
        whole: &[usize],
        augmentation: Option<Augmentation>,
        earlier: Vec<Tensor>,
    ) -> Result<Part> {
        let mut earlier = earlier.into_iter();
        let first = rows.first().filter(|_| self.is_arranged);
        let layout_of = |column: &Column| {
            first.map_or(Layout::FIRST, |&row| {
                column.layout_of(self.row_in_file(row))
            })
        };
        let whole = whole.iter().map(|&row| self.row_in_file(row));
        let tensors = self.each_input(|column| {
            let layout = layout_of(column);
            let needed = if layout.axis().is_some() {
                rows
            } else {
                &rows[..1]
            };
            let in_file = needed.iter().map(|&row| self.row_in_file(row));
            let stacked = column.rows(in_file, whole.clone(), augmentation, earlier.next())?;
            Ok(layout.arrange(&stacked))
        })?;
        let axes = match &self.inputs {
            None => self
                .columns
                .iter()
                .map(|(_, column)| layout_of(column).axis())
                .collect(),
            Some(inputs) => {
                let batch = batch_axis(inputs);
                let axis = |input: &ValueInfo| match self
                    .columns
                    .iter()
                    .find(|(name, _)| *name == input.name)
                {
                    Some((_, column)) => layout_of(column).axis(),
                    None => batch.as_ref()?.position_in(input),
                };
                inputs.iter().map(axis).collect()
            }
        };
        let is_unbatched = first.is_some_and(|&row| self.is_unbatched(row) || self.runs_alone(row));
        let mut part = Part {
            tensors,
            axes,
            count: rows.len(),
            fixed_size: if is_unbatched {
                Some(1)
            } else {
                self.fixed_size
            },
            is_unbatched,
        };
        if let Some(weights) = &self.weights {
            part.push(Tensor::from_f32(
                &[rows.len()],
                rows.iter().map(|&row| weights[row]).collect(),
            ));
        }
        Ok(part)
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

    /// Returns the samples of one input, without the others. They count along the first axis,
    /// wherever the input has them.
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
            is_arranged: false,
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
