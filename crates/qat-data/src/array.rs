//! An array of a data file: in memory, or left on disk if it is large.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use qat_graph::{DType, Tensor, element_count};

use crate::formats::payload::{DAMAGED, read_tensor};

#[derive(Clone, Debug)]
pub enum Array {
    Loaded(Tensor),
    OnDisk(Layout, Region),
}

/// Row-major elements of at least a byte each.
#[derive(Clone, Debug)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub big_endian: bool,
}

/// Some bytes of an open file. Mapping them instead would count against a memory cap, and crash if the file shrank.
#[derive(Clone, Debug)]
pub struct Region {
    file: Arc<Mutex<File>>,
    start: u64,
    length: u64,
    /// An array of more bytes than this stays here.
    most_loaded: u64,
}

impl Region {
    /// `None` for a pipe.
    pub fn whole(file: File, most_loaded: u64) -> Option<Self> {
        let length = file.metadata().ok().filter(|found| found.is_file())?.len();
        Some(Self { file: Arc::new(Mutex::new(file)), start: 0, length, most_loaded })
    }

    pub fn part(self, offset: u64, length: u64) -> Option<Self> {
        (offset.checked_add(length)? <= self.length).then(|| Self { start: self.start + offset, length, ..self })
    }

    pub fn after(self, offset: u64) -> Self {
        Self { start: self.start + offset, length: self.length.saturating_sub(offset), ..self }
    }

    pub fn reading<T>(&self, offset: u64, read: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.start + offset))?;
        read(&mut file)
    }
}

impl Array {
    /// The elements come next in `reader`, and also fill `region`.
    pub fn read(reader: &mut impl Read, layout: Layout, region: Option<Region>) -> Result<Self> {
        let Layout { dtype, shape, big_endian } = &layout;
        let bytes = (element_count(shape).context(DAMAGED)? * dtype.bits() / 8) as u64;
        let Some(region) = region.filter(|region| bytes > region.most_loaded && !shape.is_empty()) else {
            return Ok(Self::Loaded(read_tensor(reader, *dtype, shape, *big_endian)?));
        };
        let fault = if region.length < bytes { "the data ends sooner" } else { "more data follows" };
        ensure!(
            region.length == bytes,
            "the header promises {dtype} of shape {shape:?} ({bytes} bytes), but {fault}; {DAMAGED}"
        );
        Ok(Self::OnDisk(layout, region))
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Loaded(tensor) => tensor.dtype(),
            Self::OnDisk(layout, _) => layout.dtype,
        }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Loaded(tensor) => tensor.shape(),
            Self::OnDisk(layout, _) => &layout.shape,
        }
    }

    /// The number of elements must stay.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        match self {
            Self::Loaded(tensor) => Self::Loaded(tensor.reshaped(shape)),
            Self::OnDisk(layout, region) => {
                Self::OnDisk(Layout { shape: shape.into(), ..layout.clone() }, region.clone())
            }
        }
    }

    pub fn load(&self) -> Result<Tensor> {
        match self {
            Self::Loaded(tensor) => Ok(tensor.clone()),
            Self::OnDisk(Layout { dtype, shape, big_endian }, region) => {
                region.reading(0, |file| read_tensor(&mut file.take(region.length), *dtype, shape, *big_endian))
            }
        }
    }

    /// The bytes of one entry of the first axis, which must be there.
    pub fn row_bytes(&self) -> usize {
        self.shape()[1..].iter().product::<usize>() * self.dtype().bits() / 8
    }

    /// Fills `to` with the little-endian bytes of the rows from `first` on. It must hold a whole number of rows.
    pub fn copy_rows(&self, first: usize, to: &mut [u8]) -> Result<()> {
        let start = first * self.row_bytes();
        match self {
            Self::Loaded(tensor) => to.copy_from_slice(&tensor.bytes()[start..][..to.len()]),
            Self::OnDisk(layout, region) => {
                let read = region.reading(start as u64, |file| Ok(file.read_exact(to)?));
                read.with_context(|| format!("cannot read sample {first}; the file must stay as it is during a run"))?;
                if layout.big_endian {
                    to.chunks_exact_mut(layout.dtype.bits() / 8).for_each(<[u8]>::reverse);
                }
            }
        }
        Ok(())
    }

    /// Adds the array to a quick checksum. Of an array on disk it reads only some rows, spread evenly.
    pub fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        const MOST_BYTES: usize = 64 << 20;
        sum.update(format!("{} {:?}", self.dtype(), self.shape()).as_bytes());
        if let Self::Loaded(tensor) = self {
            sum.update(tensor.bytes());
            return Ok(());
        }
        let count = self.shape()[0];
        let mut bytes = vec![0; self.row_bytes()];
        let rows = (MOST_BYTES / bytes.len().max(1)).clamp(1, 1 << 16);
        (0..count)
            .step_by(count.div_ceil(rows).max(1))
            .try_for_each(|row| self.copy_rows(row, &mut bytes).map(|()| sum.update(&bytes)))
    }

    /// Adds what [`Array::add_to_checksum`] may have left out of these rows. Neighbouring rows are read together.
    pub fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        const BYTES_AT_ONCE: usize = 1 << 20;
        if matches!(self, Self::Loaded(_)) {
            return Ok(());
        }
        let rows_at_once = (BYTES_AT_ONCE / self.row_bytes().max(1)).max(1);
        let mut bytes = Vec::new();
        for run in rows.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(rows_at_once)) {
            bytes.resize(run.len() * self.row_bytes(), 0);
            self.copy_rows(run[0], &mut bytes)?;
            sum.update(&bytes);
        }
        Ok(())
    }

    /// Returns at most `most` rows, spread evenly, as one tensor. The array must have a first axis.
    pub fn spread_rows(&self, most: usize) -> Result<Tensor> {
        let count = self.shape()[0];
        let rows = (0..count).step_by(count.div_ceil(most).max(1));
        let shape = [&[rows.len()], &self.shape()[1..]].concat();
        let mut bytes = vec![0; rows.len() * self.row_bytes()];
        for (to, row) in bytes.chunks_mut(self.row_bytes().max(1)).zip(rows) {
            self.copy_rows(row, to)?;
        }
        Tensor::from_bytes(self.dtype(), &shape, bytes)
    }
}

/// Whether an array has several unsigned bytes for each sample.
pub fn may_hold_pixels(dtype: DType, shape: &[usize]) -> bool {
    dtype == DType::UInt8 && shape.iter().skip(1).any(|&size| size > 1)
}

type Loader = Box<dyn FnOnce() -> Result<Array, String> + Send>;

/// An array with its name. It is read when it is first asked for, so an unused one costs nothing and is no error.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    /// Whether it has several unsigned bytes for each sample, by its header.
    pub may_hold_pixels: bool,
    array: Arc<LazyLock<Result<Array, String>, Loader>>,
}

impl Named {
    /// Names an array that has been read, or the reason why it could not be.
    pub fn new(name: &str, array: Result<Array>) -> Self {
        let pixels = array.as_ref().is_ok_and(|array| may_hold_pixels(array.dtype(), array.shape()));
        Self::lazy(name, pixels, || array)
    }

    /// Names the array that `load` will read.
    pub fn lazy(name: &str, may_hold_pixels: bool, load: impl FnOnce() -> Result<Array> + Send + 'static) -> Self {
        let loader: Loader = Box::new(|| load().map_err(|error| format!("{error:#}")));
        Self { name: name.into(), may_hold_pixels, array: Arc::new(LazyLock::new(loader)) }
    }

    pub fn array(&self) -> Result<&Array> {
        LazyLock::force(&self.array).as_ref().map_err(|reason| anyhow!("{reason}"))
    }
}

impl fmt::Debug for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Named({:?})", self.name)
    }
}
