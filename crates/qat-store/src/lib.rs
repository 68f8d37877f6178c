//! What lies on disk: artifact folders, checkpoints and exported models. No write leaves half a file.
//!
//! Internal to `qat`: this crate has no stable API.

mod atomic;
mod checkpoint;
mod contents;
mod folder;
mod lock;
pub mod ort;

use anyhow::Context;

pub use atomic::{Staging, ensure_data_file_is_free, ensure_distinct, ensure_room, is_stream, write_file, write_model};
pub use checkpoint::{Checkpoint, Header, History, Property};
pub use contents::describe_contents;
pub use folder::{Folder, GraphFile, OtherTraining};
pub use lock::Lock;

/// The version of artifact folders and checkpoints. Every later release must open those of every earlier one.
pub const FORMAT_VERSION: u32 = 1;

#[derive(serde::Deserialize)]
struct Versioned {
    format_version: u32,
}

/// Refuses JSON whose `format_version` is newer than ours.
fn ensure_not_newer(json: &[u8]) -> anyhow::Result<()> {
    match serde_json::from_slice(json) {
        Ok(Versioned { format_version }) if format_version > FORMAT_VERSION => anyhow::bail!(
            "it has format version {format_version}, and this release reads up to {FORMAT_VERSION}; upgrade qat"
        ),
        _ => Ok(()),
    }
}

/// Reads JSON that has a `format_version`, and refuses a newer one before looking at the rest.
fn parse_versioned<T: serde::de::DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    const DAMAGED: &str = "it is damaged; restore it, or generate or train again";
    serde_json::from_slice::<Versioned>(json).context(DAMAGED)?;
    ensure_not_newer(json)?;
    serde_json::from_slice(json).context(DAMAGED)
}

/// The reverse of [`parse_versioned`].
#[derive(serde::Serialize)]
struct WithVersion<'a, T> {
    format_version: u32,
    #[serde(flatten)]
    content: &'a T,
}

fn with_version<T>(content: &T) -> WithVersion<'_, T> {
    WithVersion { format_version: FORMAT_VERSION, content }
}
