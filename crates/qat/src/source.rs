//! Where a model comes from: a file, a folder, or bytes in memory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_graph::Model;
use qat_onnx::Loading;
use qat_passes::encoder_decoder::EncoderDecoder;
use qat_quantize::Input;
use qat_store::{Companions, Folder, ModelFolder};

/// An ONNX model, on disk or in memory. Paths, strings and byte slices convert to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ModelSource<'a> {
    /// A file, with any external data beside it; or a folder as onnxruntime-genai or Optimum
    /// exports it, where an encoder and its decoders count as one model. A job on such a folder writes one too.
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

/// Whether a path that may name a model or artifacts is to be opened as artifacts.
pub fn names_artifacts(path: &Path) -> bool {
    let holds_model = ModelFolder::exists(path) || path.join(Companions::MODEL).is_file();
    path.is_dir() && (Folder::exists(path) || !holds_model)
}

/// Reads the encoder and the decoders of a folder. Also returns the files that hold them.
pub fn read_parts(
    folder: &ModelFolder,
    loading: Loading,
) -> Result<(EncoderDecoder, Vec<PathBuf>)> {
    let mut parts = Vec::new();
    let mut files = Vec::new();
    for path in folder.model_files() {
        let (model, own_files) = ModelSource::from(&path).load(loading)?;
        files.extend(own_files);
        parts.push((path.display().to_string(), model));
    }
    let parts = EncoderDecoder::new(parts.remove(0), parts);
    Ok((parts.with_kind(ErrorKind::InvalidModel)?, files))
}

impl ModelSource<'_> {
    /// Opens the model's folder, if it is one.
    pub(crate) fn folder(self) -> Result<Option<ModelFolder>> {
        match self {
            Self::Path(path) if path.is_dir() => ModelFolder::open(path).map(Some),
            _ => Ok(None),
        }
    }

    /// Describes the model's files to quantizing, given their size.
    pub(crate) fn as_input(self, bytes: u64) -> Input {
        let is_for_genai = matches!(self, Self::Path(path) if ModelFolder::is_for_genai(path));
        Input {
            bytes,
            is_for_genai,
            is_encoder_decoder: self.is_encoder_decoder(),
        }
    }

    /// Whether it is a folder with an encoder and its decoders.
    pub(crate) fn is_encoder_decoder(self) -> bool {
        matches!(self.folder(), Ok(Some(folder)) if folder.is_encoder_decoder())
    }

    /// Returns the ONNX file that holds the whole model, if one does.
    pub(crate) fn file(self) -> Option<PathBuf> {
        self.first_file().filter(|_| !self.is_encoder_decoder())
    }

    /// Returns the ONNX file that holds the model's metadata, unless the model is in memory.
    pub(crate) fn first_file(self) -> Option<PathBuf> {
        self.file_or(ModelFolder::model_file)
    }

    /// Returns the file beside which the model's configuration and its tokenizer would lie.
    pub(crate) fn neighbour(self) -> Option<PathBuf> {
        self.file_or(ModelFolder::neighbour)
    }

    /// Returns the path if that is a file, and otherwise what `in_folder` picks from the folder.
    fn file_or(self, in_folder: fn(&ModelFolder) -> PathBuf) -> Option<PathBuf> {
        let Self::Path(path) = self else { return None };
        let folder = self.folder().ok()?;
        Some(folder.as_ref().map_or_else(|| path.to_owned(), in_folder))
    }

    /// Returns the model, and the files that hold its graph and weights.
    pub(crate) fn read(self) -> Result<(Model, Vec<PathBuf>)> {
        self.load(Loading::AtOnce)
    }

    /// Does what [`read`](Self::read) does, with a choice of when external data is read.
    pub(crate) fn load(self, loading: Loading) -> Result<(Model, Vec<PathBuf>)> {
        if let Some(folder) = self.folder()? {
            if folder.is_encoder_decoder() {
                let (parts, files) = read_parts(&folder, loading)?;
                return Ok((parts.joined().clone(), files));
            }
            let (model, files) = ModelSource::from(&folder.model_file()).load(loading)?;
            folder.check(&model)?;
            return Ok((model, files));
        }
        let read = match self {
            Self::Path(path) => qat_onnx::load(path, loading),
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
