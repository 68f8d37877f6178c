//! Tensor data that lies in another file.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use prost::bytes::Bytes;
use qat_graph::{DType, Tensor, element_count};

use crate::proto::StringStringEntryProto as Entry;

/// Returns the tensor and its file. `model` is the path of the model.
pub fn read(entries: &[Entry], model: Option<&Path>, dtype: DType, shape: &[usize]) -> Result<(Tensor, PathBuf)> {
    let size = (dtype.bits() > 0).then_some((element_count(shape)? * dtype.bits()).div_ceil(8) as u64);
    let entry = |key| entries.iter().find(|entry| entry.key() == key).map(Entry::value);
    let number = |key| {
        let parse =
            |text: &str| text.parse::<u64>().with_context(|| format!("its external {key} '{text}' is not valid"));
        entry(key).map(parse).transpose()
    };
    let location = entry("location").context("its external data has no location")?;
    let inside = Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, "its data is at '{location}', outside the model's folder");
    let model = model.with_context(|| format!("its data is in the file '{location}'; load the model by its path"))?;

    let path = model.with_file_name(location);
    let unreadable = || format!("cannot read its data from {}; keep that file beside the model", path.display());
    // In a Hugging Face cache the model is a link too, and both lead to the same folder.
    let real = fs::canonicalize(&path).with_context(unreadable)?;
    let folders = [
        fs::canonicalize(model.with_file_name(".")).ok(),
        fs::canonicalize(model).ok().map(|real| real.with_file_name("")),
    ];
    ensure!(
        folders.iter().flatten().any(|folder| real.starts_with(folder)),
        "its data '{location}' is a link that leads outside the model's folder; put the file itself there"
    );
    ensure!(real.is_file(), "its data '{location}' is no plain file");
    let mut file = File::open(&real).with_context(unreadable)?;
    let (available, offset) = (file.metadata().with_context(unreadable)?.len(), number("offset")?.unwrap_or(0));
    let length = number("length")?.or(size).unwrap_or(available.saturating_sub(offset));
    let end = offset.saturating_add(length);
    ensure!(end <= available, "its data ends at byte {end}, but {} has only {available}", path.display());
    file.seek(SeekFrom::Start(offset)).with_context(unreadable)?;
    Ok((Tensor::read(dtype, shape, &mut file, length)?, path))
}

#[derive(Default)]
pub struct DataFile {
    pub pieces: Vec<Bytes>,
    length: usize,
}

impl DataFile {
    /// Adds a tensor's bytes, and returns the entries that point at them.
    pub fn append(&mut self, name: &str, bytes: Bytes) -> Vec<Entry> {
        // Runtimes map large tensors straight from the file, which needs whole pages.
        let offset = self.length.next_multiple_of(if bytes.len() >= 1 << 20 { 4096 } else { 64 });
        let entries =
            [("location", name.to_owned()), ("offset", offset.to_string()), ("length", bytes.len().to_string())];
        let padding = vec![0; offset - std::mem::replace(&mut self.length, offset + bytes.len())];
        self.pieces.extend([padding.into(), bytes]);
        entries.into_iter().map(|(key, value)| Entry { key: Some(key.into()), value: Some(value) }).collect()
    }
}
