//! A model that comes as a folder, with its configuration and its tokenizer.
//!
//! The one kind so far is onnxruntime-genai's, and only `genai` knows its files. `write` takes any
//! set of small files around a model.

mod genai;
mod write;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_graph::Model;

use crate::atomic::resolved;
use genai::GenaiConfig;
pub use write::Companions;

/// The extensions of files that hold weights or samples, which do not go with a new model.
const BULK_EXTENSIONS: [&str; 16] = [
    "onnx",
    "data",
    "onnx_data",
    "ort",
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "h5",
    "msgpack",
    "npy",
    "npz",
    "jsonl",
    "parquet",
];
/// The largest file that goes with a new model. The largest tokenizers take half as much.
const MAX_COMPANION_BYTES: u64 = 64 << 20;
/// A folder with a tokenizer has one of these.
const TOKENIZER_FILES: [&str; 2] = ["tokenizer.json", "tokenizer.model"];

/// A folder that onnxruntime-genai loads, whose configuration has been read.
pub struct ModelFolder {
    path: PathBuf,
    config: GenaiConfig,
}

impl ModelFolder {
    /// Whether a path is a folder with a configuration, however sound.
    pub fn exists(path: &Path) -> bool {
        path.join(genai::CONFIG).symlink_metadata().is_ok()
    }

    /// Reads a folder's configuration, and makes sure that the model file is there.
    pub fn open(path: &Path) -> Result<Self> {
        if !Self::exists(path) {
            return Err(ErrorKind::InvalidModel.error(format!(
                "cannot read the model {}: it is a folder with no {}; name an .onnx file",
                path.display(),
                genai::CONFIG
            )));
        }
        let config = GenaiConfig::read(path)
            .with_context(|| path.join(genai::CONFIG).display().to_string())
            .with_kind(ErrorKind::InvalidModel)?;
        Ok(Self {
            path: path.to_owned(),
            config,
        })
    }

    /// Returns the path of the ONNX file.
    pub fn model_file(&self) -> PathBuf {
        self.path.join(self.config.filename())
    }

    /// Returns the path of the configuration, beside which the tokenizer's files lie.
    pub fn config_file(&self) -> PathBuf {
        self.path.join(genai::CONFIG)
    }

    /// Refuses a model that is not the one which the configuration describes.
    pub fn check(&self, model: &Model) -> Result<()> {
        self.config
            .check(&model.graph)
            .with_context(|| {
                format!(
                    "{} contradicts {}",
                    self.config_file().display(),
                    self.config.filename()
                )
            })
            .with_kind(ErrorKind::InvalidModel)
    }

    /// Reads the files that go with a new model: the small ones at the top of the folder, apart
    /// from those in `left_out`. `tell` hears of what the new folder will lack.
    pub fn companions(&self, left_out: &[PathBuf], tell: &dyn Fn(&str)) -> Result<Companions> {
        let unlisted = || format!("cannot list {}", self.path.display());
        let left_out: Vec<PathBuf> = left_out.iter().map(|path| resolved(path)).collect();
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path).with_context(unlisted)? {
            let entry = entry.with_context(unlisted)?;
            let path = entry.path();
            // Such a name could not be recorded, and no engine looks for it.
            let Ok(name) = entry.file_name().into_string() else {
                continue;
            };
            let is_bulk = path
                .extension()
                .is_some_and(|own| BULK_EXTENSIONS.iter().any(|bulk| own == *bulk));
            let is_wanted = !name.starts_with('.') && name != genai::CONFIG && !is_bulk;
            if !is_wanted || !path.is_file() || left_out.contains(&resolved(&path)) {
                continue;
            }
            let unreadable = || format!("cannot read {}", path.display());
            if path.metadata().with_context(unreadable)?.len() > MAX_COMPANION_BYTES {
                tell(&format!("{} is too large to be copied", path.display()));
                continue;
            }
            files.push((name, fs::read(&path).with_context(unreadable)?));
        }
        if !files
            .iter()
            .any(|(name, _)| TOKENIZER_FILES.contains(&name.as_str()))
        {
            tell(&format!(
                "{} has no tokenizer.json, so the result cannot read or write text either",
                self.path.display()
            ));
        }
        files.sort();
        let config = self.config.naming(Companions::MODEL)?;
        Ok(Companions::new((genai::CONFIG.into(), config), files))
    }
}
