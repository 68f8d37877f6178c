//! One file for each format of arrays, and the choice among all formats.

#[cfg(feature = "images")]
pub mod idx;
mod npy;
#[cfg(feature = "npz")]
pub mod npz;
pub mod payload;
mod safetensors;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::DataOptions;
use crate::array::{Named, Region};
use crate::arrays::Arrays;
use crate::contents::{Found, Kind, Request};

const ADVICE: &str = "give an .npz, .safetensors, .csv, .tsv, .jsonl or .txt file, an IDX image file, or a folder of \
                      images or .npy files";
const PICKLED: &str =
    "it is a Python pickle, which could run any code and is never loaded; save its arrays with numpy.savez";
const GZIP: &[u8] = &[0x1f, 0x8b];
pub const JSON_LINES: [&str; 2] = ["jsonl", "ndjson"];

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|own| known.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

pub fn is_plain_text(path: &Path) -> bool {
    has_extension(path, &["txt"])
}

/// Tables are told by their extension, and the other files by their content.
fn kind_of_file(path: &Path, start: &[u8]) -> Kind {
    if has_extension(path, &["csv", "tsv"]) || has_extension(path, &JSON_LINES) || is_plain_text(path) {
        Kind::Table
    } else if !safetensors::recognizes(start) && (start.starts_with(GZIP) || start.starts_with(&[0, 0])) {
        Kind::Images
    } else {
        Kind::Arrays
    }
}

/// It takes nothing from a pipe.
pub fn kind_of(path: &Path, options: &DataOptions) -> Result<Kind> {
    match path {
        _ if path.is_dir() => Ok(if array_files(path)?.is_empty() { Kind::Images } else { Kind::Arrays }),
        _ if path.is_file() => Ok(kind_of_file(path, open(path, options)?.0.fill_buf()?)),
        _ => Ok(kind_of_file(path, &[])),
    }
}

/// Reads a file or a folder with the reader for its format.
pub fn read(path: &Path, request: &Request) -> Result<(Kind, Found)> {
    let options = request.options;
    if path.is_dir() {
        return read_folder(path, request);
    }
    let (mut file, region) = open(path, options)?;
    let kind = kind_of_file(path, file.fill_buf()?);
    let found = match (kind, file.fill_buf()?) {
        (_, []) => bail!("the file is empty; {ADVICE}"),
        #[cfg(feature = "text")]
        (Kind::Table, _) if options.tokenizer.is_some() => crate::text::read(path, file, request)?,
        #[cfg(not(feature = "text"))]
        (Kind::Table, _) if options.tokenizer.is_some() => bail!("reading it needs the feature 'text'"),
        #[cfg(feature = "tables")]
        (Kind::Table, _) => crate::table::read(path, file, request)?,
        #[cfg(not(feature = "tables"))]
        (Kind::Table, _) => bail!("reading it needs the feature 'tables'"),
        #[cfg(feature = "images")]
        (Kind::Images, _) => idx::read_images(path, file, region)?,
        #[cfg(not(feature = "images"))]
        (Kind::Images, _) => bail!("reading it needs the feature 'images'"),
        #[cfg(feature = "npz")]
        (_, [b'P', b'K', 3 | 5, ..]) => Arrays::found(npz::read(file, region)?),
        #[cfg(not(feature = "npz"))]
        (_, [b'P', b'K', 3 | 5, ..]) => bail!("reading it needs the feature 'npz'"),
        (_, start) if safetensors::recognizes(start) => Arrays::found(safetensors::read(file, region)?),
        (_, start) if start.starts_with(npy::MAGIC) => {
            Arrays::found(vec![Named::new("arr_0", Ok(npy::read(&mut file, region)?))])
        }
        (_, [0x80, 2..=5, ..]) => bail!(PICKLED),
        (_, start) => {
            bail!("its format is unknown (it starts with \"{}\"); {ADVICE}", start[..start.len().min(8)].escape_ascii())
        }
    };
    Ok((kind, found))
}

/// The region has a handle of its own, as a clone would share the reader's position.
fn open(path: &Path, options: &DataOptions) -> Result<(BufReader<File>, Option<Region>)> {
    let open = || File::open(path).context("cannot open the data file");
    let region = if path.is_file() { Region::whole(open()?, options.most_loaded_bytes) } else { None };
    Ok((BufReader::new(open()?), region))
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Sorted, and without what archivers, notebooks and file managers leave behind.
pub fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.retain(|path| {
        !name_of(path).starts_with('.') && !["__MACOSX", "__pycache__", "@eaDir"].contains(&&*name_of(path))
    });
    paths.sort();
    Ok(paths)
}

fn array_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = visible_entries(folder)?;
    files.retain(|path| has_extension(path, &["npy"]) && path.is_file());
    Ok(files)
}

fn read_folder(folder: &Path, request: &Request) -> Result<(Kind, Found)> {
    #[cfg(feature = "images")]
    let images = crate::images::read_folder(folder, request);
    #[cfg(not(feature = "images"))]
    let images: Result<Option<Found>> =
        Err(anyhow::anyhow!("the folder holds no .npy file, and images need the feature 'images'"));
    let files = array_files(folder)?;
    match (files.first(), images) {
        (None, images) => {
            let found =
                images?.with_context(|| format!("the folder holds no .npy file, and no JPEG or PNG image; {ADVICE}"));
            Ok((Kind::Images, found?))
        }
        // An image beside arrays is a preview, but folders of them may be the data.
        (Some(array), Ok(Some(found))) if found.classes.is_some() => {
            bail!(
                "the folder holds both arrays, such as {}, and folders of images; keep only one kind in it",
                array.display()
            )
        }
        _ => {
            let arrays = files.iter().map(|path| array_in_file(path, request.options)).collect();
            Ok((Kind::Arrays, Found { files, ..Arrays::found(arrays) }))
        }
    }
}

/// Returns the array of an `.npy` file, under the file's name.
fn array_in_file(path: &Path, options: &DataOptions) -> Named {
    let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let may_hold_pixels = File::open(path).is_ok_and(|mut file| npy::promises_pixels(&mut file));
    let path = path.to_owned();
    let options = options.clone();
    Named::lazy(&name, may_hold_pixels, move || {
        open(&path, &options).and_then(|(mut file, region)| npy::read(&mut file, region))
    })
}
