//! The artifact folder. docs/artifacts.md describes its files.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use qat_graph::{Graph, Model};
use qat_passes::functions::portable_model;
use qat_passes::pipeline::{Artifacts, Description};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::atomic::remove_leftovers;
use crate::{Checkpoint, Header, Lock, Staging, ensure_distinct, parse_versioned, with_version};

const MANIFEST: &str = "qat_manifest.json";
const CHECKPOINT: &str = "checkpoint.safetensors";
const TRAINED: &str = "trained.safetensors";
const TOKENIZER: &str = "qat_tokenizer.json";
const SOURCE: &str = "source_model.onnx";
const SOURCE_DATA: &str = "source_model.onnx.data";

#[derive(Clone, Copy)]
pub enum GraphFile {
    Training,
    Eval,
    Optimizer,
}

impl GraphFile {
    const fn name(self) -> &'static str {
        match self {
            Self::Training => "training_model.onnx",
            Self::Eval => "eval_model.onnx",
            Self::Optimizer => "optimizer_model.onnx",
        }
    }
}

/// What `qat-gen` writes, in the order in which it is hashed. The last is there only for a source with external data.
const GENERATED: [&str; 7] = [
    MANIFEST,
    GraphFile::Training.name(),
    GraphFile::Eval.name(),
    GraphFile::Optimizer.name(),
    CHECKPOINT,
    SOURCE,
    SOURCE_DATA,
];

#[derive(Clone, Serialize, Deserialize)]
struct Manifest {
    source_has_external_data: bool,
    #[serde(flatten)]
    description: Description,
}

#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    manifest: Manifest,
    /// The files by their names, if they are not on disk.
    in_memory: Option<Arc<HashMap<String, Vec<u8>>>>,
}

impl Folder {
    /// Writes the generated files, all or none, and touches no others.
    pub fn create(path: &Path, source: &Model, artifacts: &Artifacts, header: Header) -> Result<Self> {
        ensure!(!path.is_file(), "cannot write the artifacts to {}: it is a file; name a folder", path.display());
        fs::create_dir_all(path).with_context(|| format!("cannot create the folder {}", path.display()))?;
        let _lock = Self::lock(path)?;
        let (mut staging, mut beside) = (Staging::default(), Staging::default());
        let checkpoint = Checkpoint { tensors: artifacts.checkpoint.clone(), header };
        // Much of the time goes to waiting for the disk, so the largest file has a thread of its own.
        let source_has_external_data = std::thread::scope(|scope| {
            let saving = scope.spawn(|| beside.add(&path.join(CHECKPOINT), |file| checkpoint.write(file)));
            for (file, graph) in [
                (GraphFile::Training, &artifacts.training),
                (GraphFile::Eval, &artifacts.eval),
                (GraphFile::Optimizer, &artifacts.optimizer),
            ] {
                staging.add_model(&path.join(file.name()), &portable_model(graph)?)?;
            }
            let has_data = staging.add_model(&path.join(SOURCE), source)?;
            saving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|()| has_data)
        })?;
        staging.join(beside);
        let manifest = Manifest { source_has_external_data, description: artifacts.description.clone() };
        staging.add(&path.join(MANIFEST), |file| Ok(serde_json::to_writer_pretty(file, &with_version(&manifest))?))?;
        staging.commit()?;
        Ok(Self { path: path.to_owned(), manifest, in_memory: None })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let (file, shown) = (path.join(MANIFEST), path.display());
        ensure!(path.exists(), "the artifact folder {shown} does not exist; make it with qat-gen");
        ensure!(path.is_dir(), "{shown} is a file, not an artifact folder; make one with `qat-gen MODEL --out DIR`");
        ensure!(file.exists(), "{shown} is not an artifact folder, as it has no {MANIFEST}; make one with qat-gen");
        let manifest = fs::read(&file).map_err(Into::into).and_then(|json| parse_versioned(&json));
        Ok(Self {
            path: path.to_owned(),
            manifest: manifest.with_context(|| format!("cannot read {}", file.display()))?,
            in_memory: None,
        })
    }

    /// Each file comes with its name in the folder. Others than the generated ones are ignored.
    pub fn from_bytes(files: &[(&str, &[u8])]) -> Result<Self> {
        let own = files.iter().filter(|(name, _)| GENERATED.contains(name));
        Self::in_memory(own.map(|(name, bytes)| ((*name).to_owned(), bytes.to_vec())).collect())
    }

    /// A copy in memory of a folder on another machine. `fetch` gets the path of each file that it may have.
    pub fn copied(path: &Path, mut fetch: impl FnMut(&Path) -> Result<Option<Vec<u8>>>) -> Result<Option<Self>> {
        let mut files = HashMap::new();
        for name in GENERATED {
            files.extend(fetch(&path.join(name))?.map(|bytes| (name.to_owned(), bytes)));
        }
        (!files.is_empty()).then(|| Ok(Self { path: path.into(), ..Self::in_memory(files)? })).transpose()
    }

    fn in_memory(files: HashMap<String, Vec<u8>>) -> Result<Self> {
        if let Some(name) = GENERATED.iter().find(|&&name| name != SOURCE_DATA && !files.contains_key(name)) {
            anyhow::bail!("the artifacts in memory lack {name}; give every file that qat-gen wrote");
        }
        let manifest = parse_versioned(&files[MANIFEST]).with_context(|| format!("cannot read {MANIFEST}"))?;
        Ok(Self { path: "memory".into(), manifest, in_memory: Some(Arc::new(files)) })
    }

    /// Keeps other writers out of the folder, and clears up after any that were killed.
    pub fn lock(path: &Path) -> Result<Lock> {
        let lock = Lock::on(path)?;
        GENERATED.iter().chain(&[TRAINED, TOKENIZER]).for_each(|name| remove_leftovers(&path.join(name)));
        Ok(lock)
    }

    /// Deletes the artifacts and the trained checkpoint, and the folder if it holds nothing else.
    pub fn remove(path: &Path) {
        GENERATED
            .iter()
            .chain(&[TRAINED, TOKENIZER, crate::lock::FILE])
            .for_each(|name| _ = fs::remove_file(path.join(name)));
        _ = fs::remove_dir(path);
    }

    /// Refuses a path that is one of the files of the artifact folder at `folder`.
    pub fn ensure_not_own_file(folder: &Path, other: &Path) -> Result<()> {
        GENERATED.iter().chain(&[TRAINED, TOKENIZER]).try_for_each(|name| ensure_distinct(&folder.join(name), other))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn description(&self) -> &Description {
        &self.manifest.description
    }

    pub fn graph(&self, file: GraphFile) -> Result<Graph> {
        Ok(self.model(file.name())?.graph)
    }

    pub fn source(&self) -> Result<Model> {
        self.model(SOURCE)
    }

    fn model(&self, name: &str) -> Result<Model> {
        match &self.in_memory {
            Some(files) => qat_onnx::from_bytes(&files[name]).context(name.to_owned()),
            None => qat_onnx::read(&self.path.join(name)),
        }
        .with_context(|| self.damaged())
    }

    /// What to say of files that are unreadable, or that do not fit each other.
    pub fn damaged(&self) -> String {
        format!("the artifacts in {} are damaged or mixed with others; run qat-gen again", self.path.display())
    }

    /// Refuses to save a state that has met its artifacts over one of their files, which would change their hash.
    pub fn ensure_not_generated(path: &Path) -> Result<()> {
        let is_generated = GENERATED.iter().any(|name| path.ends_with(name)) && path.with_file_name(MANIFEST).exists();
        ensure!(!is_generated, "cannot write {}: it is one of the artifacts; save as {TRAINED}", path.display());
        Ok(())
    }

    pub fn initial_checkpoint(&self) -> PathBuf {
        self.path.join(CHECKPOINT)
    }

    pub fn load_initial(&self) -> Result<Checkpoint> {
        match &self.in_memory {
            Some(files) => Checkpoint::from_bytes(&files[CHECKPOINT]),
            None => Checkpoint::load(&self.initial_checkpoint()),
        }
    }

    pub fn trained_checkpoint(&self) -> PathBuf {
        Self::trained_checkpoint_in(&self.path)
    }

    pub fn trained_checkpoint_in(folder: &Path) -> PathBuf {
        folder.join(TRAINED)
    }

    /// Where the tokenizer of the training data is kept.
    pub fn tokenizer(&self) -> PathBuf {
        self.path.join(TOKENIZER)
    }

    /// The trained checkpoint if there is one, and else the initial one.
    pub fn latest_checkpoint(&self) -> PathBuf {
        Some(self.trained_checkpoint()).filter(|path| path.exists()).unwrap_or_else(|| self.initial_checkpoint())
    }

    /// SHA-256 over the generated files, each behind its length.
    pub fn hash(&self) -> Result<String> {
        let (mut hasher, mut block) = (Sha256::new(), vec![0; 1 << 18]);
        for name in GENERATED.iter().filter(|&&name| name != SOURCE_DATA || self.manifest.source_has_external_data) {
            let path = self.path.join(name);
            let mut feed = || {
                if let Some(files) = &self.in_memory {
                    let bytes = files.get(*name).ok_or(std::io::ErrorKind::NotFound)?;
                    hasher.update((bytes.len() as u64).to_le_bytes());
                    hasher.update(bytes);
                    return Ok(());
                }
                let mut file = File::open(&path)?;
                hasher.update(file.metadata()?.len().to_le_bytes());
                while let length @ 1.. = file.read(&mut block)? {
                    hasher.update(&block[..length]);
                }
                std::io::Result::Ok(())
            };
            feed().with_context(|| format!("cannot read {}; run qat-gen again", path.display()))?;
        }
        Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Refuses a state that was trained with other artifacts. Returns the hash of these.
    pub fn check_owns(&self, header: &Header) -> Result<String> {
        let hash = self.hash()?;
        ensure!(
            header.artifacts.as_ref().is_none_or(|recorded| *recorded == hash),
            "the trained checkpoint belongs to other artifacts than those in {}; generate those again, or replace \
             {TRAINED} with `qat train --overwrite`",
            self.path.display()
        );
        Ok(hash)
    }
}
