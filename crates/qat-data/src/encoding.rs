//! The one place where bytes become text.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, bail};

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces. Anything else is refused with its
/// line.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line_at = |offset: usize| text[..offset].split('\n').count();
    if is_malformed {
        let line = line_at(text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!(
            "line {line} is not {}; save the file in the encoding UTF-8",
            encoding.name()
        );
    }
    if let Some(offset) = text.find('\0') {
        bail!(
            "line {} holds a NUL character, so it is no UTF-8 text; save the file in that encoding",
            line_at(offset)
        );
    }
    Ok(text)
}

/// Reads a whole file as [`decode`] does. Errors name the file.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || anyhow::Ok(decode(&std::fs::read(path)?)?.into_owned());
    read().with_context(|| format!("cannot read {}", path.display()))
}
