//! The artifact folder. docs/artifacts.md describes its files.

use std::collections::HashMap;
use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use qat_graph::{Graph, Model};
use qat_passes::functions::portable_model;
use qat_passes::pipeline::{Artifacts, Description};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::atomic::remove_leftovers;
use crate::{Checkpoint, Header, Lock, Staging, ensure_distinct, ensure_not_newer, parse_versioned, with_version};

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
    /// When the manifest on disk was written, as it was found on opening.
    generated_at: Option<SystemTime>,
}

fn generated_at(folder: &Path) -> Option<SystemTime> {
    fs::metadata(folder.join(MANIFEST)).and_then(|found| found.modified()).ok()
}

/// The names of all files that we write in a folder. The manifest comes first.
fn own_names() -> impl DoubleEndedIterator<Item = &'static str> {
    GENERATED.into_iter().chain([TRAINED, TOKENIZER])
}

/// The refusal to replace artifacts without which a checkpoint beside them could not be exported.
#[derive(Debug)]
pub struct OtherTraining(PathBuf);

impl fmt::Display for OtherTraining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} was trained with artifacts from another model, other flags or another release, and needs those to be \
             exported; use another folder, or give it up with --overwrite",
            self.0.display()
        )
    }
}

impl std::error::Error for OtherTraining {}

impl Folder {
    /// Writes the generated files, all or none, and touches no others.
    ///
    /// A checkpoint that belongs to other artifacts is an [`OtherTraining`] error, unless `overwrite` gives it up.
    pub fn create(lock: &Lock, source: &Model, artifacts: &Artifacts, header: Header, overwrite: bool) -> Result<Self> {
        let path = lock.folder();
        Self::ensure_replaceable(lock)?;
        let mut graphs = Staging::default();
        let mut weights = Staging::default();
        let checkpoint = Checkpoint { tensors: artifacts.checkpoint.clone(), header };
        // Much of the time goes to waiting for the disk, so the largest file has a thread of its own.
        let source_has_external_data = std::thread::scope(|scope| {
            let save = || weights.add(&path.join(CHECKPOINT), |file| checkpoint.write(file));
            let saving = std::thread::Builder::new().spawn_scoped(scope, save).context("cannot start a thread")?;
            for (file, graph) in [
                (GraphFile::Training, &artifacts.training),
                (GraphFile::Eval, &artifacts.eval),
                (GraphFile::Optimizer, &artifacts.optimizer),
            ] {
                graphs.add_model(&path.join(file.name()), &portable_model(graph)?)?;
            }
            let has_data = graphs.add_model(&path.join(SOURCE), source)?;
            saving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|()| has_data)
        })?;

        // The manifest goes first, as it marks the other files as ours if a kill leaves only some of them.
        let manifest = Manifest { source_has_external_data, description: artifacts.description.clone() };
        let mut staging = Staging::default();
        staging.add(&path.join(MANIFEST), |file| Ok(serde_json::to_writer_pretty(file, &with_version(&manifest))?))?;
        staging.join(graphs);
        staging.join(weights);

        let folder = Self { path: path.to_owned(), manifest, in_memory: None, generated_at: None };
        let orphans = folder.orphans(&staging)?;
        if let Some(orphan) = orphans.first().filter(|_| !overwrite) {
            return Err(OtherTraining(orphan.clone()).into());
        }
        staging.commit()?;
        let trained = folder.trained_checkpoint();
        if orphans.contains(&trained) {
            fs::remove_file(&trained).with_context(|| format!("cannot remove {}", trained.display()))?;
        }
        Ok(Self { generated_at: generated_at(path), ..folder })
    }

    /// The checkpoints in the folder that would not belong to these staged artifacts.
    fn orphans(&self, staging: &Staging) -> Result<Vec<PathBuf>> {
        let files = fs::read_dir(&self.path)?.flatten().map(|entry| self.path.join(entry.file_name()));
        let mut trained: Vec<(PathBuf, String)> = files
            .filter(|file| file.extension().is_some_and(|extension| extension == "safetensors") && file.is_file())
            .filter_map(|file| Checkpoint::load_header(&file).ok()?.artifacts.map(|hash| (file, hash)))
            .collect();
        if !trained.is_empty() {
            let hash = self.hash_of(|file| staging.staged(&file).map_or(file.clone(), Into::into))?;
            trained.retain(|(_, own)| *own != hash);
            trained.sort();
        }
        Ok(trained.into_iter().map(|(file, _)| file).collect())
    }

    /// Refuses a folder in which new artifacts would replace files that we did not make, or those of a newer release.
    pub fn ensure_replaceable(lock: &Lock) -> Result<()> {
        let manifest = lock.folder().join(MANIFEST);
        if let Ok(json) = fs::read(&manifest) {
            return ensure_not_newer(&json).with_context(|| format!("cannot replace {}", manifest.display()));
        }
        match own_names().map(|name| lock.folder().join(name)).find(|file| file.symlink_metadata().is_ok()) {
            Some(file) => anyhow::bail!(
                "the artifacts would replace {}, which qat did not write; move it, or use another folder",
                file.display()
            ),
            None => Ok(()),
        }
    }

    /// Whether a folder has artifacts.
    pub fn exists(path: &Path) -> bool {
        path.join(MANIFEST).exists()
    }

    /// Refuses to go on if the artifacts have been generated anew since this was opened.
    pub fn ensure_unchanged(&self) -> Result<()> {
        ensure!(
            self.in_memory.is_some() || self.generated_at == generated_at(&self.path),
            "the artifacts in {} were generated anew while this command started; run it again",
            self.path.display()
        );
        Ok(())
    }

    pub fn open(path: &Path) -> Result<Self> {
        let (file, shown) = (path.join(MANIFEST), path.display());
        ensure!(path.exists(), "the artifact folder {shown} does not exist; make it with qat-gen");
        ensure!(path.is_dir(), "{shown} is a file, not an artifact folder; make one with `qat-gen MODEL --out DIR`");
        ensure!(file.exists(), "{shown} is not an artifact folder, as it has no {MANIFEST}; make one with qat-gen");
        let generated_at = generated_at(path);
        let manifest = fs::read(&file).map_err(Into::into).and_then(|json| parse_versioned(&json));
        Ok(Self {
            path: path.to_owned(),
            manifest: manifest.with_context(|| format!("cannot read {}", file.display()))?,
            in_memory: None,
            generated_at,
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
        Ok(Self { path: "memory".into(), manifest, in_memory: Some(Arc::new(files)), generated_at: None })
    }

    /// Keeps other writers out of the folder, which is created if need be, and clears up after any that were killed.
    pub fn lock(path: &Path) -> Result<Lock> {
        let lock = Lock::on(path)?;
        own_names().for_each(|name| remove_leftovers(&path.join(name)));
        Ok(lock)
    }

    /// Deletes the artifacts and the trained checkpoint. The manifest goes last, as it marks the others as ours.
    pub fn remove(lock: &Lock) {
        own_names().rev().for_each(|name| _ = fs::remove_file(lock.folder().join(name)));
    }

    /// Refuses a path that is one of the files of the artifact folder at `folder`.
    pub fn ensure_not_own_file(folder: &Path, other: &Path) -> Result<()> {
        own_names().try_for_each(|name| ensure_distinct(&folder.join(name), other))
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

    /// Returns where the source model lies, in a folder that is on disk.
    pub fn source_path(&self) -> PathBuf {
        self.path.join(SOURCE)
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
        self.hash_of(|file| file)
    }

    /// `locate` tells where the file that belongs at a path lies now.
    fn hash_of(&self, locate: impl Fn(PathBuf) -> PathBuf) -> Result<String> {
        let (mut hasher, mut block) = (Sha256::new(), vec![0; 1 << 18]);
        for name in GENERATED.iter().filter(|&&name| name != SOURCE_DATA || self.manifest.source_has_external_data) {
            let path = locate(self.path.join(name));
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
