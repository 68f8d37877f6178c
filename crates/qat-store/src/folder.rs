//! The artifact folder, whose files docs/artifacts.md describes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_base::{ErrorKind, WithKind};
use qat_graph::{Graph, Model, Tensor};
use qat_passes::functions::portable_model;
use qat_passes::pipeline::{Artifacts, Description};
use sha2::{Digest, Sha256};

use crate::atomic::{Staging, ensure_distinct, remove_leftovers};
use crate::checkpoint::Checkpoint;
use crate::header::Header;
use crate::lock::Lock;
use crate::manifest::Manifest;
use crate::version::ensure_not_newer;

const MANIFEST: &str = "qat_manifest.json";
const CHECKPOINT: &str = "checkpoint.safetensors";
const TRAINED: &str = "trained.safetensors";
const TOKENIZER: &str = "qat_tokenizer.json";
const SOURCE: &str = "source_model.onnx";
const SOURCE_DATA: &str = "source_model.onnx.data";

/// One of the three graphs in an artifact folder.
#[derive(Clone, Copy)]
pub enum GraphFile {
    /// The graph that computes the loss and the gradients.
    Training,
    /// The graph that computes the loss and the outputs, in inference mode.
    Eval,
    /// The graph that updates the parameters from their gradients.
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

/// The files that generation writes, in the order in which they are hashed. The last is there only
/// for a source with external data.
const GENERATED: [&str; 7] = [
    MANIFEST,
    GraphFile::Training.name(),
    GraphFile::Eval.name(),
    GraphFile::Optimizer.name(),
    CHECKPOINT,
    SOURCE,
    SOURCE_DATA,
];

/// Returns the names of all files that we write in a folder. The manifest comes first.
fn own_names() -> impl DoubleEndedIterator<Item = &'static str> {
    GENERATED.into_iter().chain([TRAINED, TOKENIZER])
}

/// An artifact folder, on disk or in memory. Only its manifest is read on opening.
#[derive(Clone)]
pub struct Folder {
    path: PathBuf,
    manifest: Manifest,
    /// The files by their names, if they are not on disk.
    in_memory: Option<Arc<HashMap<String, Vec<u8>>>>,
    /// When the manifest on disk was written, as it was found on opening.
    generated_at: Option<SystemTime>,
}

/// Writing and removing.
impl Folder {
    /// Keeps other writers out of the folder, which is created if need be, and clears up after any
    /// that were killed.
    pub fn lock(path: &Path) -> Result<Lock> {
        let lock = Lock::on(path)?;
        for name in own_names() {
            remove_leftovers(&path.join(name));
        }
        Ok(lock)
    }

    /// Writes the generated files, all or none, and touches no others.
    ///
    /// A checkpoint that belongs to other artifacts is a conflict, unless `overwrite` gives it up.
    pub fn create(
        lock: &Lock,
        source: &Model,
        artifacts: &Artifacts,
        header: Header,
        overwrite: bool,
    ) -> Result<Self> {
        let path = lock.folder();
        Self::ensure_replaceable(lock)?;
        let (manifest, staging) = stage_artifacts(path, source, artifacts, header)?;
        let folder = Self {
            path: path.to_owned(),
            manifest,
            in_memory: None,
            generated_at: None,
        };
        let orphans = folder.orphaned_checkpoints(&staging)?;
        if !overwrite && let Some(orphan) = orphans.first() {
            bail!(ErrorKind::Conflict.error(format!(
                "{} was trained with artifacts from another model, other flags or another \
                 release, and needs those to be exported; use another folder, or give it up with \
                 `overwrite`",
                orphan.display()
            )));
        }
        staging.commit()?;
        let trained = folder.trained_checkpoint();
        if orphans.contains(&trained) {
            fs::remove_file(&trained)
                .with_context(|| format!("cannot remove {}", trained.display()))?;
        }
        Ok(Self {
            generated_at: generated_at(path),
            ..folder
        })
    }

    /// Returns the checkpoints in the folder that would not belong to these staged artifacts.
    fn orphaned_checkpoints(&self, staging: &Staging) -> Result<Vec<PathBuf>> {
        let mut trained = Vec::new();
        for entry in fs::read_dir(&self.path)?.flatten() {
            let file = self.path.join(entry.file_name());
            if file
                .extension()
                .is_some_and(|extension| extension == "safetensors")
                && file.is_file()
                && let Ok(Header {
                    artifacts: Some(hash),
                    ..
                }) = Checkpoint::load_header(&file)
            {
                trained.push((file, hash));
            }
        }
        if !trained.is_empty() {
            let new_hash = self.hash_with_staged(staging)?;
            trained.retain(|(_, hash)| *hash != new_hash);
            trained.sort();
        }
        Ok(trained.into_iter().map(|(file, _)| file).collect())
    }

    /// Refuses a folder in which new artifacts would replace files that we did not make, or those
    /// of a newer release.
    pub fn ensure_replaceable(lock: &Lock) -> Result<()> {
        let manifest = lock.folder().join(MANIFEST);
        if let Ok(json) = fs::read(&manifest) {
            return ensure_not_newer(&json)
                .with_context(|| format!("cannot replace {}", manifest.display()));
        }
        for file in own_names().map(|name| lock.folder().join(name)) {
            if file.symlink_metadata().is_ok() {
                bail!(ErrorKind::Conflict.error(format!(
                    "the artifacts would replace {}, which qat did not write; move it, or use \
                     another folder",
                    file.display()
                )));
            }
        }
        Ok(())
    }

    /// Refuses a path that is one of the files of the artifact folder at `folder`.
    pub fn ensure_not_own_file(folder: &Path, other: &Path) -> Result<()> {
        own_names().try_for_each(|name| ensure_distinct(&folder.join(name), other))
    }

    /// Refuses to save a state that has met its artifacts over one of their files, which would
    /// change their hash.
    pub fn ensure_not_generated(path: &Path) -> Result<()> {
        let has_generated_name = GENERATED.iter().any(|name| path.ends_with(name));
        if has_generated_name && path.with_file_name(MANIFEST).exists() {
            bail!(ErrorKind::Conflict.error(format!(
                "cannot write {}: it is one of the artifacts; save as {TRAINED}",
                path.display()
            )));
        }
        Ok(())
    }

    /// Deletes the artifacts and the trained checkpoint. The manifest goes last, as it marks the
    /// others as ours.
    pub fn remove(lock: &Lock) {
        for name in own_names().rev() {
            _ = fs::remove_file(lock.folder().join(name));
        }
    }
}

/// Writes the generated files beside their places in `folder`, ready to be committed.
fn stage_artifacts(
    folder: &Path,
    source: &Model,
    artifacts: &Artifacts,
    header: Header,
) -> Result<(Manifest, Staging)> {
    let mut models = Staging::default();
    let mut weights = Staging::default();
    let checkpoint = Checkpoint {
        tensors: artifacts.checkpoint.clone(),
        header,
    };
    // Much of the time goes to waiting for the disk, so the largest file has a thread of its own.
    let source_has_external_data = std::thread::scope(|scope| {
        let save = || weights.add(&folder.join(CHECKPOINT), |file| checkpoint.write(file));
        let saving = std::thread::Builder::new()
            .spawn_scoped(scope, save)
            .context("cannot start a thread")?;
        for (file, graph) in [
            (GraphFile::Training, &artifacts.training),
            (GraphFile::Eval, &artifacts.eval),
            (GraphFile::Optimizer, &artifacts.optimizer),
        ] {
            models.add_model(&folder.join(file.name()), &portable_model(graph)?)?;
        }
        let has_external_data = models.add_model(&folder.join(SOURCE), source)?;
        saving
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        anyhow::Ok(has_external_data)
    })?;

    // The manifest goes first, as it marks the other files as ours if a kill leaves only some.
    let manifest = Manifest {
        source_has_external_data,
        description: artifacts.description.clone(),
    };
    let mut staging = Staging::default();
    staging.add(&folder.join(MANIFEST), |file| manifest.write(file))?;
    staging.join(models);
    staging.join(weights);
    Ok((manifest, staging))
}

/// Opening and reading.
impl Folder {
    /// Whether a folder has artifacts.
    pub fn exists(path: &Path) -> bool {
        path.join(MANIFEST).exists()
    }

    /// Opens the artifacts in a folder on disk.
    pub fn open(path: &Path) -> Result<Self> {
        ensure_has_manifest(path).with_kind(ErrorKind::InvalidArtifacts)?;
        let generated_at = generated_at(path);
        let file = path.join(MANIFEST);
        let unreadable = || format!("cannot read {}", file.display());
        let json = fs::read(&file)
            .with_context(unreadable)
            .with_kind(ErrorKind::InvalidArtifacts)?;
        let manifest = Manifest::parse(&json).with_context(unreadable)?;
        Ok(Self {
            path: path.to_owned(),
            manifest,
            in_memory: None,
            generated_at,
        })
    }

    /// Opens artifacts that are in memory. Each file comes with its name in the folder, and others
    /// than the generated ones are ignored.
    pub fn from_bytes(files: &[(&str, &[u8])]) -> Result<Self> {
        let generated = files.iter().filter(|(name, _)| GENERATED.contains(name));
        Self::in_memory(
            generated
                .map(|(name, bytes)| ((*name).to_owned(), bytes.to_vec()))
                .collect(),
        )
    }

    /// Makes a copy in memory of a folder on another machine. `fetch` gets the path of each file
    /// that it may have. Returns `None` if it has none of them.
    pub fn copied(
        path: &Path,
        mut fetch: impl FnMut(&Path) -> Result<Option<Vec<u8>>>,
    ) -> Result<Option<Self>> {
        let mut files = HashMap::new();
        for name in GENERATED {
            if let Some(bytes) = fetch(&path.join(name))? {
                files.insert(name.to_owned(), bytes);
            }
        }
        if files.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            path: path.into(),
            ..Self::in_memory(files)?
        }))
    }

    /// Holds the training and eval graphs of artifacts in memory, for a caller that keeps the rest.
    pub fn of_graphs(artifacts: &Artifacts) -> Result<Self> {
        let mut files = HashMap::from(GENERATED.map(|name| (name.to_owned(), Vec::new())));
        for (file, graph) in [
            (GraphFile::Training, &artifacts.training),
            (GraphFile::Eval, &artifacts.eval),
        ] {
            let bytes = qat_onnx::encode(&portable_model(graph)?, "")?.model;
            files.insert(file.name().into(), bytes);
        }
        Ok(Self {
            path: "memory".into(),
            manifest: Manifest {
                source_has_external_data: false,
                description: artifacts.description.clone(),
            },
            in_memory: Some(Arc::new(files)),
            generated_at: None,
        })
    }

    fn in_memory(files: HashMap<String, Vec<u8>>) -> Result<Self> {
        for name in GENERATED {
            if name != SOURCE_DATA && !files.contains_key(name) {
                bail!(ErrorKind::InvalidArtifacts.error(format!(
                    "the artifacts in memory lack {name}; give every file that qat-gen wrote"
                )));
            }
        }
        let manifest =
            Manifest::parse(&files[MANIFEST]).with_context(|| format!("cannot read {MANIFEST}"))?;
        Ok(Self {
            path: "memory".into(),
            manifest,
            in_memory: Some(Arc::new(files)),
            generated_at: None,
        })
    }

    /// Refuses to go on if the artifacts have been generated anew since this was opened.
    pub fn ensure_unchanged(&self) -> Result<()> {
        if self.in_memory.is_none() && self.generated_at != generated_at(&self.path) {
            bail!(ErrorKind::Conflict.error(format!(
                "the artifacts in {} were generated anew while this command started; run it again",
                self.path.display()
            )));
        }
        Ok(())
    }

    /// Returns the folder's path, which is `memory` for artifacts that were given as bytes.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns what the passes found and decided.
    pub fn description(&self) -> &Description {
        &self.manifest.description
    }

    /// Reads one of the generated graphs.
    pub fn graph(&self, file: GraphFile) -> Result<Graph> {
        Ok(self.read_model(file.name())?.graph)
    }

    /// Returns where the source model lies, in a folder that is on disk.
    pub fn source_path(&self) -> PathBuf {
        self.path.join(SOURCE)
    }

    /// Reads the copy of the model that the artifacts were generated from.
    pub fn source(&self) -> Result<Model> {
        self.read_model(SOURCE)
    }

    fn read_model(&self, name: &str) -> Result<Model> {
        let model = match &self.in_memory {
            Some(files) => qat_onnx::from_bytes(&files[name]).context(name.to_owned()),
            None => qat_onnx::read(&self.path.join(name)),
        };
        // The folder is at fault, and no model of the user's. Boxing drops the reader's own kind,
        // and keeps the causes.
        let model = model.map_err(|error| anyhow::Error::from_boxed(error.into()));
        model
            .with_context(|| self.damaged())
            .with_kind(ErrorKind::InvalidArtifacts)
    }

    /// Returns what to say of files that are unreadable, or that do not fit each other.
    pub fn damaged(&self) -> String {
        format!(
            "the artifacts in {} are damaged or mixed with others; run qat-gen again",
            self.path.display()
        )
    }

    /// Returns the path of the checkpoint that generation wrote.
    pub fn initial_checkpoint(&self) -> PathBuf {
        self.path.join(CHECKPOINT)
    }

    /// Reads the checkpoint that generation wrote.
    pub fn load_initial(&self) -> Result<Checkpoint> {
        self.load_initial_sharing(&IndexMap::new())
    }

    /// Reads the initial checkpoint as [`Checkpoint::load_sharing`] does.
    pub fn load_initial_sharing(&self, known: &IndexMap<String, Tensor>) -> Result<Checkpoint> {
        match &self.in_memory {
            Some(files) => Checkpoint::from_bytes(&files[CHECKPOINT]),
            None => Checkpoint::load_sharing(&self.initial_checkpoint(), known),
        }
    }

    /// Returns the path of the checkpoint that training writes.
    pub fn trained_checkpoint(&self) -> PathBuf {
        Self::trained_checkpoint_in(&self.path)
    }

    /// Returns the path of the checkpoint that training writes, in a folder that is not open.
    pub fn trained_checkpoint_in(folder: &Path) -> PathBuf {
        folder.join(TRAINED)
    }

    /// Returns the path of the trained checkpoint if there is one, and else of the initial one.
    pub fn latest_checkpoint(&self) -> PathBuf {
        let trained = self.trained_checkpoint();
        if trained.exists() {
            trained
        } else {
            self.initial_checkpoint()
        }
    }

    /// Returns where the tokenizer of the training data is kept.
    pub fn tokenizer(&self) -> PathBuf {
        self.path.join(TOKENIZER)
    }
}

fn ensure_has_manifest(folder: &Path) -> Result<()> {
    let shown = folder.display();
    ensure!(
        folder.exists(),
        "the artifact folder {shown} does not exist; make it with qat-gen"
    );
    ensure!(
        folder.is_dir(),
        "{shown} is a file, not an artifact folder; make one with qat-gen MODEL `out=DIR`"
    );
    ensure!(
        Folder::exists(folder),
        "{shown} is not an artifact folder, as it has no {MANIFEST}; make one with qat-gen"
    );
    Ok(())
}

/// Returns when a folder's manifest was written.
fn generated_at(folder: &Path) -> Option<SystemTime> {
    fs::metadata(folder.join(MANIFEST))
        .and_then(|metadata| metadata.modified())
        .ok()
}

/// The hash that ties a checkpoint to its artifacts.
impl Folder {
    /// Returns the SHA-256 of the generated files, each behind its length.
    pub fn hash(&self) -> Result<String> {
        self.hash_with_staged(&Staging::default())
    }

    /// Returns the hash that the folder will have once these files are committed.
    fn hash_with_staged(&self, staging: &Staging) -> Result<String> {
        let mut hasher = Sha256::new();
        for name in GENERATED {
            if name == SOURCE_DATA && !self.manifest.source_has_external_data {
                continue;
            }
            let target = self.path.join(name);
            let path = staging.staged(&target).unwrap_or(&target);
            let hashed = match &self.in_memory {
                Some(files) => hash_bytes(&mut hasher, files.get(name)),
                None => hash_file(&mut hasher, path),
            };
            hashed
                .with_context(|| format!("cannot read {}; run qat-gen again", path.display()))
                .with_kind(ErrorKind::InvalidArtifacts)?;
        }
        Ok(hasher
            .finalize()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect())
    }

    /// Refuses a state that was trained with other artifacts. Returns the hash of these.
    pub fn ensure_owns(&self, header: &Header) -> Result<String> {
        let hash = self.hash()?;
        if header
            .artifacts
            .as_ref()
            .is_some_and(|recorded| *recorded != hash)
        {
            bail!(ErrorKind::InvalidArtifacts.error(format!(
                "the trained checkpoint belongs to other artifacts than those in {}; generate \
                 those again, or replace {TRAINED} with qat train `overwrite`",
                self.path.display()
            )));
        }
        Ok(hash)
    }
}

/// Adds the length and the bytes of a file in memory, which must be there.
fn hash_bytes(hasher: &mut Sha256, file: Option<&Vec<u8>>) -> io::Result<()> {
    let bytes = file.ok_or(io::ErrorKind::NotFound)?;
    hasher.update((bytes.len() as u64).to_le_bytes());
    hasher.update(bytes);
    Ok(())
}

/// Adds the length and the bytes of a file on disk.
fn hash_file(hasher: &mut Sha256, path: &Path) -> io::Result<()> {
    let mut file = File::open(path)?;
    hasher.update(file.metadata()?.len().to_le_bytes());
    let mut block = vec![0; 1 << 18];
    while let length @ 1.. = file.read(&mut block)? {
        hasher.update(&block[..length]);
    }
    Ok(())
}
