//! Arrays that match a graph's inputs, cut into batches.

use std::fmt::Debug;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::Array;
use crate::conform::{conform, declared_type};
use crate::derived::derive;

/// One array for each input of a graph. Made by [`Dataset::select`](crate::Dataset::select).
#[derive(Clone, Debug)]
pub struct Samples {
    origin: Arc<str>,
    /// By the names of their inputs.
    columns: Vec<(String, Column)>,
    /// The graph's inputs, if they are not just those of the columns.
    inputs: Option<Arc<[ValueInfo]>>,
    rows: Option<Arc<[usize]>>,
    weights: Option<Arc<[f32]>>,
}

impl Samples {
    pub(crate) fn new(
        origin: Arc<str>,
        columns: Vec<(String, Column)>,
        inputs: &[ValueInfo],
        rows: Option<Arc<[usize]>>,
    ) -> Self {
        let are_same = columns.iter().map(|(name, _)| name).eq(inputs.iter().map(|input| &input.name));
        Self { origin, columns, inputs: (!are_same).then(|| inputs.into()), rows, weights: None }
    }

    /// The common length of the first axis; an error if the arrays disagree, one is a scalar, or it is 0.
    pub fn count(&self) -> Result<usize> {
        let count = self.count_in_file()?;
        let Some(rows) = &self.rows else { return Ok(count) };
        ensure!(rows.last().is_some_and(|&last| last < count), "{}: it has too few samples", self.origin);
        Ok(rows.len())
    }

    pub(crate) fn count_in_file(&self) -> Result<usize> {
        let origin = &self.origin;
        let length = |column: &Column| match column.length() {
            Some(length) => Ok(length),
            None => bail!(
                "{origin}: the array '{}' is a scalar, but batches need a first axis with one entry a sample; add one",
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
                "{origin}: the array '{}' has {count} samples, but '{}' has {other_count}; give every array the same \
                 length on its first axis",
                first.input.name,
                other.input.name
            );
        }
        ensure!(count > 0, "{origin}: the array '{}' has 0 samples; give at least one", first.input.name);
        Ok(count)
    }

    /// What errors call the data.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// It differs from `row` in a part of a dataset.
    pub fn row_in_file(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows[row])
    }

    /// One tensor per input, in the inputs' order and of their declared types.
    ///
    /// Panics unless every row is below [`Samples::count`].
    pub fn batch(&self, rows: &[usize]) -> Result<Vec<Tensor>> {
        self.next_batch(rows, rows, None, Vec::new())
    }

    /// In the memory of an earlier batch where nothing else holds that. With a seed and an epoch, it is augmented.
    /// The rows are some of `whole`, and are padded as they would be among those.
    pub(crate) fn next_batch(
        &self,
        rows: &[usize],
        whole: &[usize],
        chance: Option<[u64; 2]>,
        earlier: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (mut earlier, in_file) = (earlier.into_iter(), rows.iter().map(|&row| self.row_in_file(row)));
        let whole = whole.iter().map(|&row| self.row_in_file(row));
        let mut batch =
            self.each_input(|column| column.rows(in_file.clone(), whole.clone(), chance, earlier.next()))?;
        let weights = |all: &Arc<[f32]>| Tensor::from_f32(&[rows.len()], rows.iter().map(|&row| all[row]).collect());
        batch.extend(self.weights.as_ref().map(weights));
        Ok(batch)
    }

    /// Every array whole, also of a part of a dataset. They may have unrelated shapes, or be scalars.
    pub fn whole(&self) -> Result<Vec<Tensor>> {
        self.each_input(Column::whole)
    }

    fn each_input(&self, mut read: impl FnMut(&Column) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        let tensors = self.columns.iter().map(|(_, column)| read(column)).collect::<Result<Vec<_>>>();
        let tensors = tensors.with_context(|| self.origin.clone())?;
        let Some(inputs) = &self.inputs else { return Ok(tensors) };
        let given: Vec<(&str, &Tensor)> = self.columns.iter().map(|(name, _)| name.as_str()).zip(&tensors).collect();
        let feed = |input: &ValueInfo| match given.iter().find(|(name, _)| *name == input.name) {
            Some((_, tensor)) => Ok(Tensor::clone(tensor)),
            None => derive(input, &given),
        };
        inputs.iter().map(feed).collect::<Result<_>>().with_context(|| self.origin.clone())
    }

    /// Without the other inputs.
    pub fn only(&self, input: &str) -> Self {
        let columns = self.columns.iter().filter(|(name, _)| name == input).cloned().collect();
        Self { columns, inputs: None, weights: None, ..self.clone() }
    }

    /// Each batch then ends in its part of these, which are one for each sample.
    pub fn with_weights(self, weights: Vec<f32>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// Whether a batch is only a copy of memory.
    pub fn is_loaded(&self) -> bool {
        self.columns.iter().all(|(_, column)| match &column.source {
            Source::Array { array, .. } => matches!(array, Array::Loaded(_)),
            Source::Made(maker) => maker.is_loaded(),
        })
    }

    /// For messages and checkpoints.
    pub fn identity(&self) -> Result<String> {
        Ok(format!("{} samples with the checksum {:08x}", self.count()?, self.checksum()?))
    }

    /// Tells this data from other data, wherever it lies. Images count by their names, sizes and options.
    pub fn checksum(&self) -> Result<u32> {
        let mut sum = crc32fast::Hasher::new();
        self.rows.iter().flat_map(|rows| rows.iter()).for_each(|&row| sum.update(&(row as u64).to_le_bytes()));
        self.weights.iter().for_each(|weights| sum.update(bytemuck::cast_slice(weights)));
        for (_, column) in &self.columns {
            match &column.source {
                Source::Array { array, .. } => array.add_to_checksum(&mut sum)?,
                Source::Made(maker) => maker.add_to_checksum(&mut sum)?,
            }
        }
        Ok(sum.finalize())
    }
}

/// The size that the first axis of every input must have, if there is one.
pub fn fixed_batch_size(inputs: &[ValueInfo]) -> Option<usize> {
    let mut sizes = inputs.iter().map(|info| info.shape.as_ref()?.first()?.size());
    let first = sizes.next()??;
    sizes.all(|size| size == Some(first)).then_some(first)
}

/// Makes an input's batches from something that is no array of it.
pub(crate) trait Maker: Debug + Send + Sync {
    fn count(&self) -> usize;

    /// The rows are some of `whole`, which decide the shape of a sample. `chance` is a seed and an epoch, for training.
    fn batch(&self, rows: &[usize], whole: &[usize], chance: Option<[u64; 2]>) -> Result<Tensor>;

    fn is_loaded(&self) -> bool;

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()>;
}

/// What feeds one input.
#[derive(Clone, Debug)]
pub(crate) struct Column {
    /// Under the name that it has in the data.
    input: ValueInfo,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    /// `divisor` is set when bytes become floats. That is done per batch, so the data takes a quarter of the memory.
    Array {
        array: Array,
        divisor: Option<f32>,
    },
    Made(Arc<dyn Maker>),
}

impl Column {
    /// Unsigned bytes that feed a float input are divided by `byte_divisor`. An array on disk conforms batch by batch.
    pub fn new(array: Array, input: &ValueInfo, byte_divisor: f32) -> Result<Self> {
        let dtype = declared_type(input)?;
        let is_real = dtype.is_float() || dtype.mini_float().is_some();
        let divisor = (array.dtype() == DType::UInt8 && is_real).then_some(byte_divisor);
        let array = match array {
            Array::Loaded(tensor) if divisor.is_none() => {
                let conformed = conform(&tensor, input)?;
                // A row of 4-bit values need not start on a byte.
                Array::Loaded(if dtype.bits() == 4 { conformed.cast(dtype.widened()) } else { conformed })
            }
            array => array,
        };
        Ok(Self { input: input.clone(), source: Source::Array { array, divisor } })
    }

    pub fn made_by(maker: impl Maker + 'static, input: &ValueInfo) -> Self {
        Self { input: input.clone(), source: Source::Made(Arc::new(maker)) }
    }

    /// `None` for a scalar.
    fn length(&self) -> Option<usize> {
        match &self.source {
            Source::Array { array, .. } => array.shape().first().copied(),
            Source::Made(maker) => Some(maker.count()),
        }
    }

    fn rows(
        &self,
        rows: impl ExactSizeIterator<Item = usize>,
        whole: impl Iterator<Item = usize>,
        chance: Option<[u64; 2]>,
        earlier: Option<Tensor>,
    ) -> Result<Tensor> {
        let (array, divisor) = match &self.source {
            Source::Array { array, divisor } => (array, *divisor),
            Source::Made(maker) => {
                return conform(&maker.batch(&Vec::from_iter(rows), &Vec::from_iter(whole), chance)?, &self.input);
            }
        };
        let shape = [&[rows.len()], &array.shape()[1..]].concat();
        let dtype = if divisor.is_some() { DType::Float32 } else { array.dtype() };
        let fits = |mut batch: Tensor| {
            (batch.shape() == shape && batch.dtype() == dtype && batch.bytes_mut().is_some()).then_some(batch)
        };
        let mut batch = earlier.and_then(fits).map_or_else(|| Tensor::try_zeros(dtype, &shape), Ok)?;
        let (bytes, mut levels) =
            (batch.bytes_mut().unwrap_or_default(), vec![0; divisor.map_or(0, |_| array.row_bytes())]);
        for (to, row) in bytes.chunks_mut((bytes.len() / rows.len().max(1)).max(1)).zip(rows) {
            array.copy_row(row, if divisor.is_some() { &mut levels } else { to })?;
            let floats = divided(&levels, divisor.unwrap_or(1.0));
            to.as_chunks_mut().0.iter_mut().zip(floats).for_each(|(to, x)| *to = x.to_le_bytes());
        }
        conform(&batch, &self.input)
    }

    fn whole(&self) -> Result<Tensor> {
        let tensor = match &self.source {
            Source::Made(maker) => return self.rows(0..maker.count(), 0..maker.count(), None, None),
            Source::Array { array, divisor: None } => array.load()?,
            Source::Array { array, divisor: Some(divisor) } => {
                Tensor::from_f32(array.shape(), divided(array.load()?.bytes(), *divisor).collect())
            }
        };
        conform(&tensor, &self.input)
    }
}

/// Multiplying by the reciprocal would round some values differently from numpy and torchvision.
fn divided(bytes: &[u8], divisor: f32) -> impl Iterator<Item = f32> {
    bytes.iter().map(move |&byte| f32::from(byte) / divisor)
}
