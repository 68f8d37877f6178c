//! Runs a model in the user's own onnxruntime, with its default settings.
//!
//! [`Library`] finds and loads the shared library at run time, and opens a [`Session`] on a model.
//! Their errors have the kind [`Engine`](qat_base::ErrorKind::Engine).
//!
//! Internal to `qat`: this crate has no stable API.

mod library;
mod session;
mod values;

pub use library::Library;
pub use session::{Inputs, Session};
