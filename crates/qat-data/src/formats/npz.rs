//! numpy's format for named arrays: a zip archive of `NAME.npy` files.

use std::io::{self, Read, Seek, Write};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Tensor};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, System, ZipArchive, ZipWriter};

use super::{PICKLED, npy};
use crate::array::{Array, FileRegion, NamedArray, may_hold_pixels};
use crate::payload::DAMAGED;

/// Arrays this long may pass 4 GiB once widened, which needs zip64.
const LARGE_ELEMENTS: usize = 1 << 28;

const PACKED_OTHERWISE: &str = "cannot unpack it; save it with numpy.savez or savez_compressed";

/// An array's position in its archive, its name, and its type and shape.
type ArrayHeader = (usize, String, Result<(DType, Vec<usize>)>);

fn open<R: Read + Seek>(file: R) -> Result<ZipArchive<R>> {
    ZipArchive::new(file).with_context(|| format!("cannot read it as .npz; {DAMAGED}"))
}

/// Reads only the headers of an archive's arrays.
pub(crate) fn headers(file: impl Read + Seek) -> Result<Vec<ArrayHeader>> {
    headers_in(&mut open(file)?)
}

fn headers_in(archive: &mut ZipArchive<impl Read + Seek>) -> Result<Vec<ArrayHeader>> {
    let mut headers = Vec::new();
    for index in 0..archive.len() {
        let Some(Ok(entry)) = archive.name_for_index(index) else {
            continue;
        };
        ensure!(!entry.ends_with("/data.pkl"), PICKLED);
        let name = array_name(entry.strip_suffix(".npy").unwrap_or(&entry));
        let entry = archive.by_index(index).context(PACKED_OTHERWISE);
        headers.push((
            index,
            name,
            entry.and_then(|mut entry| npy::header(&mut entry)),
        ));
    }
    Ok(headers)
}

/// Reads the array at this position in an archive.
pub(crate) fn read_one(file: impl Read + Seek, index: usize) -> Result<Tensor> {
    unpack(&mut open(file)?, index, None)?.load()
}

/// Lists the arrays of an archive. Each is unpacked when it is first asked for.
pub(super) fn read(
    file: impl Read + Seek + Send + 'static,
    whole: Option<FileRegion>,
) -> Result<Vec<NamedArray>> {
    let mut archive = open(file)?;
    let promises_pixels = |(index, name, header): ArrayHeader| {
        let pixels = header.is_ok_and(|(dtype, shape)| may_hold_pixels(dtype, &shape));
        (index, name, pixels)
    };
    let entries = headers_in(&mut archive)?.into_iter().map(promises_pixels);
    let archive = Arc::new(Mutex::new(archive));
    let named = |(index, name, may_hold_pixels): (usize, String, bool)| {
        let archive = archive.clone();
        let whole = whole.clone();
        let load = move || {
            unpack(
                &mut archive.lock().unwrap_or_else(PoisonError::into_inner),
                index,
                whole,
            )
        };
        NamedArray::lazy(&name, may_hold_pixels, load)
    };
    Ok(entries.map(named).collect())
}

/// Reads one array. A large one that is not compressed stays on disk.
fn unpack(
    archive: &mut ZipArchive<impl Read + Seek>,
    index: usize,
    whole: Option<FileRegion>,
) -> Result<Array> {
    let mut entry = archive.by_index(index).context(PACKED_OTHERWISE)?;
    let start = entry
        .data_start()
        .filter(|_| entry.compression() == CompressionMethod::Stored);
    let region = whole
        .zip(start)
        .and_then(|(whole, start)| whole.part(start, entry.size()));
    let array = npy::read(&mut entry, region)?;
    if matches!(array, Array::OnDisk(..)) {
        // Reaching the end verifies the checksum.
        io::copy(
            &mut io::BufReader::with_capacity(1 << 20, entry),
            &mut io::sink(),
        )
        .context(DAMAGED)?;
    }
    Ok(array)
}

/// Returns the name under which an array is written. What would lead out of the folder that the
/// archive is unpacked in, on any system, is percent-encoded, and so are control characters.
fn entry_name(array: &str) -> String {
    let mut entry = String::new();
    for (at, character) in array.char_indices() {
        let is_root = character == '/' && at == 0;
        let is_drive = character == ':' && at == 1 && array[2..].starts_with(['/', '\\']);
        if is_root || is_drive || character == '\\' || character.is_control() {
            entry += &format!("%{:02X}", u32::from(character));
        } else {
            entry.push(character);
        }
    }
    let parts: Vec<&str> = entry
        .split('/')
        .map(|part| if part == ".." { "%2E%2E" } else { part })
        .collect();
    parts.join("/")
}

/// Undoes [`entry_name`]. A name that it cannot have written stays as it is.
fn array_name(entry: &str) -> String {
    let mut pieces = entry.split('%');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece
            .get(..2)
            .and_then(|digits| u8::from_str_radix(digits, 16).ok())
        {
            Some(code) => decoded += &format!("{}{}", char::from(code), &piece[2..]),
            None => decoded += &format!("%{piece}"),
        }
    }
    if entry_name(&decoded) == entry {
        decoded
    } else {
        entry.to_owned()
    }
}

/// Writes an uncompressed `.npz` with the arrays in this order. The same arrays give the same
/// bytes. Types that numpy lacks are written as [`DType::widened`].
pub fn write_npz(writer: impl Write + Seek, arrays: &[(String, Tensor)]) -> Result<()> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .last_modified_time(DateTime::default())
        .system(System::Unix);
    let mut archive = ZipWriter::new(writer);
    for (name, tensor) in arrays {
        let failed = || format!("cannot write the array '{name}'");
        let options = options.large_file(tensor.len() >= LARGE_ELEMENTS);
        archive
            .start_file(format!("{}.npy", entry_name(name)), options)
            .with_context(failed)?;
        npy::write(&mut archive, tensor).with_context(failed)?;
    }
    Ok(archive.finish()?.flush()?)
}
