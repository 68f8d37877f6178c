//! Tells whether files on different machines are the same.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, Result};

/// Their size and checksum, in words. A pipe counts as empty, as it can be read only once.
pub fn describe_contents(files: &[PathBuf]) -> Result<String> {
    let (mut sum, mut size) = (crc32fast::Hasher::new(), 0);
    for path in files.iter().filter(|path| path.is_file()) {
        let mut read = || {
            let mut file = BufReader::with_capacity(1 << 18, std::fs::File::open(path)?);
            while let bytes @ [_, ..] = file.fill_buf()? {
                let length = bytes.len();
                sum.update(bytes);
                file.consume(length);
                size += length;
            }
            std::io::Result::Ok(())
        };
        read().with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(format!("{size} bytes with the checksum {:08x}", sum.finalize()))
}
