//! Tensor data that lies in another file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::proto::StringStringEntryProto as Entry;

/// Returns the bytes and their file. `size` is the length that the tensor's type and shape give, if they do.
pub fn read(entries: &[Entry], folder: Option<&Path>, size: Option<u64>) -> Result<(Vec<u8>, PathBuf)> {
    let entry = |key| entries.iter().find(|entry| entry.key() == key).map(Entry::value);
    let number = |key| {
        let parse =
            |text: &str| text.parse::<u64>().with_context(|| format!("its external {key} '{text}' is not valid"));
        entry(key).map(parse).transpose()
    };
    let location = entry("location").context("its external data has no location")?;
    let inside = Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, "its data is at '{location}', outside the model's folder");
    let folder = folder.with_context(|| format!("its data is in the file '{location}'; load the model by its path"))?;

    let path = folder.join(location);
    let unreadable = || format!("cannot read its data from {}; keep that file beside the model", path.display());
    let mut file = File::open(&path).with_context(unreadable)?;
    let (available, offset) = (file.metadata().with_context(unreadable)?.len(), number("offset")?.unwrap_or(0));
    let length = number("length")?.or(size).unwrap_or(available.saturating_sub(offset));
    let end = offset.saturating_add(length);
    ensure!(end <= available, "its data ends at byte {end}, but {} has only {available}", path.display());
    let mut bytes = vec![0; usize::try_from(length)?];
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).with_context(unreadable)?;
    Ok((bytes, path))
}

/// Adds a tensor's bytes to the data file, and returns the entries that point at them.
pub fn append(data: &mut Vec<u8>, name: &str, bytes: &[u8]) -> Vec<Entry> {
    // Runtimes map large tensors straight from the file, which needs whole pages.
    data.resize(data.len().next_multiple_of(if bytes.len() >= 1 << 20 { 4096 } else { 64 }), 0);
    let entries =
        [("location", name.to_owned()), ("offset", data.len().to_string()), ("length", bytes.len().to_string())];
    data.extend_from_slice(bytes);
    entries.into_iter().map(|(key, value)| Entry { key: Some(key.into()), value: Some(value) }).collect()
}
