//! The ways in which a folder's files make up samples.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::entry::{Entry, RAW};
use crate::files::{has_extension, in_natural_order, name_of, stem_of, visible_entries};

/// The name that an array has if nothing gives it one.
pub const UNNAMED: &str = "arr_0";

/// One sample's arrays.
#[derive(Debug)]
pub struct Sample {
    /// The file or the folder by which a user finds it.
    pub place: PathBuf,
    /// Its arrays, by name.
    pub entries: BTreeMap<String, Arc<Entry>>,
}

impl Sample {
    /// Makes a sample of these files, each with the name of its array.
    pub fn of_files<'a>(place: &Path, files: impl IntoIterator<Item = (String, &'a Path)>) -> Self {
        let entry = |(name, path)| (name, Arc::new(Entry::file(path)));
        Self {
            place: place.into(),
            entries: files.into_iter().map(entry).collect(),
        }
    }

    /// Makes a sample of a folder's files, each of which is the array of its name.
    pub fn of_folder(folder: &Path, files: &[PathBuf]) -> Self {
        Self::of_files(folder, files.iter().map(|path| (stem_of(path), &**path)))
    }

    /// Makes a sample of one file, which holds one array or is an `.npz`.
    pub fn of_file(path: &Path) -> Result<Self> {
        if !has_extension(path, &["npz"]) {
            return Ok(Self::of_files(path, [(UNNAMED.into(), path)]));
        }
        let entries = Entry::in_archive(path)?.into_iter();
        Ok(Self {
            place: path.into(),
            entries: entries.map(|(name, entry)| (name, entry.into())).collect(),
        })
    }
}

/// Whether a file holds arrays, by its extension.
pub fn holds_arrays(path: &Path) -> bool {
    has_extension(path, &["npy", "npz", "pb"]) || has_extension(path, &RAW)
}

/// A folder's files of arrays, in the order of the numbers in their names.
#[derive(Default)]
pub struct Listing {
    /// Those in the folder itself.
    pub loose: Vec<PathBuf>,
    /// The subfolders that have any, each with its own.
    pub subfolders: Vec<(PathBuf, Vec<PathBuf>)>,
}

impl Listing {
    /// Lists a folder and those directly below it.
    pub fn of(folder: &Path) -> Result<Self> {
        let mut listing = Self::default();
        for path in in_natural_order(visible_entries(folder)?) {
            if path.is_dir() {
                let mut files = visible_entries(&path)?;
                files.retain(|file| holds_arrays(file) && file.is_file());
                if !files.is_empty() {
                    listing.subfolders.push((path, in_natural_order(files)));
                }
            } else if holds_arrays(&path) && path.is_file() {
                listing.loose.push(path);
            }
        }
        Ok(listing)
    }

    /// Returns the files in all subfolders.
    pub fn nested(&self) -> impl Iterator<Item = &PathBuf> {
        self.subfolders.iter().flat_map(|(_, files)| files)
    }

    /// Whether there are subfolders, and the files in all have the same names.
    pub fn has_alike_subfolders(&self) -> bool {
        let stems = |files: &[PathBuf]| BTreeSet::from_iter(files.iter().map(|path| stem_of(path)));
        let mut all = self.subfolders.iter().map(|(_, files)| stems(files));
        all.next()
            .is_some_and(|first| all.all(|other| other == first))
    }

    /// Whether the subfolders are samples, whatever their files are called: they have alike files,
    /// and those are no series.
    pub fn has_subfolder_for_each_sample(&self) -> bool {
        let is_series = |(_, files): &(PathBuf, Vec<PathBuf>)| {
            files.len() > 1
                && files
                    .iter()
                    .all(|path| stem_of(path).contains(char::is_numeric))
        };
        self.subfolders.len() > 1 && self.has_alike_subfolders() && !is_series(&self.subfolders[0])
    }

    /// Takes each subfolder for a sample, and its files for the arrays of their names.
    pub fn subfolders_as_samples(&self) -> Result<Vec<Sample>> {
        let sample = |(folder, files): &(PathBuf, Vec<PathBuf>)| match &files[..] {
            [only] if has_extension(only, &["npz"]) => Sample::of_file(only),
            _ => Ok(Sample::of_folder(folder, files)),
        };
        self.subfolders.iter().map(sample).collect()
    }

    /// Takes each subfolder for the arrays of its name. Files of the same name are one sample.
    pub fn subfolders_as_arrays(&self) -> Vec<Sample> {
        let files = self.subfolders.iter().flat_map(|(folder, files)| {
            files
                .iter()
                .map(|path| (stem_of(path), name_of(folder), &**path))
        });
        by_key(files)
    }
}

/// Makes samples from files that each come with their sample's key and their array's name.
fn by_key<'a>(files: impl Iterator<Item = (String, String, &'a Path)>) -> Vec<Sample> {
    let mut positions = BTreeMap::new();
    let mut samples: Vec<Sample> = Vec::new();
    for (key, name, path) in files {
        let position = *positions.entry(key).or_insert(samples.len());
        if position == samples.len() {
            samples.push(Sample::of_files(path, []));
        }
        samples[position]
            .entries
            .insert(name, Entry::file(path).into());
    }
    samples
}

/// Makes samples from files whose names hold an array's name and a sample's number, as `mask_7` and
/// `7_mask` do. Returns `None` unless all do, and there are several arrays.
pub fn by_numbers(files: &[PathBuf]) -> Option<Vec<Sample>> {
    let is_digit = |letter: char| letter.is_ascii_digit();
    let split = |path: &'_ PathBuf| {
        let stem = stem_of(path);
        let (name, number) = match stem.trim_start_matches(is_digit) {
            name if name.len() < stem.len() => (name, &stem[..stem.len() - name.len()]),
            _ => stem.split_at(stem.trim_end_matches(is_digit).len()),
        };
        let name = name.trim_matches(['_', '-', '.', ' ']);
        (!name.is_empty() && !number.is_empty()).then(|| (number.to_owned(), name.to_owned()))
    };
    let parts: Vec<(String, String)> = files.iter().map(split).collect::<Option<_>>()?;
    let keyed = parts.into_iter().zip(files);
    let samples = by_key(keyed.map(|((number, name), path)| (number, name, &**path)));
    (samples.first()?.entries.len() > 1).then_some(samples)
}
