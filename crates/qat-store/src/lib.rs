//! What lies on disk: artifact folders, checkpoints, and models as files or folders. No write
//! leaves half a file.
//!
//! Each format has types of its own here, so that no change to a pass can change a file. The
//! module `migrations` brings the files of earlier releases up to those types.
//!
//! Internal to `qat`: this crate has no stable API.

mod atomic;
mod checkpoint;
mod contents;
mod folder;
mod header;
mod lock;
mod manifest;
mod migrations;
mod model_folder;
pub mod ort;
pub mod run;
mod version;

pub use atomic::{
    Staging, ensure_data_file_is_free, ensure_distinct, ensure_room, is_stream, write_file,
    write_model,
};
pub use checkpoint::Checkpoint;
pub use contents::{describe_contents, describe_model};
pub use folder::{Folder, GraphFile};
pub use header::{Header, History, Property};
pub use lock::Lock;
pub use model_folder::{Companions, ModelFolder};
pub use version::FORMAT_VERSION;
