//! What feeds one input of a graph.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::Array;
use crate::conform::{conform, conform_rows, declared_type};
use crate::layout::Layout;

/// What decides the random flips and crops of a training batch.
#[derive(Clone, Copy, Debug)]
pub struct Augmentation {
    /// The seed of the run.
    pub seed: u64,
    /// The epoch of the batch, from 0.
    pub epoch: u64,
}

/// Makes an input's batches from something that is no array of it.
pub trait BatchMaker: Debug + Send + Sync {
    /// Returns the number of samples.
    fn count(&self) -> usize;

    /// Whether two samples can share a batch. They can if all have one shape, or are padded to one.
    fn are_alike(&self, _row: usize, _other: usize) -> bool {
        true
    }

    /// Makes a batch of `rows`. They are some of `whole`, which decide the shape of a sample.
    fn batch(
        &self,
        rows: &[usize],
        whole: &[usize],
        augmentation: Option<Augmentation>,
    ) -> Result<Tensor>;

    /// Whether a batch is only a copy of memory.
    fn is_loaded(&self) -> bool;

    /// Adds the data to a checksum that is quick to compute.
    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()>;

    /// Adds all that the quick checksum may have left out of these rows.
    fn add_to_digest(&self, _rows: &[usize], _sum: &mut crc32fast::Hasher) -> Result<()> {
        Ok(())
    }
}

/// Rounds a number of tokens up to one of a few, as each length costs a plan.
pub fn rounded_length(length: usize) -> usize {
    length.next_multiple_of((length.next_power_of_two() / 8).max(8))
}

/// Where a user finds each sample, if not by its number.
#[derive(Clone, Debug)]
pub enum Places {
    /// The line of each sample in a table.
    Lines(Arc<[u64]>),
    /// The file of each image.
    Files(Arc<[PathBuf]>),
    /// The file of each window of a recording.
    Recordings(Arc<[PathBuf]>),
    /// The file or the folder of each sample's arrays.
    Samples(Arc<[PathBuf]>),
}

/// The values of one input, for all samples.
#[derive(Clone, Debug)]
pub struct Column {
    /// The input, under the name that it has in the data.
    pub input: ValueInfo,
    /// Where a user finds each sample, if not by its number.
    pub places: Option<Places>,
    /// How its rows become the input's tensor.
    pub layout: Layout,
    /// The labels that it gives as the one that every loss ignores.
    pub ignored_labels: Vec<i64>,
    source: ColumnSource,
}

#[derive(Clone, Debug)]
enum ColumnSource {
    /// Batches are rows of an array. `divisor` is set when bytes become floats. That is done per
    /// batch, so the data takes a quarter of the memory.
    Array { array: Array, divisor: Option<f32> },
    /// Batches are computed.
    Made(Arc<dyn BatchMaker>),
    /// Each sample is a row of one of several columns, which differ in their shapes. `picks` has
    /// the column and the row of each.
    Picked {
        columns: Arc<[Column]>,
        picks: Arc<[(usize, usize)]>,
    },
}

impl Column {
    /// Feeds an input from an array. Unsigned bytes for a float input are divided by
    /// `byte_divisor`. An array on disk is converted batch by batch.
    pub fn new(array: Array, input: &ValueInfo, byte_divisor: f32) -> Result<Self> {
        let dtype = declared_type(input)?;
        let is_real = dtype.is_float() || dtype.mini_float().is_some();
        let divisor = (array.dtype() == DType::UInt8 && is_real).then_some(byte_divisor);
        let array = match array {
            Array::Loaded(tensor) if divisor.is_none() => {
                let conformed = conform(&tensor, input)?;
                // A row of narrow values need not start on a byte.
                Array::Loaded(if dtype.is_sub_byte() {
                    conformed.cast(dtype.widened())
                } else {
                    conformed
                })
            }
            array => array,
        };
        Ok(Self {
            input: input.clone(),
            places: None,
            ignored_labels: Vec::new(),
            layout: Layout::FIRST,
            source: ColumnSource::Array { array, divisor },
        })
    }

    /// Feeds an input with the batches of `maker`.
    pub fn made_by(maker: impl BatchMaker + 'static, input: &ValueInfo) -> Self {
        Self {
            input: input.clone(),
            places: None,
            ignored_labels: Vec::new(),
            layout: Layout::FIRST,
            source: ColumnSource::Made(Arc::new(maker)),
        }
    }

    /// Feeds an input with rows of other columns, of which there is at least one. `picks` has the
    /// column and the row of each sample.
    pub fn picked(columns: Vec<Self>, picks: Arc<[(usize, usize)]>) -> Self {
        Self {
            input: columns[0].input.clone(),
            places: None,
            ignored_labels: Vec::new(),
            layout: columns[0].layout,
            source: ColumnSource::Picked {
                columns: columns.into(),
                picks,
            },
        }
    }

    /// Returns the layout of one sample. That of a longer one may differ.
    pub fn layout_of(&self, row: usize) -> Layout {
        match &self.source {
            ColumnSource::Picked { columns, picks } => columns[picks[row].0].layout,
            _ => self.layout,
        }
    }

    /// Whether two samples have the same shape.
    pub fn are_alike(&self, row: usize, other: usize) -> bool {
        match &self.source {
            ColumnSource::Picked { picks, .. } => picks[row].0 == picks[other].0,
            ColumnSource::Made(maker) => maker.are_alike(row, other),
            ColumnSource::Array { .. } => true,
        }
    }

    /// Whether one tensor for the input can serve two samples.
    pub fn can_join(&self, row: usize, other: usize) -> bool {
        /// A larger value is no setting, and is not worth comparing.
        const MAX_SETTING_BYTES: usize = 1024;
        match (&self.source, self.layout) {
            (ColumnSource::Picked { columns, picks }, _) => {
                let [(column, row), (other_column, other)] = [picks[row], picks[other]];
                column == other_column && columns[column].can_join(row, other)
            }
            (_, Layout::Along(_)) => self.are_alike(row, other),
            (_, Layout::Setting) if row == other => true,
            (ColumnSource::Array { array, .. }, Layout::Setting) => {
                let read = |row: usize| {
                    let mut bytes = vec![0; array.row_bytes()];
                    array.copy_rows(row, &mut bytes).ok().map(|()| bytes)
                };
                array.row_bytes() <= MAX_SETTING_BYTES
                    && read(row).is_some_and(|bytes| Some(bytes) == read(other))
            }
            _ => false,
        }
    }

    /// Sets how messages name the samples.
    pub fn with_places(self, places: Option<Places>) -> Self {
        Self { places, ..self }
    }

    /// Returns the array that it is cut from, if it is.
    pub fn array(&self) -> Option<&Array> {
        if let ColumnSource::Array { array, .. } = &self.source {
            Some(array)
        } else {
            None
        }
    }

    /// Whether a batch is only a copy of memory.
    pub fn is_loaded(&self) -> bool {
        match &self.source {
            ColumnSource::Array { array, .. } => matches!(array, Array::Loaded(_)),
            ColumnSource::Made(maker) => maker.is_loaded(),
            ColumnSource::Picked { columns, .. } => columns.iter().all(Self::is_loaded),
        }
    }

    /// See [`BatchMaker::add_to_checksum`].
    pub fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        sum.update(bytemuck::cast_slice(&self.ignored_labels));
        match &self.source {
            ColumnSource::Array { array, .. } => array.add_to_checksum(sum),
            ColumnSource::Made(maker) => maker.add_to_checksum(sum),
            ColumnSource::Picked { columns, picks } => {
                for (column, _) in picks.iter() {
                    sum.update(&(*column as u64).to_le_bytes());
                }
                columns
                    .iter()
                    .try_for_each(|column| column.add_to_checksum(sum))
            }
        }
    }

    /// See [`BatchMaker::add_to_digest`].
    pub fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        match &self.source {
            ColumnSource::Array { array, .. } => array.add_to_digest(rows, sum),
            ColumnSource::Made(maker) => maker.add_to_digest(rows, sum),
            ColumnSource::Picked { columns, picks } => rows.iter().try_for_each(|&row| {
                let (column, row) = picks[row];
                columns[column].add_to_digest(&[row], sum)
            }),
        }
    }

    /// Returns the number of samples, or `None` for a scalar.
    pub fn length(&self) -> Option<usize> {
        match &self.source {
            ColumnSource::Array { array, .. } => array.shape().first().copied(),
            ColumnSource::Made(maker) => Some(maker.count()),
            ColumnSource::Picked { picks, .. } => Some(picks.len()),
        }
    }

    /// Returns these rows of the file, stacked on the first axis, in the memory of an `earlier`
    /// batch if it can. See [`BatchMaker::batch`] for the rest.
    pub fn rows(
        &self,
        rows: impl ExactSizeIterator<Item = usize> + Clone,
        whole: impl Iterator<Item = usize>,
        augmentation: Option<Augmentation>,
        earlier: Option<Tensor>,
    ) -> Result<Tensor> {
        let stored = self.stored_rows(rows, whole, augmentation, earlier)?;
        Ok(self.with_void_marked(stored))
    }

    fn with_void_marked(&self, labels: Tensor) -> Tensor {
        if self.ignored_labels.is_empty() {
            return labels;
        }
        let mark = |label: &i64| {
            if self.ignored_labels.contains(label) {
                IGNORED_LABEL
            } else {
                *label
            }
        };
        Tensor::from_i64(labels.shape(), labels.to_i64().iter().map(mark).collect())
    }

    fn stored_rows(
        &self,
        mut rows: impl ExactSizeIterator<Item = usize> + Clone,
        whole: impl Iterator<Item = usize>,
        augmentation: Option<Augmentation>,
        earlier: Option<Tensor>,
    ) -> Result<Tensor> {
        let (array, divisor) = match &self.source {
            ColumnSource::Array { array, divisor } => (array, *divisor),
            ColumnSource::Made(maker) => {
                return conform(
                    &maker.batch(&Vec::from_iter(rows), &Vec::from_iter(whole), augmentation)?,
                    &self.input,
                );
            }
            ColumnSource::Picked { columns, picks } => {
                let (of, rows): (Vec<usize>, Vec<usize>) = rows.map(|row| picks[row]).unzip();
                let column = of.first().copied().unwrap_or(0);
                ensure!(
                    of.iter().all(|&other| other == column),
                    "the samples of '{}' differ in shape, so they make no single batch",
                    self.input.name
                );
                let rows = rows.iter().copied();
                return columns[column].rows(rows.clone(), rows, augmentation, earlier);
            }
        };
        let shape = [&[rows.len()], &array.shape()[1..]].concat();
        let dtype = if divisor.is_some() {
            DType::Float32
        } else {
            array.dtype()
        };
        let mut batch = match earlier.and_then(|earlier| reusable(earlier, dtype, &shape)) {
            Some(earlier) => earlier,
            None => Tensor::try_zeros(dtype, &shape)?,
        };
        let bytes = batch.bytes_mut().unwrap_or_default();
        let samples = bytes
            .chunks_mut((bytes.len() / rows.len().max(1)).max(1))
            .zip(rows.clone());
        if let Some(divisor) = divisor {
            let mut levels = vec![0; array.row_bytes()];
            for (sample, row) in samples {
                array.copy_rows(row, &mut levels)?;
                for (to, value) in sample
                    .as_chunks_mut()
                    .0
                    .iter_mut()
                    .zip(divided(&levels, divisor))
                {
                    *to = value.to_le_bytes();
                }
            }
        } else {
            for (sample, row) in samples {
                array.copy_rows(row, sample)?;
            }
        }
        conform_rows(&batch, &self.input, |place| {
            rows.nth(place).unwrap_or(place)
        })
    }

    /// Returns all samples as one tensor.
    pub fn whole(&self) -> Result<Tensor> {
        let tensor = match &self.source {
            ColumnSource::Made(_) | ColumnSource::Picked { .. } => {
                let rows = 0..self.length().unwrap_or(0);
                return self.rows(rows.clone(), rows, None, None);
            }
            ColumnSource::Array {
                array,
                divisor: None,
            } => array.load()?,
            ColumnSource::Array {
                array,
                divisor: Some(divisor),
            } => Tensor::from_f32(
                array.shape(),
                divided(array.load()?.bytes(), *divisor).collect(),
            ),
        };
        Ok(self.with_void_marked(conform(&tensor, &self.input)?))
    }
}

/// Returns an earlier batch if it has this type and shape, and nothing else holds its memory.
fn reusable(mut batch: Tensor, dtype: DType, shape: &[usize]) -> Option<Tensor> {
    (batch.shape() == shape && batch.dtype() == dtype && batch.bytes_mut().is_some())
        .then_some(batch)
}

/// Divides bytes to floats. Multiplying by the reciprocal would round some values differently from
/// numpy and torchvision.
fn divided(bytes: &[u8], divisor: f32) -> impl Iterator<Item = f32> {
    bytes.iter().map(move |&byte| f32::from(byte) / divisor)
}
