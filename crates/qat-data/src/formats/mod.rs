//! One file for each format of arrays, and the choice among all formats.

mod idx;
mod npy;
pub mod npz;
pub mod payload;
mod safetensors;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::DataOptions;
use crate::array::{Named, Region};
use crate::images::{self, Images};
use crate::table::Table;

const ADVICE: &str =
    "give an .npz, .safetensors, .csv or .tsv file, an IDX image file, or a folder of images or .npy files";
const PICKLED: &str =
    "it is a Python pickle, which could run any code and is never loaded; save its arrays with numpy.savez";

#[derive(Debug)]
pub enum Contents {
    Named(Vec<Named>),
    Images(Images),
    Table(Box<Table>),
}

#[derive(Debug)]
pub struct Found {
    pub contents: Contents,
    /// Those that were read beside the path itself.
    pub files: Vec<PathBuf>,
    /// The names behind the labels, if they had any.
    pub classes: Vec<String>,
    pub notices: Vec<String>,
}

impl From<Contents> for Found {
    fn from(contents: Contents) -> Self {
        Self { contents, files: Vec::new(), classes: Vec::new(), notices: Vec::new() }
    }
}

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|own| known.iter().any(|known| own.eq_ignore_ascii_case(known)))
}

/// Tables are told by their extension, and the other files by their content.
pub fn read(path: &Path, options: &DataOptions) -> Result<Found> {
    if path.is_dir() {
        return read_folder(path, options);
    }
    let (mut file, region) = open(path, options)?;
    let arrays = match file.fill_buf()? {
        [] => bail!("the file is empty; {ADVICE}"),
        _ if has_extension(path, &["csv", "tsv"]) => return Table::read(file, options),
        [b'P', b'K', 3 | 5, ..] => npz::read(file, region)?,
        start if safetensors::recognizes(start) => safetensors::read(file, region)?,
        start if idx::recognizes(start) => {
            let (images, labels_file) = idx::read_images(path, file, region)?;
            return Ok(Found { files: Vec::from_iter(labels_file), ..Contents::Images(images).into() });
        }
        start if start.starts_with(npy::MAGIC) => vec![Named::new("arr_0", Ok(npy::read(&mut file, region)?))],
        [0x80, 2..=5, ..] => bail!(PICKLED),
        start => {
            bail!("its format is unknown (it starts with \"{}\"); {ADVICE}", start[..start.len().min(8)].escape_ascii())
        }
    };
    Ok(Contents::Named(arrays).into())
}

/// The region has a handle of its own, as a clone would share the reader's position.
fn open(path: &Path, options: &DataOptions) -> Result<(BufReader<File>, Option<Region>)> {
    let open = || File::open(path).context("cannot open the data file");
    let region = if path.is_file() { Region::whole(open()?, options.most_loaded_bytes) } else { None };
    Ok((BufReader::new(open()?), region))
}

fn read_folder(folder: &Path, options: &DataOptions) -> Result<Found> {
    let mut files = images::visible_entries(folder)?;
    files.retain(|path| has_extension(path, &["npy"]) && path.is_file());
    let images = images::read_folder(folder, options);
    match (files.first(), images) {
        (None, images) => {
            images?.with_context(|| format!("the folder holds no .npy file, and no JPEG or PNG image; {ADVICE}"))
        }
        // An image beside arrays is a preview, but folders of them may be the data.
        (Some(array), Ok(Some(found))) if !found.classes.is_empty() => {
            bail!(
                "the folder holds both arrays, such as {}, and folders of images; keep only one kind in it",
                array.display()
            )
        }
        _ => {
            let read = |path: &PathBuf| {
                let array = open(path, options).and_then(|(mut file, region)| npy::read(&mut file, region));
                Named::new(&path.file_stem().unwrap_or_default().to_string_lossy(), array)
            };
            Ok(Found {
                contents: Contents::Named(files.iter().map(read).collect()),
                files,
                classes: Vec::new(),
                notices: Vec::new(),
            })
        }
    }
}

/// An IDX array, gzipped or not.
pub fn read_idx(bytes: &[u8]) -> Result<qat_graph::Tensor> {
    idx::read_array(bytes, None)?.load()
}
