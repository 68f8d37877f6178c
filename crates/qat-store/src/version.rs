//! The version number that a manifest and a checkpoint's header start with.

use anyhow::{Context, Result, bail};
use qat_base::{ErrorKind, WithKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of artifact folders and checkpoints. Every later release must open those of every
/// earlier one.
pub const FORMAT_VERSION: u32 = 1;

/// What to say of JSON that is not what its version promises.
pub const DAMAGED: &str = "it is damaged; restore it, or generate or train again";

/// The one field that every version has.
#[derive(Deserialize)]
struct VersionOnly {
    format_version: u32,
}

/// Refuses JSON whose `format_version` is newer than ours. Anything else passes.
pub fn ensure_not_newer(json: &[u8]) -> Result<()> {
    if let Ok(VersionOnly { format_version }) = serde_json::from_slice(json)
        && format_version > FORMAT_VERSION
    {
        bail!(ErrorKind::InvalidArtifacts.error(format!(
            "it has format version {format_version}, and this release reads up to \
             {FORMAT_VERSION}; upgrade qat"
        )));
    }
    Ok(())
}

/// Reads JSON that has a `format_version`, and refuses a newer one before looking at the rest.
pub fn parse_versioned<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    parse::<VersionOnly>(json)?;
    ensure_not_newer(json)?;
    parse(json)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .context(DAMAGED)
        .with_kind(ErrorKind::InvalidArtifacts)
}

/// Puts our `format_version` before the fields of `content`, for [`parse_versioned`] to read.
pub fn with_version<T: Serialize>(content: &T) -> impl Serialize {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        format_version: u32,
        #[serde(flatten)]
        content: &'a T,
    }
    Versioned {
        format_version: FORMAT_VERSION,
        content,
    }
}
