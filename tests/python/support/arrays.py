"""Named arrays, and the distance between two arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Arrays by name. numpy's stubs refuse `**arrays` in savez unless the values are Any.
Arrays = dict[str, Any]


def first(arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Returns the first array, such as a model's first output."""
    return next(iter(arrays.values()))


def batches(arrays: Arrays, batch_size: int) -> Iterator[Arrays]:
    """Cuts the arrays into batches along their first axis."""
    for start in range(0, len(first(arrays)), batch_size):
        yield {name: array[start : start + batch_size] for name, array in arrays.items()}


def repeated(arrays: Arrays, copies: int) -> Arrays:
    """Stacks copies of a batch."""
    return {name: np.concatenate([array] * copies) for name, array in arrays.items()}


def relative_error(actual: Any, expected: Any, floor: float = 0.0) -> float:
    """Returns the L2 norm of the difference, over that of `expected` or over `floor` if that is greater."""
    gap = np.linalg.norm(np.float64(actual) - np.float64(expected))
    norm: Any = np.linalg.norm(np.float64(expected))
    return float(gap / max(norm, floor, 1e-30))
