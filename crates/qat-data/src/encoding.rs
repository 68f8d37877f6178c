//! Decodes the user's text files, such as tables, class lists and tokenizers.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces. Anything else fails with the
/// number of the offending line.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    // A byte order mark overrides `UTF_8` here, and is stripped.
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line_at = |offset: usize| text[..offset].split('\n').count();
    if is_malformed {
        let line = line_at(text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!(
            "line {line} is not {}; save the file in the encoding UTF-8",
            encoding.name()
        );
    }
    // ASCII text in UTF-16 without a byte order mark is valid UTF-8. Only its NULs give it away.
    if let Some(offset) = text.find('\0') {
        bail!(
            "line {} holds a NUL character, so it is not UTF-8 text; save the file in that encoding",
            line_at(offset)
        );
    }
    Ok(text)
}

/// Reads to the end of an open file, as [`decode`] does.
pub fn read_all(mut file: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(decode(&bytes)?.into_owned())
}

/// Reads a whole file as [`decode`] does. Errors name the file.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || read_all(std::fs::File::open(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
