//! Samples of equal shapes, which grow into one `.safetensors` file.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_graph::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::Rows;

/// The most characters that an array's entry in the index gains as its samples grow: three numbers.
const INDEX_GROWTH: usize = 64;

/// The samples so far. Each array has a file, and the largest one's becomes the result. So most bytes
/// are written only once.
pub struct Stack {
    /// The arrays, with the largest first.
    arrays: Vec<Growing>,
    /// The bytes that the first file keeps free for the index.
    index_bytes: usize,
    count: usize,
}

/// One array of a [`Stack`].
struct Growing {
    name: String,
    dtype: DType,
    sample_shape: Vec<usize>,
    sample_bytes: usize,
    path: PathBuf,
    file: File,
}

impl Stack {
    /// Starts in a folder, for batches like this one, which must not be empty.
    pub fn new(folder: &Path, first: &Rows) -> Result<Self> {
        let mut arrays = Vec::new();
        for (index, (name, array)) in first.iter().enumerate() {
            let path = folder.join(format!("array-{index}"));
            arrays.push(Growing {
                name: name.clone(),
                dtype: array.dtype(),
                sample_shape: array.shape()[1..].to_vec(),
                sample_bytes: array.bytes().len() / array.shape()[0],
                file: File::create_new(&path)?,
                path,
            });
        }
        arrays.sort_by_key(|array| std::cmp::Reverse(array.sample_bytes));
        let mut stack = Self {
            arrays,
            index_bytes: 0,
            count: 0,
        };
        let longest = stack.index()?.len() + INDEX_GROWTH * first.len();
        stack.index_bytes = longest.next_multiple_of(8);
        stack.rewind()?;
        Ok(stack)
    }

    /// Whether the samples of a batch have the types and the shapes of the others.
    pub fn takes(&self, rows: &Rows) -> bool {
        self.arrays.iter().all(|own| {
            let array = own.among(rows);
            array.dtype() == own.dtype && array.shape()[1..] == own.sample_shape
        })
    }

    /// Adds a batch that it [takes](Self::takes).
    pub fn push(&mut self, rows: &Rows) -> Result<()> {
        for own in &mut self.arrays {
            let array = own.among(rows);
            own.file.write_all(array.bytes())?;
        }
        self.count += rows[0].1.shape()[0];
        Ok(())
    }

    /// Hands out each sample as a batch of one, and removes the files.
    pub fn take_apart(mut self, mut take: impl FnMut(&Rows) -> Result<()>) -> Result<()> {
        self.rewind()?;
        for _ in 0..self.count {
            let sample = self.arrays.iter_mut().map(Growing::next_sample);
            take(&sample.collect::<Result<_>>()?)?;
        }
        self.arrays.into_iter().try_for_each(Growing::remove)
    }

    /// Joins the files as one at this path.
    pub fn finish(mut self, path: &Path) -> Result<()> {
        let mut index = self.index()?.into_bytes();
        index.resize(self.index_bytes, b' ');
        let mut first = self.arrays.remove(0);
        for mut other in self.arrays {
            other.file.rewind()?;
            io::copy(&mut other.file, &mut first.file)?;
            other.remove()?;
        }
        first.file.rewind()?;
        first.file.write_all(&(index.len() as u64).to_le_bytes())?;
        first.file.write_all(&index)?;
        drop(first.file);
        Ok(fs::rename(first.path, path)?)
    }

    /// Goes to the first sample in each file.
    fn rewind(&mut self) -> io::Result<()> {
        let mut start = (size_of::<u64>() + self.index_bytes) as u64;
        for array in &mut self.arrays {
            array
                .file
                .seek(SeekFrom::Start(std::mem::take(&mut start)))?;
        }
        Ok(())
    }

    /// Returns the JSON that tells where each array lies.
    fn index(&self) -> Result<String> {
        let mut entries = Vec::new();
        let mut start = 0;
        for array in &self.arrays {
            let end = start + self.count * array.sample_bytes;
            let info = TensorInfo {
                dtype: stored_type(array.dtype)
                    .with_context(|| format!("'{}' has the type {}", array.name, array.dtype))?,
                shape: [&[self.count], &array.sample_shape[..]].concat(),
                data_offsets: (start, end),
            };
            entries.push((array.name.clone(), info));
            start = end;
        }
        Ok(serde_json::to_string(&Metadata::new(None, entries)?)?)
    }
}

impl Growing {
    /// Returns its part of a batch.
    fn among<'a>(&self, rows: &'a Rows) -> &'a Tensor {
        let own = rows.iter().find(|(name, _)| *name == self.name);
        &own.expect("all batches have the same names").1
    }

    fn next_sample(&mut self) -> Result<(String, Tensor)> {
        let mut bytes = vec![0; self.sample_bytes];
        self.file.read_exact(&mut bytes)?;
        let shape = [&[1], &self.sample_shape[..]].concat();
        Ok((
            self.name.clone(),
            Tensor::from_bytes(self.dtype, &shape, bytes)?,
        ))
    }

    fn remove(self) -> Result<()> {
        drop(self.file);
        Ok(fs::remove_file(self.path)?)
    }
}

/// Returns the format's name for a type that numpy has too.
fn stored_type(dtype: DType) -> Option<Dtype> {
    use Dtype::{BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let mut all = [BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64].into_iter();
    all.find(|stored| DType::from_safetensors(&stored.to_string()) == Some(dtype))
}

#[cfg(test)]
mod tests {
    use qat_graph::{Extent, ValueInfo};

    use super::super::Spool;
    use super::*;
    use crate::Dataset;

    /// Spools batches of two samples with these lengths, and returns the files and each sample's `x`.
    fn spooled(lengths: &[usize]) -> (usize, Vec<Vec<f32>>) {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("data");
        let extents = ["batch", "length"].map(|name| Extent::Named(name.into()));
        let x = ValueInfo::new("x/é", DType::Float32, extents);
        let labels = ValueInfo::new("labels", DType::Int64, [Extent::Named("batch".into())]);
        let mut spool = Spool::new(&folder, vec![x.clone()]).unwrap();
        for (batch, &length) in lengths.iter().enumerate() {
            let numbers = [2 * batch, 2 * batch + 1];
            let values = numbers.map(|number| vec![number as f32; length]).concat();
            let arrays = vec![
                (
                    "labels".into(),
                    Tensor::vector(&numbers.map(|number| number as i64)),
                ),
                (x.name.clone(), Tensor::from_f32(&[2, length], values)),
            ];
            spool.push(arrays).unwrap();
        }
        let data = Dataset::open(&spool.finish().unwrap()).unwrap();
        let samples = data.select(&[x, labels]).unwrap();
        let sample = |row: usize| {
            let arrays = samples.batch(&[row]).unwrap();
            assert_eq!(*arrays[1].to_i64(), [row as i64]);
            arrays[0].to_f32().to_vec()
        };
        let all = (0..samples.count().unwrap()).map(sample).collect();
        (fs::read_dir(folder).unwrap().count(), all)
    }

    #[test]
    fn equal_shapes_share_one_file_and_others_get_one_each() {
        for (lengths, files) in [(vec![3; 600], 1), (vec![3, 3, 5, 3], 8)] {
            let sample = |row: usize| vec![row as f32; lengths[row / 2]];
            let expected = (0..2 * lengths.len()).map(sample).collect();
            assert_eq!(spooled(&lengths), (files, expected));
        }
    }
}
