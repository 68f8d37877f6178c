//! Scores and times a model in the user's own onnxruntime.
//!
//! An [`EngineModel`] is a file that the engine has loaded. To score it, `split` cuts the model out
//! of the usual scoring graph, so that the loss and the metrics are the same code as without an
//! engine. [`stand_in()`] serves for a file that we cannot analyse.

mod model;
mod split;
mod stand_in;

use std::fmt;
use std::path::PathBuf;

pub use model::EngineModel;
pub use qat_onnxruntime::{Library, Session};
use serde::Serialize;
pub(crate) use split::Split;
pub use stand_in::stand_in;

/// An inference engine that can run a model in place of our own runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    /// onnxruntime's CPU provider, with its default settings. The environment variable
    /// `ORT_DYLIB_PATH` names its library; otherwise the system's loader looks for that.
    OnnxRuntime,
}

impl Engine {
    /// Names the engine's library for this process, where the environment names none. Only the first
    /// call counts.
    pub fn suggest_library(self, path: impl Into<PathBuf>) {
        Library::suggest(path.into());
    }
}

/// Every engine, in the order in which help lists them.
pub const ENGINES: [Engine; 1] = [Engine::OnnxRuntime];

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
