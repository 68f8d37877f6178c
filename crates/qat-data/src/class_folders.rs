//! Subfolders whose names are the classes of the files in them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use qat_graph::Tensor;

use crate::array::Array;
use crate::classes::{ClassSource, Classes, listed};
use crate::files::{SPLIT_NAMES, has_word, visible_entries};

/// How deep folders are searched. Links can make a circle of them.
const MAX_NESTING: usize = 16;
/// A folder with one of these words in its name may hold the images for another's masks.
pub const IMAGE_NAMES: [&str; 5] = ["images", "image", "imgs", "img", "jpegimages"];
/// The words for that other folder.
pub const MASK_NAMES: [&str; 7] = [
    "masks",
    "mask",
    "labels",
    "label",
    "annotations",
    "ann",
    "segmentationclass",
];

/// A folder directly below the one that was named.
pub struct Subfolder {
    pub path: PathBuf,
    pub name: String,
    /// The images or the recordings in it, at any depth.
    pub files: Vec<PathBuf>,
}

/// Adds every file below a folder.
pub fn add_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(
        depth < MAX_NESTING,
        "{} lies over {MAX_NESTING} folders deep; do links form a circle?",
        folder.display()
    );
    for path in visible_entries(folder)? {
        if path.is_dir() {
            add_files(&path, depth + 1, files)?;
        } else {
            files.push(path);
        }
    }
    Ok(())
}

/// Returns each file's class. An error here stops only the jobs that need labels.
pub fn labels(subfolders: &[Subfolder], classes: &Classes) -> Result<Array> {
    let numbering = classes.numbering();
    let are_known = subfolders
        .iter()
        .all(|subfolder| numbering.get(&subfolder.name).is_some());
    if classes.source == ClassSource::Sorted || !are_known {
        check_are_classes(subfolders)?;
    }
    if let Some(empty) = subfolders
        .iter()
        .find(|subfolder| subfolder.files.is_empty())
    {
        ensure!(
            classes.source != ClassSource::Sorted,
            "the subfolder '{}' holds no JPEG or PNG image, so it may or may not be a class; \
             remove it, or list the classes with `classes`",
            empty.name
        );
    }
    classes.check_order()?;
    let mut labels = Vec::new();
    for subfolder in subfolders
        .iter()
        .filter(|subfolder| !subfolder.files.is_empty())
    {
        labels.resize(
            labels.len() + subfolder.files.len(),
            classes.number(&numbering, &subfolder.name)?,
        );
    }
    Ok(Array::Loaded(Tensor::vector(&labels)))
}

/// Refuses subfolders that divide the data by something other than its classes.
fn check_are_classes(subfolders: &[Subfolder]) -> Result<()> {
    let filled: Vec<&Subfolder> = subfolders
        .iter()
        .filter(|subfolder| !subfolder.files.is_empty())
        .collect();
    let has_word = |subfolder: &Subfolder, words: &[&str]| has_word(&subfolder.name, words);
    let inner_names = |subfolder: &Subfolder| -> BTreeSet<String> {
        let inner = subfolder.files.iter().filter_map(|file| {
            file.strip_prefix(&subfolder.path)
                .ok()?
                .parent()?
                .iter()
                .next()
        });
        inner
            .map(|name| name.to_string_lossy().into_owned())
            .collect()
    };
    let splits: Vec<&Subfolder> = filled
        .iter()
        .copied()
        .filter(|subfolder| has_word(subfolder, &SPLIT_NAMES))
        .collect();
    // A train may also be a vehicle, so one such name among others shows nothing.
    let are_splits =
        splits.len() == filled.len() || splits.iter().any(|split| inner_names(split).len() > 1);
    let first_inner = inner_names(filled[0]);
    let repeat_inner = first_inner.len() > 1
        && filled
            .iter()
            .all(|subfolder| inner_names(subfolder) == first_inner);
    let has_annotations = filled.len() <= 3
        && filled
            .iter()
            .any(|subfolder| has_word(subfolder, &MASK_NAMES))
        && filled
            .iter()
            .any(|subfolder| has_word(subfolder, &IMAGE_NAMES));
    if are_splits || repeat_inner || has_annotations {
        let training = splits
            .iter()
            .find(|split| has_word(split, &["train", "training"]));
        bail!(
            "its subfolders {} look like parts of a data set, and not like classes; name one of \
             them, such as {}, or if they are the classes, list them with `classes`",
            listed(
                &filled
                    .iter()
                    .map(|subfolder| &subfolder.name)
                    .collect::<Vec<_>>()
            ),
            training.unwrap_or(&filled[0]).path.display()
        );
    }
    Ok(())
}
