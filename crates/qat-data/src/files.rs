//! The names and extensions of files, and the listing of folders.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The extensions of files with one JSON value on each line.
pub const JSON_LINES: [&str; 2] = ["jsonl", "ndjson"];

/// Folders of these names, which a year may follow, hold the parts of a data set.
pub const SPLIT_NAMES: [&str; 10] = [
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "dev",
    "eval",
    "test",
    "testing",
    "holdout",
];

/// Whether a path has one of these extensions, in any letter case.
pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| known.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// Whether a file is an image that can be read, by its extension.
pub fn is_image(path: &Path) -> bool {
    has_extension(path, &["jpg", "jpeg", "jpe", "jfif", "png"])
}

/// Whether a file is a recording that can be read, by its extension.
pub fn is_recording(path: &Path) -> bool {
    has_extension(path, &["wav", "flac", "mp3", "ogg", "oga"])
}

/// Whether a file is a table, by its extension.
pub fn is_table(path: &Path) -> bool {
    has_extension(path, &["csv", "tsv"]) || has_extension(path, &JSON_LINES)
}

/// Whether a name has one of these words, between anything but letters and in any letter case.
pub fn has_word(name: &str, words: &[&str]) -> bool {
    let name = name.to_lowercase();
    name.split(|letter: char| !letter.is_alphabetic())
        .any(|word| words.contains(&word))
}

/// Whether a file holds one text on each line.
pub fn is_plain_text(path: &Path) -> bool {
    has_extension(path, &["txt"])
}

/// Returns the last part of a path, as text.
pub fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Returns a file's name without its extension.
pub fn stem_of(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default();
    stem.to_string_lossy().into_owned()
}

/// Sorts files by their names, with the numbers in those by value: `9` comes before `10`.
pub fn in_natural_order(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    const DIGITS: usize = 24;
    paths.sort_by_cached_key(|path| {
        let name = name_of(path).into_bytes();
        let mut key = Vec::new();
        for run in name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
            if run[0].is_ascii_digit() {
                key.resize(key.len() + DIGITS.saturating_sub(run.len()), b'0');
            }
            key.extend(run);
        }
        key
    });
    paths
}

/// Lists a folder, sorted, and without what archivers, notebooks and file managers leave behind.
pub fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        entries.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.retain(|path| {
        !name_of(path).starts_with('.')
            && !["__MACOSX", "__pycache__", "@eaDir"].contains(&&*name_of(path))
    });
    paths.sort();
    Ok(paths)
}
