//! Tells whether files or models are the same, on different machines or in different runs.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_graph::Model;

/// Returns the size and the checksum of these files together, in words. A pipe counts as empty, as
/// it can be read only once.
pub fn describe_contents(files: &[PathBuf]) -> Result<String> {
    let mut sum = crc32fast::Hasher::new();
    let mut size = 0;
    for path in files.iter().filter(|path| path.is_file()) {
        size +=
            add_file(&mut sum, path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(describe(size, sum))
}

/// Returns the size and the checksum that a model's files would have, in words.
pub fn describe_model(model: &Model) -> Result<String> {
    let encoded = qat_onnx::encode_in_pieces(model, "")?;
    let mut sum = crc32fast::Hasher::new();
    let mut size = 0;
    for piece in encoded.model.iter().chain(encoded.data.iter().flatten()) {
        sum.update(piece);
        size += piece.len();
    }
    Ok(describe(size, sum))
}

fn describe(size: usize, sum: crc32fast::Hasher) -> String {
    format!("{size} bytes with the checksum {:08x}", sum.finalize())
}

/// Adds a file's bytes to a checksum, and returns their number.
fn add_file(sum: &mut crc32fast::Hasher, path: &Path) -> io::Result<usize> {
    let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
    let mut size = 0;
    loop {
        let bytes = file.fill_buf()?;
        let length = bytes.len();
        if length == 0 {
            return Ok(size);
        }
        sum.update(bytes);
        file.consume(length);
        size += length;
    }
}
