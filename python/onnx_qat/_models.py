"""The forms in which a model is given."""

import os
from typing import Any, Protocol, TypeAlias

from onnx_qat._options import PathLike
from onnx_qat.errors import InvalidModelError


class ModelProto(Protocol):
    """What is needed of an `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


Model: TypeAlias = PathLike | bytes | ModelProto


def is_path(value: Any) -> bool:
    """Whether a value names a file or a folder."""
    return isinstance(value, str | os.PathLike)


def serialized(keyword: str, model: Any) -> bytes:
    """Returns the contents of the file that would hold a model."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not hasattr(model, "SerializeToString"):
        raise InvalidModelError(f"`{keyword}` is a {type(model).__name__}, but must be a path, bytes or a ModelProto")
    try:
        return model.SerializeToString()
    except Exception as error:
        raise InvalidModelError(
            f"`{keyword}` cannot be serialized ({error}); save one of over 2 GB with external data, and give its path"
        ) from error
