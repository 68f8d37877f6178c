//! One file for each format of arrays, and the choice among all formats.

#[cfg(feature = "images")]
pub mod idx;
pub mod npy;
#[cfg(feature = "npz")]
pub mod npz;
mod safetensors;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::array::{FileRegion, NamedArray};
use crate::arrays::Arrays;
use crate::contents::Found;
use crate::encoding::read_text;
use crate::files::{has_extension, is_image, is_plain_text, is_table, visible_entries};
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::DataKind;
use crate::request::Request;
use crate::sample_files::{self, Listing};
#[cfg(all(feature = "images", feature = "tables"))]
use crate::table::ImageTable;

/// What to say of data in no known format.
const ADVICE: &str = "give an .npz, .safetensors, .csv, .tsv, .jsonl or .txt file, an IDX image file, or a \
         folder of images, of recordings or of .npy, .npz, .pb or .raw files";
/// What to say of a pickle.
const PICKLED: &str = "it is a Python pickle, which could run any code and is never loaded; save its arrays \
         with numpy.savez";
/// The first bytes of a gzip file.
const GZIP: &[u8] = &[0x1f, 0x8b];

/// Tells the kind of a file that starts with these bytes. Tables are told by their extension, and
/// the other files by their content.
fn kind_of_file(path: &Path, start: &[u8]) -> DataKind {
    if is_table(path) || is_plain_text(path) {
        DataKind::Table
    } else if !safetensors::recognizes(start)
        && (start.starts_with(GZIP) || start.starts_with(&[0, 0]))
    {
        DataKind::Images
    } else {
        DataKind::Arrays
    }
}

/// Tells the kind of the data at a path. It reads nothing from a pipe.
pub fn kind_of(path: &Path, options: &DataOptions, config: &ModelConfig) -> Result<DataKind> {
    #[cfg(feature = "audio")]
    if recordings_at(path, config).is_some() {
        return Ok(DataKind::Audio);
    }
    if path.is_dir() {
        return Ok(if has_arrays(path, &Listing::of(path)?) {
            DataKind::Arrays
        } else {
            DataKind::Images
        });
    }
    if sample_files::is_one_sample(path) || read_list(path).is_some() {
        return Ok(DataKind::Arrays);
    }
    #[cfg(all(feature = "images", feature = "tables"))]
    if ImageTable::at(path, options, config).is_some() {
        return Ok(DataKind::Images);
    }
    #[cfg(not(all(feature = "images", feature = "tables")))]
    let _ = config;
    if path.is_file() {
        let (mut file, _) = open(path, options)?;
        return Ok(kind_of_file(path, file.fill_buf()?));
    }
    Ok(kind_of_file(path, &[]))
}

/// Reads a file or a folder with the reader for its format.
pub fn read(path: &Path, request: &Request) -> Result<(DataKind, Found)> {
    let options = request.options;
    #[cfg(feature = "audio")]
    if let Some(listing) = recordings_at(path, request.config) {
        return Ok((DataKind::Audio, listing.read(request)?));
    }
    if path.is_dir() {
        return read_folder(path, request);
    }
    if sample_files::is_one_sample(path) {
        return Ok((DataKind::Arrays, sample_files::read_one(path)?));
    }
    if let Some(found) = read_list(path) {
        return Ok((DataKind::Arrays, found?));
    }
    #[cfg(all(feature = "images", feature = "tables"))]
    if let Some(table) = ImageTable::at(path, request.given, request.config) {
        return Ok((DataKind::Images, table.read(request)?));
    }
    let (mut file, region) = open(path, options)?;
    let kind = kind_of_file(path, file.fill_buf()?);
    let found = match (kind, file.fill_buf()?) {
        (_, []) => bail!("the file is empty; {ADVICE}"),
        #[cfg(feature = "text")]
        (DataKind::Table, _) if options.tokenizer.is_some() => {
            crate::text::read(path, file, request)?
        }
        #[cfg(not(feature = "text"))]
        (DataKind::Table, _) if options.tokenizer.is_some() => {
            bail!("reading it needs the feature 'text'")
        }
        #[cfg(feature = "tables")]
        (DataKind::Table, _) => crate::table::read(path, file, request)?,
        #[cfg(not(feature = "tables"))]
        (DataKind::Table, _) => bail!("reading it needs the feature 'tables'"),
        #[cfg(feature = "images")]
        (DataKind::Images, _) => idx::read_images(path, file, region)?,
        #[cfg(not(feature = "images"))]
        (DataKind::Images, _) => bail!("reading it needs the feature 'images'"),
        #[cfg(feature = "npz")]
        (_, [b'P', b'K', 3 | 5, ..]) => Arrays::found(npz::read(file, region)?),
        #[cfg(not(feature = "npz"))]
        (_, [b'P', b'K', 3 | 5, ..]) => bail!("reading it needs the feature 'npz'"),
        (_, start) if safetensors::recognizes(start) => {
            Arrays::found(safetensors::read(file, region)?)
        }
        (_, start) if start.starts_with(npy::MAGIC) => Arrays::found(vec![NamedArray::new(
            "arr_0",
            Ok(npy::read(&mut file, region)?),
        )]),
        (_, [0x80, 2..=5, ..]) => bail!(PICKLED),
        (_, start) => {
            bail!(
                "its format is unknown (it starts with \"{}\"); {ADVICE}",
                start[..start.len().min(8)].escape_ascii()
            )
        }
    };
    Ok((kind, found))
}

/// Lists the recordings at a path, if it holds any. Unless the model takes audio, a large folder of
/// images is not searched for them, and a table that names some stays one of features or texts.
#[cfg(feature = "audio")]
fn recordings_at(path: &Path, config: &ModelConfig) -> Option<crate::audio::Listing> {
    use crate::audio::{Listing, starts_with_recording};
    let may_hold_any = config.takes_audio() || starts_with_recording(path);
    may_hold_any.then(|| Listing::of(path))?
}

/// Opens a file for reading in order, and unless it is a pipe, as a region too. The region has a
/// handle of its own, as a clone would share the reader's position.
fn open(path: &Path, options: &DataOptions) -> Result<(BufReader<File>, Option<FileRegion>)> {
    let open = || File::open(path).context("cannot open the data file");
    let region = if path.is_file() {
        FileRegion::whole(open()?, options.most_loaded_bytes)
    } else {
        None
    };
    Ok((BufReader::new(open()?), region))
}

/// Reads a text that lists the files of the samples. Returns `None` for any other file.
fn read_list(path: &Path) -> Option<Result<Found>> {
    const MAX_BYTES: u64 = 64 << 20;
    let is_small = path
        .metadata()
        .is_ok_and(|found| found.is_file() && found.len() <= MAX_BYTES);
    let text = (is_plain_text(path) && is_small).then(|| read_text(path).ok())??;
    sample_files::read_list(path, &text)
}

/// Whether a folder is one of arrays. A stray file beside images does not make it one.
fn has_arrays(folder: &Path, listing: &Listing) -> bool {
    let files = listing.loose.len() + listing.nested().count();
    let has_npy = listing
        .loose
        .iter()
        .any(|path| has_extension(path, &["npy"]));
    has_npy || files > 0 && count_images(folder) <= files
}

/// Counts the images in a folder and in those directly below it.
fn count_images(folder: &Path) -> usize {
    let entries = |folder: &Path| visible_entries(folder).unwrap_or_default();
    let own = entries(folder);
    let nested = own
        .iter()
        .filter(|path| path.is_dir())
        .flat_map(|path| entries(path));
    nested.filter(|path| is_image(path)).count() + own.iter().filter(|path| is_image(path)).count()
}

/// Reads a folder of arrays or of images.
fn read_folder(folder: &Path, request: &Request) -> Result<(DataKind, Found)> {
    #[cfg(feature = "images")]
    let images = crate::images::read_folder(folder, request);
    #[cfg(not(feature = "images"))]
    let images: Result<Option<Found>> = Err(anyhow::anyhow!(
        "the folder holds no .npy file, and images need the feature 'images'"
    ));
    let listing = Listing::of(folder)?;
    if !has_arrays(folder, &listing) {
        let found = images?.with_context(|| {
            format!("the folder holds no .npy file, and no JPEG or PNG image; {ADVICE}")
        });
        return Ok((DataKind::Images, found?));
    }
    // An image beside arrays is a preview, but folders of them may be the data.
    if let (Some(array), Ok(Some(found))) = (listing.loose.first(), images)
        && found.classes.is_some()
    {
        bail!(
            "the folder holds both arrays, such as {}, and folders of images; keep only one \
             kind in it",
            array.display()
        );
    }
    Ok((
        DataKind::Arrays,
        sample_files::read_folder(folder, &listing, request)?,
    ))
}
