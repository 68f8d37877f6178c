//! Writes that leave a whole file or none: files are written beside their targets, synced, and then
//! renamed.

use std::env;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, bail};
use qat_base::ErrorKind;
use qat_graph::Model;
use tempfile::NamedTempFile;

/// Files that take their places together, once all are complete. Dropping it changes nothing on
/// disk.
#[derive(Default)]
pub struct Staging {
    files: Vec<StagedFile>,
}

/// A file that is being written, and the path that it will have.
struct StagedFile {
    temporary: NamedTempFile,
    target: PathBuf,
}

/// Returns the folder that a path lies in, which is `.` for a bare name.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// Returns where a path leads, through any links, even if there is no file yet.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let in_folder = || {
        Some(
            fs::canonicalize(folder_of(path))
                .ok()?
                .join(path.file_name()?),
        )
    };
    fs::canonicalize(path)
        .ok()
        .or_else(in_folder)
        .unwrap_or_else(|| path.to_owned())
}

/// Whether a path is a pipe or a device, such as /dev/null. Such a target is written to, because a
/// rename would put a plain file in its place.
pub fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

pub(crate) fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Returns how the names of a target's unfinished copies start.
pub(crate) fn temporary_prefix(target: &Path) -> String {
    let name: String = target
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .chars()
        .take(40)
        .collect();
    format!(".qat-{name}-")
}

/// Deletes the unfinished copies that killed writers have left. Nobody else may be writing this
/// target.
pub fn remove_leftovers(target: &Path) {
    let Ok(entries) = fs::read_dir(folder_of(&resolved(target))) else {
        return;
    };
    let prefix = temporary_prefix(target);
    for entry in entries.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            _ = fs::remove_file(entry.path());
        }
    }
}

/// Makes the error for a target that cannot be written.
pub(crate) fn refusal(kind: ErrorKind, target: &Path, reason: &str) -> anyhow::Error {
    kind.error(format!("{}: {reason}", cannot_write(target)))
}

impl Staging {
    /// Starts a file, and returns a handle to write it through.
    pub fn create(&mut self, target: &Path) -> Result<File> {
        if target.is_dir() || target.to_string_lossy().ends_with(is_separator) {
            bail!(refusal(
                ErrorKind::InvalidOption,
                target,
                "it is a folder; name a file"
            ));
        }
        if !folder_of(target).is_dir() {
            let reason = format!("the folder {} does not exist", folder_of(target).display());
            bail!(refusal(ErrorKind::InvalidOption, target, &reason));
        }
        let folder = if is_stream(target) {
            env::temp_dir()
        } else {
            folder_of(&resolved(target)).to_owned()
        };
        // `File::create_new` gives the usual permissions, where tempfile's own would be private.
        let temporary = tempfile::Builder::new()
            .prefix(&temporary_prefix(target))
            .make_in(folder, |path| File::create_new(path))
            .with_context(|| cannot_write(target))?;
        let handle = temporary.as_file().try_clone()?;
        self.files.push(StagedFile {
            temporary,
            target: target.to_owned(),
        });
        Ok(handle)
    }

    /// Writes a whole file, and syncs it.
    pub fn add(
        &mut self,
        target: &Path,
        write: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
    ) -> Result<()> {
        let mut file = BufWriter::with_capacity(1 << 16, self.create(target)?);
        let write_and_sync = || {
            write(&mut file)?;
            file.flush()?;
            anyhow::Ok(file.get_ref().sync_all()?)
        };
        write_and_sync().with_context(|| cannot_write(target))
    }

    /// Returns where the file for this target lies until the commit.
    pub(crate) fn staged(&self, target: &Path) -> Option<&Path> {
        let file = self.files.iter().find(|file| file.target == target)?;
        Some(file.temporary.path())
    }

    /// Takes over the files that another thread has written.
    pub fn join(&mut self, other: Self) {
        self.files.extend(other.files);
    }

    /// Adds a model, and `<target>.data` if it has external data. Returns whether it has.
    pub fn add_model(&mut self, target: &Path, model: &Model) -> Result<bool> {
        let Some(name) = target.file_name() else {
            bail!(refusal(ErrorKind::InvalidOption, target, "name a file"))
        };
        let data_name = format!("{}.data", name.to_string_lossy());
        let encoded =
            qat_onnx::encode_in_pieces(model, &data_name).with_context(|| cannot_write(target))?;
        if let Some(data) = &encoded.data {
            self.add(&target.with_file_name(data_name), |file| {
                write_pieces(file, data)
            })?;
        }
        self.add(target, |file| write_pieces(file, &encoded.model))?;
        Ok(encoded.data.is_some())
    }

    /// Puts the files in their places, in the order in which they were added.
    pub fn commit(self) -> Result<()> {
        for StagedFile { temporary, target } in &self.files {
            temporary
                .as_file()
                .sync_all()
                .with_context(|| cannot_write(target))?;
        }
        let folder = self
            .files
            .last()
            .map(|file| folder_of(&resolved(&file.target)).to_owned());
        for StagedFile { temporary, target } in self.files {
            put_in_place(temporary, &target).with_context(|| cannot_write(&target))?;
        }
        if let Some(folder) = folder {
            sync_folder(&folder);
        }
        Ok(())
    }
}

/// Makes the renames in a folder durable, on the systems that can.
pub(crate) fn sync_folder(folder: &Path) {
    if let Ok(handle) = File::open(folder) {
        _ = handle.sync_all();
    }
}

fn write_pieces(file: &mut impl Write, pieces: &[impl AsRef<[u8]>]) -> Result<()> {
    for piece in pieces {
        file.write_all(piece.as_ref())?;
    }
    Ok(())
}

/// Renames a finished file to its target, or copies it there if that is a stream.
fn put_in_place(temporary: NamedTempFile, target: &Path) -> io::Result<()> {
    if is_stream(target) {
        io::copy(
            &mut File::open(temporary.path())?,
            &mut File::create(target)?,
        )?;
        return Ok(());
    }
    if let Ok(old) = fs::metadata(target) {
        // A private file stays private, where the file system has permissions.
        _ = temporary.as_file().set_permissions(old.permissions());
    }
    temporary
        .persist(resolved(target))
        .map_err(|failure| failure.error)?;
    Ok(())
}

/// Writes a file, whole or not at all.
pub fn write_file(
    target: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
) -> Result<()> {
    let mut staging = Staging::default();
    staging.add(target, write)?;
    staging.commit()
}

/// Writes a model and any external data of it, whole or not at all.
pub fn write_model(target: &Path, model: &Model) -> Result<()> {
    ensure_data_file_is_free(target, model)?;
    let mut staging = Staging::default();
    staging.add_model(target, model)?;
    staging.commit()
}

/// Refuses to put a model's external data over a file that the model at `target` does not own.
///
/// A model that was renamed still reads its data under the old name, and would silently get these
/// weights.
pub fn ensure_data_file_is_free(target: &Path, model: &Model) -> Result<()> {
    let data = target.with_added_extension("data");
    if !data.exists() || qat_onnx::encode_in_pieces(model, "data")?.data.is_none() {
        return Ok(());
    }
    let owned = qat_onnx::read_with_files(target)
        .map(|(_, files)| files)
        .unwrap_or_default();
    if owned.iter().any(|file| resolved(file) == resolved(&data)) {
        return Ok(());
    }
    let reason = format!(
        "its tensors would replace {}, which may belong to another model; remove that, or choose \
         another name",
        data.display()
    );
    Err(refusal(ErrorKind::Conflict, target, &reason))
}

/// Fails unless files of these sizes in bytes can be written together now. It leaves nothing
/// behind.
pub fn ensure_room(files: &[(&Path, u64)]) -> Result<()> {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};

    let mut staging = Staging::default();
    for &(target, bytes) in files {
        // Unlike the free space of a disk, an allocation also meets quotas and limits on a file's
        // size.
        if let Err(error) = fs4::FileExt::allocate(&staging.create(target)?, bytes)
            && matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
        {
            let needed = bytes.div_ceil(1000);
            return Err(error).context(format!(
                "{}: there is no room for its {needed} kB",
                cannot_write(target)
            ));
        }
    }
    Ok(())
}

/// Refuses an output that would replace an input, under whatever spelling.
pub fn ensure_distinct(output: &Path, input: &Path) -> Result<()> {
    if resolved(output) == resolved(input) {
        let reason = "it is an input of this command; choose another place";
        bail!(refusal(ErrorKind::Conflict, output, reason));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_file(&path, |file| Ok(file.write_all(b"old")?)).unwrap();
        let failure = write_file(&path, |file| {
            file.write_all(&[0; 100_000])?;
            anyhow::bail!("the disk is full")
        });
        assert!(format!("{:#}", failure.unwrap_err()).ends_with("file: the disk is full"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        let same_file = ensure_distinct(&folder.path().join("./file"), &path).unwrap_err();
        assert_eq!(ErrorKind::of(&same_file), Some(ErrorKind::Conflict));
    }
}
