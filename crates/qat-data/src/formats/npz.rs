//! numpy's format for named arrays: a zip archive of `NAME.npy` files.

use std::io::{self, Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use qat_graph::Tensor;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, System, ZipArchive, ZipWriter};

use super::payload::DAMAGED;
use super::{PICKLED, npy};
use crate::array::{Array, Named, Region};

/// Arrays this long may pass 4 GiB once widened, which needs zip64.
const LARGE_ELEMENTS: usize = 1 << 28;

pub(super) fn read(file: impl Read + Seek, whole: Option<Region>) -> Result<Vec<Named>> {
    let mut archive = ZipArchive::new(file).with_context(|| format!("cannot read it as .npz; {DAMAGED}"))?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let Some(Ok(entry)) = archive.name_for_index(index) else { continue };
        ensure!(!entry.ends_with("/data.pkl"), PICKLED);
        let name = entry.strip_suffix(".npy").unwrap_or(&entry).to_owned();
        let entry = archive.by_index(index).context("cannot unpack it; save it with numpy.savez or savez_compressed");
        let array = entry.and_then(|mut entry| {
            let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored);
            let region = whole.clone().zip(start).and_then(|(whole, start)| whole.part(start, entry.size()));
            let array = npy::read(&mut entry, region)?;
            if matches!(array, Array::OnDisk(..)) {
                // Reaching the end verifies the checksum.
                io::copy(&mut io::BufReader::with_capacity(1 << 20, entry), &mut io::sink()).context(DAMAGED)?;
            }
            Ok(array)
        });
        arrays.push(Named::new(&name, array));
    }
    Ok(arrays)
}

/// Writes an uncompressed `.npz` with the arrays in this order. The same arrays give the same bytes. Types that numpy
/// lacks are written as [`DType::widened`](qat_graph::DType::widened).
pub fn write_npz(writer: impl Write + Seek, arrays: &[(String, Tensor)]) -> Result<()> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .last_modified_time(DateTime::default())
        .system(System::Unix);
    let mut archive = ZipWriter::new(writer);
    for (name, tensor) in arrays {
        let failed = || format!("cannot write the array '{name}'");
        let options = options.large_file(tensor.len() >= LARGE_ELEMENTS);
        archive.start_file(format!("{name}.npy"), options).with_context(failed)?;
        npy::write(&mut archive, tensor).with_context(failed)?;
    }
    Ok(archive.finish()?.flush()?)
}
