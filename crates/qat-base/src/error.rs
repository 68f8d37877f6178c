//! The kinds of errors, and how an [`anyhow::Error`] carries one without a change to its message.

use std::fmt;

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or argument is out of range, names nothing, or contradicts another.
    InvalidOption,
    /// The model is not valid ONNX, or does not suit the job.
    InvalidModel,
    /// The model has operators or attributes that are not supported.
    UnsupportedModel,
    /// The data cannot be read, is ambiguous, or does not fit the model.
    InvalidData,
    /// An artifact folder or a checkpoint is missing, damaged, or belongs to others.
    InvalidArtifacts,
    /// Going on would replace an input or earlier work, or another run is using the folder.
    Conflict,
    /// The operating system could not read or write a file. The error's source is its error.
    Io,
    /// The work does not fit in memory, even with one sample at a time.
    OutOfMemory,
    /// A loss or gradient is not finite, or training has made the model far worse.
    Diverged,
    /// The device is absent, was not built in, or has failed.
    Device,
    /// The engine's library is missing or unsuitable, or the engine refuses a model or computes
    /// other results with it than we do.
    Engine,
    /// The ranks cannot reach each other or disagree, or another rank has failed.
    Ranks,
    /// The observer or the stop flag has ended the job.
    Cancelled,
}

impl ErrorKind {
    /// Makes an error of this kind, as in `ensure!(size > 0, ErrorKind::InvalidOption.error(..))`.
    pub fn error(self, message: impl Into<String>) -> anyhow::Error {
        self.wrap(anyhow::Error::msg(message.into()))
    }

    /// Gives an error this kind, unless one of its causes has a kind already.
    pub fn wrap(self, error: anyhow::Error) -> anyhow::Error {
        match Self::of(&error) {
            Some(_) => error,
            None => Classified { kind: self, error }.into(),
        }
    }

    /// Returns the kind that this error or one of its causes was given.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        find::<Classified>(error).map(|classified| classified.kind)
    }
}

/// Gives the error of a `Result` a kind.
pub trait WithKind<T> {
    /// Applies [`ErrorKind::wrap`] to the error. Look for its causes with [`find`] from then on.
    fn with_kind(self, kind: ErrorKind) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> WithKind<T> for Result<T, E> {
    fn with_kind(self, kind: ErrorKind) -> anyhow::Result<T> {
        self.map_err(|error| kind.wrap(error.into()))
    }
}

/// Returns the error with advice at the end of its message. Its kind and its causes stay.
pub fn with_advice(error: anyhow::Error, advice: String) -> anyhow::Error {
    Advised { error, advice }.into()
}

/// Returns the cause or context of this type. Unlike a downcast, it also looks behind a kind and
/// behind advice.
pub fn find<T>(error: &anyhow::Error) -> Option<&T>
where
    T: fmt::Display + fmt::Debug + Send + Sync + 'static,
{
    let behind_kind = || find(&error.downcast_ref::<Classified>()?.error);
    let behind_advice = || find(&error.downcast_ref::<Advised>()?.error);
    error
        .downcast_ref()
        .or_else(behind_kind)
        .or_else(behind_advice)
}

/// Returns the error behind any kind and advice, whose chain holds the first causes.
pub fn innermost(error: &anyhow::Error) -> &anyhow::Error {
    let behind_kind = error.downcast_ref::<Classified>().map(|own| &own.error);
    let behind_advice = error.downcast_ref::<Advised>().map(|own| &own.error);
    behind_kind.or(behind_advice).map_or(error, innermost)
}

/// An error whose message is that of another and all its causes, followed by advice.
#[derive(Debug)]
struct Advised {
    error: anyhow::Error,
    advice: String,
}

impl fmt::Display for Advised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}; {}", self.error, self.advice)
    }
}

impl std::error::Error for Advised {}

/// An error with a kind. It has the message and the causes of the error inside.
#[derive(Debug)]
struct Classified {
    kind: ErrorKind,
    error: anyhow::Error,
}

impl fmt::Display for Classified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.error)
    }
}

impl std::error::Error for Classified {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use anyhow::Context;

    use super::*;

    #[test]
    fn the_innermost_kind_holds_and_hides_neither_the_message_nor_the_cause() {
        let read = Err::<(), _>(io::Error::other("no disk")).context("cannot read d.npz");
        let step = read.with_kind(ErrorKind::InvalidData).context("step 3");
        let error = step.with_kind(ErrorKind::InvalidModel).unwrap_err();
        assert_eq!(ErrorKind::of(&error), Some(ErrorKind::InvalidData));
        assert_eq!(format!("{error:#}"), "step 3: cannot read d.npz: no disk");
        assert!(find::<io::Error>(&error).is_some());
    }
}
