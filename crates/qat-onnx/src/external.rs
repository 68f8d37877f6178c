//! Tensor data that lies in another file.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use prost::bytes::Bytes;
use qat_graph::{DType, Tensor, element_count};

use crate::proto::StringStringEntryProto as Entry;

/// When the tensors in files of external data are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    /// With the model.
    AtOnce,
    /// When they are used, so that the model may be larger than the memory. The files must not
    /// change while the model is in use.
    OnDemand,
}

/// Reads the tensor that these entries of `external_data` point at, and returns it with the path
/// of its file. `model` is the path of the model.
pub fn read(
    entries: &[Entry],
    model: Option<&Path>,
    loading: Loading,
    dtype: DType,
    shape: &[usize],
) -> Result<(Tensor, PathBuf)> {
    let bits = element_count(shape)? * dtype.bits();
    let location = entry(entries, "location").context("its external data has no location")?;
    let inside = Path::new(location)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(
        inside,
        "its data is at '{location}', outside the model's folder"
    );
    let model = model.with_context(|| {
        format!("its data is in the file '{location}'; load the model by its path")
    })?;

    let path = model.with_file_name(location);
    let unreadable = || {
        format!(
            "cannot read its data from {}; keep that file beside the model",
            path.display()
        )
    };
    let real_path = fs::canonicalize(&path).with_context(unreadable)?;
    ensure!(
        is_in_folder_of(model, &real_path),
        "its data '{location}' is a link that leads outside the model's folder; \
         put the file itself there"
    );
    ensure!(
        real_path.is_file(),
        "its data '{location}' is no plain file"
    );
    let mut file = File::open(&real_path).with_context(unreadable)?;

    let available = file.metadata().with_context(unreadable)?.len();
    let offset = number_entry(entries, "offset")?.unwrap_or(0);
    let length = match number_entry(entries, "length")? {
        Some(length) => length,
        None if dtype.bits() > 0 => bits.div_ceil(8) as u64,
        // The size of a type that is not supported is unknown, so it takes the rest of the file.
        None => available.saturating_sub(offset),
    };
    let end = offset.saturating_add(length);
    ensure!(
        end <= available,
        "its data ends at byte {end}, but {} has only {available}",
        path.display()
    );
    if loading == Loading::OnDemand {
        return Ok((Tensor::map(dtype, shape, &file, offset, length)?, path));
    }
    file.seek(SeekFrom::Start(offset))
        .with_context(unreadable)?;
    Ok((Tensor::read(dtype, shape, &mut file, length)?, path))
}

/// Returns the value of the entry with this key.
fn entry<'a>(entries: &'a [Entry], key: &str) -> Option<&'a str> {
    entries
        .iter()
        .find(|entry| entry.key() == key)
        .map(Entry::value)
}

/// Returns the value of the entry with this key, which must be a number if it is there.
fn number_entry(entries: &[Entry], key: &str) -> Result<Option<u64>> {
    let Some(text) = entry(entries, key) else {
        return Ok(None);
    };
    let number = text
        .parse()
        .with_context(|| format!("its external {key} '{text}' is not valid"))?;
    Ok(Some(number))
}

/// Whether a canonical path lies under the model's folder, or under the one that the model links
/// to. In a Hugging Face cache the model and its data are both links into the same folder.
fn is_in_folder_of(model: &Path, real_path: &Path) -> bool {
    let own_folder = fs::canonicalize(model.with_file_name("."));
    let linked_folder = fs::canonicalize(model).map(|real_model| real_model.with_file_name(""));
    [own_folder, linked_folder]
        .iter()
        .flatten()
        .any(|folder| real_path.starts_with(folder))
}

/// A file of external data that is being put together.
#[derive(Default)]
pub struct DataFile {
    /// The file's contents so far: each tensor's bytes, after any padding.
    pub pieces: Vec<Bytes>,
    length: usize,
}

impl DataFile {
    /// Adds a tensor's bytes, and returns the entries that point at them. `name` is the file's.
    pub fn append(&mut self, name: &str, bytes: Bytes) -> Vec<Entry> {
        // Runtimes map large tensors straight from the file, which needs whole pages.
        let alignment = if bytes.len() >= 1 << 20 { 4096 } else { 64 };
        let offset = self.length.next_multiple_of(alignment);
        let length = bytes.len();
        self.pieces.push(vec![0; offset - self.length].into());
        self.pieces.push(bytes);
        self.length = offset + length;
        let entries = [
            ("location", name.to_owned()),
            ("offset", offset.to_string()),
            ("length", length.to_string()),
        ];
        entries
            .into_iter()
            .map(|(key, value)| Entry {
                key: Some(key.into()),
                value: Some(value),
            })
            .collect()
    }
}
