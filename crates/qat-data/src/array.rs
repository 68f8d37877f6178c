//! An array of a data file: in memory, or left on disk if it is large.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Tensor, element_count};

use crate::payload::{DAMAGED, read_tensor};

/// The shape and the elements of an array.
#[derive(Clone, Debug)]
pub enum Array {
    /// The elements are in memory.
    Loaded(Tensor),
    /// The elements fill a region of a file, and are read as they are needed.
    OnDisk(ArrayLayout, FileRegion),
    /// Each row has a file of its own, and is read as it is needed.
    InFiles(ArrayLayout, Arc<dyn RowFiles>),
}

/// The files of an array's rows.
pub trait RowFiles: fmt::Debug + Send + Sync {
    /// Reads a row. Only its bytes count, and not its type or shape.
    fn row(&self, row: usize) -> Result<Tensor>;
}

/// How an array lies in a file: row-major, with elements of at least a byte each.
#[derive(Clone, Debug)]
pub struct ArrayLayout {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// Whether an element's most significant byte comes first.
    pub big_endian: bool,
}

/// Some bytes of an open file. Mapping them instead would count against a memory cap, and crash if
/// the file shrank.
#[derive(Clone, Debug)]
pub struct FileRegion {
    file: Arc<Mutex<File>>,
    start: u64,
    length: u64,
    /// An array of more bytes than this stays here.
    max_loaded_bytes: u64,
}

impl FileRegion {
    /// Returns all of a file, or `None` for a pipe.
    pub fn whole(file: File, max_loaded_bytes: u64) -> Option<Self> {
        let length = file.metadata().ok().filter(|found| found.is_file())?.len();
        Some(Self {
            file: Arc::new(Mutex::new(file)),
            start: 0,
            length,
            max_loaded_bytes,
        })
    }

    /// Returns `length` bytes from `offset` on, if they lie within the region.
    pub fn part(self, offset: u64, length: u64) -> Option<Self> {
        (offset.checked_add(length)? <= self.length).then(|| Self {
            start: self.start + offset,
            length,
            ..self
        })
    }

    /// Returns the bytes from `offset` on.
    pub fn after(self, offset: u64) -> Self {
        Self {
            start: self.start + offset,
            length: self.length.saturating_sub(offset),
            ..self
        }
    }

    /// Gives `read` the file, at `offset` into the region. No other thread moves it meanwhile.
    pub fn reading<T>(&self, offset: u64, read: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.start + offset))?;
        read(&mut file)
    }
}

impl Array {
    /// Reads an array whose elements come next in `reader`. A large one is left on disk instead, if
    /// the same elements fill `region`.
    pub fn read(
        reader: &mut impl Read,
        layout: ArrayLayout,
        region: Option<FileRegion>,
    ) -> Result<Self> {
        let ArrayLayout {
            dtype,
            shape,
            big_endian,
        } = &layout;
        let bytes = (element_count(shape).context(DAMAGED)? * dtype.bits() / 8) as u64;
        let Some(region) =
            region.filter(|region| bytes > region.max_loaded_bytes && !shape.is_empty())
        else {
            return Ok(Self::Loaded(read_tensor(
                reader,
                *dtype,
                shape,
                *big_endian,
            )?));
        };
        let fault = if region.length < bytes {
            "the data ends sooner"
        } else {
            "more data follows"
        };
        ensure!(
            region.length == bytes,
            "the header promises {dtype} of shape {shape:?} ({bytes} bytes), but {fault}; \
             {DAMAGED}"
        );
        Ok(Self::OnDisk(layout, region))
    }

    /// Returns the type of the elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Loaded(tensor) => tensor.dtype(),
            Self::OnDisk(layout, _) | Self::InFiles(layout, _) => layout.dtype,
        }
    }

    /// Returns the size of each axis.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Loaded(tensor) => tensor.shape(),
            Self::OnDisk(layout, _) | Self::InFiles(layout, _) => &layout.shape,
        }
    }

    /// Returns the array in another shape, which must have as many elements. Rows in files of their
    /// own must stay rows.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        let mut array = self.clone();
        match &mut array {
            Self::Loaded(tensor) => *tensor = tensor.reshaped(shape),
            Self::OnDisk(layout, _) | Self::InFiles(layout, _) => layout.shape = shape.into(),
        }
        array
    }

    /// Returns the whole array in memory.
    pub fn load(&self) -> Result<Tensor> {
        match self {
            Self::Loaded(tensor) => Ok(tensor.clone()),
            Self::OnDisk(
                ArrayLayout {
                    dtype,
                    shape,
                    big_endian,
                },
                region,
            ) => region.reading(0, |file| {
                read_tensor(&mut file.take(region.length), *dtype, shape, *big_endian)
            }),
            Self::InFiles(..) => self.spread_rows(usize::MAX),
        }
    }

    /// Returns the bytes of one entry of the first axis, which must be there.
    pub fn row_bytes(&self) -> usize {
        self.shape()[1..].iter().product::<usize>() * self.dtype().bits() / 8
    }

    /// Returns one entry of the first axis.
    pub fn row(&self, row: usize) -> Result<Tensor> {
        let mut bytes = vec![0; self.row_bytes()];
        self.copy_rows(row, &mut bytes)?;
        Tensor::from_bytes(self.dtype(), &self.shape()[1..], bytes)
    }

    /// Fills `to` with the little-endian bytes of the rows from `first` on. It must hold a whole
    /// number of rows.
    pub fn copy_rows(&self, first: usize, to: &mut [u8]) -> Result<()> {
        let start = first * self.row_bytes();
        match self {
            Self::Loaded(tensor) => to.copy_from_slice(&tensor.bytes()[start..][..to.len()]),
            Self::OnDisk(layout, region) => {
                let read = region.reading(start as u64, |file| Ok(file.read_exact(to)?));
                read.with_context(|| {
                    format!("cannot read sample {first}; the file must stay as it is during a run")
                })?;
                if layout.big_endian {
                    to.chunks_exact_mut(layout.dtype.bits() / 8)
                        .for_each(<[u8]>::reverse);
                }
            }
            Self::InFiles(_, files) => {
                for (to, row) in to.chunks_mut(self.row_bytes().max(1)).zip(first..) {
                    let found = files.row(row)?;
                    ensure!(
                        found.bytes().len() == to.len(),
                        "the file of sample {row} has changed; it must stay as it is during a run"
                    );
                    to.copy_from_slice(found.bytes());
                }
            }
        }
        Ok(())
    }

    /// Adds the array to a quick checksum. Of an array on disk it reads only some rows, spread
    /// evenly.
    pub fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        const MAX_BYTES: usize = 64 << 20;
        sum.update(format!("{} {:?}", self.dtype(), self.shape()).as_bytes());
        if let Self::Loaded(tensor) = self {
            sum.update(tensor.bytes());
            return Ok(());
        }
        let count = self.shape()[0];
        let mut bytes = vec![0; self.row_bytes()];
        let rows = (MAX_BYTES / bytes.len().max(1)).clamp(1, 1 << 16);
        for row in (0..count).step_by(count.div_ceil(rows).max(1)) {
            self.copy_rows(row, &mut bytes)?;
            sum.update(&bytes);
        }
        Ok(())
    }

    /// Adds what [`Array::add_to_checksum`] may have left out of these rows. Neighbouring rows are
    /// read together.
    pub fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        const BYTES_AT_ONCE: usize = 1 << 20;
        if matches!(self, Self::Loaded(_)) {
            return Ok(());
        }
        let rows_at_once = (BYTES_AT_ONCE / self.row_bytes().max(1)).max(1);
        let mut bytes = Vec::new();
        for run in rows
            .chunk_by(|a, b| a + 1 == *b)
            .flat_map(|run| run.chunks(rows_at_once))
        {
            bytes.resize(run.len() * self.row_bytes(), 0);
            self.copy_rows(run[0], &mut bytes)?;
            sum.update(&bytes);
        }
        Ok(())
    }

    /// Returns at most `max_rows` rows, spread evenly, as one tensor. The array must have a first
    /// axis.
    pub fn spread_rows(&self, max_rows: usize) -> Result<Tensor> {
        let count = self.shape()[0];
        let rows = (0..count).step_by(count.div_ceil(max_rows).max(1));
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

/// An error with its causes that can be returned more than once.
#[derive(Clone, Debug)]
struct SharedError(Arc<anyhow::Error>);

impl fmt::Display for SharedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

impl std::error::Error for SharedError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

type Loader = Box<dyn FnOnce() -> Result<Array, SharedError> + Send>;

/// An array with its name. It is read when it is first asked for, so an unused one costs nothing
/// and is no error.
#[derive(Clone)]
pub struct NamedArray {
    /// The name that the data gives it.
    pub name: String,
    /// Whether it has several unsigned bytes for each sample, by its header.
    pub may_hold_pixels: bool,
    array: Arc<LazyLock<Result<Array, SharedError>, Loader>>,
}

impl NamedArray {
    /// Names an array that has been read, or the reason why it could not be.
    pub fn new(name: &str, array: Result<Array>) -> Self {
        let pixels = array
            .as_ref()
            .is_ok_and(|array| may_hold_pixels(array.dtype(), array.shape()));
        Self::lazy(name, pixels, || array)
    }

    /// Names the array that `load` will read.
    pub fn lazy(
        name: &str,
        may_hold_pixels: bool,
        load: impl FnOnce() -> Result<Array> + Send + 'static,
    ) -> Self {
        let loader: Loader = Box::new(|| load().map_err(|error| SharedError(Arc::new(error))));
        Self {
            name: name.into(),
            may_hold_pixels,
            array: Arc::new(LazyLock::new(loader)),
        }
    }

    /// Returns the array, and reads it if this is the first call.
    pub fn array(&self) -> Result<&Array> {
        LazyLock::force(&self.array)
            .as_ref()
            .map_err(|error| error.clone().into())
    }
}

impl fmt::Debug for NamedArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Named({:?})", self.name)
    }
}
