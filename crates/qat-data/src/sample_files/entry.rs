//! One array of one sample, in its file.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use qat_graph::{DType, Tensor};

use crate::array::Array;
use crate::files::has_extension;
use crate::formats::npy;
#[cfg(feature = "npz")]
use crate::formats::npz;

/// The extensions of files that hold nothing but an array's elements.
pub const RAW: [&str; 2] = ["raw", "bin"];

/// The type and the shape of an array.
pub type Header = (DType, Vec<usize>);

/// An array that is read each time that it is needed.
#[derive(Debug)]
pub struct Entry {
    /// The file that holds it.
    pub path: PathBuf,
    source: Source,
    header: OnceLock<Result<Header, String>>,
}

#[derive(Debug)]
enum Source {
    /// It is all of the file, in the format that its extension shows.
    File,
    /// It has this position in an `.npz` file.
    #[cfg(feature = "npz")]
    Archive(usize),
    /// It is a row of an array that covers all samples.
    Row(Array, usize),
}

impl Entry {
    /// Names an `.npy` file, an ONNX tensor or a file of raw values. Those are read as bytes.
    pub fn file(path: &Path) -> Self {
        Self {
            path: path.into(),
            source: Source::File,
            header: OnceLock::new(),
        }
    }

    /// Names a row of an array that came from this file, or the reason why there is none.
    pub fn row(path: &Path, array: Result<Array>, row: usize) -> Self {
        match array {
            Ok(array) => Self {
                source: Source::Row(array, row),
                ..Self::file(path)
            },
            Err(error) => Self {
                header: Err(format!("{error:#}")).into(),
                ..Self::file(path)
            },
        }
    }

    /// Lists the arrays of an `.npz` file by name.
    #[cfg(feature = "npz")]
    pub fn in_archive(path: &Path) -> Result<Vec<(String, Self)>> {
        let headers = npz::headers(open(path)?).with_context(|| path.display().to_string())?;
        let entry = |(index, name, header): (usize, String, Result<Header>)| {
            let entry = Self {
                path: path.into(),
                source: Source::Archive(index),
                header: header.map_err(|error| format!("{error:#}")).into(),
            };
            (name, entry)
        };
        Ok(headers.into_iter().map(entry).collect())
    }

    /// Stands for the reader that this build lacks.
    #[cfg(not(feature = "npz"))]
    pub fn in_archive(path: &Path) -> Result<Vec<(String, Self)>> {
        anyhow::bail!("reading {} needs the feature 'npz'", path.display())
    }

    /// Whether its file says nothing of its type and shape.
    pub fn is_raw(&self) -> bool {
        matches!(self.source, Source::File) && has_extension(&self.path, &RAW)
    }

    /// Returns its type and shape, which are read once.
    pub fn header(&self) -> Result<&Header> {
        let read = || self.read_header().map_err(|error| format!("{error:#}"));
        let header = self.header.get_or_init(read).as_ref();
        header.map_err(|error| anyhow!("{}: {error}", self.path.display()))
    }

    fn read_header(&self) -> Result<Header> {
        match &self.source {
            Source::Row(array, _) => Ok((array.dtype(), array.shape()[1..].to_vec())),
            _ if self.is_raw() => Ok((DType::UInt8, vec![self.path.metadata()?.len() as usize])),
            _ if has_extension(&self.path, &["npy"]) => npy::header(&mut open(&self.path)?),
            _ => self
                .read()
                .map(|tensor| (tensor.dtype(), tensor.shape().to_vec())),
        }
    }

    /// Reads its elements.
    pub fn load(&self) -> Result<Tensor> {
        self.read().with_context(|| self.path.display().to_string())
    }

    fn read(&self) -> Result<Tensor> {
        let path = &self.path;
        match &self.source {
            #[cfg(feature = "npz")]
            Source::Archive(index) => npz::read_one(open(path)?, *index),
            Source::Row(array, row) => array.row(*row),
            Source::File if self.is_raw() => {
                let bytes = fs::read(path)?;
                Tensor::from_bytes(DType::UInt8, &[bytes.len()], bytes)
            }
            Source::File if has_extension(path, &["npy"]) => {
                npy::read(&mut open(path)?, None)?.load()
            }
            Source::File => {
                // A row of narrow values need not start on a byte.
                let (_, tensor) = qat_onnx::read_tensor(path)?;
                Ok(if tensor.dtype().is_sub_byte() {
                    tensor.cast(tensor.dtype().widened())
                } else {
                    tensor
                })
            }
        }
    }
}

fn open(path: &Path) -> Result<BufReader<File>> {
    Ok(BufReader::new(
        File::open(path).context("cannot open the file")?,
    ))
}
