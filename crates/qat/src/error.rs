//! The one error type.

use std::fmt;

/// Why something failed. The message names the file, node or tensor, and what to do where that is known.
pub struct Error(String);

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The message itself, so that `unwrap` and a `main` that returns an error stay readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Runs the body of a public function. The internal error type stays out of the public API.
pub(crate) fn public<T>(body: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
    body().map_err(|error| Error(format!("{error:#}")))
}
