//! Arrays that match a graph's inputs, cut into batches.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::conform::{conform, declared_type};

/// One array for each input of a graph. Made by [`Dataset::select`](crate::Dataset::select).
#[derive(Clone, Debug)]
pub struct Samples {
    pub(crate) origin: Arc<str>,
    pub(crate) columns: Vec<Column>,
    pub(crate) rows: Option<Arc<[usize]>>,
}

impl Samples {
    /// The common length of the first axis; an error if the arrays disagree, one is a scalar, or it is 0.
    pub fn count(&self) -> Result<usize> {
        let origin = &self.origin;
        let length = |column: &Column| match column.stored.shape().first() {
            Some(&length) => Ok(length),
            None => bail!(
                "{origin}: the array '{}' is a scalar, but batches need a first axis with one entry a sample; add one",
                column.name
            ),
        };
        let Some((first, others)) = self.columns.split_first() else {
            bail!("{origin}: the model has no inputs, so there are no samples to count")
        };
        let count = length(first)?;
        for other in others {
            let other_count = length(other)?;
            ensure!(
                other_count == count,
                "{origin}: the array '{}' has {count} samples, but '{}' has {other_count}; give every array the same \
                 length on its first axis",
                first.name,
                other.name
            );
        }
        ensure!(count > 0, "{origin}: the array '{}' has 0 samples; give at least one", first.name);
        let Some(rows) = &self.rows else { return Ok(count) };
        ensure!(
            rows.last().is_some_and(|&last| last < count),
            "{origin}: the array '{}' has too few samples",
            first.name
        );
        Ok(rows.len())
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
    pub fn batch(&self, rows: &[usize]) -> Vec<Tensor> {
        self.next_batch(rows, Vec::new())
    }

    /// Like [`Samples::batch`], in the memory of an earlier batch where nothing else holds that.
    pub fn next_batch(&self, rows: &[usize], earlier: Vec<Tensor>) -> Vec<Tensor> {
        let (mut earlier, rows) = (earlier.into_iter(), rows.iter().map(|&row| self.row_in_file(row)));
        self.columns.iter().map(|column| column.rows(rows.clone(), earlier.next())).collect()
    }

    /// Every array whole, also of a part of a dataset. They may have unrelated shapes, or be scalars.
    pub fn whole(&self) -> Vec<Tensor> {
        self.columns.iter().map(Column::whole).collect()
    }
}

/// The size that the first axis of every input must have, if there is one.
pub fn fixed_batch_size(inputs: &[ValueInfo]) -> Option<usize> {
    let mut sizes = inputs.iter().map(|info| info.shape.as_ref()?.first()?.size());
    let first = sizes.next()??;
    sizes.all(|size| size == Some(first)).then_some(first)
}

/// The array of one input.
#[derive(Clone, Debug)]
pub(crate) struct Column {
    name: String,
    stored: Tensor,
    dtype: DType,
    /// Set when bytes become floats. That is done per batch, so that the data takes a quarter of the memory.
    divisor: Option<f32>,
}

impl Column {
    /// Unsigned bytes that feed a float input are divided by `byte_divisor`.
    pub fn new(array: &Tensor, input: &ValueInfo, byte_divisor: f32) -> Result<Self> {
        let (name, dtype) = (input.name.clone(), declared_type(input)?);
        if array.dtype() == DType::UInt8 && (dtype.is_float() || dtype.mini_float().is_some()) {
            return Ok(Self { name, stored: array.clone(), dtype, divisor: Some(byte_divisor) });
        }
        let conformed = conform(array, input)?;
        // A row of 4-bit values need not start on a byte.
        let stored = if dtype.bits() == 4 { conformed.cast(dtype.widened()) } else { conformed };
        Ok(Self { name, stored, dtype, divisor: None })
    }

    fn rows(&self, rows: impl ExactSizeIterator<Item = usize>, earlier: Option<Tensor>) -> Tensor {
        let (stored, shape) = (&self.stored, [&[rows.len()], &self.stored.shape()[1..]].concat());
        let dtype = if self.divisor.is_some() { DType::Float32 } else { stored.dtype() };
        let fits = |mut batch: Tensor| {
            (batch.shape() == shape && batch.dtype() == dtype && batch.bytes_mut().is_some()).then_some(batch)
        };
        let mut batch = earlier.and_then(fits).unwrap_or_else(|| Tensor::zeros(dtype, &shape));
        let (bytes, width) = (batch.bytes_mut().unwrap_or_default(), stored.bytes().len() / stored.shape()[0]);
        for (to, row) in bytes.chunks_mut((bytes.len() / rows.len().max(1)).max(1)).zip(rows) {
            let from = &stored.bytes()[row * width..][..width];
            match self.divisor {
                Some(divisor) => {
                    to.as_chunks_mut()
                        .0
                        .iter_mut()
                        .zip(divided(from, divisor))
                        .for_each(|(to, x)| *to = x.to_le_bytes());
                }
                None => to.copy_from_slice(from),
            }
        }
        if batch.dtype() == self.dtype { batch } else { batch.cast(self.dtype) }
    }

    fn whole(&self) -> Tensor {
        let Some(divisor) = self.divisor else { return self.stored.cast(self.dtype) };
        Tensor::from_f32(self.stored.shape(), divided(self.stored.bytes(), divisor).collect()).cast(self.dtype)
    }
}

/// Multiplying by the reciprocal would round some values differently from numpy and torchvision.
fn divided(bytes: &[u8], divisor: f32) -> impl Iterator<Item = f32> {
    bytes.iter().map(move |&byte| f32::from(byte) / divisor)
}
