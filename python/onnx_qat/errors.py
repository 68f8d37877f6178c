"""The exceptions. Each has a message that names the file, node or tensor, and what to do where that is known."""


class Error(Exception):
    """The base of all exceptions of this package."""


class InvalidOptionError(Error, ValueError, TypeError):
    """An option or argument is unknown or out of range, names nothing, or contradicts another."""


class UnknownNameError(Error, KeyError):
    """No parameter, property or value has this name."""

    __str__ = Error.__str__


class InvalidModelError(Error, ValueError):
    """The model is not valid ONNX, or does not suit the job."""


class UnsupportedModelError(Error, NotImplementedError):
    """The model has operators or attributes that are not supported."""


class InvalidDataError(Error, ValueError):
    """The data cannot be read, is ambiguous, or does not fit the model."""


class InvalidArtifactsError(Error, ValueError):
    """An artifact folder or a checkpoint is missing, damaged, or belongs to others."""


class ConflictError(Error):
    """Going on would replace an input or earlier work, or another run is using the folder."""


class IoError(Error, OSError):
    """The operating system could not read or write a file."""


class OutOfMemoryError(Error, MemoryError):
    """The work does not fit in memory, even with one sample at a time."""


class DivergedError(Error, ArithmeticError):
    """A loss or gradient is not finite, or training has made the model far worse."""


class DeviceError(Error):
    """The device is absent, was not built in, or has failed."""


class EngineError(Error):
    """onnxruntime is missing or unsuitable, refuses a model, or computes other results with it than we do."""


def _of_kind(kind: str, message: str) -> Error:
    """Returns the exception for one of the Rust library's kinds of error."""
    exception: type[Error] = globals().get(f"{kind}Error", Error)
    return exception(message)
