"""Reads other libraries' tensors as numpy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_qat.errors import InvalidDataError


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Returns an array, a list, or a tensor with DLPack as a numpy array, without a copy where that can be."""
    if isinstance(value, np.ndarray):
        return value
    if type(value).__name__ == "OrtValue":
        value = value.numpy()
    elif hasattr(value, "detach"):
        # PyTorch exports no tensor that has a gradient or lies on a GPU, and numpy has no bfloat16.
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    try:
        has_dlpack = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        return np.from_dlpack(value) if has_dlpack else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidDataError(f"'{name}' cannot be read as an array: {error}") from error


def as_numbers(name: str, value: Any) -> NDArray[Any]:
    """Does what `as_array` does, and refuses texts and objects."""
    array = as_array(name, value)
    if array.dtype.kind not in "biuf":
        raise InvalidDataError(f"the array '{name}' holds {array.dtype}, but floats, integers or bools are needed")
    return array


def as_bytes(name: str, value: Any) -> tuple[str, tuple[int, ...], NDArray[np.uint8]]:
    """Returns the type, the shape and the little-endian elements of what `as_numbers` takes."""
    array = as_numbers(name, value)
    elements = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return array.dtype.name, array.shape, elements.reshape(-1).view(np.uint8)
