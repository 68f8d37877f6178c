//! Where a model comes from: a file, or bytes in memory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_graph::Model;

/// An ONNX model, as a file or in memory. Paths, strings and byte slices convert to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ModelSource<'a> {
    /// A file. Its external data, if any, lies beside it.
    Path(&'a Path),
    /// A serialized model with no external data.
    Bytes(&'a [u8]),
}

macro_rules! sources {
    ($variant:ident: $($source:ty),*) => {$(
        impl<'a> From<&'a $source> for ModelSource<'a> {
            fn from(source: &'a $source) -> Self {
                Self::$variant(source.as_ref())
            }
        }
    )*};
}
sources!(Path: Path, PathBuf, str, String);
sources!(Bytes: [u8], Vec<u8>);

impl<'a> ModelSource<'a> {
    /// Returns the file, unless the model is in memory.
    pub(crate) fn path(self) -> Option<&'a Path> {
        match self {
            Self::Path(path) => Some(path),
            Self::Bytes(_) => None,
        }
    }

    /// Returns the model, and the files that it came from.
    pub(crate) fn read(self) -> Result<(Model, Vec<PathBuf>)> {
        let read = match self {
            Self::Path(path) => qat_onnx::read_with_files(path),
            Self::Bytes(bytes) => qat_onnx::from_bytes(bytes)
                .map(|model| (model, Vec::new()))
                .context(self.describe()),
        };
        read.with_kind(ErrorKind::InvalidModel)
    }

    /// Returns what messages call the model.
    pub(crate) fn describe(self) -> String {
        match self {
            Self::Path(path) => path.display().to_string(),
            Self::Bytes(_) => "the model in memory".into(),
        }
    }
}
