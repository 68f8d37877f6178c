//! A folder of images: with a subfolder for each class, with a table or masks, or with no labels.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use qat_graph::Tensor;

use super::masks::{self, IMAGE_NAMES, MASK_NAMES};
use super::{ImageAnswers, ImageSource, Images};
use crate::array::Array;
use crate::classes::{ClassSource, Classes, listed};
use crate::contents::Found;
use crate::files::{SPLIT_NAMES, has_extension, has_word, is_image, name_of, visible_entries};
use crate::request::Request;
#[cfg(feature = "tables")]
use crate::table::ImageTable;

/// How deep folders are searched. Links can make a circle of them.
const MAX_NESTING: usize = 16;
/// The extensions of images in formats that cannot be decoded here.
const UNREAD_EXTENSIONS: [&str; 11] = [
    "avif", "bmp", "dcm", "gif", "heic", "jp2", "pgm", "ppm", "tif", "tiff", "webp",
];

/// A folder directly below the one that was named.
struct Subfolder {
    path: PathBuf,
    name: String,
    images: Vec<PathBuf>,
}

/// Lists a folder's images. Those in the folder itself count only if no subfolder has any, and have
/// no labels.
pub fn read_folder(folder: &Path, request: &Request) -> Result<Option<Found>> {
    let (subfolder_paths, loose): (Vec<_>, Vec<_>) = visible_entries(folder)?
        .into_iter()
        .partition(|path| path.is_dir());
    let mut subfolders = Vec::new();
    let mut skipped = Vec::new();
    for path in subfolder_paths {
        let mut files = Vec::new();
        add_files(&path, 0, &mut files)?;
        let (images, others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_image(file));
        skipped.extend(others);
        subfolders.push(Subfolder {
            name: name_of(&path),
            path,
            images,
        });
    }
    let mut images: Vec<PathBuf> = subfolders
        .iter()
        .flat_map(|subfolder| subfolder.images.clone())
        .collect();
    let is_labelled = !images.is_empty();
    let (loose_images, others): (Vec<_>, Vec<_>) = loose
        .into_iter()
        .partition(|path| !is_labelled && is_image(path));
    images.extend(loose_images);
    skipped.extend(others);
    if images.is_empty() {
        return Ok(None);
    }
    let filled = subfolders.iter().filter(|own| !own.images.is_empty());
    let filled: Vec<&Subfolder> = filled.collect();
    #[cfg(feature = "tables")]
    let tables: Vec<String> = match ImageTable::in_folder(folder, filled.len() > 1, request)[..] {
        [ref only] => return only.read_among(&images, request).map(Some),
        ref several => several.iter().map(ImageTable::name).collect(),
    };
    #[cfg(not(feature = "tables"))]
    let tables: Vec<String> = Vec::new();
    check_skipped(&skipped, images.len())?;
    if let Some(found) = with_masks(&filled, request) {
        return Ok(Some(found));
    }
    if !tables.is_empty() {
        return Ok(Some(with_several_tables(images, &tables)));
    }

    let names = subfolders
        .iter()
        .filter(|subfolder| !subfolder.images.is_empty())
        .map(|subfolder| subfolder.name.as_str());
    let classes = is_labelled.then(|| request.classes_for(names));
    let labels = match &classes {
        Some(classes) => labels(&subfolders, classes),
        None => Err(anyhow!(
            "labels are needed, so put the images of each class into a subfolder of its name, \
             or give as `data` a table that names each image and its label"
        )),
    };
    let notice = |first: &PathBuf| {
        let count = skipped.len();
        format!(
            "files that are no JPEG or PNG image of a class are skipped: {count}, such as {}",
            name_of(first)
        )
    };
    let images = Images {
        source: ImageSource::Files(images.into()),
        answers: ImageAnswers::classes(labels, is_labelled),
    };
    Ok(Some(Found {
        classes,
        notices: skipped.first().map(notice).into_iter().collect(),
        ..Found::new(images)
    }))
}

/// Returns the images of one subfolder with the masks of the other, if their names show that.
fn with_masks(subfolders: &[&Subfolder], request: &Request) -> Option<Found> {
    let named = |names: &[&str]| subfolders.iter().find(|own| has_word(&own.name, names));
    let images = named(&IMAGE_NAMES)?;
    let masks = named(&MASK_NAMES)?;
    let are_classes = request.options.classes.contains(&masks.name);
    if subfolders.len() != 2 || images.path == masks.path || are_classes {
        return None;
    }
    let paired = masks::pair((&images.path, &images.images), (&masks.path, &masks.images));
    let notice = format!(
        "the masks in '{}' label the images in '{}'",
        masks.name, images.name
    );
    Some(Found {
        notices: vec![notice],
        ..Found::new(Images {
            source: ImageSource::Files(images.images.clone().into()),
            answers: match paired {
                Ok(paths) => ImageAnswers::Masks(paths),
                Err(error) => ImageAnswers::classes(Err(error), true),
            },
        })
    })
}

/// Returns images for a job that needs no labels, as it is unclear which table has those.
fn with_several_tables(images: Vec<PathBuf>, tables: &[String]) -> Found {
    let doubt = anyhow!(
        "the labels may be in any of the tables {}; give one of them as `data`",
        listed(tables)
    );
    Found::new(Images {
        source: ImageSource::Files(images.into()),
        answers: ImageAnswers::classes(Err(doubt), true),
    })
}

/// Adds every file below a folder.
fn add_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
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

/// Refuses to leave out images, unless they are as few as previews and logos are.
fn check_skipped(skipped: &[PathBuf], read: usize) -> Result<()> {
    let unread: Vec<&PathBuf> = skipped
        .iter()
        .filter(|path| has_extension(path, &UNREAD_EXTENSIONS))
        .collect();
    ensure!(
        unread.len() <= (read / 100).max(2),
        "{} of its images, such as {}, are no JPEG or PNG; convert them, or move them away",
        unread.len(),
        unread[0].display()
    );
    let loose: Vec<&PathBuf> = skipped.iter().filter(|path| is_image(path)).collect();
    ensure!(
        loose.len() < (read / 2).max(8),
        "it holds {} images itself, such as {}, and {read} in subfolders; keep either, or name \
         one subfolder",
        loose.len(),
        name_of(loose[0])
    );
    Ok(())
}

/// Returns each image's class. An error here stops only the jobs that need labels.
fn labels(subfolders: &[Subfolder], classes: &Classes) -> Result<Array> {
    let numbering = classes.numbering();
    let are_known = subfolders
        .iter()
        .all(|subfolder| numbering.get(&subfolder.name).is_some());
    if classes.source == ClassSource::Sorted || !are_known {
        check_are_classes(subfolders)?;
    }
    if let Some(empty) = subfolders
        .iter()
        .find(|subfolder| subfolder.images.is_empty())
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
        .filter(|subfolder| !subfolder.images.is_empty())
    {
        labels.resize(
            labels.len() + subfolder.images.len(),
            classes.number(&numbering, &subfolder.name)?,
        );
    }
    Ok(Array::Loaded(Tensor::vector(&labels)))
}

/// Refuses subfolders that divide the data by something other than its classes.
fn check_are_classes(subfolders: &[Subfolder]) -> Result<()> {
    let filled: Vec<&Subfolder> = subfolders
        .iter()
        .filter(|subfolder| !subfolder.images.is_empty())
        .collect();
    let has_word = |subfolder: &Subfolder, words: &[&str]| has_word(&subfolder.name, words);
    let inner_names = |subfolder: &Subfolder| -> BTreeSet<String> {
        let inner = subfolder.images.iter().filter_map(|image| {
            image
                .strip_prefix(&subfolder.path)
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
