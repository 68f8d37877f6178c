//! What feeds one input of a graph.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::Array;
use crate::conform::{conform, conform_rows, declared_type};

/// Makes an input's batches from something that is no array of it.
pub trait Maker: Debug + Send + Sync {
    fn count(&self) -> usize;

    /// The rows are some of `whole`, which decide the shape of a sample. `chance` is a seed and an epoch, for training.
    fn batch(&self, rows: &[usize], whole: &[usize], chance: Option<[u64; 2]>) -> Result<Tensor>;

    fn is_loaded(&self) -> bool;

    /// Adds the data to a checksum that is quick to compute.
    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()>;

    /// Adds all that the quick checksum may have left out of these rows.
    fn add_to_digest(&self, _rows: &[usize], _sum: &mut crc32fast::Hasher) -> Result<()> {
        Ok(())
    }
}

/// Where a user finds each sample, if not by its number.
#[derive(Clone, Debug)]
pub enum Places {
    Lines(Arc<[u64]>),
    Files(Arc<[PathBuf]>),
}

/// What feeds one input.
#[derive(Clone, Debug)]
pub struct Column {
    /// Under the name that it has in the data.
    pub input: ValueInfo,
    pub places: Option<Places>,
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
        Ok(Self { input: input.clone(), places: None, source: Source::Array { array, divisor } })
    }

    pub fn made_by(maker: impl Maker + 'static, input: &ValueInfo) -> Self {
        Self { input: input.clone(), places: None, source: Source::Made(Arc::new(maker)) }
    }

    pub fn with_places(self, places: Option<Places>) -> Self {
        Self { places, ..self }
    }

    /// Returns the array that it is cut from, if it is.
    pub fn array(&self) -> Option<&Array> {
        if let Source::Array { array, .. } = &self.source { Some(array) } else { None }
    }

    /// Whether a batch is only a copy of memory.
    pub fn is_loaded(&self) -> bool {
        match &self.source {
            Source::Array { array, .. } => matches!(array, Array::Loaded(_)),
            Source::Made(maker) => maker.is_loaded(),
        }
    }

    /// See [`Maker::add_to_checksum`].
    pub fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        match &self.source {
            Source::Array { array, .. } => array.add_to_checksum(sum),
            Source::Made(maker) => maker.add_to_checksum(sum),
        }
    }

    /// See [`Maker::add_to_digest`].
    pub fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        match &self.source {
            Source::Array { array, .. } => array.add_to_digest(rows, sum),
            Source::Made(maker) => maker.add_to_digest(rows, sum),
        }
    }

    /// `None` for a scalar.
    pub fn length(&self) -> Option<usize> {
        match &self.source {
            Source::Array { array, .. } => array.shape().first().copied(),
            Source::Made(maker) => Some(maker.count()),
        }
    }

    /// Returns these rows of the file, in the memory of an `earlier` batch if it can. See [`Maker::batch`] for the rest.
    pub fn rows(
        &self,
        mut rows: impl ExactSizeIterator<Item = usize> + Clone,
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
        let bytes = batch.bytes_mut().unwrap_or_default();
        let mut levels = vec![0; divisor.map_or(0, |_| array.row_bytes())];
        for (to, row) in bytes.chunks_mut((bytes.len() / rows.len().max(1)).max(1)).zip(rows.clone()) {
            array.copy_rows(row, if divisor.is_some() { &mut levels } else { to })?;
            let floats = divided(&levels, divisor.unwrap_or(1.0));
            to.as_chunks_mut().0.iter_mut().zip(floats).for_each(|(to, x)| *to = x.to_le_bytes());
        }
        conform_rows(&batch, &self.input, |place| rows.nth(place).unwrap_or(place))
    }

    pub fn whole(&self) -> Result<Tensor> {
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
