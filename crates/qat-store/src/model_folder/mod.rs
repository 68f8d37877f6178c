//! A model that comes as a folder, with its configuration and its tokenizer.
//!
//! Only `genai` knows the files of onnxruntime-genai's folders, and `optimum` those of Optimum's.
//! `write` takes any set of small files around some models.

mod genai;
mod optimum;
mod write;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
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

/// A folder with a model, whose layout has been read.
pub struct ModelFolder {
    path: PathBuf,
    layout: Layout,
}

enum Layout {
    Genai(GenaiConfig),
    /// The names of the only model, or of an encoder and its decoders.
    Optimum(Vec<&'static str>),
}

impl ModelFolder {
    /// Whether a path is a folder of either kind, however sound.
    pub fn exists(path: &Path) -> bool {
        Self::is_for_genai(path) || optimum::is_in(path)
    }

    /// Whether a path is a folder with onnxruntime-genai's configuration, however sound.
    pub fn is_for_genai(path: &Path) -> bool {
        path.join(genai::CONFIG).symlink_metadata().is_ok()
    }

    /// Reads a folder's layout, and makes sure that its model files are there.
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read the model {}", path.display());
        let layout = if Self::is_for_genai(path) {
            let config = GenaiConfig::read(path);
            config
                .map(Layout::Genai)
                .with_context(|| path.join(genai::CONFIG).display().to_string())
        } else if optimum::is_in(path) {
            optimum::model_names(path)
                .map(Layout::Optimum)
                .with_context(unreadable)
        } else {
            Err(anyhow!(
                "{}: it is a folder with no {}, no encoder_model.onnx, and no model.onnx beside a {}; \
                 name an .onnx file",
                unreadable(),
                genai::CONFIG,
                optimum::CONFIG
            ))
        };
        Ok(Self {
            path: path.to_owned(),
            layout: layout.with_kind(ErrorKind::InvalidModel)?,
        })
    }

    /// Returns the path of the only ONNX file, or those of an encoder and then its decoders.
    pub fn model_files(&self) -> Vec<PathBuf> {
        match &self.layout {
            Layout::Genai(config) => vec![self.path.join(config.filename())],
            Layout::Optimum(names) => names.iter().map(|name| self.path.join(name)).collect(),
        }
    }

    /// Returns the first of those paths. Its metadata says how the model's data is read.
    pub fn model_file(&self) -> PathBuf {
        self.model_files().remove(0)
    }

    /// Whether it is one of Optimum's.
    pub fn is_from_optimum(&self) -> bool {
        matches!(self.layout, Layout::Optimum(_))
    }

    /// Whether it holds an encoder and its decoders.
    pub fn is_encoder_decoder(&self) -> bool {
        self.model_files().len() > 1
    }

    /// Returns the path of a file beside which the configuration and the tokenizer lie.
    pub fn neighbour(&self) -> PathBuf {
        match self.layout {
            Layout::Genai(_) => self.path.join(genai::CONFIG),
            Layout::Optimum(_) => self.model_file(),
        }
    }

    /// Refuses a model that is not the one which the configuration describes.
    pub fn check(&self, model: &Model) -> Result<()> {
        let Layout::Genai(config) = &self.layout else {
            return Ok(());
        };
        let contradiction = || {
            format!(
                "{} contradicts {}",
                self.neighbour().display(),
                config.filename()
            )
        };
        let checked = config.check(&model.graph).with_context(contradiction);
        checked.with_kind(ErrorKind::InvalidModel)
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
            if self.is_from_optimum()
                && name.ends_with(".onnx")
                && !self.model_files().contains(&path)
            {
                tell(&format!("{} is left out of the result", path.display()));
            }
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
        files.sort();
        let config = match &self.layout {
            Layout::Genai(config) => config,
            Layout::Optimum(names) => {
                files.sort_by_key(|(name, _)| name == optimum::CONFIG);
                return Ok(Companions::new(names, files));
            }
        };
        if !files
            .iter()
            .any(|(name, _)| TOKENIZER_FILES.contains(&name.as_str()))
        {
            tell(&format!(
                "{} has no tokenizer.json, so the result cannot read or write text either",
                self.path.display()
            ));
        }
        files.push((genai::CONFIG.into(), config.naming(Companions::MODEL)?));
        Ok(Companions::new(&[Companions::MODEL], files))
    }
}
