//! IDX, the format of MNIST: two zero bytes, a type, a rank, big-endian 32-bit sizes, and the
//! elements.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use qat_base::{ErrorKind, WithKind};
use qat_graph::DType;

use super::{ADVICE, GZIP};
use crate::array::{Array, ArrayLayout, FileRegion};
use crate::contents::Found;
use crate::files::name_of;
use crate::images::{ImageAnswers, ImageSource, Images};
use crate::payload::DAMAGED;

/// The code of the only element type that is read.
const UNSIGNED_BYTE: u8 = 0x08;

/// Reads an IDX array, gzipped or not.
pub fn read_idx(bytes: &[u8]) -> Result<qat_graph::Tensor> {
    read_array(bytes, None)
        .and_then(|array| array.load())
        .with_kind(ErrorKind::InvalidData)
}

/// Reads an IDX file of images, and the labels beside it if there are any.
pub(super) fn read_images(
    path: &Path,
    file: impl BufRead,
    region: Option<FileRegion>,
) -> Result<Found> {
    let pixels = read_array(file, region)?;
    if let [count] = pixels.shape() {
        let name = name_of(path)
            .replace("labels", "images")
            .replace("idx1", "idx3");
        let hint = if name == name_of(path) {
            String::new()
        } else {
            format!(" ({name})")
        };
        bail!(
            "it is an IDX file of {count} labels; give the images file{hint}, and its labels are \
             found beside it"
        );
    }
    let found = find_labels(path);
    let labels_file = found.as_ref().ok().cloned();
    let labels = found.and_then(|labels| {
        read_labels(&labels, pixels.shape()[0])
            .with_context(|| format!("cannot use its labels, {}", labels.display()))
    });
    let images = Images {
        source: ImageSource::Pixels(pixels),
        answers: ImageAnswers::classes(labels, labels_file.is_some()),
    };
    Ok(Found {
        files: Vec::from_iter(labels_file),
        ..Found::new(images)
    })
}

/// Finds the file of labels that belongs to these images, by MNIST's names.
fn find_labels(images: &Path) -> Result<PathBuf> {
    let own = name_of(images);
    let Some((before, after)) = own.rsplit_once("images") else {
        bail!(
            "labels are needed, but the file's name does not tell where they are; name the two \
             files as MNIST does, NAME-images-idx3-ubyte and NAME-labels-idx1-ubyte"
        )
    };
    let name = format!(
        "{before}labels{}",
        ["idx2", "idx3", "idx4"]
            .iter()
            .fold(after.to_owned(), |s, idx| s.replace(idx, "idx1"))
    );
    let other = name
        .strip_suffix(".gz")
        .map_or_else(|| format!("{name}.gz"), str::to_owned);
    let candidates = [&name, &other].map(|name| images.with_file_name(name));
    candidates
        .into_iter()
        .find(|path| path.is_file())
        .with_context(|| {
            format!(
                "labels are needed, but neither {name} nor {other} lies beside it; put one in the \
             same folder"
            )
        })
}

fn read_labels(path: &Path, images: usize) -> Result<Array> {
    let labels = read_array(BufReader::new(File::open(path)?), None)?;
    ensure!(
        labels.shape() == [images],
        "it has shape {:?}, but {images} images need [{images}]; use the labels that came with \
         these images",
        labels.shape()
    );
    Ok(labels)
}

fn read_array(mut file: impl BufRead, region: Option<FileRegion>) -> Result<Array> {
    if file.fill_buf()?.starts_with(GZIP) {
        parse(MultiGzDecoder::new(file), None)
    } else {
        parse(file, region)
    }
}

fn parse(mut reader: impl Read, region: Option<FileRegion>) -> Result<Array> {
    let mut word = || {
        let mut bytes = [0; 4];
        reader
            .read_exact(&mut bytes)
            .map(|()| bytes)
            .with_context(|| format!("cannot read an IDX header; {DAMAGED}"))
    };
    let rank = match word()? {
        [0, 0, UNSIGNED_BYTE, rank @ 1..=4] => rank,
        [0, 0, kind @ (0x09 | 0x0b..=0x0e), _] => {
            bail!(
                "its IDX element type is {kind:#04x}, but only unsigned bytes (0x08) are read; \
                 convert it to .npz"
            )
        }
        start => {
            bail!(
                "it is not an IDX file of images or labels (it starts with \"{}\"); {ADVICE}",
                start.escape_ascii()
            )
        }
    };
    let shape = (0..rank)
        .map(|_| Ok(u32::from_be_bytes(word()?) as usize))
        .collect::<Result<Vec<_>>>()?;
    let region = region.map(|region| region.after(4 + 4 * u64::from(rank)));
    Array::read(
        &mut reader,
        ArrayLayout {
            dtype: DType::UInt8,
            shape,
            big_endian: false,
        },
        region,
    )
}
