//! The one error type.

use std::{fmt, io};

use qat_base::ErrorKind;
use qat_base::error::{find, innermost};
use qat_data::NotFiniteSample;
use qat_passes::normalize::Unsupported;
use qat_runtime::{NotFiniteGradient, NotFiniteLoss, OutOfMemory};

/// Why something failed.
///
/// It displays as one message, which names the file, node or tensor, and what to do where that is
/// known. A program should go by its [`kind`](Error::kind), as messages may change.
///
/// ```
/// let error = qat::Dataset::open("no such file.npz").unwrap_err();
/// assert_eq!(error.kind(), qat::ErrorKind::Io);
/// let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
/// assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
/// ```
pub struct Error {
    kind: ErrorKind,
    inner: anyhow::Error,
}

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Returns what went wrong, as far as a caller can act on it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.inner)
    }
}

/// Shows the message itself, so that `unwrap` and a `main` that returns an error stay readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    /// Returns the first cause, such as the operating system's error. The message ends with it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match os_error(&self.inner) {
            Some(cause) => Some(cause),
            None => innermost(&self.inner).chain().skip(1).last(),
        }
    }
}

/// Runs the body of a public function, and keeps the internal error type out of the public API.
///
/// An error whose causes tell no kind gets `usual_kind`: that of what the function mainly works on.
pub(crate) fn public<T>(
    usual_kind: ErrorKind,
    body: impl FnOnce() -> anyhow::Result<T>,
) -> Result<T> {
    body().map_err(|inner| Error {
        kind: kind_of(&inner).unwrap_or(usual_kind),
        inner,
    })
}

/// Passes on a cancellation, and leaves any other error to the caller, who can do without the
/// result.
pub(crate) fn unless_cancelled<T>(outcome: anyhow::Result<T>) -> anyhow::Result<anyhow::Result<T>> {
    match outcome {
        Err(error) if ErrorKind::of(&error) == Some(ErrorKind::Cancelled) => Err(error),
        other => Ok(other),
    }
}

/// A cause of a known type tells more than a kind that a stage gave to all of its errors.
fn kind_of(error: &anyhow::Error) -> Option<ErrorKind> {
    if find::<OutOfMemory>(error).is_some() {
        Some(ErrorKind::OutOfMemory)
    } else if find::<NotFiniteSample>(error).is_some() {
        Some(ErrorKind::InvalidData)
    } else if find::<NotFiniteLoss>(error).is_some() || find::<NotFiniteGradient>(error).is_some() {
        Some(ErrorKind::Diverged)
    } else if find::<Unsupported>(error).is_some() {
        Some(ErrorKind::UnsupportedModel)
    } else if os_error(error).is_some() {
        Some(ErrorKind::Io)
    } else {
        ErrorKind::of(error)
    }
}

/// Finds an error of the operating system. Decoders use the same type for malformed input.
fn os_error(error: &anyhow::Error) -> Option<&io::Error> {
    let mut causes = innermost(error)
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.find(|cause| cause.raw_os_error().is_some())
}
