//! A folder of images: with a subfolder for each class, with a table or masks, or with no labels.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use super::masks;
use super::{ImageAnswers, ImageSource, Images};
use crate::class_folders::{IMAGE_NAMES, MASK_NAMES, Subfolder, add_files, labels};
use crate::classes::listed;
use crate::contents::Found;
use crate::files::{has_extension, has_word, is_image, name_of, visible_entries};
use crate::request::Request;
#[cfg(feature = "tables")]
use crate::table::ImageTable;

/// The extensions of images in formats that cannot be decoded here.
const UNREAD_EXTENSIONS: [&str; 11] = [
    "avif", "bmp", "dcm", "gif", "heic", "jp2", "pgm", "ppm", "tif", "tiff", "webp",
];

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
            files: images,
        });
    }
    let mut images: Vec<PathBuf> = subfolders
        .iter()
        .flat_map(|subfolder| subfolder.files.clone())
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
    let filled = subfolders.iter().filter(|own| !own.files.is_empty());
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
        .filter(|subfolder| !subfolder.files.is_empty())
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
    let paired = masks::pair((&images.path, &images.files), (&masks.path, &masks.files));
    let notice = format!(
        "the masks in '{}' label the images in '{}'",
        masks.name, images.name
    );
    Some(Found {
        notices: vec![notice],
        ..Found::new(Images {
            source: ImageSource::Files(images.files.clone().into()),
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
