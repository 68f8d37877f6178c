"""What `generate_artifacts` and `TrainingBlock` share."""

from collections.abc import Iterable
from typing import Any

from onnx_qat import _native
from onnx_qat._display import LOGGER
from onnx_qat.errors import InvalidOptionError


def as_names(keyword: str, given: Any) -> list[str]:
    """Returns no name, one name or several as a list."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if is_several else [given]
    for name in names:
        if not isinstance(name, str):
            raise InvalidOptionError(f"`{keyword}` must give names, not a {type(name).__name__}")
    return names


def generate(
    model: Any, trainable: list[str], frozen: list[str], loss: int | None, reads: list[str], extra_outputs: list[str]
) -> _native.Generated:
    """Generates the graphs for a path or a serialized model, and logs the notes on them."""
    generated = _native.Generated(model, trainable, frozen, loss, reads, extra_outputs)
    for notice in generated.notices():
        LOGGER.warning("%s", notice)
    return generated
